"""Division of the unread input into input splits for the workers."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, cast

import pyarrow as pa

from streamidx.iteration import group_by_size
from streamidx.lazy import import_lazily
from streamidx.options import Reading
from streamidx.sources.arrays import compute_row_sizes
from streamidx.sources.batch import Batch, ColumnSelection, InputSplit, ReadLimits, Span
from streamidx.sources.batch_coalescer import iter_batches
from streamidx.sources.columns import ReferenceColumns, parse_date_formats
from streamidx.sources.in_memory import iter_in_memory_records
from streamidx.sources.object_store import map_concurrently
from streamidx.sources.parquet import reader as parquet
from streamidx.sources.records import EndOfSource, Gap, ReadJob, Records
from streamidx.sources.source import Source, Texts, estimate_buffer_bytes
from streamidx.sources.text import reader as text
from streamidx.sources.text.documents import iter_document_records
from streamidx.sources.text.json_fields import check_fields_exist
from streamidx.sources.text.window import estimate_decompressor_bytes
from streamidx.storage.spill import SpillList

# A row group of more batches than this would keep one worker busy while the others wait, and a kill would lose it.
MAX_ROW_GROUP_BATCHES = 32
# The assumed ratio of decompressed to compressed size, for grouping small files.
COMPRESSION_RATIO = 5
# Reading a file takes about as long as indexing this many bytes.
FILE_OVERHEAD_BYTES = 8 << 10
# Per row: offsets, sizes and record numbers.
ROW_OVERHEAD_BYTES = 64
# About how many workers the driver can supply with data. From this many files on, remote workers read their own.
DRIVER_FAN_OUT = 4
# The modules that read a format as a TableFile.
TABLE_FILE_READERS: dict[str, Any] = {
    "arrow": import_lazily("streamidx.sources.arrow_ipc"),
    "xlsx": import_lazily("streamidx.sources.xlsx"),
}


class Fragment(Protocol):
    """Records that a worker can read by itself."""

    @property
    def rows(self) -> int: ...

    @property
    def size(self) -> int:
        """About how many bytes of batches it gives."""

    @property
    def largest_record(self) -> int: ...

    @property
    def overhead(self) -> int:
        """Bytes that reading it takes beside the batch."""

    def iter_records(self) -> Iterator[Records]: ...


class WholeFile(NamedTuple):
    """A text file that the worker opens itself."""

    job: ReadJob
    gaps: list[Gap]
    size: int
    decompressor_bytes: int
    rows: int = 1

    @property
    def largest_record(self) -> int:
        return self.size if self.job.source.format == "files" else 0

    @property
    def overhead(self) -> int:
        source, batch_bytes = self.job.source, self.job.limits.batch_bytes
        # A block may still be referenced while the next window is filled.
        window = self.size if source.format == "files" else min(self.size, 2 * batch_bytes)
        return (
            max(window, batch_bytes if source.compression else 0)
            + estimate_buffer_bytes(source)
            + self.decompressor_bytes
        )

    def iter_records(self) -> Iterator[Records]:
        """For any format but "files", of which a split reads several at once."""
        for block in text.iter_blocks(self.job, self.gaps):
            yield from block.iter_records()


class LazySplit(NamedTuple):
    """A split whose fragments are decoded by the worker."""

    fragments: list[Fragment]
    reference: ReferenceColumns
    limits: ReadLimits
    memory: int
    largest_record: int

    def read(self) -> Iterator[Batch]:
        stream = _check_columns(self._iter_records(), self.reference)
        return iter_batches(stream, self.limits, fill_batches=len(self.fragments) > 1)

    def _iter_records(self) -> Iterator[Records]:
        # Together they are no larger than a batch.
        is_concurrent = len(self.fragments) > 1 and all(map(_is_uncompressed_object, self.fragments))
        for are_documents, run in itertools.groupby(self.fragments, _is_document):
            if are_documents:
                yield from iter_document_records([cast(WholeFile, file).job for file in run], is_concurrent)
            else:
                streams = (fragment.iter_records() for fragment in run)
                yield from itertools.chain.from_iterable(map_concurrently(list, streams) if is_concurrent else streams)


class MaterializedSplit(NamedTuple):
    """A split that holds a decoded batch, for a source that only the driver can read."""

    batch: Batch
    memory: int
    largest_record: int

    def read(self) -> Iterator[Batch]:
        yield self.batch

    def __reduce__(self) -> tuple[Any, ...]:
        """A slice of an Arrow array is pickled with all of the buffer that it is cut from, unless it is copied."""
        texts, ids, fields = self.batch.texts, self.batch.ids, self.batch.fields
        batch = self.batch._replace(
            texts=pa.concat_arrays([texts]),
            ids=None if ids is None else pa.concat_arrays([ids]),
            fields={name: pa.concat_arrays([values]) for name, values in fields.items()},
        )
        return MaterializedSplit, (batch, self.memory, self.largest_record)


def _is_document(fragment: Fragment) -> bool:
    return isinstance(fragment, WholeFile) and fragment.job.source.format == "files"


def _is_uncompressed_object(fragment: Fragment) -> bool:
    return (
        isinstance(fragment, WholeFile)
        and fragment.job.source.remote is not None
        and not fragment.job.source.compression
    )


def iter_splits(
    sources: Sequence[Source],
    finished_spans: Mapping[int, Sequence[Span]],
    reading: Reading,
    limits: ReadLimits,
    indexed_columns: ColumnSelection | None = None,
) -> Iterator[InputSplit]:
    """Yield splits, in order, for the input that `finished_spans` (by source index) does not cover.

    `indexed_columns` are the columns of a table that the index already holds, which the default text must agree with.
    """
    parse_date_formats(reading)

    def iter_jobs() -> Iterator[ReadJob]:
        return (ReadJob(source, position, reading, limits) for position, source in enumerate(sources))

    unfinished = ((job, gaps) for job in iter_jobs() if (gaps := _find_gaps(finished_spans.get(job.position, ()))))
    if (first := next(unfinished, None)) is None:
        return
    table_jobs = SpillList((job for job in iter_jobs() if has_columns(job.source)), lambda job: job.source.data is None)
    if len(table_jobs) == len(sources) and not any(finished_spans.values()):
        check_fields_exist(table_jobs)
    reference = ReferenceColumns()
    if indexed_columns and not reading.text_column:
        reference.first = ("the index", indexed_columns)
    elif len(sources) > 1 and not reading.text_column:
        _check_first_table(table_jobs, reference)
    mapper = map_concurrently if any(source.remote for source in sources) else map
    parts: Iterator[Any] = (
        part
        for plan in mapper(_plan_source, itertools.chain([first], unfinished))
        for part in _iter_fragments(plan, reference, len(sources))
    )
    for part_type, run in itertools.groupby(
        parts, lambda part: isinstance(part, MaterializedSplit | text.Block) and type(part)
    ):
        if part_type is MaterializedSplit:
            yield from run
        elif part_type is text.Block:
            # Grouping reads ahead, and the input after a block may be slow to arrive or raise an error.
            yield from (_make_lazy_split([block], reference, limits) for block in run)
        else:
            yield from (_make_lazy_split(fragments, reference, limits) for fragments in _group_fragments(run, limits))


def _group_fragments(fragments: Iterable[Fragment], limits: ReadLimits) -> Iterator[list[Fragment]]:
    """Group consecutive fragments that fit in one batch."""
    return group_by_size(
        fragments,
        lambda fragment: max(fragment.size, FILE_OVERHEAD_BYTES),
        limits.batch_bytes,
        limits.batch_rows,
        lambda fragment: fragment.rows,
    )


def _find_gaps(spans: Sequence[Span]) -> list[Gap]:
    gaps = []
    start = line = 0
    for span in sorted(spans):
        if span.start > start:
            gaps.append(Gap(start, span.start, line))
        start, line = span.stop, span.stop_line
    return gaps if any(span.last for span in spans) else [*gaps, Gap(start, None, line)]


def has_columns(source: Source) -> bool:
    """Whether `source` is a table, whose text columns must be selected."""
    return source.format not in ("lines", "files") and not isinstance(source.data, Texts)


def _check_first_table(jobs: Iterable[ReadJob], reference: ReferenceColumns) -> None:
    """Use the first table on disk even if it is finished, so that a resumed run checks against the same columns."""
    for job in jobs:
        if job.source.location:
            reader = parquet if job.source.format == "parquet" else TABLE_FILE_READERS.get(job.source.format, text)
            mapping = reader.read_column_mapping(job)
            if mapping:
                reference.check(job.source, mapping.columns)
                return


def _check_columns(stream: Iterable[Records], reference: ReferenceColumns) -> Iterator[Records]:
    for records in stream:
        if has_columns(records.job.source):
            reference.check(records.job.source, records.mapping.columns)
        yield records


class _SourcePlan(NamedTuple):
    job: ReadJob
    gaps: list[Gap]
    row_groups: Iterable[parquet.RowGroup | EndOfSource]
    decompressor_bytes: int


def _plan_source(unfinished: tuple[ReadJob, list[Gap]]) -> _SourcePlan:
    """Plan a remote object's row groups eagerly, so that requests for several objects run concurrently."""
    job, gaps = unfinished
    groups = parquet.iter_row_groups(job, gaps) if job.source.format == "parquet" else ()
    return _SourcePlan(job, gaps, list(groups) if job.source.remote else groups, estimate_decompressor_bytes(job))


def _iter_fragments(
    plan: _SourcePlan, reference: ReferenceColumns, source_count: int
) -> Iterator[Fragment | MaterializedSplit]:
    job, gaps, groups, decompressor_bytes = plan
    source, limits, is_only_source = job.source, job.limits, source_count == 1

    def materialize(stream: Iterable[Records], overhead: int = 0) -> Iterator[MaterializedSplit]:
        for batch in iter_batches(_check_columns(stream, reference), limits):
            largest = int(compute_row_sizes(batch.texts).max(initial=0))
            yield MaterializedSplit(batch, _estimate_memory(limits, largest, overhead), largest)

    size = (source.size or 0) * (COMPRESSION_RATIO if source.compression else 1)
    is_read_by_worker = size <= limits.batch_bytes and gaps == [Gap()] and not is_only_source
    is_read_by_worker |= not is_only_source and 0 < min(limits.remote_thread_count, DRIVER_FAN_OUT) <= source_count
    if source.format == "memory":
        yield from materialize(iter_in_memory_records(job))
    elif source.format in TABLE_FILE_READERS:
        file = TABLE_FILE_READERS[source.format].plan_file(job, gaps)
        if not is_only_source and file.size <= (MAX_ROW_GROUP_BATCHES * limits.batch_bytes):
            yield file
        else:
            yield from materialize(file.iter_records(), file.overhead)
    elif source.format == "parquet":
        for group in groups:
            if isinstance(group, EndOfSource):
                yield group
                continue
            count = max(group.size / limits.batch_bytes, group.rows / limits.batch_rows)
            is_whole_input = is_only_source and group.first_row == 0 and group.last
            if count <= (1 if is_whole_input else MAX_ROW_GROUP_BATCHES):
                yield group
            elif limits.remote_thread_count:
                yield from group.divide_rows(min(-(-limits.remote_thread_count // source_count), DRIVER_FAN_OUT))
            else:
                yield from materialize(group.iter_records(), group.overhead)
    elif source.location and (source.format == "files" or is_read_by_worker):
        yield WholeFile(job, gaps, size, decompressor_bytes)
    elif source.format == "files":
        yield from materialize(iter_document_records([job]))
    else:
        yield from text.iter_blocks(job, gaps)


def _make_lazy_split(fragments: list[Fragment], reference: ReferenceColumns, limits: ReadLimits) -> LazySplit:
    largest = min(max(fragment.largest_record for fragment in fragments), limits.record_bytes)
    overhead = max(fragment.overhead for fragment in fragments)
    return LazySplit(fragments, reference, limits, _estimate_memory(limits, largest, overhead), largest)


def _estimate_memory(limits: ReadLimits, largest_record: int, overhead: int) -> int:
    # There are two batches at times: while one is joined or filtered, and while the next is read.
    return 2 * max(limits.batch_bytes, largest_record) + ROW_OVERHEAD_BYTES * limits.batch_rows + overhead
