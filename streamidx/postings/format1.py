"""Reads the postings and weights files of format 1, which is no longer written.

A sparse list is 16-bit rows with 4-bit counts, and a dense list is a one-byte count for every row.
"""

from typing import Annotated, NamedTuple

import numpy as np

from streamidx.kernels.bits import read_bits
from streamidx.kernels.intrinsics import reinterpret
from streamidx.kernels.jit import inline, kernel, subroutine
from streamidx.kernels.sparse import Sparse, allocate_sparse, compute_offsets, lower_bound
from streamidx.kernels.types import I32, I64, U8, U16, U32, int64, uint64
from streamidx.postings.encoding import MAX_ROWS, PostingList, get_file_offset
from streamidx.storage.array_file import MappedFile
from streamidx.storage.checksums import BlockVerifier, verified_lower_bound, verify
from streamidx.storage.manifest import PostingsRef

# Lists between checkpoints of the list index.
CHECKPOINT_INTERVAL = 16
# The highest count that each kind of list stores in place. A posting that reaches it overflows: see `overflow_counts`.
SPARSE_COUNT_CAP, DENSE_COUNT_CAP = 15, 255


class ListIndex(NamedTuple):
    short_lengths: Annotated[U8, "short_lengths"]  # for each list; 0 marks a long one
    sparse_offsets: Annotated[U32, "sparse_before"]  # for each checkpoint, the sparse postings before it
    long_ranks: Annotated[U32, "long_before"]  # for each checkpoint, the long and dense lists before it
    long_lengths: Annotated[U32, "long_lengths"]
    dense_slots: Annotated[I32, "dense_slots"]  # for each long list, its rank among the dense ones, or -1


class Format1Postings(NamedTuple):
    list_index: Annotated[ListIndex, "directory"]
    rows: Annotated[U16, "rows"]
    counts: Annotated[U8, "counts"]  # two to a byte, the earlier in the low half
    dense: Annotated[U8, "dense"]
    overflow_keys: Annotated[I64, "escaped_keys"]  # ordinal * MAX_ROWS + row, sorted
    overflow_counts: Annotated[U32, "escaped_counts"]
    lengths: Annotated[U32, "lengths"]  # of each row


class Format1TermIds(NamedTuple):
    """The term id of each posting list. Ids are sorted, so their high 16 bits are run-length encoded."""

    lows: Annotated[U16, "lows"]
    high_starts: Annotated[U32, "high_starts"]  # the first list of each value of the high bits, then the list count


class Format1Offsets(NamedTuple):
    """The byte offsets of arrays in a postings file."""

    rows: int
    counts: int
    overflow_keys: int
    overflow_counts: int


NO_OFFSETS = Format1Offsets(0, 0, 0, 0)


def _view_postings(file: MappedFile) -> Format1Postings:
    return file.view_record("postings", Format1Postings)


def decode_postings(file: MappedFile, ref: PostingsRef, start: int, stop: int) -> Sparse:
    """Decode the posting lists with the ordinals from `start` up to `stop`."""
    postings = _view_postings(file)
    if start == stop:
        return allocate_sparse(np.zeros(1, np.int64))
    sparse_start, long_start = _find_range_start(file.verifier, postings.list_index, start)
    list_lengths = file.verify(postings.list_index.short_lengths[start:stop]).astype(np.int64)
    long_lists = np.flatnonzero(list_lengths == 0)
    long_ranks = slice(long_start, long_start + len(long_lists))
    list_lengths[long_lists] = file.verify(postings.list_index.long_lengths[long_ranks])
    slots = file.verify(postings.list_index.dense_slots[long_ranks])
    dense_lists, row_count = long_lists[slots >= 0], ref.row_count
    lists = allocate_sparse(compute_offsets(list_lengths))
    sparse_stop = sparse_start + len(lists.counts) - int(list_lengths[dense_lists].sum())
    dense_stop = (int(slots.max(initial=-1)) + 1) * row_count
    overflows = slice(*file.verify(postings.overflow_keys).searchsorted([start * MAX_ROWS, stop * MAX_ROWS]))
    selection = postings._replace(
        rows=file.verify(postings.rows[sparse_start:sparse_stop]),
        counts=file.verify(postings.counts[sparse_start >> 1 : (sparse_stop + 1) >> 1]),
        dense=file.verify(postings.dense[dense_stop - len(dense_lists) * row_count : dense_stop]),
        overflow_keys=postings.overflow_keys[overflows] - start * MAX_ROWS,
        overflow_counts=file.verify(postings.overflow_counts[overflows]),
    )
    _decode_lists(selection, dense_lists, sparse_start & 1, np.empty(2 * len(selection.counts), np.uint8), lists)
    return lists


@kernel
def _find_range_start(verifier: BlockVerifier, index: ListIndex, ordinal: int) -> tuple[int, int]:
    return _seek_list(verifier, index, ordinal)


@kernel
def _decode_lists(postings: Format1Postings, dense_lists: I64, first_count: int, unpacked: U8, out: Sparse) -> None:
    _unpack_counts(postings.counts, unpacked)
    source = target = 0
    for slot in range(len(dense_lists) + 1):
        stop = out.offsets[dense_lists[slot]] if slot < len(dense_lists) else len(out.counts)
        rows, counts = postings.rows[source:], unpacked[first_count + source :]
        out_rows, out_counts = out.indices[target:stop], out.counts[target:stop]
        for i in range(len(out_rows)):
            out_rows[i] = rows[i]
            out_counts[i] = counts[i]
        source += len(out_rows)
        if slot < len(dense_lists):
            target = out.offsets[dense_lists[slot] + 1]
            counts_by_row, row = postings.dense[slot * len(postings.lengths) :], uint64(0)
            while stop < target:
                out.indices[uint64(stop)] = row
                out.counts[uint64(stop)] = counts_by_row[row]
                stop += counts_by_row[row] != 0
                row += uint64(1)
    for i, key in enumerate(postings.overflow_keys):
        ordinal, overflow_row = divmod(key, MAX_ROWS)
        entry = lower_bound(out.indices, out.offsets[ordinal], out.offsets[ordinal + 1], overflow_row)
        out.counts[entry] = postings.overflow_counts[i]


def find_lists_with_row(file: MappedFile, ref: PostingsRef, row: int) -> tuple[I64, None]:
    """Return the sorted ordinals of the posting lists that contain a row. Their counts are left to a lookup."""
    file.read_bytes()
    postings = _view_postings(file)
    index = postings.list_index
    long_lists, is_dense = np.flatnonzero(index.short_lengths == 0), index.dense_slots >= 0
    sparse_lengths = index.short_lengths.astype(np.uint32)
    sparse_lengths[long_lists] = index.long_lengths * ~is_dense
    entries = np.flatnonzero(postings.rows == row).astype(np.uint32)
    sparse_lists = sparse_lengths.cumsum(out=sparse_lengths).searchsorted(entries, "right")
    dense_lists = long_lists[is_dense][postings.dense[row :: ref.row_count] > 0]
    return np.sort(np.concatenate([sparse_lists, dense_lists])), None


@subroutine
def _unpack_counts(packed: U8, out: U8) -> None:
    for i in range(len(packed)):
        out[2 * i], out[2 * i + 1] = packed[i] & SPARSE_COUNT_CAP, packed[i] >> 4


@inline
def _seek_list(verifier: BlockVerifier, index: ListIndex, ordinal: int) -> tuple[int, int]:
    """Return the sparse postings and the long lists before a list. Verifies the list's own index entry too."""
    checkpoint = ordinal // CHECKPOINT_INTERVAL
    verify(verifier, index.short_lengths, checkpoint * CHECKPOINT_INTERVAL, ordinal + 1)
    verify(verifier, index.sparse_offsets, checkpoint, checkpoint + 1)
    verify(verifier, index.long_ranks, checkpoint, checkpoint + 1)
    start, long_rank = int64(index.sparse_offsets[checkpoint]), int64(index.long_ranks[checkpoint])
    long_stop = min(long_rank + CHECKPOINT_INTERVAL, len(index.long_lengths))
    verify(verifier, index.long_lengths, long_rank, long_stop)
    verify(verifier, index.dense_slots, long_rank, long_stop)
    for earlier in range(checkpoint * CHECKPOINT_INTERVAL, ordinal):
        start += index.short_lengths[earlier]
        if index.short_lengths[earlier] == 0:
            start += index.long_lengths[long_rank] * (index.dense_slots[long_rank] < 0)
            long_rank += 1
    return start, long_rank


@subroutine
def locate_format1_list(verifier: BlockVerifier, postings: Format1Postings, ordinal: int) -> tuple[PostingList, int]:
    """Return a list, verified, and its rank among the long ones or -1.

    A sparse list's `start` counts postings, and `overflow_start` counts overflows.
    """
    index, row_count = postings.list_index, len(postings.lengths)
    start, rank = _seek_list(verifier, index, ordinal)
    length, slot = int64(index.short_lengths[ordinal]), int64(-1)
    if length:
        rank = -1
    else:
        length, slot = int64(index.long_lengths[rank]), int64(index.dense_slots[rank])
    if slot >= 0:
        verify(verifier, postings.dense, slot * row_count, (slot + 1) * row_count)
        start, cap = get_file_offset(verifier, postings.dense) + slot * row_count, DENSE_COUNT_CAP
    else:
        verify(verifier, postings.rows, start, start + length)
        verify(verifier, postings.counts, start >> 1, (start + length + 1) >> 1)
        cap = SPARSE_COUNT_CAP
    first = verified_lower_bound(verifier, postings.overflow_keys, ordinal * MAX_ROWS)
    last = verified_lower_bound(verifier, postings.overflow_keys, (ordinal + 1) * MAX_ROWS)
    verify(verifier, postings.overflow_keys, first, last)
    verify(verifier, postings.overflow_counts, first, last)
    return PostingList(length, int64(slot >= 0), int64(cap), last - first, start, first, int64(0)), rank


@inline
def get_format1_offsets(verifier: BlockVerifier, postings: Format1Postings) -> Format1Offsets:
    if len(postings.lengths) == 0:
        return NO_OFFSETS
    return Format1Offsets(
        get_file_offset(verifier, postings.rows),
        get_file_offset(verifier, postings.counts),
        get_file_offset(verifier, postings.overflow_keys),
        get_file_offset(verifier, postings.overflow_counts),
    )


@inline
def read_format1_block(data: U8, offsets: Format1Offsets, start: int, stop: int, buffer: U8) -> tuple[U16, U8]:
    _unpack_counts(data[offsets.counts + (start >> 1) : offsets.counts + ((stop + 1) >> 1)], buffer)
    rows = reinterpret(data[offsets.rows + 2 * start : offsets.rows + 2 * stop], np.uint16)
    return rows, buffer[start & 1 : (start & 1) + stop - start]


@inline
def get_format1_overflow(data: U8, offsets: Format1Offsets, position: int) -> tuple[int, int]:
    row = read_bits(data, 8 * (offsets.overflow_keys + 8 * position), int64(16))
    return row, read_bits(data, 8 * (offsets.overflow_counts + 4 * position), int64(32))


def view_format1_term_ids(file: MappedFile) -> Format1TermIds:
    return file.view_record("weights.term_ids", Format1TermIds)


def decode_term_ids(file: MappedFile) -> I64:
    lows, high_starts = view_format1_term_ids(file)
    term_ids = np.repeat(np.arange(len(high_starts) - 1) << 16, np.diff(file.verify(high_starts)))
    term_ids |= file.verify(lows)
    return term_ids


def take_term_ids(file: MappedFile, ordinals: I64) -> I64:
    """Return the term ids of the lists with some sorted ordinals."""
    lows, high_starts = view_format1_term_ids(file)
    if len(ordinals):
        file.verify(lows[ordinals[0] : ordinals[-1] + 1])
    return (file.verify(high_starts).searchsorted(ordinals.astype(np.uint32), "right") - 1) << 16 | lows[ordinals]


def count_lists_before(file: MappedFile, term_id: int) -> int:
    lows, high_starts = view_format1_term_ids(file)
    high = term_id >> 16
    if high >= len(high_starts) - 1:
        return len(lows)
    start, stop = file.verify(high_starts[high : high + 2]).tolist()
    return start + int(file.verify(lows[start:stop]).searchsorted(np.uint16(term_id & 0xFFFF)))


@subroutine
def find_format1_ordinal(verifier: BlockVerifier, term_ids: Format1TermIds, term_id: int) -> int:
    """Return the ordinal of a term's posting list, or -1 if the shard does not contain the term."""
    high, low = term_id >> 16, term_id & 0xFFFF
    if not 0 <= high < len(term_ids.high_starts) - 1:
        return -1
    verify(verifier, term_ids.high_starts, high, high + 2)
    start, stop = int64(term_ids.high_starts[high]), int64(term_ids.high_starts[high + 1])
    verify(verifier, term_ids.lows, start, stop)
    ordinal = lower_bound(term_ids.lows, start, stop, low)
    return ordinal if ordinal < stop and term_ids.lows[ordinal] == low else -1
