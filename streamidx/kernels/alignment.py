"""Arrays for SIMD kernels, aligned so that no vector load spans two cache lines."""

import math

import numpy as np

from streamidx.kernels.types import F32

CACHE_LINE_FLOATS = 16


def allocate_aligned(*shape: int) -> F32:
    """Return zeros that start at a cache line."""
    size = math.prod(shape)
    array = np.zeros(size + CACHE_LINE_FLOATS, np.float32)
    return array[-(array.ctypes.data // array.itemsize) % CACHE_LINE_FLOATS :][:size].reshape(shape)
