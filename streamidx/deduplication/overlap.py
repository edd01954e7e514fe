"""`overlap`: how much of each row of a test set occurs in the index, by exact word n-grams. The index is only read."""

import dataclasses
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from streamidx.analysis import Analyzer, estimate_dictionary_memory
from streamidx.deduplication.coverage import LENGTH_BITS, NgramTable, build_table, measure_coverage, scan_shard
from streamidx.deduplication.lookahead import estimate_lookahead_bytes, read_rows_with_lookaheads
from streamidx.deduplication.ngrams import BYTES_PER_POSITION, RowTokens, make_row_tokens
from streamidx.docstore.reader import DocumentReader
from streamidx.errors import OptionError
from streamidx.execution.memory import check_task_budget, release_freed_memory
from streamidx.execution.progress import ProgressCallback, ProgressUpdate
from streamidx.execution.task_runner import TaskRunner, open_scratch_runner
from streamidx.exporters.row_files import write_rows
from streamidx.indexer.external_table import ExternalTable
from streamidx.indexer.report import Report
from streamidx.indexer.segments import Segment, SegmentPart, pack_mask
from streamidx.iteration import group_by_size
from streamidx.kernels.sparse import compute_offsets
from streamidx.kernels.strings import strings_from_arrow
from streamidx.kernels.types import I64
from streamidx.options import MB, Overlap, Reading, Running
from streamidx.reader.compatibility import verify_index
from streamidx.reader.index_reader import IndexReader, SnapshotRef
from streamidx.storage.directory import Directory
from streamidx.storage.files import FileRef, Record
from streamidx.storage.manifest import VocabularyRef
from streamidx.storage.outputs import stage_output_file
from streamidx.storage.scratch import ScratchFile, open_scratch, write_scratch
from streamidx.vocabulary.reader import Vocabulary

log = logging.getLogger(__name__)

# Test tokens in one table. The index is scanned once for each table.
_TOKENS_PER_TABLE = 1_000_000
# For each test token, to build a table; and for each token of the longest document, to scan it.
_BUILD_BYTES_PER_TOKEN, _SCAN_BYTES_PER_TOKEN = 90, 16
_ROWS_PER_BATCH = 4096
_TEXT, _ROW, _SHARE = pa.large_string(), pa.int64(), pa.float64()
_SCHEMA = pa.schema({"id": _TEXT, "coverage": _SHARE, "best_id": _TEXT, "best_coverage": _SHARE, "matched_text": _TEXT})
_DOCUMENTS_SCHEMA = pa.schema({"id": _TEXT, "row": _ROW, "ngram_count": _ROW})


@dataclass
class OverlapReport:
    rows: int = 0  # of the test set
    overlapping: int = 0  # rows with any coverage
    at_least_50: int = 0  # rows with a coverage of 50% or more
    at_least_80: int = 0
    documents: int | None = None  # of the index that share an n-gram, if they were listed
    reading: Report = field(default_factory=Report, repr=False)  # how the test set was read


class BuildTableTask(Record, frozen=True):
    index: SnapshotRef
    segments: tuple[Segment, ...]  # of one part each, which may be masked
    n: int
    memory: int

    def run(self, directory: Directory) -> FileRef:
        vocabulary, parts = self.index.open().vocabulary, []
        for segment in self.segments:
            sequence = segment.parts[0].read_tokens(directory)
            terms = Vocabulary(VocabularyRef(segment.run, None, 0), directory).read_terms(sequence.term_ids)
            term_ids = vocabulary.scan_find(strings_from_arrow(terms)).term_ids
            parts.append(make_row_tokens(sequence._replace(term_ids=term_ids)))
        offsets = compute_offsets(np.concatenate([np.diff(part.offsets) for part in parts]))
        rows = RowTokens(offsets, np.concatenate([part.tokens for part in parts]))
        return write_scratch(directory, **build_table(rows, self.n)._asdict())


class ScanTask(Record, frozen=True):
    index: SnapshotRef
    shard: int
    table: FileRef
    n: int
    lists_documents: bool
    memory: int

    def run(self, directory: Directory) -> FileRef:
        documents, tail_lengths = read_rows_with_lookaheads(self.index.open(), self.shard, self.n)
        with open_scratch(directory, self.table) as file:
            result = scan_shard(_read_table(file), documents, tail_lengths, self.lists_documents)
        rows = np.flatnonzero(result.best_counts)
        return write_scratch(
            directory,
            found_ids=np.flatnonzero(result.last_documents >= 0),
            test_rows=rows,
            best_counts=result.best_counts[rows],
            best_documents=result.best_documents[rows],
            occurrences=result.occurrences,
            document_offsets=documents.offsets if len(result.occurrences) else documents.offsets[:1],
        )


def _read_table(file: ScratchFile) -> NgramTable:
    return NgramTable(*map(file.read, NgramTable._fields))


def measure_overlap(
    reader: IndexReader,
    path: Path | None,
    documents_path: Path | None,
    against: Any,
    options: Overlap,
    reading: Reading,
    running: Running,
    overwrite: bool,
    progress: ProgressCallback | None,
) -> OverlapReport:
    if (first_path := path or documents_path) is None:
        raise OptionError("overlap needs a file for the test rows, another for --documents, or both.")
    if against is None:
        raise OptionError("overlap needs the test set, as --against.")
    reader.require_positions("overlap")
    verify_index(reader)
    if limit := reader.analysis.max_doc_tokens:
        log.warning("Only the first %s tokens of each document are indexed, so only those are searched.", limit)
    table = ExternalTable(against, reading, first_path, with_tokens=True)
    with ExitStack() as stack:
        staged, staged_documents = (
            p and stack.enter_context(stage_output_file(p, overwrite)) for p in (path, documents_path)
        )
        reserved_bytes = estimate_dictionary_memory(reader.analysis)
        runner = stack.enter_context(open_scratch_runner(first_path, running, progress, reserved_bytes))
        runner.begin("overlap", [reader.snapshot_ref, options, table.get_identity(reader.analysis)], {})
        runner.log_resumed_tasks()

        def attempt(segments: list[Segment], test_rows: DocumentReader, read: Report) -> OverlapReport:
            report = OverlapReport(read.added, reading=read)
            tables, scans = _scan_index(runner, reader, segments, options.ngram, bool(staged_documents), running)
            release_freed_memory()
            batches = _iter_row_batches(runner, reader, test_rows, tables, scans, report)
            if staged:
                write_rows(staged, _SCHEMA, batches)
            else:
                for _ in batches:  # for the report
                    pass
            if staged_documents:
                write_rows(staged_documents, _DOCUMENTS_SCHEMA, _iter_document_batches(runner, reader, scans, report))
            return report

        return table.run(runner, reader.manifest, attempt)


def _scan_index(
    runner: TaskRunner, reader: IndexReader, segments: list[Segment], n: int, lists_documents: bool, running: Running
) -> tuple[list[FileRef], list[list[FileRef]]]:
    """Return the tables, and for each one its scan of each shard."""
    build_tasks = []
    for group in group_by_size(_split_segments(runner, segments), lambda item: item[1], _TOKENS_PER_TABLE):
        parts, token_counts = zip(*group, strict=True)
        memory = _BUILD_BYTES_PER_TOKEN * sum(token_counts) + max(segment.parts[0].memory for segment in parts) // 2
        build_tasks.append(BuildTableTask(reader.snapshot_ref, parts, n, memory))
    check_task_budget(running, build_tasks, "Hashing these test rows")
    tables = runner.run("Hashing test rows", build_tasks)
    shard_bytes = [
        (BYTES_PER_POSITION + 4 * lists_documents) * shard.positions.position_count
        + _SCAN_BYTES_PER_TOKEN * int(shard.read_lengths().max())
        + estimate_lookahead_bytes(reader, shard_index, n)
        for shard_index, shard in enumerate(reader.shards)
        if shard.positions
    ]
    scan_tasks = [
        ScanTask(reader.snapshot_ref, shard, table, n, lists_documents, size + table.size * 3 // 2 + 8 * MB)
        for table in tables
        for shard, size in enumerate(shard_bytes)
    ]
    check_task_budget(running, scan_tasks, "Scanning these documents")
    scans = iter(runner.run("Scanning the index", scan_tasks))
    return tables, [[next(scans) for _ in shard_bytes] for _ in tables]


def _split_segments(runner: TaskRunner, segments: Sequence[Segment]) -> Iterator[tuple[Segment, int]]:
    """Yield consecutive rows that fit in a table, with their token count."""
    for segment in segments:
        (part,) = segment.parts
        offsets = part.open(runner.directory).read_spans().row_offsets
        offsets += np.arange(len(offsets))  # A row's end takes a position too.
        part_count = math.ceil(offsets[-1] / _TOKENS_PER_TABLE)
        bounds = np.unique(offsets.searchsorted(np.linspace(0, offsets[-1], part_count + 1))).tolist()
        for start, stop in pairwise(bounds):
            mask = pack_mask(np.isin(np.arange(part.postings.row_count), np.arange(start, stop)))
            masked = SegmentPart(part.postings, None, mask, part.positions)
            yield Segment(segment.run, (masked,)), int(offsets[stop] - offsets[start])


def _iter_row_batches(
    runner: TaskRunner,
    reader: IndexReader,
    test_rows: DocumentReader,
    tables: Sequence[FileRef],
    scans: Sequence[Sequence[FileRef]],
    report: OverlapReport,
) -> Iterator[pa.RecordBatch]:
    analyzer, first_row = Analyzer(dataclasses.replace(reader.analysis, max_doc_tokens=None)), 0
    for table_ref, table_scans in zip(tables, scans, strict=True):
        with open_scratch(runner.directory, table_ref) as file:
            table = _read_table(file)
            is_found, best_counts, best_rows = _combine_scans(runner, reader, table, table_scans)
            coverage = measure_coverage(table, is_found)
        token_counts = np.maximum(coverage.token_counts, 1)
        shares, best_shares = coverage.covered_counts / token_counts, best_counts / token_counts
        report.overlapping += int(np.count_nonzero(shares))
        report.at_least_50 += int(np.count_nonzero(shares >= 0.5))
        report.at_least_80 += int(np.count_nonzero(shares >= 0.8))
        for start in range(0, len(shares), _ROWS_PER_BATCH):
            rows = np.arange(start, min(start + _ROWS_PER_BATCH, len(shares)))
            is_matched = shares[rows] > 0
            matched = rows[is_matched]
            texts = test_rows.read_texts(matched + first_row).to_pylist()
            spans = zip(
                texts, coverage.span_starts[matched].tolist(), coverage.span_lengths[matched].tolist(), strict=True
            )
            matched_texts = pa.array([_slice_tokens(analyzer, *span) for span in spans], _TEXT)
            indices = pa.array(np.cumsum(is_matched) - 1, mask=~is_matched)
            best_ids = reader.documents.scan_ids(best_rows[matched]).take(indices)
            columns = [test_rows.scan_ids(rows + first_row), shares[rows], best_ids, best_shares[rows]]
            yield pa.record_batch([*columns, matched_texts.take(indices)], schema=_SCHEMA)
            runner.progress(ProgressUpdate("Writing", first_row + start + len(rows), report.rows, "rows"))
        first_row += len(shares)


def _combine_scans(
    runner: TaskRunner, reader: IndexReader, table: NgramTable, scans: Sequence[FileRef]
) -> tuple[np.ndarray, I64, I64]:
    """Return which n-grams were found, and each test row's best count and document. A tie goes to the earlier one."""
    is_found, (best_counts, best_rows) = np.zeros(len(table.tokens), bool), np.zeros((2, len(table.offsets) - 1), int)
    for shard, ref in zip(reader.shards, scans, strict=True):
        with open_scratch(runner.directory, ref) as file:
            is_found[file.read("found_ids")] = True
            rows, counts, documents = map(file.read, ("test_rows", "best_counts", "best_documents"))
            is_better = counts > best_counts[rows]
            best_counts[rows[is_better]] = counts[is_better]
            best_rows[rows[is_better]] = documents[is_better] + shard.first_row
    return is_found, best_counts, best_rows


def _slice_tokens(analyzer: Analyzer, text: str, first_token: int, token_count: int) -> str:
    starts, ends = analyzer.locate_words(text)
    # A token pattern may match differently in the joined columns than it did in each.
    first, last = (min(token, len(starts) - 1) for token in (first_token, first_token + token_count - 1))
    return text[starts[first] : ends[last]]


def _iter_document_batches(
    runner: TaskRunner, reader: IndexReader, scans: Sequence[Sequence[FileRef]], report: OverlapReport
) -> Iterator[pa.RecordBatch]:
    report.documents = 0
    for shard, shard_scans in zip(reader.shards, zip(*scans, strict=True), strict=False):
        occurrences, offsets = np.empty(0, np.int64), np.zeros(1, np.int64)
        for ref in shard_scans:
            with open_scratch(runner.directory, ref) as file:
                if len(added := file.read("occurrences")):
                    # The same n-gram may be in several tables.
                    occurrences = np.union1d(occurrences, added) if len(occurrences) else added
                    offsets = file.read("document_offsets")
        counts = np.bincount(offsets.searchsorted(occurrences >> LENGTH_BITS, "right") - 1)
        contaminated = np.flatnonzero(counts)
        report.documents += len(contaminated)
        for start in range(0, len(contaminated), _ROWS_PER_BATCH):
            rows = contaminated[start : start + _ROWS_PER_BATCH]
            columns = [reader.documents.scan_ids(rows + shard.first_row), rows + shard.first_row, counts[rows]]
            yield pa.record_batch(columns, schema=_DOCUMENTS_SCHEMA)
