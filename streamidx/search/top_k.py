"""Runs MaxScore over shards. It needs neither the vocabulary nor the stored fields, and starts no threads."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from streamidx.kernels.record_table import RecordTable
from streamidx.kernels.types import F32, I64
from streamidx.postings.encoding import MAX_ROWS
from streamidx.postings.reader import ShardReader
from streamidx.search.collector import MIN_SCORE, Collector, split_keys
from streamidx.search.exhaustive import is_exhaustive_faster, search_exhaustively
from streamidx.search.maxscore import Scratch, allocate_scratch, run_maxscore
from streamidx.search.plan import allocate_plan
from streamidx.search.queries import QueryBatch
from streamidx.search.row_filter import NO_FILTER, RowFilter
from streamidx.search.schedule import MAX_SCHEDULED_SHARDS, OpenLists, allocate_schedule, schedule_visits
from streamidx.search.scorer import Scorer

# Matches that `iter_matches_above` yields at once: 2 MB of keys.
_MAX_MATCHES = 4 * MAX_ROWS
# Posting lists that are open at once: about 8 MB.
_MAX_OPEN_LISTS = 1 << 17

_scratch_pool: list[Scratch] = []


class Matches(NamedTuple):
    """Each query's hits, one query after the other."""

    sizes: I64
    rows: I64
    scores: F32


class ShardSet:
    """Some shards as a table of ShardView records. `first_row`, if given, renumbers the rows of a single shard."""

    def __init__(self, shards: Sequence[ShardReader], first_row: int | None = None) -> None:
        for shard in shards:
            shard.prefetch_footers()
        views = [shard.view if first_row is None else shard.view._replace(first_row=first_row) for shard in shards]
        self.readers, self._views, self.size = shards, RecordTable(views), len(shards)
        self.table = self._views.table

    def get_table(self, start: int, stop: int) -> I64:
        return self.table.reshape(self.size, -1)[start:stop].ravel()


class TopKSearch:
    """The k best rows of each query among all the shards that it visits. It holds 8 bytes for each hit."""

    def __init__(
        self, scorer: Scorer, queries: QueryBatch, k: int, min_score: float = 0, row_filter: RowFilter = NO_FILTER
    ) -> None:
        self._scorer, self._queries, self._row_filter = scorer, queries, row_filter
        self._collector = make_collector(queries, max(1, min(k, scorer.scheme.document_count)), min_score)

    def search_shards(self, shards: ShardSet, positions: range | None = None) -> None:
        """Search some of the shards, by default all. Each may be visited once, in any order."""
        positions = range(shards.size) if positions is None else positions
        scorer, queries = self._scorer, self._queries
        if all(is_exhaustive_faster(queries, shards.readers[position]) for position in positions):
            for position in positions:
                search_exhaustively(shards.readers[position], scorer, queries, self._row_filter, self._collector)
            return
        plan = allocate_plan(len(queries.term_ids))
        step = max(1, min(_MAX_OPEN_LISTS // (len(queries.term_ids) + queries.size + 1), MAX_SCHEDULED_SHARDS))
        for start in positions[::step]:
            count = min(step, positions.stop - start)
            table = shards.get_table(start, start + count)
            lists, visits = _make_schedule(table, count, scorer, queries)
            with _acquire_scratch() as scratch:
                run_maxscore(
                    table, count, visits, scorer, queries, self._row_filter, lists, plan, scratch, self._collector
                )

    def get_matches(self) -> Matches:
        return sort_matches(self._collector)


def sort_matches(collector: Collector) -> Matches:
    """Return each query's hits by descending score, and equal scores by row."""
    keys = np.sort(collector.keys.reshape(-1, collector.k))[:, ::-1]
    return Matches(collector.sizes, *split_keys(keys[keys != 0]))


def iter_matches_above(
    scorer: Scorer, queries: QueryBatch, shard: ShardSet, min_score: float, row_filter: RowFilter = NO_FILTER
) -> Iterator[Matches]:
    """Yield every row of a single shard that reaches `min_score`, in bounded batches. A query's rows are unordered."""
    assert shard.size == 1
    table = shard.get_table(0, 1)
    (lists, visits), plan = _make_schedule(table, 1, scorer, queries), allocate_plan(len(queries.term_ids))
    while len(visits):
        collector = make_collector(queries, 0, min_score)
        with _acquire_scratch() as scratch:
            visit_count = run_maxscore(table, 1, visits, scorer, queries, row_filter, lists, plan, scratch, collector)
        visits = visits[visit_count:]
        yield Matches(collector.sizes, *split_keys(collector.keys[: collector.sizes.sum()]))


def make_collector(queries: QueryBatch, k: int, min_score: float) -> Collector:
    # Scores are float32, so a pair whose score is displayed as `min_score` reaches it.
    rounded_min_score = max(float(np.float32(min_score)), MIN_SCORE)
    keys = np.zeros(queries.size * k, np.uint64) if k else np.empty(_MAX_MATCHES, np.uint64)
    return Collector(k, rounded_min_score, keys, np.zeros(queries.size, np.int64))


def _make_schedule(table: I64, shard_count: int, scorer: Scorer, queries: QueryBatch) -> tuple[OpenLists, I64]:
    schedule = allocate_schedule(shard_count, len(queries.term_ids), queries.size)
    return schedule.lists, schedule.visits[: schedule_visits(table, shard_count, scorer, queries, schedule)]


@contextmanager
def _acquire_scratch() -> Iterator[Scratch]:
    """An error may leave accumulators nonzero, so the scratch returns to the pool only on success."""
    try:
        scratch = _scratch_pool.pop()
    except IndexError:
        scratch = allocate_scratch()
    yield scratch
    _scratch_pool.append(scratch)
