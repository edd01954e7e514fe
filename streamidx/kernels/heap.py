"""A binary min-heap of 64-bit keys, and heapsort. numba's own sort allocates, which kernels cannot."""

import numpy as np

from streamidx.kernels.jit import inline, subroutine
from streamidx.kernels.types import U64, uint64


@inline
def sift_down(heap: U64, node: int, key: np.uint64) -> None:
    """Replace the key at an unsigned position whose subtrees are heaps, and restore the heap order below it."""
    one, size = uint64(1), uint64(len(heap))
    while node + node + one < size:
        child = node + node + one
        child += uint64(heap[min(child + one, size - one)] < heap[child])
        if key < heap[child]:
            break
        heap[node], node = heap[child], child
    heap[node] = key


@subroutine
def sort_descending(keys: U64) -> None:
    for node in range(len(keys) // 2 - 1, -1, -1):
        sift_down(keys, uint64(node), keys[node])
    for last in range(len(keys) - 1, 0, -1):
        key, keys[last] = keys[last], keys[0]
        sift_down(keys[:last], uint64(0), key)
