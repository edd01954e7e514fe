"""Cosine and BM25 in one form: score = the row's scale × Σ (the query term's weight × its impact in the row).

| | weight | impact | scale |
| cosine | the query's unit vector × idf | tf | 1 / the row's norm |
| BM25 | the count in the query × idf | count / (count + base + slope × length) | 1 |

No other module distinguishes the two.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from streamidx.kernels.intrinsics import allocate_on_stack, match_floats_at_least, match_products_at_least, reinterpret
from streamidx.kernels.jit import inline, kernel, subroutine
from streamidx.kernels.types import F32, U8, U16, int64, uint64
from streamidx.options import Ranking
from streamidx.postings.encoding import MAX_COUNT_CAP
from streamidx.postings.lists import DenseCounts, ListBounds, ShardView, fetch_norms, request_scoring_data
from streamidx.postings.row_lengths import RowLengths, get_length
from streamidx.postings.weights import get_exact_inverse_norm
from streamidx.reader.index_reader import IndexReader
from streamidx.weighting import BINARY, LOG, WeightingScheme, compute_idf, compute_unscaled_tf

# Keeps a count of 0 from giving 0/0 where k1 is 0, and changes no other impact.
_MIN_BASE = 1e-30
# The bound of a short list, which stores none. It is finite, so that a weight of 0 still gives 0.
_UNBOUNDED = float(np.finfo(np.float32).max)
_UNROLL = 4  # postings in one iteration
_IMPACT_BUFFER_BYTES = 1024  # stays in the first-level cache


class Scorer(NamedTuple):
    is_bm25: bool
    scheme: WeightingScheme
    base: float  # k1 × (1 − b)
    slope: float  # k1 × b / the mean length
    tfs: F32  # the cosine's impact for each capped count


def make_scorer(reader: IndexReader, ranking: Ranking) -> Scorer:
    total_length = sum(shard.postings.total_length for shard in reader.shards)
    scorer = Scorer(
        is_bm25=ranking.scoring != "cosine",
        scheme=reader.scheme,
        base=max(ranking.k1 * (1 - ranking.b), _MIN_BASE),
        slope=ranking.k1 * ranking.b * reader.document_count / max(total_length, 1),
        tfs=np.zeros(MAX_COUNT_CAP + 1, np.float32),
    )
    _tabulate_tfs(reader.scheme, scorer.tfs)
    return scorer


@kernel
def _tabulate_tfs(scheme: WeightingScheme, tfs: F32) -> None:
    for count in range(1, len(tfs)):
        tfs[count] = compute_unscaled_tf(scheme, count)


@inline
def weigh_query_term(scorer: Scorer, count: int, df: int) -> tuple[float, float]:
    """Return a term's weight, and the most that it adds to any score, both before `get_query_scale`."""
    if scorer.is_bm25:
        weight = count * math.log(1 + (scorer.scheme.document_count - df + 0.5) / (df + 0.5))
        return weight, weight
    idf = compute_idf(scorer.scheme, df)
    component = compute_unscaled_tf(scorer.scheme, count) * idf
    return component * idf, component  # The second idf is the document's.


@inline
def get_query_scale(scorer: Scorer, sum_of_squares: float) -> float:
    return 1.0 if scorer.is_bm25 or sum_of_squares == 0 else 1 / math.sqrt(sum_of_squares)


@inline
def bound_terms(scorer: Scorer, sum_of_bounds: float, sum_of_squares: float) -> float:
    """Bound what several terms add together. A row is a unit vector, so a cosine is at most their length."""
    return sum_of_bounds if scorer.is_bm25 else min(sum_of_bounds, math.sqrt(sum_of_squares))


@inline
def bound_impact(scorer: Scorer, bounds: ListBounds) -> float:
    """Return an upper bound on impact × scale over a posting list."""
    if bounds.max_count == 0:
        return _UNBOUNDED
    if scorer.is_bm25:
        return _saturate(1.0, bounds.min_length_per_tf, scorer.base / bounds.max_count, scorer.slope)
    return bounds.max_cosine_impact


@inline
def prefetch_shard(scorer: Scorer, shard: ShardView) -> None:
    """Start reading the bounds and the per-row values that this scorer reads."""
    request_scoring_data(shard, scorer.is_bm25)


@inline
def prepare_shard(scorer: Scorer, shard: ShardView, may_wait: bool = True) -> bool:
    """Verify the per-row values that this scorer reads, or else only start reading them. See `fetch`."""
    return fetch_norms(shard, int64(0), shard.row_count, scorer.is_bm25, bool(may_wait))


@inline
def compute_impact(scorer: Scorer, count: int, lengths: RowLengths, row: int) -> float:
    """Exact, and 0 for a count of 0."""
    if scorer.is_bm25:
        return _saturate(np.float64(count), np.float64(get_length(lengths, row)), scorer.base, scorer.slope)
    return compute_unscaled_tf(scorer.scheme, count) * (count > 0)


@inline
def weigh_postings(scorer: Scorer, rows: U16, counts: U8, lengths: RowLengths, weight: float, out: F32) -> None:
    """Write weight × impact for each posting. Each case has a loop of its own, so that it is vectorized."""
    factor, base, slope = np.float32(weight), np.float32(scorer.base), np.float32(scorer.slope)
    if not scorer.is_bm25:
        for i in range(len(rows)):
            out[i] = factor * scorer.tfs[counts[i]]
    elif len(lengths.wide):
        for i in range(len(rows)):
            out[i] = factor * _saturate(np.float32(counts[i]), np.float32(lengths.wide[rows[i]]), base, slope)
    else:
        for i in range(len(rows)):
            out[i] = factor * _saturate(np.float32(counts[i]), np.float32(lengths.narrow[rows[i]]), base, slope)


@subroutine
def accumulate_sparse(
    scorer: Scorer, rows: U16, counts: U8, lengths: RowLengths, weight: float, accumulators: F32
) -> None:
    """Add weight × impact for each posting."""
    if not scorer.is_bm25:
        _scatter_add(rows, counts, scorer.tfs, np.float32(weight), accumulators)
        return
    impacts = reinterpret(allocate_on_stack(_IMPACT_BUFFER_BYTES), np.float32)
    for start in range(0, len(rows), len(impacts)):
        block_rows = rows[start : start + len(impacts)]
        weigh_postings(scorer, block_rows, counts[start:], lengths, weight, impacts)
        tail_start = len(block_rows) & -_UNROLL
        for first in range(0, tail_start, _UNROLL):
            for lane in range(_UNROLL):
                accumulators[block_rows[uint64(first + lane)]] += impacts[uint64(first + lane)]
        for i in range(uint64(tail_start), uint64(len(block_rows))):
            accumulators[block_rows[i]] += impacts[i]


@inline
def _scatter_add(rows: U16, counts: U8, tfs: F32, factor: np.float32, accumulators: F32) -> None:
    tail_start = len(rows) & -_UNROLL
    for start in range(0, tail_start, _UNROLL):
        for lane in range(_UNROLL):
            accumulators[rows[uint64(start + lane)]] += factor * tfs[counts[uint64(start + lane)]]
    for i in range(uint64(tail_start), uint64(len(rows))):
        accumulators[rows[i]] += factor * tfs[counts[i]]


@subroutine
def accumulate_dense(
    scorer: Scorer, counts: DenseCounts, lengths: RowLengths, start: int, weight: float, accumulators: F32
) -> None:
    """Add weight × impact for the rows from `start`. Each case has a loop of its own, so that it is vectorized."""
    # A masked byte is its count times `unit`. That is a power of 2, so scaling the constants by it is exact.
    packed, mask, unit = counts.packed, np.uint8(counts.cap << counts.shift), 1 << counts.shift
    factor, base, slope = np.float32(weight), np.float32(scorer.base * unit), np.float32(scorer.slope * unit)
    narrow, wide = lengths.narrow[start:], lengths.wide[start:]
    if scorer.is_bm25 and len(wide):
        for i in range(len(accumulators)):
            accumulators[i] += factor * _saturate(np.float32(packed[i] & mask), np.float32(wide[i]), base, slope)
    elif scorer.is_bm25:
        for i in range(len(accumulators)):
            accumulators[i] += factor * _saturate(np.float32(packed[i] & mask), np.float32(narrow[i]), base, slope)
    elif scorer.scheme.tf == LOG:
        for i in range(len(accumulators)):
            accumulators[i] += factor * scorer.tfs[np.uint8((packed[i] & mask) >> np.uint8(counts.shift))]
    elif scorer.scheme.tf == BINARY:
        for i in range(len(accumulators)):
            accumulators[i] += factor * np.float32(packed[i] & mask != 0)
    else:
        factor = np.float32(weight / unit)
        for i in range(len(accumulators)):
            accumulators[i] += factor * np.float32(packed[i] & mask)


@inline
def apply_scale(scorer: Scorer, value: Any, inverse_norms: F32, row: int) -> Any:
    return value if scorer.is_bm25 else value * inverse_norms[row]


@inline
def match_scaled_at_least(scorer: Scorer, values: F32, inverse_norms: F32, start: int, cutoff: Any) -> np.uint64:
    """Return a bit for each of 64 rows, set if `apply_scale` lifts its value to `cutoff`. A value of 0 never is."""
    if scorer.is_bm25:
        return match_floats_at_least(values, start, cutoff)
    return match_products_at_least(values, inverse_norms, start, cutoff)


@inline
def get_exact_scale(scorer: Scorer, shard: ShardView, row: int) -> float:
    return 1.0 if scorer.is_bm25 else get_exact_inverse_norm(shard.weights_verifier, shard.weights, row)


@inline
def _saturate(count: Any, length: Any, base: Any, slope: Any) -> Any:
    """BM25's impact, in the precision of its arguments."""
    return count / (count + (base + slope * length))
