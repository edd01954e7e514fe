"""Searches any number of queries on all cores, in bounded memory.

Queries are taken in rounds, and each round is split into slices for the threads. All slices finish one group of shards
before any starts the next, so a round reads each shard from disk once, however large the index is.
"""

import bisect
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa

from streamidx.iteration import group_by_size, map_in_order
from streamidx.kernels.sparse import compute_offsets
from streamidx.kernels.types import F32, I64, Bools
from streamidx.options import MB, Running, count_usable_cores
from streamidx.postings.reader import ShardReader
from streamidx.search.match_compiler import MatchBatch
from streamidx.search.match_runner import MatchTopK
from streamidx.search.searcher import Searcher, SearchRequest
from streamidx.search.top_k import TopKSearch

HIT_SCHEMA = pa.schema(
    {"query": pa.int64(), "rank": pa.int64(), "row": pa.int64(), "id": pa.large_string(), "score": pa.float32()}
)

# A round holds about 60 bytes for each hit, and 5 for each character.
_ROUND_HITS, _ROUND_CHARACTERS = 1 << 20, 8 << 20
# Whatever its length, a query takes about as long as this many more characters would.
_QUERY_CHARACTERS = 100
# A prefix may expand to thousands of terms, which take as much memory as this many characters.
_PREFIX_CHARACTERS = 32 << 10
# A slice is long enough for its queries to share the finding of their terms, and short enough to stop at Ctrl-C.
_SLICE_CHARACTERS = 128 << 10
_SLICES_PER_WORKER = 4
# A phrase of common words is far slower than most, so it takes more slices to balance the workers.
_EXPRESSION_SLICES_PER_WORKER = 8
# A character takes about a picosecond for each row of the index, and as long as this many more rows to analyze.
_ANALYSIS_ROWS = 10_000
# Characters times rows: with less, about half a millisecond, a thread costs more than it saves.
_MIN_SLICE_WORK = 500_000_000
# Bytes of a shard group, which the page cache is assumed to hold until every slice has visited it.
_SHARD_GROUP_BYTES = 256 * MB
# Where a round has this many hits for each document, it is faster to decode every id once.
_HITS_PER_ID = 2
# Queries of one dense scan. Their scores for a shard take 8 MB.
_DENSE_SCAN_QUERIES = 32


class HitBatch(NamedTuple):
    """The hits of consecutive queries, one query after the other."""

    first_query: int
    sizes: I64
    rows: I64
    scores: F32
    ids: pa.Array
    first_rank: int

    def to_arrow(self) -> pa.RecordBatch:
        queries = np.repeat(np.arange(len(self.sizes)) + self.first_query, self.sizes)
        ranks = np.arange(len(self.rows)) + self.first_rank - np.repeat(compute_offsets(self.sizes)[:-1], self.sizes)
        columns = [
            wrap_as_arrow(queries),
            wrap_as_arrow(ranks),
            wrap_as_arrow(self.rows),
            self.ids,
            wrap_as_arrow(self.scores),
        ]
        return pa.RecordBatch.from_arrays(columns, schema=HIT_SCHEMA)


class MatchQuery(NamedTuple):
    """A query with an expression of its own. In one batch, either all or none have a text."""

    text: str | None
    expression: str


def iter_hit_batches(
    searcher: Searcher,
    queries: Iterable[str | MatchQuery],
    request: SearchRequest,
    workers: int | None = None,
) -> Iterator[HitBatch]:
    """The hits of all the queries, in order."""
    workers = Running(workers=workers).workers or count_usable_cores()
    first_query = 0
    document_count, all_ids = searcher.reader.document_count, None
    with ThreadPoolExecutor(workers) as pool:
        for round_queries in group_by_size(
            queries, _estimate_cost, _ROUND_CHARACTERS, max(workers, _ROUND_HITS // request.k)
        ):
            has_expressions = isinstance(round_queries[0], MatchQuery)
            shard_groups = group_shards(searcher.reader.shards, _SHARD_GROUP_BYTES, has_expressions)
            costs = [0, *itertools.accumulate(map(_estimate_cost, round_queries))]
            if all_ids is None and len(round_queries) * request.k >= document_count * _HITS_PER_ID:
                all_ids = searcher.reader.documents.read_ids(np.arange(document_count))
            if request.dense_scorer and (not has_expressions or cast(MatchQuery, round_queries[0]).text is not None):
                search_group = functools.partial(_search_dense_group, searcher, round_queries, first_query, request)
                starts = range(0, len(round_queries), _DENSE_SCAN_QUERIES)
                yield from map_in_order(pool, search_group, starts, 2 * workers)
                first_query += len(round_queries)
                continue
            slices_per_worker = _EXPRESSION_SLICES_PER_WORKER if has_expressions else _SLICES_PER_WORKER
            bounds = compute_slice_bounds(costs, document_count, workers, slices_per_worker)
            slices = [
                _search_slice(searcher, round_queries[start:stop], first_query + start, request, shard_groups, all_ids)
                for start, stop in itertools.pairwise(bounds)
            ]
            for _ in shard_groups:
                steps = pool.map(next, slices) if len(slices) > 1 else map(next, slices)
                yield from (hits for hits in steps if hits is not None)
            first_query += len(round_queries)


def group_shards(shards: Sequence[ShardReader], max_bytes: int, with_positions: bool) -> list[range]:
    sizes = [shard.size + (shard.positions.file.size if with_positions and shard.positions else 0) for shard in shards]
    groups = group_by_size(range(len(shards)), sizes.__getitem__, max_bytes)
    return [range(group[0], group[-1] + 1) for group in groups] or [range(0)]


def _estimate_cost(query: str | MatchQuery) -> int:
    if isinstance(query, str):
        return len(query) + _QUERY_CHARACTERS
    return len(query.text or "") + estimate_expression_cost(query.expression)


def estimate_expression_cost(expression: str) -> int:
    return len(expression) + _QUERY_CHARACTERS + _PREFIX_CHARACTERS * expression.count("*")


def compute_slice_bounds(
    costs: list[int], document_count: int, workers: int, max_slices_per_worker: int = _SLICES_PER_WORKER
) -> list[int]:
    max_useful_slices = costs[-1] * (document_count + _ANALYSIS_ROWS) // _MIN_SLICE_WORK
    # Several slices for each worker even out their times, but only long ones make up for the overhead.
    slices_per_worker = min(max_slices_per_worker, 1 + max_useful_slices // (8 * workers))
    slices = max(
        1, min(max_useful_slices, workers * max(slices_per_worker, -(-costs[-1] // (workers * _SLICE_CHARACTERS))))
    )
    return sorted({bisect.bisect_left(costs, costs[-1] * i // slices) for i in range(slices + 1)})


def _search_slice(
    searcher: Searcher,
    queries: list[Any],
    first_query: int,
    request: SearchRequest,
    shard_groups: list[range],
    all_ids: pa.Array | None,
) -> Iterator[HitBatch | None]:
    """Each step searches one group of shards, and the last yields the hits."""
    top_k = _start_search(searcher, queries, request)
    for shard_group in shard_groups[:-1]:
        top_k.search_shards(searcher.shards, shard_group)
        yield None
    top_k.search_shards(searcher.shards, shard_groups[-1])
    sizes, rows, scores = request.finish_matches(top_k.get_matches())
    del top_k
    ids = searcher.reader.documents.read_ids(rows) if all_ids is None else all_ids.take(wrap_as_arrow(rows))
    yield HitBatch(first_query, sizes, rows, scores, ids, request.offset + 1)


def _search_dense_group(
    searcher: Searcher, queries: list[Any], first_query: int, request: SearchRequest, start: int
) -> HitBatch:
    """Scan the vectors once for the group of `queries` that begins at `start`."""
    assert request.dense_scorer is not None
    texts, match_shard = queries[start : start + _DENSE_SCAN_QUERIES], None
    if isinstance(texts[0], MatchQuery):
        match_shard = functools.partial(_match_shard, searcher, [searcher.parse_match(q.expression) for q in texts])
        texts = [query.text for query in texts]
    vectors, terms = request.dense_scorer.encode_queries(texts), searcher.make_text_queries(texts, request.scorer)
    scan = request.dense_scorer.create_scan(searcher.shards, vectors, terms, workers=1)
    sizes, rows, scores = request.finish_matches(scan.find_top_k(request.k, request.row_filter, match_shard))
    ids = searcher.reader.documents.read_ids(rows)
    return HitBatch(first_query + start, sizes, rows, scores, ids, request.offset + 1)


def _match_shard(searcher: Searcher, expressions: list[MatchBatch], shard_index: int) -> Bools:
    return np.stack([searcher.runner.match_shard(expression, shard_index) for expression in expressions])


def _start_search(searcher: Searcher, queries: list[Any], request: SearchRequest) -> TopKSearch | MatchTopK:
    scorer, row_filter = request.scorer, request.row_filter
    if not isinstance(queries[0], MatchQuery):
        return TopKSearch(scorer, searcher.make_text_queries(queries, scorer), request.k, 0, row_filter)
    texts, expressions = zip(*queries, strict=True)
    batch = searcher.compiler.compile_expressions(expressions)
    ranked = batch.make_queries(scorer) if texts[0] is None else searcher.make_text_queries(texts, scorer)
    return MatchTopK(searcher.runner, batch, scorer, ranked, request.k, row_filter.accept_bitset)


def wrap_as_arrow(values: np.ndarray, is_valid: Bools | None = None) -> pa.Array:
    """pa.array would import pandas."""
    validity = None if is_valid is None else pa.py_buffer(np.packbits(is_valid, bitorder="little"))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [validity, pa.py_buffer(values)])
