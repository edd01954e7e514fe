"""Scans of a postings file: decoding a range of lists, and finding the lists that contain a row."""

import numpy as np

from streamidx.kernels.jit import inline, kernel
from streamidx.kernels.sparse import Sparse, lower_bound
from streamidx.kernels.types import I64, U8, U32, int64, uint64
from streamidx.postings.encoding import MAX_ROWS, PostingList, Postings, open_long_list, view_postings
from streamidx.postings.entries import (
    GROUP_SIZE,
    HEADER_BITS,
    LONG_LIST,
    decode_first_row,
    read_entry,
    read_header,
    skip_lists,
)
from streamidx.postings.format1 import NO_OFFSETS
from streamidx.postings.lists import ListData, get_dense_counts, get_overflow, look_up_counts, read_block
from streamidx.storage.array_file import MappedFile
from streamidx.storage.checksums import BlockVerifier
from streamidx.storage.manifest import PostingsRef


def decode_postings(file: MappedFile, ref: PostingsRef, start: int, stop: int) -> Sparse:
    """Decode the posting lists with the ordinals from `start` up to `stop`."""
    postings = view_postings(file)
    group_offsets = file.verify(postings.group_offsets[start // GROUP_SIZE : -(-stop // GROUP_SIZE) + 1])
    file.verify(postings.entries[group_offsets[0] : group_offsets[-1]])
    if stop - start == ref.term_count:
        file.verify(postings.long_lists)
        size = postings.posting_count
    else:
        size = _count_postings(postings, start, stop)
    lists = Sparse(np.zeros(stop - start + 1, np.int64), np.empty(size, np.uint32), np.empty(size, np.uint32))
    _decode_lists(file.verifier, postings, ref.row_count, start, np.empty(MAX_ROWS, np.uint8), lists)
    return lists


@inline
def _seek_list(postings: Postings, ordinal: int) -> tuple[int, int]:
    return skip_lists(postings.entries, 8 * int64(postings.group_offsets[ordinal // GROUP_SIZE]), ordinal % GROUP_SIZE)


@kernel
def _count_postings(postings: Postings, start: int, stop: int) -> int:
    (bit, _), ordinal, total = _seek_list(postings, start), start, 0
    while ordinal < stop:
        _, count, is_last, bit = read_entry(postings.entries, bit)
        total, ordinal = total + 1, ordinal + is_last
        if count == LONG_LIST:
            total, bit = total + read_header(postings.entries, bit).length - 1, bit + HEADER_BITS
        if is_last and ordinal % GROUP_SIZE == 0:
            bit = (bit + 7) & -8
    return total


@kernel
def _decode_lists(
    verifier: BlockVerifier, postings: Postings, row_count: int, start: int, buffer: U8, out: Sparse
) -> None:
    data, offsets, list_count = ListData(verifier.data, row_count, NO_OFFSETS), out.offsets[1:], len(out.offsets) - 1
    done = size = int64(0)
    while done < list_count:
        bit, first_row = _seek_list(postings, start + done)
        group_stop, row, is_first = min(done + GROUP_SIZE - (start + done) % GROUP_SIZE, list_count), int64(0), 1
        # Half of the lists have one posting, so the end of a list is arithmetic here, and not a branch.
        while done < group_stop:
            gap, count, is_last, bit = read_entry(postings.entries, bit)
            if count == LONG_LIST:
                posting_list = open_long_list(verifier, postings, row_count, read_header(postings.entries, bit), True)
                _decode_long_list(data, posting_list, buffer, out.indices[size:], out.counts[size:])
                size, bit = size + posting_list.length, bit + HEADER_BITS
            else:
                first_row = decode_first_row(gap & -is_first, first_row)
                row = first_row & -is_first | row + gap & is_first - 1
                out.indices[uint64(size)], out.counts[uint64(size)] = row, count
                size += 1
            offsets[uint64(done)], is_first = size, int64(is_last)
            done += is_last


@inline
def _decode_long_list(data: ListData, posting_list: PostingList, buffer: U8, out_rows: U32, out_counts: U32) -> None:
    if posting_list.is_dense:
        packed, shift, cap = get_dense_counts(data, posting_list, int64(0), data.row_count)
        size = row = uint64(0)
        while size < uint64(posting_list.length):
            count = int64(packed[row]) >> shift & cap
            out_rows[size], out_counts[size] = row, count
            size, row = size + uint64(count != 0), row + uint64(1)
    else:
        rows, counts = read_block(data, posting_list, int64(0), posting_list.length, buffer)
        for i in range(len(rows)):
            out_rows[i], out_counts[i] = rows[i], counts[i]
    for i in range(posting_list.overflow_count):
        overflow_row, overflow_count = get_overflow(data, posting_list, i)
        out_counts[lower_bound(out_rows, int64(0), posting_list.length, overflow_row)] = overflow_count


def find_lists_with_row(file: MappedFile, ref: PostingsRef, row: int) -> tuple[I64, U32]:
    """Return the sorted ordinals of the posting lists that contain a row, and its count in each."""
    file.read_bytes()
    ordinals, counts = np.empty(ref.term_count + 1, np.int64), np.empty(ref.term_count + 1, np.uint32)
    rows, scratch = np.array([row], np.uint32), np.empty(MAX_ROWS, np.uint32)
    size = _find_lists(file.verifier, view_postings(file), ref.row_count, rows, scratch, ordinals, counts)
    return ordinals[:size].copy(), counts[:size].copy()


@kernel
def _find_lists(
    verifier: BlockVerifier, postings: Postings, row_count: int, rows: U32, scratch: U32, ordinals: I64, counts: U32
) -> int:
    """`rows` has one row, and the outputs an item for each list and a spare. Return the number of lists found."""
    data, target, list_count, size = ListData(verifier.data, row_count, NO_OFFSETS), rows[0], len(ordinals) - 1, 0
    for ordinal in range(0, list_count, GROUP_SIZE):
        bit, first_row = _seek_list(postings, ordinal)
        group_stop, row, is_first = min(ordinal + GROUP_SIZE, list_count), int64(0), 1
        while ordinal < group_stop:
            gap, count, is_last, bit = read_entry(postings.entries, bit)
            first_row = decode_first_row(gap & -is_first, first_row)
            row = first_row & -is_first | row + gap & is_first - 1
            is_found, ordinals[uint64(size)], counts[uint64(size)] = row == target, ordinal, count
            if count == LONG_LIST:
                posting_list = open_long_list(verifier, postings, row_count, read_header(postings.entries, bit), True)
                look_up_counts(data, posting_list, rows, scratch, counts[size:])
                is_found, bit = counts[size] > 0, bit + HEADER_BITS
            size += is_found
            ordinal, is_first = ordinal + is_last, int64(is_last)
    return size
