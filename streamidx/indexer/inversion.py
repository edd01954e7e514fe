"""Inverts every part of the sources that the journal has no chunk for."""

import dataclasses
import logging
import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from streamidx.analysis import Analyzer, get_versions
from streamidx.analysis.probes import format_versions
from streamidx.errors import InputError, LimitError, WorkerError
from streamidx.execution.journal import OperationStarted
from streamidx.execution.memory import RESERVED_BYTES, estimate_peak_bytes, release_freed_memory
from streamidx.execution.progress import ProgressUpdate
from streamidx.execution.task_runner import TaskRunner
from streamidx.indexer.batch_transforms import check_passage_options
from streamidx.indexer.chunks import Chunk, InvertSplitTask, OversizedDocument
from streamidx.indexer.discovery import SourceSet
from streamidx.indexer.journal_entries import ChunksInverted, SourcesIdentified
from streamidx.indexer.report import Report
from streamidx.indexer.resume import find_reusable_chunks
from streamidx.indexer.spans import SpansBySource
from streamidx.options import MB, Analysis, Reading
from streamidx.reader.compatibility import find_probe_mismatch
from streamidx.sources import ColumnSelection, InputSplit, iter_splits, sum_read_counts
from streamidx.sources.columns import TEXT_NAMES, TITLE, fold_name
from streamidx.storage.directory import Directory

log = logging.getLogger(__name__)

# A split whose reader takes nearly all of the budget is still inverted, as many small segments.
_MIN_COUNTING_BYTES = 24 * MB


def get_inversion_identity(reading: Reading, analysis: Analysis) -> Any:
    """Return what chunks depend on, besides their sources. --on-error may change between runs."""
    return dataclasses.replace(reading, on_error="stop"), analysis, get_versions(analysis)


def invert_sources(
    runner: TaskRunner,
    source_set: SourceSet,
    reading: Reading,
    analysis: Analysis,
    report: Report,
    reference_columns: ColumnSelection | None = None,
    inherits_boosts: bool = False,
) -> list[Chunk]:
    """Return the chunks of all sources in row order. `reference_columns` are those of a table indexed earlier.

    Some source must have each boosted column, unless the boosts are inherited from the index.
    """
    check_passage_options(reading, analysis)
    sources_entry = source_set.make_journal_entry()
    total_bytes = sources_entry.source_bytes
    chunks = find_reusable_chunks(runner, sources_entry.keys)
    done_bytes = sum(chunk.source_bytes for chunk in chunks)
    if not chunks:
        runner.restart([*runner.journal.get_entries(OperationStarted), sources_entry])
    else:
        other_entries = [
            entry for entry in runner.journal.entries if not isinstance(entry, SourcesIdentified | ChunksInverted)
        ]
        runner.retain_entries([*other_entries, sources_entry, ChunksInverted(tuple(chunks))])
        report.resumed = sum(chunk.row_count for chunk in chunks)
        share = f" ({done_bytes / total_bytes:.0%} of the input)" if total_bytes else ""
        log.info("Resuming: kept %s rows already read%s.", f"{report.resumed:,}", share)

    runner.progress(ProgressUpdate("Counting", done_bytes, total_bytes, "B"))
    done_spans, limits = SpansBySource(chunk.spans for chunk in chunks), runner.plan.compute_read_limits(total_bytes)
    splits = iter_splits(source_set.sources, done_spans, reading, limits, reference_columns)
    boosts = [] if inherits_boosts else list(reading.boost_factors)
    # A default column may first appear in any record. Any other is in every chunk, so a wrong name fails early.
    required_boosts = [name for name in boosts if reading.text_column or fold_name(name) not in (TITLE, *TEXT_NAMES)]
    for new_chunks in _invert_splits(runner, source_set, splits, reading, analysis, chunks):
        _check_boosts(required_boosts, new_chunks)
        runner.journal.record(ChunksInverted(tuple(new_chunks)))
        chunks += new_chunks
        done_bytes += sum(chunk.source_bytes for chunk in new_chunks)
        runner.progress(ProgressUpdate("Counting", done_bytes, total_bytes, "B"))

    _check_boosts(boosts, chunks)
    release_freed_memory()
    chunks.sort(key=lambda chunk: chunk.spans.first[:3])
    report.added = sum(chunk.row_count for chunk in chunks)
    report.skipped = sum(chunk.skipped_count for chunk in chunks)
    report.read_counts = sum_read_counts(chunk.counts for chunk in chunks)
    report.empty = sum(
        part.postings.empty_row_count for chunk in chunks for segment in chunk.segments for part in segment.parts
    )
    report.columns = next((chunk.columns for chunk in chunks if chunk.row_count), None)
    return chunks


def _check_boosts(boosted_names: Sequence[str], chunks: Sequence[Chunk]) -> None:
    names = dict.fromkeys(name for chunk in chunks if chunk.row_count for name in chunk.columns.text or ("text",))
    for boosted_name in boosted_names if names else ():
        if fold_name(boosted_name) not in map(fold_name, names):
            listed = ", ".join(map(repr, names))
            raise InputError(f"--boost names {boosted_name!r}, but the text columns are {listed}. See --text-column.")


def _invert_splits(
    runner: TaskRunner,
    source_set: SourceSet,
    splits: Iterator[InputSplit],
    reading: Reading,
    analysis: Analysis,
    chunks: Sequence[Chunk],
) -> Iterator[list[Chunk]]:
    plan, analyzer = runner.plan, Analyzer(analysis)
    retries: deque[InvertSplitTask] = deque()
    failures: list[tuple[InvertSplitTask, OversizedDocument]] = []

    def get_max_counting_bytes(split: InputSplit, task_bytes: int = plan.task_bytes) -> int:
        return max(_MIN_COUNTING_BYTES, (task_bytes - split.memory) * MB // estimate_peak_bytes(MB))

    def choose_counting_bytes(split: InputSplit) -> int:
        """Up to a quarter less than planned, if the task then fits in one worker's share and leaves none idle."""
        fitting_bytes = get_max_counting_bytes(split, plan.task_bytes // plan.worker_count)
        is_close = 4 * fitting_bytes >= 3 * plan.counting_bytes
        return min(plan.counting_bytes, fitting_bytes if is_close else get_max_counting_bytes(split))

    def iter_tasks() -> Iterator[InvertSplitTask]:
        while not failures:
            if retries:
                task = retries.popleft()
            elif (next_split := next(splits, None)) is not None:
                task = InvertSplitTask(next_split, analyzer, reading, choose_counting_bytes(next_split))
                del next_split
            else:
                return
            # A task above its share uses the memory of the buffers that other workers keep for reuse.
            yield dataclasses.replace(task, is_heavy=task.memory > plan.task_bytes // plan.worker_count)
            del task

    while True:
        for task, result in runner.execute(iter_tasks()):
            if not isinstance(result, OversizedDocument):
                for chunk in result:
                    _verify_worker(runner.directory, chunk, analyzer)
                yield result
            elif task.counting_bytes < get_max_counting_bytes(task.split):
                retries.append(dataclasses.replace(task, counting_bytes=get_max_counting_bytes(task.split)))
            else:
                failures.append((task, result))
            del task
        if failures:
            raise _make_too_large_error(source_set, chunks, *min(failures, key=lambda pair: pair[1]))
        if not retries:
            return


def _verify_worker(directory: Directory, chunk: Chunk, analyzer: Analyzer) -> None:
    """A worker may have other library versions than the driver, as long as they give the chunk the same terms."""
    if chunk.versions != analyzer.versions and (
        mismatch := find_probe_mismatch(directory, chunk.probes, analyzer.options)
    ):
        raise WorkerError(
            f"A worker has {format_versions(chunk.versions, analyzer.versions)}, but this machine has "
            f"{format_versions(analyzer.versions, chunk.versions)}, under which {mismatch}. Install the same Python "
            "and packages everywhere."
        )


def _make_too_large_error(
    source_set: SourceSet, chunks: Sequence[Chunk], task: InvertSplitTask, failure: OversizedDocument
) -> LimitError:
    spans, record = list(failure.spans), failure.record
    while record >= spans[0].records:
        record -= spans.pop(0).records
    read_spans = [*failure.spans, *(span for chunk in chunks for span in chunk.spans)]
    record += sum(span.records for span in read_spans if span.source == spans[0].source and span.start < spans[0].start)
    required_mb = math.ceil((RESERVED_BYTES + task.split.memory + estimate_peak_bytes(failure.memory)) / MB * 1.1)
    return LimitError(
        f"{source_set.sources[spans[0].source].name}, row {record + 1:,}: this document has too many distinct terms "
        f"or too much markup for the memory budget. Pass --memory {required_mb}MB, or index fewer terms with "
        "--max-doc-tokens."
    )
