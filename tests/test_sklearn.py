import importlib
import io
import pickle
import subprocess
import sys
import warnings

import numpy as np
import pytest
import sklearn
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.feature_extraction import text as sklearn_text
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from streamidx import sklearn as streamidx_text
from tests.model import random_texts

NAMES = ["CountVectorizer", "TfidfVectorizer"]
WORDS = ["the", "The", "of", "a", "cat", "CAT", "dog", "x_1", "café", "cafe\u0301", "ΟΔΟΣ", "İz", "中文", "\ud800", "?"]
TEXTS = st.lists(
    st.lists(st.sampled_from([*WORDS, " ", " ", " ", " ", "\n\n", ", "]), max_size=20).map("".join), max_size=8
)
COUNTING = {
    "strip_accents": ["ascii", "unicode", str.swapcase],
    "lowercase": [False],
    "preprocessor": [str.upper],
    "tokenizer": [str.split],
    "stop_words": ["english", ["the", "Cat", ""]],
    "token_pattern": [r"\S+", r"\w*", r"(\w)\w", r"(a)(b)"],
    "ngram_range": [(1, 2), (2, 4), (0, 1), (2, 1)],
    "analyzer": ["char", "char_wb", lambda text: map(len, text.split())],
    "max_df": [0.5, 3],
    "min_df": [2, 0.3, 0.0],
    "max_features": [1, 5],
    "vocabulary": [["dog", "cat", "never", "the cat"], {"the": 1, "ca": 0}],
    "binary": [True],
    "dtype": [np.float32, np.int8, bool, None],
}
WEIGHTING = {"norm": ["l1", None], "use_idf": [False], "smooth_idf": [False], "sublinear_tf": [True]}


def sample_parameters(choices):
    settings = [(name, value) for name, values in choices.items() for value in values]
    return st.lists(st.sampled_from(settings), max_size=4).map(dict)


def record_behavior(vectorizer, documents, new_documents):
    """The matrices, and all else that a user can see: attributes, warnings and errors."""
    matrices, observations = [], []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            matrices += [vectorizer.fit_transform(documents)]
            matrices += [vectorizer.transform(new_documents), vectorizer.transform(new_documents[:1])]
            observations += [
                vectorizer.vocabulary_,
                vectorizer.fixed_vocabulary_,
                np.array(getattr(vectorizer, "idf_", [])).tolist(),
            ]
        except (AttributeError, TypeError, ValueError) as error:
            observations += [type(error), str(error)]
    observations += [(type(m), m.shape, m.dtype, m.indices.dtype, m.nnz) for m in matrices]
    return matrices, observations + [str(warning.message) for warning in caught]


def assert_matches_sklearn(name, options, documents, new_documents):
    (actual_matrices, actual), (expected_matrices, expected) = (
        record_behavior(getattr(m, name)(**options), documents, new_documents) for m in (streamidx_text, sklearn_text)
    )
    assert actual == expected
    for a, b in zip(actual_matrices, expected_matrices, strict=True):
        np.testing.assert_allclose(a.toarray(), b.toarray(), rtol=1e-6 if a.dtype == np.float32 else 1e-13)


@settings(max_examples=400)
@given(sample_parameters(COUNTING), TEXTS, TEXTS)
@example({"analyzer": "char_wb"}, ["\ud800 ?"], ["?", "\ud800"])
def test_counts_equal_scikit_learns(options, documents, new_documents):
    assert_matches_sklearn("CountVectorizer", options, documents, new_documents)


@settings(max_examples=300)
@given(sample_parameters(COUNTING), sample_parameters(WEIGHTING), TEXTS, TEXTS)
def test_weights_equal_scikit_learns(counting, weighting, documents, new_documents):
    assert_matches_sklearn("TfidfVectorizer", counting | weighting, documents, new_documents)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "options", [{}, {"max_features": 700, "ngram_range": (1, 2)}, {"max_features": 90, "binary": True}]
)
def test_many_batches_and_many_ties(name, options):
    texts = random_texts(1, 2100, words=900)
    assert_matches_sklearn(name, options, texts, texts[:1024])


@pytest.mark.parametrize("options", [{}, {"lowercase": False}, {"strip_accents": "ascii"}])
@pytest.mark.parametrize("document", [None, np.nan, 5, b"caf\xc3\xa9", b"\xff", np.str_("dog"), ["dog"]])
def test_documents_that_are_not_strings(options, document):
    assert_matches_sklearn("CountVectorizer", options, ["the cat", document], ["cat"])


def test_files_and_generators_are_read(tmp_path):
    (tmp_path / "a").write_bytes("café cat".encode("latin-1"))
    for input_type, document in [("filename", str(tmp_path / "a")), ("file", io.StringIO("café cat"))]:
        vectorizer = streamidx_text.CountVectorizer(input=input_type, encoding="latin-1").fit(iter([document]))
        assert vectorizer.vocabulary_ == {"café": 0, "cat": 1}
    assert vectorizer.set_params(input="filename").transform([str(tmp_path / "a")]).sum() == 2


def test_a_subclass_may_change_the_analysis():
    class Truncating(streamidx_text.TfidfVectorizer):
        def build_tokenizer(self):
            return lambda text: [word[:3] for word in text.split()]

    assert Truncating().fit(["cats catch dogs"]).vocabulary_ == {"cat": 0, "dog": 1}


def test_a_replaced_idf_and_the_sparse_interface_are_honoured():
    vectorizer = streamidx_text.TfidfVectorizer(norm=None).fit(["cat dog", "dog"])
    vectorizer.idf_ = np.array([2, 5])
    with sklearn.config_context(sparse_interface="sparray"):
        matrix = vectorizer.transform(["cat cat dog"])
    assert type(matrix).__name__ == "csr_array" and matrix.toarray().tolist() == [[4, 5]]


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_an_infinite_idf_is_an_error():
    fitted = streamidx_text.TfidfVectorizer(vocabulary=["cat", "dog"], smooth_idf=False).fit(["cat"])
    assert fitted.transform(["cat"]).toarray().tolist() == [[1, 0]]
    with pytest.raises(ValueError, match="infinity"):
        fitted.transform(["cat dog"])


def test_boolean_counts_rank_terms_by_their_documents():
    assert streamidx_text.CountVectorizer(max_features=1, dtype=bool).fit(["aa bb bb bb", "aa"]).vocabulary_ == {
        "aa": 0
    }


def test_grid_search_clone_and_pickle():
    texts = random_texts(2, 60)
    labels = ["w1" in text.split() for text in texts]
    grid = {"tfidfvectorizer__ngram_range": [(1, 1), (1, 2)]}
    actual, expected = (
        GridSearchCV(make_pipeline(m.TfidfVectorizer(), LogisticRegression()), grid, cv=2).fit(texts, labels)
        for m in (streamidx_text, sklearn_text)
    )
    np.testing.assert_allclose(pickle.loads(pickle.dumps(actual)).predict_proba(texts), expected.predict_proba(texts))
    assert type(clone(actual.best_estimator_[0])) is streamidx_text.TfidfVectorizer


def test_scikit_learns_own_tests_pass_with_these_classes(tmp_path):
    (tmp_path / "swap.py").write_text(
        "import streamidx.sklearn as replacement, sklearn.feature_extraction.text as original\n"
        "original.CountVectorizer = replacement.CountVectorizer\n"
        "original.TfidfVectorizer = replacement.TfidfVectorizer\n"
        "def pytest_runtest_setup(item): assert item.module.TfidfVectorizer is replacement.TfidfVectorizer\n"
    )
    tests = importlib.util.find_spec("sklearn.feature_extraction.tests.test_text").origin
    arguments = [sys.executable, "-m", "pytest", "-q", "-p", "swap", "-p", "no:cacheprovider", tests]
    result = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]
