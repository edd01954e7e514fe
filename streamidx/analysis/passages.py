"""Splits documents into passages of at most N tokens, which end at a paragraph or a sentence where they can.

For each passage, the kernel finds the starts of the next N + 1 tokens, and splits in the best gap between two of them.
"""

import functools
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streamidx.analysis.analyzer import DocumentTooLargeError
from streamidx.analysis.characters import CharacterRules
from streamidx.analysis.code_points import CODE_POINT_COUNT, decode_character, find_non_ascii_code_points
from streamidx.analysis.normalizer import BLOCK_BYTES, SPACE, TextBatch, fold_ascii
from streamidx.analysis.pattern_tokenizer import OFFSET_BYTES_PER_BYTE, find_match_starts
from streamidx.analysis.tokenizer import append_bit_positions
from streamidx.kernels.intrinsics import match_byte, trailing_zeros
from streamidx.kernels.jit import inline, kernel, subroutine
from streamidx.kernels.sparse import compute_offsets
from streamidx.kernels.strings import Strings, get_arrow_buffers
from streamidx.kernels.types import I64, U8, U16, int64, uint64
from streamidx.options import Analysis

# A character's class: how its folded form starts and ends, and above those flags the tokens that it has on its own.
_STARTS_WORD, _STARTS_UNSPACED, _ENDS_WORD, _ENDS_UNSPACED, _IS_TRANSPARENT, _KNOWN = (1 << bit for bit in range(6))
# Decomposed Hangul: a vowel composes with a preceding initial, and a final with the syllable of those two.
_TAKES_VOWEL, _TAKES_FINAL, _IS_VOWEL, _IS_FINAL = (1 << bit for bit in range(6, 10))
_TAKES_JAMO = _TAKES_VOWEL | _TAKES_FINAL
_TOKEN_COUNT_SHIFT = 10
# The kinds of gap between two tokens, from the worst to split in to the best.
_ADJACENT, _WHITESPACE, _LINE, _SENTENCE, _PARAGRAPH = range(5)
# Sentence terminators that need no space after them: CJK, Devanagari, Arabic and Urdu. Then closing quotes.
_TERMINATORS = tuple(map(ord, "。！？।؟۔"))
_CLOSERS = tuple(map(ord, "」』”’）"))
_ASCII_CLOSERS = tuple(b"\"')]*_")
_NEWLINE, _PERIOD, _EXCLAMATION_MARK, _QUESTION_MARK = b"\n.!?"
# Indices into the cursor from which `_split_rows` resumes. The position is in bytes, and the offset in characters.
_ROW, _POSITION, _CHARACTER_OFFSET, _NUMBER = range(4)
# Token starts that one step may write past the limit.
_STARTS_SLACK = 2 * BLOCK_BYTES


class Passages(NamedTuple):
    rows: I64  # of their documents
    numbers: I64  # from 0 within each document
    starts: I64  # byte offsets into the documents' data, as are `stops`
    stops: I64
    shared_starts: I64  # the next passage repeats the bytes from here to the stop
    character_offsets: I64  # of `starts`, within each document


class _TokenScanner(NamedTuple):
    classes: U16  # by code point
    keep_symbols: bool
    pattern_starts: U8  # for each byte, the matches of --token-pattern that start there; empty without a pattern
    block: U8
    starts: I64  # the output: the byte offset of each token


class PassageSplitter:
    """Splits one array of texts. Every text, even an empty one, has at least one passage."""

    def __init__(self, texts: pa.Array, options: Analysis, max_tokens: int, overlap: int, memory: int) -> None:
        self.texts = offsets, data = TextBatch(*get_arrow_buffers(texts))
        # No text has two tokens for each byte.
        self._max_tokens = min(max_tokens, 2 * int(np.diff(offsets).max(initial=1)) + 1)
        self._overlap = min(overlap, self._max_tokens - 1)
        rules, pattern = CharacterRules.from_options(options), options.token_pattern
        self._scanner = _TokenScanner(
            _classify_characters(rules, data),
            rules.keep_symbols,
            data[:0] if pattern is None else _mark_pattern_starts(self.texts, pattern, rules, memory),
            np.empty(BLOCK_BYTES, np.uint8),
            np.empty(self._max_tokens + _STARTS_SLACK, np.int64),
        )

    def iter_passages(self, max_count: int, max_bytes: int, extra_bytes: I64) -> Iterator[Passages]:
        """Yield groups that end once they reach either limit. A passage also counts its row's `extra_bytes`."""
        cursor = np.zeros(_NUMBER + 1, np.int64)
        while cursor[_ROW] < len(extra_bytes):
            out = Passages(*np.empty((len(Passages._fields), max_count), np.int64))
            limits = self._max_tokens, self._overlap, max_bytes
            count = _split_rows(self.texts, extra_bytes, self._scanner, *limits, cursor, out)
            yield Passages(*(array[:count] for array in out))

    def extract_texts(self, passages: Passages) -> pa.Array:
        offsets = compute_offsets(passages.stops - passages.starts)
        out = Strings(offsets, np.empty(offsets[-1], np.uint8))
        _copy_ranges(self.texts.data, passages.starts, out)
        return out.to_arrow()


@functools.cache
def _get_class_table(rules: CharacterRules) -> U16:
    return np.zeros(CODE_POINT_COUNT, np.uint16)


def _classify_characters(rules: CharacterRules, text: U8) -> U16:
    classes, code_points = _get_class_table(rules), np.append(np.arange(0x80), find_non_ascii_code_points(text))
    for code_point in code_points[classes[code_points] == 0].tolist():
        classes[code_point] = _KNOWN | _classify_character(rules, chr(code_point))
    return classes


def _classify_character(rules: CharacterRules, character: str) -> int:
    fragments = rules.fold_cluster(character)
    if not fragments:
        return _IS_TRANSPARENT
    kinds = [_STARTS_UNSPACED if unspaced else _STARTS_WORD * (text != " ") for text, unspaced in fragments]
    token_count = sum(
        1 + (kind == previous) if kind == _STARTS_UNSPACED else kind == _STARTS_WORD != previous
        for previous, kind in zip([0, *kinds], kinds, strict=False)
    )
    flags = kinds[0] | kinds[-1] * _ENDS_WORD
    if kinds == [_STARTS_UNSPACED]:
        initial, vowel, final = "\u1100\u1161\u11a8"
        pairs = {
            _TAKES_VOWEL: character + vowel,
            _TAKES_FINAL: character + final,
            _IS_VOWEL: initial + character,
            _IS_FINAL: initial + vowel + character,
        }
        flags |= sum(flag for flag, pair in pairs.items() if len(unicodedata.normalize("NFKC", pair)) == 1)
    return token_count << _TOKEN_COUNT_SHIFT | flags


def _mark_pattern_starts(texts: TextBatch, pattern: str, rules: CharacterRules, memory: int) -> U8:
    marks = np.zeros(len(texts.data) + 1, np.uint8)
    for row, start in enumerate(texts.offsets[:-1].tolist()):
        data = texts.data[start : texts.offsets[row + 1]]
        if (required_bytes := OFFSET_BYTES_PER_BYTE * len(data)) > memory:
            raise DocumentTooLargeError(row, required_bytes)
        character_starts = np.append(np.flatnonzero(data & 0xC0 != 0x80), len(data))
        offsets = character_starts[find_match_starts(pattern, rules, str(data.data, "utf-8"))]
        np.add.at(marks, start + offsets[offsets < len(data)], 1)
    return marks


@subroutine
def _find_token_starts(text: U8, position: int, end: int, scanner: _TokenScanner, max_tokens: int) -> int:
    """Write token starts until there are more than `max_tokens` or the text ends, and return their count."""
    count = previous_class = int64(0)
    has_pattern = len(scanner.pattern_starts) > 0
    last_block = -1 if has_pattern else len(text) - BLOCK_BYTES
    while position < end and count <= max_tokens:
        if position <= last_block and text[uint64(position)] < 0x80:
            non_ascii_mask = fold_ascii(text, position, scanner.block, 0, False, scanner.keep_symbols)
            length = min(trailing_zeros(non_ascii_mask), end - position)
            in_token = ~match_byte(scanner.block, 0, SPACE) & (~uint64(0) >> uint64(BLOCK_BYTES - length))
            after_token = in_token << uint64(1) | uint64(previous_class & _ENDS_WORD != 0)
            count = append_bit_positions(in_token & ~after_token, position, scanner.starts, count)
            position, previous_class = position + length, _ENDS_WORD * (scanner.block[length - 1] != SPACE)
            continue
        code_point, next_position = decode_character(text, position)
        character_class = int64(scanner.classes[uint64(code_point)])
        token_count = character_class >> _TOKEN_COUNT_SHIFT
        if has_pattern:
            token_count = min(int64(scanner.pattern_starts[position]), BLOCK_BYTES)
        elif character_class & _IS_TRANSPARENT or _is_composed(previous_class, character_class):
            is_syllable = character_class & _IS_VOWEL != 0
            token_count, previous_class = 0, previous_class & ~_TAKES_JAMO | _TAKES_FINAL * is_syllable
        else:
            # It may continue a word, or form a bigram with the previous character.
            token_count -= previous_class & _ENDS_WORD != 0 and character_class & _STARTS_WORD != 0
            token_count += previous_class & _ENDS_UNSPACED != 0 and character_class & _STARTS_UNSPACED != 0
            previous_class = character_class
        # A passage has at least one character, however many tokens that gives.
        for _ in range(token_count if count else min(token_count, max_tokens)):
            scanner.starts[count] = position
            count += 1
        position = next_position
    return count


@inline
def _is_composed(previous_class: int, character_class: int) -> bool:
    if character_class & _IS_VOWEL:
        return previous_class & _TAKES_VOWEL != 0
    return character_class & _IS_FINAL != 0 and previous_class & _TAKES_FINAL != 0


@inline
def _is_whitespace(byte: int) -> bool:
    return byte == SPACE or 9 <= byte <= 13


@subroutine
def _classify_gap(text: U8, previous_start: int, start: int) -> tuple[int, int]:
    """Return the kind of the gap between the tokens at two offsets, and the offset in it to split at."""
    position = start
    while position > previous_start and not 0 <= (text[uint64(position - 1)] | 0x20) - 0x61 < 26:
        position -= 1
    kind, split_offset, newline_count, is_terminated = int64(_ADJACENT), start, 0, False
    while position < start:
        code_point, next_position = decode_character(text, position)
        if code_point == _NEWLINE:
            newline_count += 1
            line_kind = _PARAGRAPH if newline_count > 1 else _SENTENCE if is_terminated else _LINE
            if line_kind >= kind:
                kind, split_offset = line_kind, next_position
        elif _is_whitespace(code_point):
            space_kind = _SENTENCE if is_terminated else _WHITESPACE
            if space_kind > kind:
                kind, split_offset = space_kind, next_position
        else:
            newline_count = 0
            if code_point < 0x80:
                is_terminator = code_point in (_PERIOD, _EXCLAMATION_MARK, _QUESTION_MARK)
                is_terminated = is_terminator or (is_terminated and code_point in _ASCII_CLOSERS)
            elif code_point in _TERMINATORS and kind <= _SENTENCE and position > previous_start:
                kind, split_offset, is_terminated = _SENTENCE, next_position, True
            elif code_point in _CLOSERS and kind == _SENTENCE and split_offset == position:
                split_offset = next_position
        position = next_position
    return kind, split_offset


@subroutine
def _choose_split(text: U8, starts: I64, max_tokens: int, overlap: int) -> tuple[int, int]:
    """Return the passage's token count, and the offset at which it ends: the last of the best gaps."""
    best_kind, best_count, best_offset = int64(-1), max_tokens, starts[max_tokens]
    for count in range(max_tokens, overlap, -1):
        # A sentence end is better than a passage that is little more than a heading.
        if best_kind == _PARAGRAPH or (best_kind == _SENTENCE and 4 * count < max_tokens):
            break
        if starts[count] > starts[count - 1]:
            kind, offset = _classify_gap(text, starts[count - 1], starts[count])
            # Nor is a line break worth a passage that short.
            kind = _WHITESPACE if kind == _LINE and 4 * count < max_tokens else kind
            if kind > best_kind:
                best_kind, best_count, best_offset = kind, count, offset
    return best_count, best_offset


@kernel
def _split_rows(
    texts: TextBatch,
    extra_bytes: I64,
    scanner: _TokenScanner,
    max_tokens: int,
    overlap: int,
    max_bytes: int,
    cursor: I64,
    out: Passages,
) -> int:
    """Write passages from `cursor` on, and return their count. White space at a split belongs to neither side."""
    offsets, text = texts
    starts = scanner.starts
    count = total_bytes = 0
    while cursor[_ROW] < len(offsets) - 1 and count < len(out.rows) and total_bytes < max_bytes:
        row, start = cursor[_ROW], cursor[_POSITION]
        stop = next_start = offsets[row + 1]
        out.rows[count], out.numbers[count] = row, cursor[_NUMBER]
        out.starts[count], out.character_offsets[count] = start, cursor[_CHARACTER_OFFSET]
        if _find_token_starts(text, start, stop, scanner, max_tokens) <= max_tokens:
            cursor[_ROW], cursor[_POSITION], cursor[_CHARACTER_OFFSET], cursor[_NUMBER] = row + 1, stop, 0, 0
        else:
            token_count, stop = _choose_split(text, starts, max_tokens, overlap)
            first = token_count - overlap  # the next passage's first token
            while starts[first] == starts[0] or (first < token_count and starts[first] == starts[first - 1]):
                first += 1
            next_start = _classify_gap(text, starts[first - 1], starts[first])[1] if first < token_count else stop
            while next_start < starts[first] and _is_whitespace(int64(text[next_start])):
                next_start += 1
            while stop - 1 > starts[0] and _is_whitespace(int64(text[stop - 1])):
                stop -= 1
            character_count = 0
            for position in range(start, next_start):
                character_count += text[uint64(position)] & 0xC0 != 0x80
            cursor[_POSITION] = next_start
            cursor[_CHARACTER_OFFSET] += character_count
            cursor[_NUMBER] += 1
        out.stops[count], out.shared_starts[count] = stop, min(next_start, stop)
        total_bytes += stop - start + extra_bytes[row]
        count += 1
    return count


@kernel
def _copy_ranges(data: U8, starts: I64, out: Strings) -> None:
    for i in range(len(starts)):
        source, target = starts[i], out.offsets[i]
        for offset in range(out.offsets[i + 1] - target):
            out.data[uint64(target + offset)] = data[uint64(source + offset)]
