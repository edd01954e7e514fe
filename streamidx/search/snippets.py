"""Cuts one line out of a text, around an offset. It is what `display.to_single_line` would make of that part."""

import functools
from typing import NamedTuple

import numpy as np

from streamidx.analysis.code_points import CODE_POINT_COUNT, decode_character, find_non_ascii_code_points
from streamidx.display import measure_width, sanitize_text
from streamidx.kernels.intrinsics import load_word, store_word
from streamidx.kernels.jit import inline, subroutine
from streamidx.kernels.strings import PADDING, Strings
from streamidx.kernels.types import I32, U8, int64, uint64

# In terminal cells, where no terminal decides it.
DEFAULT_WIDTH = 100

# A character's class is its width in cells with these flags, or 0 until it has been classified.
_WIDTH_MASK, _CLASSIFIED, _WHITESPACE, _UNSAFE = 3, 4, 8, 16
# Limits the characters that have no width. Stacked scripts, such as Tibetan, have up to 3 in a cell.
_MAX_CHARACTERS_PER_CELL = 4
# Both take 3 bytes.
_ELLIPSIS, _REPLACEMENT = (int.from_bytes(character.encode(), "little") for character in "…\ufffd")
_SPACE, _LINE_FEED = b" \n"


class Cut(NamedTuple):
    """One end of a snippet."""

    offset: int
    width: int  # in cells from the anchor, with the ellipsis; negative if a character has not been classified
    has_ellipsis: bool


@functools.cache
def get_character_classes() -> U8:
    """Threads share the table. Its pages take no memory until their characters occur."""
    classes = np.zeros(CODE_POINT_COUNT, np.uint8)
    classes[:0x80] = [_classify_character(chr(code_point)) for code_point in range(0x80)]
    return classes


def classify_characters(texts: Strings) -> None:
    classes, code_points = get_character_classes(), find_non_ascii_code_points(texts.data[: texts.offsets[-1]])
    for code_point in code_points[classes[code_points] == 0].tolist():
        classes[code_point] = _classify_character(chr(code_point))


def _classify_character(character: str) -> int:
    if character.isspace():
        return _CLASSIFIED | _WHITESPACE
    sanitized = sanitize_text(character)
    return _CLASSIFIED | _UNSAFE * (sanitized != character) | measure_width(sanitized)


def allocate_snippets(text_count: int, text_bytes: int, width: int) -> U8:
    """A character takes at most 4 bytes or 3 times its size, and each side of the anchor has at most `width` cells."""
    character_bytes = min(3 * text_bytes, 2 * width * (4 * _MAX_CHARACTERS_PER_CELL + 1) * text_count)
    return np.empty(character_bytes + len("……\n".encode()) * text_count + PADDING, np.uint8)


@inline
def find_cuts(text: U8, classes: U8, anchor: int, width: int) -> tuple[Cut, Cut]:
    """Return both ends of at most `width` cells. A third of them precede `anchor`, or more where the text ends soon."""
    while anchor < len(text):
        code_point, next_offset = decode_character(text, anchor)
        if not classes[uint64(code_point)] & _WHITESPACE:
            break
        anchor = next_offset
    right = _find_cut(text, classes, anchor, len(text), width)
    left_width = width // 3 if right.has_ellipsis else max(width // 3, width - right.width)
    left = _find_cut(text, classes, anchor, int64(0), left_width)
    if left.width > 0 and (right.has_ellipsis or left.width + right.width > width):
        right = _find_cut(text, classes, anchor, len(text), width - left.width)
    return left, right


@subroutine
def _find_cut(text: U8, classes: U8, offset: int, limit: int, max_width: int) -> Cut:
    """Walk from `offset` towards `limit`, for `max_width` cells. Cut after a whole word where that loses little."""
    width = character_count = pending_spaces = int64(0)
    last_offset = offset
    character_cut = word_cut = Cut(offset, int64(1), True)
    while offset != limit:
        if offset < limit:
            code_point, offset = decode_character(text, offset)
        else:
            offset -= 1
            while text[uint64(offset)] & 0xC0 == 0x80:
                offset -= 1
            code_point, _ = decode_character(text, offset)
        character_class = classes[uint64(code_point)]
        if character_class == 0:
            return Cut(offset, int64(-1), False)
        if character_class & _WHITESPACE:
            pending_spaces = int64(1)
            if width < max_width:
                word_cut = character_cut
            continue
        width += pending_spaces + (character_class & _WIDTH_MASK)
        character_count, pending_spaces, last_offset = character_count + 1, int64(0), offset
        if width > max_width or character_count > _MAX_CHARACTERS_PER_CELL * max_width:
            return word_cut if 2 * word_cut.width > character_cut.width + 1 else character_cut
        if width < max_width:
            character_cut = Cut(offset, width + 1, True)
    return Cut(last_offset, width, False)


@subroutine
def write_snippet(
    text: U8, classes: U8, left: Cut, right: Cut, bounds: I32, out: U8, out_bounds: I32
) -> tuple[int, int]:
    """Write a line to `out`, and return its size in bytes and the number of `out_bounds`.

    `bounds` has the start and the stop of each range of `text`, in bytes. `out_bounds` gets them for what the snippet
    shows of those ranges, in characters.
    """
    first_bound = int64(0)
    while first_bound < len(bounds) and bounds[first_bound + 1] <= left.offset:
        first_bound += 2
    bounds, bound_count = bounds[first_bound:], int64(0)
    store_word(out, 0, _ELLIPSIS)
    offset, size, length, is_after_space = left.offset, 3 * left.has_ellipsis, int64(left.has_ellipsis), False
    while offset < right.offset:
        while bound_count < len(bounds) and bounds[uint64(bound_count)] <= offset:
            out_bounds[uint64(bound_count)] = length
            bound_count += 1
        code_point, next_offset = decode_character(text, offset)
        character_class, character, byte_count = (
            classes[uint64(code_point)],
            load_word(text, offset),
            next_offset - offset,
        )
        is_space = character_class & _WHITESPACE != 0
        if is_space:
            character, byte_count = uint64(_SPACE), int64(not is_after_space)
        elif character_class & _UNSAFE:
            character, byte_count = uint64(_REPLACEMENT), int64(3)
        store_word(out, size, character)
        offset, size, length, is_after_space = next_offset, size + byte_count, length + (byte_count > 0), is_space
    if bound_count & 1:
        out_bounds[bound_count] = length
        bound_count += 1
    store_word(out, size, _ELLIPSIS)
    size += 3 * right.has_ellipsis
    out[size] = _LINE_FEED
    return size + 1, bound_count
