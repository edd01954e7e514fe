"""A Levenshtein automaton over code points: a bit-parallel simulation of the NFA, within its diagonal band.

The distance is optimal string alignment, as in Lucene: a transposition is one edit, and its characters get no other.

A set of NFA states has a byte for each number of edits used, and the last byte is for having none left. After a prefix
of `depth` characters, bit `i` of a byte stands for having matched `depth + i - MAX_EDITS` characters of the word.
"""

from typing import NamedTuple

import numpy as np

from streamidx.analysis.code_points import decode_character
from streamidx.kernels.intrinsics import trailing_zeros
from streamidx.kernels.jit import inline
from streamidx.kernels.strings import Strings, allocate_strings
from streamidx.kernels.types import I64, U8, int64, uint64

MAX_EDITS = 2
# The verdicts of `match_term`. After the first two, test the next term. After SEEK, no string from the term up to
# `successor` is accepted, and after END no later string is.
ACCEPTED, LIVE_PREFIX, SEEK, END = range(4)

_BAND_WIDTH = 2 * MAX_EDITS + 1
_EVERY_BYTE = sum(1 << 8 * edits for edits in range(MAX_EDITS + 1))
_LAST_BYTE_SHIFT = 8 * MAX_EDITS
_HAS_EDITS_LEFT = (1 << _LAST_BYTE_SHIFT) - 1
_NONE = 0x110000  # above every code point
_MAX_UTF8_BYTES = 4


class Automaton(NamedTuple):
    word: I64  # code points, padded with _NONE so that bit i at a depth expects `word[depth + i]`
    word_length: int
    prefix: I64  # the code points consumed so far
    states: I64  # a set for each length of `prefix`
    transposing: I64  # likewise, the states that have read the first character of a transposition
    successor: Strings  # the one string to seek next


def make_automaton(word: str, max_edits: int) -> Automaton:
    if not 0 <= max_edits <= MAX_EDITS:
        raise ValueError(f"max_edits is {max_edits}, expected 0 to {MAX_EDITS}")
    max_depth = len(word) + max_edits + 1
    padded_word = np.array([*[_NONE] * MAX_EDITS, *map(ord, word), *[_NONE] * (_BAND_WIDTH + 1)])
    prefix, states, transposing = np.zeros((3, max_depth + 1), np.int64)
    # Each edit may delete a leading character of the word.
    states[0] = sum(1 << 8 * (MAX_EDITS - max_edits + edits) + MAX_EDITS + edits for edits in range(max_edits + 1))
    successor = allocate_strings(1, _MAX_UTF8_BYTES * max_depth)
    successor.offsets[1] = 0
    return Automaton(padded_word, len(word), prefix, states, transposing, successor)


@inline
def match_term(automaton: Automaton, data: U8, length: int) -> int:
    """Return the verdict on the term `data[:length]`."""
    depth = offset = int64(0)
    while offset < length:
        code_point, offset = decode_character(data, offset)
        lowest = _find_live_code_point(automaton, depth, code_point)
        if lowest != code_point:
            return SEEK if _write_successor(automaton, depth, lowest) else END
        _consume(automaton, depth, code_point)
        depth += 1
    return ACCEPTED if _is_accepting(automaton, depth) else LIVE_PREFIX


@inline
def _write_successor(automaton: Automaton, depth: int, code_point: int) -> bool:
    """Extend the prefix of `depth` characters by `code_point`. If that is _NONE, backtrack to the next live prefix."""
    while code_point == _NONE:
        if depth == 0:
            return False
        depth -= 1
        code_point = _find_live_code_point(automaton, depth, automaton.prefix[uint64(depth)] + 1)
    _consume(automaton, depth, code_point)
    depth += 1
    # One more character skips most of the terms under this prefix. Others would rarely repay their time.
    if not _is_accepting(automaton, depth):
        automaton.prefix[uint64(depth)] = _find_live_code_point(automaton, depth, int64(0))
        depth += 1
    offset = int64(0)
    for i in range(depth):
        offset = _write_code_point(automaton.successor.data, offset, automaton.prefix[uint64(i)])
    automaton.successor.offsets[1] = offset
    return True


@inline
def _consume(automaton: Automaton, depth: int, code_point: int) -> None:
    """Extend the prefix of `depth` characters, and compute its states."""
    matches = int64(0)
    for i in range(_BAND_WIDTH):
        matches |= (_EVERY_BYTE << i) * (automaton.word[uint64(depth + i)] == code_point)
    previous = automaton.states[uint64(depth)]
    substituted = (previous & _HAS_EDITS_LEFT) << 8
    inserted, transposed = substituted >> 1, (automaton.transposing[uint64(depth)] & matches) << 1
    states = previous & matches | substituted | inserted | transposed
    for _ in range(MAX_EDITS):
        states |= (states & _HAS_EDITS_LEFT) << 9  # a deletion: one more edit, and one more character of the word
    automaton.prefix[uint64(depth)] = code_point
    automaton.states[uint64(depth + 1)], automaton.transposing[uint64(depth + 1)] = states, inserted & matches >> 2


@inline
def _find_live_code_point(automaton: Automaton, depth: int, min_code_point: int) -> int:
    """Return the lowest code point from `min_code_point` on that can follow the prefix in an accepted string."""
    states, lowest = automaton.states[uint64(depth)], int64(_NONE)
    if states & _HAS_EDITS_LEFT:
        return min_code_point
    # Without an edit left, only the character that a state expects is live.
    bits = uint64((states | automaton.transposing[uint64(depth)]) >> _LAST_BYTE_SHIFT)
    while bits:
        expected = automaton.word[uint64(depth + trailing_zeros(bits))]
        lowest = min(lowest, expected if expected >= min_code_point else _NONE)
        bits &= bits - uint64(1)
    return lowest


@inline
def _is_accepting(automaton: Automaton, depth: int) -> bool:
    bit = automaton.word_length - depth + MAX_EDITS
    return 0 <= bit < _BAND_WIDTH and automaton.states[uint64(depth)] & _EVERY_BYTE << bit != 0


@inline
def _write_code_point(data: U8, offset: int, code_point: int) -> int:
    size = 1 + (code_point >= 0x80) + (code_point >= 0x800) + (code_point >= 0x10000)
    for i in range(size - 1, 0, -1):
        data[uint64(offset + i)] = 0x80 | code_point & 0x3F
        code_point >>= 6
    data[uint64(offset)] = code_point if size == 1 else (0xFF00 >> size | code_point) & 0xFF
    return offset + size
