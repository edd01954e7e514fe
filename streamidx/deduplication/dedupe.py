"""`dedupe`: writes the corpus without its near-duplicates, the list of those, or both. The index is only read."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streamidx.deduplication.dedupe_tasks import BucketTask, SignTask, VerifyTask
from streamidx.deduplication.jaccard import BYTES_PER_TOKEN
from streamidx.deduplication.lsh import choose_banding
from streamidx.deduplication.ngrams import BYTES_PER_POSITION
from streamidx.errors import OptionError
from streamidx.execution.memory import check_task_budget, release_freed_memory
from streamidx.execution.progress import ProgressCallback, ProgressUpdate
from streamidx.execution.task_runner import TaskRunner, open_scratch_runner
from streamidx.exporters.documents import DocumentExport
from streamidx.exporters.row_files import write_rows
from streamidx.kernels.jit import kernel
from streamidx.kernels.types import I64
from streamidx.options import Deduplication, Running
from streamidx.reader.index_reader import IndexReader
from streamidx.storage.files import FileRef
from streamidx.storage.outputs import stage_output_file
from streamidx.storage.scratch import open_scratch

log = logging.getLogger(__name__)

# Band keys for one task's table, about 70 MB. It is fixed, so that a run resumes under any budget.
_KEYS_PER_TASK = 2_500_000
# Rows of an output that has only ids and numbers: 16 MB even if each id takes 2 kB.
_ROWS_PER_BATCH = 4096
_REPORTED_CLUSTERS, _PREVIEW_CHARACTERS = 5, 200
# Clusters that are tracked at once. Past this, the smallest are forgotten, which affects only the reported sizes.
_MAX_OPEN_CLUSTERS = 1 << 20
_TEXT, _ROW = pa.large_string(), pa.int64()
_SCHEMA = pa.schema(
    {"id": _TEXT, "row": _ROW, "duplicate_of": _TEXT, "duplicate_of_row": _ROW, "similarity": pa.float64()}
)


class Cluster(NamedTuple):
    """A kept document, and all that were dropped as duplicates of it or of each other."""

    size: int
    id: str
    row: int
    text: str | None  # its start


@dataclass
class DuplicatesReport:
    documents: int
    removed: int = 0
    clusters: list[Cluster] = field(default_factory=list, repr=False)  # the largest ones


def remove_duplicates(
    reader: IndexReader,
    path: Path | None,
    duplicates_path: Path | None,
    options: Deduplication,
    running: Running,
    overwrite: bool,
    progress: ProgressCallback | None,
) -> DuplicatesReport:
    if (first_path := path or duplicates_path) is None:
        raise OptionError("dedupe needs a file for the surviving documents, another for --duplicates, or both.")
    reader.require_positions("dedupe")
    if limit := reader.analysis.max_doc_tokens:
        log.warning("Only the first %s tokens of each document are indexed, so only those are compared.", limit)
    if path and reader.document_count and not reader.documents.has_text:
        log.warning("The index stores no text, so %s gets only the ids and the kept columns.", path)
    with ExitStack() as stack:
        staged, staged_duplicates = (
            p and stack.enter_context(stage_output_file(p, overwrite)) for p in (path, duplicates_path)
        )
        runner = stack.enter_context(open_scratch_runner(first_path, running, progress))
        runner.begin("dedupe", [reader.snapshot_ref, options], {})
        runner.log_resumed_tasks()

        def attempt() -> DuplicatesReport:
            files = _find_duplicates(runner, reader, options, running)
            release_freed_memory()
            if staged_duplicates:
                write_rows(staged_duplicates, _SCHEMA, _iter_duplicate_batches(runner, reader, files))
            if staged:
                export = DocumentExport(reader, running, runner.progress)
                write_rows(staged, export.schema, export.iter_batches(_iter_surviving_rows(runner, reader, files)))
            return _summarize_clusters(runner, reader, files)

        return runner.retry_after_corruption(attempt)


def _find_duplicates(
    runner: TaskRunner, reader: IndexReader, options: Deduplication, running: Running
) -> list[FileRef]:
    """Return a file of duplicates for each shard."""
    banding = choose_banding(options.threshold)
    key_count = reader.document_count * banding.band_count
    task_count = max(1, -(-key_count // _KEYS_PER_TASK))
    cell_bits = task_count.bit_length() + 2  # enough cells for ranges of about equal size
    sign_tasks = []
    for position, shard in enumerate(reader.shards):
        assert shard.positions is not None
        memory = BYTES_PER_POSITION * shard.positions.position_count + 20 * shard.row_count * banding.band_count
        memory += BYTES_PER_TOKEN * int(shard.read_lengths().max()) + 32 * shard.postings.term_count
        sign_tasks.append(SignTask(reader.snapshot_ref, position, options.ngram, banding, cell_bits, memory))
    check_task_budget(running, sign_tasks, "Hashing these documents")
    shards = tuple(runner.run("Hashing n-grams", sign_tasks))

    cell_ranges = pairwise((i << cell_bits) // task_count for i in range(task_count + 1))
    bucket_tasks = [BucketTask(shards, *cells, key_count * (cells[1] - cells[0]) >> cell_bits) for cells in cell_ranges]
    candidates = [file for files in runner.run("Finding candidates", bucket_tasks) for file in files]
    runner.journal.schedule_deletion(shard.band_keys for shard in shards)

    verify_tasks = [
        VerifyTask(
            shards[: position + 1],
            tuple(file for file in candidates if file.first_shard <= position < file.stop_shard),
            options.ngram,
            options.threshold,
        )
        for position in range(len(shards))
    ]
    check_task_budget(running, verify_tasks, "Comparing these documents")
    return runner.run("Comparing candidates", verify_tasks)


def _iter_duplicate_batches(
    runner: TaskRunner, reader: IndexReader, files: Sequence[FileRef]
) -> Iterator[pa.RecordBatch]:
    documents = reader.documents
    for done, ref in enumerate(files, 1):
        with open_scratch(runner.directory, ref) as file:
            all_columns = [file.read(name) for name in ("rows", "originals", "similarities")]
            for start in range(0, len(all_columns[0]), _ROWS_PER_BATCH):
                rows, originals, similarities = (column[start : start + _ROWS_PER_BATCH] for column in all_columns)
                columns = [documents.scan_ids(rows), rows, documents.scan_ids(originals), originals, similarities]
                yield pa.record_batch(columns, schema=_SCHEMA)
        runner.progress(ProgressUpdate("Writing duplicates", done, len(files), "shards"))


def _iter_surviving_rows(runner: TaskRunner, reader: IndexReader, files: Sequence[FileRef]) -> Iterator[I64]:
    for shard, ref in zip(reader.shards, files, strict=True):
        with open_scratch(runner.directory, ref) as file:
            yield np.delete(np.arange(shard.row_count) + shard.first_row, file.read("rows") - shard.first_row)


def _summarize_clusters(runner: TaskRunner, reader: IndexReader, files: Sequence[FileRef]) -> DuplicatesReport:
    """Find the largest clusters by passing each duplicate's cluster size to its original, from the last row back."""
    report, largest = DuplicatesReport(reader.document_count), []
    open_rows = open_sizes = np.empty(0, np.int64)  # what later shards have passed to rows of earlier ones
    for shard, ref in zip(reversed(reader.shards), reversed(files), strict=True):
        with open_scratch(runner.directory, ref) as file:
            rows, originals = file.read("rows") - shard.first_row, file.read("originals") - shard.first_row
        sizes, is_here = np.ones(shard.row_count, np.int64), open_rows >= shard.first_row
        np.add.at(sizes, open_rows[is_here] - shard.first_row, open_sizes[is_here])
        _add_to_originals(rows, originals, sizes)
        open_rows = np.append(open_rows[~is_here], originals[originals < 0] + shard.first_row)
        open_sizes = np.append(open_sizes[~is_here], sizes[rows[originals < 0]])
        if len(open_rows) > _MAX_OPEN_CLUSTERS:
            open_rows, groups = np.unique(open_rows, return_inverse=True)
            open_sizes = np.bincount(groups, open_sizes).astype(np.int64)
            kept = np.argsort(-open_sizes, kind="stable")[: _MAX_OPEN_CLUSTERS // 2]
            open_rows, open_sizes = open_rows[kept], open_sizes[kept]
        sizes[rows] = 0
        top = np.argsort(-sizes, kind="stable")[:_REPORTED_CLUSTERS].tolist()
        largest += [(-int(sizes[row]), shard.first_row + row) for row in top if sizes[row] > 1]
        report.removed += len(rows)
    for negated_size, row in sorted(largest)[:_REPORTED_CLUSTERS]:
        id, text = (
            read(np.array([row]))[0].as_py() for read in (reader.documents.read_ids, reader.documents.read_texts)
        )
        report.clusters.append(Cluster(-negated_size, id, row, text and text[:_PREVIEW_CHARACTERS]))
    return report


@kernel
def _add_to_originals(rows: I64, originals: I64, sizes: I64) -> None:
    for i in range(len(rows) - 1, -1, -1):
        if originals[i] >= 0:
            sizes[originals[i]] += sizes[rows[i]]
