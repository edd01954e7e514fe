"""A row's terms from its stored text, against a scan of its shard."""

import pytest

from streamidx.analysis import Analyzer
from streamidx.options import Analysis
from streamidx.postings.reader import ShardReader
from streamidx.search import term_vectors
from tests.model import random_texts

TEXTS = [*random_texts(1, 30), "", "Running dogs " * 300, "日本の人口"]


@pytest.fixture(autouse=True)
def _prefer_text(shrink, monkeypatch):
    shrink()
    monkeypatch.setattr(term_vectors, "_TEXT_COST", -1)
    monkeypatch.setattr(term_vectors, "_TOKEN_COST", 0)


def read_vectors(index, analyzer):
    vectors = (term_vectors.read_term_vector(index.reader, analyzer, row) for row in range(len(index)))
    return [[array.tolist() for array in vector] for vector in vectors]


@pytest.mark.parametrize("options", [{}, {"stem": "en", "ngrams": (1, 2), "min_df": 2}, {"char_ngrams": (2, 3)}])
def test_the_text_gives_the_terms_without_a_scan(build_index, monkeypatch, options):
    index = build_index(TEXTS, **options)
    expected = read_vectors(index, None)
    monkeypatch.delattr(ShardReader, "read_row_terms")
    assert read_vectors(index, index.searcher.analyzer) == expected


def test_an_analyzer_that_gives_other_terms_changes_nothing(build_index):
    index = build_index(TEXTS, stem="en")
    assert read_vectors(index, Analyzer(Analysis())) == read_vectors(index, None)


def test_counts_include_boosts(build_index):
    index = build_index(TEXTS, {"title": TEXTS[::-1]}, text_column=["title", "text"], boost={"title": 3})
    assert read_vectors(index, index.searcher.analyzer) == read_vectors(index, None)
