"""Posting lists as blocks of the TF-IDF matrix."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from streamidx.kernels.intrinsics import prefetch
from streamidx.kernels.jit import kernel
from streamidx.kernels.sparse import PREFETCH_DISTANCE, Sparse, get_entry_range
from streamidx.kernels.types import F32, F64, I32, I64, uint64
from streamidx.weighting import WeightingScheme, compute_norm_summand, compute_row_divisor, compute_unscaled_tf

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class _Rows(NamedTuple):
    """What the transposition holds for each row."""

    cursors: I64  # where row i's next entry goes is at i + 1, so that they end up as the CSR offsets
    divisors: F64


def build_weighted_matrix(
    scheme: WeightingScheme, lists: Sparse, lengths: I64, idfs: F64, columns: I64, width: int
) -> "csr_array":
    """Transpose and weigh a term-major matrix. Each list has an idf and a column, and is left out if its idf is 0."""
    from scipy.sparse import csr_array

    rows = _Rows(np.zeros(len(lengths) + 2, np.int64), np.zeros(len(lengths)))
    _measure_rows(scheme, lists, idfs, lengths, rows)
    size = rows.cursors[-1]
    weights, indices = np.empty(size, np.float32), np.empty(size, np.int32)
    _scatter_weights(scheme, lists, idfs, columns, rows, weights, indices)
    offsets = rows.cursors[:-1].astype(np.int32 if size <= np.iinfo(np.int32).max else np.int64)
    return csr_array((weights, indices, offsets), shape=(len(lengths), width))


@kernel
def _measure_rows(scheme: WeightingScheme, lists: Sparse, idfs: F64, lengths: I64, out: _Rows) -> None:
    # Each row's sum runs in term order, as in `compute_row_weights`.
    sizes, sums = out.cursors[2:], out.divisors
    for ordinal in range(len(idfs)):
        idf = idfs[ordinal]
        if idf != 0:
            for entry in get_entry_range(lists, ordinal):
                row = lists.indices[entry]
                sizes[row] += 1
                sums[row] += compute_norm_summand(scheme, compute_unscaled_tf(scheme, lists.counts[entry]) * idf)
    for row in range(len(lengths)):
        out.cursors[row + 2] += out.cursors[row + 1]
        out.divisors[row] = compute_row_divisor(scheme, sums[row], lengths[row])


@kernel
def _scatter_weights(
    scheme: WeightingScheme, lists: Sparse, idfs: F64, columns: I64, rows: _Rows, weights: F32, indices: I32
) -> None:
    cursors, last = rows.cursors[1:], uint64(len(lists.indices) - 1)
    for ordinal in range(len(idfs)):
        idf, column = idfs[ordinal], columns[ordinal]
        if idf != 0:
            for entry in get_entry_range(lists, ordinal):
                upcoming = cursors[lists.indices[min(entry + PREFETCH_DISTANCE, last)]]
                prefetch(weights, upcoming)
                prefetch(indices, upcoming)
                row = lists.indices[entry]
                position = uint64(cursors[row])
                cursors[row] += 1
                weights[position] = compute_unscaled_tf(scheme, lists.counts[entry]) * idf / rows.divisors[row]
                indices[position] = column
