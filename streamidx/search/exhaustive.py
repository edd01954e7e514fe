"""Exhaustive term-at-a-time evaluation of a decoded shard, for long queries on few rows.

There, posting lists are too short to skip anything in, and opening each costs more than decoding them all. Scores are
summed in the same order as in MaxScore, so they are equal bit for bit.
"""

import numpy as np

from streamidx.kernels.jit import inline, kernel
from streamidx.kernels.record_table import get_record
from streamidx.kernels.sparse import get_entry_range
from streamidx.kernels.types import F64, I64, int64, uint64
from streamidx.postings.inverted import InvertedRows
from streamidx.postings.lists import ShardView
from streamidx.postings.reader import ShardReader
from streamidx.search.collector import Collector, insert_top_k, make_key
from streamidx.search.queries import QueryBatch
from streamidx.search.row_filter import RowFilter, accepts_row, get_shard_filter
from streamidx.search.scorer import Scorer, compute_impact, get_exact_scale, prepare_shard

# The cost model. Its unit is the time to accumulate one posting. MaxScore pays to open each distinct term's list, and
# then for each query that has the term.
_DECODING_COST, _OPENING_COST, _VISIT_COST = 6, 250, 200


def is_exhaustive_faster(queries: QueryBatch, shard: ShardReader) -> bool:
    """Assume that each query term is in every row."""
    entry_count = len(queries.terms)
    exhaustive_cost = _DECODING_COST * shard.postings.posting_count + (entry_count + queries.size) * shard.row_count
    return exhaustive_cost < _OPENING_COST * len(queries.term_ids) + _VISIT_COST * entry_count


def has_few_rows(shard: ShardReader) -> bool:
    """Return whether long enough queries are evaluated exhaustively."""
    return shard.row_count < _OPENING_COST + _VISIT_COST


def estimate_exhaustive_memory(shard: ShardReader) -> int:
    """Return the peak bytes of `search_exhaustively`, or 0 if it is never used."""
    return 8 * shard.postings.posting_count + 24 * shard.postings.term_count if has_few_rows(shard) else 0


def search_exhaustively(
    shard: ShardReader, scorer: Scorer, queries: QueryBatch, row_filter: RowFilter, collector: Collector
) -> None:
    """Insert the shard's rows into each query's top-k heap."""
    ordinals, sums = np.empty(len(queries.term_ids), np.int64), np.zeros(shard.row_count)
    _search_rows(shard.view_table, shard.read_postings(), scorer, queries, row_filter, ordinals, sums, collector)


@kernel
def _search_rows(
    shard_table: I64,
    postings: InvertedRows,
    scorer: Scorer,
    queries: QueryBatch,
    row_filter: RowFilter,
    ordinals: I64,
    sums: F64,
    collector: Collector,
) -> None:
    shard, lists = get_record(shard_table, 0, ShardView), postings.lists
    prepare_shard(scorer, shard, True)
    _find_ordinals(postings.term_ids, queries.term_ids, ordinals)
    for query in range(len(queries.offsets) - 1):
        for entry in range(uint64(queries.offsets[query]), uint64(queries.offsets[query + 1])):
            ordinal, weight = ordinals[queries.terms[entry]], queries.weights[entry]
            if ordinal >= 0 and weight > 0:
                for posting in get_entry_range(lists, ordinal):
                    row = lists.indices[posting]
                    sums[row] += weight * compute_impact(scorer, int64(lists.counts[posting]), shard.row_lengths, row)
        shard_filter = get_shard_filter(row_filter, query, shard.first_row)
        for i in range(len(sums)):
            score, sums[i] = np.float32(sums[i] * get_exact_scale(scorer, shard, i)), 0
            if score >= collector.min_score and accepts_row(shard_filter, i):
                insert_top_k(collector, query, make_key(score, shard.first_row + i))


@inline
def _find_ordinals(list_term_ids: I64, term_ids: I64, out: I64) -> None:
    """Write the position of each of `term_ids`, or -1. It is a merge, which restarts where they descend."""
    ordinal = previous_id = 0
    for i, term_id in enumerate(term_ids):
        if term_id >= 0:
            ordinal, previous_id = ordinal if term_id >= previous_id else 0, term_id
        while ordinal < len(list_term_ids) and list_term_ids[ordinal] < term_id:
            ordinal += 1
        out[i] = ordinal if ordinal < len(list_term_ids) and list_term_ids[ordinal] == term_id else -1
