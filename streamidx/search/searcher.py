"""Searcher: from query text to hits, on one snapshot."""

import contextlib
import functools
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from streamidx.analysis import Analyzer
from streamidx.concurrency import cached_property
from streamidx.docstore.lookup import iter_id_rows
from streamidx.errors import OptionError
from streamidx.kernels.sparse import compute_offsets, make_single_list
from streamidx.kernels.strings import Strings, strings_from_bytes
from streamidx.kernels.types import F32, I64
from streamidx.option_parsers import make_integer_parser
from streamidx.options import Filtering, Ranking, count_usable_cores, reject_unknown_options
from streamidx.reader.index_reader import IndexReader
from streamidx.search.exhaustive import has_few_rows
from streamidx.search.explain import Contributions, allocate_contributions, find_top_contributions
from streamidx.search.filters import (
    compile_filters,
    compute_accept_bitset,
    evaluate_conditions,
    find_first_rows,
    iter_shard_rows,
)
from streamidx.search.highlighter import MAX_HIGHLIGHTED_TERMS, Highlights, highlight_texts
from streamidx.search.hits import Hit
from streamidx.search.queries import QueryBatch, make_query_batch
from streamidx.search.row_filter import NO_FILTER, RowFilter, exclude_row_ranges
from streamidx.search.scorer import Scorer, make_scorer
from streamidx.search.term_vectors import is_short_row, read_term_vector
from streamidx.search.top_k import Matches, ShardSet, TopKSearch
from streamidx.storage.files import iter_file_refs

if TYPE_CHECKING:
    from streamidx.search.dense import DenseScorer
    from streamidx.search.match_compiler import MatchBatch, MatchCompiler, Phrase
    from streamidx.search.match_runner import MatchRunner
    from streamidx.search.page_search import PageSearch, ResultPage
    from streamidx.search.text_search import TextSearch

# A cached request with a filter holds a bit for every row.
_MAX_CACHED_REQUESTS = 8
_NO_FILTERING = Filtering()


class SearchRequest(NamedTuple):
    """All of a search but its query, validated and prepared."""

    k: int  # the hits to collect, of which the first `offset` are dropped
    scorer: Scorer
    offset: int
    row_filter: RowFilter = NO_FILTER
    expression: "MatchBatch | None" = None  # the filters on words
    includes_zero_scores: bool = False
    is_filter_only: bool = False  # the expression's terms rank the hits, and only its phrases are highlighted
    dense_scorer: "DenseScorer | None" = None  # for dense and hybrid scoring, where `scorer` is BM25
    query_vector: F32 | None = None  # of a single query. Without one, `scorer` alone ranks the hits

    def bind_text(self, text: str) -> "SearchRequest":
        """Return the request for a single query text."""
        return self._replace(query_vector=self.dense_scorer.encode_queries([text])) if self.dense_scorer else self

    def bind_row(self, row: int) -> "SearchRequest":
        """Return the request whose single query is the document in `row`, which it must not return."""
        row_filter = exclude_row_ranges(np.array([row]), np.array([row + 1]), self.row_filter.accept_bitset)
        vector = self.dense_scorer.vectors.read_row(row) if self.dense_scorer else None
        return self._replace(row_filter=row_filter, query_vector=vector)

    def require_term_scoring(self) -> None:
        if self.dense_scorer:
            raise OptionError("Only a cosine or bm25 score can be explained term by term. Pass --scoring bm25.")

    def lacks_query(self, text: str | None) -> bool:
        """Beside a filter, a blank text is no query."""
        return text is None or (len(self.row_filter.accept_bitset) > 0 and not text.strip())

    def without_query(self) -> "SearchRequest":
        """Return the request in which the filters alone select the hits."""
        if not len(self.row_filter.accept_bitset) and self.scorer.scheme.document_count:
            raise OptionError("Give a query, a match= expression or a filter to search for.")
        return self._replace(includes_zero_scores=True, is_filter_only=True)

    def list_phrases(self) -> "list[Phrase]":
        return [] if self.expression is None else self.expression.list_positive_phrases()

    def count_accepted(self) -> int:
        bitset = self.row_filter.accept_bitset
        return int.from_bytes(bitset.data, "little").bit_count() if len(bitset) else self.scorer.scheme.document_count

    def finish_matches(self, matches: Matches) -> Matches:
        """Add the accepted rows that score 0, where they count and there is room, and apply the offset."""
        if (
            self.includes_zero_scores
            and (min_size := min(matches.sizes.tolist())) < self.k
            and min_size < self.count_accepted()
        ):
            rows = find_first_rows(self.row_filter.accept_bitset, self.k + 1)
            if len(excluded := self.row_filter.excluded_ranges):
                rows = rows[(rows < excluded[0]) | (rows >= excluded[1])]
            matches = _pad_matches(matches, rows, self.k)
        if not self.offset:
            return matches
        sizes, rows, scores = matches
        is_kept = np.arange(len(rows)) - compute_offsets(sizes)[:-1].repeat(sizes) >= self.offset
        return Matches(np.maximum(sizes - self.offset, 0), rows[is_kept], scores[is_kept])


class Searcher:
    def __init__(self, reader: IndexReader, analyzer: Analyzer) -> None:
        self.reader, self.analyzer = reader, analyzer
        self._requests: dict[bytes, SearchRequest] = {}

    @cached_property
    def shards(self) -> ShardSet:
        return ShardSet(self.reader.shards)

    @cached_property
    def _text_search(self) -> "TextSearch":
        from streamidx.search.text_search import TextSearch

        return TextSearch(self.reader, self.analyzer, self.shards)

    @cached_property
    def _page_search(self) -> "PageSearch":
        from streamidx.search.page_search import PageSearch

        return PageSearch(self.reader, self.analyzer, self._text_search)

    @cached_property
    def compiler(self) -> "MatchCompiler":
        from streamidx.search.match_compiler import MatchCompiler  # A plain query does not wait for these imports.

        return MatchCompiler(self.reader, self.analyzer)

    @cached_property
    def runner(self) -> "MatchRunner":
        from streamidx.search.match_runner import MatchRunner

        return MatchRunner(self.reader, self.shards, self.compiler.columns)

    @cached_property
    def mapped_bytes(self) -> int:
        """The size of the files that matching may touch."""
        manifest = self.reader.manifest
        return sum(file.size for file in iter_file_refs([manifest.vocabulary, manifest.shards]))

    def prepare_request(self, k: int, scoring: str, options: Mapping[str, Any], offset: int = 0) -> SearchRequest:
        """`options` are those of Ranking and Filtering."""
        if "model" in options and not isinstance(options["model"], str):  # Its pickle would copy all its weights.
            return self._make_request(k, scoring, options, offset)
        try:
            key = pickle.dumps((k, scoring, options, offset))  # Unlike a tuple, this tells 1 from 1.0 and True.
        except Exception:  # A generator, for one, and each class raises its own error.
            return self._make_request(k, scoring, options, offset)
        if (request := self._requests.get(key)) is None:
            request = self._make_request(k, scoring, options, offset)
            self._requests = dict([*self._requests.items(), (key, request)][-_MAX_CACHED_REQUESTS:])
        return request

    def _make_request(self, k: int, scoring: str, options: Mapping[str, Any], offset: int) -> SearchRequest:
        if not (filter_options := Filtering.select_keywords(options)):
            return self._make_unfiltered_request(k, scoring, options, offset)
        # Requests that differ only in their filters share a scorer.
        ranking_options = {name: value for name, value in options.items() if name not in filter_options}
        request, filtering = self.prepare_request(k, scoring, ranking_options, offset), Filtering(**filter_options)
        if filtering == _NO_FILTERING:
            return request
        expression = compile_filters(self.compiler, filtering)
        accept_bitset = compute_accept_bitset(self.reader, self.runner, filtering, expression)
        return request._replace(
            row_filter=RowFilter(accept_bitset, NO_FILTER.excluded_ranges),
            expression=expression,
            includes_zero_scores=filtering.match is not None,
        )

    def _make_unfiltered_request(self, k: int, scoring: str, options: Mapping[str, Any], offset: int) -> SearchRequest:
        reject_unknown_options(options, Ranking, Filtering)
        row_count = self.reader.document_count
        k, offset = parse_k(k), min(_parse_integer(offset, 0, "--offset"), row_count)
        ranking = Ranking.from_keywords({**options, "scoring": scoring})
        scorer, dense_scorer = make_scorer(self.reader, ranking), None
        if ranking.scoring in ("dense", "hybrid") and row_count:
            from streamidx.search.dense import DenseScorer

            dense_scorer = DenseScorer(self.reader, ranking, scorer)
        elif ranking.model is not None and row_count:
            raise OptionError(f"--model applies to --scoring dense and hybrid, not to {ranking.scoring}.")
        return SearchRequest(min(k + offset, max(1, row_count)), scorer, offset, dense_scorer=dense_scorer)

    def parse_match(self, expression: str) -> "MatchBatch":
        """Return the analyzed expression, as a batch of one."""
        return self.compiler.compile_expressions([expression])

    def iter_matching_rows(self, filtering: Filtering) -> Iterator[I64]:
        """Yield the rows that pass the filters in ascending order, a shard at a time. A bad filter raises at once."""
        expression = compile_filters(self.compiler, filtering)
        is_accepted = evaluate_conditions(self.reader, filtering) if filtering.where else None
        return iter_shard_rows(self.reader, self.runner, is_accepted, expression)

    def iter_selected_rows(self, filtering: Filtering, ids: Iterable[Any] | None = None) -> Iterator[I64]:
        """Like `iter_matching_rows`. With `ids`, yield only their rows, in the order given."""
        if ids is None:
            return self.iter_matching_rows(filtering)
        row_arrays = iter_id_rows(self.reader.documents, ids)
        if filtering == _NO_FILTERING:
            return row_arrays
        bitset = compute_accept_bitset(self.reader, self.runner, filtering, compile_filters(self.compiler, filtering))
        return (rows[bitset[rows >> 3] >> (rows & 7) & 1 == 1] for rows in row_arrays)

    def count_hits(self, query: str | None, filtering: Filtering) -> int:
        """Count the rows that pass the filters and, unless there is a `match` or no query, have a query term."""
        if filtering.match is not None or (filtering != _NO_FILTERING and not (query or "").strip()):
            query = None
        expression = compile_filters(self.compiler, filtering, query)
        if expression is None:
            return int(np.count_nonzero(evaluate_conditions(self.reader, filtering)))
        accept_bitset = compute_accept_bitset(self.reader, self.runner, filtering, None)
        return int(self.runner.count_rows(expression, accept_bitset, range(len(self.reader.shards)))[0])

    def make_filter_query(self, request: SearchRequest) -> QueryBatch:
        """Return what ranks the hits when there is no query: the positive terms of `match`, if any."""
        if request.expression is None:
            return self.make_text_queries([""], request.scorer)
        return request.expression.make_queries(request.scorer)

    def make_text_queries(self, texts: Sequence[str], scorer: Scorer) -> QueryBatch:
        counts = self.analyzer.count_strings(texts)
        terms = self.reader.vocabulary.find(counts.terms)
        rows = counts.rows
        return make_query_batch(scorer, rows, terms.term_ids, terms.df)

    def make_row_query(self, row: int, scorer: Scorer) -> QueryBatch:
        """Use a document as the query."""
        term_ids, counts, df = read_term_vector(self.reader, self.analyzer, row)
        return make_query_batch(scorer, make_single_list(counts), term_ids, df)

    def search_text(self, text: str | None, request: SearchRequest) -> list[Hit]:
        if text is None or request.lacks_query(text):
            return self.search(self.make_filter_query(request), request.without_query())
        if not (request.dense_scorer or request.includes_zero_scores):
            highlight = functools.partial(self._highlight_text_hits, text, request)
            hits = self._text_search.find_hits(
                text, request.scorer, request.row_filter, request.k, request.offset, highlight
            )
            if hits is not None:
                return hits
        return self.search(self.make_text_queries([text], request.scorer), request.bind_text(text))

    def search_similar(self, row: int, request: SearchRequest) -> list[Hit]:
        shard = self.reader.shards[self.reader.find_shard(row)]
        is_read_twice = has_few_rows(shard) and not is_short_row(shard, shard.read_length(row - shard.first_row))
        with shard.retain_postings() if is_read_twice else contextlib.nullcontext():
            return self.search(self.make_row_query(row, request.scorer), request.bind_row(row))

    def search(self, query: QueryBatch, request: SearchRequest) -> list[Hit]:
        _, rows, scores = request.finish_matches(self._find_top_k(query, request))
        documents = self.reader.documents
        ids, highlight = documents.list_ids(rows), functools.partial(self.highlight_hits, query, request)
        return [Hit(*hit, documents, highlight) for hit in zip(ids, scores.tolist(), rows.tolist(), strict=True)]

    def _find_top_k(self, query: QueryBatch, request: SearchRequest) -> Matches:
        if request.dense_scorer and request.query_vector is not None:
            scan = request.dense_scorer.create_scan(self.shards, request.query_vector, query, count_usable_cores())
            return scan.find_top_k(request.k, request.row_filter)
        top_k = TopKSearch(request.scorer, query, request.k, 0, request.row_filter)
        top_k.search_shards(self.shards)
        return top_k.get_matches()

    def _highlight_text_hits(
        self, text: str, request: SearchRequest, rows: I64, texts: Strings, width: int
    ) -> Highlights:
        return self.highlight_hits(self.make_text_queries([text], request.scorer), request, rows, texts, width)

    def highlight_hits(
        self, query: QueryBatch, request: SearchRequest, rows: I64, texts: Strings, width: int
    ) -> Highlights:
        """`texts` are those of `rows`, and `width` is a snippet's in terminal cells."""
        terms, priorities = self._select_highlighted_terms(query, request, rows)
        return highlight_texts(self.analyzer, texts, terms, priorities, request.list_phrases(), width)

    def _select_highlighted_terms(
        self, query: QueryBatch, request: SearchRequest, rows: I64
    ) -> tuple[Strings, Contributions]:
        if request.is_filter_only or not len(rows):
            return strings_from_bytes([]), allocate_contributions(len(rows), 0)
        term_ids, priorities = find_top_contributions(self.shards, request.scorer, query, rows, MAX_HIGHLIGHTED_TERMS)
        return self.reader.vocabulary.look_up_terms(term_ids), priorities

    def find_page(self, query: QueryBatch, request: SearchRequest) -> "ResultPage":
        """Like `search`, for a caller that highlights every hit."""
        from streamidx.search.page_search import ResultPage

        _, rows, scores = request.finish_matches(self._find_top_k(query, request))
        ids = self.reader.documents.list_ids(rows)
        return ResultPage(ids, scores.tolist(), rows, *self._select_highlighted_terms(query, request, rows))

    def find_text_page(self, text: str | None, request: SearchRequest) -> tuple["ResultPage", int]:
        """Like `search_text`, with the total: the accepted rows that, if terms select the hits, have one of `text`."""
        if text is None or request.lacks_query(text):
            return self.find_page(self.make_filter_query(request), request.without_query()), request.count_accepted()
        needs_term = not (request.dense_scorer or request.includes_zero_scores)
        if needs_term and (
            result := self._page_search.find_page(text, request.scorer, request.row_filter, request.k, request.offset)
        ):
            return result
        page = self.find_page(self.make_text_queries([text], request.scorer), request.bind_text(text))
        if not needs_term:
            return page, request.count_accepted()
        expression = compile_filters(self.compiler, _NO_FILTERING, text)
        assert expression is not None
        return page, int(
            self.runner.count_rows(expression, request.row_filter.accept_bitset, range(self.shards.size))[0]
        )

    def find_unknown_words(self, texts: Sequence[str]) -> list[str]:
        """Return the terms that a search ignores, apart from n-grams longer than the index's shortest."""
        options = self.analyzer.options
        terms = self.analyzer.count_strings(texts).terms
        has_df = (self.reader.vocabulary.find(terms).df > 0).tolist()
        unknown = [term for term, is_known in zip(terms.to_list(), has_df, strict=True) if not is_known]
        if options.char_ngrams:
            words = sorted({word for text in texts for word in text.split()})
            missing = set(unknown)
            return [word for word in words if missing and missing.issuperset(self.analyzer.analyze(word))]
        return [term for term in unknown if options.ngrams[1] == 1 or term.count(" ") < options.ngrams[0]]


def parse_k(k: Any) -> int:
    return _parse_integer(k, 1, "-k")


def _parse_integer(value: Any, minimum: int, flag: str) -> int:
    try:
        return make_integer_parser(minimum)(value)
    except ValueError as expected:
        raise OptionError(f"{flag} must be {expected}, not {value!r}.") from None


def _pad_matches(matches: Matches, filler_rows: I64, k: int) -> Matches:
    """Fill each query's hits up to k with those of `filler_rows` that it lacks, at a score of 0."""
    rows, scores = (np.split(values, np.cumsum(matches.sizes)[:-1]) for values in matches[1:])
    for query in np.flatnonzero(matches.sizes < k):
        fillers = filler_rows[~np.isin(filler_rows, rows[query])][: k - len(rows[query])]
        rows[query] = np.concatenate([rows[query], fillers])
        scores[query] = np.concatenate([scores[query], np.zeros(len(fillers), np.float32)])
    return Matches(np.array(list(map(len, rows))), np.concatenate(rows), np.concatenate(scores))
