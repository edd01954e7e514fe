"""Bit-packed fields and variable-length integers in byte arrays. Reads may touch 8 bytes past the last field."""

from streamidx.kernels.intrinsics import leading_zeros, load_word, store_word
from streamidx.kernels.jit import inline
from streamidx.kernels.types import U8, int64, uint64


@inline
def get_bit_length(value: int) -> int:
    return 64 - leading_zeros(uint64(value))


@inline
def read_bits(data: U8, bit_offset: int, width: int) -> int:
    """Read a field of up to 56 bits, lowest bit first."""
    word = load_word(data, bit_offset >> 3) >> uint64(bit_offset & 7)
    return int64(word & ((uint64(1) << uint64(width)) - uint64(1)))


@inline
def append_bits(data: U8, bit_offset: int, value: int, width: int) -> int:
    """Write a field of up to 56 bits, zero the bits after it, and return where it ends. `data[0]` must start as 0."""
    byte = bit_offset >> 3
    store_word(data, byte, uint64(data[uint64(byte)]) | uint64(value) << uint64(bit_offset & 7))
    return bit_offset + width


@inline
def append_buffered_bits(data: U8, bit_offset: int, pending: int, value: int, width: int) -> tuple[int, int]:
    """Like `append_bits`, for a run of fields. `pending` carries the unfinished byte, whose reload would stall."""
    word = uint64(pending) | uint64(value) << uint64(bit_offset & 7)
    store_word(data, bit_offset >> 3, word)
    return bit_offset + width, int64(word >> uint64((bit_offset & 7) + width & -8))


@inline
def read_varint(data: U8, offset: int) -> tuple[int, int]:
    """Return a LEB128 integer and the offset after it."""
    value = shift = 0
    while data[uint64(offset)] >= 0x80:
        value |= (data[uint64(offset)] & 0x7F) << shift
        shift += 7
        offset += 1
    return value | int64(data[uint64(offset)]) << shift, offset + 1


@inline
def write_varint(data: U8, offset: int, value: int) -> int:
    while value >= 0x80:
        data[uint64(offset)] = value & 0x7F | 0x80
        value >>= 7
        offset += 1
    data[uint64(offset)] = value
    return offset + 1
