"""Kernels that delimit JSON records, and locate and decode their selected fields. Other values are not validated."""

from streamidx.kernels.jit import inline, kernel, subroutine
from streamidx.kernels.strings import Strings, copy_bytes
from streamidx.kernels.types import I64, U8, Bools
from streamidx.sources.text.csv_scanner import (
    CR,
    LF,
    NO_ERROR,
    QUOTE,
    SPACE,
    TAB,
    ScanOutput,
    count_line_breaks,
    find_any_byte,
    skip_blanks,
)

BACKSLASH, COLON, COMMA, OPEN_BRACE, CLOSE_BRACE, OPEN_BRACKET, CLOSE_BRACKET, LETTER_U = b"\\:,{}[]u"
# Maps the character after a backslash to the byte that it encodes, or to 0.
ESCAPES = bytes(dict(zip(b'"\\/bfnrt', b'"\\/\b\f\n\r\t', strict=True)).get(letter, 0) for letter in range(256))
MALFORMED = -1
WHITESPACE_MASK = 1 << SPACE | 1 << LF | 1 << TAB | 1 << CR
NULL = tuple(b"null")
REPLACEMENT_CHARACTER = 0xFFFD
# Levels of containers whose types fit in the bits of an integer.
MAX_TRACKED_DEPTH = 62


@inline
def _is_whitespace(byte: int) -> bool:
    return byte <= SPACE and WHITESPACE_MASK >> byte & 1 == 1


@inline
def _skip_whitespace(data: U8, offset: int, stop: int) -> int:
    while offset < stop and _is_whitespace(data[offset]):
        offset += 1
    return offset


@inline
def _find_string_end(data: U8, offset: int, stop: int, terminator: int) -> int:
    """Return the offset just past the string that opens at `offset`, or past an earlier `terminator`."""
    while True:
        offset = before = find_any_byte(data, offset + 1, stop, QUOTE, terminator, terminator)
        if offset == stop:
            return MALFORMED
        while data[before - 1] == BACKSLASH:
            before -= 1
        if (offset - before) % 2 == 0:
            return offset + 1


@subroutine
def _find_record_end(data: U8, start: int, size: int) -> int:
    """Return the end of the value at `start`, or `size` if it may continue.

    So that a malformed record does not absorb the following ones, a string ends with its line, and an object at a brace
    where no value can start.
    """
    offset, depth, list_levels, expects_value = start, 0, 0, True
    while offset < size:
        byte = data[offset]
        if depth == 0 and offset > start and (byte <= SPACE or byte in (COMMA, CLOSE_BRACKET, OPEN_BRACE)):
            return offset
        if byte == QUOTE:
            offset, expects_value = _find_string_end(data, offset, size, LF), False
            if offset == MALFORMED:
                return size
            continue
        if byte in (OPEN_BRACE, OPEN_BRACKET):
            if byte == OPEN_BRACE and not expects_value and depth < MAX_TRACKED_DEPTH:
                return offset
            depth, expects_value = depth + 1, byte == OPEN_BRACKET
            if depth <= MAX_TRACKED_DEPTH:
                list_levels = list_levels & ~(1 << depth) | expects_value << depth
        elif byte in (CLOSE_BRACE, CLOSE_BRACKET):
            depth, expects_value = depth - 1, False
            if depth <= 0:
                return offset + 1
        elif byte > SPACE:
            expects_value = byte == COLON or (byte == COMMA and list_levels >> min(depth, MAX_TRACKED_DEPTH) & 1 == 1)
        offset += 1
    return size


@kernel
def scan_values(data: U8, size: int, at_end: bool, target_bytes: int, output: ScanOutput) -> int:
    """Scan complete top-level values until `output` is full or `target_bytes` is reached, and return their count.

    The brackets and commas of enclosing arrays are skipped like whitespace, so a scan can start after any record.
    """
    count = end = line = 0
    while count < len(output.error_codes) and end < target_bytes:
        start = end
        while start < size and (_is_whitespace(data[start]) or data[start] in (COMMA, OPEN_BRACKET, CLOSE_BRACKET)):
            start += 1
        stop = _find_record_end(data, start, size)
        if stop == size and not at_end:
            break
        line += count_line_breaks(data, end, start)
        end = stop
        if start == size:
            break
        output.offsets[count], output.lines[count], output.error_codes[count] = start, line, NO_ERROR
        output.cells[2 * count], output.cells[2 * count + 1] = start, stop
        line += count_line_breaks(data, start, stop)
        count += 1
    output.offsets[count], output.lines[count] = end, line
    return count


@kernel
def find_value_end(data: U8, start: int, stop: int) -> int:
    offset, depth = start, 0
    while 0 <= offset < stop:
        byte = data[offset]
        is_closing = (byte == CLOSE_BRACE) | (byte == CLOSE_BRACKET)
        if depth == 0 and (is_closing or byte == COMMA or byte <= SPACE):
            return offset if offset > start else MALFORMED
        is_opening = (byte == OPEN_BRACE) | (byte == OPEN_BRACKET)
        if depth == 0 and offset > start and (is_opening or byte == QUOTE):
            break
        offset = _find_string_end(data, offset, stop, QUOTE) if byte == QUOTE else offset + 1
        depth += is_opening - is_closing
        if depth == 0 and (is_closing or byte == QUOTE):
            return offset
    return MALFORMED


@kernel
def count_items(data: U8, offset: int, stop: int) -> int:
    """Return an upper bound on the number of keys and values within `data[offset:stop]`."""
    count = 0
    while 0 <= offset < stop:
        byte = data[offset]
        count += byte in (COMMA, COLON, OPEN_BRACE, OPEN_BRACKET)
        offset = _find_string_end(data, offset, stop, QUOTE) if byte == QUOTE else offset + 1
    return count


@subroutine
def _parse_code_unit(data: U8, offset: int, stop: int) -> int:
    """The value of the \\uXXXX at `offset`."""
    if offset + 6 > stop or data[offset] != BACKSLASH or data[offset + 1] != LETTER_U:
        return MALFORMED
    unit = 0
    for position in range(offset + 2, offset + 6):
        digit, letter = data[position] - 0x30, (data[position] | 0x20) - 0x61
        if not (0 <= digit < 10 or 0 <= letter < 6):
            return MALFORMED
        unit = unit * 16 + (digit if digit < 10 else letter + 10)
    return unit


@subroutine
def _unescape(data: U8, offset: int, stop: int, escapes: U8, target: U8, size: int) -> tuple[int, int]:
    """Append a string's content to `target[:size]`. Return the new size and the count of unpaired surrogates."""
    surrogate_count = 0
    while offset < stop:
        if data[offset] != BACKSLASH:
            length = find_any_byte(data, offset, stop, BACKSLASH, BACKSLASH, BACKSLASH) - offset
            copy_bytes(data, offset, length, target, size)
            offset, size = offset + length, size + length
        elif escapes[data[offset + 1]]:
            target[size] = escapes[data[offset + 1]]
            offset, size = offset + 2, size + 1
        else:
            code = _parse_code_unit(data, offset, stop)
            if code == MALFORMED:
                return MALFORMED, 0
            offset += 6
            if code >> 10 == 0x36 and _parse_code_unit(data, offset, stop) >> 10 == 0x37:
                code = 0x10000 + ((code & 0x3FF) << 10) + (_parse_code_unit(data, offset, stop) & 0x3FF)
                offset += 6
            elif code >> 11 == 0x1B:
                code, surrogate_count = REPLACEMENT_CHARACTER, surrogate_count + 1
            extra_bytes = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
            target[size] = (0xFF80 >> extra_bytes | code >> 6 * extra_bytes) & 0xFF if extra_bytes else code
            for byte in range(1, extra_bytes + 1):
                target[size + byte] = 0x80 | (code >> 6 * (extra_bytes - byte)) & 0x3F
            size += extra_bytes + 1
    return size, surrogate_count


@inline
def _score_key_match(key: U8, size: int, names: Strings, name: int) -> int:
    """2 for the same bytes, 1 for the same apart from ASCII case and surrounding spaces, else 0."""
    start, length = names.offsets[name], names.offsets[name + 1] - names.offsets[name]
    first = 0 if size == length else skip_blanks(key, 0, size, SPACE)
    if first + length > size or skip_blanks(key, first + length, size, SPACE) != size:
        return 0
    score = 2 if size == length else 1
    for offset in range(length):
        key_byte, name_byte = key[first + offset], names.data[start + offset]
        if key_byte != name_byte:
            if key_byte ^ name_byte != 0x20 or not 0x61 <= key_byte | 0x20 <= 0x7A:
                return 0
            score = 1
    return score


@kernel
def find_fields(data: U8, lines: I64, names: Strings, escapes: U8, key: U8, values: I64, malformed: Bools) -> None:
    """For each (start, stop) pair in `lines`, write to `values` the byte range of the value of each of `names`."""
    count = len(names.offsets) - 1
    for row in range(len(malformed)):
        stop = lines[2 * row + 1]
        offset = _skip_whitespace(data, lines[2 * row], stop)
        expected, malformed[row] = OPEN_BRACE, True
        while offset < stop and data[offset] == expected:
            offset = _skip_whitespace(data, offset + 1, stop)
            if offset == stop or data[offset] != QUOTE:
                offset = offset if expected == OPEN_BRACE else stop
                expected = COMMA
                break
            key_end = find_value_end(data, offset, stop)
            colon = stop if key_end == MALFORMED else _skip_whitespace(data, key_end, stop)
            start = _skip_whitespace(data, colon + 1, stop)
            end = find_value_end(data, start, stop) if colon < stop and data[colon] == COLON else MALFORMED
            if end == MALFORMED:
                offset = stop
                break
            size, _ = _unescape(data, offset + 1, key_end - 1, escapes, key, 0)
            for name in range(count):
                cell = 2 * (row * count + name)
                if _score_key_match(key, size, names, name) > (values[cell] != 0):
                    values[cell], values[cell + 1] = start, end
            offset, expected = _skip_whitespace(data, end, stop), COMMA
        if expected == COMMA and offset < stop and data[offset] == CLOSE_BRACE:
            malformed[row] = _skip_whitespace(data, offset + 1, stop) != stop


@kernel
def find_slice_starts(data: U8, values: I64, max_bytes: int, starts: I64) -> int:
    """Divide the rows of `values` into slices with at most `max_bytes` of lists and objects, or of one row.

    `starts` has an entry for each row. Write the first row of each slice but the first to it, and return their count.
    """
    stride = len(values) // max(len(starts), 1)
    count = slice_bytes = 0
    for row in range(len(starts)):
        row_bytes = 0
        for cell in range(row * stride, (row + 1) * stride, 2):
            # Only "[" and "{" give this result.
            if data[values[cell]] | 0x20 == OPEN_BRACE:
                row_bytes += values[cell + 1] - values[cell]
        if slice_bytes and slice_bytes + row_bytes > max_bytes:
            starts[count], count, slice_bytes = row, count + 1, 0
        slice_bytes += row_bytes
    return count


@subroutine
def _join_strings(data: U8, start: int, stop: int, escapes: U8, target: U8, size: int) -> tuple[int, int]:
    """Like `_unescape` for the nonempty strings of a list, with a space between them. Any other item is MALFORMED."""
    initial_size, surrogate_count, offset = size, 0, start
    while offset == start or data[offset] == COMMA:
        offset = _skip_whitespace(data, offset + 1, stop)
        end = _find_string_end(data, offset, stop, QUOTE) if data[offset] == QUOTE else MALFORMED
        if end == MALFORMED:
            return MALFORMED, 0
        if size > initial_size and end - offset > 2:
            target[size] = SPACE
            size += 1
        size, count = _unescape(data, offset + 1, end - 1, escapes, target, size)
        if size == MALFORMED:
            return MALFORMED, 0
        surrogate_count, offset = surrogate_count + count, _skip_whitespace(data, end, stop)
    return (size if offset == stop - 1 and data[offset] == CLOSE_BRACKET else MALFORMED), surrogate_count


@inline
def _is_null(data: U8, start: int, stop: int) -> bool:
    return stop - start == 4 and (data[start], data[start + 1], data[start + 2], data[start + 3]) == NULL


@kernel
def copy_strings(
    data: U8, values: I64, escapes: U8, joins_lists: bool, target: Strings, is_valid: Bools, malformed: Bools
) -> int:
    """Decode one field's strings, which are given by a start and a stop that include the quotes.

    Return the count of unpaired surrogates, or MALFORMED at a value of another type.
    """
    size = surrogate_count = 0
    for row in range(len(malformed)):
        start, stop = values[2 * row], values[2 * row + 1]
        new_size, count = size, 0
        is_valid[row] = start < stop and not _is_null(data, start, stop)
        if is_valid[row] and data[start] == QUOTE:
            new_size, count = _unescape(data, start + 1, stop - 1, escapes, target.data, size)
            malformed[row] |= new_size == MALFORMED
        elif is_valid[row]:
            if not joins_lists or data[start] != OPEN_BRACKET:
                return MALFORMED
            new_size, count = _join_strings(data, start, stop, escapes, target.data, size)
            if new_size == MALFORMED and stop - start > 2:
                return MALFORMED
        size, surrogate_count = max(size, new_size), surrogate_count + count
        target.offsets[row + 1] = size
    return surrogate_count
