"""MSD radix sort of distinct strings, on keys that cache seven bytes at a time."""

from typing import NamedTuple

from streamidx.kernels.intrinsics import leading_zeros, load_word, swap_bytes
from streamidx.kernels.jit import inline, subroutine
from streamidx.kernels.types import I64, U8, U32, U64, int64, uint64

_KEY_BYTES = 7
# Up to this many keys, comparing all with all in vector registers beats another radix pass.
_SMALL_RANGE = 48
_RADIX = 256


class SortBuffers(NamedTuple):
    order: U32  # the ids of the strings to sort
    temp_order: U32
    keys: U64
    temp_keys: U64
    stack: U32  # start, end and depth of each range that is left to sort
    buckets: U32


def compute_scratch_size(string_count: int) -> int:
    """Return the size of the scratch array, in 64-bit words."""
    return 4 * string_count + _RADIX + 8


@inline
def make_sort_buffers(scratch: U64, scratch32: U32, string_count: int) -> SortBuffers:
    """Partition `scratch` into the sort's buffers. `scratch32` is its uint32 view."""
    n = string_count
    buckets = len(scratch32) - _RADIX - 2
    return SortBuffers(
        scratch32[4 * n : 5 * n],
        scratch32[5 * n : 6 * n],
        scratch[:n],
        scratch[n : 2 * n],
        scratch32[6 * n :],
        scratch32[buckets:],
    )


@inline
def _load_keys(offsets: I64, data: U8, order: U32, keys: U64, depth: int) -> None:
    """A key's last byte is the remaining length, up to 8, so that a string sorts before its extensions."""
    for i in range(len(order)):
        start = offsets[uint64(order[i])] + depth
        remaining = min(offsets[uint64(order[i] + 1)] - start, _KEY_BYTES + 1)
        mask = ~(uint64(0xFFFFFFFFFFFFFFFF) >> uint64(8 * min(remaining, _KEY_BYTES)))
        keys[i] = swap_bytes(load_word(data, start)) & mask | uint64(remaining)


@inline
def _push_range(stack: U32, top: int, start: int, end: int, depth: int) -> int:
    """Return the new `top`. A range of under two strings is written but not kept, which avoids a branch."""
    stack[uint64(top)], stack[uint64(top + 1)], stack[uint64(top + 2)] = start, end, depth
    return top + 3 * (end - start > 1)


@subroutine
def sort_strings(offsets: I64, data: U8, sorter: SortBuffers, count: int) -> None:
    """Sort the ids in `sorter.order[:count]` by the bytes of their strings."""
    all_order, temp_order, all_keys, temp_keys, stack, buckets = sorter
    _load_keys(offsets, data, all_order[:count], all_keys, int64(0))
    top = _push_range(stack, int64(0), int64(0), count, int64(0))
    while top:
        top -= 3
        start, end, depth = int64(stack[top]), int64(stack[top + 1]), int64(stack[top + 2])
        order, keys, size = all_order[start:end], all_keys[start:end], end - start
        while True:
            differing_bits = uint64(0)
            for i in range(size):
                differing_bits |= keys[i] ^ keys[0]
            if differing_bits:
                break
            depth += _KEY_BYTES
            _load_keys(offsets, data, order, keys, depth)
        for i in range(size):
            temp_keys[i], temp_order[i] = keys[i], order[i]

        if size <= _SMALL_RANGE:
            for i in range(size):
                buckets[i] = 0
            for i in range(size):
                rank = 0
                for j in range(size):
                    rank += temp_keys[j] < temp_keys[i]
                target = uint64(rank + buckets[uint64(rank)])
                buckets[uint64(rank)] += 1
                keys[target], order[target] = temp_keys[i], temp_order[i]
            for i in range(size):
                top = _push_range(stack, top, start + i, start + i + buckets[i], depth)
            continue

        shift = uint64(max(0, 56 - leading_zeros(differing_bits)))
        for digit in range(_RADIX):
            buckets[digit] = 0
        for i in range(size):
            buckets[keys[i] >> shift & 0xFF] += 1
        offset = 0
        for digit in range(_RADIX):
            bucket_size = int64(buckets[digit])
            top = _push_range(stack, top, start + offset, start + offset + bucket_size, depth)
            buckets[digit] = offset
            offset += bucket_size
        for i in range(size):
            key = temp_keys[i]
            destination = buckets[key >> shift & 0xFF]
            buckets[key >> shift & 0xFF] = destination + 1
            keys[destination], order[destination] = key, temp_order[i]
