"""Plans one query in one shard for MaxScore: its terms, their upper bounds, and which lists are worth accumulating."""

from typing import NamedTuple

import numpy as np

from streamidx.kernels.jit import inline
from streamidx.kernels.record_table import get_record
from streamidx.kernels.types import F64, I64, U32, int64, uint64
from streamidx.postings.encoding import PostingList
from streamidx.search.queries import QueryBatch
from streamidx.search.schedule import OpenLists
from streamidx.search.scorer import Scorer, bound_terms

# The cost model. Its unit is the time to accumulate one sparse posting.
_DENSE_ROWS_PER_POSTING = 20  # in a dense scan that runs anyway
_POSTINGS_PER_LOOKUP = 6
# The fraction of the threshold that the non-essential lists may add up to, by the cost of the first of them.
# A higher one skips more postings, and leaves more candidates to look up.
_SKIP_FRACTION_IF_CHEAP, _SKIP_FRACTION_IF_COSTLY = 0.65, 0.95
# The pass that estimates a first threshold reads about one posting for this many rows.
_SAMPLE_RATIO = 64


class Plan(NamedTuple):
    """The terms of one query that one shard contains, rarest first."""

    lists: U32  # positions in `OpenLists.table`
    weights: F64
    suffix_upper_bounds: F64  # the most that this term and all later ones add to a score; 0 after the last


def allocate_plan(term_count: int) -> Plan:
    return Plan(np.empty(term_count, np.uint32), np.empty(term_count), np.empty(term_count + 1))


@inline
def plan_query(scorer: Scorer, queries: QueryBatch, query: int, lists: OpenLists, shard: int, plan: Plan) -> int:
    """Fill the plan, and return its term count."""
    first_list, size, bounds = uint64(shard * len(queries.term_ids)), uint64(0), plan.suffix_upper_bounds
    for entry in range(uint64(queries.offsets[query]), uint64(queries.offsets[query + 1])):
        position, weight = first_list + queries.terms[entry], queries.weights[entry]
        plan.lists[size], plan.weights[size], bounds[size] = position, weight, queries.upper_bounds[entry]
        size += uint64((weight > 0) & (lists.max_impacts[position] > 0))
    sum_of_bounds = sum_of_squares = bounds[size] = 0.0
    for i in range(int64(size)):
        term = size - uint64(i + 1)
        sum_of_bounds += min(bounds[term], plan.weights[term] * lists.max_impacts[plan.lists[term]])
        sum_of_squares += bounds[term] * bounds[term]
        bounds[term] = bound_terms(scorer, sum_of_bounds, sum_of_squares)
    return int64(size)


@inline
def get_planned_list(plan: Plan, list_table: I64, term: int) -> PostingList:
    return get_record(list_table, plan.lists[uint64(term)], PostingList)


@inline
def count_essential_terms(
    plan: Plan, list_table: I64, term_count: int, row_count: int, k: int, threshold: float
) -> int:
    """Return the length of the plan's prefix to accumulate. The rest add less than the threshold to any row."""
    total_cost, has_dense = int64(0), False
    for term in range(term_count):
        posting_list = get_planned_list(plan, list_table, term)
        cost = posting_list.length
        if posting_list.is_dense:
            cost = row_count // _DENSE_ROWS_PER_POSTING if has_dense else row_count
        fraction = _SKIP_FRACTION_IF_COSTLY if cost > 2 * total_cost else _SKIP_FRACTION_IF_CHEAP
        # There are at least k candidates to look up.
        if plan.suffix_upper_bounds[term] < threshold * fraction and cost > k * _POSTINGS_PER_LOOKUP:
            return term
        total_cost, has_dense = total_cost + cost, has_dense or posting_list.is_dense != 0
    return term_count


@inline
def count_sampled_terms(plan: Plan, list_table: I64, term_count: int, row_count: int, k: int) -> int:
    """Return the length of a prefix that is cheap and has at least k postings, or 0 if there is none."""
    posting_count = 0
    for term in range(term_count if k * _SAMPLE_RATIO <= row_count else 0):
        posting_list = get_planned_list(plan, list_table, term)
        is_too_long = posting_count >= 2 * k and (posting_count + posting_list.length) * _SAMPLE_RATIO > row_count
        if posting_list.is_dense or is_too_long:
            return term if posting_count >= k else 0
        posting_count += posting_list.length
    return 0
