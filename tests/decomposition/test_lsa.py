import re
import shutil

import numpy as np
import pyarrow as pa
import pytest
from sklearn.decomposition import PCA, TruncatedSVD

import streamidx
from streamidx.decomposition import randomized_svd
from streamidx.errors import LimitError, OptionError, StorageError
from streamidx.options import MB
from streamidx.reader import shard_stream
from tests.model import random_texts

TEXTS = [*random_texts(5, 150, words=200), ""]
WIDE_TEXTS = [" ".join(random_texts(seed, 8, words=600)) for seed in range(90)]


@pytest.fixture
def build(tmp_path, shrink, monkeypatch):
    shrink(chunk_rows=30, shard_rows=60)
    monkeypatch.setattr(randomized_svd, "_TASK_VALUES", 2000)
    return lambda texts=TEXTS, **options: streamidx.build(streamidx.texts(texts), tmp_path / "index", **options)


@pytest.mark.parametrize("weighting", [{}, {"idf": "none", "norm": "none", "min_df": 2}])
@pytest.mark.parametrize(
    ("center", "reference"), [(True, PCA(8, svd_solver="full")), (False, TruncatedSVD(8, algorithm="arpack"))]
)
@pytest.mark.parametrize("texts", [TEXTS, WIDE_TEXTS], ids=["term space", "document space"])
def test_results_agree_with_scikit_learn(build, tmp_path, center, reference, weighting, texts):
    index = build(texts, **weighting)
    assert (2 * index.shape[0] <= index.shape[1]) == (texts is WIDE_TEXTS)
    result = streamidx.lsa(index, tmp_path / "lsa", components=8, center=center)
    expected = reference.fit_transform(index.matrix().toarray().astype(np.float64))
    np.testing.assert_allclose(result.documents, expected, atol=1e-4)
    for name in ("components", "explained_variance", "explained_variance_ratio", "singular_values"):
        np.testing.assert_allclose(getattr(result, name), getattr(reference, f"{name}_"), rtol=1e-5, atol=2e-5)
    terms = index.vectorizer().get_feature_names_out()
    assert result.top_terms == [list(terms[np.argsort(-c, kind="stable")[:10]]) for c in result.components]


@pytest.mark.parametrize("texts", [TEXTS, WIDE_TEXTS], ids=["term space", "document space"])
def test_weak_components_survive_beside_a_huge_document(build, tmp_path, texts):
    index = build([*texts, "huge " * 100_000], idf="none", norm="none")
    result = streamidx.lsa(index, tmp_path / "lsa", components=8, passes=8)
    expected = np.linalg.svd(index.matrix().toarray().astype(np.float64), compute_uv=False)
    np.testing.assert_allclose(result.singular_values, expected[:8], rtol=1e-3)


@pytest.mark.parametrize("texts", [TEXTS, WIDE_TEXTS], ids=["term space", "document space"])
def test_only_the_seed_changes_the_result(build, tmp_path, monkeypatch, texts):
    index = build(texts)

    def compute_vectors(**options):
        return streamidx.lsa(index, tmp_path / "lsa", components=4, passes=2, overwrite=True, **options).documents

    first = compute_vectors(workers=1)
    assert np.array_equal(first, compute_vectors(workers=3)) and not np.array_equal(first, compute_vectors(seed=1))
    monkeypatch.setattr(randomized_svd, "_estimate_cache_memory", lambda shard, terms: 1 << 40)
    assert np.array_equal(first, compute_vectors())


def test_new_text_is_projected_without_the_index(tmp_path):
    ids = ["007", "two\nlines", *map(str, range(len(TEXTS) - 2))]
    table = pa.table({"id": ids, "text": TEXTS})
    streamidx.build(table, tmp_path / "index", ngrams=(1, 2), min_df=2, stop_words=["w1"], tf="log")
    streamidx.lsa(tmp_path / "index", tmp_path / "lsa", components=5, center=True, passes=2)
    shutil.rmtree(tmp_path / "index")
    result = streamidx.open_lsa(tmp_path / "lsa")
    np.testing.assert_allclose(result.transform(TEXTS), np.load(tmp_path / "lsa" / "documents.npy"), atol=1e-6)
    assert result.ids() == ids
    (tmp_path / "lsa" / "components.npy").unlink()
    with pytest.raises(StorageError, match="not a whole result"):
        streamidx.open_lsa(tmp_path / "lsa")


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("texts", [["a b c"], ["a b c"] * 7, ["a b", "a b", "c d", "c d", "", "e"], TEXTS[:20]])
def test_a_matrix_of_low_rank_is_reproduced(build, tmp_path, texts, center):
    index = build(texts)
    result = streamidx.lsa(index, tmp_path / "lsa", center=center, passes=4)
    matrix = index.matrix().toarray()
    assert result.documents.shape == (len(texts), min(matrix.shape))
    np.testing.assert_allclose(result.documents @ result.components, matrix - center * matrix.mean(0), atol=1e-5)
    assert result.explained_variance_ratio.sum() == pytest.approx(float(len(set(texts)) > 1), abs=1e-4)


def test_the_refusal_names_settings_that_work(build, tmp_path, monkeypatch):
    index = build([f"a{n} b{n} c{n} d{n}" for n in range(500)])
    monkeypatch.setattr(randomized_svd, "_BYTES_PER_TERM", MB // 2)
    with pytest.raises(LimitError) as error:
        streamidx.lsa(index, tmp_path / "lsa", components=2)
    assert not (tmp_path / "lsa").exists()
    memory, features = re.search(r"memory='(\w+)'.*max_features=(\d+)", str(error.value)).groups()
    assert int(memory[:-2]) * MB > shard_stream.RESERVED_BYTES + 1000 * MB
    streamidx.lsa(index, tmp_path / "lsa", components=2, passes=1, memory=memory)
    streamidx.reweigh(index.path, max_features=features)
    assert streamidx.lsa(index.path, tmp_path / "pruned", components=2, passes=1).components.shape == (2, int(features))


def test_an_index_without_terms_is_refused(build, tmp_path):
    path = build(["", "word"]).path
    streamidx.delete(path, 1)
    with pytest.raises(OptionError, match="no terms"):
        streamidx.lsa(path, tmp_path / "lsa")


def test_the_command_prints_terms_and_draws(build, tmp_path, command):
    pytest.importorskip("matplotlib")
    index = build([r"$\x$ 中文", r"$\x$ $\y$", "a b"], token_pattern=r"\S+")
    arguments = "lsa", index.path, "-o", tmp_path / "lsa", "--plot", tmp_path / "lsa" / "map.png", "--passes", 3
    status, stdout, stderr = command(*arguments)
    assert status == 0 and stdout.splitlines()[1].split()[2] == r"$\x$," and "3 components at most" in stderr
    assert (tmp_path / "lsa" / "map.png").read_bytes().startswith(b"\x89PNG")
    assert "--overwrite" in command(*arguments)[2]
    assert "at least 2 components" in command(*arguments, "--overwrite", "--components", 1)[2]
