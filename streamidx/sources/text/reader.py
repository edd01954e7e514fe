"""Text reader: splits a file into blocks of complete records. The scan is sequential; workers decode the blocks."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streamidx.errors import InputError
from streamidx.kernels.strings import allocate_strings
from streamidx.kernels.types import I64, U8
from streamidx.messages import get_logger
from streamidx.options import MB
from streamidx.sources.batch import ReadCounts
from streamidx.sources.columns import ColumnMapping, select_columns
from streamidx.sources.records import CELL_BYTES, NO_COLUMNS, SKIP_ADVICE, EndOfSource, Gap, ReadJob, Records, RowError
from streamidx.sources.text import json_fields
from streamidx.sources.text.csv_header import Header, read_header
from streamidx.sources.text.csv_scanner import (
    AMBIGUOUS_QUOTES,
    BROKEN_QUOTE,
    LF,
    NO_QUOTES,
    QUOTE,
    STRAY_RETURN,
    Dialect,
    ScanResult,
    allocate_scan_output,
    copy_cells,
    copy_escaped_cells,
    measure_cells,
    scan_records,
)
from streamidx.sources.text.json_decoder import iter_decoded_fields
from streamidx.sources.text.json_scanner import scan_values
from streamidx.sources.text.window import PADDING, READ_BYTES, Window, open_window

log = get_logger(__name__)

LINE_BREAK = re.compile(rb"[\r\n]")
# The end of a quoted cell: an odd run of quotes, and what follows it.
CLOSING_QUOTE = re.compile(rb'(?<!")(?:"")*+" *+(.)', re.DOTALL)


class Block(NamedTuple):
    """The raw bytes of complete records, with the byte ranges of their selected cells."""

    job: ReadJob
    header: Header
    data: U8
    cells: I64  # by record and column, a start and a stop in `data`
    error_codes: I64
    offsets: I64
    lines: I64
    last: bool
    source_bytes: int
    counts: ReadCounts
    decompressor_bytes: int  # held by the scan while the block is decoded

    @property
    def rows(self) -> int:
        return len(self.error_codes)

    @property
    def size(self) -> int:
        return len(self.data) - PADDING

    @property
    def largest_record(self) -> int:
        return int(np.diff(self.offsets).max(initial=0))

    @property
    def overhead(self) -> int:
        """Bytes of the window buffer that `data` references, plus the offset arrays and the decompressor."""
        window = self.data.base if isinstance(self.data.base, np.ndarray) else self.data
        offset_bytes = self.cells.nbytes + 3 * self.offsets.nbytes
        if self.header.json_layout:
            offset_bytes += 2 * min(CELL_BYTES * self.rows * len(self.header.mapping.kept), self.job.limits.batch_bytes)
        return len(window) + offset_bytes + self.decompressor_bytes

    def iter_records(self) -> Iterator[Records]:
        if self.header.json_layout:
            yield from self._iter_json_records()
            return
        mapping = self.header.mapping
        required_names = set(mapping.required)
        required = [name for name in self.header.names if name in required_names]
        values = {name: self._decode_column(slot) for slot, name in enumerate(required)}
        row_errors = {row: self._make_row_error(row) for row in self.error_codes.nonzero()[0].tolist()}
        yield Records(
            self.job, mapping, values, self.offsets, self.last, self.source_bytes, self.lines, row_errors, self.counts
        )

    def _iter_json_records(self) -> Iterator[Records]:
        for part in iter_decoded_fields(self.job, self.header.mapping, self.data, self.cells[:, 0], self.lines):
            is_final, bounds = part.stop == self.rows, slice(part.start, part.stop + 1)
            yield Records(
                self.job,
                part.mapping,
                part.columns,
                self.offsets[bounds],
                self.last and is_final,
                self.source_bytes if is_final else 0,
                self.lines[bounds],
                part.row_errors,
                ReadCounts(replaced_surrogates=part.surrogate_count),
            )

    def _decode_column(self, slot: int) -> pa.Array:
        cells, stride = self.cells.ravel()[2 * slot :], 2 * self.cells.shape[1]
        strings = allocate_strings(self.rows, measure_cells(cells, stride))
        if self.header.dialect.escape == QUOTE:
            copy_cells(self.data, cells, stride, strings)
        else:
            copy_escaped_cells(self.data, cells, stride, self.header.dialect, strings)
        return strings.to_arrow()

    def _make_row_error(self, row: int) -> RowError:
        error_code, width = self.error_codes[row], len(self.header.names)
        if error_code == AMBIGUOUS_QUOTES:
            # Not a row error: skipping it could drop any number of good rows.
            raise InputError(
                f"{self.job.source.name}, line {self.lines[row] + 1}: quotes join several lines into one row, though "
                "they would also fit as separate rows. Pass --no-quotes if they are rows, or --multiline-cells if not."
            )
        if error_code == STRAY_RETURN:
            reason = "a carriage return (\\r) is in an unquoted cell, in a file whose lines end in a line feed"
            return RowError(reason, "Remove it or quote the cell, or pass --on-error skip.")
        start, stop = np.maximum(self.offsets[row : row + 2] - self.offsets[-1] + self.size, 0)
        if self.header.dialect.escape == QUOTE and b'\\"' in self.data[start:stop].tobytes():
            advice = "If a backslash escapes quotes in this file, as in Spark's, pass --escape-char '\\'. "
            return RowError('the row is malformed, and has a quote after a backslash (\\")', advice + SKIP_ADVICE)
        if error_code == BROKEN_QUOTE:
            advice = "Fix the row, or pass --on-error skip, or --no-quotes if quotes are plain text in this file."
            return RowError("a quote opens here and never closes, or text follows the closing quote", advice)
        cell_count, column_phrase = int(error_code), "columns are" if width > 1 else "column is"
        reason = f"the row has {cell_count} cell{'s' * (cell_count > 1)}, but {width} {column_phrase} named"
        if cell_count < width:
            return RowError(reason, SKIP_ADVICE)
        if width == 1:
            other = "'|'" if self.header.dialect.delimiter == ord("\t") else "tab"
            advice = f"If each line is one cell, pass a --delimiter that the file lacks, such as {other}. "
            return RowError(reason, advice + "If the first row is a title, pass --skip-rows. Or pass --on-error skip.")
        advice = "Quote cells that hold the delimiter, name every column with --column-names and --skip-rows, "
        return RowError(reason, advice + "or pass --on-error skip.")


def read_column_mapping(job: ReadJob) -> ColumnMapping | None:
    with open_window(job) as window:
        header = _read_format_header(job, window)
    return header.mapping if header and header.mapping.columns.text else None


def iter_blocks(job: ReadJob, gaps: Sequence[Gap]) -> Iterator[Block | EndOfSource]:
    with open_window(job) as window:
        header = _read_format_header(job, window)
        if header is None or not header.mapping.columns.text:
            yield EndOfSource(job, mapping=header.mapping if header else NO_COLUMNS)
            return
        for gap in gaps:
            window.move_to(gap.start)
            yield from _scan_blocks(job, header, window, gap)


def _read_format_header(job: ReadJob, window: Window) -> Header | None:
    if job.source.format in ("csv", "tsv"):
        return read_header(job, window)
    if job.source.format != "jsonl":
        mapping = select_columns(job.source, ["text"], [], job.reading)
        return Header(["text"], Dialect(LF, NO_QUOTES, skips_spaces=False, keeps_blank_rows=True), mapping, 0)
    sample = json_fields.read_sample(job, window)
    if not sample.records:
        return None
    dialect = Dialect(LF, NO_QUOTES, skips_spaces=True, keeps_blank_rows=False)
    return Header(["text"], dialect, json_fields.select_fields(job, sample), 0, sample.layout)


def _scan_blocks(job: ReadJob, header: Header, window: Window, gap: Gap) -> Iterator[Block]:
    """Yield the blocks that cover `gap`, growing the window when it holds no complete record."""
    limits = job.limits
    required, encoded_names = set(header.mapping.required), np.frombuffer(header.encode_names(), np.uint8)
    is_required = np.array([len(header.names) == 1 or name in required for name in header.names])
    slots, width = np.where(is_required, is_required.cumsum() - 1, -1), int(is_required.sum())
    start, line = gap.start, gap.line if gap.start else header.lines
    progress = window.estimate_source_offset() if start else 0
    fill_bytes, has_unclosed_quote = limits.batch_bytes, False
    while True:
        window.fill(fill_bytes)
        size = window.size if gap.stop is None else min(window.size, gap.stop - window.offset)
        at_end = window.offset + size == gap.stop or (window.at_end and size == window.size)
        capacity = min(limits.batch_rows, size + 1, limits.batch_bytes // (2 * CELL_BYTES * max(width, 1)) + 1)
        output = allocate_scan_output(capacity, width)
        target_bytes = 1 if has_unclosed_quote else limits.batch_bytes
        if header.json_layout in (json_fields.VALUES, json_fields.ARRAY):
            result = ScanResult(scan_values(window.data, size, at_end, target_bytes, output))
        else:
            is_final = at_end or has_unclosed_quote
            result = ScanResult(
                *scan_records(window.data, size, is_final, target_bytes, header.dialect, encoded_names, slots, output)
            )
        record_count = result.record_count
        scanned_bytes = int(output.offsets[record_count])
        if not scanned_bytes and not at_end:
            if size > limits.record_bytes:
                _check_oversized_record(job, header.dialect, window, result.open_quote, line)
                has_unclosed_quote = True
            fill_bytes = min(max(2 * size, limits.batch_bytes), max(limits.record_bytes, size) + 2)
            continue
        if record_count < capacity and scanned_bytes < target_bytes and not at_end and not fill_bytes:
            # The rest of the window would make a small block, so refill it and scan again.
            fill_bytes = limits.batch_bytes
            continue
        data, offsets = window.data[: scanned_bytes + PADDING], output.offsets[: record_count + 1] + window.offset
        window.move_to(window.offset + scanned_bytes)
        is_done = at_end and scanned_bytes == size
        offsets = np.concatenate([[start], offsets[1:] if record_count else offsets])
        cells, lines = output.cells.reshape(capacity, width, 2)[:record_count], output.lines[: record_count + 1] + line
        last = is_done and gap.stop is None
        new_progress = (job.source.size or 0) if last else max(window.estimate_source_offset(), progress)
        if last and header.json_layout == json_fields.ARRAY:
            _check_array_end(job, data[:scanned_bytes])
        counts = ReadCounts(
            blank_rows=0 if header.json_layout else result.blank_row_count,
            repeated_headers=result.repeated_header_count * (len(slots) > 1),
            possible_headers=result.repeated_header_count * (len(slots) == 1),
        )
        error_codes, source_bytes = output.error_codes[:record_count], new_progress - progress
        yield Block(
            job, header, data, cells, error_codes, offsets, lines, last, source_bytes, counts, window.decompressor_bytes
        )
        if is_done:
            return
        start, line, progress, has_unclosed_quote = window.offset, int(lines[-1]), new_progress, False
        # If the row limit ended the block, scan the rest of the window without a refill, which would copy it.
        fill_bytes = 0 if record_count == capacity else limits.batch_bytes


def _check_array_end(job: ReadJob, data: U8) -> None:
    """`data` is the last block, which includes whatever follows the last record."""
    if not data.tobytes().rstrip().endswith(b"]"):
        message = f"{job.source.name} ends before its JSON array is closed, so it may be truncated."
        if job.reading.on_error != "skip":
            raise InputError(f"{message} Restore the file, or pass --on-error skip to index the records that it has.")
        log.warning(message)


def _check_oversized_record(job: ReadJob, dialect: Dialect, window: Window, quote_offset: int, line: int) -> None:
    """Raise LimitError for a record over `record_bytes`.

    Return instead if the quote at `quote_offset` is never properly closed, which is a row error.
    """
    location, size = f"{job.source.name}, line {line + 1}", f"over {job.limits.record_bytes / MB:.1f}"
    if quote_offset < 0 or not LINE_BREAK.search(window.data.data, quote_offset, window.size - 1):
        raise job.make_size_error(location, size)
    if job.source.location is None:
        raise job.make_size_error(location, size, " If a quote opens here and never closes, fix the row.")
    with open_window(job) as lookahead:
        lookahead.move_to(window.offset + quote_offset + 1)
        while chunk := lookahead.peek(READ_BYTES):
            # Do not end a chunk inside a run of quotes or the spaces after it.
            searchable = chunk + b"\n" if len(chunk) < READ_BYTES else chunk.rstrip(b'" ') or chunk
            if b'"' in searchable and (end := CLOSING_QUOTE.search(searchable)):
                if end[1] in bytes([dialect.delimiter]) + b"\r\n" or dialect.escape != QUOTE:
                    raise job.make_size_error(location, size)
                return
            lookahead.move_to(lookahead.offset + min(len(searchable), len(chunk)))
