"""Records the order of tokens while they are counted, for positions."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from streamidx.analysis.buffer_pool import BufferPool
from streamidx.analysis.characters import make_unspaced_base_table
from streamidx.analysis.term_hash_table import ROW_END, HashTableArrays, TermHashTable, find_or_add, hash_bytes
from streamidx.analysis.token_filter import DROPPED
from streamidx.kernels.intrinsics import prefetch
from streamidx.kernels.jit import inline, kernel
from streamidx.kernels.types import I64, U8, U32, Bools, int64, uint64

# In a token sequence, the position of a dropped stop word.
GAP = 0xFFFFFFFF
_NO_POSITION, _UNRESOLVED = GAP - 1, GAP - 2
# Tokens between a prefetch and its use.
_PREFETCH_DISTANCE = 32
_NO_WORDS, _NO_BIGRAMS = np.empty(0, np.uint32), np.empty(0, np.bool_)


class _TokenTables(NamedTuple):
    """The chain from a token id to the rank of its term."""

    tokens: HashTableArrays
    is_unspaced_base: Bools  # by code point; empty if no token is a bigram of an unspaced script
    words: U32  # from the token filter; empty without one
    has_ngrams: bool
    terms: HashTableArrays
    ranks: U32


class TokenRecorder:
    def __init__(self, pool: BufferPool, tokens: TermHashTable, terms: TermHashTable, has_bigrams: bool) -> None:
        """`has_bigrams` says whether the tokenizer also emits character pairs, which get no positions."""
        self._pool, self._tokens, self._terms, self._has_bigrams = pool, tokens, terms, has_bigrams
        self._sequence, self.size = _NO_WORDS, 0

    @property
    def result_bytes(self) -> int:
        return 4 * self.size

    def record(self, batches: Iterable[U32]) -> Iterator[U32]:
        """Pass the tokenizer's batches on, and keep a copy."""
        # `finish` gave the last buffer away. One of its size is seldom outgrown.
        capacity = int(min(self.size * 5 // 4, (self._pool.limit - self._pool.used_bytes) / 8))
        self._sequence, self.size = self._pool.get_array("token sequence", np.uint32, capacity), 0
        for batch in batches:
            size = self.size + len(batch)
            self._pool.reserve("positions", 4 * len(self._tokens))  # for `finish`
            self._sequence = self._pool.get_array("token sequence", np.uint32, size, self.size)
            self._sequence[self.size : size] = batch
            self.size = size
            yield batch

    def finish(self, row_count: int, words: U32 | None, ranks: U32) -> tuple[U32, I64]:
        """Return the term rank at each position of the first rows, and each row's first position."""
        tokens, terms = self._tokens, self._terms
        # Every unspaced script takes three bytes or more for a character.
        has_bigrams = self._has_bigrams and tokens.table.data[1 : tokens.total_bytes].max(initial=0) >= 0xE0
        bases = make_unspaced_base_table() if has_bigrams else _NO_BIGRAMS
        words = _NO_WORDS if words is None else words
        tables = _TokenTables(tokens.table, bases, words, terms is not tokens, terms.table, ranks)
        offsets, cache = np.zeros(row_count + 1, np.int64), np.full(len(tokens), _UNRESOLVED, np.uint32)
        sequence, self._sequence = self._sequence[: self.size], _NO_WORDS
        _resolve_sequence(sequence, tables, cache, offsets)
        self._pool.detach_array("token sequence")
        self._pool.reserve("positions", 0)
        return sequence[: offsets[-1]], offsets


def find_bigrams(tokens: TermHashTable, ids: U32) -> Bools:
    is_bigram = np.empty(len(ids), np.bool_)
    _find_bigrams(tokens.table, make_unspaced_base_table(), ids, is_bigram)
    return is_bigram


@kernel
def _find_bigrams(tokens: HashTableArrays, is_unspaced_base: Bools, ids: U32, out: Bools) -> None:
    for i, token in enumerate(ids):
        out[i] = _is_bigram(tokens.data[tokens.offsets[token] : tokens.offsets[token + 1]], is_unspaced_base)


@kernel
def _resolve_sequence(sequence: U32, tables: _TokenTables, cache: U32, row_offsets: I64) -> None:
    """Replace the token ids by term ranks in place, and drop those that have no position."""
    row = size = 0
    for i, token in enumerate(sequence):
        prefetch(cache, sequence[uint64(min(i + _PREFETCH_DISTANCE, len(sequence) - 1))])
        if token == ROW_END:
            row += 1
            row_offsets[row] = size
            if row == len(row_offsets) - 1:
                return
            continue
        rank = int64(cache[token])
        if rank == _UNRESOLVED:
            rank = cache[token] = _resolve_token(tables, int64(token))
        sequence[uint64(size)] = rank
        size += rank != _NO_POSITION


@inline
def _resolve_token(tables: _TokenTables, token: int) -> int:
    offsets, data = tables.tokens.offsets, tables.tokens.data
    if len(tables.is_unspaced_base) and _is_bigram(data[offsets[token] : offsets[token + 1]], tables.is_unspaced_base):
        return _NO_POSITION
    term = int64(tables.words[token]) if len(tables.words) else token
    if term == DROPPED:
        return GAP
    if tables.has_ngrams:
        start, length = offsets[term], offsets[term + 1] - offsets[term]
        term = find_or_add(tables.terms, data, start, length, hash_bytes(data, start, length))  # It is there.
    return int64(tables.ranks[term])


@inline
def _is_bigram(token: U8, is_unspaced_base: Bools) -> bool:
    base_count = 0
    for i in range(len(token) - 2 if len(token) >= 6 and token[0] >= 0xE0 else 0):
        if token[i] >= 0xE0:
            code_point = (token[i] & 0x0F) << 12 | (token[i + 1] & 0x3F) << 6 | token[i + 2] & 0x3F
            if token[i] >= 0xF0:
                code_point = code_point << 6 | token[i + 3] & 0x3F
            base_count += code_point < len(is_unspaced_base) and is_unspaced_base[code_point]
    return base_count > 1
