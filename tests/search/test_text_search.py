"""The single-call search against the batch, which analyzes and weighs queries in separate steps."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import streamidx
from streamidx.analysis.query_counter import MAX_QUERY_TERMS
from streamidx.analysis.tokenizer import WINDOW_BYTES
from streamidx.search import text_search

WORDS = "the The a Straße cafe\u0301 café ΟΔΟΣ running runs 蓝色鲸 हिन्दी 한국어 ﷺ x_1 42 it's \ud800 \0 -".split()  # noqa: SIM905


def generate_texts(seed, size):
    rng, words = np.random.default_rng(seed), [*WORDS, *(f"w{number}" for number in range(30))]
    return [" ".join(words[i] for i in rng.integers(len(words), size=rng.integers(9))) for _ in range(size)]


def generate_documents(size):
    return [text.encode(errors="replace").decode() for text in generate_texts(0, size)]


def search_singly(index, queries, **options):
    return [(hit.id, hit.score, hit.row) for query in queries for hit in index.search(query, **options)]


def search_in_batch(index, queries, **options):
    table = index.search_many(queries, **options).to_pydict()
    return list(zip(table["id"], table["score"], table["row"], strict=True))


@pytest.mark.parametrize(
    "analysis",
    [
        {},
        {"tokenizer": "sklearn"},
        {"lowercase": False, "strip_accents": True, "min_df": 27},
        {"stem": "en", "stop_words": "en"},
        {"ngrams": (1, 2)},
        {"char_ngrams": (2, 3)},
        {"token_pattern": r"\S+"},
        {"max_doc_tokens": 3},
    ],
    ids=str,
)
def test_hits_equal_those_of_a_batch(build_index, analysis):
    index, queries = build_index(generate_documents(300), **analysis), generate_texts(1, 60)
    for options in ({}, {"scoring": "bm25", "k": 4, "offset": 3}, {"offset": 1000}):
        actual = search_singly(index, queries, **options)
        assert actual == search_in_batch(index, queries, **options)
        assert bool(actual) == (options != {"offset": 1000})


@pytest.mark.parametrize("analysis", [{}, {"char_ngrams": (3, 5)}], ids=str)
def test_queries_around_the_buffer_sizes(build_index, analysis):
    numbers = " ".join(map(str, range(3000)))
    index = build_index([*generate_documents(50), numbers, "a b", "z" * WINDOW_BYTES], **analysis)
    queries = [numbers[:size] for size in range(WINDOW_BYTES - 3, WINDOW_BYTES + 3)]
    queries += ["a " * (MAX_QUERY_TERMS // 2), "z" * WINDOW_BYTES, "ﷺ" * 2000, "蓝色" * 1300, "é" * 5000 + " a"]
    assert search_singly(index, queries) == search_in_batch(index, queries)


def test_hit_counts_and_ids_around_the_buffer_sizes(build_index):
    size = text_search.MAX_HITS + 1
    ids = [f"{'é' * (row % 90)}\n\0ÿ{row}" for row in range(size)]
    index = build_index(["a"] * size, {"id": ids}, id_column="id")
    for k in (10, 10, size - 1, size):
        assert [hit.id for hit in index.search("a", k)] == ids[:k]


def test_threads_open_vocabulary_parts_and_stores_as_they_need_them(build_index, shrink):
    shrink(chunk_rows=4, shard_rows=4)
    texts = [f"{text} u{row}" for row, text in enumerate(generate_documents(280))]
    built = build_index(texts)
    assert len(built.reader.shards) > text_search.MAX_SCHEDULED_SHARDS
    assert len(built.reader.vocabulary.ref.parts) > 1
    index = streamidx.open(built.path)
    with ThreadPoolExecutor(4) as pool:
        actual = [hit for hits in pool.map(lambda text: search_singly(index, [text]), texts) for hit in hits]
    assert actual == search_in_batch(built, texts)


def test_a_cached_request_is_not_reused_for_an_equal_value_of_another_type(build_index):
    index = build_index(["a b", "a c", "a"])
    assert len(index.search("a", 1)) == 1
    with pytest.raises(streamidx.StreamidxError, match="not True"):
        index.search("a", True)
    assert [hit.row for hit in index.search("a", require=(word for word in ["c"]))] == [1]
