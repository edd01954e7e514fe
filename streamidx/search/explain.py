"""What each query term contributes to a row's score."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from streamidx.kernels.jit import inline, kernel
from streamidx.kernels.record_table import get_record
from streamidx.kernels.types import F64, I64, U32, int64
from streamidx.postings.encoding import MAX_ROWS
from streamidx.postings.lists import ShardView, get_list_data, look_up_counts, open_posting_list
from streamidx.reader.index_reader import IndexReader
from streamidx.search.queries import QueryBatch
from streamidx.search.scorer import Scorer, compute_impact, get_exact_scale, prepare_shard
from streamidx.search.top_k import ShardSet

# Cells of a block of contributions, at 16 bytes each, and its rows, which are compared with every shard's.
_BLOCK_CELLS, _BLOCK_ROWS = 1 << 17, 1024


class Contributions(NamedTuple):
    """Two matrices of one shape, with a row for each document. Kernels take them flattened."""

    terms: I64  # indices into a list of terms
    values: F64  # 0 in a cell that is unused

    def flatten(self) -> "Contributions":
        return Contributions(self.terms.ravel(), self.values.ravel())

    def slice_rows(self, start: int, stop: int) -> "Contributions":
        return Contributions(self.terms[start:stop], self.values[start:stop])


def allocate_contributions(row_count: int, width: int) -> Contributions:
    return Contributions(np.zeros((row_count, width), np.int64), np.zeros((row_count, width)))


def explain_scores(
    reader: IndexReader, shards: ShardSet, scorer: Scorer, query: QueryBatch, rows: I64
) -> Iterator[dict[str, float]]:
    """For a single query, yield each row's nonzero contributions by term, the largest first."""
    known = np.flatnonzero(query.term_ids >= 0)
    terms = reader.vocabulary.read_terms(query.term_ids[known]).to_pylist() if len(rows) and len(known) else []
    block_rows = max(1, _BLOCK_CELLS // max(1, len(query.term_ids)))
    for start in range(0, len(rows), block_rows):
        block = _find_contributions(shards, scorer, query, rows[start : start + block_rows], len(query.term_ids))
        for row_values in block.values:
            nonzero = ((values := row_values[known]) != 0).nonzero()[0]  # NumPy vectorizes this only for booleans.
            ranking = nonzero[(-values[nonzero]).argsort(kind="stable")]
            yield {terms[i]: value for i, value in zip(ranking.tolist(), values[ranking].tolist(), strict=True)}


def find_top_contributions(
    shards: ShardSet, scorer: Scorer, query: QueryBatch, rows: I64, max_terms: int
) -> tuple[I64, Contributions]:
    """Return each row's `max_terms` largest contributions in no order, after the term ids that they index."""
    contributions = _find_contributions(shards, scorer, query, rows, min(max_terms, len(query.term_ids)))
    is_used = contributions.values != 0
    term_ids = query.term_ids[contributions.terms[is_used]]
    term_ids, contributions.terms[is_used] = np.unique(term_ids, return_inverse=True)
    return term_ids, contributions


def _find_contributions(shards: ShardSet, scorer: Scorer, query: QueryBatch, rows: I64, width: int) -> Contributions:
    contributions = allocate_contributions(len(rows), width)
    scratch = allocate_contribution_scratch(min(len(rows), _BLOCK_ROWS))
    for start in range(0, len(rows), _BLOCK_ROWS):
        block = contributions.slice_rows(start, start + _BLOCK_ROWS).flatten()
        compute_contributions(
            shards.table, shards.size, scorer, query, rows[start : start + _BLOCK_ROWS], scratch, block
        )
    return contributions


def allocate_contribution_scratch(row_count: int) -> U32:
    return np.empty(MAX_ROWS + 3 * row_count, np.uint32)


@kernel
def compute_contributions(
    shards: I64, shard_count: int, scorer: Scorer, query: QueryBatch, rows: I64, scratch: U32, out: Contributions
) -> None:
    """For a single query, write the largest contributions of each of `rows` to `out`, whose values must be 0.

    If `out` has a column for each of `query.term_ids`, a term's contributions are in its column.
    """
    size, lookup_buffer = len(rows), scratch[3 * len(rows) :]
    width = len(out.values) // max(size, 1)
    indices, local_rows, counts = scratch[:size], scratch[size : 2 * size], scratch[2 * size : 3 * size]
    for shard_index in range(shard_count):
        shard, row_count = get_record(shards, shard_index, ShardView), 0
        for i, row in enumerate(rows):
            indices[row_count], local_rows[row_count] = i, row - shard.first_row
            row_count += 0 <= row - shard.first_row < shard.row_count
        if row_count == 0:
            continue
        prepare_shard(scorer, shard)
        for entry, term in enumerate(query.terms):
            posting_list, _ = open_posting_list(shard, query.term_ids[term])
            if posting_list.length == 0:
                continue
            look_up_counts(get_list_data(shard), posting_list, local_rows[:row_count], lookup_buffer, counts)
            for i, row in enumerate(local_rows[:row_count]):
                if counts[i]:
                    impact = compute_impact(scorer, int64(counts[i]), shard.row_lengths, row)
                    contribution = query.weights[entry] * impact * get_exact_scale(scorer, shard, row)
                    cell = int64(indices[i]) * width
                    if width == len(query.term_ids):
                        out.terms[cell + term], out.values[cell + term] = term, contribution
                    else:
                        _replace_smallest(out, cell, cell + width, int64(term), contribution)


@inline
def _replace_smallest(out: Contributions, start: int, stop: int, term: int, value: float) -> None:
    """Insertion sort into descending cells, from which the last drops out. In a tie the earlier term is the larger."""
    cell = stop
    while cell > start and (value, -term) > (out.values[cell - 1], -out.terms[cell - 1]):
        cell -= 1
        if cell + 1 < stop:
            out.terms[cell + 1], out.values[cell + 1] = out.terms[cell], out.values[cell]
        out.terms[cell], out.values[cell] = term, value
