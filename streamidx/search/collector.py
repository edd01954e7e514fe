"""Collects hits. A hit is one integer key: a higher key has a higher score, or an equal score and an earlier row."""

from typing import NamedTuple

import numpy as np

from streamidx.kernels.heap import sift_down, sort_descending
from streamidx.kernels.jit import inline
from streamidx.kernels.types import F32, I64, U64, int64, uint64

# Hits score above 0.
MIN_SCORE = float(np.finfo(np.float32).tiny)
# A positive float32 leaves 33 bits of a word.
_ROW_BITS = uint64(33)
_LAST_ROW = uint64(2**33 - 1)


class Collector(NamedTuple):
    """For each query, a min-heap of k keys, where 0 is no hit. If k is 0, one unordered list for all the queries."""

    k: int
    min_score: float
    keys: U64
    sizes: I64  # each query's hit count


def split_keys(keys: U64) -> tuple[I64, F32]:
    return (~keys & _LAST_ROW).view(np.int64), (keys >> _ROW_BITS).astype(np.uint32).view(np.float32)


@inline
def make_key(score: np.float32, row: int) -> np.uint64:
    return uint64(np.float32(score).view(np.uint32)) << _ROW_BITS | (_LAST_ROW - uint64(row))


@inline
def _get_score(key: np.uint64) -> np.float32:
    return np.uint32(key >> _ROW_BITS).view(np.float32)


@inline
def get_threshold(collector: Collector, query: int) -> float:
    if collector.k == 0:
        return collector.min_score
    return max(collector.min_score, float(_get_score(collector.keys[query * collector.k])))


@inline
def insert_top_k(collector: Collector, query: int, key: np.uint64) -> None:
    heap, node = collector.keys[query * collector.k : (query + 1) * collector.k], uint64(0)
    if collector.sizes[query] < collector.k:
        # Filling from the leaves up takes linear time, and leaves 0 on top until the heap is full.
        collector.sizes[query] += 1
        node = uint64(collector.k - collector.sizes[query])
    elif key < heap[0]:
        return
    sift_down(heap, node, key)


@inline
def drain_top_k(collector: Collector, offset: int, rows: I64, scores: F32) -> int:
    """Write the first query's hits from rank `offset` on, the best first, and return their count."""
    keys = collector.keys[collector.k - collector.sizes[0] : collector.k]
    sort_descending(keys)
    for i, key in enumerate(keys[offset:]):
        rows[i], scores[i] = int64(~key & _LAST_ROW), _get_score(key)
    return len(keys[offset:])
