"""The formulas of tf, idf and the row norm."""

import math
from typing import NamedTuple

import numpy as np

from streamidx.kernels.intrinsics import call_log
from streamidx.kernels.jit import inline, kernel
from streamidx.kernels.sparse import Sparse, get_entry_range
from streamidx.kernels.types import F64, I64, uint64
from streamidx.options import Weighting

COUNT, BINARY, FREQUENCY, LOG = range(4)
SMOOTH, UNSMOOTHED, PLAIN, OFFSET, NO_IDF = range(5)
L2, L1, NO_NORM = range(3)

# Most terms are rare, so the idf of each low df is computed once, into a table that fits in the first-level cache.
_MAX_TABLE_SIZE, _TERMS_PER_TABLE_ENTRY = 2048, 16


class WeightingScheme(NamedTuple):
    """The weighting options as kernels take them."""

    tf: int
    idf: int
    norm: int
    document_count: int


def make_scheme(options: Weighting, document_count: int) -> WeightingScheme:
    return WeightingScheme(
        tf={"count": COUNT, "binary": BINARY, "frequency": FREQUENCY, "log": LOG}[options.tf],
        idf={"smooth": SMOOTH, "unsmoothed": UNSMOOTHED, "plain": PLAIN, "offset": OFFSET, "none": NO_IDF}[options.idf],
        norm={"l2": L2, "l1": L1, "none": NO_NORM}[options.norm],
        document_count=document_count,
    )


@inline
def compute_unscaled_tf(scheme: WeightingScheme, count: int) -> float:
    """The tf of a count above 0, before `frequency` divides it by the row's length. A cosine needs no more."""
    if scheme.tf == BINARY:
        return 1.0
    if scheme.tf == LOG and count > 1:
        return 1.0 + call_log(float(count))
    return float(count)


@inline
def compute_idf(scheme: WeightingScheme, df: int) -> float:
    if scheme.idf == SMOOTH:
        return math.log((1 + scheme.document_count) / (1 + df)) + 1
    if scheme.idf == UNSMOOTHED:
        return math.log(scheme.document_count / df) + 1
    if scheme.idf == PLAIN:
        return math.log(scheme.document_count / df)
    if scheme.idf == OFFSET:
        return math.log10(scheme.document_count / (df + 1)) + 1
    return 1.0


def compute_idfs(scheme: WeightingScheme, df: I64, *, overwrite_df: bool = False) -> F64:
    """A df of 0 stands for a pruned or unknown term, and gives 0."""
    values = df.view(np.float64) if overwrite_df else np.empty(len(df), np.float64)
    _compute_idfs(scheme, df, np.empty(min(len(df) // _TERMS_PER_TABLE_ENTRY + 1, _MAX_TABLE_SIZE)), values)
    return values


@kernel
def _compute_idfs(scheme: WeightingScheme, df: I64, table: F64, values: F64) -> None:
    for i in range(len(table)):
        table[i] = compute_idf(scheme, i) if i else 0.0
    for i in range(len(df)):
        values[i] = table[uint64(df[i])] if df[i] < len(table) else compute_idf(scheme, df[i])


@inline
def compute_norm_summand(scheme: WeightingScheme, weight: float) -> float:
    return weight * weight if scheme.norm == L2 else abs(weight)


@inline
def compute_row_divisor(scheme: WeightingScheme, total: float, length: int) -> float:
    """What a row's unscaled weights are divided by. `total` is the sum of their `compute_norm_summand`."""
    if scheme.norm == NO_NORM:
        return float(length) if scheme.tf == FREQUENCY else 1.0
    return math.sqrt(total) if scheme.norm == L2 else total


def compute_row_weights(scheme: WeightingScheme, rows: Sparse, idfs: F64, lengths: I64) -> F64:
    """The weight of each entry of a document-major matrix, whose indices point into `idfs`."""
    weights = np.empty(len(rows.counts), np.float64)
    _compute_row_weights(scheme, rows, idfs, lengths, weights)
    return weights


@kernel
def _compute_row_weights(scheme: WeightingScheme, rows: Sparse, idfs: F64, lengths: I64, weights: F64) -> None:
    for row in range(len(lengths)):
        total = 0.0
        for entry in get_entry_range(rows, row):
            weight = compute_unscaled_tf(scheme, rows.counts[entry]) * idfs[rows.indices[entry]]
            weights[entry] = weight
            total += compute_norm_summand(scheme, weight)
        divisor = compute_row_divisor(scheme, total, lengths[row])
        if divisor > 0:
            for entry in get_entry_range(rows, row):
                weights[entry] /= divisor
