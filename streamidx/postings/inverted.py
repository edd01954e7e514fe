"""Decoded posting lists of consecutive rows: concatenating them, and selecting rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamidx.kernels.jit import kernel
from streamidx.kernels.sparse import (
    Sparse,
    allocate_sparse,
    compute_offsets,
    drop_empty_lists,
    get_entry_range,
    remap_indices,
)
from streamidx.kernels.types import I64, U32, Bools, uint64


class InvertedRows(NamedTuple):
    """Consecutive rows, term-major."""

    lists: Sparse
    lengths: I64  # of each row
    term_ids: I64  # of each list, sorted


def select_rows(block: InvertedRows, keep_mask: Bools) -> InvertedRows:
    new_rows = np.where(keep_mask, np.cumsum(keep_mask) - 1, -1)
    lists, nonempty = drop_empty_lists(remap_indices(block.lists, new_rows))
    return InvertedRows(lists, block.lengths[keep_mask], block.term_ids[nonempty])


def take_row(block: InvertedRows, row: int) -> tuple[I64, U32]:
    """Return one row's term ids and counts."""
    (entries,) = (block.lists.indices == row).nonzero()
    return block.term_ids[block.lists.offsets.searchsorted(entries, "right") - 1], block.lists.counts[entries]


def concatenate_rows(blocks: Sequence[InvertedRows]) -> InvertedRows:
    """The blocks' term ids must be of one vocabulary."""
    if len(blocks) == 1:
        return blocks[0]
    all_ids = np.concatenate([block.term_ids for block in blocks])
    all_ids.sort(kind="stable")  # merges the sorted runs, on which the default sort is very slow
    is_first = np.ones(len(all_ids), bool)
    np.not_equal(all_ids[1:], all_ids[:-1], out=is_first[1:])
    term_ids = all_ids[is_first]

    sizes = np.zeros(len(term_ids), np.int64)
    slots = [np.empty(len(block.term_ids), np.uint32) for block in blocks]
    for block, block_slots in zip(blocks, slots, strict=True):
        _find_slots(block, term_ids, block_slots, sizes)
    result = allocate_sparse(compute_offsets(sizes))
    cursors, first_row = result.offsets.copy(), 0
    for block, block_slots in zip(blocks, slots, strict=True):
        _append_rows(block.lists, block_slots, first_row, cursors, result)
        first_row += len(block.lengths)
    return InvertedRows(result, np.concatenate([block.lengths for block in blocks]), term_ids)


@kernel
def _find_slots(block: InvertedRows, term_ids: I64, slots: U32, sizes: I64) -> None:
    slot = uint64(0)
    for i in range(len(slots)):
        while term_ids[slot] != block.term_ids[i]:
            slot += uint64(1)
        slots[i] = slot
        sizes[slot] += block.lists.offsets[i + 1] - block.lists.offsets[i]


@kernel
def _append_rows(lists: Sparse, slots: U32, first_row: int, cursors: I64, result: Sparse) -> None:
    for i in range(len(slots)):
        position = uint64(cursors[slots[i]])
        for entry in get_entry_range(lists, i):
            result.indices[position] = lists.indices[entry] + first_row
            result.counts[position] = lists.counts[entry]
            position += uint64(1)
        cursors[slots[i]] = position
