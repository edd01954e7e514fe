"""Dense and hybrid scoring: an exhaustive scan of the int8 vectors, one shard's rows at a time.

A hybrid score is the mean of the dense score and BM25, each min-max scaled to the query's range over the whole index
(from 0, for BM25). The range takes a pass of its own, and ignores the filters so that they change no score. It also
ignores blank documents, whose 0 is far below the cosines of a model such as E5, which lie between 0.7 and 1.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from streamidx.concurrency import cached_property
from streamidx.embeddings.encoders import Encoder, load_recorded_encoder
from streamidx.embeddings.vectors import MAX_CODE, QuantizedVectors
from streamidx.iteration import map_in_order
from streamidx.kernels.jit import kernel
from streamidx.kernels.types import F32, I8, I16, I64, Bools
from streamidx.options import MB, Ranking
from streamidx.reader.index_reader import IndexReader
from streamidx.search.queries import QueryBatch
from streamidx.search.row_filter import RowFilter
from streamidx.search.scorer import Scorer
from streamidx.search.top_k import Matches, ShardSet, TopKSearch, iter_matches_above

Result = TypeVar("Result")

# Vectors up to this size stay mapped between queries, which saves the page faults.
_MAX_RESIDENT_BYTES = 384 * MB


class DenseScorer:
    """Thread-safe."""

    def __init__(self, reader: IndexReader, ranking: Ranking, bm25: Scorer) -> None:
        self.reader, self.vectors, self.bm25 = reader, reader.vectors, bm25
        self.is_hybrid = ranking.scoring == "hybrid"
        if ranking.model is not None:
            self._encoder = load_recorded_encoder(self.vectors.model, ranking.model)

    @cached_property
    def _encoder(self) -> Encoder:
        """Loaded on first use, since a document as the query needs no model."""
        return load_recorded_encoder(self.vectors.model)

    def encode_queries(self, texts: Sequence[str]) -> F32:
        # A lone surrogate, as from undecodable arguments, is not valid input for a tokenizer.
        return self._encoder.encode_texts([text.encode(errors="replace").decode() for text in texts], is_query=True)[0]

    def create_scan(self, shards: ShardSet, vectors: F32, terms: QueryBatch, workers: int) -> "DenseScan":
        return DenseScan(self, shards, vectors, terms, workers)


class DenseScan:
    """Scores every row for some queries, which are given both as `vectors` and as `terms`."""

    def __init__(self, scorer: DenseScorer, shards: ShardSet, vectors: F32, terms: QueryBatch, workers: int) -> None:
        self._scorer, self._shards, self._terms, self._workers = scorer, shards, terms, workers
        # The largest int16 codes whose dot product with int8 codes cannot overflow an int32.
        max_code = min(2**15 - 1, (2**31 - 1) // (MAX_CODE * vectors.shape[1]))
        self._query_scales = np.abs(vectors).max(axis=1) / np.float32(max_code)
        self._query_codes = np.rint(vectors * _invert_nonzero(self._query_scales)[:, None]).astype(np.int16).ravel()

    def find_top_k(self, k: int, row_filter: RowFilter, match_shard: Callable[[int], Bools] | None = None) -> Matches:
        """`match_shard(shard_index)` gives a further mask of queries by rows. Equal scores are ordered by row."""
        score_shard = self._prepare_hybrid() if self._scorer.is_hybrid else self._compute_dot_products
        query_count = len(self._query_scales)
        top_hits: list[tuple[I64, F32]] = [(np.empty(0, np.int64), np.empty(0, np.float32))] * query_count

        def find_candidates(shard_index: int) -> list[tuple[I64, F32]]:
            scores, first_row = score_shard(shard_index), self._scorer.reader.shards[shard_index].first_row
            if match_shard:
                scores[~match_shard(shard_index)] = -np.inf
            else:
                # Without an expression, a query whose vector is zero matches only by its terms in hybrid scoring.
                is_zero = self._query_scales == 0
                scores[is_zero] = np.where(scores[is_zero] > 0, scores[is_zero], -np.inf)
            _apply_row_filter(scores, row_filter, first_row)
            selections = [_select_top_k(query_scores, k) for query_scores in scores]
            return [(rows + first_row, scores[query, rows]) for query, rows in enumerate(selections)]

        for candidates in self._map_shards(find_candidates):
            for query, (new_rows, new_scores) in enumerate(candidates):
                rows: I64 = np.concatenate([top_hits[query][0], new_rows])
                scores: F32 = np.concatenate([top_hits[query][1], new_scores])
                order = np.argsort(-scores, kind="stable")[:k]
                top_hits[query] = rows[order], scores[order]
        sizes = np.array([len(rows) for rows, _ in top_hits], np.int64)
        return Matches(sizes, *map(np.concatenate, zip(*top_hits, strict=True)))

    def _map_shards(self, function: Callable[[int], Result]) -> Iterator[Result]:
        shard_indices = range(self._shards.size)
        if min(self._workers, len(shard_indices)) <= 1:
            yield from map(function, shard_indices)
            return
        with ThreadPoolExecutor(self._workers) as pool:
            yield from map_in_order(pool, function, shard_indices, 2 * self._workers)

    def _compute_dot_products(self, shard_index: int) -> F32:
        """Return a matrix of queries by the shard's rows."""
        row_count, start = self._scorer.reader.shards[shard_index].row_count, 0
        scores = np.empty((len(self._query_scales), row_count), np.float32)
        for codes, scales in self._iter_vectors(shard_index):
            _multiply_codes(
                codes.ravel(), scales, self._query_codes, self._query_scales, scores.ravel()[start:], row_count
            )
            start += len(scales)
        return scores

    def _iter_vectors(self, shard_index: int) -> Iterator[QuantizedVectors]:
        shard, vectors = self._scorer.reader.shards[shard_index], self._scorer.vectors
        releases_pages = vectors.size > _MAX_RESIDENT_BYTES
        return vectors.iter_range(shard.first_row, shard.first_row + shard.row_count, releases_pages)

    def _prepare_hybrid(self) -> Callable[[int], F32]:
        def find_range(shard_index: int) -> tuple[F32, F32]:
            scores = self._compute_dot_products(shard_index)
            is_blank = np.concatenate([part.scales == 0 for part in self._iter_vectors(shard_index)])
            scores[:, is_blank] = np.nan
            return np.fmin.reduce(scores, axis=1), np.fmax.reduce(scores, axis=1)

        minima, maxima = zip(*self._map_shards(find_range), strict=True)
        minimum, maximum = (np.nan_to_num(bound)[:, None] for bound in (np.fmin.reduce(minima), np.fmax.reduce(maxima)))
        dense_weights = _invert_nonzero(maximum - minimum) / 2
        top_one = TopKSearch(self._scorer.bm25, self._terms, 1)
        top_one.search_shards(self._shards)
        best, bm25_weights = top_one.get_matches(), np.zeros(len(minimum), np.float32)
        bm25_weights[best.sizes > 0] = 0.5 / best.scores

        def score_shard(shard_index: int) -> F32:
            scores = (self._compute_dot_products(shard_index).clip(minimum, maximum) - minimum) * dense_weights
            shard = ShardSet([self._scorer.reader.shards[shard_index]], first_row=0)
            for matches in iter_matches_above(self._scorer.bm25, self._terms, shard, 0):
                queries = np.repeat(np.arange(len(scores)), matches.sizes)
                scores[queries, matches.rows] += matches.scores * bm25_weights[queries]
            return scores

        return score_shard


def _invert_nonzero(values: F32) -> F32:
    return np.divide(1, values, out=np.zeros_like(values), where=values > 0)


def _apply_row_filter(scores: F32, row_filter: RowFilter, first_row: int) -> None:
    """Set the score of each rejected row to −∞."""
    if len(row_filter.accept_bitset):
        bit, row_count = first_row % 8, scores.shape[1]
        bits = np.unpackbits(row_filter.accept_bitset[first_row // 8 :], count=bit + row_count, bitorder="little")
        scores[:, bits[bit:] == 0] = -np.inf
    for query, (start, stop) in enumerate(np.maximum(row_filter.excluded_ranges - first_row, 0).reshape(-1, 2)):
        scores[query, start:stop] = -np.inf


def _select_top_k(scores: F32, k: int) -> I64:
    """Return the ascending positions of the k highest finite scores, with those that tie with the last."""
    threshold = np.partition(scores, -k)[-k] if k < len(scores) else -np.inf
    return np.flatnonzero(scores >= max(threshold, np.finfo(np.float32).min))


@kernel
def _multiply_codes(codes: I8, scales: F32, query_codes: I16, query_scales: F32, scores: F32, stride: int) -> None:
    """Integer sums are exact, so a score depends on neither the batch nor the processor."""
    dimensions = len(query_codes) // len(query_scales)
    for row in range(len(scales)):
        row_codes = codes[row * dimensions :]
        for query in range(len(query_scales)):
            weights = query_codes[query * dimensions :]
            # Truncating each sum to int32 lets LLVM use 16-bit multiply-add instructions.
            total: Any = np.int32(0)
            for i in range(dimensions):
                total = np.int32(total + np.int32(row_codes[i]) * np.int32(weights[i]))
            scores[query * stride + row] = np.float32(total) * scales[row] * query_scales[query]
