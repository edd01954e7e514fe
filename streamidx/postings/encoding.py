"""The postings file: for each term of a shard, the rows that contain it and their counts (term frequencies).

A short list is in the entry stream (`entries.py`). A long one has its header there, and is either sparse
(`elias_fano.py`) or dense: a count of 4 or 8 bits for every row. Two 4-bit dense lists share their bytes. A long list
caps its counts, and stores the few higher ones as overflows.

Lists are in term order and are identified by their ordinal; the weights file maps ordinals to term ids, so a postings
file never depends on other shards.
"""

from typing import Annotated, Any, NamedTuple

import numpy as np

from streamidx.kernels.intrinsics import get_address, store_word
from streamidx.kernels.jit import inline, kernel
from streamidx.kernels.sparse import Sparse
from streamidx.kernels.types import I64, U8, U32, int64, uint64
from streamidx.postings.elias_fano import MAX_OVERHEAD_BYTES, encode_list, get_layout
from streamidx.postings.entries import (
    GROUP_SIZE,
    HEADER_BITS,
    LONG_LIST,
    Header,
    append_entry,
    append_header,
    decode_first_row,
    encode_first_gap,
    read_entry,
    read_header,
    skip_lists,
)
from streamidx.postings.row_lengths import encode_lengths
from streamidx.storage.array_file import MappedFile
from streamidx.storage.checksums import BlockVerifier, fetch
from streamidx.storage.directory import Directory
from streamidx.storage.manifest import PostingsRef

MAX_ROWS = 1 << 16
# Postings from which a list is long: skipping it starts to pay, so it gets score bounds.
MIN_LONG_LIST = 64
# A long list is dense if it has one in this many rows. It is then larger, and far faster to score.
DENSE_RATIO = 6
MAX_COUNT_CAP = 255
OVERFLOW_BYTES = 6  # a u16 row and a u32 count

# A list takes the narrow cap if at most one in this many postings (sparse) or rows (dense) then overflows.
# Scoring an overflow takes about as long as scoring 4 sparse postings, or 50 rows of a dense list.
_NARROW_SPARSE_CAP, _WIDE_SPARSE_CAP, _POSTINGS_PER_OVERFLOW = 4, 16, 48
_NARROW_DENSE_CAP, _ROWS_PER_OVERFLOW = 15, 512


class Postings(NamedTuple):
    posting_count: Annotated[int, "posting_count"]
    group_offsets: Annotated[U32, "group_offsets"]  # into `entries`, and the end
    entries: Annotated[U8, "entries"]
    long_lists: Annotated[U8, "long_lists"]


class PostingList(NamedTuple):
    """One term's postings in one shard. Offsets count from the start of the file."""

    length: int  # 0 if the shard does not contain the term
    is_dense: int  # read it with `read_dense_block`, and otherwise with `read_block`
    count_cap: int
    overflow_count: int
    start: int  # in bits for a short list, and otherwise in bytes
    overflow_start: int
    base: int  # short: the row that its first gap is added to; dense: the shift of its counts within their bytes


NO_LIST = PostingList(0, 0, 0, 0, 0, 0, 0)
# Returned in place of a list while the bytes that locate it are being read.
PENDING_LIST = NO_LIST._replace(length=-1)


def write_postings(directory: Directory, lists: Sparse, lengths: I64) -> PostingsRef:
    return store_postings(directory, encode_postings(lists, len(lengths)), lists.size, lengths)


def store_postings(directory: Directory, postings: Postings, list_count: int, lengths: I64) -> PostingsRef:
    file = directory.write_arrays("postings", {"postings": postings, "postings.lengths": encode_lengths(lengths)})
    empty_row_count = int(np.count_nonzero(lengths == 0))
    return PostingsRef(file, len(lengths), list_count, postings.posting_count, int(lengths.sum()), empty_row_count)


def encode_postings(lists: Sparse, row_count: int) -> Postings:
    """Encode a term-major matrix that has no empty list."""
    list_lengths = np.diff(lists.offsets)
    long_lengths = list_lengths[list_lengths >= MIN_LONG_LIST]
    is_dense = long_lengths * DENSE_RATIO >= row_count
    # Upper bounds. The pages that stay unused are never touched.
    overflow_bytes = OVERFLOW_BYTES * int(np.count_nonzero(lists.counts > _NARROW_SPARSE_CAP)) + 8
    short_bytes = 3 * (len(lists.counts) - long_lengths.sum()) + len(long_lengths) * (HEADER_BITS // 8 + 2) + lists.size
    long_bytes = np.where(is_dense, row_count, 2 * long_lengths + MAX_OVERHEAD_BYTES).sum()
    postings = Postings(
        len(lists.counts),
        group_offsets=np.zeros(-(-lists.size // GROUP_SIZE) + 1, np.uint32),
        entries=np.zeros(short_bytes + overflow_bytes, np.uint8),
        long_lists=np.zeros(long_bytes + overflow_bytes, np.uint8),
    )
    long_bytes = _encode_lists(lists, row_count, postings)
    return postings._replace(
        entries=postings.entries[: postings.group_offsets[-1]], long_lists=postings.long_lists[:long_bytes]
    )


@kernel
def _encode_lists(lists: Sparse, row_count: int, out: Postings) -> int:
    """Return the size of `long_lists`."""
    bit = size = rank = int64(0)
    half_filled = int64(-1)  # the offset of the dense bytes whose high halves are unused
    for group in range(len(out.group_offsets) - 1):
        first_row = int64(0)
        for ordinal in range(group * GROUP_SIZE, min((group + 1) * GROUP_SIZE, len(lists.offsets) - 1)):
            start, stop = lists.offsets[uint64(ordinal)], lists.offsets[uint64(ordinal + 1)]
            if stop - start < MIN_LONG_LIST:
                bit = _append_short_list(lists, start, stop, first_row, out.entries, bit)
                first_row = int64(lists.indices[uint64(start)])
            else:
                rows, counts = lists.indices[start:stop], lists.counts[start:stop]
                header, size, half_filled = _append_long_list(rows, counts, row_count, rank, out, size, half_filled)
                bit, rank = append_header(out.entries, bit, header), rank + 1
        bit = (bit + 7) & -8
        out.group_offsets[group + 1] = bit >> 3
    return size


@inline
def _append_short_list(lists: Sparse, start: int, stop: int, previous_first_row: int, entries: U8, bit: int) -> int:
    gap = encode_first_gap(int64(lists.indices[uint64(start)]), previous_first_row)
    for i in range(uint64(start), uint64(stop - 1)):
        bit = append_entry(entries, bit, gap, int64(lists.counts[i]), False)
        gap = int64(lists.indices[i + uint64(1)] - lists.indices[i])
    return append_entry(entries, bit, gap, int64(lists.counts[uint64(stop - 1)]), True)


@inline
def _append_long_list(
    rows: U32, counts: U32, row_count: int, rank: int, out: Postings, size: int, half_filled: int
) -> tuple[Header, int, int]:
    """Return the list's header, and the new `size` and `half_filled`."""
    start, shift = size, int64(0)
    if len(rows) * DENSE_RATIO < row_count:
        is_narrow = _count_above(counts, int64(_NARROW_SPARSE_CAP)) * _POSTINGS_PER_OVERFLOW <= len(rows)
        cap = int64(_NARROW_SPARSE_CAP if is_narrow else _WIDE_SPARSE_CAP)
        layout = get_layout(start, len(rows), cap, row_count)
        encode_list(rows, counts, layout, out.long_lists)
        size = layout.end
    else:
        is_narrow = _count_above(counts, int64(_NARROW_DENSE_CAP)) * _ROWS_PER_OVERFLOW <= row_count
        cap = int64(_NARROW_DENSE_CAP if is_narrow else MAX_COUNT_CAP)
        if is_narrow and half_filled >= 0:
            start, shift, half_filled = half_filled, 4, -1
        else:
            size, half_filled = size + row_count, start if is_narrow else half_filled
        counts_by_row = out.long_lists[start:]
        for i in range(len(rows)):
            counts_by_row[rows[i]] |= min(int64(counts[i]), cap) << shift
    overflow_start, overflow_count = size, _count_above(counts, cap)
    for i in range(len(rows) if overflow_count else 0):
        if counts[i] > cap:
            store_word(out.long_lists, size, uint64(rows[i]) | uint64(counts[i]) << uint64(16))
            size += OVERFLOW_BYTES
    return Header(start, len(rows), cap, overflow_start, overflow_count, shift, rank), size, half_filled


@inline
def _count_above(counts: U32, cap: int) -> int:
    total = 0
    for i in range(len(counts)):
        total += counts[i] > np.uint32(cap)
    return total


def view_postings(file: MappedFile) -> Postings:
    return file.view_record("postings", Postings)


@inline
def get_file_offset(verifier: BlockVerifier, array: Any) -> int:
    return get_address(array, 0) - get_address(verifier.data, 0)


@inline
def locate_list(
    verifier: BlockVerifier, postings: Postings, row_count: int, ordinal: int, max_waits: int
) -> tuple[PostingList, int]:
    """Return a list, verified, and its rank among the long ones or -1. It is `PENDING_LIST` unless `max_waits` is 3."""
    group = ordinal // GROUP_SIZE
    if not fetch(verifier, postings.group_offsets, group, group + 2, max_waits > 0):
        return PENDING_LIST, -1
    start, stop = int64(postings.group_offsets[group]), int64(postings.group_offsets[group + 1])
    if not fetch(verifier, postings.entries, start, stop, max_waits > 1):
        return PENDING_LIST, -1
    bit, previous_first_row = skip_lists(postings.entries, 8 * start, ordinal % GROUP_SIZE)
    entry = read_entry(postings.entries, bit)
    if entry.count == LONG_LIST:
        header = read_header(postings.entries, entry.end)
        return open_long_list(verifier, postings, row_count, header, max_waits > 2), header.rank
    base = decode_first_row(entry.gap, previous_first_row) - entry.gap
    length, overflow_count = 1, int64(entry.count > MAX_COUNT_CAP)
    while not entry.is_last:
        entry = read_entry(postings.entries, entry.end)
        length, overflow_count = length + 1, overflow_count + (entry.count > MAX_COUNT_CAP)
    start = 8 * get_file_offset(verifier, postings.entries) + bit
    return PostingList(length, 0, MAX_COUNT_CAP, overflow_count, start, 0, base), -1


@inline
def open_long_list(
    verifier: BlockVerifier, postings: Postings, row_count: int, header: Header, may_wait: bool
) -> PostingList:
    posting_list = make_long_list(header, get_file_offset(verifier, postings.long_lists))
    stop = header.start + row_count if posting_list.is_dense else header.overflow_start
    overflow_stop = header.overflow_start + OVERFLOW_BYTES * header.overflow_count
    is_ready = fetch(verifier, postings.long_lists, header.start, stop, may_wait)
    if not fetch(verifier, postings.long_lists, header.overflow_start, overflow_stop, may_wait) or not is_ready:
        return PENDING_LIST
    return posting_list


@inline
def make_long_list(header: Header, origin: int) -> PostingList:
    """`origin` is the offset of `long_lists` in the bytes that the list will be read from."""
    start, length, cap, overflow_start, overflow_count, shift, _ = header
    is_dense = cap in (_NARROW_DENSE_CAP, MAX_COUNT_CAP)
    return PostingList(length, int64(is_dense), cap, overflow_count, origin + start, origin + overflow_start, shift)
