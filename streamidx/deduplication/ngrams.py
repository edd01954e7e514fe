"""Rows as sequences of term ids, and the rolling hash of their word n-grams."""

from typing import NamedTuple

import numpy as np

from streamidx.analysis import GAP
from streamidx.kernels.intrinsics import multiply_fold
from streamidx.kernels.jit import inline, kernel, subroutine
from streamidx.kernels.types import I64, U8, U32, U64, int64, uint64
from streamidx.postings.tokens import TokenSequence

# Ends each text column, so that no n-gram spans two.
SPAN_END = 0xFFFFFFFF
# The id of a term that the index does not have. It equals no id of the index.
UNKNOWN_TERM = SPAN_END - 1
# Decoding a shard's positions, and the result.
BYTES_PER_POSITION = 10

_BASE, _MIXER = uint64(0x9E3779B97F4A7C15), uint64(0xD6E8FEB86659FD93)


class RowTokens(NamedTuple):
    """Row r is `tokens[offsets[r]:offsets[r + 1]]`: each column's term ids without stop words, and then SPAN_END."""

    offsets: I64
    tokens: U32


class Ngrams(NamedTuple):
    """The n-grams of one row, in order."""

    hashes: U64
    starts: U32  # within the row
    lengths: U8


def allocate_ngrams(capacity: int) -> Ngrams:
    return Ngrams(np.empty(capacity, np.uint64), np.empty(capacity, np.uint32), np.empty(capacity, np.uint8))


def measure_longest_row(rows: RowTokens) -> int:
    return int(np.diff(rows.offsets).max(initial=0))


def make_row_tokens(sequence: TokenSequence) -> RowTokens:
    """A negative term id becomes UNKNOWN_TERM."""
    tokens, spans, term_ids = sequence
    ids = np.where(term_ids < 0, UNKNOWN_TERM, term_ids).astype(np.uint32)
    out = RowTokens(np.zeros(spans.rows[-1] + 2, np.int64), np.empty(len(tokens) + len(spans.rows), np.uint32))
    _fill_row_tokens(tokens, ids, spans.offsets, spans.rows, out)
    return out._replace(tokens=out.tokens[: out.offsets[-1]])


@kernel
def _fill_row_tokens(tokens: U32, term_ids: U32, span_offsets: I64, span_rows: I64, out: RowTokens) -> None:
    size = uint64(0)
    for span, row in enumerate(span_rows):
        for token in tokens[span_offsets[span] : span_offsets[span + 1]]:
            if token != GAP:
                out.tokens[size] = term_ids[token]
                size += uint64(1)
        out.tokens[size] = SPAN_END
        size += uint64(1)
        out.offsets[row + 1] = size


@subroutine
def hash_ngrams(tokens: U32, n: int, includes_short_spans: bool, out: Ngrams) -> int:
    """Write the n-grams of one row, and return their count. A span of fewer than n tokens may count as one."""
    oldest_weight = uint64(1)
    for _ in range(n):
        oldest_weight *= _BASE
    state, count, span_start = uint64(0), uint64(0), 0
    for i in range(len(tokens)):
        length = i - span_start
        if tokens[i] == SPAN_END:
            if includes_short_spans and 0 < length < n:
                out.hashes[count], out.starts[count], out.lengths[count] = _finish_hash(state), span_start, length
                count += uint64(1)
            state, span_start = uint64(0), i + 1
            continue
        state = state * _BASE + uint64(tokens[i]) + uint64(1)
        if length >= n:
            state -= (uint64(tokens[uint64(i - n)]) + uint64(1)) * oldest_weight
        if length >= n - 1:
            out.hashes[count], out.starts[count], out.lengths[count] = _finish_hash(state), i - n + 1, n
            count += uint64(1)
    return int64(count)


@inline
def _finish_hash(state: np.uint64) -> np.uint64:
    return multiply_fold(state ^ _BASE, _MIXER) * _BASE


@inline
def have_equal_tokens(a: U32, a_start: int, b: U32, b_start: int, length: int) -> bool:
    difference = 0
    for i in range(length):
        difference |= a[uint64(a_start + i)] ^ b[uint64(b_start + i)]
    return difference == 0
