"""Count matrices in memory, and the ways in which they are rearranged."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamidx.kernels.intrinsics import prefetch
from streamidx.kernels.jit import inline, kernel
from streamidx.kernels.types import I64, U32, uint64

# Entries between a prefetch and its use.
PREFETCH_DISTANCE = np.uint64(16)


class Sparse(NamedTuple):
    """List i has the entries from `offsets[i]` up to `offsets[i + 1]`: a document's terms, or a term's documents."""

    offsets: I64
    indices: U32
    counts: U32

    @property
    def size(self) -> int:
        return len(self.offsets) - 1


def sort_unique(values: NDArray[Any]) -> NDArray[Any]:
    """Like `np.unique`, which imports `numpy.ma` and is several times slower for large arrays."""
    values = np.sort(values)
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])


def compute_offsets(lengths: Any) -> I64:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=offsets[1:], dtype=np.int64)
    return offsets


def concatenate_ranges(starts: I64, stops: I64) -> I64:
    offsets = compute_offsets(stops - starts)
    return np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(stops - starts)


def partition_positions(sizes: Sequence[int] | I64, positions: I64) -> Iterator[tuple[int, slice, I64]]:
    """For sorted positions in concatenated parts, yield each part with any, their slice, and their offsets in it."""
    offsets = compute_offsets(sizes)
    bounds = positions.searchsorted(offsets)
    for part in (bounds[1:] > bounds[:-1]).nonzero()[0].tolist():
        selection = slice(bounds[part], bounds[part + 1])
        yield part, selection, positions[selection] - offsets[part]


def allocate_sparse(offsets: I64) -> Sparse:
    return Sparse(offsets, np.empty(offsets[-1], np.uint32), np.empty(offsets[-1], np.uint32))


def make_single_list(counts: U32) -> Sparse:
    """Return a matrix of one list, whose indices count from 0."""
    return Sparse(np.array([0, len(counts)]), np.arange(len(counts), dtype=np.uint32), counts)


@inline
def get_entry_range(matrix: Sparse, i: int) -> range:
    """The positions of list i. Unsigned, which spares every access a test for negative indices."""
    return range(uint64(matrix.offsets[i]), uint64(matrix.offsets[i + 1]))


@inline
def lower_bound(values: Any, start: int, stop: int, target: Any) -> int:
    """The first position in a sorted range whose value is at least `target`."""
    length = stop - start
    while length > 1:
        half = length >> 1
        start += half * (values[uint64(start + half - 1)] < target)
        length -= half
    return start + (length == 1 and values[uint64(start)] < target)


def transpose(matrix: Sparse, width: int) -> Sparse:
    """Each list of the result is sorted, whatever the order within the given ones."""
    cursors = np.zeros(width + 2, np.int64)
    result = Sparse(cursors[:-1], np.empty_like(matrix.indices), np.empty_like(matrix.counts))
    _transpose(matrix, cursors, result)
    return result


@kernel
def _transpose(matrix: Sparse, cursors: I64, result: Sparse) -> None:
    # Lengths are counted two positions later, so that the cursors end up as the result's starts.
    lengths, ends = cursors[2:], cursors[1:]
    for index in matrix.indices:
        lengths[index] += 1
    for i in range(1, len(lengths)):
        lengths[i] += lengths[i - 1]
    last = uint64(len(matrix.indices) - 1)
    for i in range(len(matrix.offsets) - 1):
        for entry in get_entry_range(matrix, i):
            prefetch(ends, matrix.indices[min(entry + PREFETCH_DISTANCE + PREFETCH_DISTANCE, last)])
            upcoming = ends[matrix.indices[min(entry + PREFETCH_DISTANCE, last)]]
            prefetch(result.indices, upcoming)
            prefetch(result.counts, upcoming)
            index = matrix.indices[entry]
            position = uint64(ends[index])
            ends[index] += 1
            result.indices[position] = i
            result.counts[position] = matrix.counts[entry]


def sum_counts(matrix: Sparse) -> I64:
    """The sum of each list's counts."""
    totals = np.empty(matrix.size, np.int64)
    _sum_counts(matrix, totals)
    return totals


@kernel
def _sum_counts(matrix: Sparse, totals: I64) -> None:
    for i in range(len(totals)):
        total = 0
        for entry in get_entry_range(matrix, i):
            total += matrix.counts[entry]
        totals[i] = total


def remap_indices(matrix: Sparse, new_indices: I64) -> Sparse:
    """Replace each index by its new one, and drop the entries whose new index is negative."""
    result = Sparse(np.zeros_like(matrix.offsets), np.empty_like(matrix.indices), np.empty_like(matrix.counts))
    kept = _remap_indices(matrix, new_indices, result)
    return Sparse(result.offsets, result.indices[:kept], result.counts[:kept])


@kernel
def _remap_indices(matrix: Sparse, new_indices: I64, result: Sparse) -> int:
    kept = 0
    for i in range(len(matrix.offsets) - 1):
        for entry in get_entry_range(matrix, i):
            index = new_indices[matrix.indices[entry]]
            result.indices[uint64(kept)] = index
            result.counts[uint64(kept)] = matrix.counts[entry]
            kept += index >= 0
        result.offsets[i + 1] = kept
    return kept


def drop_empty_lists(matrix: Sparse) -> tuple[Sparse, I64]:
    """The matrix of the other lists, and their positions in the given one."""
    nonempty = np.flatnonzero(np.diff(matrix.offsets))
    return matrix._replace(offsets=np.append(matrix.offsets[nonempty], matrix.offsets[-1])), nonempty
