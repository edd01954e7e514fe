"""Top-k search for rows that differ only in rare terms, as the lines of a log do.

MaxScore cannot prune ties, so n such rows would each score all n exactly. Instead, the common terms that they share,
their template, are searched once. A document without any of a row's rare terms scores in proportion to its score for
the template. So a row's top k are among the template's top k and the postings of its own rare terms.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from streamidx.kernels.jit import inline, kernel
from streamidx.kernels.record_table import get_record
from streamidx.kernels.sparse import compute_offsets, remap_indices
from streamidx.kernels.strings import PADDING
from streamidx.kernels.types import F64, I64, U8, U32, Bools, int64
from streamidx.postings.encoding import MAX_ROWS
from streamidx.postings.lists import (
    ShardView,
    get_list_data,
    look_up_counts,
    open_posting_list,
    read_block,
    read_dense_block,
)
from streamidx.postings.reader import ShardReader
from streamidx.search.collector import Collector, insert_top_k, make_key
from streamidx.search.queries import QueryBatch
from streamidx.search.scorer import Scorer, compute_impact, get_exact_scale, prepare_shard
from streamidx.search.top_k import Matches, make_collector, sort_matches
from streamidx.similarity_join.query_rows import QueryRows

# The highest df of a rare term. Above it, a term's own postings give MaxScore a threshold that excludes the others.
_MAX_RARE_DF = 32
# Postings of a row's rare terms. With more, scoring them all exactly is slower than MaxScore.
_MAX_RARE_POSTINGS = 256
# Rows that must share a template to repay its search.
_MIN_TEMPLATE_ROWS = 8
NO_TEMPLATE = -1


class Templates(NamedTuple):
    common_rows: QueryRows  # the rows without their rare terms
    first_rows: I64  # for each row, the first with its template, or NO_TEMPLATE
    rare_term_ids: I64


def find_templates(query_rows: QueryRows, originals: I64, k: int) -> Templates:
    """`originals` is `query_rows.find_originals()`. Duplicates do not count towards a template's rows."""
    rows, term_ids, df = query_rows
    if rows.size < _MIN_TEMPLATE_ROWS:
        return Templates(query_rows, np.full(rows.size, NO_TEMPLATE), term_ids[:0])
    is_rare = df <= max(_MAX_RARE_DF, k)
    common_rows = query_rows._replace(rows=remap_indices(rows, np.where(is_rare, -1, np.arange(len(df)))))
    first_rows = common_rows.find_originals()
    rare_postings = np.diff(compute_offsets((df * is_rare)[rows.indices])[rows.offsets])
    is_cheap = rare_postings <= max(_MAX_RARE_POSTINGS, 2 * k)
    row_counts = np.bincount(first_rows[is_cheap & (originals == np.arange(rows.size))], minlength=rows.size)
    is_shared = is_cheap & (row_counts[first_rows] >= _MIN_TEMPLATE_ROWS)
    return Templates(common_rows, np.where(is_shared, first_rows, NO_TEMPLATE), term_ids[is_rare])


class _Candidates(NamedTuple):
    is_rare: Bools  # by position in `QueryBatch.term_ids`
    # Query q's template has the hits `rows[starts[q]:stops[q]]`.
    starts: I64
    stops: I64
    rows: I64


class _Scratch(NamedTuple):
    is_candidate: Bools  # by row; all False between queries
    lookup_buffer: U32
    # By candidate:
    rows: U32
    counts: U32
    scores: F64
    block_buffer: U8


def search_candidates(
    scorer: Scorer,
    queries: QueryBatch,
    templates: Templates,
    template_hits: Matches,
    template_indices: I64,
    shards: Iterable[ShardReader],
    k: int,
    min_score: float,
) -> Matches:
    """Return each query's top k. Query q's template is query `template_indices[q]` of `template_hits`."""
    is_rare, offsets = np.isin(queries.term_ids, templates.rare_term_ids), compute_offsets(template_hits.sizes)
    candidates = _Candidates(is_rare, offsets[template_indices], offsets[template_indices + 1], template_hits.rows)
    scratch = _Scratch(
        np.zeros(MAX_ROWS, np.bool_),
        np.zeros(MAX_ROWS + 1, np.uint32),
        np.zeros(MAX_ROWS + 1, np.uint32),
        np.zeros(MAX_ROWS + 1, np.uint32),
        np.empty(MAX_ROWS),
        np.empty(MAX_ROWS + PADDING, np.uint8),
    )
    collector = make_collector(queries, k, min_score)
    for shard in shards:
        _score_candidates(shard.view_table, scorer, queries, candidates, scratch, collector)
    return sort_matches(collector)


@kernel
def _score_candidates(
    shard_table: I64,
    scorer: Scorer,
    queries: QueryBatch,
    candidates: _Candidates,
    scratch: _Scratch,
    collector: Collector,
) -> None:
    """Sums are in the query's term order, as MaxScore's are, so the scores are identical."""
    shard = get_record(shard_table, 0, ShardView)
    prepare_shard(scorer, shard)
    for query in range(len(candidates.starts)):
        rows = scratch.rows[: _collect_candidates(shard, queries, query, candidates, scratch)]
        if len(rows) == 0:
            continue
        for i in range(len(rows)):
            scratch.scores[i], scratch.is_candidate[rows[i]] = 0, False
        for entry in range(queries.offsets[query], queries.offsets[query + 1]):
            posting_list, _ = open_posting_list(shard, queries.term_ids[queries.terms[entry]])
            if posting_list.length:
                look_up_counts(get_list_data(shard), posting_list, rows, scratch.lookup_buffer, scratch.counts)
                for i in range(len(rows)):
                    impact = compute_impact(scorer, int64(scratch.counts[i]), shard.row_lengths, rows[i])
                    scratch.scores[i] += queries.weights[entry] * impact
        for i in range(len(rows)):
            score = np.float32(scratch.scores[i] * get_exact_scale(scorer, shard, rows[i]))
            if score >= collector.min_score:
                insert_top_k(collector, query, make_key(score, shard.first_row + rows[i]))


@inline
def _collect_candidates(
    shard: ShardView, queries: QueryBatch, query: int, candidates: _Candidates, scratch: _Scratch
) -> int:
    """Write the query's distinct candidates in this shard to `scratch.rows`, and return their count."""
    size, data = int64(0), get_list_data(shard)
    for row in candidates.rows[candidates.starts[query] : candidates.stops[query]]:
        if 0 <= row - shard.first_row < shard.row_count:
            size = _add_candidate(scratch, size, row - shard.first_row)
    for term in queries.terms[queries.offsets[query] : queries.offsets[query + 1]]:
        if not candidates.is_rare[term]:
            continue
        posting_list, _ = open_posting_list(shard, queries.term_ids[term])
        if posting_list.is_dense:
            _, counts = read_dense_block(data, posting_list, int64(0), shard.row_count)
            for position in range(len(counts)):
                if counts[position]:
                    size = _add_candidate(scratch, size, position)
        elif posting_list.length:
            listed_rows, _ = read_block(data, posting_list, int64(0), posting_list.length, scratch.block_buffer)
            for listed_row in listed_rows:
                size = _add_candidate(scratch, size, int64(listed_row))
    return size


@inline
def _add_candidate(scratch: _Scratch, size: int, row: int) -> int:
    is_new = not scratch.is_candidate[row]
    scratch.rows[size], scratch.is_candidate[row] = row, True
    return size + is_new
