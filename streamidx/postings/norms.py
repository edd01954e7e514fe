"""Computes a shard's row norms and score bounds from its encoded posting lists, without decoding them into arrays."""

from typing import NamedTuple

import numpy as np

from streamidx.kernels.intrinsics import is_rarely, select
from streamidx.kernels.jit import inline, kernel, subroutine
from streamidx.kernels.types import F64, I64, U8, int64, uint64
from streamidx.postings.encoding import MAX_COUNT_CAP, MAX_ROWS, PostingList, Postings, make_long_list
from streamidx.postings.entries import GROUP_SIZE, HEADER_BITS, LONG_LIST, decode_first_row, read_entry, read_header
from streamidx.postings.format1 import NO_OFFSETS
from streamidx.postings.lists import ListData, get_dense_counts, get_overflow, read_block
from streamidx.postings.weights import Bounds, Norms, invert_norms
from streamidx.weighting import COUNT, WeightingScheme, compute_unscaled_tf


class _Scratch(NamedTuple):
    tfs: F64  # the unscaled tf of each count up to MAX_COUNT_CAP
    squares: F64  # the squared weight of each of those counts, in one list
    overflow_sums: F64
    block: U8  # for `read_block`


def compute_norms(
    scheme: WeightingScheme, postings: Postings, lengths: I64, idfs: F64, previous_bounds: Bounds | None = None
) -> tuple[Norms, int]:
    """Also return the number of postings whose idf is not 0. `postings` must be verified.

    The bounds of BM25 do not depend on idf, so they are taken from `previous_bounds` if that is given.
    """
    tfs, count_squares = np.zeros((2, MAX_COUNT_CAP + 1))
    scratch = _Scratch(tfs, count_squares, np.empty(len(lengths)), np.empty(MAX_ROWS, np.uint8))
    squares, header_offsets = np.zeros(len(lengths)), np.empty(len(idfs), np.int64)
    long_list_count, nonzero_count = _sum_squared_weights(scheme, postings, idfs, scratch, squares, header_offsets)
    inverse_norms, remainders = invert_norms(squares)

    def find_maxima(tf: int, row_factors: F64) -> F64:
        maxima = np.empty(long_list_count)
        _find_maxima(scheme._replace(tf=tf), postings, header_offsets, row_factors, scratch, maxima)
        return maxima

    max_impacts = find_maxima(scheme.tf, inverse_norms.astype(np.float64)).astype(np.float32)
    if previous_bounds is None:
        max_counts = find_maxima(COUNT, np.ones(len(lengths))).astype(np.uint32)
        min_lengths_per_tf = (1 / find_maxima(COUNT, 1 / np.maximum(lengths, 1))).astype(np.float32)
    else:
        _, max_counts, min_lengths_per_tf = previous_bounds
    return Norms(inverse_norms, remainders, Bounds(max_impacts, max_counts, min_lengths_per_tf)), nonzero_count


@kernel
def _sum_squared_weights(
    scheme: WeightingScheme, postings: Postings, idfs: F64, scratch: _Scratch, sums: F64, header_offsets: I64
) -> tuple[int, int]:
    """Also write the bit offset of each long list's header. Return their number, and that of the nonzero weights.

    Each row's sum runs in term order, so it does not depend on how rows are divided among shards.
    """
    data, entries, tfs = ListData(postings.long_lists, len(sums), NO_OFFSETS), postings.entries, scratch.tfs
    _fill_tfs(scheme, tfs)
    ordinal = long_list_count = nonzero_count = int64(0)
    for group_offset in postings.group_offsets[:-1]:
        group_stop = min(ordinal + GROUP_SIZE, len(idfs))
        bit, first_row, row, is_first = 8 * int64(group_offset), int64(0), int64(0), True
        while ordinal < group_stop:
            gap, count, is_last, bit = read_entry(entries, bit)
            idf = idfs[uint64(ordinal)]
            if is_rarely(count == LONG_LIST):
                posting_list = make_long_list(read_header(entries, bit), int64(0))
                _add_long_list(scheme, data, posting_list, idf, scratch, sums)
                header_offsets[long_list_count] = bit
                long_list_count, bit = long_list_count + 1, bit + HEADER_BITS
                nonzero_count += posting_list.length * (idf > 0)
            else:
                # Half of the lists have one posting, so the start of a list is not a branch.
                first_row = select(is_first, decode_first_row(gap, first_row), first_row)
                row = select(is_first, first_row, row + gap)
                tf = compute_unscaled_tf(scheme, count) if is_rarely(count > MAX_COUNT_CAP) else tfs[uint64(count)]
                sums[uint64(row)] += _square(tf * idf)
                nonzero_count += idf > 0
            ordinal, is_first = ordinal + is_last, is_last
    return long_list_count, nonzero_count


@inline
def _fill_tfs(scheme: WeightingScheme, tfs: F64) -> None:
    for count in range(1, len(tfs)):
        tfs[count] = compute_unscaled_tf(scheme, count)


@inline
def _square(value: float) -> float:
    return value * value


@inline
def _get_larger(a: float, b: float) -> float:
    """One instruction. `max` also tests for NaN, which makes a running maximum several times slower."""
    return a if a > b else b


@subroutine
def _add_long_list(
    scheme: WeightingScheme, data: ListData, posting_list: PostingList, idf: float, scratch: _Scratch, sums: F64
) -> None:
    tfs, squares, overflow_sums, block = scratch
    for count in range(1, posting_list.count_cap + 1):
        squares[count] = _square(tfs[count] * idf)
    # An overflow's sum replaces the one with its capped count. Adding a correction would round differently.
    for i in range(posting_list.overflow_count):
        row, count = get_overflow(data, posting_list, i)
        overflow_sums[i] = sums[row] + _square(compute_unscaled_tf(scheme, count) * idf)
    if posting_list.is_dense:
        packed, shift, cap = get_dense_counts(data, posting_list, int64(0), data.row_count)
        for row in range(len(sums)):
            sums[row] += squares[uint64(int64(packed[row]) >> shift & cap)]
    else:
        rows, counts = read_block(data, posting_list, int64(0), posting_list.length, block)
        for i in range(len(rows)):
            sums[rows[i]] += squares[counts[i]]
    for i in range(posting_list.overflow_count):
        sums[get_overflow(data, posting_list, i)[0]] = overflow_sums[i]


@kernel
def _find_maxima(
    scheme: WeightingScheme, postings: Postings, header_offsets: I64, row_factors: F64, scratch: _Scratch, out: F64
) -> None:
    """For each long list, write the highest product of a posting's unscaled tf and its row's factor."""
    data, tfs = ListData(postings.long_lists, len(row_factors), NO_OFFSETS), scratch.tfs
    _fill_tfs(scheme, tfs)
    for rank in range(len(out)):
        posting_list, maximum = make_long_list(read_header(postings.entries, header_offsets[rank]), int64(0)), 0.0
        if posting_list.is_dense:
            packed, shift, cap = get_dense_counts(data, posting_list, int64(0), data.row_count)
            for row in range(len(row_factors)):
                maximum = _get_larger(maximum, tfs[uint64(int64(packed[row]) >> shift & cap)] * row_factors[row])
        else:
            rows, counts = read_block(data, posting_list, int64(0), posting_list.length, scratch.block)
            for i in range(len(rows)):
                maximum = _get_larger(maximum, tfs[counts[i]] * row_factors[rows[i]])
        for i in range(posting_list.overflow_count):
            row, count = get_overflow(data, posting_list, i)
            maximum = max(maximum, compute_unscaled_tf(scheme, count) * row_factors[row])
        out[rank] = maximum
