"""The Index object: one committed state of an index, to search and to read."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Unpack

import msgspec
import numpy as np
import pyarrow as pa

from streamidx.analysis import Analyzer
from streamidx.concurrency import cached_property
from streamidx.docstore.batches import iter_document_batches
from streamidx.docstore.columns import ColumnReader, extend_schema
from streamidx.docstore.lookup import find_row, normalize_ids
from streamidx.errors import OptionError
from streamidx.execution.progress import get_progress
from streamidx.kernels.sparse import partition_positions
from streamidx.kernels.types import F32, I64
from streamidx.option_parsers import format_value
from streamidx.options import Filtering, Ranking, Running, Similarity, count_usable_cores
from streamidx.reader.index_reader import IndexReader, SnapshotRef
from streamidx.search.batch import HIT_SCHEMA, MatchQuery, iter_hit_batches
from streamidx.search.explain import explain_scores
from streamidx.search.hits import Hit
from streamidx.search.keywords import Keyword, find_keywords
from streamidx.search.searcher import Searcher, parse_k
from streamidx.search.term_patterns import find_terms
from streamidx.search.term_vectors import read_term_vector
from streamidx.signatures import public
from streamidx.vectorizer import Vectorizer, iter_text_batches, stack_blocks
from streamidx.weighting import compute_idfs

if TYPE_CHECKING:
    from scipy.sparse import csr_array

    from streamidx import option_types
    from streamidx.search.counting import Counter

# Queries that are converted to strings at once.
_QUERIES_PER_BATCH = 4096
_VOCABULARY_SCHEMA = pa.schema({"term": pa.large_string(), "df": pa.int64(), "count": pa.int64(), "idf": pa.float64()})


class Index:
    """A snapshot: threads may share it, and later writes to the directory do not change it."""

    def __init__(self, reader: IndexReader) -> None:
        self.path = reader.path
        self.reader = reader  # for streamidx's own commands, as `searcher` is

    @cached_property
    def _vectorizer(self) -> Vectorizer:
        return Vectorizer.from_reader(self.reader)

    @cached_property
    def _unverified_analyzer(self) -> Analyzer | None:
        """For `keywords`, which works under any library versions, and without a lemmatizer's dictionary."""
        return None if self.reader.analysis.lemmatize else Analyzer(self.reader.analysis)

    @cached_property
    def searcher(self) -> Searcher:
        """What the search methods call. It is for streamidx's own commands, and may change."""
        return Searcher(self.reader, self._vectorizer.analyzer)

    def __len__(self) -> int:
        return self.reader.document_count

    def __reduce__(self) -> tuple[Any, ...]:
        """For other processes: the copy maps the same files, so the index must not have changed meanwhile."""
        path, digest = msgspec.structs.astuple(self.reader.snapshot_ref)
        return _reopened, (os.fsdecode(path), digest)

    def __repr__(self) -> str:
        return f"<streamidx.Index {str(self.path)!r}: {len(self):,} documents, {self.shape[1]:,} terms>"

    @property
    def shape(self) -> tuple[int, int]:
        """The matrix's rows and columns."""
        return self.reader.shape

    def reopen(self) -> "Index":
        """The newest snapshot of the same directory, which is this one if nothing was committed since."""
        reader = self.reader.reopen()
        return self if reader is self.reader else Index(reader)

    @public(Ranking, Filtering)
    def search(
        self,
        query: str | None = None,
        k: int = 10,
        scoring: str = "cosine",
        *,
        match: str | None = None,
        offset: int = 0,
        **options: "Unpack[option_types.SearchOptions]",
    ) -> list[Hit]:
        """The k best documents after the first `offset`, for a plain text, a `match` expression or both."""
        searcher = self.searcher
        request = searcher.prepare_request(
            k, scoring, options if match is None else {**options, "match": match}, offset
        )
        return searcher.search_text(None if query is None else _check_query(query), request)

    @public(
        Ranking,
        Filtering,
        queries="plain texts",
        workers="threads (default: the cores that the process may use)",
        columns="'text' and kept columns to add for each hit",
    )
    def search_many(
        self,
        queries: Iterable[str | None] | None = None,
        k: int = 10,
        scoring: str = "cosine",
        *,
        match: str | Iterable[str] | None = None,
        offset: int = 0,
        workers: int | None = None,
        columns: str | Iterable[str] | None = None,
        **options: "Unpack[option_types.SearchManyOptions]",
    ) -> pa.Table:
        """`search` for each query, on all cores: the query's position, and the rank, row, id and score of each hit.

        `match` is one expression for all the queries, or a list with one for each.
        """
        if queries is None and match is None:
            raise OptionError("search_many takes a list of queries, a list of match= expressions, or both.")
        column_reader = ColumnReader(self.reader.documents, Similarity.from_keywords({"columns": columns}).columns)
        items: Iterable[Any] | None = None if queries is None else _iter_texts(queries, "search_many")
        if items is None or not (match is None or isinstance(match, str)):
            expressions = _iter_texts([match] if isinstance(match, str) else match, "match=")
            items, match = _pair_queries(items, expressions), None
        request = self.searcher.prepare_request(k, scoring, {**options, "match": match}, offset)
        hit_batches = iter_hit_batches(self.searcher, items, request, workers)
        table = pa.Table.from_batches((hits.to_arrow() for hits in hit_batches), HIT_SCHEMA)
        if not column_reader.fields:
            return table
        arrays = table.columns + column_reader.read(table["row"].to_numpy())
        return pa.Table.from_arrays(arrays, schema=extend_schema(HIT_SCHEMA, column_reader.fields))

    @public(Filtering, Running)
    def count_matches(
        self, match: str | None = None, where: Any = None, **options: "Unpack[option_types.CountMatchesOptions]"
    ) -> int:
        """The number of documents that pass the filters."""
        counter = self._create_counter(options)
        return counter.count_matches(Filtering.from_keywords({**options, "match": match, "where": where}))

    @public(Filtering, Running, column="the kept column to group by")
    def count_facets(
        self,
        column: str,
        match: str | None = None,
        where: Any = None,
        **options: "Unpack[option_types.CountFacetsOptions]",
    ) -> pa.Table:
        """`count_matches` for each value of a kept column: the value and its documents, the largest first."""
        counter = self._create_counter(options)
        return counter.count_facets(column, Filtering.from_keywords({**options, "match": match, "where": where}))

    @public(Filtering, Running, matches="expressions, as for `match`")
    def count_many(
        self, matches: Iterable[str], where: Any = None, **options: "Unpack[option_types.CountManyOptions]"
    ) -> pa.Table:
        """`count_matches` for each expression, on all cores: the match and its documents, in the order given."""
        from streamidx.search.counting import MATCH_SCHEMA

        counter = self._create_counter(options)
        filtering = Filtering.from_keywords({**options, "where": where})
        batches = counter.iter_match_counts(_iter_texts(matches, "count_many"), filtering)
        return pa.Table.from_batches(batches, MATCH_SCHEMA)

    @public(Running, phrases="plain texts, each counted as one phrase")
    def count_phrases(self, phrases: Iterable[str], **options: "Unpack[option_types.CountPhrasesOptions]") -> pa.Table:
        """Each phrase with its documents and occurrences, in order."""
        from streamidx.search.counting import PHRASE_SCHEMA

        batches = self._create_counter(options).iter_phrase_counts(_iter_texts(phrases, "count_phrases"))
        return pa.Table.from_batches(batches, PHRASE_SCHEMA)

    def _create_counter(self, options: Mapping[str, Any]) -> "Counter":
        from streamidx.search.counting import Counter

        return Counter(self.searcher, Running.from_keywords(options), get_progress(options))

    @public(Ranking, Filtering)
    def similar(
        self, id: str | int, k: int = 10, scoring: str = "cosine", **options: "Unpack[option_types.SimilarOptions]"
    ) -> list[Hit]:
        """`search` with a document as the query, and without that document among the hits."""
        return self.searcher.search_similar(
            find_row(self.reader.documents, id), self.searcher.prepare_request(k, scoring, options)
        )

    @public()
    def keywords(self, id: str | int, k: int = 10) -> list[Keyword]:
        """A document's k heaviest terms with their weights, the heaviest first."""
        vector = read_term_vector(self.reader, self._unverified_analyzer, find_row(self.reader.documents, id))
        return find_keywords(self.reader, vector, parse_k(k))

    @public(Ranking)
    def explain(
        self, query: str, id: str | int, scoring: str = "cosine", **options: "Unpack[option_types.ExplainOptions]"
    ) -> dict[str, float]:
        """What each term adds to a document's score, the largest share first."""
        request = self.searcher.prepare_request(1, scoring, options)
        request.require_term_scoring()
        scorer = request.scorer
        query_batch = self.searcher.make_text_queries([_check_query(query)], scorer)
        rows = np.array([find_row(self.reader.documents, id)])
        return next(explain_scores(self.reader, self.searcher.shards, scorer, query_batch, rows))

    @public(text="the text to analyze")
    def analyze(self, text: str) -> list[str]:
        """The terms of a text, as indexing sees them."""
        return self._vectorizer.analyze(text)

    @public(texts="a list or a column of strings")
    def transform(self, texts: Iterable[str | None]) -> "csr_array":
        """New texts as rows in this index's columns. Words outside the vocabulary are ignored."""
        return self._vectorizer.transform(texts)

    def vectorizer(self) -> Vectorizer:
        """`transform`, frozen and picklable: later changes to the index do not move its columns."""
        return self._vectorizer

    def matrices(self) -> Iterator["csr_array"]:
        """The float32 matrix in blocks of consecutive rows."""
        yield from map(self.reader.read_matrix, self.reader.shards)

    @public(rows="row numbers or a slice, in the order to return them; by default all")
    def matrix(self, rows: Iterable[int] | slice | None = None) -> "csr_array":
        """The matrix, or some of its rows, in memory."""
        shards = self.reader.shards
        if rows is None and len(shards) > 1:
            with ThreadPoolExecutor(count_usable_cores()) as pool:
                return stack_blocks(list(pool.map(self.reader.read_matrix, shards)), self.shape[1])
        if rows is None:
            return stack_blocks(list(self.matrices()), self.shape[1])
        distinct_rows, order = np.unique(self._parse_rows(rows), return_inverse=True)
        parts = partition_positions([shard.row_count for shard in shards], distinct_rows)
        blocks = [self.reader.read_matrix(shards[position])[local_rows] for position, _, local_rows in parts]
        return stack_blocks(blocks, self.shape[1])[order]

    def vectors(self) -> Iterator[F32]:
        """The vectors that `embed_documents` stored, as float32 matrices of consecutive rows."""
        return self.reader.vectors.iter_blocks()

    def vocabulary(self) -> pa.RecordBatchReader:
        """The term, df, count and idf of each column."""
        batches = (
            pa.record_batch([*part, compute_idfs(self.reader.scheme, part.df)], schema=_VOCABULARY_SCHEMA)
            for part in self.reader.vocabulary.iter_columns()
            if len(part.df)
        )
        return pa.RecordBatchReader.from_batches(_VOCABULARY_SCHEMA, batches)

    @public(pattern="a word, a prefix or a fuzzy word; by default all terms match")
    def find_terms(self, pattern: str | None = None, k: int | None = None) -> pa.Table:
        """The term, df and count of the terms that match `word`, `pre*`, `word~` or `word~2`, the highest df first."""
        return find_terms(self.reader, self.searcher.analyzer, pattern, None if k is None else parse_k(k))

    @public(
        rows="row numbers or a slice, in the order to return them; by default all",
        ids="the ids of the documents to return",
        match="an expression that the documents must match",
        where="conditions on kept columns, such as 'year >= 2020'",
    )
    def documents(
        self,
        rows: Iterable[int] | slice | None = None,
        ids: Iterable[str | int] | str | int | None = None,
        match: str | None = None,
        where: Any = None,
    ) -> pa.RecordBatchReader:
        """The id, the text where it is stored, and the kept columns, by default of all documents.

        `rows` and `ids` select documents in the order given, and `match` and `where` in row order.
        """
        documents, filtering = self.reader.documents, Filtering.from_keywords({"match": match, "where": where})
        if rows is not None and (ids is not None or filtering != Filtering()):
            raise OptionError("rows= cannot be combined with ids=, match= or where=.")
        if rows is not None:
            row_arrays: Iterable[I64] = [self._parse_rows(rows)]
        elif ids is not None:
            row_arrays = list(self.searcher.iter_selected_rows(filtering, normalize_ids(ids)))
        else:
            row_arrays = self.searcher.iter_matching_rows(filtering)
        batches = (batch for rows in row_arrays for batch in iter_document_batches(documents, rows))
        return pa.RecordBatchReader.from_batches(documents.schema, batches)

    def _parse_rows(self, rows: Any) -> I64:
        try:
            if isinstance(rows, slice):
                return np.arange(*rows.indices(len(self)))
            is_sequence = isinstance(rows, Iterable) and not hasattr(rows, "__array__")
            selected = np.atleast_1d(list(rows) if is_sequence else rows)
        except (TypeError, ValueError):  # ragged lists, or a slice with a step of 0 or a bound that is no integer
            selected = None
        if selected is None or selected.ndim != 1 or (len(selected) and selected.dtype.kind not in "iu"):
            raise OptionError(f"rows must be integers, such as [0, 5] or range(10), not {format_value(rows)}.")
        if len(outside := selected[(selected < 0) | (selected >= len(self))]):
            raise OptionError(f"There is no row {outside[0]}: the index has {len(self):,} rows, numbered from 0.")
        return selected.astype(np.int64)


def _reopened(path: str, digest: str) -> Index:
    """Users' pickles name this function."""
    return Index(SnapshotRef(os.fsencode(path), digest).reopen())


def _iter_texts(texts: Any, caller: str) -> Iterator[str]:
    return itertools.chain.from_iterable(iter_text_batches(texts, _QUERIES_PER_BATCH, caller))


def _pair_queries(texts: Iterable[str] | None, expressions: Iterable[str]) -> Iterator[MatchQuery]:
    for text, expression in itertools.zip_longest(texts or (), expressions):
        if expression is None or (text is None and texts is not None):
            raise OptionError("match= must be one expression, or a list with as many as there are queries.")
        yield MatchQuery(text, expression)


def _check_query(query: Any) -> str:
    if not isinstance(query, str):
        raise OptionError(
            f"A query is a string, not the {type(query).__name__} {query!r:.60}. For a list, use search_many."
        )
    return query
