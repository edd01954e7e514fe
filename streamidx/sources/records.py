"""Conversion of the records of any format to batches: size limits, text, ids, kept columns and invalid rows."""

import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streamidx.errors import InputError, LimitError
from streamidx.kernels.types import I64
from streamidx.options import MB, Reading
from streamidx.sources import arrays
from streamidx.sources.batch import Batch, ColumnSelection, ReadCounts, ReadLimits, SkippedRecord, Span
from streamidx.sources.columns import ColumnMapping, parse_date_formats
from streamidx.sources.source import Source
from streamidx.sources.text_columns import measure_columns

NO_COLUMNS = ColumnMapping(ColumnSelection((), None, ()), {})
SKIP_ADVICE = "Fix the row, or pass --on-error skip."
# A kept cell takes an offset or a value even if it is null.
CELL_BYTES = 8


class ReadJob(NamedTuple):
    """A source, and how to read it."""

    source: Source
    position: int
    reading: Reading
    limits: ReadLimits

    def make_size_error(self, location: str, size: str, advice: str = "") -> LimitError:
        return LimitError(
            f"{location}: the record takes {size} MB, and this budget allows {self.limits.record_bytes / MB:.1f} MB. "
            f"Raise --memory, or split the document.{advice}"
        )


class Gap(NamedTuple):
    """A range of a source that has not been read yet."""

    start: int = 0
    stop: int | None = None  # None for the end of the source
    line: int = 0  # lines before the start


class RowError(NamedTuple):
    reason: str
    advice: str = SKIP_ADVICE


class Records(NamedTuple):
    """Consecutive records of one source as its format gives them, or files that are one record each."""

    job: ReadJob
    mapping: ColumnMapping
    values: dict[str, pa.Array]  # the needed columns, apart from partition values
    offsets: I64  # the span's start, the start of each later record, and the span's stop
    last: bool
    source_bytes: int
    lines: I64 | None = None  # lines before each record, and before the span's stop
    row_errors: dict[int, RowError] | None = None  # by record
    counts: ReadCounts = ReadCounts()
    file_jobs: Sequence[ReadJob] = ()  # by record, where each is a file. They have the same partition values

    @property
    def size(self) -> int:
        return len(self.offsets if self.lines is None else self.lines) - 1

    def line(self, record: int) -> int:
        return 0 if self.lines is None else int(self.lines[record])

    def format_location(self, record: int) -> str:
        if self.file_jobs:
            return self.file_jobs[record].source.name
        if self.lines is not None:
            return f"{self.job.source.name}, line {self.lines[record] + 1}"
        return f"{self.job.source.name}, row {self.offsets[record] + 1}"

    def make_spans(self, start: int, stop: int, skipped: Collection[int]) -> tuple[Span, ...]:
        """Return the spans of a range of records. `skipped` counts from `start`."""
        if self.file_jobs:
            jobs = enumerate(self.file_jobs[start:stop])
            return tuple(Span(job.position, 0, 1, True, 1, int(row not in skipped)) for row, job in jobs)
        bounds, count, last = self.offsets[[start, stop]].tolist(), stop - start, self.last and stop == self.size
        return (Span(self.job.position, bounds[0], bounds[1], last, count, count - len(skipped), self.line(stop)),)


class EndOfSource(NamedTuple):
    """Marks the end of a source that is empty, or whose last records were yielded before the end was known."""

    job: ReadJob
    position: int = 0
    rows: int = 0
    size: int = 0
    largest_record: int = 0
    overhead: int = 0
    mapping: ColumnMapping = NO_COLUMNS  # the cells of a single-row file, as unused columns

    def iter_records(self) -> Iterator[Records]:
        offsets, lines = np.full(2, self.position), np.zeros(1, np.int64)
        yield Records(self.job, self.mapping, {}, offsets, True, self.job.source.size or 0, lines)


def make_records(
    job: ReadJob, mapping: ColumnMapping, table: pa.RecordBatch, start: int, last: bool, source_bytes: int
) -> Records:
    values = {
        name: arrays.get_nested_column(table, name)
        for name in mapping.required
        if name not in mapping.partition_columns
    }
    return Records(job, mapping, values, np.arange(start, start + len(table) + 1), last, source_bytes)


def split_records(records: Records) -> Iterator[tuple[Batch, int]]:
    """Yield batches of about equal size within the limits, each with its size in bytes."""
    job, count, limits = records.job, records.size, records.job.limits
    if not count:
        span = Span(
            job.position, int(records.offsets[0]), int(records.offsets[-1]), records.last, 0, 0, records.line(0)
        )
        empty, numbers = arrays.from_bytes([]), np.arange(0)
        ids = None if records.mapping.columns.id is None else empty
        columns = (records.mapping if records.mapping.columns.text else NO_COLUMNS).columns
        yield Batch((span,), empty, ids, {}, numbers, (), columns, records.source_bytes, counts=records.counts), 0
        return
    columns, kept, _ = records.mapping
    values = {
        name: _make_partition_column(value, count)
        for name, value in job.source.partitions
        if name in records.mapping.required
    }
    records = records._replace(values=values | records.values)
    sizes = np.full(count, len(columns.text) - 1 + CELL_BYTES * len(kept))
    for name in (*columns.text, columns.id, *kept.values()):
        sizes += 0 if name is None else arrays.compute_row_sizes(records.values[name])
    if sizes[largest := int(sizes.argmax())] > limits.record_bytes:
        raise job.make_size_error(records.format_location(largest), f"{sizes[largest] / MB:.1f}")
    ends = sizes.cumsum()
    start = byte_offset = 0
    while start < count:
        bytes_left = int(ends[-1]) - byte_offset
        parts = max(-(-bytes_left // limits.batch_bytes), -(-(count - start) // limits.batch_rows))
        even_stop = int(ends.searchsorted(byte_offset + bytes_left // parts)) + 1 if parts > 1 and bytes_left else count
        max_stop = min(int(ends.searchsorted(byte_offset + limits.batch_bytes, "right")), start + limits.batch_rows)
        stop = max(min(even_stop, max_stop), start + 1)
        yield _make_batch(records, start, stop), int(ends[stop - 1]) - byte_offset
        start, byte_offset = stop, int(ends[stop - 1])


def _make_partition_column(value: str | None, count: int) -> pa.Array:
    is_number = value is not None and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value)
    return pa.repeat(pa.scalar(int(value or 0) if is_number else value), count)


def _make_batch(records: Records, start: int, stop: int) -> Batch:
    job, (columns, kept, _) = records.job, records.mapping
    reading, count = job.reading, stop - start
    row_errors = {row - start: error for row, error in (records.row_errors or {}).items() if start <= row < stop}

    def read_column(name: str, as_text: bool) -> pa.Array:
        array = arrays.decode_array(records.values[name].slice(start, count))
        try:
            array, invalid = arrays.repair_utf8(arrays.cast_to_strings(array) if as_text else array)
        except pa.ArrowNotImplementedError:
            advice = "Name a column of text, or a field within one, as in outer.inner."
            raise InputError(f"{job.source.name}: column {name!r} holds {array.type}, not text. {advice}") from None
        except pa.ArrowInvalid as error:
            raise InputError(f"{job.source.name}: column {name!r} is damaged ({error}). Leave it out.") from None
        for row in invalid if reading.on_error != "replace" else ():
            row_errors.setdefault(row, _make_encoding_error(job, name))
        return array

    text_columns = [read_column(name, as_text=True) for name in columns.text]
    texts = arrays.join_columns(text_columns)
    column_lengths = measure_columns(text_columns, [records.values[name].slice(start, count) for name in columns.text])
    del text_columns
    ids = None if columns.id is None else read_column(columns.id, as_text=True)
    for row in () if ids is None else (arrays.compute_row_sizes(ids) == 0).nonzero()[0].tolist():
        advice = "Fill it in, choose another --id-column, or pass --on-error skip."
        row_errors.setdefault(row, RowError(f"the id in {columns.id!r} is missing", advice))
    if columns.id is not None and arrays.is_list(records.values[columns.id].type):
        row_errors = dict.fromkeys(range(count), make_nested_id_error(columns.id, [])) | row_errors
    fields = {field_name: read_column(name, as_text=False) for field_name, name in kept.items()}
    for field_name, format in parse_date_formats(reading).items():
        if not pa.types.is_temporal((cells := fields[field_name]).type):
            fields[field_name], invalid_rows = arrays.parse_dates(cells, format)
            for row in invalid_rows:
                reason = f"{cells[row].as_py()!r:.60} in {field_name!r} is not a date like {format}"
                row_errors.setdefault(row, RowError(reason, "Change --date-format, or pass --on-error skip."))

    numbers = np.arange(count)
    skipped = tuple(
        SkippedRecord(records.format_location(start + row), row_errors[row].reason) for row in sorted(row_errors)
    )
    if skipped:
        if reading.on_error != "skip":
            raise InputError(f"{skipped[0].location}: {skipped[0].reason}. {row_errors[min(row_errors)].advice}")
        numbers = np.delete(numbers, list(row_errors))
        texts, ids = texts.take(numbers), None if ids is None else ids.take(numbers)
        column_lengths = None if column_lengths is None else column_lengths[numbers]
        fields = {name: array.take(numbers) for name, array in fields.items()}
    source_bytes = records.source_bytes * stop // records.size - records.source_bytes * start // records.size
    counts = ReadCounts() if start else records.counts
    return Batch(
        records.make_spans(start, stop, row_errors),
        texts,
        ids,
        fields,
        numbers,
        skipped,
        columns,
        source_bytes,
        column_lengths,
        counts,
        bool(records.file_jobs),
    )


def make_nested_id_error(column_name: str, value: object) -> RowError:
    if isinstance(value, dict):
        inner = shlex.quote(f"{column_name}.{next(iter(value), 'NAME')}")
        advice = f"Name a field within it, as in --id-column {inner}, or pass --on-error skip."
        return RowError(f"the id in {column_name!r} is an object", advice)
    advice = "Give each document a record of its own, choose another --id-column, or pass --on-error skip."
    return RowError(f"the id in {column_name!r} is a list", advice)


def _make_encoding_error(job: ReadJob, column_name: str) -> RowError:
    if job.source.format in ("parquet", "arrow", "xlsx", "memory"):
        return RowError(f"{column_name!r} is not valid UTF-8", "Pass --on-error replace or --on-error skip.")
    advice = (
        "Name the file's encoding, as in --encoding cp1252 or --encoding utf-16, or pass --on-error replace or skip."
    )
    return RowError(f"{column_name!r} is not valid {job.reading.encoding.upper()}", advice)
