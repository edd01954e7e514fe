"""The built-in tokenizers: fold a window of text, split it at spaces, and intern its tokens."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from streamidx.analysis.buffer_pool import BufferPool
from streamidx.analysis.character_tables import CharacterTables, FoldTables
from streamidx.analysis.characters import CharacterRules
from streamidx.analysis.normalizer import (
    BLOCK_BYTES,
    FILLED,
    FOLD_CURSOR_SIZE,
    FOLDED,
    NEEDS_CHARACTER,
    NEEDS_CLUSTER,
    NEEDS_WINDOW,
    POSITION,
    ROW,
    SPACE,
    UNKNOWN_OFFSET,
    WINDOW_SLACK,
    TextBatch,
    fold_window,
)
from streamidx.analysis.term_hash_table import (
    ROW_END_BYTE,
    HashTableArrays,
    Spans,
    TermHashTable,
    intern_spans,
)
from streamidx.kernels.intrinsics import count_ones, match_byte, trailing_zeros
from streamidx.kernels.jit import inline, kernel, subroutine
from streamidx.kernels.types import I32, I64, U8, U32, int64, uint64

# Bytes folded at a time, so that a window and its spans stay in the CPU cache.
WINDOW_BYTES = 1 << 13
_NEXT_SPAN, _SPAN_COUNT, _WINDOW_SIZE, _ROW_TOKENS, _WRITTEN = range(FOLD_CURSOR_SIZE, FOLD_CURSOR_SIZE + 5)
_NEEDS_TABLE, _NEEDS_OUTPUT, _NEEDS_SPANS = range(NEEDS_WINDOW + 1, NEEDS_WINDOW + 4)
# Bytes scanned for other unknown characters after the first, so that a new script costs few returns to Python.
_LOOKAHEAD_BYTES = 1 << 12


class TokenOffsets(NamedTuple):
    """Byte offsets into the texts. All are empty unless the caller needs them."""

    origins: I32  # for each byte of the window
    starts: I32  # for each token of a batch
    ends: I32


class TokenizerBuffers(NamedTuple):
    """What a kernel needs to tokenize with offsets. None of it can grow."""

    tables: FoldTables
    cursor: I64
    spans: Spans
    offsets: TokenOffsets
    table: HashTableArrays
    ids: U32


_NO_OFFSETS = TokenOffsets(*np.empty((3, 0), np.int32))
# Tokens in a batch with offsets: those of a page of hits.
_OFFSET_BATCH_SIZE = 1 << 13


@inline
def append_bit_positions(bits: int, base: int, positions: I64, count: int) -> int:
    """Append the positions of the set bits. Writing 12 at a time avoids an unpredictable branch."""
    total = count + count_ones(bits)
    while True:
        for i in range(12):
            positions[uint64(count + i)] = base + trailing_zeros(bits)
            bits &= bits - uint64(1)
        count += 12
        if count >= total:
            return total


@subroutine
def split_window(spans: Spans, filled: int, drop_single_characters: bool) -> int:
    window, starts, ends = spans
    start_count = end_count = int64(0)
    carry = uint64(0)
    for block in range(0, filled, BLOCK_BYTES):
        in_token = ~match_byte(window, block, SPACE)
        if filled - block < BLOCK_BYTES:
            in_token &= (uint64(1) << uint64(filled - block)) - uint64(1)
        after_token = in_token << 1 | carry
        start_count = append_bit_positions(in_token & ~after_token, block, starts, start_count)
        end_count = append_bit_positions(after_token & ~in_token, block, ends, end_count)
        carry = in_token >> 63
    if not drop_single_characters:
        return end_count
    kept_count = 0
    for i in range(end_count):
        start, end = starts[i], ends[i]
        lead_byte = window[uint64(start)]
        starts[uint64(kept_count)], ends[uint64(kept_count)] = start, end
        kept_count += end - start != 1 + (lead_byte >= 0x80) + (lead_byte >= 0xE0) + (lead_byte >= 0xF0)
    return kept_count


@inline
def _truncate_rows(spans: Spans, count: int, max_tokens: int, cursor: I64) -> int:
    kept_count = 0
    for i in range(count):
        is_row_end = spans.data[spans.starts[i]] == ROW_END_BYTE
        cursor[_ROW_TOKENS] = 0 if is_row_end else cursor[_ROW_TOKENS] + 1
        spans.starts[kept_count], spans.ends[kept_count] = spans.starts[i], spans.ends[i]
        kept_count += cursor[_ROW_TOKENS] <= max_tokens
    return kept_count


@inline
def _count_spaces(window: U8) -> int:
    count = int64(0)
    for i in range(len(window)):
        count += window[i] == SPACE
    return count


@inline
def _record_offsets(spans: Spans, first: int, count: int, cursor: I64, offsets: TokenOffsets, written: int) -> None:
    """A token ends where the cluster after its last one starts."""
    origins, window_bytes = offsets.origins, cursor[_WINDOW_SIZE]
    for i in range(count):
        start, end = spans.starts[uint64(first + i)], spans.ends[uint64(first + i)]
        last_origin = origins[uint64(end - 1)]
        while end < window_bytes and origins[uint64(end)] <= last_origin:
            end += 1
        offsets.starts[uint64(written + i)] = origins[uint64(start)]
        offsets.ends[uint64(written + i)] = origins[uint64(end)] if end < window_bytes else cursor[POSITION]


@kernel
def _tokenize(
    texts: TextBatch,
    tables: FoldTables,
    cursor: I64,
    spans: Spans,
    offsets: TokenOffsets,
    max_tokens: int,
    table: HashTableArrays,
    ids: U32,
) -> int:
    """Fold, split and intern windows until the texts end (FOLDED) or the caller must act (a NEEDS_ status)."""
    written = 0
    while True:
        first = cursor[_NEXT_SPAN]
        requested = min(cursor[_SPAN_COUNT] - first, len(ids) - written)
        interned = intern_spans(table, spans, first, first + requested, ids[written:])
        if len(offsets.origins):
            _record_offsets(spans, first, interned, cursor, offsets, written)
        written += interned
        cursor[_NEXT_SPAN], cursor[_WRITTEN] = first + interned, written
        if first + interned < cursor[_SPAN_COUNT]:
            return _NEEDS_TABLE if interned < requested else _NEEDS_OUTPUT
        if cursor[ROW] == len(texts.offsets) - 1 and cursor[FILLED] == 0:
            return FOLDED
        status = fold_window(texts, tables, cursor, spans.data, int64(WINDOW_BYTES), offsets.origins)
        if status != FOLDED:
            return status
        # A window that has grown usually holds one long token, but a run of U+FDFA folds to many.
        if cursor[FILLED] > len(spans.starts) and 2 * _count_spaces(spans.data[: cursor[FILLED]]) > len(spans.starts):
            return _NEEDS_SPANS
        count = split_window(spans, cursor[FILLED], tables.drop_single_characters)
        if max_tokens:
            count = _truncate_rows(spans, count, max_tokens, cursor)
        cursor[_WINDOW_SIZE], cursor[FILLED], cursor[_NEXT_SPAN], cursor[_SPAN_COUNT] = cursor[FILLED], 0, 0, count


def allocate_tokenizer_buffers(rules: CharacterRules, table: HashTableArrays, max_tokens: int) -> TokenizerBuffers:
    size = WINDOW_BYTES + 2 * WINDOW_SLACK
    spans = Spans(np.empty(size, np.uint8), *np.empty((2, size), np.int64))
    offsets = TokenOffsets(np.empty(size, np.int32), *np.empty((2, max_tokens), np.int32))
    cursor, ids = np.empty(_WRITTEN + 1, np.int64), np.empty(max_tokens, np.uint32)
    return TokenizerBuffers(CharacterTables(rules).arrays, cursor, spans, offsets, table, ids)


@inline
def try_tokenize(texts: TextBatch, buffers: TokenizerBuffers) -> bool:
    """Tokenize texts that start at offset 0, unless a buffer is too small or a table lacks one of their characters."""
    tables, cursor, spans, offsets, table, ids = buffers
    cursor[:] = 0
    return _tokenize(texts, tables, cursor, spans, offsets, int64(0), table, ids) == FOLDED


class Tokenizer:
    def __init__(self, rules: CharacterRules, max_tokens: int | None, pool: BufferPool, tokens: TermHashTable) -> None:
        self._max_tokens, self._pool, self._tokens = min(max_tokens or 0, 1 << 62), pool, tokens
        self._tables = CharacterTables(rules)
        self._cursor = np.zeros(_WRITTEN + 1, np.int64)
        size, get_array = WINDOW_BYTES + 2 * WINDOW_SLACK, pool.get_array
        self._spans = Spans(
            get_array("window", np.uint8, size), get_array("starts", np.int64, size), get_array("ends", np.int64, size)
        )

    def tokenize(self, texts: TextBatch, ids: U32, offsets: TokenOffsets = _NO_OFFSETS) -> Iterator[U32]:
        """Yield batches of token ids and ROW_END. Each batch overwrites `ids`, and `offsets` if they are given."""
        cursor, tables, tokens = self._cursor, self._tables, self._tokens
        cursor.fill(0)
        cursor[POSITION] = texts.offsets[0]
        written = 0
        while True:
            spans, output = self._spans, ids[written:]
            out_offsets = (
                TokenOffsets(offsets.origins, offsets.starts[written:], offsets.ends[written:]) if written else offsets
            )
            status = _tokenize(texts, tables.arrays, cursor, spans, out_offsets, self._max_tokens, tokens.table, output)
            written += cursor.item(_WRITTEN)
            if status == NEEDS_CHARACTER:
                tables.add_characters(texts.data[cursor[UNKNOWN_OFFSET] :][:_LOOKAHEAD_BYTES])
                continue
            if status == NEEDS_CLUSTER:
                tables.add_cluster()
                continue
            # Yield before growing a buffer, since that may raise BufferPoolFullError.
            yield ids[:written]
            written = 0
            if status == FOLDED:
                return
            if status == _NEEDS_TABLE:
                tokens.ensure_capacity(int(spans.ends[cursor[_NEXT_SPAN]] - spans.starts[cursor[_NEXT_SPAN]]))
            elif status == _NEEDS_SPANS:
                size = 2 * len(spans.starts)
                self._spans = Spans(
                    spans.data, *(self._pool.get_array(n, np.int64, size)[:size] for n in ("starts", "ends"))
                )
            elif status == NEEDS_WINDOW:
                window = self._pool.get_array("window", np.uint8, len(spans.data) * 9 // 8, len(spans.data))
                self._spans = spans._replace(data=window)
                if len(offsets.origins):
                    origins = self._pool.get_array("origins", np.int32, len(window), len(offsets.origins))
                    offsets = offsets._replace(origins=origins)

    def tokenize_with_offsets(self, texts: TextBatch) -> tuple[U32, I32, I32]:
        """Return the token ids and ROW_END, and the byte offsets at which they start and end."""
        ids, bounds = np.empty(_OFFSET_BATCH_SIZE, np.uint32), np.empty(2 * _OFFSET_BATCH_SIZE, np.int32)
        starts, ends = bounds[:_OFFSET_BATCH_SIZE], bounds[_OFFSET_BATCH_SIZE:]
        offsets = TokenOffsets(self._pool.get_array("origins", np.int32, len(self._spans.data)), starts, ends)
        batches = [
            (batch.copy(), starts[: len(batch)].copy(), ends[: len(batch)].copy())
            for batch in self.tokenize(texts, ids, offsets)
        ]
        return batches[0] if len(batches) == 1 else concatenate_offset_batches(batches)


def concatenate_offset_batches(batches: Sequence[tuple[U32, I32, I32]]) -> tuple[U32, I32, I32]:
    ids, starts, ends = map(np.concatenate, zip(*batches, strict=True))
    return ids, starts, ends
