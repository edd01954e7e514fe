"""Raw LZ4 blocks that kernels can decompress. Arrow compresses them, but a kernel cannot call its codec."""

from itertools import pairwise

import numpy as np

from streamidx.kernels.jit import inline, subroutine
from streamidx.kernels.sparse import compute_offsets
from streamidx.kernels.strings import copy_bytes
from streamidx.kernels.types import I64, U8, int64, uint64
from streamidx.lazy import pa

ARROW_CODEC = "lz4_raw"
_MIN_MATCH_BYTES = 4
_WORD_BYTES = 8


def compress_lz4(data: U8, offsets: I64) -> tuple[U8, I64]:
    """Compress `data[offsets[i]:offsets[i + 1]]` as block i. Return the blocks, and their offsets with the end."""
    compress, view = pa.Codec(ARROW_CODEC).compress, data.data
    blocks = [compress(view[start:stop], asbytes=True) for start, stop in pairwise(offsets.tolist())]
    return np.frombuffer(b"".join(blocks), np.uint8), compute_offsets(list(map(len, blocks)))


@inline
def decompress_lz4(source: U8, offset: int, stop: int, out: U8) -> int:
    """Decompress `source[offset:stop]`, which must be verified, and return its size. Both arrays must be padded."""
    return resume_lz4(source, offset, stop, out, int64(0), len(out))[1]


@subroutine
def resume_lz4(source: U8, offset: int, stop: int, out: U8, size: int, min_size: int) -> tuple[int, int]:
    """Extend the `size` bytes in `out` to at least `min_size`, by whole sequences. Return the next offset and size."""
    while size < min_size:
        token = int64(source[uint64(offset)])
        literal_length, offset = _read_length(source, offset + 1, stop, token >> 4)
        copy_bytes(source, offset, literal_length, out, size)
        offset += literal_length
        size += literal_length
        if offset >= stop:
            break
        distance = _read_distance(source, offset)
        match_length, offset = _read_length(source, offset + 2, stop, token & 15)
        match_length += _MIN_MATCH_BYTES
        if distance >= _WORD_BYTES:
            copy_bytes(out, size - distance, match_length, out, size)
        else:
            # The match overlaps its own output within one word.
            for position in range(size, size + match_length):
                out[uint64(position)] = out[uint64(position - distance)]
        size += match_length
    return offset, size


@inline
def measure_lz4(source: U8, offset: int, stop: int) -> int:
    """Return the decompressed size of `source[offset:stop]`, or -1 if a length or a distance is out of range."""
    size = int64(0)
    while offset < stop:
        token = int64(source[uint64(offset)])
        literal_length, offset = _read_length(source, offset + 1, stop, token >> 4)
        offset += literal_length
        size += literal_length
        if offset + 2 > stop:
            return size if offset == stop else int64(-1)
        if not 0 < _read_distance(source, offset) <= size:
            break
        match_length, offset = _read_length(source, offset + 2, stop, token & 15)
        size += match_length + _MIN_MATCH_BYTES
    return int64(-1)  # A block ends with literals.


@inline
def _read_distance(source: U8, offset: int) -> int:
    return int64(source[uint64(offset)]) | int64(source[uint64(offset + 1)]) << 8


@inline
def _read_length(source: U8, offset: int, stop: int, length: int) -> tuple[int, int]:
    """A 4-bit `length` of 15 continues in the bytes at `offset`, up to the first that is not 255."""
    has_more = length == 15
    while has_more and offset < stop:
        length += source[uint64(offset)]
        has_more = source[uint64(offset)] == 255
        offset += 1
    return length, offset
