"""A sparse matrix times a tall, dense one whose width is a multiple of LANES."""

from typing import Any, NamedTuple

import numpy as np

from streamidx.kernels.alignment import CACHE_LINE_FLOATS, allocate_aligned
from streamidx.kernels.intrinsics import emit_pointer, prefetch
from streamidx.kernels.jit import cgutils, intrinsic, ir, kernel, types
from streamidx.kernels.types import F32, I32

LANES = CACHE_LINE_FLOATS
# Entries between a prefetch and its use.
_PREFETCH_DISTANCE = 6
# Entries per partial sum. Blocked summation keeps float32 precise for a term that is in every document.
_SUM_BLOCK_SIZE = 256


class CompressedMatrix(NamedTuple):
    """The arrays of a CSR or CSC matrix."""

    indptr: I32
    indices: I32
    weights: F32


def add_product(sparse: CompressedMatrix, dense: F32, out: F32, start: int, stop: int) -> None:
    """`out[start:stop] += sparse[start:stop] @ dense`"""
    _add_product(sparse, dense.ravel(), out.ravel(), start, stop, allocate_aligned(1, out.shape[1]).ravel())


@intrinsic
def _add_scaled(_: Any, target: Any, offset: Any, source: Any, start: Any, scale: Any) -> Any:
    """`target[offset : offset + LANES] += scale * source[start : start + LANES]`"""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.FloatType(), LANES)
        target_pointer = emit_pointer(builder, *arguments[:2], to=vector)
        source_pointer = emit_pointer(builder, *arguments[2:4], to=vector)
        scales = vector(ir.Undefined)
        for lane in range(LANES):
            scales = builder.insert_element(scales, arguments[4], cgutils.int32_t(lane))
        total = builder.fadd(
            builder.load(target_pointer, align=4), builder.fmul(builder.load(source_pointer, align=4), scales)
        )
        builder.store(total, target_pointer, align=4)

    return types.void(target, types.intp, source, types.intp, types.float32), generate


@kernel
def _add_product(sparse: CompressedMatrix, dense: F32, out: F32, start: int, stop: int, partial: F32) -> None:
    indptr, indices, weights = sparse
    width, last_entry = len(partial), len(indices) - 1
    for i in range(start, stop):
        for block_start in range(indptr[i], indptr[i + 1], _SUM_BLOCK_SIZE):
            for entry in range(block_start, min(block_start + _SUM_BLOCK_SIZE, indptr[i + 1])):
                row, weight = indices[np.uint64(entry)] * width, weights[np.uint64(entry)]
                prefetch_row = indices[np.uint64(min(entry + _PREFETCH_DISTANCE, last_entry))] * width
                for lane in range(0, width, LANES):
                    prefetch(dense, prefetch_row + lane)
                    _add_scaled(partial, lane, dense, row + lane, weight)
            for lane in range(0, width, LANES):
                _add_scaled(out, i * width + lane, partial, lane, np.float32(1))
                _add_scaled(partial, lane, partial, lane, np.float32(-1))
