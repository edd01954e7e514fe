"""`neighbors`: similar documents as pairs or as groups, written to a Parquet file.

Tasks run in a journaled scratch directory beside that file, so an interrupted run resumes. The index is only read.
"""

import dataclasses
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streamidx.analysis import estimate_dictionary_memory
from streamidx.docstore.columns import ColumnReader, extend_schema
from streamidx.docstore.reader import DocumentReader
from streamidx.errors import OptionError
from streamidx.execution.memory import (
    check_budget,
    check_task_budget,
    release_freed_memory,
)
from streamidx.execution.progress import ProgressCallback, ProgressUpdate
from streamidx.execution.task_runner import TaskRunner, open_scratch_runner
from streamidx.indexer.external_table import ExternalTable
from streamidx.indexer.public_reports import ShortReport
from streamidx.indexer.report import Report
from streamidx.indexer.segments import Segment
from streamidx.messages import get_logger
from streamidx.options import MB, Reading, Running, Similarity
from streamidx.reader.compatibility import verify_index
from streamidx.reader.index_reader import IndexReader
from streamidx.search.exhaustive import estimate_exhaustive_memory
from streamidx.similarity_join.query_rows import RowRange
from streamidx.similarity_join.tasks import (
    MAX_BUFFERED_PAIRS,
    AllPairsTask,
    DuplicatesTask,
    JoinTask,
    Pairs,
    SpanningForestTask,
    TopKTask,
    read_pairs,
    rebatch_pairs,
)
from streamidx.similarity_join.union_find import BYTES_PER_NODE, UnionFind
from streamidx.storage.files import FileRef
from streamidx.storage.outputs import stage_output_file
from streamidx.storage.parquet_output import COPY_COUNT, split_rows, write_parquet

log = get_logger(__name__)

_DEFAULT_K = 10
# Query terms per task: at most about a second per shard, and far more than the cost of reading them. They do not
# depend on the budget, so a run can resume under another. A threshold search is much faster per term than top-k.
_TOP_K_TASK_TERMS, _THRESHOLD_TASK_TERMS = 1 << 17, 1 << 19
# The peak memory of writing the output.
_WRITING_BYTES = 96 * MB

_PRUNED_WARNING = (
    "The index prunes %s terms, and texts that differ only in those score 1. To tell them apart, first run "
    "`streamidx reweigh INDEX --min-df 1 --max-df 1.0 --max-features none`."
)
_TEXT, _ROW = pa.large_string(), pa.int64()
_PAIRS_SCHEMA = pa.schema({"id": _TEXT, "neighbor": _TEXT, "score": pa.float32(), "row": _ROW, "neighbor_row": _ROW})
_GROUPS_SCHEMA = pa.schema({"id": _TEXT, "row": _ROW, "group": _ROW, "size": _ROW})


@dataclass(repr=False)
class NeighborsReport(ShortReport):
    documents: int = 0  # that were used as queries
    pairs: int = 0  # rows written, without `groups`
    groups: int = 0  # of two documents or more
    grouped: int = 0  # the documents in those
    skipped: int = 0  # bad records of `against`
    reading: Report = field(default_factory=Report, repr=False)  # how `against` was read


def collect_neighbors(
    reader: IndexReader,
    options: Similarity,
    against: Any,
    reading: Reading,
    running: Running,
    progress: ProgressCallback | None,
) -> pa.Table:
    """Return what `neighbors` would write."""
    with tempfile.TemporaryDirectory(prefix="streamidx-") as directory:
        path = Path(directory, "neighbors.parquet")
        neighbors(reader, path, options, against, reading, running, False, progress)
        with pq.ParquetFile(path) as file:
            return file.read()


def neighbors(
    reader: IndexReader,
    path: Path,
    options: Similarity,
    against: Any,
    reading: Reading,
    running: Running,
    overwrite: bool,
    progress: ProgressCallback | None,
) -> NeighborsReport:
    options = _validate_options(options, against is not None, reading)
    if against is not None:
        verify_index(reader)
    columns = ColumnReader(reader.documents, options.columns)
    table = None if against is None else ExternalTable(against, reading, path, with_text="text" in options.columns)
    if pruned := reader.vocabulary.term_count - reader.shape[1]:
        log.warning(_PRUNED_WARNING, f"{pruned:,}")
    if options.groups:
        check_budget(running, BYTES_PER_NODE * reader.document_count + _WRITING_BYTES, "Grouping this many documents")
    reserved_bytes = estimate_dictionary_memory(reader.analysis) if table else 0
    with (
        stage_output_file(path, overwrite) as staged_path,
        open_scratch_runner(path, running, progress, reserved_bytes) as runner,
    ):
        job = _SimilarityJoin(reader, runner, running, options, columns, staged_path)
        runner.begin("neighbors", [reader.snapshot_ref, options, table and table.get_identity(reader.analysis)], {})
        runner.log_resumed_tasks()
        if table:
            table.run(runner, reader.manifest, job.join_external)
        else:
            runner.retry_after_corruption(job.group_documents if options.groups else job.join_self)
    return job.report


def _validate_options(options: Similarity, is_against: bool, reading: Reading) -> Similarity:
    if is_against and options.groups:
        raise OptionError("--groups is for the index's own documents. Leave out either it or --against.")
    if not is_against and (flags := reading.find_differences(Reading())):
        raise OptionError(f"{flags[0]} says how to read the source of --against, and there is none.")
    if options.groups and options.min_score is None:
        log.warning("Without --min-score, chains of nearest neighbors tend to put all the documents in one group.")
    return dataclasses.replace(options, k=_DEFAULT_K) if options.k is options.min_score is None else options


class _SimilarityJoin:
    def __init__(
        self,
        reader: IndexReader,
        runner: TaskRunner,
        running: Running,
        options: Similarity,
        columns: ColumnReader,
        path: Path,
    ) -> None:
        self.reader, self.runner, self.running, self.options, self.path = reader, runner, running, options, path
        self.columns = columns
        self.report = NeighborsReport(documents=reader.document_count)
        # A task may hold its own shard decoded, beside the one that it searches.
        self.shard_bytes = max(
            (shard.size + 2 * estimate_exhaustive_memory(shard) for shard in reader.shards), default=0
        )
        self.shards = [
            RowRange(ref.postings, ref.weights, shard.first_row, 0, shard.row_count)
            for shard, ref in zip(reader.shards, reader.manifest.shards, strict=True)
        ]

    def join_self(self) -> None:
        self._write_pairs(self._search(self.shards), self.reader.documents, self.columns)

    def join_external(self, segments: list[Segment], table: DocumentReader, report: Report) -> None:
        self.report, row_ranges = NeighborsReport(skipped=report.skipped, reading=report), []
        for segment in segments:
            postings = segment.parts[0].postings
            row_ranges.append(RowRange(postings, segment.run, self.report.documents, 0, postings.row_count))
            self.report.documents += postings.row_count
        self._write_pairs(self._search(row_ranges), table, ColumnReader(table))

    def group_documents(self) -> None:
        if self.options.k is None:
            duplicates = self._run_tasks("Finding copies", DuplicatesTask, self.shards)
            parts = _split_ranges(self.shards, _THRESHOLD_TASK_TERMS)
            files = [
                *duplicates,
                *self._run_tasks("Linking", SpanningForestTask, parts, self.options.min_score, tuple(duplicates)),
            ]
        else:
            files = self._search(self.shards)
        union_find = UnionFind(self.reader.document_count)
        for pairs in self._iter_pairs("Grouping", files):
            union_find.union(pairs.rows, pairs.neighbors)
        schema = extend_schema(_GROUPS_SCHEMA, self.columns.fields)
        write_parquet(self.path, schema, self._iter_group_batches(union_find, schema))

    def _search(self, row_ranges: Sequence[RowRange]) -> list[tuple[FileRef, ...]]:
        if self.options.k is None:
            return self._run_tasks(
                "Comparing", AllPairsTask, _split_ranges(row_ranges, _THRESHOLD_TASK_TERMS), self.options.min_score
            )
        k = min(self.options.k, max(1, self.reader.document_count))
        return self._run_tasks(
            "Comparing", TopKTask, _split_ranges(row_ranges, _TOP_K_TASK_TERMS), k, self.options.min_score or 0.0
        )

    def _run_tasks(
        self, stage: str, task_type: type[JoinTask], row_ranges: Sequence[RowRange], *fields: Any
    ) -> list[tuple[FileRef, ...]]:
        tasks = [task_type(self.reader.snapshot_ref, self.shard_bytes, row_range, *fields) for row_range in row_ranges]
        check_task_budget(self.running, tasks, "Comparing these documents")
        results = self.runner.run(stage, tasks)
        release_freed_memory()
        return results

    def _iter_pairs(self, stage: str, results: Iterable[tuple[FileRef, ...]]) -> Iterator[Pairs]:
        files = [file for result in results for file in result]
        for done, file in enumerate(files, 1):
            yield read_pairs(self.runner.directory, file)
            self.runner.progress(ProgressUpdate(stage, done, len(files), "files"))

    def _write_pairs(
        self, results: Iterable[tuple[FileRef, ...]], table: DocumentReader, columns: ColumnReader
    ) -> None:
        """`table` has the query rows, and `columns` reads what is added for them."""
        documents = self.reader.documents
        schema = extend_schema(extend_schema(_PAIRS_SCHEMA, columns.fields), self.columns.fields, "neighbor_")
        self.report.pairs = 0

        def iter_batches() -> Iterator[pa.RecordBatch]:
            for pairs in rebatch_pairs(self._iter_pairs("Writing", results)):
                row_bytes = table.read_id_lengths(pairs.rows) + documents.read_id_lengths(pairs.neighbors)
                row_bytes += columns.measure_rows(pairs.rows) + self.columns.measure_rows(pairs.neighbors)
                check_budget(self.running, COPY_COUNT * int(row_bytes.max()), "Writing rows of this length")
                for batch in split_rows(row_bytes):
                    rows, neighbor_rows, scores = pairs.take(batch)
                    arrays = [table.scan_ids(rows), documents.scan_ids(neighbor_rows), scores, rows, neighbor_rows]
                    yield pa.record_batch(arrays + columns.read(rows) + self.columns.read(neighbor_rows), schema=schema)
                self.report.pairs += len(pairs.rows)

        write_parquet(self.path, schema, iter_batches())

    def _iter_group_batches(self, union_find: UnionFind, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        documents, row_count = self.reader.documents, self.reader.document_count
        self.report.groups = self.report.grouped = 0
        for start in range(0, row_count, MAX_BUFFERED_PAIRS):
            rows = np.arange(start, min(start + MAX_BUFFERED_PAIRS, row_count))
            groups, sizes = union_find.find_sets(rows)
            self.report.groups += int(np.count_nonzero((groups == rows) & (sizes > 1)))
            self.report.grouped += int(np.count_nonzero(sizes > 1))
            for batch in split_rows(documents.read_id_lengths(rows) + self.columns.measure_rows(rows)):
                columns = [documents.scan_ids(rows[batch]), rows[batch], groups[batch], sizes[batch]]
                yield pa.record_batch(columns + self.columns.read(rows[batch]), schema=schema)
            self.runner.progress(ProgressUpdate("Writing", start + len(rows), row_count, "rows"))


def _split_ranges(row_ranges: Iterable[RowRange], target_postings: int) -> list[RowRange]:
    return [part for row_range in row_ranges for part in row_range.split(target_postings)]
