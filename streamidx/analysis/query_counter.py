"""Counts the terms of one short text in buffers of a fixed size, so that a search kernel can analyze its own query."""

from typing import NamedTuple

import numpy as np

from streamidx.analysis.character_tables import CharacterTables, FoldTables
from streamidx.analysis.characters import CharacterRules
from streamidx.analysis.normalizer import (
    BLOCK_BYTES,
    FILLED,
    FOLD_CURSOR_SIZE,
    FOLDED,
    NEEDS_CHARACTER,
    NEEDS_WINDOW,
    ROW,
    WINDOW_SLACK,
    TextBatch,
    fold_window,
)
from streamidx.analysis.term_counter import TermCounts
from streamidx.analysis.term_hash_table import HashTableArrays, Spans, encode_utf8, find_or_add, hash_bytes
from streamidx.analysis.tokenizer import WINDOW_BYTES, split_window
from streamidx.kernels.bits import get_bit_length
from streamidx.kernels.jit import inline, subroutine
from streamidx.kernels.strings import PADDING, Strings
from streamidx.kernels.types import I32, I64, U32, int64
from streamidx.options import Analysis

_WINDOW_CAPACITY = WINDOW_BYTES + 2 * WINDOW_SLACK
# A token takes at least a byte and a space of the window.
MAX_QUERY_TERMS = _WINDOW_CAPACITY // 2
# In place of a text's size: its terms and counts are in the buffers already.
_COUNTED = -1


class QueryBuffers(NamedTuple):
    text: TextBatch
    tables: FoldTables
    cursor: I64
    spans: Spans
    no_origins: I32
    terms: HashTableArrays
    counts: U32  # by position in `terms`


def is_tokenizer_only(options: Analysis) -> bool:
    """Return whether a text's terms are exactly the tokens of a built-in tokenizer."""
    has_filter = options.stop_words or options.stem or options.lemmatize or options.max_doc_tokens
    return not (has_filter or options.token_pattern is not None or options.char_ngrams or options.ngrams[1] > 1)


class QueryCounter:
    """One thread's QueryBuffers. A `load_` method returns the `text_bytes` of `count_terms`, or None if too long."""

    def __init__(self, rules: CharacterRules) -> None:
        self._tables = CharacterTables(rules)
        text = TextBatch(np.zeros(2, np.int64), np.zeros(WINDOW_BYTES + BLOCK_BYTES + 1, np.uint8))
        spans = Spans(np.empty(_WINDOW_CAPACITY, np.uint8), *np.empty((2, _WINDOW_CAPACITY), np.int64))
        terms = HashTableArrays(
            slots=np.empty(2 << MAX_QUERY_TERMS.bit_length(), np.uint32),
            offsets=np.zeros(MAX_QUERY_TERMS + 1, np.int64),
            data=np.empty(_WINDOW_CAPACITY + PADDING, np.uint8),
            size=np.zeros(1, np.int64),
            candidates=np.empty(0, np.uint32),
        )
        cursor, counts = np.empty(FOLD_CURSOR_SIZE, np.int64), np.empty(MAX_QUERY_TERMS, np.uint32)
        self.buffers = QueryBuffers(text, self._tables.arrays, cursor, spans, np.empty(0, np.int32), terms, counts)
        self._text_view = text.data.data

    def load_text(self, text: str) -> int | None:
        data = encode_utf8(text)
        if (size := len(data)) > WINDOW_BYTES:
            return None
        self._text_view[:size] = data
        return size

    def load_counts(self, counts: TermCounts) -> int | None:
        """Take the counts of one row from an Analyzer, which can run Python code such as a stemmer."""
        table, (offsets, data) = self.buffers.terms, counts.terms
        if len(offsets) > len(table.offsets) or len(data) > len(table.data):
            return None
        table.offsets[: len(offsets)], table.data[: len(data)], table.size[0] = offsets, data, len(offsets) - 1
        self.buffers.counts[counts.entry_terms] = counts.entry_counts
        return _COUNTED

    def extend_tables(self, status: int) -> None:
        """Supply what NEEDS_CHARACTER or NEEDS_CLUSTER asks for. This replaces `buffers`."""
        if status == NEEDS_CHARACTER:
            self._tables.add_characters(self.buffers.text.data[: self.buffers.text.offsets[1]])
        else:
            self._tables.add_cluster()
        self.buffers = self.buffers._replace(tables=self._tables.arrays)

    def get_terms(self) -> Strings:
        table = self.buffers.terms
        return Strings(table.offsets[: table.size[0] + 1], table.data)


@inline
def get_counted_terms(buffers: QueryBuffers) -> Strings:
    """Return the distinct terms that `count_terms` found, in no particular order."""
    return Strings(buffers.terms.offsets[: buffers.terms.size[0] + 1], buffers.terms.data)


@subroutine
def count_terms(buffers: QueryBuffers, text_bytes: int) -> int:
    """Return a status of `fold_window`. NEEDS_WINDOW means that the text is too long once it is folded."""
    if text_bytes == _COUNTED:
        return FOLDED
    text, tables, cursor, spans, no_origins, terms, counts = buffers
    text.offsets[1] = text_bytes
    cursor[:] = 0
    status = fold_window(text, tables, cursor, spans.data, int64(WINDOW_BYTES), no_origins)
    if cursor[ROW] == 0:
        return NEEDS_WINDOW if status == FOLDED else status
    span_count = split_window(spans, cursor[FILLED], tables.drop_single_characters)
    # Only as many slots as the tokens can half fill are used, so that clearing them is quick.
    slots = terms.slots[: 2 << get_bit_length(span_count | 1)]
    slots[:], terms.size[0], counts[:span_count] = 0, 0, 0
    table = HashTableArrays(slots, terms.offsets, terms.data, terms.size, terms.candidates)
    for span in range(span_count - 1):  # The last is the row's end.
        start, length = spans.starts[span], spans.ends[span] - spans.starts[span]
        counts[find_or_add(table, spans.data, start, length, hash_bytes(spans.data, start, length))] += 1
    return FOLDED
