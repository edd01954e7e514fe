"""MaxScore (Turtle and Flood, 1995), term at a time: exact top-k retrieval that skips most postings.

The threshold is a score that k rows are known to reach. For one query in one shard:

1. `plan_query` lists the query's terms that the shard contains, and bounds what each suffix of them adds to a score.
   They come ordered by df over their count in the query, so the rarest are first.
2. `count_essential_terms` splits them. A row that is only in non-essential lists cannot reach the threshold.
3. `_collect_candidates` adds the essential lists into per-row accumulators. Rows that the non-essential lists could
   still lift to the threshold become candidates.
4. `_score_non_essential` looks the candidates up in the other lists, pruning after each.
5. `_collect_exact_scores` scores the survivors again in float64 and passes them to the collector.

Until the collector has k hits there is no threshold, so steps 3 and 4 first run on the rarest lists alone, and only
the threshold of that sample is kept. With k = 0 the threshold stays at `min_score`, and every row above it is listed.

Steps 3 and 4 work in float32, so they compare against the threshold times a margin that covers the rounding.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from streamidx.kernels.intrinsics import (
    allocate_on_stack,
    count_ones,
    match_floats_at_least,
    reinterpret,
    trailing_zeros,
)
from streamidx.kernels.jit import inline, kernel, subroutine
from streamidx.kernels.record_table import get_record
from streamidx.kernels.types import F32, F64, I64, U8, U32, int64, uint64
from streamidx.postings.encoding import MAX_ROWS, PostingList
from streamidx.postings.lists import (
    ListData,
    ShardView,
    get_count_cap,
    get_dense_counts,
    get_list_data,
    get_overflow,
    look_up_counts,
    prefetch_list,
    read_block,
)
from streamidx.postings.row_lengths import RowLengths
from streamidx.search.collector import MIN_SCORE, Collector, get_threshold, insert_top_k, make_key
from streamidx.search.plan import Plan, count_essential_terms, count_sampled_terms, get_planned_list, plan_query
from streamidx.search.queries import QueryBatch
from streamidx.search.row_filter import RowFilter, ShardFilter, accepts_all, accepts_row, get_shard_filter, rejects_all
from streamidx.search.schedule import OpenLists
from streamidx.search.scorer import (
    Scorer,
    accumulate_dense,
    accumulate_sparse,
    apply_scale,
    compute_impact,
    get_exact_scale,
    match_scaled_at_least,
    weigh_postings,
)

# Rows or postings between two updates of the threshold. This many accumulators stay in the first-level cache.
_WINDOW = 2048
_LANES = 64  # floats compared at once
_WINDOW_BYTES = 4 * (_WINDOW + _LANES)
# Eight times the relative error of one float32 operation.
_ERROR_PER_TERM = 2.0**-21
_MAX_BISECTIONS = 16  # Tied scores would otherwise keep a bisection going.
# Once one row in this many has a partial score, a dense scan of all rows is faster than reading the lists again.
_DENSE_SCAN_RATIO = 12


class Scratch(NamedTuple):
    accumulators: F32  # by row; all 0 between queries
    lookup_buffer: U32
    block_buffer: U8
    # By candidate:
    rows: U32
    scores: F32
    counts: U32
    exact_scores: F64


class _Context(NamedTuple):
    """One query in one shard."""

    scorer: Scorer
    data: ListData
    lengths: RowLengths
    inverse_norms: F32
    list_table: I64
    plan: Plan
    shard_filter: ShardFilter
    k: int
    margin: float  # a row whose float32 score is below this fraction of another's has the lower exact score


def allocate_scratch() -> Scratch:
    dtypes: tuple[Any, ...] = np.float32, np.uint32, np.uint8, np.uint32, np.float32, np.uint32, np.float64
    return Scratch(*(np.zeros(MAX_ROWS + _LANES, dtype) for dtype in dtypes))


@kernel
def run_maxscore(
    shard_table: I64,
    shard_count: int,
    visits: I64,
    scorer: Scorer,
    queries: QueryBatch,
    row_filter: RowFilter,
    lists: OpenLists,
    plan: Plan,
    scratch: Scratch,
    collector: Collector,
) -> int:
    """Evaluate each visit, `query * shard_count + shard`. Return the count made: all, unless the collector fills."""
    k, match_count = collector.k, int64(0)
    for visit in range(len(visits)):
        if k == 0 and match_count + MAX_ROWS > len(collector.keys):
            return visit
        query, shard_position = divmod(visits[visit], shard_count)
        term_count = plan_query(scorer, queries, query, lists, shard_position, plan)
        threshold, margin = get_threshold(collector, query), math.exp(-(term_count + 8) * _ERROR_PER_TERM)
        if plan.suffix_upper_bounds[0] < threshold * margin:
            continue
        shard = get_record(shard_table, shard_position, ShardView)
        lengths, shard_filter = shard.row_lengths, get_shard_filter(row_filter, query, shard.first_row)
        if rejects_all(shard_filter, shard.row_count):
            continue
        data, inverse_norms = get_list_data(shard), shard.weights.inverse_norms
        context = _Context(scorer, data, lengths, inverse_norms, lists.table, plan, shard_filter, k, margin)

        # At most two passes, the sample and the full one. A loop keeps their code from being inlined twice.
        sampled_count, row_count = int64(0), shard.row_count
        if collector.sizes[query] < k:
            sampled_count = count_sampled_terms(plan, lists.table, term_count, row_count, k)
        while True:
            essential_count = sampled_count or count_essential_terms(
                plan, lists.table, term_count, row_count, k, threshold * margin
            )
            remainder = 0.0 if sampled_count else plan.suffix_upper_bounds[essential_count]
            size, threshold = _collect_candidates(context, essential_count, remainder, threshold, scratch)
            size, threshold = _score_non_essential(context, essential_count, term_count, threshold, scratch, size)
            if not sampled_count:
                break
            sampled_count = 0
        match_count = _collect_exact_scores(context, shard, term_count, scratch, size, collector, query, match_count)
    return len(visits)


@inline
def _get_list(context: _Context, term: int) -> PostingList:
    return get_planned_list(context.plan, context.list_table, term)


@inline
def _collect_candidates(
    context: _Context, essential_count: int, remainder: float, threshold: float, scratch: Scratch
) -> tuple[int, float]:
    """Keep the rows that reach the threshold with `remainder`, the bound of the non-essential lists, added.

    Return their count and the new threshold.
    """
    has_dense, posting_count = False, 0
    for term in range(essential_count):
        posting_list, weight = _get_list(context, term), context.plan.weights[term]
        prefetch_list(context.data, posting_list)
        _accumulate_overflows(context.scorer, context.data, context.lengths, posting_list, weight, scratch.accumulators)
        has_dense |= posting_list.is_dense != 0
        posting_count += posting_list.length * (term < essential_count - 1)
    is_dense_scan = has_dense or posting_count * _DENSE_SCAN_RATIO > context.data.row_count

    # The dense lists, or else the last sparse list, are left to be added while the accumulators are drained.
    for term in range(essential_count if is_dense_scan else essential_count - 1):
        posting_list, weight = _get_list(context, term), context.plan.weights[term]
        if not posting_list.is_dense:
            rows, counts = read_block(context.data, posting_list, int64(0), posting_list.length, scratch.block_buffer)
            accumulate_sparse(context.scorer, rows, counts, context.lengths, weight, scratch.accumulators)
    if is_dense_scan:
        size, threshold = _drain_by_row(context, essential_count, remainder, threshold, scratch)
    else:
        size, threshold = _drain_by_posting(context, essential_count, remainder, threshold, scratch)
    return _prune_candidates(context, remainder, threshold, scratch, size)


@inline
def _drain_by_row(
    context: _Context, essential_count: int, remainder: float, threshold: float, scratch: Scratch
) -> tuple[int, float]:
    """The dense scan: visit every row's accumulator."""
    size = pruned_size = int64(0)
    for start in range(0, context.data.row_count, _WINDOW):
        end = _drain_rows(context, start, essential_count, _get_cutoff(context, threshold, remainder), scratch, size)
        size, pruned_size, threshold = _end_window(context, remainder, threshold, scratch, size, end, pruned_size)
    return size, threshold


@inline
def _drain_by_posting(
    context: _Context, essential_count: int, remainder: float, threshold: float, scratch: Scratch
) -> tuple[int, float]:
    """Visit only the accumulators of listed rows. The last list goes first, since it is not accumulated yet."""
    size = pruned_size = int64(0)
    for term in range(essential_count - 1, -1, -1):
        posting_list = _get_list(context, term)
        pending_weight = context.plan.weights[term] if term == essential_count - 1 else 0.0
        for start in range(0, posting_list.length, _WINDOW):
            cutoff = _get_cutoff(context, threshold, remainder)
            end = _drain_postings(context, posting_list, start, pending_weight, cutoff, scratch, size)
            size, pruned_size, threshold = _end_window(context, remainder, threshold, scratch, size, end, pruned_size)
    return size, threshold


@inline
def _get_cutoff(context: _Context, threshold: float, remainder: float) -> Any:
    """Return the lowest partial score that `remainder` can lift to the threshold."""
    return np.float32(max(threshold * context.margin - remainder, MIN_SCORE))


@inline
def _end_window(
    context: _Context, remainder: float, threshold: float, scratch: Scratch, start: int, stop: int, pruned_size: int
) -> tuple[int, int, float]:
    """Filter the new candidates, and prune all of them each time that their count has doubled."""
    size = _filter_candidates(context.shard_filter, scratch, start, stop)
    if size >= max(2 * context.k + _LANES, 2 * pruned_size):
        size, threshold = _prune_candidates(context, remainder, threshold, scratch, size)
        pruned_size = max(pruned_size, size)
    return size, pruned_size, threshold


@subroutine
def _accumulate_overflows(
    scorer: Scorer, data: ListData, lengths: RowLengths, posting_list: PostingList, weight: float, accumulators: F32
) -> None:
    """Add the part of the impact that capped counts leave out."""
    for i in range(posting_list.overflow_count):
        row, count = get_overflow(data, posting_list, i)
        capped_impact = compute_impact(scorer, get_count_cap(posting_list), lengths, row)
        accumulators[row] += weight * (compute_impact(scorer, count, lengths, row) - capped_impact)


@inline
def _drain_postings(
    context: _Context, posting_list: PostingList, start: int, weight: float, cutoff: Any, scratch: Scratch, size: int
) -> int:
    """For a window of a sparse list: add it with `weight`, append the rows that reach `cutoff`, and zero them all."""
    stop, end = min(start + _WINDOW, posting_list.length), uint64(size)
    rows, counts = read_block(context.data, posting_list, start, stop, scratch.block_buffer)
    # On the stack, the scores cannot alias the lengths, so the loop that gathers those is vectorized.
    scores, accumulators = reinterpret(allocate_on_stack(_WINDOW_BYTES), np.float32), scratch.accumulators
    scores[: len(rows) + _LANES] = 0
    if weight > 0:
        weigh_postings(context.scorer, rows, counts, context.lengths, weight, scores)
    for i in range(len(rows)):
        row = rows[i]
        scores[i] = apply_scale(context.scorer, scores[i] + accumulators[row], context.inverse_norms, row)
        accumulators[row] = 0
    for block in range(0, len(rows), _LANES):
        matches = match_floats_at_least(scores, block, cutoff)
        while matches:
            i = uint64(block + trailing_zeros(matches))
            scratch.rows[end], scratch.scores[end] = rows[i], scores[i]
            end += uint64(1)
            matches &= matches - uint64(1)
    return int64(end)


@inline
def _drain_rows(context: _Context, start: int, term_count: int, cutoff: Any, scratch: Scratch, size: int) -> int:
    """For a window of rows: add the first terms' dense lists, append the rows that reach `cutoff`, and zero all."""
    scores, end = scratch.accumulators[start : min(start + _WINDOW, context.data.row_count)], uint64(size)
    for term in range(term_count):
        posting_list = _get_list(context, term)
        if posting_list.is_dense:
            counts = get_dense_counts(context.data, posting_list, start, start + len(scores))
            accumulate_dense(context.scorer, counts, context.lengths, start, context.plan.weights[term], scores)
    inverse_norms = context.inverse_norms[start:]
    for block in range(0, len(scores), _LANES):
        matches = match_scaled_at_least(context.scorer, scores, inverse_norms, block, cutoff)
        while matches:
            i = uint64(block + trailing_zeros(matches))
            scratch.rows[end] = uint64(start) + i
            scratch.scores[end] = apply_scale(context.scorer, scores[i], inverse_norms, i)
            end += uint64(1)
            matches &= matches - uint64(1)
        for lane in range(_LANES):
            scratch.accumulators[uint64(start + block + lane)] = 0
    return int64(end)


@inline
def _filter_candidates(shard_filter: ShardFilter, scratch: Scratch, start: int, stop: int) -> int:
    """Apply the filter to the candidates from `start` up to `stop`, and return the new candidate count."""
    if accepts_all(shard_filter):
        return stop
    end = uint64(start)
    for i in range(uint64(start), uint64(stop)):
        row = scratch.rows[i]
        scratch.rows[end], scratch.scores[end] = row, scratch.scores[i]
        end += uint64(accepts_row(shard_filter, row))
    return int64(end)


@inline
def _prune_candidates(
    context: _Context, remainder: float, threshold: float, scratch: Scratch, size: int
) -> tuple[int, float]:
    """Raise the threshold to what k candidates reach, and drop those that `remainder` cannot lift to it."""
    threshold = _raise_threshold(scratch.scores, size, context.k, threshold, context.plan.suffix_upper_bounds[0])
    return _drop_below(scratch.rows, scratch.scores, size, _get_cutoff(context, threshold, remainder)), threshold


@subroutine
def _raise_threshold(scores: F32, size: int, k: int, threshold: float, upper_bound: float) -> float:
    """Bisect for a lower bound on the k-th highest score. Return `threshold` if that is higher, or if k is 0."""
    if not 0 < k <= size or _count_at_least(scores, size, threshold) < k:
        return threshold
    for _ in range(_MAX_BISECTIONS):
        middle = (threshold + upper_bound) / 2
        count = _count_at_least(scores, size, middle)
        if count < k:
            upper_bound = middle
        else:
            threshold = middle
            if count <= k + k // 32:
                break
    return threshold


@inline
def _count_at_least(scores: F32, size: int, cutoff: float) -> int:
    tail_start = size & -_LANES
    tail_mask = (uint64(1) << uint64(size - tail_start)) - uint64(1)
    count = count_ones(match_floats_at_least(scores, tail_start, np.float32(cutoff)) & tail_mask)
    for start in range(0, tail_start, _LANES):
        count += count_ones(match_floats_at_least(scores, start, np.float32(cutoff)))
    return count


@subroutine
def _drop_below(rows: U32, scores: F32, size: int, cutoff: np.float32) -> int:
    end = uint64(0)
    for i in range(size):
        score = scores[i]
        rows[end], scores[end] = rows[i], score
        end += uint64(score >= cutoff)
    return int64(end)


@inline
def _score_non_essential(
    context: _Context, first_term: int, term_count: int, threshold: float, scratch: Scratch, size: int
) -> tuple[int, float]:
    for term in range(first_term, term_count):
        if size == 0:
            break
        _look_up_candidates(context, term, scratch, size)
        for i in range(size):
            contribution = _get_contribution(context, term, scratch, i)
            scratch.scores[i] += apply_scale(context.scorer, contribution, context.inverse_norms, scratch.rows[i])
        remainder = context.plan.suffix_upper_bounds[term + 1]
        size, threshold = _prune_candidates(context, remainder, threshold, scratch, size)
    return size, threshold


@inline
def _collect_exact_scores(
    context: _Context,
    shard: ShardView,
    term_count: int,
    scratch: Scratch,
    size: int,
    collector: Collector,
    query: int,
    match_count: int,
) -> int:
    """Sum in plan order, so that a score does not depend on the pruning. Return the new length of the k = 0 list."""
    for term in range(term_count if size else 0):
        _look_up_candidates(context, term, scratch, size)
        for i in range(size):
            partial = scratch.exact_scores[i] if term else 0.0
            scratch.exact_scores[i] = partial + _get_contribution(context, term, scratch, i)
    for i in range(size):
        row = scratch.rows[i]
        score = np.float32(scratch.exact_scores[i] * get_exact_scale(context.scorer, shard, row))
        if score < collector.min_score:
            continue
        if collector.k:
            insert_top_k(collector, query, make_key(score, shard.first_row + row))
        else:
            collector.keys[match_count] = make_key(score, shard.first_row + row)
            collector.sizes[query] += 1
            match_count += 1
    return match_count


@inline
def _look_up_candidates(context: _Context, term: int, scratch: Scratch, size: int) -> None:
    look_up_counts(context.data, _get_list(context, term), scratch.rows[:size], scratch.lookup_buffer, scratch.counts)


@inline
def _get_contribution(context: _Context, term: int, scratch: Scratch, i: int) -> float:
    """Return the exact weight × impact, for candidate i, of the term that was just looked up."""
    impact = compute_impact(context.scorer, int64(scratch.counts[i]), context.lengths, scratch.rows[i])
    return context.plan.weights[term] * impact
