"""Runs the search command on a text, a document, a file of queries or standard input."""

import collections
import contextlib
import functools
import importlib
import io
import itertools
import os
import stat
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from streamidx.analysis import Analyzer
from streamidx.cli.hit_formats import (
    HitList,
    format_jsonl,
    format_table,
    format_trec,
    iter_stored_documents,
)
from streamidx.cli.query_files import STANDARD_INPUT, read_queries
from streamidx.cli.terminal import format_count, format_sample, print_notice
from streamidx.docstore.lookup import find_row
from streamidx.errors import InputError
from streamidx.reader.compatibility import verify_index
from streamidx.reader.index_reader import IndexReader
from streamidx.search.explain import explain_scores
from streamidx.search.match_parser import looks_like_expression
from streamidx.search.queries import QueryBatch
from streamidx.search.searcher import Searcher, SearchRequest
from streamidx.search.spelling import suggest_terms


def open_searcher(path: Path) -> Searcher:
    """`streamidx.open(path).searcher`, without importing the rest of the API."""
    reader = IndexReader.open(path)
    verify_index(reader)
    return Searcher(reader, Analyzer(reader.analysis))


class SearchSession:
    def __init__(self, searcher: Searcher, request: SearchRequest, output: str, explain: bool) -> None:
        if explain:
            request.require_term_scoring()
        self.searcher, self.request, self.explain = searcher, request, explain
        self.format_hits = {"table": format_table, "jsonl": format_jsonl, "trec": format_trec}[output]
        self.needs_query = explain or output == "table"  # for the contributions and the snippets
        self.is_trec, self.trec_labels = output == "trec", set[str]()
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding=None if output == "table" else "utf-8", errors="replace")

    def search_text(self, text: str, label: str | None = None) -> None:
        if self.request.lacks_query(text):
            self.search_filters()
            return
        if looks_like_expression(text):
            print_notice("A query is plain text. For phrases, AND, OR, NOT, -word, pre* and word~, use --match.")
        if unknown := self._find_unknown_words([text]):
            print_notice(f"Not in the index's vocabulary: {format_sample(unknown)}")
            if suggestions := suggest_terms(self.searcher.reader, unknown):
                print_notice(f"Did you mean {', '.join(suggestions)}?")
        self._search(self.searcher.make_text_queries([text], self.request.scorer), self.request.bind_text(text), label)

    def search_filters(self) -> None:
        self._search(self.searcher.make_filter_query(self.request), self.request.without_query(), None)

    def search_pipe_or_filters(self) -> None:
        """Filters apply to the queries on standard input, if it is a pipe or a file that has any."""
        has_queries = False
        for label, text in read_queries(STANDARD_INPUT) if _is_input_redirected() else ():
            has_queries = True
            self.search_text(text, label)
        if not has_queries:
            self.search_filters()

    def search_like(self, id: str) -> None:
        row = find_row(self.searcher.reader.documents, id)
        self._search(self.searcher.make_row_query(row, self.request.scorer), self.request.bind_row(row), None)

    def search_standard_input(self) -> None:
        if not sys.stdin.isatty():
            for label, text in read_queries(STANDARD_INPUT):
                self.search_text(text, label)
            return
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` editing and history
        print_notice(f"Searching {format_count(self.request.scorer.scheme.document_count, 'document')}. Ctrl-D ends.")
        with contextlib.suppress(EOFError):
            while True:
                if (line := _read_prompt()).strip():
                    self.search_text(line)
        print_notice("")

    def search_file(self, name: str, workers: int | None) -> None:
        from streamidx.search.batch import iter_hit_batches

        pending_queries: collections.deque[tuple[str, str]] = collections.deque()

        def iter_texts() -> Iterator[str]:
            for label, text in read_queries(name):
                pending_queries.append((label, text))
                yield text

        query_count, empty_count, unknown = 0, 0, list[str]()
        for batch in iter_hit_batches(self.searcher, iter_texts(), self.request, workers):
            queries = [pending_queries.popleft() for _ in batch.sizes]
            rows, scores, ids = batch.rows, batch.scores.tolist(), batch.ids.to_pylist()
            stored = iter_stored_documents(self.searcher.reader.documents, rows)
            bounds = itertools.pairwise([0, *np.cumsum(batch.sizes).tolist()])
            for (label, text), (start, stop) in zip(queries, bounds, strict=True):
                query = self.searcher.make_text_queries([text], self.request.scorer) if self.needs_query else None
                query_documents = itertools.islice(stored, stop - start)
                hit_list = HitList(label, rows[start:stop], ids[start:stop], scores[start:stop], query_documents)
                self._print_hits(query, self.request, hit_list)
            query_count, empty_count = query_count + len(queries), empty_count + int(np.sum(batch.sizes == 0))
            unknown = unknown or self._find_unknown_words([text for _, text in queries])
        if unknown:
            print_notice(f"Among the words that are not in the index's vocabulary: {format_sample(unknown)}")
        if empty_count:
            print_notice(f"No hits for {empty_count:,} of the {query_count:,} queries{self._format_no_hits_reason()}.")

    def _search(self, query: QueryBatch, request: SearchRequest, label: str | None) -> None:
        hits = self.searcher.search(query, request)
        rows = np.array([hit.row for hit in hits], np.int64)
        stored = iter_stored_documents(self.searcher.reader.documents, rows)
        ids, scores = [hit.id for hit in hits], [hit.score for hit in hits]
        self._print_hits(query, request, HitList(label, rows, ids, scores, stored))
        sys.stdout.flush()
        if not hits:
            print_notice(f"No hits{self._format_no_hits_reason()}.")

    def _find_unknown_words(self, texts: Sequence[str]) -> list[str]:
        """An embedding model has its own vocabulary, so it ignores no word."""
        return [] if self.request.dense_scorer else self.searcher.find_unknown_words(texts)

    def _format_no_hits_reason(self) -> str:
        allowed = self.request.row_filter.accept_bitset
        return ": no document passes the filters" if len(allowed) and not allowed.any() else ""

    def _print_hits(self, query: QueryBatch | None, request: SearchRequest, hit_list: HitList) -> None:
        if self.is_trec and hit_list.query is not None:
            if hit_list.query in self.trec_labels:
                raise InputError(f"Two queries have the id {hit_list.query!r}. --output trec needs distinct query ids.")
            self.trec_labels.add(hit_list.query)
        searcher = self.searcher
        if query is not None:
            hit_list = hit_list._replace(highlight=functools.partial(searcher.highlight_hits, query, request))
            if self.explain:
                contributions = explain_scores(searcher.reader, searcher.shards, request.scorer, query, hit_list.rows)
                hit_list = hit_list._replace(contributions=contributions)
        sys.stdout.writelines(self.format_hits(hit_list._replace(first_rank=request.offset + 1)))


def _is_input_redirected() -> bool:
    with contextlib.suppress(OSError):
        mode = os.fstat(sys.stdin.fileno()).st_mode
        return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)
    return False


def _read_prompt() -> str:
    if sys.stdout.isatty():
        return input("search> ")
    print("search> ", end="", file=sys.stderr, flush=True)
    return input()
