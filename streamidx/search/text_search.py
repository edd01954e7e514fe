"""One short query from its text to its hits' ids, in a single kernel call.

The steps are those of a batch, which calls a kernel for each. For one query that Python would take several times as
long as the search, and would hold the GIL. Here the arrays are allocated once for each thread, and the kernel gets
them, and the index, as one pointer each. When it lacks something that only Python can supply, it returns a status
and is called again.
"""

import collections
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from streamidx.analysis import Analyzer
from streamidx.analysis.characters import CharacterRules
from streamidx.analysis.normalizer import FOLDED, NEEDS_WINDOW
from streamidx.analysis.query_counter import (
    MAX_QUERY_TERMS,
    QueryBuffers,
    QueryCounter,
    count_terms,
    get_counted_terms,
    is_tokenizer_only,
)
from streamidx.docstore.ids import IdsView, split_joined_ids, try_join_ids
from streamidx.kernels.gil import gil_flag, mark_gil_released, spin_for_gil
from streamidx.kernels.heap import sort_descending
from streamidx.kernels.jit import inline, kernel
from streamidx.kernels.record_table import RecordTable, get_record
from streamidx.kernels.sparse import Sparse
from streamidx.kernels.types import F32, I64, U8, U32, U64, int64, uint64
from streamidx.reader.index_reader import IndexReader
from streamidx.search.collector import MIN_SCORE, Collector, drain_top_k
from streamidx.search.highlighter import HighlightHits
from streamidx.search.hits import Hit
from streamidx.search.maxscore import Scratch, allocate_scratch, run_maxscore
from streamidx.search.plan import Plan, allocate_plan
from streamidx.search.queries import QueryBatch, weigh_queries
from streamidx.search.row_filter import RowFilter
from streamidx.search.schedule import MAX_SCHEDULED_SHARDS, Schedule, allocate_schedule, schedule_visits
from streamidx.search.scorer import Scorer
from streamidx.search.top_k import ShardSet
from streamidx.vocabulary.reader import TermInfo, VocabularyView, try_find_terms
from streamidx.vocabulary.term_blocks import BlockBuffer, allocate_block_buffer, clear_block_buffer

# With more hits, making their objects takes far longer than the Python steps of a batch.
MAX_HITS = 2048
_ID_BYTES = 64 * MAX_HITS
# Posting lists that are open at once: about 1 MB.
_MAX_OPEN_LISTS = 2 * MAX_QUERY_TERMS
# The kernel's statuses, beside those of `count_terms`.
_DONE, _NEEDS_VOCABULARY, _NEEDS_IDS = FOLDED, NEEDS_WINDOW + 1, NEEDS_WINDOW + 2


class IndexView(NamedTuple):
    vocabulary: VocabularyView
    shard_table: I64
    shard_count: int
    ids: IdsView


class _TermBuffers(NamedTuple):
    block_buffer: BlockBuffer
    info: TermInfo
    sort_keys: U64
    counts_by_term: U32
    # Of the terms that can score, in term order:
    row: Sparse
    df: I64
    query: QueryBatch


class _HitBuffers(NamedTuple):
    keys: U64
    size: I64  # one item
    rows: I64
    scores: F32
    joined_ids: U8


class SearchBuffers(NamedTuple):
    text: QueryBuffers
    terms: _TermBuffers
    schedule: Schedule
    plan: Plan
    scratch: Scratch
    hits: _HitBuffers
    gil_flag: I64


class ThreadState:
    """The buffers of one search at a time. They refer to no index, so they serve every index with the same `rules`."""

    def __init__(self, rules: CharacterRules, flag: I64) -> None:
        self.counter = QueryCounter(rules)
        schedule = allocate_schedule(MAX_SCHEDULED_SHARDS, _MAX_OPEN_LISTS // MAX_SCHEDULED_SHARDS, 1)
        terms, plan, hits = _allocate_term_buffers(), allocate_plan(MAX_QUERY_TERMS), _allocate_hit_buffers()
        self._buffers = SearchBuffers(self.counter.buffers, terms, schedule, plan, allocate_scratch(), hits, flag)
        self.record = RecordTable([self._buffers])
        # Memory views give Python numbers faster than arrays do.
        self.rows, self.scores, self.joined_ids = hits.rows.data, hits.scores.data, hits.joined_ids.data

    def extend_tables(self, status: int) -> None:
        self.counter.extend_tables(status)
        self.record = RecordTable([self._buffers._replace(text=self.counter.buffers)])


_idle_states: dict[CharacterRules, list[ThreadState]] = collections.defaultdict(list)


class TextSearch:
    """Thread-safe: each call acquires its own buffers."""

    def __init__(self, reader: IndexReader, analyzer: Analyzer, shards: ShardSet) -> None:
        self._reader, self._analyzer, self._shards = reader, analyzer, shards
        self._rules = CharacterRules.from_options(analyzer.options)
        self.is_tokenizer_only, self._idle_states = is_tokenizer_only(analyzer.options), _idle_states[self._rules]
        self._update_view()

    def find_hits(
        self, text: str, scorer: Scorer, row_filter: RowFilter, k: int, offset: int, highlight: HighlightHits
    ) -> list[Hit] | None:
        """Return the best k hits but the first `offset`, or None if the text or k is too large for the buffers."""
        try:
            state = self._idle_states.pop()
        except IndexError:
            state = ThreadState(self._rules, gil_flag)
        hits = None
        if (ids := self.run_kernel(search_text, state, text, k, (scorer, row_filter, k, offset))) is not None:
            sources = itertools.repeat(self._reader.documents), itertools.repeat(highlight)
            hits = list(map(Hit, ids, state.scores, state.rows, *sources))
        # An error may leave accumulators nonzero, so the buffers are reused only on success.
        self._idle_states.append(state)
        return hits

    def run_kernel(
        self,
        search: Callable[..., tuple[int, int, int]],
        state: ThreadState,
        text: str,
        k: int,
        arguments: tuple[Any, ...],
    ) -> list[str] | None:
        """Run `search_text` or a kernel that extends it. Return the hits' ids; the rest of the hits is in `state`."""
        if k > MAX_HITS or len(text) > MAX_QUERY_TERMS:
            return None
        if self.is_tokenizer_only:
            text_bytes = state.counter.load_text(text)
        else:
            text_bytes = state.counter.load_counts(self._analyzer.count_strings([text]))
        while text_bytes is not None:
            view = self._view  # The reference keeps its arrays alive if another thread replaces it.
            status, hit_count, id_bytes = search(view.table, state.record.table, text_bytes, *arguments)
            if status == _DONE:
                return split_joined_ids(state.joined_ids[:id_bytes])
            if status == _NEEDS_IDS:
                ids = self._reader.documents.list_ids(np.asarray(state.rows[:hit_count]))
                self._update_view()
                return ids
            if status == NEEDS_WINDOW:
                break
            if status == _NEEDS_VOCABULARY:
                self._reader.vocabulary.open_parts(state.counter.get_terms())
                self._update_view()
            else:
                state.extend_tables(status)
        return None

    def _update_view(self) -> None:
        """A view has the vocabulary parts and the stores that were open when it was made."""
        reader, shards = self._reader, self._shards
        view = IndexView(reader.vocabulary.get_view(), shards.table, shards.size, reader.documents.get_ids_view())
        self._view = RecordTable([view])


def _allocate_term_buffers() -> _TermBuffers:
    size, offsets = MAX_QUERY_TERMS, np.zeros(2, np.int64)
    term_ids, df, *info = np.empty((5, size), np.int64)
    counts_by_term, indices, counts, terms = np.empty((4, size), np.uint32)
    query = QueryBatch(term_ids, offsets, terms, np.empty(size), np.empty(size))
    row, sort_keys = Sparse(offsets, indices, counts), np.empty(size, np.uint64)
    return _TermBuffers(allocate_block_buffer(), TermInfo(*info), sort_keys, counts_by_term, row, df, query)


def _allocate_hit_buffers() -> _HitBuffers:
    keys, rows, scores = np.empty(MAX_HITS, np.uint64), np.empty(MAX_HITS, np.int64), np.empty(MAX_HITS, np.float32)
    return _HitBuffers(keys, np.zeros(1, np.int64), rows, scores, np.empty(_ID_BYTES, np.uint8))


@kernel
def search_text(
    index_table: I64, buffer_table: I64, text_bytes: int, scorer: Scorer, row_filter: RowFilter, k: int, offset: int
) -> tuple[int, int, int]:
    """Return a status, the hit count and the size of the joined ids."""
    index, buffers = get_record(index_table, 0, IndexView), get_record(buffer_table, 0, SearchBuffers)
    mark_gil_released(buffers.gil_flag)
    status = count_terms(buffers.text, text_bytes)
    if status != FOLDED:
        return status, 0, 0
    terms = get_counted_terms(buffers.text)
    clear_block_buffer(buffers.terms.block_buffer)
    if not try_find_terms(index.vocabulary, buffers.terms.block_buffer, terms, buffers.terms.info):
        return _NEEDS_VOCABULARY, 0, 0
    query = _make_query(scorer, buffers.text.counts[: len(terms.offsets) - 1], buffers.terms)

    hits = buffers.hits
    hits.keys[:k], hits.size[0] = 0, 0
    collector = Collector(k, MIN_SCORE, hits.keys, hits.size)
    step = min(_MAX_OPEN_LISTS // max(1, len(query.term_ids)), MAX_SCHEDULED_SHARDS)
    for start in range(0, index.shard_count, step):
        table = index.shard_table[len(index.shard_table) // index.shard_count * start :]
        count, schedule = min(step, index.shard_count - start), buffers.schedule
        visits = schedule.visits[: schedule_visits(table, count, scorer, query, schedule)]
        run_maxscore(
            table, count, visits, scorer, query, row_filter, schedule.lists, buffers.plan, buffers.scratch, collector
        )

    hit_count = drain_top_k(collector, offset, hits.rows, hits.scores)
    id_bytes = try_join_ids(index.ids, hits.rows[:hit_count], hits.joined_ids)
    spin_for_gil(buffers.gil_flag)
    return _NEEDS_IDS if id_bytes < 0 else _DONE, hit_count, id_bytes


@inline
def has_hits(status: int) -> bool:
    return (status == _DONE) | (status == _NEEDS_IDS)


@inline
def _make_query(scorer: Scorer, counts: U32, buffers: _TermBuffers) -> QueryBatch:
    """Weigh the terms in `buffers.info` that can score. They go in term order, so that scores equal a batch's."""
    _, info, sort_keys, counts_by_term, row, df, query = buffers
    size = int64(0)
    for term in range(len(counts)):
        sort_keys[size] = ~uint64(info.term_ids[term] << 32 | term)
        size += info.df[term] > 0
    sort_descending(sort_keys[:size])
    for entry in range(size):
        term = int64(~sort_keys[entry]) & 0xFFFFFFFF
        query.term_ids[entry], df[entry] = info.term_ids[term], info.df[term]
        row.indices[entry], row.counts[entry] = entry, counts[term]
    row.offsets[1] = size
    weigh_queries(scorer, row, df, sort_keys, counts_by_term, query)
    return QueryBatch(query.term_ids[:size], row.offsets, query.terms, query.weights, query.upper_bounds)
