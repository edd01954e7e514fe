"""Opens the posting lists of a query batch in some shards, and orders the visits of queries to shards."""

from typing import NamedTuple

import numpy as np

from streamidx.kernels.jit import inline, kernel
from streamidx.kernels.record_table import get_record
from streamidx.kernels.types import F32, I64, U8, uint64
from streamidx.postings.encoding import MIN_LONG_LIST, PostingList
from streamidx.postings.lists import MAX_WAITS, ShardView, fetch_listed_norms, request_term_index, try_open_posting_list
from streamidx.search.queries import QueryBatch
from streamidx.search.scorer import Scorer, bound_impact, prefetch_shard, prepare_shard

# Shards that are scheduled at once. The work grows with the square of their number.
MAX_SCHEDULED_SHARDS = 64
_ROUNDS = 4
_WORDS_PER_LIST = len(PostingList._fields)


class OpenLists(NamedTuple):
    """An entry for each shard and term: all the terms for the first shard, then all for the next."""

    table: I64  # of PostingList records
    max_impacts: F32  # from `bound_impact`; 0 if and only if the list cannot score


class Schedule(NamedTuple):
    lists: OpenLists
    visits: I64  # each is `query * shard_count + shard`
    upper_bounds: F32  # scratch, by shard
    rounds: U8  # scratch, by visit


def allocate_schedule(shard_count: int, term_count: int, query_count: int) -> Schedule:
    list_count, visit_count = shard_count * term_count, shard_count * query_count
    lists = OpenLists(np.empty(list_count * _WORDS_PER_LIST, np.int64), np.empty(list_count, np.float32))
    visits, rounds = np.empty(visit_count, np.int64), np.empty(visit_count, np.uint8)
    return Schedule(lists, visits, np.empty(shard_count, np.float32), rounds)


@kernel
def schedule_visits(shard_table: I64, shard_count: int, scorer: Scorer, queries: QueryBatch, out: Schedule) -> int:
    """Open the lists, write the visits to make in order, and return their count."""
    _open_lists(shard_table, shard_count, scorer, queries.term_ids, out.lists)
    rounds = out.rounds[: shard_count * (len(queries.offsets) - 1)]
    return _order_visits(queries, out.lists, out.upper_bounds[:shard_count], rounds, out.visits)


@inline
def _open_lists(shard_table: I64, shard_count: int, scorer: Scorer, term_ids: I64, out: OpenLists) -> None:
    # Each round waits for the reads that the one before started in all shards. Verified lists open in the first.
    for max_waits in range(MAX_WAITS + 1):
        is_pending = False
        for position in range(shard_count):
            shard = get_record(shard_table, position, ShardView)
            if max_waits == 0:
                request_term_index(shard)
            if _try_open_lists(shard, position * len(term_ids), scorer, term_ids, max_waits, out):
                is_pending = True
                if max_waits == MAX_WAITS - 1:  # Only a long list takes the last wait.
                    prefetch_shard(scorer, shard)
        if not is_pending:
            break
    for may_wait in (False, True):
        is_ready = True
        for position in range(shard_count):
            shard = get_record(shard_table, position, ShardView)
            is_ready &= _fetch_norms(shard, scorer, out, position * len(term_ids), len(term_ids), may_wait)
        if is_ready:
            break


@inline
def _try_open_lists(
    shard: ShardView, first_entry: int, scorer: Scorer, term_ids: I64, max_waits: int, out: OpenLists
) -> bool:
    """Return whether any list of the shard is still pending."""
    is_pending = False
    for entry, term_id in enumerate(term_ids, first_entry):
        if max_waits and get_record(out.table, entry, PostingList).length >= 0:
            continue
        posting_list, bounds = try_open_posting_list(shard, term_id, max_waits)
        is_pending |= posting_list.length < 0
        out.max_impacts[entry] = bound_impact(scorer, bounds) if posting_list.length > 0 else 0
        for word in range(_WORDS_PER_LIST):
            out.table[entry * _WORDS_PER_LIST + word] = posting_list[word]
    return is_pending


@inline
def _fetch_norms(
    shard: ShardView, scorer: Scorer, lists: OpenLists, first_entry: int, entry_count: int, may_wait: bool
) -> bool:
    """Norms are most of what a query reads, so a shard with few postings to score fetches only those rows'."""
    entries, posting_count, is_ready = range(first_entry, first_entry + entry_count), 0, True
    for entry in entries:
        posting_count += get_record(lists.table, entry, PostingList).length
        if posting_count >= MIN_LONG_LIST:
            return prepare_shard(scorer, shard, may_wait)
    for entry in entries:
        posting_list = get_record(lists.table, entry, PostingList)
        if posting_list.length:
            is_ready &= fetch_listed_norms(shard, posting_list, scorer.is_bm25, may_wait)
    return is_ready


@inline
def _order_visits(queries: QueryBatch, lists: OpenLists, upper_bounds: F32, rounds: U8, visits: I64) -> int:
    """Good hits that come early raise the threshold, so a query first visits the shards with its highest upper bounds.

    That is done in a few rounds, and within a round shard by shard, to keep a shard in the cache.
    """
    shard_count, visit_count = len(upper_bounds), 0
    for query in range(len(queries.offsets) - 1):
        for shard in range(shard_count):
            max_impacts, bound = lists.max_impacts[shard * len(queries.term_ids) :], 0.0
            for entry in range(uint64(queries.offsets[query]), uint64(queries.offsets[query + 1])):
                bound += min(queries.upper_bounds[entry], queries.weights[entry] * max_impacts[queries.terms[entry]])
            upper_bounds[shard] = bound
        for shard in range(shard_count):
            rank = 0
            for other in range(shard_count):
                rank += upper_bounds[other] > upper_bounds[shard]
            # The rounds take 1, 2, 5 and all other shards. A shard without a query term is in none.
            round_number = (rank >= 1) + (rank >= 3) + (rank >= 8) if upper_bounds[shard] > 0 else _ROUNDS
            rounds[query * shard_count + shard] = round_number
    for round_number in range(_ROUNDS):
        for shard in range(shard_count):
            for visit in range(shard, len(rounds), shard_count):
                if rounds[visit] == round_number:
                    visits[visit_count] = visit
                    visit_count += 1
    return visit_count
