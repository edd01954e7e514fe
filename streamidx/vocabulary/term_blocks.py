"""Sorted terms in LZ4 blocks.

Before compression, a term is an edit of the one before: the number of bytes to drop from its end, and a suffix to
append. Unlike shared lengths, edits repeat wherever a family of terms recurs under another prefix, which LZ4 exploits.
"""

from typing import Annotated, NamedTuple, TypeAlias

import numpy as np

from streamidx.kernels.bits import read_varint, write_varint
from streamidx.kernels.intrinsics import get_address, load_word, reinterpret, store_word
from streamidx.kernels.jit import inline, kernel, subroutine
from streamidx.kernels.strings import PADDING, Strings, copy_bytes, measure_common_prefix
from streamidx.kernels.types import I64, U8, U32, int64, uint64
from streamidx.storage.checksums import BlockVerifier, verify
from streamidx.storage.lz4 import compress_lz4, decompress_lz4

# 256 terms decode in a few microseconds. Blocks of 128 are 8% larger, and blocks of 512 are 7% smaller.
BLOCK_BITS = 8
BLOCK_SIZE = 1 << BLOCK_BITS
# The text of one block. It bounds the time of a lookup, and is the size of a BlockBuffer.
MAX_BLOCK_BYTES = 32 << 10
_MAX_HEADER_BYTES = 7  # a byte, and two varints below MAX_BLOCK_BYTES
# A header byte has two lengths of 4 bits. This value means that a varint follows.
_ESCAPE = 15


class TermBlocks(NamedTuple):
    size: Annotated[int, "size"]  # terms
    data: Annotated[U8, "data"]
    starts: Annotated[U32, "starts"]  # into data, with the end
    text_starts: Annotated[U32, "text_starts"]  # the bytes of text before each block, with the total


# Holds the block that was decoded last: its address or 0, its terms' offsets, their text, and their edits. It is one
# array because each argument of a kernel costs time. It must not outlive that block's mapping, or be shared by threads.
BlockBuffer: TypeAlias = I64
_TEXT_WORD = 1 + BLOCK_SIZE + 1
_EDITS_WORD = _TEXT_WORD + (MAX_BLOCK_BYTES + PADDING) // 8
_BUFFER_WORDS = _EDITS_WORD + (MAX_BLOCK_BYTES + BLOCK_SIZE * _MAX_HEADER_BYTES + PADDING) // 8


def allocate_block_buffer() -> BlockBuffer:
    buffer = np.empty(_BUFFER_WORDS, np.int64)
    buffer[0] = 0
    return buffer


@inline
def clear_block_buffer(buffer: BlockBuffer) -> None:
    """Call before reusing a buffer whose block may have been unmapped."""
    buffer[0] = 0


def compress_terms(terms: Strings, selected: U32, text_starts: U32) -> TermBlocks:
    """Compress the terms at the `selected` positions. No block's text may exceed MAX_BLOCK_BYTES."""
    edits = np.empty(int(text_starts[-1]) + _MAX_HEADER_BYTES * len(selected) + PADDING, np.uint8)
    edit_starts = np.empty(len(text_starts), np.int64)
    _encode_edits(terms, selected, edits, edit_starts)
    data, starts = compress_lz4(edits, edit_starts)
    return TermBlocks(len(selected), data, starts.astype(np.uint32), text_starts)


@kernel
def _encode_edits(terms: Strings, selected: U32, edits: U8, edit_starts: I64) -> None:
    offset = previous_start = previous_length = 0
    for i in range(len(selected)):
        if i % BLOCK_SIZE == 0:
            edit_starts[i >> BLOCK_BITS] = offset
            previous_length = 0
        start = terms.offsets[selected[i]]
        length = terms.offsets[selected[i] + 1] - start
        shared = measure_common_prefix(terms.data, previous_start, terms.data, start, min(length, previous_length))
        dropped, suffix_length = previous_length - shared, length - shared
        edits[offset] = min(dropped, _ESCAPE) << 4 | min(suffix_length, _ESCAPE)
        offset += 1
        for value in (dropped, suffix_length):
            if value >= _ESCAPE:
                offset = write_varint(edits, offset, value)
        copy_bytes(terms.data, start + shared, suffix_length, edits, offset)
        offset += suffix_length
        previous_start, previous_length = start, length
    edit_starts[-1] = offset


@inline
def load_block(verifier: BlockVerifier, blocks: TermBlocks, block: int, buffer: BlockBuffer) -> Strings:
    """Return the terms of a block, which stay valid until `buffer` gets another."""
    term_count = min(BLOCK_SIZE, blocks.size - (block << BLOCK_BITS))
    terms = Strings(buffer[1 : term_count + 2], reinterpret(buffer[_TEXT_WORD:_EDITS_WORD], np.uint8))
    if buffer[0] != get_address(blocks.starts, block):
        verify(verifier, blocks.starts, block, block + 2)
        start, stop = int64(blocks.starts[block]), int64(blocks.starts[block + 1])
        verify(verifier, blocks.data, start, stop)
        edits = reinterpret(buffer[_EDITS_WORD:], np.uint8)
        decompress_lz4(blocks.data, start, stop, edits)
        _decode_edits(edits, terms)
        buffer[0] = get_address(blocks.starts, block)
    return terms


@subroutine
def _decode_edits(edits: U8, out: Strings) -> None:
    offset = previous = end = out.offsets[0] = int64(0)
    for i in range(len(out.offsets) - 1):
        header = int64(edits[uint64(offset)])
        dropped, suffix_length, offset = header >> 4, header & 15, offset + 1
        if dropped == _ESCAPE:
            dropped, offset = read_varint(edits, offset)
        if suffix_length == _ESCAPE:
            suffix_length, offset = read_varint(edits, offset)
        shared = end - previous - dropped
        _join_words(out.data, previous, shared, edits, offset, suffix_length, end)
        offset += suffix_length
        previous, end = end, end + shared + suffix_length
        out.offsets[uint64(i + 1)] = end


@inline
def _join_words(text: U8, previous: int, shared: int, edits: U8, offset: int, suffix_length: int, target: int) -> None:
    """Write `shared` bytes from `previous` and then a suffix, in whole words counted from the term's start.

    Each load then matches one earlier store. `copy_bytes` defeats store forwarding, and halves the speed.
    """
    boundary, kept_bits = shared & -8, uint64(8 * (shared & 7))
    kept = load_word(text, previous + boundary) & ((uint64(1) << kept_bits) - uint64(1))
    done = 0
    while done < boundary:
        store_word(text, target + done, load_word(text, previous + done))
        done += 8
    store_word(text, target + boundary, kept | load_word(edits, offset) << kept_bits)
    done = 8 - (shared & 7)
    while done < suffix_length:
        store_word(text, target + shared + done, load_word(edits, offset + done))
        done += 8
