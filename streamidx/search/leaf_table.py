"""Turns the term counts of analyzed leaves into the matcher's table, and into the counts of ranked queries."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from streamidx.analysis import GAP
from streamidx.analysis.term_counter import TermCounts
from streamidx.kernels.heap import sort_descending
from streamidx.kernels.jit import inline, kernel
from streamidx.kernels.sparse import Sparse, get_entry_range
from streamidx.kernels.types import I64, U32, U64, int64, uint64
from streamidx.search.match_parser import ANY_COLUMN, ANY_TERM, FUZZY, PHRASE, PREFIX
from streamidx.search.matcher import INTERSECTION, SEQUENCE, UNION, Leaves
from streamidx.vocabulary.reader import TermInfo

EXPANDED_KINDS = PREFIX, FUZZY
# The cost of a leaf that has no terms, such as a stop word.
EMPTY_LEAF_COST = -1

# Above any df. A sort key has a df in its 33 high bits, and an index into a leaf's terms in the rest.
_DF_LIMIT, _INDEX_BITS = 1 << 33, 31
_NO_TOKENS, _NO_OFFSETS = np.empty(0, np.uint32), np.empty(0, np.int64)


class Expansion(NamedTuple):
    """A prefix or a fuzzy word, and the ranges of term ids that it matches."""

    term: str
    starts: I64
    stops: I64


class _LeafTerms(NamedTuple):
    kinds: I64
    range_counts: I64  # the entries to reserve for each leaf's Expansion
    rows: Sparse
    tokens: U32
    token_offsets: I64  # empty if the analysis gives no token sequence
    info: TermInfo


def build_leaf_table(
    kinds: Sequence[int],
    columns: Sequence[int],
    slops: Sequence[int],
    counts: TermCounts,
    info: TermInfo,
    expansions: Mapping[int, Expansion],
) -> tuple[Leaves, list[int], bool]:
    """Also return each leaf's cost, by which a conjunction is ordered, and whether any leaf needs positions.

    `counts` has a row for each leaf, which is empty for those in `expansions`.
    """
    tokens, token_offsets = counts.tokens, counts.token_offsets
    if tokens is None or token_offsets is None:
        tokens, token_offsets = _NO_TOKENS, _NO_OFFSETS
    range_counts, capacity = np.zeros(len(kinds), np.int64), len(tokens) + len(counts.entry_terms)
    sort_keys, costs = np.empty(capacity, np.uint64), np.empty(len(kinds), np.int64)
    for leaf, expansion in expansions.items():
        range_counts[leaf] = len(expansion.starts)
        capacity += len(expansion.starts)
    table = Leaves(
        operators=np.empty(len(kinds), np.int64),
        column_ids=np.array(columns, np.int64),
        slops=np.array(slops, np.int64),
        offsets=np.zeros(len(kinds) + 1, np.int64),
        term_ids=np.empty(capacity, np.int64),
        operands=np.empty(capacity, np.int64),
    )
    terms = _LeafTerms(np.array(kinds, np.int64), range_counts, counts.rows, tokens, token_offsets, info)
    needs_positions = _fill_leaf_table(terms, sort_keys, table, costs)
    for leaf, expansion in expansions.items():
        entries = slice(table.offsets[leaf], table.offsets[leaf + 1])
        table.term_ids[entries], table.operands[entries] = expansion.starts, expansion.stops
    return table, costs.tolist(), needs_positions


@kernel
def _fill_leaf_table(leaves: _LeafTerms, sort_keys: U64, out: Leaves, costs: I64) -> bool:
    needs_positions, has_tokens = False, len(leaves.token_offsets) > 0
    for leaf, kind in enumerate(leaves.kinds):
        is_ordered = has_tokens and kind <= PHRASE
        size, min_df = _write_entries(leaves, leaf, is_ordered, sort_keys, out)
        out.offsets[leaf + 1] = out.offsets[leaf] + size + leaves.range_counts[leaf]
        is_sequence = (is_ordered and size > 1) or out.column_ids[leaf] != ANY_COLUMN
        needs_positions |= is_sequence or (kind == PHRASE and not has_tokens)
        # A conjunction starts with its rarest terms, and reads positions only if those leave any row.
        if kind in EXPANDED_KINDS or kind == ANY_TERM:
            out.operators[leaf], costs[leaf] = UNION, _DF_LIMIT + (min_df if size else 0)
        else:
            out.operators[leaf] = SEQUENCE if is_sequence else INTERSECTION
            costs[leaf] = _DF_LIMIT * is_sequence + min_df if size else EMPTY_LEAF_COST
    return needs_positions


@inline
def _write_entries(leaves: _LeafTerms, leaf: int, is_ordered: bool, sort_keys: U64, out: Leaves) -> tuple[int, int]:
    """Write a leaf's terms in the order of evaluation. Return their count and their lowest df."""
    term_ids, matrix_columns, df = leaves.info
    offsets = leaves.token_offsets if is_ordered else leaves.rows.offsets
    terms = (leaves.tokens if is_ordered else leaves.rows.indices)[offsets[leaf] : offsets[leaf + 1]]
    size, min_df, first_index = int64(0), int64(_DF_LIMIT), len(terms)
    for index, term in enumerate(terms):
        # ANY_TERM stands for a ranked query, which ignores pruned terms.
        if term != GAP and (leaves.kinds[leaf] != ANY_TERM or matrix_columns[term] >= 0):
            # Proximity is evaluated in the order of the phrase, and everything else from the rarest term on.
            sort_keys[size] = ~uint64((0 if out.slops[leaf] else df[term]) << _INDEX_BITS | index)
            size, min_df, first_index = size + 1, min(min_df, df[term]), min(first_index, index)
    sort_descending(sort_keys[:size])
    for i in range(size):
        entry, index = out.offsets[leaf] + i, int64(~sort_keys[i]) & ((1 << _INDEX_BITS) - 1)
        out.term_ids[entry] = term_ids[terms[index]]
        out.operands[entry] = index - first_index if is_ordered else out.term_ids[entry] + 1
    return size, min_df


def sum_leaf_counts(rows: Sparse, offsets: I64, leaves: I64, term_count: int) -> Sparse:
    """Return a matrix whose row i is the sum of the `rows` that `leaves[offsets[i] : offsets[i + 1]]` selects."""
    capacity = sum((rows.offsets[1:] - rows.offsets[:-1])[leaves].tolist())
    out = Sparse(np.zeros(len(offsets), np.int64), np.empty(capacity, np.uint32), np.empty(capacity, np.uint32))
    size = _sum_rows(rows, offsets, leaves, np.zeros(term_count, np.uint32), out)
    return Sparse(out.offsets, out.indices[:size], out.counts[:size])


@kernel
def _sum_rows(rows: Sparse, offsets: I64, leaves: I64, accumulators: U32, out: Sparse) -> int:
    size = int64(0)
    for query in range(len(offsets) - 1):
        for leaf in leaves[offsets[query] : offsets[query + 1]]:
            for entry in get_entry_range(rows, leaf):
                out.indices[size] = term = rows.indices[entry]
                size += accumulators[term] == 0
                accumulators[term] += rows.counts[entry]
        for i in range(out.offsets[query], size):
            out.counts[i], accumulators[out.indices[i]] = accumulators[out.indices[i]], 0
        out.offsets[query + 1] = size
    return size
