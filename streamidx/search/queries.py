"""Queries as MaxScore takes them: weighted terms, the rarest first."""

from typing import NamedTuple

import numpy as np

from streamidx.kernels.heap import sort_descending
from streamidx.kernels.intrinsics import allocate_on_stack, reinterpret
from streamidx.kernels.jit import inline, kernel
from streamidx.kernels.sparse import Sparse, get_entry_range
from streamidx.kernels.types import F64, I64, U32, U64, int64, uint64
from streamidx.search.scorer import Scorer, get_query_scale, weigh_query_term

# A cost has 11 bits, and its cursor 4 bytes. Heapsort orders fewer terms in the time of one pass over that table.
_COST_TABLE_BYTES, _MIN_COUNTING_SORT_TERMS = 4 << 11, 128


class QueryBatch(NamedTuple):
    """A query's term order depends on neither the shards nor the other queries, so its sums are reproducible."""

    term_ids: I64  # the distinct terms of all the queries
    offsets: I64  # query q has the entries from offsets[q] up to offsets[q + 1] of the next three
    terms: U32  # positions in `term_ids`
    weights: F64  # 0 for a term that cannot score
    upper_bounds: F64  # the most that the term adds to any score

    @property
    def size(self) -> int:
        return len(self.offsets) - 1


def make_query_batch(scorer: Scorer, rows: Sparse, term_ids: I64, df: I64) -> QueryBatch:
    """Each row of counts is a query. Its indices point into `term_ids` and `df`, which are in term order.

    A term with a df of 0 is ignored.
    """
    size = len(rows.counts)
    queries = QueryBatch(term_ids, rows.offsets, np.empty_like(rows.indices), np.empty(size), np.empty(size))
    weigh_queries(scorer, rows, df, np.empty(len(df), np.uint64), np.empty(len(df), np.uint32), queries)
    return queries


@kernel
def weigh_queries(scorer: Scorer, rows: Sparse, df: I64, sort_keys: U64, counts: U32, out: QueryBatch) -> None:
    """Fill the entries of `out`. `sort_keys` and `counts` are scratch, with an item for each term."""
    for query in range(len(rows.offsets) - 1):
        keys = sort_keys[: rows.offsets[query + 1] - rows.offsets[query]]
        previous_term, is_in_term_order = int64(-1), True
        for i, entry in enumerate(get_entry_range(rows, query)):
            term, count = int64(rows.indices[entry]), rows.counts[entry]
            keys[i], counts[term] = ~uint64(_approximate_log(df[term] / count) << 32 | term), count
            previous_term, is_in_term_order = term, is_in_term_order & (term > previous_term)
        terms = out.terms[rows.offsets[query] :]
        if is_in_term_order and len(keys) >= _MIN_COUNTING_SORT_TERMS:
            _sort_by_cost(keys, terms)
        else:
            sort_descending(keys)
            for i in range(len(keys)):
                terms[i] = ~keys[i]
        sum_of_squares = 0.0
        for entry in get_entry_range(rows, query):
            term = out.terms[entry]
            weight, upper_bound = weigh_query_term(scorer, counts[term], df[term]) if df[term] else (0.0, 0.0)
            out.weights[entry], out.upper_bounds[entry] = weight, upper_bound
            sum_of_squares += upper_bound**2
        scale = get_query_scale(scorer, sum_of_squares)
        for entry in get_entry_range(rows, query):
            out.weights[entry] *= scale
            out.upper_bounds[entry] *= scale


@inline
def _sort_by_cost(keys: U64, out_terms: U32) -> None:
    """A stable counting sort of the complemented keys by their high half."""
    cursors = reinterpret(allocate_on_stack(_COST_TABLE_BYTES), np.uint32)
    for cost in range(len(cursors)):
        cursors[cost] = 0
    for key in keys:
        cursors[~key >> uint64(32)] += 1
    start = 0
    for cost in range(len(cursors)):
        cursors[cost], start = start, start + cursors[cost]
    for key in keys:
        out_terms[cursors[~key >> uint64(32)]] = ~key
        cursors[~key >> uint64(32)] += 1


@inline
def _approximate_log(value: float) -> int:
    """Return the exponent and the first three bits of the mantissa."""
    return int64(np.float32(value).view(np.int32)) >> 20
