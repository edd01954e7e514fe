"""Evaluates --where, --match, --require and --exclude into rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from streamidx.errors import OptionError
from streamidx.kernels.types import I64, U8, Bools
from streamidx.messages import get_logger
from streamidx.options import Filtering
from streamidx.reader.index_reader import IndexReader
from streamidx.search.match_parser import ALL_TERMS, AND, ANY_TERM, NOT, Branch, Leaf, Node
from streamidx.search.row_filter import ALL_ROWS

if TYPE_CHECKING:
    from streamidx.search.match_compiler import AnalyzedLeaves, MatchBatch, MatchCompiler
    from streamidx.search.match_runner import MatchRunner

log = get_logger(__name__)

# Bytes of a bitset that are unpacked at once.
_SCAN_BYTES = 1 << 13


def compile_filters(compiler: MatchCompiler, filtering: Filtering, query: str | None = None) -> MatchBatch | None:
    """Return the filters on words as one expression, or None if there is none. Rows must have a term of `query`."""
    if filtering.match is None and query is None and not (filtering.require or filtering.exclude):
        return None
    from streamidx.search.match_compiler import AnalyzedLeaves, MatchBatch

    parser = compiler.create_parser()
    tree = Branch(AND, []) if filtering.match is None else parser.parse(filtering.match)
    required = [parser.add_leaf(Leaf(ALL_TERMS, word)) for word in filtering.require]
    excluded = [parser.add_leaf(Leaf(ALL_TERMS, word)) for word in filtering.exclude]
    clauses: list[Node] = [*required, *(Branch(NOT, [leaf]) for leaf in excluded)]
    if query is not None:
        clauses.append(parser.add_leaf(Leaf(ANY_TERM, query)))
    leaves = AnalyzedLeaves(compiler, parser.leaves)
    _require_terms(leaves, required, "--require")
    _require_terms(leaves, excluded, "--exclude")
    if filtering.match is not None:
        tree = leaves.prune_expression(tree, filtering.match)
        if ignored := [repr(parser.leaves[leaf].text) for leaf in sorted(leaves.empty_leaves)]:
            log.warning("--match ignores %.200s: stop words and punctuation are not indexed.", ", ".join(ignored))
    return MatchBatch(leaves, [tree], clauses)


def _require_terms(leaves: AnalyzedLeaves, indices: Sequence[int], flag: str) -> None:
    for index in leaves.empty_leaves.intersection(indices):
        raise OptionError(
            f"{flag} {leaves.leaves[index].text!r} cannot be checked: the index's analysis makes no term of it, as "
            "happens to a stop word, to punctuation, and to a text shorter than the shortest n-gram. Leave it out."
        )


def evaluate_conditions(reader: IndexReader, filtering: Filtering) -> Bools:
    """Return whether each row passes --where."""
    is_accepted = np.ones(reader.document_count, np.bool_)
    if filtering.where:
        from streamidx.search.conditions import apply_conditions  # pyarrow.compute is slow to import

        apply_conditions(reader.documents, filtering.where, is_accepted)
    return is_accepted


def compute_accept_bitset(
    reader: IndexReader, runner: MatchRunner, filtering: Filtering, expression: MatchBatch | None
) -> U8:
    if expression is None and not filtering.where:
        return ALL_ROWS
    is_accepted = evaluate_conditions(reader, filtering)
    for shard_index, shard in enumerate(reader.shards):
        shard_mask = is_accepted[shard.first_row : shard.first_row + shard.row_count]
        if expression is not None and shard_mask.any():
            shard_mask &= runner.match_shard(expression, shard_index)
    return np.packbits(is_accepted, bitorder="little")


def iter_shard_rows(
    reader: IndexReader, runner: MatchRunner, is_accepted: Bools | None, expression: MatchBatch | None
) -> Iterator[I64]:
    """Yield the accepted rows that match, for each shard that has any. A shard's pages are released after use."""
    for shard_index, shard in enumerate(reader.shards):
        rows = slice(shard.first_row, shard.first_row + shard.row_count)
        shard_mask = np.ones(shard.row_count, np.bool_) if is_accepted is None else is_accepted[rows]
        if expression is not None and shard_mask.any():
            shard_mask = shard_mask & runner.match_shard(expression, shard_index)
            shard.release()
        if shard_mask.any():
            yield np.flatnonzero(shard_mask) + shard.first_row


def find_first_rows(accept_bitset: U8, count: int) -> I64:
    """Return the first `count` rows of a bitset, or all if it has fewer."""
    parts = [np.empty(0, np.int64)]
    for start in range(0, len(accept_bitset), _SCAN_BYTES):
        rows = np.flatnonzero(np.unpackbits(accept_bitset[start : start + _SCAN_BYTES], bitorder="little"))[:count]
        parts.append(rows + 8 * start)
        if (count := count - len(rows)) == 0:
            break
    return np.concatenate(parts)
