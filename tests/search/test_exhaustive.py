"""Exhaustive evaluation against MaxScore."""

import numpy as np
import pyarrow as pa
import pytest

import streamidx
from streamidx.kernels.sparse import Sparse, make_single_list
from streamidx.search import top_k
from streamidx.search.queries import make_query_batch
from streamidx.search.scorer import Scorer
from streamidx.weighting import WeightingScheme
from tests.search.test_exactness import generate_texts


@pytest.mark.parametrize("options", [{}, {"tf": "log", "idf": "plain", "min_df": 2}])
def test_both_algorithms_give_the_same_bits(build_index, shrink, monkeypatch, options):
    shrink(chunk_rows=100, shard_rows=100, range_bytes=1 << 20)
    texts = generate_texts(np.random.default_rng(0), 250)
    index, queries = build_index(texts, {"year": np.arange(250) % 5}, **options), [*texts[:40], "unknown w3"]

    def collect_results(is_exhaustive):
        monkeypatch.setattr(top_k, "is_exhaustive_faster", lambda queries, shard: is_exhaustive)
        return [
            index.search_many(queries, 7),
            index.search_many(queries, 1000, "bm25", where="year > 1"),
            [index.similar(row, 5) for row in range(0, 250, 20)],
            streamidx.neighbors(index, k=3, min_score=0.3),
            streamidx.neighbors(index, k=3, against=pa.table({"text": queries})),
        ]

    assert collect_results(True) == collect_results(False)


def test_a_long_query_has_the_same_term_order_from_either_sort():
    rng = np.random.default_rng(0)
    scorer = Scorer(False, WeightingScheme(0, 0, 0, 10_000), 0.0, 0.0, np.zeros(1, np.float32))
    counts, df = rng.geometric(0.3, 1000).astype(np.uint32), rng.integers(0, 10_000, 1000)
    in_order = make_single_list(counts)
    reversed_order = Sparse(in_order.offsets, in_order.indices[::-1].copy(), counts[::-1].copy())
    actual, expected = (make_query_batch(scorer, rows, np.arange(1000), df) for rows in (in_order, reversed_order))
    assert all(map(np.array_equal, actual, expected))


def test_only_a_long_query_on_few_rows_is_evaluated_exhaustively(build_index):
    def is_exhaustive(texts, query):
        searcher = build_index(texts).searcher
        queries = searcher.make_text_queries([query], searcher.prepare_request(1, "cosine", {}).scorer)
        return top_k.is_exhaustive_faster(queries, searcher.reader.shards[0])

    book = " ".join(f"w{i}" for i in range(1000))
    assert is_exhaustive([book] * 5, book)
    assert not is_exhaustive([book] * 5, "w1 w2") and not is_exhaustive(book.split(), book)
