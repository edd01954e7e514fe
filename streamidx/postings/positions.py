"""The positions file: for each posting list of a shard, the term's positions in the shard's token sequence.

A position list is divided into blocks of 32. It is stored as three runs of bit-packed fields:

    each block's first position       `position_bits` bits each; this is the skip list
    each later block's width offset   the sum of the earlier blocks' widths
    each block's deltas               (position − previous position − 1), in the block's width

Its header, in a separate array, is its length and, for a length above 1, `(sum of the other widths << 5) + the last
block's width`, as varints. A phrase is an intersection of shifted lists, and never reads the postings.

A small chunk's file instead holds the token sequence itself, since it is about to be merged into a shard.
"""

from typing import Annotated, NamedTuple

import numpy as np

from streamidx.analysis import GAP
from streamidx.kernels.bits import (
    append_bits,
    append_buffered_bits,
    get_bit_length,
    read_bits,
    read_varint,
    write_varint,
)
from streamidx.kernels.intrinsics import decode_32_deltas, prefetch
from streamidx.kernels.jit import inline, kernel, subroutine
from streamidx.kernels.strings import PADDING
from streamidx.kernels.types import I64, U8, U16, U32, int64, uint64
from streamidx.postings.tokens import TextSpans, TokenSequence, make_uniform_spans
from streamidx.storage.array_file import MappedFile
from streamidx.storage.checksums import BlockVerifier, verify
from streamidx.storage.directory import Directory
from streamidx.storage.manifest import PositionsRef

BLOCK_SIZE = 32
# Lists between checkpoints. Reaching a list reads up to this many headers, of about 1.5 bytes each.
_CHECKPOINT_INTERVAL = 64
_WIDTH_BITS = 5
# Four deltas of this many bits fit in one unaligned word.
_MAX_VECTOR_WIDTH = 14
_MAX_HEADER_BYTES = 12
# Tokens between a prefetch and its use.
_PREFETCH_DISTANCE = 16


class StoredSpans(NamedTuple):
    """`rows` and `columns` are empty where every row has all the file's text columns, in order."""

    offsets: Annotated[U32, "offsets"]
    rows: Annotated[U16, "rows"]
    columns: Annotated[U16, "columns"]


class Positions(NamedTuple):
    position_bits: Annotated[int, "position_bits"]
    checkpoints: Annotated[I64, "checkpoints"]  # pairs of a byte offset into `headers` and a bit offset into `data`
    headers: Annotated[U8, "headers"]
    data: Annotated[U8, "data"]


class PositionsView(NamedTuple):
    verifier: BlockVerifier
    positions: Positions
    spans: StoredSpans  # valid after `verify_spans`


class PositionList(NamedTuple):
    """One term's positions in one shard. The offsets are in bits."""

    length: int
    block_count: int
    position_bits: int
    skips_start: int
    widths_start: int
    width_bits: int
    deltas_start: int
    last_width: int
    end: int


class PositionCounts(NamedTuple):
    lengths: I64  # of each list
    invalid_block_count: int  # that do not follow the one before, or reach past the token sequence


def write_positions(directory: Directory, sequence: TokenSequence) -> PositionsRef:
    """Invert a shard's sequence. Its `term_ids` are those of the shard's posting lists."""
    tokens, list_count = sequence.tokens, len(sequence.term_ids)
    offsets, inverted = np.zeros(list_count + 3, np.uint32), np.empty(len(tokens), np.uint32)
    _invert_tokens(tokens, offsets, inverted)
    # Pages of the buffers that stay unused are never touched.
    out = Positions(
        len(tokens).bit_length(),
        checkpoints=np.empty(2 * (-(-list_count // _CHECKPOINT_INTERVAL) + 1), np.int64),
        headers=np.empty(_MAX_HEADER_BYTES * list_count, np.uint8),
        data=np.empty(5 * len(tokens) + PADDING, np.uint8),
    )
    _encode_lists(inverted, offsets[: list_count + 1], np.empty(len(tokens) // BLOCK_SIZE + 1, np.uint8), out)
    out = out._replace(headers=out.headers[: out.checkpoints[-2]], data=out.data[: -(-out.checkpoints[-1] // 8)])
    return _write_file(directory, sequence, {"positions": out})


def write_token_sequence(directory: Directory, sequence: TokenSequence) -> PositionsRef:
    """Store a chunk's sequence as it is, bit-packed."""
    width = len(sequence.term_ids).bit_length()
    packed = np.empty(-(-len(sequence.tokens) * width // 8) + PADDING, np.uint8)
    _pack_tokens(sequence.tokens, width, packed)
    return _write_file(directory, sequence, {"tokens": packed[:-PADDING]})


def _write_file(directory: Directory, sequence: TokenSequence, arrays: dict[str, object]) -> PositionsRef:
    offsets, rows, columns, column_names = sequence.spans
    uniform = make_uniform_spans(offsets, column_names)
    if np.array_equal(rows, uniform.rows) and np.array_equal(columns, uniform.columns):
        rows = columns = rows[:0]
    spans = StoredSpans(offsets.astype(np.uint32), rows.astype(np.uint16), columns.astype(np.uint16))
    file = directory.write_arrays("positions", {"spans": spans, **arrays})
    return PositionsRef(file, len(sequence.tokens), column_names)


def read_spans(file: MappedFile, column_names: tuple[str, ...]) -> TextSpans:
    offsets, rows, columns = (file.verify(array).astype(np.int64) for array in file.view_record("spans", StoredSpans))
    return TextSpans(offsets, rows, columns, column_names) if len(rows) else make_uniform_spans(offsets, column_names)


def is_inverted(file: MappedFile) -> bool:
    return "tokens" not in file


def decode_tokens(file: MappedFile, position_count: int, list_count: int) -> U32:
    """Return the ordinal of the term at each position, or GAP."""
    file.read_bytes()
    tokens = np.full(position_count, GAP, np.uint32)
    if is_inverted(file):
        _scatter_lists(file.view_record("positions", Positions), list_count, np.empty(BLOCK_SIZE, np.uint32), tokens)
    else:
        _unpack_tokens(file.view("tokens"), list_count.bit_length(), tokens)
    return tokens


def count_positions(file: MappedFile, position_count: int, list_count: int) -> PositionCounts:
    """Decode every list, without building the token sequence."""
    file.read_bytes()
    lengths, positions = np.empty(list_count, np.int64), file.view_record("positions", Positions)
    return PositionCounts(lengths, _count_lists(positions, position_count, np.empty(BLOCK_SIZE, np.uint32), lengths))


def make_positions_view(file: MappedFile) -> PositionsView:
    """Return a record that is only for a RecordTable."""
    positions, spans = file.locate_record("positions", Positions), file.locate_record("spans", StoredSpans)
    return PositionsView(file.locate_verifier(), positions, spans)


@inline
def verify_spans(view: PositionsView) -> None:
    offsets, rows, columns = view.spans
    verify(view.verifier, offsets, 0, len(offsets))
    if len(rows):
        verify(view.verifier, rows, 0, len(rows))
        verify(view.verifier, columns, 0, len(columns))


@inline
def locate_span(spans: StoredSpans, span: int, column_count: int) -> tuple[int, int]:
    """Return a span's row, and its index among the file's `column_count` text columns."""
    if len(spans.rows):
        return int64(spans.rows[span]), int64(spans.columns[span])
    return (span, int64(0)) if column_count == 1 else divmod(span, column_count)


@inline
def open_position_list(view: PositionsView, ordinal: int) -> PositionList:
    """Locate the position list that belongs to a posting list. Call `verify_position_list` before reading it."""
    positions, checkpoint = view.positions, 2 * (ordinal // _CHECKPOINT_INTERVAL)
    verify(view.verifier, positions.checkpoints, checkpoint, checkpoint + 4)
    offset, start = positions.checkpoints[checkpoint], positions.checkpoints[checkpoint + 1]
    verify(view.verifier, positions.headers, offset, positions.checkpoints[checkpoint + 2])
    position_list, offset = _read_header(positions, offset, start)
    for _ in range(ordinal % _CHECKPOINT_INTERVAL):
        position_list, offset = _read_header(positions, offset, position_list.end)
    return position_list


@inline
def verify_position_list(view: PositionsView, position_list: PositionList) -> None:
    verify(view.verifier, view.positions.data, position_list.skips_start >> 3, (position_list.end + 7) >> 3)


@inline
def get_block_start(data: U8, position_list: PositionList, block: int) -> int:
    """Return the first position of a block."""
    return read_bits(data, position_list.skips_start + block * position_list.position_bits, position_list.position_bits)


@inline
def decode_block(data: U8, position_list: PositionList, block: int, out: U32) -> int:
    """Write a block's positions, and return their count."""
    width_offset, width = _get_width_offset(data, position_list, block), position_list.last_width
    if block + 1 < position_list.block_count:
        width = _get_width_offset(data, position_list, block + 1) - width_offset
    count = min(BLOCK_SIZE, position_list.length - block * BLOCK_SIZE)
    bit_offset = position_list.deltas_start + (BLOCK_SIZE - 1) * width_offset
    out[0] = position = get_block_start(data, position_list, block)
    if count == BLOCK_SIZE and width <= _MAX_VECTOR_WIDTH:
        decode_32_deltas(data, bit_offset, width, position, out)
        return count
    for i in range(1, count):
        position += read_bits(data, bit_offset, width) + 1
        out[uint64(i)] = position
        bit_offset += width
    return count


@inline
def _get_width_offset(data: U8, position_list: PositionList, block: int) -> int:
    width_bits = position_list.width_bits
    return read_bits(data, position_list.widths_start + (block - 1) * width_bits, width_bits) if block else int64(0)


@inline
def _read_header(positions: Positions, offset: int, start: int) -> tuple[PositionList, int]:
    """Return the list whose header is at byte `offset` and data at bit `start`, and the next header's offset."""
    length, offset = read_varint(positions.headers, offset)
    widths = int64(0)
    if length > 1:
        widths, offset = read_varint(positions.headers, offset)
    width_sum, last_width = widths >> _WIDTH_BITS, widths & ((1 << _WIDTH_BITS) - 1)
    block_count, width_bits = (length + BLOCK_SIZE - 1) // BLOCK_SIZE, get_bit_length(width_sum)
    widths_start = start + block_count * positions.position_bits
    deltas_start = widths_start + (block_count - 1) * width_bits
    end = deltas_start + (BLOCK_SIZE - 1) * width_sum + ((length - 1) & (BLOCK_SIZE - 1)) * last_width
    return PositionList(
        length, block_count, positions.position_bits, start, widths_start, width_bits, deltas_start, last_width, end
    ), offset


@kernel
def _invert_tokens(tokens: U32, offsets: U32, inverted: U32) -> None:
    """Counting sort of the positions by token. The gaps go last."""
    # Lengths are counted two positions later, so that the cursors end up as the lists' offsets.
    lengths, cursors, gap_list = offsets[2:], offsets[1:], np.uint32(len(offsets) - 3)
    for token in tokens:
        lengths[min(token, gap_list)] += 1
    for i in range(1, len(lengths)):
        lengths[i] += lengths[i - 1]
    for position in range(len(tokens)):
        prefetch(cursors, tokens[uint64(min(position + 2 * _PREFETCH_DISTANCE, len(tokens) - 1))])
        upcoming = tokens[uint64(min(position + _PREFETCH_DISTANCE, len(tokens) - 1))]
        prefetch(inverted, cursors[min(upcoming, gap_list)])
        token = min(tokens[position], gap_list)
        inverted[cursors[token]] = position
        cursors[token] += 1


@kernel
def _encode_lists(inverted: U32, offsets: U32, widths: U8, out: Positions) -> None:
    offset = bit_offset = int64(0)
    out.data[0] = 0
    for ordinal in range(len(offsets) - 1):
        if ordinal % _CHECKPOINT_INTERVAL == 0:
            checkpoint = 2 * (ordinal // _CHECKPOINT_INTERVAL)
            out.checkpoints[checkpoint], out.checkpoints[checkpoint + 1] = offset, bit_offset
        positions = inverted[offsets[ordinal] : offsets[ordinal + 1]]
        offset = write_varint(out.headers, offset, len(positions))
        if len(positions) == 1:
            bit_offset = append_bits(out.data, bit_offset, positions[0], out.position_bits)
        elif len(positions):
            bit_offset, header = _encode_list(positions, out.position_bits, widths, out.data, bit_offset)
            offset = write_varint(out.headers, offset, header)
    out.checkpoints[-2], out.checkpoints[-1] = offset, bit_offset


@subroutine
def _encode_list(positions: U32, position_bits: int, widths: U8, data: U8, bit_offset: int) -> tuple[int, int]:
    """Return the bit offset after the list, and the second field of its header."""
    block_count, width_sum = (len(positions) + BLOCK_SIZE - 1) // BLOCK_SIZE, 0
    for block in range(block_count):
        values, delta_bits = positions[block * BLOCK_SIZE : (block + 1) * BLOCK_SIZE], np.uint32(0)
        for i in range(len(values) - 1):
            delta_bits |= np.uint32(values[i + 1] - values[i] - np.uint32(1))
        widths[block] = get_bit_length(int64(delta_bits))
        width_sum += widths[block] * (block < block_count - 1)
        bit_offset = append_bits(data, bit_offset, values[0], position_bits)
    width_offset = 0
    for block in range(block_count - 1):
        width_offset += widths[block]
        bit_offset = append_bits(data, bit_offset, width_offset, get_bit_length(width_sum))
    for block in range(block_count):
        values, width = positions[block * BLOCK_SIZE : (block + 1) * BLOCK_SIZE], int64(widths[block])
        pending = int64(data[uint64(bit_offset >> 3)])
        for i in range(len(values) - 1):
            delta = int64(values[i + 1]) - int64(values[i]) - 1
            bit_offset, pending = append_buffered_bits(data, bit_offset, pending, delta, width)
    return bit_offset, width_sum << _WIDTH_BITS | int64(widths[block_count - 1])


@kernel
def _scatter_lists(positions: Positions, list_count: int, buffer: U32, tokens: U32) -> None:
    offset = start = int64(0)
    for ordinal in range(list_count):
        position_list, offset = _read_header(positions, offset, start)
        start = position_list.end
        for block in range(position_list.block_count):
            for i in range(decode_block(positions.data, position_list, block, buffer)):
                tokens[buffer[i]] = ordinal


@kernel
def _count_lists(positions: Positions, position_count: int, buffer: U32, lengths: I64) -> int:
    offset = start = invalid_count = int64(0)
    for ordinal in range(len(lengths)):
        position_list, offset = _read_header(positions, offset, start)
        start, lengths[ordinal], last = position_list.end, position_list.length, int64(-1)
        for block in range(position_list.block_count):
            previous, last = last, int64(buffer[decode_block(positions.data, position_list, block, buffer) - 1])
            invalid_count += (buffer[0] <= previous) | (last >= position_count)
    return invalid_count


@kernel
def _pack_tokens(tokens: U32, width: int, out: U8) -> None:
    """A gap is stored as 0, and any other token as its ordinal plus 1."""
    bit_offset = pending = int64(0)
    for token in tokens:
        bit_offset, pending = append_buffered_bits(out, bit_offset, pending, (token + 1) & GAP, width)


@kernel
def _unpack_tokens(packed: U8, width: int, out: U32) -> None:
    for i in range(len(out)):
        out[i] = read_bits(packed, i * width, width) - 1
