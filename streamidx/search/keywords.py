"""The terms with the highest weights in a document."""

from typing import NamedTuple

import numpy as np

from streamidx.kernels.jit import inline, kernel
from streamidx.kernels.sparse import Sparse, compute_offsets, get_entry_range, make_single_list
from streamidx.kernels.types import F32, F64, I64, U64, int64
from streamidx.reader.index_reader import IndexReader
from streamidx.search.collector import Collector, insert_top_k, make_key, split_keys
from streamidx.search.term_vectors import TermVector
from streamidx.weighting import WeightingScheme, compute_idfs, compute_row_weights

_MAX_KEY = np.uint64(2**64 - 1)


class Keyword(NamedTuple):
    term: str
    weight: float  # as in the matrix


class TopTerms(NamedTuple):
    """Each row's terms, by descending weight and then in term order, one row after the other."""

    sizes: I64
    terms: I64  # the rows' indices
    weights: F32


def find_keywords(reader: IndexReader, vector: TermVector, k: int) -> list[Keyword]:
    term_ids, counts, df = vector
    lengths = counts.sum(dtype=np.int64, keepdims=True)
    _, positions, weights = select_top_terms(reader.scheme, make_single_list(counts), lengths, df, k)
    order = positions.argsort()
    terms = reader.vocabulary.look_up_terms(term_ids[positions[order]]).to_list()
    return [Keyword(terms[i], weight) for i, weight in zip(order.argsort().tolist(), weights.tolist(), strict=True)]


def select_top_terms(scheme: WeightingScheme, rows: Sparse, lengths: I64, df: I64, k: int) -> TopTerms:
    """The rows' indices are sorted, and point into `df`. A term without weight is never among them."""
    weights = compute_row_weights(scheme, rows, compute_idfs(scheme, df), lengths)
    offsets = compute_offsets(np.minimum(rows.offsets[1:] - rows.offsets[:-1], min(k, len(df))))
    keys, sizes = np.zeros(offsets[-1], np.uint64), np.zeros(rows.size, np.int64)
    _select_top_terms(rows, weights, offsets, np.zeros(min(k, len(df)), np.uint64), keys, sizes)
    return TopTerms(sizes, *split_keys(keys[keys != 0]))


@kernel
def _select_top_terms(rows: Sparse, weights: F64, offsets: I64, heap: U64, keys: U64, sizes: I64) -> None:
    for row in range(len(sizes)):
        collector = Collector(offsets[row + 1] - offsets[row], 0.0, heap, sizes[row : row + 1])
        for entry in get_entry_range(rows, row):
            if weights[entry] > 0:
                insert_top_k(collector, int64(0), make_key(np.float32(weights[entry]), int64(rows.indices[entry])))
        _drain_heap(collector, keys[offsets[row] :])


@inline
def _drain_heap(collector: Collector, out: U64) -> None:
    """Write out a single heap, highest first. Each key in turn is pushed off the top by one above them all."""
    size = collector.sizes[0]
    while collector.sizes[0] < collector.k:
        insert_top_k(collector, int64(0), _MAX_KEY)
    for i in range(size):
        out[size - 1 - i] = collector.keys[0]
        insert_top_k(collector, int64(0), _MAX_KEY)
    collector.sizes[0] = size
