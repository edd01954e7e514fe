"""Runs the matcher over the shards of one snapshot. It starts no threads."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from streamidx.concurrency import cached_property
from streamidx.kernels.jit import inline, kernel
from streamidx.kernels.record_table import RecordTable, get_record
from streamidx.kernels.types import F64, I64, U8, U32, Bools, int64, uint64
from streamidx.postings.encoding import MAX_ROWS
from streamidx.postings.lists import ShardView, get_list_data, look_up_counts, open_posting_list, read_block
from streamidx.reader.index_reader import IndexReader
from streamidx.search.collector import Collector, get_threshold, insert_top_k, make_key
from streamidx.search.match_compiler import AnalyzedLeaves, MatchBatch
from streamidx.search.matcher import (
    MatchScratch,
    MatchShards,
    Programs,
    allocate_match_scratch,
    begin_shard,
    count_occurrences,
    count_rows,
    list_rows,
    match_rows,
)
from streamidx.search.phrases import ShardPositions
from streamidx.search.queries import QueryBatch
from streamidx.search.row_filter import ALL_ROWS
from streamidx.search.scorer import Scorer, compute_impact, get_exact_scale, prepare_shard
from streamidx.search.top_k import Matches, ShardSet, sort_matches

_NO_POSITIONS = np.empty(0, np.int64)
# A row is pruned only below this fraction of the threshold, which covers the rounding of scores to float32.
_THRESHOLD_MARGIN = 1 - 1e-5


class MatchRunner:
    """Thread-safe. `shards` in a method is a range of shard indices."""

    def __init__(self, reader: IndexReader, shards: ShardSet, columns: tuple[str, ...]) -> None:
        self._reader, self._shards, self._columns = reader, shards, columns
        self._scratch_pool: list[MatchScratch] = []

    def match_shard(self, expression: MatchBatch, shard_index: int) -> Bools:
        """Return whether each row of a shard matches a single expression."""
        tables = self._get_tables(range(shard_index, shard_index + 1), expression.leaves.needs_positions)
        with self._acquire_scratch() as scratch:
            count_rows(tables, expression.programs, ALL_ROWS, scratch, np.zeros(1, np.int64))
            row_count = self._reader.shards[shard_index].row_count
            return np.unpackbits(scratch.stack.view(np.uint8), count=row_count, bitorder="little").view(np.bool_)

    def count_rows(self, expressions: MatchBatch, accept_bitset: U8, shards: range) -> I64:
        tables = self._get_tables(shards, expressions.leaves.needs_positions)
        counts = np.zeros(len(expressions.trees), np.int64)
        with self._acquire_scratch() as scratch:
            count_rows(tables, expressions.programs, accept_bitset, scratch, counts)
        return counts

    def count_occurrences(self, phrases: AnalyzedLeaves, shards: range) -> I64:
        """Return a matrix of two rows: each phrase's document count and occurrence count."""
        counts = np.zeros((2, len(phrases.leaves)), np.int64)
        with self._acquire_scratch() as scratch:
            count_occurrences(self._get_tables(shards, True), phrases.table, scratch, *counts)
        return counts

    def collect_top_k(
        self,
        expressions: MatchBatch,
        accept_bitset: U8,
        scorer: Scorer,
        queries: QueryBatch,
        collector: Collector,
        shards: range,
    ) -> None:
        tables, scores = self._get_tables(shards, expressions.leaves.needs_positions), np.zeros(MAX_ROWS)
        with self._acquire_scratch() as scratch:
            programs, rows = expressions.programs, np.empty(MAX_ROWS, np.uint32)
            _collect_top_k(tables, programs, accept_bitset, scorer, queries, scratch, rows, scores, collector)

    def _get_tables(self, shards: range, needs_positions: bool) -> MatchShards:
        if not shards:
            return MatchShards(0, _NO_POSITIONS, _NO_POSITIONS)
        positions = _NO_POSITIONS
        if needs_positions:
            positions = self._positions.table.reshape(self._shards.size, -1)[shards.start : shards.stop].ravel()
        return MatchShards(len(shards), self._shards.get_table(shards.start, shards.stop), positions)

    @cached_property
    def _positions(self) -> RecordTable:
        column_ids = {name: column_id for column_id, name in enumerate(self._columns)}
        for shard in self._reader.shards:
            shard.prefetch_positions_footer()
        return RecordTable(
            [
                ShardPositions(
                    shard.positions_view, np.array([column_ids.get(name, -1) for name in shard.positions.column_names])
                )
                for shard in self._reader.shards
                if shard.positions
            ]
        )

    @contextmanager
    def _acquire_scratch(self) -> Iterator[MatchScratch]:
        try:
            scratch = self._scratch_pool.pop()
        except IndexError:
            sizes = [shard.positions.position_count for shard in self._reader.shards if shard.positions]
            scratch = allocate_match_scratch(max(sizes, default=0))
        yield scratch
        self._scratch_pool.append(scratch)


class MatchTopK:
    """The counterpart of TopKSearch for queries with an expression each. A match may score 0."""

    def __init__(
        self,
        runner: MatchRunner,
        expressions: MatchBatch,
        scorer: Scorer,
        queries: QueryBatch,
        k: int,
        accept_bitset: U8,
    ) -> None:
        self._collector = Collector(k, 0.0, np.zeros(queries.size * k, np.uint64), np.zeros(queries.size, np.int64))
        self._collect = functools.partial(
            runner.collect_top_k, expressions, accept_bitset, scorer, queries, self._collector
        )

    def search_shards(self, _: ShardSet, positions: range) -> None:
        self._collect(positions)

    def get_matches(self) -> Matches:
        return sort_matches(self._collector)


@kernel
def _collect_top_k(
    shards: MatchShards,
    programs: Programs,
    accept_bitset: U8,
    scorer: Scorer,
    queries: QueryBatch,
    scratch: MatchScratch,
    row_buffer: U32,
    scores: F64,
    collector: Collector,
) -> None:
    for shard_index in range(shards.count):
        accepted_count, is_prepared = begin_shard(shards, shard_index, accept_bitset, scratch), False
        for query in range(len(collector.sizes) if accepted_count else 0):
            if match_rows(shards, shard_index, programs, query, accepted_count, scratch) == 0:
                continue
            shard = get_record(shards.views, shard_index, ShardView)
            if not is_prepared:
                prepare_shard(scorer, shard)
                is_prepared = True
            rows = row_buffer[: list_rows(scratch.stack[: (shard.row_count + 63) >> 6], row_buffer)]
            threshold = get_threshold(collector, query)
            for row in rows[: _score_rows(shard, scorer, queries, query, threshold, rows, scratch, scores)]:
                score = np.float32(scores[row] * get_exact_scale(scorer, shard, row))
                key = make_key(score, shard.first_row + row)
                if key > collector.keys[query * collector.k]:
                    insert_top_k(collector, query, key)


@inline
def _score_rows(
    shard: ShardView,
    scorer: Scorer,
    queries: QueryBatch,
    query: int,
    threshold: float,
    rows: U32,
    scratch: MatchScratch,
    scores: F64,
) -> int:
    """Score the rows that may reach `threshold`, move them to the start of `rows`, and return their count.

    Sum in the query's term order, as MaxScore does, so that the two give the same scores.
    """
    data, min_score = get_list_data(shard), threshold * _THRESHOLD_MARGIN
    for upper_bound in queries.upper_bounds[queries.offsets[query] : queries.offsets[query + 1]]:
        min_score -= upper_bound
    for row in rows:
        scores[row] = 0.0
    for entry in range(queries.offsets[query], queries.offsets[query + 1]):
        if min_score > 0:
            rows = rows[: _prune_rows(shard, scorer, scores, min_score, rows)]
            if len(rows) == 0:
                break
        min_score += queries.upper_bounds[entry]
        posting_list, _ = open_posting_list(shard, queries.term_ids[queries.terms[entry]])
        if posting_list.length == 0 or queries.weights[entry] <= 0:
            continue
        scored_rows = rows
        # A prefix has many short lists, and visiting every match for each would be quadratic.
        if not posting_list.is_dense and 2 * posting_list.length < len(rows):
            posting_rows, _counts = read_block(data, posting_list, int64(0), posting_list.length, scratch.block_buffer)
            scored_rows = scratch.rows[: len(posting_rows)]
            for i in range(len(posting_rows)):
                scored_rows[i] = posting_rows[i]
        look_up_counts(data, posting_list, scored_rows, scratch.lookup_buffer, scratch.counts)
        for i, row in enumerate(scored_rows):
            scores[row] += queries.weights[entry] * compute_impact(
                scorer, int64(scratch.counts[i]), shard.row_lengths, row
            )
    return len(rows)


@inline
def _prune_rows(shard: ShardView, scorer: Scorer, scores: F64, min_score: float, rows: U32) -> int:
    """Keep, in place, the rows whose partial score is at least `min_score`. Return their count."""
    size = uint64(0)
    for row in rows:
        rows[size] = row
        size += uint64(scores[row] * get_exact_scale(scorer, shard, row) >= min_score)
    return int64(size)
