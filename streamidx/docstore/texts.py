"""The text of one store, in LZ4 blocks of whole rows.

Zstandard's files would be a third smaller, but compressing with it takes longer than indexing.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np

from streamidx.kernels.jit import inline, kernel, subroutine
from streamidx.kernels.record_table import LazyRecordTable, get_record
from streamidx.kernels.sparse import compute_offsets, lower_bound, partition_positions
from streamidx.kernels.strings import PADDING, Strings, copy_bytes, get_arrow_buffers
from streamidx.kernels.types import I32, I64, U8, U32, Bools, int64
from streamidx.lazy import pa
from streamidx.storage.array_file import MappedFile, make_empty_record
from streamidx.storage.checksums import BlockVerifier, verified_lower_bound, verify
from streamidx.storage.lz4 import compress_lz4, measure_lz4, resume_lz4
from streamidx.storage.manifest import StoreRef

# Reading one row decompresses half a block on average. Blocks of 64 KB would be a tenth smaller, and 4 times as slow.
BLOCK_BYTES = 1 << 14
# Buffers of this size suffice for most pages of hits, which saves the kernel call that only measures them.
_USUAL_BYTES = 1 << 15


class Texts(NamedTuple):
    lengths: Annotated[U32, "lengths"]  # of each row, in bytes
    block_rows: Annotated[I64, "block_rows"]  # the first row of each block, with the end
    block_starts: Annotated[I64, "block_starts"]  # into data, with the end
    data: Annotated[U8, "data"]


class TextBlock(NamedTuple):
    lengths: U32
    compressed: Any


class StoreTexts(NamedTuple):
    verifier: BlockVerifier
    texts: Texts  # empty if the store has no text


class TextsView(NamedTuple):
    """For kernels: the stores that were open when it was made."""

    stores: I64  # a table of StoreTexts
    store_offsets: I64
    is_loaded: Bools


class _Block(NamedTuple):
    """Rows count from the start of the index."""

    store: int
    store_offset: int
    first_row: int
    stop_row: int
    data_start: int
    data_stop: int


def compress_texts(texts: "pa.Array") -> Texts:
    offsets, data = get_arrow_buffers(texts)
    block_rows = np.append(np.flatnonzero(np.diff(offsets[:-1] // BLOCK_BYTES, prepend=-1)), len(texts))
    compressed, block_starts = compress_lz4(data, offsets[block_rows])
    return Texts(np.diff(offsets).astype(np.uint32), block_rows, block_starts, compressed)


def concatenate_blocks(blocks: Sequence[TextBlock]) -> Texts:
    """For writing only: the data stays a list of buffers."""
    data: Any = [block.compressed for block in blocks]
    lengths = [block.lengths for block in blocks]
    return Texts(
        np.concatenate(lengths), compute_offsets(list(map(len, lengths))), compute_offsets(list(map(len, data))), data
    )


def read_text_lengths(file: MappedFile) -> U32:
    return file.read("texts.lengths")


def read_column_lengths(file: MappedFile, store: StoreRef) -> I32:
    """For a store with several text columns, return each cell's bytes or -1 for null, as rows by columns."""
    return file.read("column_lengths").reshape(store.row_count, -1)


def count_malformed_blocks(file: MappedFile) -> int:
    """Count the blocks that do not decompress to exactly their rows' bytes. Reading a text does not test this."""
    texts = file.view_record("texts", Texts)
    lengths, data = file.verify(texts.lengths), file.verify(texts.data)
    block_rows, block_starts = file.verify(texts.block_rows), file.verify(texts.block_starts)
    return _count_malformed_blocks(data, block_starts, np.diff(compute_offsets(lengths)[block_rows]))


@kernel
def _count_malformed_blocks(data: U8, block_starts: I64, sizes: I64) -> int:
    malformed_count = int64(len(block_starts) != len(sizes) + 1)
    for i in range(min(len(sizes), len(block_starts) - 1)):
        block = data[block_starts[i] : block_starts[i + 1]]
        malformed_count += measure_lz4(block, 0, len(block)) != sizes[i]
    return malformed_count


def iter_filtered_blocks(file: MappedFile, keep_mask: Bools) -> Iterator[TextBlock]:
    """A store's blocks without some rows. A block that loses none is passed on as it is."""
    texts = file.view_record("texts", Texts)
    block_rows, block_starts = file.verify(texts.block_rows), file.verify(texts.block_starts)
    reader = TextReader([len(keep_mask)], lambda _: file)
    for i, _, local_rows in partition_positions(np.diff(block_rows), np.flatnonzero(keep_mask)):
        lengths = file.verify(texts.lengths[block_rows[i] : block_rows[i + 1]])
        if len(local_rows) == len(lengths):
            yield TextBlock(lengths, file.verify(texts.data[block_starts[i] : block_starts[i + 1]]))
        else:
            offsets, data = reader.read(local_rows + block_rows[i])
            yield TextBlock(lengths[local_rows], compress_lz4(data, offsets[[0, -1]])[0])


class TextReader:
    """Reads texts across stores, as empty strings where none is stored. A store is opened when it is first read."""

    def __init__(self, row_counts: Sequence[int], open_store: Callable[[int], MappedFile]) -> None:
        self._store_offsets, self._open_store = compute_offsets(row_counts), open_store
        self._stores = LazyRecordTable(StoreTexts, range(len(row_counts)), lambda i: _view_texts(open_store(i)))

    def get_view(self) -> TextsView:
        return TextsView(self._stores.table, self._store_offsets, self._stores.is_loaded)

    def read(self, rows: I64, max_bytes: int = sys.maxsize) -> Strings:
        """Return the texts of as many leading rows as fit in `max_bytes`, and at least one.

        Rows may come in any order. Ascending rows of one block share its decompression.
        """
        if not self._stores.is_complete:
            positions = self._store_offsets.searchsorted(rows, "right") - 1
            self._stores.load(positions, lambda position: self._open_store(position).prefetch_footer())
        stores, offsets = self._stores.table, np.empty(len(rows) + 1, np.int64)
        row_count, text_bytes, block_bytes = len(rows), _USUAL_BYTES, _USUAL_BYTES
        while True:
            texts = Strings(offsets, np.empty(text_bytes + PADDING, np.uint8))
            block_buffer = np.empty(block_bytes + PADDING, np.uint8)
            row_count, text_bytes, block_bytes, is_read = _read_texts(
                stores, self._store_offsets, rows, max_bytes, block_buffer, texts
            )
            if is_read:
                return texts if row_count == len(rows) else Strings(offsets[: row_count + 1], texts.data)


def _view_texts(file: MappedFile) -> StoreTexts:
    has_text = "texts.lengths" in file
    return StoreTexts(file.verifier, file.view_record("texts", Texts) if has_text else make_empty_record(Texts))


@kernel
def _read_texts(
    stores: I64, store_offsets: I64, rows: I64, max_bytes: int, block_buffer: U8, out: Strings
) -> tuple[int, int, int, bool]:
    """Return the row count, the sizes that `out.data` and `block_buffer` need, and whether they have those sizes."""
    row_count, block_bytes = _measure_texts(stores, store_offsets, rows, max_bytes, out.offsets)
    text_bytes = out.offsets[row_count]
    if text_bytes + PADDING > len(out.data) or block_bytes + PADDING > len(block_buffer):
        return row_count, text_bytes, block_bytes, False
    _copy_texts(stores, store_offsets, rows[:row_count], block_buffer, out)
    return row_count, text_bytes, block_bytes, True


@inline
def try_read_texts(view: TextsView, rows: I64, block_buffer: U8, out: Strings) -> bool:
    """Read all of `rows`, unless one's store is not open or a buffer is too small."""
    stores, store_offsets, is_loaded = view
    for row in rows:
        if not is_loaded[lower_bound(store_offsets, 0, len(store_offsets), row + 1) - 1]:
            return False
    row_count, _, _, is_read = _read_texts(stores, store_offsets, rows, len(out.data), block_buffer, out)
    return is_read and row_count == len(rows)


@inline
def _measure_texts(stores: I64, store_offsets: I64, rows: I64, max_bytes: int, offsets: I64) -> tuple[int, int]:
    """Fill `offsets` for the rows that fit in `max_bytes`. Return their count, and the size of their largest block."""
    offsets[0] = block_bytes = int64(0)
    block = _Block(int64(0), int64(0), int64(0), int64(0), int64(0), int64(0))
    for i, row in enumerate(rows):
        if not block.first_row <= row < block.stop_row:
            block = _locate_block(stores, store_offsets, row)
            block_bytes = max(block_bytes, _sum_lengths(stores, block, block.first_row, block.stop_row))
        offsets[i + 1] = offsets[i] + _sum_lengths(stores, block, row, row + 1)
        if i and offsets[i + 1] > max_bytes:
            return i, block_bytes
    return len(rows), block_bytes


@inline
def _copy_texts(stores: I64, store_offsets: I64, rows: I64, block_buffer: U8, out: Strings) -> None:
    """Decompress each block only as far as the rows need."""
    block = _Block(int64(0), int64(0), int64(0), int64(0), int64(0), int64(0))
    data_offset = size = previous_row = start = int64(0)
    for i, row in enumerate(rows):
        length = out.offsets[i + 1] - out.offsets[i]
        if length == 0:
            continue
        is_new = not block.first_row <= row < block.stop_row
        if is_new:
            block = _locate_block(stores, store_offsets, row)
            data_offset, size = block.data_start, int64(0)
        if is_new or row < previous_row:
            previous_row, start = block.first_row, int64(0)
        start, previous_row = start + _sum_lengths(stores, block, previous_row, row), row
        verifier, texts = get_record(stores, block.store, StoreTexts)
        if is_new:
            verify(verifier, texts.data, block.data_start, block.data_stop)
        data_offset, size = resume_lz4(texts.data, data_offset, block.data_stop, block_buffer, size, start + length)
        copy_bytes(block_buffer, start, length, out.data, out.offsets[i])


@subroutine
def _locate_block(stores: I64, store_offsets: I64, row: int) -> _Block:
    """Return the block that holds `row`, with its lengths verified. A store without text is one empty block."""
    store = lower_bound(store_offsets, 0, len(store_offsets), row + 1) - 1
    verifier, (lengths, block_rows, block_starts, _) = get_record(stores, store, StoreTexts)
    base = store_offsets[store]
    if len(lengths) == 0:
        return _Block(store, base, base, store_offsets[store + 1], int64(0), int64(0))
    i = verified_lower_bound(verifier, block_rows, row - base + 1) - 1
    verify(verifier, block_rows, i, i + 2)
    verify(verifier, block_starts, i, i + 2)
    verify(verifier, lengths, block_rows[i], block_rows[i + 1])
    return _Block(store, base, base + block_rows[i], base + block_rows[i + 1], block_starts[i], block_starts[i + 1])


@inline
def _sum_lengths(stores: I64, block: _Block, start_row: int, stop_row: int) -> int:
    lengths = get_record(stores, block.store, StoreTexts).texts.lengths
    lengths, total = lengths[start_row - block.store_offset : stop_row - block.store_offset], int64(0)
    for i in range(len(lengths)):
        total += lengths[i]
    return total
