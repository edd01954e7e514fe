"""Positive integers as Elias gamma codes, in blocks that decode independently. A 1 takes one bit.

A block has the unary parts of all its values and then their binary parts, so that finding a value's width does not
wait for the value before it.
"""

from typing import Annotated, NamedTuple

import numpy as np

from streamidx.kernels.bits import append_bits, get_bit_length, read_bits
from streamidx.kernels.intrinsics import trailing_zeros
from streamidx.kernels.jit import inline, kernel
from streamidx.kernels.types import I64, U8, U32, int64, uint64
from streamidx.storage.array_file import MappedFile

# Values. A block's offset then adds half a bit to each, and a search within it takes about 60 ns.
BLOCK_SIZE = 64
_WORD_BITS = 56  # the most that `read_bits` reads


class GammaCodes(NamedTuple):
    size: Annotated[int, "size"]
    bit_offsets: Annotated[U32, "bit_offsets"]  # of each block, and the end
    data: Annotated[U8, "data"]


class _Cursor(NamedTuple):
    word: int  # the unary bits from `word_start` on, without the terminators already read
    word_start: int
    unary_start: int
    binary_start: int


def encode_gamma(values: I64) -> GammaCodes:
    """The values are from 1 up to 2**32."""
    block_count = -(-len(values) // BLOCK_SIZE)
    empty = GammaCodes(len(values), np.zeros(block_count + 1, np.uint32), np.empty(0, np.uint8))
    return replace_blocks(empty, np.arange(block_count), values)


def replace_blocks(codes: GammaCodes, blocks: I64, values: I64) -> GammaCodes:
    """Return codes in which some sorted blocks have new `values`. The other blocks are copied without decoding."""
    data = np.zeros(len(codes.data) + 8 * len(values) + 8, np.uint8)
    result = GammaCodes(codes.size, np.zeros_like(codes.bit_offsets), data)
    _replace_blocks(codes, blocks, values, result)
    return result._replace(data=data[: -(-int(result.bit_offsets[-1]) // 8)])


@kernel
def _replace_blocks(codes: GammaCodes, blocks: I64, values: I64, out: GammaCodes) -> None:
    bit = copied = int64(0)
    for i in range(len(blocks)):
        bit = _copy_blocks(codes, copied, blocks[i], out, bit)
        block_values, copied = values[i * BLOCK_SIZE : (i + 1) * BLOCK_SIZE], blocks[i] + 1
        for value in block_values:
            bit += get_bit_length(value)
            out.data[uint64((bit - 1) >> 3)] |= 1 << ((bit - 1) & 7)
        for value in block_values:
            width = get_bit_length(value) - 1
            bit = append_bits(out.data, bit, value ^ 1 << width, width)
        out.bit_offsets[copied] = bit
    _copy_blocks(codes, copied, len(codes.bit_offsets) - 1, out, bit)


@inline
def _copy_blocks(codes: GammaCodes, start_block: int, stop_block: int, out: GammaCodes, bit: int) -> int:
    start, stop = int64(codes.bit_offsets[start_block]), int64(codes.bit_offsets[stop_block])
    for block in range(start_block + 1, stop_block + 1):
        out.bit_offsets[block] = codes.bit_offsets[block] - start + bit
    for source in range(start, stop, _WORD_BITS):
        width = min(_WORD_BITS, stop - source)
        bit = append_bits(out.data, bit, read_bits(codes.data, source, width), width)
    return bit


def verify_blocks(file: MappedFile, codes: GammaCodes, start_block: int, stop_block: int) -> None:
    bit_offsets = file.verify(codes.bit_offsets[start_block : stop_block + 1])
    file.verify(codes.data[int(bit_offsets[0]) // 8 : -(-int(bit_offsets[-1]) // 8)])


def decode_gamma(codes: GammaCodes, blocks: I64 | None = None) -> I64:
    """Return the values of some sorted blocks, by default all. They must be verified."""
    blocks = np.arange(len(codes.bit_offsets) - 1) if blocks is None else blocks
    values = np.empty(len(blocks) * BLOCK_SIZE, np.int64)
    return values[: _decode(codes, blocks, values)]


@kernel
def _decode(codes: GammaCodes, blocks: I64, out: I64) -> int:
    end = int64(0)
    for block in blocks:
        cursor, size = _open_block(codes, block)
        for i in range(uint64(end), uint64(end + size)):
            out[i], cursor = _read_value(codes.data, cursor)
        end += size
    return end


@inline
def find_prefix_sum(codes: GammaCodes, block: int, target: int) -> int:
    """Return the index of the value at which the running sum of a block equals `target`, or -1."""
    cursor, size = _open_block(codes, block)
    for i in range(size):
        value, cursor = _read_value(codes.data, cursor)
        target -= value
        if target <= 0:
            return block * BLOCK_SIZE + i if target == 0 else -1
    return -1


@inline
def _open_block(codes: GammaCodes, block: int) -> tuple[_Cursor, int]:
    start, stop = int64(codes.bit_offsets[block]), int64(codes.bit_offsets[block + 1])
    size = min(BLOCK_SIZE, codes.size - block * BLOCK_SIZE)
    # Each value's unary part is one bit longer than its binary part.
    return _Cursor(read_bits(codes.data, start, int64(_WORD_BITS)), start, start, (start + stop + size) >> 1), size


@inline
def _read_value(data: U8, cursor: _Cursor) -> tuple[int, _Cursor]:
    word, word_start, unary_start, binary_start = cursor
    if word == 0:
        word, word_start = read_bits(data, unary_start, int64(_WORD_BITS)), unary_start
    width = word_start + trailing_zeros(uint64(word)) - unary_start
    value = 1 << width | read_bits(data, binary_start, width)
    return value, _Cursor(word & (word - 1), word_start, unary_start + width + 1, binary_start + width)
