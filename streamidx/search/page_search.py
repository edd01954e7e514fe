"""A page of hits with its total and its highlights, in one kernel call.

Between kernels a thread waits for the GIL, which in a busy server costs more than most of the steps. So this kernel
goes on after `text_search`, to count, read, tokenize and highlight. If the texts need Python, for a stemmer, a new
character or more space, the page comes back without highlights and its caller takes those steps one by one.
"""

import collections
from typing import NamedTuple

import numpy as np

from streamidx.analysis import Analyzer
from streamidx.analysis.buffer_pool import BufferPool
from streamidx.analysis.characters import CharacterRules
from streamidx.analysis.normalizer import TextBatch
from streamidx.analysis.query_counter import get_counted_terms
from streamidx.analysis.term_hash_table import TermHashTable
from streamidx.analysis.token_locator import Occurrences
from streamidx.analysis.tokenizer import TokenizerBuffers, allocate_tokenizer_buffers, try_tokenize
from streamidx.docstore.texts import TextsView, try_read_texts
from streamidx.kernels.jit import inline, kernel
from streamidx.kernels.record_table import RecordTable, get_record
from streamidx.kernels.strings import PADDING, Strings, allocate_strings
from streamidx.kernels.types import F32, I64, U8, U32, int64
from streamidx.reader.index_reader import IndexReader
from streamidx.search.explain import (
    Contributions,
    allocate_contribution_scratch,
    allocate_contributions,
    compute_contributions,
)
from streamidx.search.highlighter import (
    MAX_HIGHLIGHTED_TERMS,
    HighlightedTerms,
    Highlights,
    RangeLists,
    allocate_ranges,
    highlight_occurrences,
    split_lines,
)
from streamidx.search.matcher import count_union
from streamidx.search.queries import QueryBatch
from streamidx.search.row_filter import RowFilter
from streamidx.search.scorer import Scorer
from streamidx.search.snippets import allocate_snippets, get_character_classes
from streamidx.search.text_search import IndexView, SearchBuffers, TextSearch, ThreadState, has_hits, search_text

# In terminal cells: two lines of the search page.
SNIPPET_WIDTH = 200
# Past these sizes the steps take long enough that calling them one by one adds little.
_MAX_PAGE_HITS, _TEXT_BYTES, _MAX_TOKENS = 100, 1 << 17, 1 << 15
# The table of tokens is cleared when it is full. This many stay in the CPU cache.
_MAX_DISTINCT_TOKENS = 1 << 14
# Indices into `_PageBuffers.results`. The size of the snippets is negative if there are none.
_TOTAL, _SNIPPET_BYTES = range(2)


class ResultPage(NamedTuple):
    """The hits of one search as columns, with what `highlight_texts` needs for them, and its result if it is known."""

    ids: list[str]
    scores: list[float]
    rows: I64
    terms: Strings
    priorities: Contributions  # a row for each hit
    highlighted: tuple[Strings, Highlights] | None = None  # with the texts


class _PageBuffers(NamedTuple):
    results: I64
    priorities: Contributions
    contribution_scratch: U32
    block_buffer: U8
    texts: Strings
    tokenizer: TokenizerBuffers
    term_ids: I64
    priority_by_id: F32
    character_classes: U8
    lines: U8
    snippet_ranges: RangeLists
    text_ranges: RangeLists


class _PageState:
    """The buffers of one page at a time, for every index with the same `rules`."""

    def __init__(self, rules: CharacterRules) -> None:
        # With a flag of its own, the search never spins for the GIL.
        self.search, self.tokens = ThreadState(rules, np.zeros(1, np.int64)), TermHashTable(BufferPool(), "tokens")
        self.clear_tokens()
        self.buffers = _PageBuffers(
            results=np.empty(2, np.int64),
            priorities=allocate_contributions(_MAX_PAGE_HITS, MAX_HIGHLIGHTED_TERMS).flatten(),
            contribution_scratch=allocate_contribution_scratch(_MAX_PAGE_HITS),
            block_buffer=np.empty(_TEXT_BYTES + PADDING, np.uint8),
            texts=allocate_strings(_MAX_PAGE_HITS, _TEXT_BYTES),
            tokenizer=allocate_tokenizer_buffers(rules, self.tokens.table, _MAX_TOKENS),
            term_ids=np.empty(MAX_HIGHLIGHTED_TERMS, np.int64),
            priority_by_id=np.zeros(_MAX_DISTINCT_TOKENS, np.float32),
            character_classes=get_character_classes(),
            lines=allocate_snippets(_MAX_PAGE_HITS, _TEXT_BYTES, SNIPPET_WIDTH),
            snippet_ranges=allocate_ranges(_MAX_PAGE_HITS, _MAX_TOKENS),
            text_ranges=allocate_ranges(_MAX_PAGE_HITS, _MAX_TOKENS),
        )
        self.record = RecordTable([self.buffers])

    def clear_tokens(self) -> None:
        """The table keeps its arrays, since the size is the same each time."""
        self.tokens.clear(_MAX_DISTINCT_TOKENS - 1)

    def copy_page(self, ids: list[str], terms: Strings) -> ResultPage:
        buffers, size, highlighted = self.buffers, len(ids), None
        if (snippet_bytes := buffers.results.item(_SNIPPET_BYTES)) >= 0:
            ranges = buffers.snippet_ranges.copy_first(size), buffers.text_ranges.copy_first(size)
            highlighted = buffers.texts.copy_first(size), Highlights(split_lines(buffers.lines, snippet_bytes), *ranges)
        elif len(self.tokens) > 1:
            self.clear_tokens()
        rows, scores = np.array(self.search.rows[:size]), list[float](self.search.scores[:size])
        priorities = Contributions._make(
            cells[: size * terms.size].reshape(size, terms.size).copy() for cells in buffers.priorities
        )
        return ResultPage(ids, scores, rows, terms.copy_first(terms.size), priorities, highlighted)


_idle_states: dict[CharacterRules, list[_PageState]] = collections.defaultdict(list)


class PageSearch:
    """Thread-safe: each call acquires its own buffers."""

    def __init__(self, reader: IndexReader, analyzer: Analyzer, text_search: TextSearch) -> None:
        self._texts, self._text_search = reader.documents.texts, text_search
        self._rules = CharacterRules.from_options(analyzer.options)
        self._idle_states = _idle_states[self._rules]

    def find_page(
        self, text: str, scorer: Scorer, row_filter: RowFilter, k: int, offset: int
    ) -> tuple[ResultPage, int] | None:
        """Return a page and the count of accepted rows that have a term, or None if the buffers are too small."""
        if k - offset > _MAX_PAGE_HITS:
            return None
        try:
            state = self._idle_states.pop()
        except IndexError:
            state = _PageState(self._rules)
        search, result = self._text_search, None
        arguments = scorer, row_filter, k, offset, self._texts.get_view(), search.is_tokenizer_only, state.record.table
        ids = search.run_kernel(_search_page, state.search, text, k, arguments)
        if ids is not None and (terms := state.search.counter.get_terms()).size <= MAX_HIGHLIGHTED_TERMS:
            result = state.copy_page(ids, terms), state.buffers.results.item(_TOTAL)
        # An error may leave accumulators nonzero, so the buffers are reused only on success.
        self._idle_states.append(state)
        return result


@kernel
def _search_page(
    index_table: I64,
    buffer_table: I64,
    text_bytes: int,
    scorer: Scorer,
    row_filter: RowFilter,
    k: int,
    offset: int,
    stores: TextsView,
    can_tokenize: bool,
    page_table: I64,
) -> tuple[int, int, int]:
    """Return what `search_text` does. If the query has few enough terms, also fill the page's buffers."""
    status, hit_count, id_bytes = search_text(index_table, buffer_table, text_bytes, scorer, row_filter, k, offset)
    index, buffers = get_record(index_table, 0, IndexView), get_record(buffer_table, 0, SearchBuffers)
    page, terms = get_record(page_table, 0, _PageBuffers), get_counted_terms(buffers.text)
    term_count = len(terms.offsets) - 1
    if has_hits(status) and term_count <= MAX_HIGHLIGHTED_TERMS:
        shards, shard_count, rows = index.shard_table, index.shard_count, buffers.hits.rows[:hit_count]
        term_ids = buffers.terms.query.term_ids[: buffers.terms.query.offsets[1]]
        page.results[_TOTAL] = count_union(shards, shard_count, term_ids, row_filter.accept_bitset)
        query, cell_count = _reorder_query(buffers, term_count), hit_count * term_count
        priorities = Contributions(page.priorities.terms[:cell_count], page.priorities.values[:cell_count])
        priorities.values[:] = 0
        compute_contributions(shards, shard_count, scorer, query, rows, page.contribution_scratch, priorities)
        page.results[_SNIPPET_BYTES] = _try_highlight(stores, rows, terms, priorities, page) if can_tokenize else -1
    return status, hit_count, id_bytes


@inline
def _reorder_query(buffers: SearchBuffers, term_count: int) -> QueryBatch:
    """Return the query with its terms in the order in which they were counted, which is that of their strings."""
    query, counted_ids = buffers.terms.query, buffers.terms.info.term_ids[:term_count]
    counted_terms = buffers.terms.counts_by_term[: query.offsets[1]]
    for entry in range(len(counted_terms)):
        for term in range(term_count):
            if counted_ids[term] == query.term_ids[query.terms[entry]]:
                counted_terms[entry] = term
    return QueryBatch(counted_ids, query.offsets, counted_terms, query.weights, query.upper_bounds)


@inline
def _try_highlight(stores: TextsView, rows: I64, terms: Strings, priorities: Contributions, page: _PageBuffers) -> int:
    """Return the size of the snippets, or a negative number if a step needs Python."""
    texts, tokenizer = Strings(page.texts.offsets[: len(rows) + 1], page.texts.data), page.tokenizer
    if not try_read_texts(stores, rows, page.block_buffer, texts):
        return int64(-1)
    if not try_tokenize(TextBatch(texts.offsets, texts.data), tokenizer):
        return int64(-1)
    occurrences = Occurrences(tokenizer.ids, tokenizer.offsets.starts, tokenizer.offsets.ends)
    term_ids = page.term_ids[: len(terms.offsets) - 1]
    highlighted = HighlightedTerms(terms, priorities, tokenizer.table, term_ids, page.priority_by_id)
    classes, width = page.character_classes, int64(SNIPPET_WIDTH)
    return highlight_occurrences(
        texts, occurrences, highlighted, classes, width, page.lines, page.snippet_ranges, page.text_ranges
    )
