"""Kernels that find the records and cells of CSV, TSV and plain lines.

Arrow's CSV reader is not used: it cannot say at which byte or line a record starts, and it lets an unclosed quote
swallow rows.
"""

from typing import NamedTuple

import numpy as np

from streamidx.kernels.intrinsics import count_ones, match_byte, trailing_zeros
from streamidx.kernels.jit import inline, kernel, subroutine
from streamidx.kernels.strings import Strings, copy_bytes
from streamidx.kernels.types import I64, U8

LF, CR, SPACE, TAB, QUOTE = b'\n\r \t"'

# Quoting modes: a badly closed quote is an error (strict) or literal text (lenient); or all quotes are literal.
STRICT_QUOTES, LENIENT_QUOTES, NO_QUOTES = range(3)
# Error codes of a record. A positive code is its cell count, where that differs from the header's.
NO_ERROR, BROKEN_QUOTE, STRAY_RETURN, AMBIGUOUS_QUOTES = 0, -1, -2, -3
# Returned by `_find_closing_quote` in place of an offset.
NOT_CLOSED, NEEDS_MORE = -1, -2


class Dialect(NamedTuple):
    delimiter: int  # LF where a line is one cell
    quoting: int
    skips_spaces: bool  # after a delimiter, or at the start of a line that is one cell
    keeps_blank_rows: bool
    escape: int = QUOTE  # a quote is always escaped by another
    has_line_feeds: bool = False  # the header ends in LF, so a lone CR may be a mistake
    checks_multiline_cells: bool = False  # a quoted cell of lines that would each fit as a row is AMBIGUOUS_QUOTES


class ScanOutput(NamedTuple):
    """Output buffers of `scan_records`. `offsets` and `lines` have an extra entry for the end of the scan."""

    offsets: I64
    lines: I64  # line breaks before each offset
    error_codes: I64
    cells: I64  # by record and slot, a start and a stop; the start of a quoted cell's content is negated


class ScanResult(NamedTuple):
    record_count: int
    open_quote: int = -1  # the offset of an opening quote that needs more data to resolve
    blank_row_count: int = 0  # ignored, though they have every column
    repeated_header_count: int = 0


def allocate_scan_output(capacity: int, column_count: int) -> ScanOutput:
    sizes = capacity + 1, capacity + 1, capacity, 2 * column_count * capacity
    return ScanOutput(*(np.empty(size, np.int64) for size in sizes))


@inline
def find_any_byte(data: U8, offset: int, size: int, a: int, b: int, c: int) -> int:
    """Return the offset of the first `a`, `b` or `c` in `data[offset:size]`, or `size`."""
    while offset < size:
        match_mask = match_byte(data, offset, a) | match_byte(data, offset, b) | match_byte(data, offset, c)
        if match_mask:
            return min(offset + trailing_zeros(match_mask), size)
        offset += 64
    return size


@inline
def skip_blanks(data: U8, offset: int, size: int, other: int) -> int:
    while offset < size and (data[offset] == SPACE or data[offset] == other):
        offset += 1
    return offset


@subroutine
def count_line_breaks(data: U8, start: int, stop: int) -> int:
    count = 0
    for offset in range(start, stop, 64):
        feeds, returns = match_byte(data, offset, LF), match_byte(data, offset, CR)
        if returns:
            feeds |= returns & ~match_byte(data, offset + 1, LF)
        count += count_ones(feeds << max(offset + 64 - stop, 0))
    return count


@subroutine
def _count_byte(data: U8, start: int, stop: int, byte: int) -> int:
    count = 0
    for offset in range(start, stop, 64):
        count += count_ones(match_byte(data, offset, byte) << max(offset + 64 - stop, 0))
    return count


@subroutine
def _find_closing_quote(data: U8, offset: int, size: int, at_end: bool, delimiter: int, escape: int) -> int:
    while True:
        offset = find_any_byte(data, offset, size, QUOTE, escape, escape)
        if offset == size:
            return NOT_CLOSED if at_end else NEEDS_MORE
        if data[offset] == QUOTE and (offset + 1 == size or data[offset + 1] != QUOTE):
            break
        offset += 2
    after = offset + 1 if delimiter == SPACE else skip_blanks(data, offset + 1, size, SPACE)
    if after == size:
        return offset if at_end else NEEDS_MORE
    return offset if data[after] == delimiter or data[after] == LF or data[after] == CR else NOT_CLOSED


@subroutine
def _find_escaped_cell_end(data: U8, offset: int, size: int, delimiter: int, escape: int) -> int:
    while offset < size and data[offset] != delimiter and data[offset] != LF and data[offset] != CR:
        offset += 2 if data[offset] == escape else 1
    return min(offset, size)


@subroutine
def _could_be_rows(data: U8, start: int, stop: int, delimiter: int, width: int) -> bool:
    """Whether the first and last lines of a record each have `width` cells, and no quote inside it is doubled."""
    last_line = stop
    while data[last_line - 1] != LF and data[last_line - 1] != CR:
        last_line -= 1
    first_count = _count_byte(data, start, find_any_byte(data, start, stop, LF, CR, CR), delimiter)
    if first_count != width - 1 or _count_byte(data, last_line, stop, delimiter) != width - 1:
        return False
    # A writer that quotes cells doubles the quotes within them. Alone, such a pair may be another row's empty cell.
    offset = find_any_byte(data, start, stop, QUOTE, QUOTE, QUOTE)
    while offset + 2 < stop:
        if data[offset + 1] == QUOTE and (data[offset - 1] >= SPACE or data[offset + 2] >= SPACE) and offset > start:
            return False
        offset = find_any_byte(data, offset + 1, stop, QUOTE, QUOTE, QUOTE)
    return True


@inline
def _matches_header(data: U8, offset: int, stop: int, header: U8, delimiter: int) -> bool:
    """Compare with `header`, which is lower-case and has no quotes, spaces or byte order mark."""
    if data[offset] == 0xEF and data[offset + 1] == 0xBB and data[offset + 2] == 0xBF:
        offset += 3
    matched = 0
    while offset < stop:
        byte = data[offset] | 0x20 if 0x41 <= data[offset] <= 0x5A else data[offset] | 0
        if matched < len(header) and byte == header[matched]:
            matched += 1
        elif byte != QUOTE and byte != SPACE and (byte != delimiter or matched < len(header)):
            return False
        offset += 1
    return matched == len(header)


@kernel
def scan_records(
    data: U8, size: int, at_end: bool, target_bytes: int, dialect: Dialect, header: U8, slots: I64, output: ScanOutput
) -> tuple[int, int, int, int]:
    """Scan complete records until `output` is full or `target_bytes` is reached. Return the fields of a ScanResult.

    `slots` maps each column to its slot in `output.cells`, or -1. Records that match a nonempty `header` are counted,
    and left out unless they have one cell, which may as well be a value.
    """
    delimiter, width = dialect.delimiter, len(slots)
    stride = len(output.cells) // len(output.error_codes)
    count = start = line = blank_row_count = repeated_header_count = 0
    open_quote = -1
    while count < len(output.error_codes) and start < min(size, target_bytes):
        output.cells[count * stride : (count + 1) * stride].fill(0)
        offset, column, last_nonempty_column, line_break_count, error_code = start, 0, 0, 0, NO_ERROR
        while True:
            if dialect.skips_spaces and (column or delimiter == LF):
                offset = skip_blanks(data, offset, size, TAB if delimiter == LF else SPACE)
            first, closing_quote = offset, NOT_CLOSED
            if offset < size and data[offset] == QUOTE and dialect.quoting != NO_QUOTES:
                closing_quote = _find_closing_quote(data, offset + 1, size, at_end, delimiter, dialect.escape)
                if closing_quote == NEEDS_MORE:
                    open_quote, offset = offset, size
                    break
                if closing_quote == NOT_CLOSED and dialect.quoting == STRICT_QUOTES:
                    # The record ends with this line, so that the rows after it are not lost with it.
                    error_code, offset = BROKEN_QUOTE, find_any_byte(data, offset, size, LF, CR, CR)
                    break
            if closing_quote >= 0:
                line_break_count += count_line_breaks(data, offset, closing_quote)
                first, offset = -(offset + 1), closing_quote + 1
            if dialect.escape == QUOTE or closing_quote >= 0:
                offset = find_any_byte(data, offset, size, delimiter, LF, CR)
            else:
                offset = _find_escaped_cell_end(data, offset, size, delimiter, dialect.escape)
                line_break_count += count_line_breaks(data, first, offset)
            stop = closing_quote if closing_quote >= 0 else offset
            if column < width and slots[column] >= 0:
                cell = count * stride + 2 * slots[column]
                output.cells[cell], output.cells[cell + 1] = first, stop
            column += 1
            is_quoted = closing_quote >= 0
            if (stop > -first or column <= width) if is_quoted else skip_blanks(data, first, stop, TAB) < stop:
                last_nonempty_column = column
            if offset == size or data[offset] == LF or data[offset] == CR:
                break
            offset += 1
        if dialect.has_line_feeds and start < offset < size - 1 and data[offset] == CR:
            line_end = find_any_byte(data, offset + 1, size, LF, CR, CR)
            if line_end == size and not at_end:
                break
            # Unless both sides of the CR fit as rows, it is within a cell.
            if line_end > offset + 1 and min(column - 1, _count_byte(data, offset, line_end, delimiter)) < max(
                width - 1, 1
            ):
                error_code, offset = STRAY_RETURN, find_any_byte(data, offset, size, LF, LF, LF)
        if not at_end and (offset == size or (offset + 1 == size and data[offset] == CR)):
            break
        if error_code == NO_ERROR and (column < width or last_nonempty_column > width):
            error_code = column if column < width else last_nonempty_column
        if (
            line_break_count
            and dialect.checks_multiline_cells
            and _could_be_rows(data, start, offset, delimiter, width)
        ):
            error_code = AMBIGUOUS_QUOTES
        is_blank = error_code >= 0 and not last_nonempty_column
        if is_blank and (error_code or not dialect.keeps_blank_rows):
            blank_row_count += error_code == NO_ERROR
        else:
            is_header = len(header) > 0 and _matches_header(data, start, offset, header, delimiter)
            repeated_header_count += is_header
            if not is_header or width == 1:
                output.offsets[count], output.lines[count], output.error_codes[count] = start, line, error_code
                count += 1
        line += line_break_count + 1
        start = min(offset + (2 if offset + 1 < size and data[offset] == CR and data[offset + 1] == LF else 1), size)
    output.offsets[count], output.lines[count] = start, line
    return count, open_quote, blank_row_count, repeated_header_count


@kernel
def measure_cells(cells: I64, stride: int) -> int:
    """Return the total bytes of one column's cells, whose bounds are `stride` apart."""
    size = 0
    for cell in range(0, len(cells), stride):
        size += cells[cell + 1] - abs(cells[cell])
    return size


@kernel
def copy_cells(data: U8, cells: I64, stride: int, target: Strings) -> None:
    """Copy one column's cells, undoing the doubled quotes of quoted ones."""
    size = 0
    for row in range(len(target.offsets) - 1):
        offset, stop = abs(cells[stride * row]), cells[stride * row + 1]
        while offset < stop:
            run_end = (
                min(find_any_byte(data, offset, stop, QUOTE, QUOTE, QUOTE) + 1, stop)
                if cells[stride * row] < 0
                else stop
            )
            copy_bytes(data, offset, run_end - offset, target.data, size)
            size += run_end - offset
            offset = run_end + 1
        target.offsets[row + 1] = size


@kernel
def copy_escaped_cells(data: U8, cells: I64, stride: int, dialect: Dialect, target: Strings) -> None:
    """Like `copy_cells`, and drop the escape character before a quote, a delimiter, a line break or itself."""
    size = 0
    for row in range(len(target.offsets) - 1):
        offset, stop = abs(cells[stride * row]), cells[stride * row + 1]
        while offset < stop:
            byte, next_byte = data[offset], data[offset + 1] | 0
            is_escape = byte == dialect.escape and (
                next_byte in (QUOTE, LF, CR) or next_byte == dialect.delimiter or next_byte == byte
            )
            offset += offset + 1 < stop and (is_escape or (byte == QUOTE and cells[stride * row] < 0))
            target.data[size] = data[offset]
            offset, size = offset + 1, size + 1
        target.offsets[row + 1] = size
