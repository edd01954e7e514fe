"""The encoding of a long sparse posting list: Elias-Fano rows with 8 low bits, and counts of 2 or 4 bits.

A bucket is 256 consecutive rows. The list is, in order:

1. The low byte of each row.
2. Each count minus 1. Eight consecutive counts are at the same bits of eight consecutive bytes, so that one shift and
   one mask unpack them.
3. The high bytes in unary: posting i sets bit i + its bucket.
4. From `MIN_INDEXED_LIST` postings, the first posting of each bucket and the end, as u16.
"""

from typing import Any, NamedTuple

import numpy as np

from streamidx.kernels.bits import read_bits
from streamidx.kernels.intrinsics import (
    count_ones,
    emit_pointer,
    load_word,
    match_byte,
    select,
    store_word,
    trailing_zeros,
)
from streamidx.kernels.jit import inline, intrinsic, ir, types
from streamidx.kernels.types import U8, U32, int64, uint64

# Postings. A shorter list is decoded whole for a lookup; the bucket index would add over 4 bits to each posting.
MIN_INDEXED_LIST = 1024
# Bounds the bytes of a list beyond 2 for each posting.
MAX_OVERHEAD_BYTES = 600

_EACH_BYTE = uint64(0x0101010101010101)
# For each byte of the unary part: its k-th byte is the number of zero bits below the k-th set bit.
_ZEROS_BELOW = np.array(
    [
        sum((bit - k) << 8 * k for k, bit in enumerate(bit for bit in range(8) if byte >> bit & 1))
        for byte in range(256)
    ],
    np.uint64,
)
# The same for all of its zero bits, in each byte.
_ZERO_COUNTS = np.array([8 - byte.bit_count() for byte in range(256)], np.uint64) * _EACH_BYTE


class Layout(NamedTuple):
    """The byte offsets of a list's parts."""

    lows: int
    counts: int
    highs: int
    bucket_index: int
    end: int
    count_bits: int


@inline
def get_layout(start: int, length: int, count_cap: int, row_count: int) -> Layout:
    """`count_cap` is 4 or 16."""
    count_bits, bucket_count = trailing_zeros(uint64(count_cap)), (row_count + 255) >> 8
    highs = start + length + 8 * ((length * count_bits + 63) >> 6)
    bucket_index = highs + ((length + bucket_count + 7) >> 3)
    end = bucket_index + 2 * (bucket_count + 1) * (length >= MIN_INDEXED_LIST)
    return Layout(start, start + length, highs, bucket_index, end, count_bits)


@inline
def _locate_count(layout: Layout, i: int) -> tuple[int, int]:
    """Return the byte offset and the shift of posting i's count."""
    bit = (i >> 3) * layout.count_bits
    return layout.counts + (bit & -8) + (i & 7), bit & 7


@inline
def encode_list(rows: U32, counts: U32, layout: Layout, out: U8) -> None:
    """`out` must be zero from `layout.lows` on."""
    lows, count_cap = out[layout.lows :], 1 << layout.count_bits
    for i in range(len(rows)):
        lows[i] = rows[i]
    for start in range(0, len(rows), 8):
        word = 0
        for i in range(start, min(start + 8, len(rows))):
            word |= (min(int64(counts[uint64(i)]), count_cap) - 1) << 8 * (i & 7)
        offset, shift = _locate_count(layout, start)
        store_word(out, offset, load_word(out, offset) | uint64(word << shift))
    word = word_index = 0
    for i in range(len(rows)):
        bit = i + (int64(rows[i]) >> 8)
        word = select(bit >> 6 == word_index, word, 0) | 1 << (bit & 63)
        word_index = bit >> 6
        store_word(out, layout.highs + 8 * word_index, uint64(word))
    i = 0
    for bucket in range((layout.end - layout.bucket_index) >> 1):
        while i < len(rows) and rows[uint64(i)] >> 8 < bucket:
            i += 1
        store_word(out, layout.bucket_index + 2 * bucket, uint64(i))


@inline
def decode_rows(data: U8, layout: Layout, start: int, stop: int, out: U8) -> int:
    """Write u16 rows from at most 63 postings before `start` to at most 8 after `stop`. Return the index of `start`."""
    offset, first = layout.highs, int64(0)
    while start and first + count_ones(load_word(data, offset)) <= start:
        first += count_ones(load_word(data, offset))
        offset += 8
    buckets, lows, i = uint64(8 * (offset - layout.highs) - first) * _EACH_BYTE, data[layout.lows + first :], 0
    while i < stop - first:
        byte = data[uint64(offset)]
        _store_interleaved(out, 2 * i, load_word(lows, i), buckets + _ZEROS_BELOW[byte])
        i, buckets, offset = i + count_ones(uint64(byte)), buckets + _ZERO_COUNTS[byte], offset + 1
    return start - first


@inline
def decode_counts(data: U8, layout: Layout, start: int, stop: int, out: U8) -> int:
    """Write counts from at most 31 postings before `start` to at most 31 after `stop`. Return the index of `start`."""
    first = start & -32
    packed = data[layout.counts + (first * layout.count_bits >> 3) :]
    if layout.count_bits == 2:  # With a constant width, the inner loop is unrolled.
        _unpack_counts(packed, stop - first, int64(2), out)
    else:
        _unpack_counts(packed, stop - first, int64(4), out)
    return start - first


@inline
def _unpack_counts(packed: U8, size: int, count_bits: int, out: U8) -> None:
    mask, groups_per_word = uint64((1 << count_bits) - 1) * _EACH_BYTE, 8 // count_bits
    for offset in range(0, (size * count_bits + 7) >> 3, 8):
        word = load_word(packed, offset)
        for group in range(groups_per_word):
            counts = (word >> uint64(group * count_bits) & mask) + _EACH_BYTE
            store_word(out, offset * groups_per_word + 8 * group, counts)


@inline
def look_up_indexed(data: U8, layout: Layout, rows: U32, out: U32) -> None:
    """Write the capped count of each row, or 0. Only for a list that has a bucket index."""
    for i in range(len(rows)):
        bounds = read_bits(data, 8 * layout.bucket_index + 16 * (int64(rows[i]) >> 8), int64(32))
        position, stop = bounds & 0xFFFF, bounds >> 16
        while True:
            skipped = trailing_zeros(match_byte(data, layout.lows + position, np.uint8(rows[i])))
            position += skipped
            if (skipped & 64) * (stop - position) <= 0:  # A match, or the end of the bucket, in a single branch.
                break
        offset, shift = _locate_count(layout, min(position, stop))
        out[i] = ((data[uint64(offset)] >> shift & (1 << layout.count_bits) - 1) + 1) * (position < stop)


@intrinsic
def _store_interleaved(_: Any, array: Any, index: Any, lows: Any, highs: Any) -> Any:
    """Overwrite the 16 bytes at `array[index]` with the bytes of two words, alternating."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words = (builder.bitcast(word, ir.VectorType(ir.IntType(8), 8)) for word in arguments[2:])
        order = ir.VectorType(ir.IntType(32), 16)([i // 2 + 8 * (i % 2) for i in range(16)])
        result = builder.shuffle_vector(*words, order)
        builder.store(result, emit_pointer(builder, *arguments[:2], to=result.type), align=1)

    return types.void(array, types.intp, types.uint64, types.uint64), emit
