"""Posting lists for kernels: open a term's list in a shard, read it in blocks, and look rows up in it.

`open_posting_list` verifies the whole list, so the other functions read it without checks. Blocks hold counts capped
at `get_count_cap`; `get_overflow` gives the true counts of the few postings that exceed it.
"""

from typing import NamedTuple

import numpy as np

from streamidx.kernels.bits import read_bits
from streamidx.kernels.intrinsics import allocate_on_stack, prefetch, reinterpret
from streamidx.kernels.jit import inline, kernel, macro, subroutine
from streamidx.kernels.record_table import get_record, make_empty_words
from streamidx.kernels.types import I64, U8, U16, U32, int64
from streamidx.postings.elias_fano import MIN_INDEXED_LIST, decode_counts, decode_rows, get_layout, look_up_indexed
from streamidx.postings.encoding import (
    MAX_COUNT_CAP,
    MAX_ROWS,
    MIN_LONG_LIST,
    NO_LIST,
    OVERFLOW_BYTES,
    PENDING_LIST,
    PostingList,
    Postings,
    locate_list,
)
from streamidx.postings.entries import read_entry
from streamidx.postings.format1 import (
    Format1Offsets,
    Format1Postings,
    get_format1_offsets,
    get_format1_overflow,
    locate_format1_list,
    read_format1_block,
)
from streamidx.postings.row_lengths import RowLengths, locate_lengths
from streamidx.postings.term_ids import PENDING_ORDINAL, TERM_ID_WAITS, try_find_ordinal
from streamidx.postings.weights import Weights, locate_weights
from streamidx.storage.array_file import MappedFile
from streamidx.storage.checksums import BlockVerifier, fetch, request_span

# The dependent reads that opening a list takes.
MAX_WAITS = TERM_ID_WAITS + 3
# A binary search for one row takes about as long as reading this many postings.
_SEARCH_COST = 16
# Bytes that decoding may write around a block's counts, rounded up.
_COUNT_PADDING = 72
_DENSE_BUFFER_BYTES = MAX_ROWS + 64  # with padding for vector loads
_SHORT_BUFFER_BYTES = 3 * MIN_LONG_LIST + 512  # see `read_block`


class ShardView(NamedTuple):
    postings_verifier: BlockVerifier
    postings: Postings
    format1_postings: Format1Postings  # Either this or `postings` is empty.
    weights_verifier: BlockVerifier
    weights: Weights
    first_row: int
    row_count: int
    row_lengths: RowLengths  # valid after `fetch_norms`


class ListData(NamedTuple):
    """What holds a shard's posting lists. Only this package interprets `data`."""

    data: U8  # the postings file
    row_count: int
    format1: Format1Offsets  # all 0 in a later format


class DenseCounts(NamedTuple):
    """Row i of a range has the capped count `packed[i] >> shift & cap`."""

    packed: U8
    shift: int
    cap: int


class ListBounds(NamedTuple):
    """The fields of `weights.Bounds` for one list. A short list has none, and its `max_count` is 0."""

    max_count: int
    max_cosine_impact: float
    min_length_per_tf: float


def make_shard_view(postings: MappedFile, weights: MappedFile, first_row: int, row_count: int) -> ShardView:
    """Return a record that is only for a RecordTable."""
    is_format1 = postings.ref.format_version == 1
    return ShardView(
        postings.locate_verifier(),
        postings.locate_record("postings", Postings),
        postings.locate_record("postings", Format1Postings) if is_format1 else make_empty_words(Format1Postings),
        weights.locate_verifier(),
        locate_weights(weights),
        first_row,
        row_count,
        locate_lengths(postings),
    )


@inline
def get_list_data(shard: ShardView) -> ListData:
    verifier = shard.postings_verifier
    return ListData(verifier.data, shard.row_count, get_format1_offsets(verifier, shard.format1_postings))


@inline
def fetch_norms(shard: ShardView, start: int, stop: int, needs_lengths: bool, may_wait: bool) -> bool:
    """Fetch the lengths of the rows from `start` up to `stop`, or else their inverse norms."""
    narrow, wide = shard.row_lengths
    if not needs_lengths:
        return fetch(shard.weights_verifier, shard.weights.inverse_norms, start, stop, may_wait)
    if len(wide):
        return fetch(shard.postings_verifier, wide, start, stop, may_wait)
    return fetch(shard.postings_verifier, narrow, start, stop, may_wait)


@subroutine
def fetch_listed_norms(shard: ShardView, short_list: PostingList, needs_lengths: bool, may_wait: bool) -> bool:
    """Like `fetch_norms`, for the rows of one list."""
    buffer, is_ready = allocate_on_stack(_SHORT_BUFFER_BYTES), True
    rows, _ = read_block(get_list_data(shard), short_list, int64(0), short_list.length, buffer)
    for row in rows:
        is_ready &= fetch_norms(shard, int64(row), int64(row) + 1, needs_lengths, may_wait)
    return is_ready


@inline
def request_term_index(shard: ShardView) -> None:
    """Start reading what opening any list needs first. One long read costs less than a short one for each term."""
    block_bases, gaps, _ = shard.weights.term_ids
    if gaps.size:
        request_span(shard.weights_verifier, block_bases, gaps.bit_offsets)


@inline
def request_scoring_data(shard: ShardView, needs_lengths: bool) -> None:
    """Start reading the bounds of all lists, and what `fetch_norms` needs."""
    bounds = shard.weights.bounds
    first = bounds.max_cosine_impact if needs_lengths else shard.weights.inverse_norms
    request_span(shard.weights_verifier, first, bounds.min_length_per_tf)
    fetch_norms(shard, int64(0), shard.row_count, needs_lengths, False)


@inline
def open_posting_list(shard: ShardView, term_id: int) -> tuple[PostingList, ListBounds]:
    """A negative `term_id` is in no shard."""
    return try_open_posting_list(shard, term_id, int64(MAX_WAITS))


@inline
def try_open_posting_list(shard: ShardView, term_id: int, max_waits: int) -> tuple[PostingList, ListBounds]:
    """Wait only for the first `max_waits` reads. If a later one is needed, start it and return `PENDING_LIST`.

    Calling this for many lists with 0, then 1, and so on up to `MAX_WAITS`, overlaps their reads.
    """
    verifier, bounds, no_bounds = shard.weights_verifier, shard.weights.bounds, ListBounds(0, 0.0, 0.0)
    ordinal = try_find_ordinal(verifier, shard.weights.term_ids, term_id, max_waits)
    if ordinal < 0:
        return PENDING_LIST if ordinal == PENDING_ORDINAL else NO_LIST, no_bounds
    if len(shard.format1_postings.lengths):
        posting_list, rank = locate_format1_list(shard.postings_verifier, shard.format1_postings, ordinal)
    else:
        posting_list, rank = locate_list(
            shard.postings_verifier, shard.postings, shard.row_count, ordinal, max_waits - TERM_ID_WAITS
        )
    if rank < 0:
        return posting_list, no_bounds
    may_wait = max_waits >= MAX_WAITS
    is_ready = fetch(verifier, bounds.max_count, rank, rank + 1, may_wait)
    is_ready &= fetch(verifier, bounds.min_length_per_tf, rank, rank + 1, may_wait)
    is_ready &= fetch(verifier, bounds.max_cosine_impact, rank, rank + 1, may_wait)
    if not is_ready:
        return PENDING_LIST, no_bounds
    impact, min_length_per_tf = np.float64(bounds.max_cosine_impact[rank]), np.float64(bounds.min_length_per_tf[rank])
    return posting_list, ListBounds(int64(bounds.max_count[rank]), impact, min_length_per_tf)


@inline
def get_count_cap(posting_list: PostingList) -> int:
    return posting_list.count_cap


@inline
def get_overflow(data: ListData, posting_list: PostingList, i: int) -> tuple[int, int]:
    """Return the row and the true count of the list's i-th overflow. They are in row order."""
    if data.format1.rows:
        return get_format1_overflow(data.data, data.format1, posting_list.overflow_start + i)
    if posting_list.length >= MIN_LONG_LIST:
        record = read_bits(data.data, 8 * (posting_list.overflow_start + OVERFLOW_BYTES * i), int64(48))
        return record & 0xFFFF, record >> 16
    row, bit, count = posting_list.base, posting_list.start, int64(0)
    while i >= 0:
        gap, count, _, bit = read_entry(data.data, bit)
        row, i = row + gap, i - (count > MAX_COUNT_CAP)
    return row, count


@inline
def prefetch_list(data: ListData, posting_list: PostingList) -> None:
    """Start loading the first bytes of each part of a sparse list into the processor's cache."""
    if posting_list.is_dense or data.format1.rows:
        return
    if posting_list.length < MIN_LONG_LIST:
        prefetch(data.data, posting_list.start >> 3)
    else:
        layout = get_layout(posting_list.start, posting_list.length, posting_list.count_cap, data.row_count)
        for offset in (layout.lows, layout.counts, layout.highs):
            prefetch(data.data, offset)
            prefetch(data.data, offset + 64)


@inline
def get_dense_counts(data: ListData, posting_list: PostingList, start: int, stop: int) -> DenseCounts:
    """Return a dense list's counts for the rows from `start` up to `stop`, without a copy."""
    packed = data.data[posting_list.start + start : posting_list.start + stop]
    return DenseCounts(packed, posting_list.base, posting_list.count_cap)


@macro
def read_dense_block(data: ListData, posting_list: PostingList, start: int, stop: int) -> tuple[range, U8]:
    """Return the rows from `start` up to `stop`, and a dense list's capped count for each.

    The counts are valid until the calling function repeats this call or returns.
    """
    counts = allocate_on_stack(_DENSE_BUFFER_BYTES)[: stop - start]
    _unpack_dense_counts(get_dense_counts(data, posting_list, start, stop), counts)
    return range(start, stop), counts


@subroutine
def _unpack_dense_counts(counts: DenseCounts, out: U8) -> None:
    for i in range(len(out)):
        out[i] = counts.packed[i] >> 4 if counts.shift else counts.packed[i] & counts.cap


@subroutine
def read_block(data: ListData, posting_list: PostingList, start: int, stop: int, buffer: U8) -> tuple[U16, U8]:
    """Return the rows and the capped counts of a sparse list's postings from `start` up to `stop`.

    They are valid until `buffer` is reused. It needs 3 bytes for each posting and 512 more, so MAX_ROWS always suffice.
    """
    if data.format1.rows:
        first = posting_list.start
        return read_format1_block(data.data, data.format1, first + start, first + stop, buffer)
    counts_size = (stop - start + _COUNT_PADDING) & -8
    row_bytes = buffer[counts_size : len(buffer) & -2]
    rows = reinterpret(row_bytes, np.uint16)
    if posting_list.length < MIN_LONG_LIST:
        row, bit = posting_list.base, posting_list.start
        for i in range(stop):
            gap, count, _, bit = read_entry(data.data, bit)
            row += gap
            rows[i], buffer[i] = row, min(count, MAX_COUNT_CAP)
        return rows[start:stop], buffer[start:stop]
    layout = get_layout(posting_list.start, posting_list.length, posting_list.count_cap, data.row_count)
    first_row = decode_rows(data.data, layout, start, stop, row_bytes)
    first_count = decode_counts(data.data, layout, start, stop, buffer)
    return rows[first_row : first_row + stop - start], buffer[first_count : first_count + stop - start]


@subroutine
def look_up_counts(data: ListData, posting_list: PostingList, rows: U32, scratch: U32, out: U32) -> None:
    """Write the term's true count in each of `rows`, which may be in any order. `scratch` has MAX_ROWS items."""
    length, cap = posting_list.length, posting_list.count_cap
    if posting_list.is_dense:
        packed, shift, _ = get_dense_counts(data, posting_list, int64(0), data.row_count)
        for i in range(len(rows)):
            out[i] = int64(packed[rows[i]]) >> shift & cap
    elif length >= MIN_INDEXED_LIST and not data.format1.rows:
        look_up_indexed(data.data, get_layout(posting_list.start, length, cap, data.row_count), rows, out)
    else:
        list_rows, counts = read_block(
            data, posting_list, int64(0), length, reinterpret(scratch[MAX_ROWS // 2 :], np.uint8)
        )
        if len(rows) * _SEARCH_COST < length:
            _search_interleaved(list_rows, rows, out)
        else:
            positions = reinterpret(scratch, np.uint16)
            for position in range(length):
                positions[list_rows[position]] = position
            for i in range(len(rows)):
                out[i] = min(positions[rows[i]], length - 1)
        for i in range(len(rows)):
            out[i] = counts[out[i]] * (list_rows[out[i]] == rows[i])
    for i in range(len(rows) if posting_list.overflow_count else 0):
        if out[i] == cap:
            out[i] = _find_true_count(data, posting_list, int64(rows[i]))


@inline
def _find_true_count(data: ListData, posting_list: PostingList, row: int) -> int:
    """For a posting whose capped count is the cap."""
    first, length = int64(0), posting_list.overflow_count
    while length > 1:
        half = length >> 1
        first += half * (get_overflow(data, posting_list, first + half)[0] <= row)
        length -= half
    overflow_row, count = get_overflow(data, posting_list, first)
    return count if overflow_row == row else posting_list.count_cap


@inline
def _search_interleaved(list_rows: U16, rows: U32, positions: U32) -> None:
    """Find each row's position if it is listed. The binary searches advance in step, so their latencies overlap."""
    for i in range(len(rows)):
        positions[i] = 0
    length = len(list_rows)
    while length > 1:
        half = length >> 1
        upper_half = list_rows[half:]
        for i in range(len(rows)):
            positions[i] += half * (upper_half[positions[i]] <= rows[i])
        length -= half


@kernel
def look_up_terms(shard_table: I64, term_ids: I64, rows: U32, scratch: U32, out: U32) -> None:
    """Fill a matrix of terms by rows with counts, for the first ShardView of a table."""
    shard = get_record(shard_table, 0, ShardView)
    for term in range(len(term_ids)):
        posting_list, _ = open_posting_list(shard, term_ids[term])
        if posting_list.length:
            look_up_counts(get_list_data(shard), posting_list, rows, scratch, out[term * len(rows) :])
