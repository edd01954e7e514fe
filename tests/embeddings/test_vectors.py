"""Storage and search of vectors, against NumPy. A hashing encoder makes the expected vectors cheap to compute."""

import multiprocessing
import random
import zlib
from concurrent.futures import ProcessPoolExecutor

import msgspec
import numpy as np
import pyarrow as pa
import pytest

import streamidx
from streamidx.errors import DamagedIndexError, InputError, OptionError
from streamidx.indexer import embed
from streamidx.storage.manifest import read_manifest, write_manifest


class HashingEncoder:
    def __init__(self, seed=0):
        self.seed, self.text_count = seed, 0

    def encode(self, texts):
        self.text_count += len(texts)
        return [np.random.default_rng([self.seed, zlib.crc32(text.encode())]).normal(size=37) for text in texts]


def make_table(start, stop):
    rng, rows = random.Random(start), range(start, stop)
    texts = [" ".join(f"w{rng.randrange(12)}" for _ in range(rng.randint(2, 8))) + f" row{row}" for row in rows]
    return pa.table({"id": [f"d{row}" for row in rows], "text": texts, "parity": [row % 2 for row in rows]})


def build_embedded(path, start=0, stop=40, seed=0):
    streamidx.build(make_table(start, stop), path, keep=["parity"])
    streamidx.embed_documents(path, HashingEncoder(seed))
    return streamidx.open(path)


def encode_normalized(texts):
    vectors = np.array(HashingEncoder().encode(texts))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def assert_vectors_match_texts(path):
    index = streamidx.open(path)
    expected = encode_normalized(index.documents().read_all()["text"].to_pylist())
    np.testing.assert_allclose(np.vstack(list(index.vectors())), expected, atol=0.004)
    assert not streamidx.check(path)


@pytest.fixture
def index(tmp_path, shrink, monkeypatch):
    """Its stores and shards have different boundaries, and a store takes several tasks."""
    shrink()
    monkeypatch.setattr("streamidx.indexer.store_compaction._SMALL_ROWS", 15)
    monkeypatch.setattr(embed, "_TRANSFORMER_TASK_ROWS", 4)
    return build_embedded(tmp_path / "index")


def test_vectors_follow_their_rows(index, tmp_path):
    streamidx.delete(index.path, ["d0", "d7", "d39"])
    assert_vectors_match_texts(index.path)
    streamidx.append(index.path, make_table(40, 43))
    for scoring in "dense", "hybrid":
        with pytest.raises(OptionError, match=r"3 of the 40 rows .*embed_documents"):
            index.reopen().search("w1", scoring=scoring, model=HashingEncoder())
    assert streamidx.embed_documents(index.path, HashingEncoder()).encoded == 3
    assert streamidx.embed_documents(index.path, HashingEncoder()).encoded == 0
    other = build_embedded(tmp_path / "other", 50, 53)
    assert_vectors_match_texts(streamidx.merge([other.path, index.path], tmp_path / "merged").path)


def compute_expected_scores(index, vector, bm25_hits, scoring):
    scores = np.vstack(list(index.vectors())) @ vector
    if scoring == "dense":
        return scores
    bm25 = np.zeros(len(index))
    bm25[[hit.row for hit in bm25_hits]] = [hit.score for hit in bm25_hits]
    return ((scores - scores.min()) / np.ptp(scores) + bm25 / (bm25.max() or 1)) / 2


@pytest.mark.parametrize("scoring", ["dense", "hybrid"])
def test_search_equals_exhaustive_scoring(index, scoring):
    options, texts = {"scoring": scoring, "model": HashingEncoder()}, ["w1 w5", "unknown", "w3"]
    for text in texts:
        expected = compute_expected_scores(index, encode_normalized([text])[0], index.search(text, 40, "bm25"), scoring)
        hits = index.search(text, 40, **options)
        assert [hit.row for hit in hits] == np.argsort(-expected).tolist()
        np.testing.assert_allclose([hit.score for hit in hits], np.sort(expected)[::-1], atol=1e-4)
        assert index.search(text, 3, offset=2, **options) == hits[2:5]
        assert index.search(text, 5, where="parity = 1", **options) == [hit for hit in hits if hit.row % 2][:5]
        assert index.search(text, 5, match="w2", **options) == [hit for hit in hits if "w2" in hit.text.split()][:5]
    for expressions in None, ["w2", "w4", "row3"] * 12:
        table = index.search_many(texts * 12, 4, match=expressions, **options)
        pairs = enumerate(zip(texts * 12, expressions or [None] * 36, strict=True))
        expected = [(i, hit.id, hit.score) for i, (t, m) in pairs for hit in index.search(t, 4, match=m, **options)]
        assert list(zip(*table.select(["query", "id", "score"]).to_pydict().values(), strict=True)) == expected
    assert index.search(" ", **options) == []
    assert index.search(match="w2", **options) == index.search(match="w2", scoring="bm25")


@pytest.mark.parametrize("scoring", ["dense", "hybrid"])
def test_a_blank_query_in_a_batch_returns_its_matches_in_row_order(index, scoring):
    actual = index.search_many([""], 5, match=["w2"], scoring=scoring, model=HashingEncoder())
    assert actual.num_rows == 5 and actual == index.search_many([""], 5, match=["w2"], scoring="bm25")


def test_a_blank_document_does_not_widen_the_hybrid_range(tmp_path):
    class NarrowEncoder:
        def encode(self, texts):
            return [[10, len(text)] for text in texts]

    path = streamidx.build(pa.table({"text": ["aa", "", "aaaa", "aaaaa"]}), tmp_path / "index").path
    streamidx.embed_documents(path, NarrowEncoder())
    hits = streamidx.open(path).search("bb", scoring="hybrid", model=NarrowEncoder())
    assert [hit.row for hit in hits] == [0, 2, 1, 3]
    assert [hit.score for hit in hits] == pytest.approx([0.5, 0.266, 0, 0], abs=0.01)


def test_an_object_is_refused_in_other_processes(tmp_path):
    path = streamidx.build(make_table(0, 3), tmp_path / "index").path
    executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with executor, pytest.raises(OptionError, match="Other processes cannot call a HashingEncoder object"):
        streamidx.embed_documents(path, HashingEncoder(), executor=executor)


def test_a_search_does_not_pickle_a_model_object(index, monkeypatch):
    pickled = []
    monkeypatch.setattr(HashingEncoder, "__getstate__", lambda model: pickled.append(model), raising=False)
    assert index.search("w1", scoring="dense", model=HashingEncoder()) and not pickled


def test_similar_uses_the_stored_vector(index):
    vectors = np.vstack(list(index.vectors()))
    assert [hit.row for hit in index.similar("d21", 5, "dense")] == np.argsort(-vectors @ vectors[21])[1:6].tolist()
    assert {hit.row for hit in index.similar("d21", 40, "hybrid")} == set(range(40)) - {21}


def test_another_model_is_an_error(index, tmp_path):
    with pytest.raises(OptionError, match="different model"):
        index.search("w1", scoring="dense", model=HashingEncoder(1))
    with pytest.raises(OptionError, match="Pass that object"):
        index.search("w1", scoring="dense")
    with pytest.raises(OptionError, match="overwrite=True"):
        streamidx.embed_documents(index.path, HashingEncoder(1))
    other = build_embedded(tmp_path / "other", 50, 53, seed=1)
    merged = streamidx.merge([index.path, other.path], tmp_path / "merged")
    with pytest.raises(OptionError, match="3 of the 43 rows"):
        merged.similar("d1", scoring="dense")
    assert streamidx.embed_documents(merged.path, HashingEncoder()).encoded == 3
    assert streamidx.embed_documents(other.path, HashingEncoder(), overwrite=True).encoded == 3
    assert_vectors_match_texts(merged.path)
    assert_vectors_match_texts(other.path)


def test_interrupted_run_resumes(tmp_path, monkeypatch):
    def interrupt(update):
        if update.done == 6:
            raise KeyboardInterrupt

    monkeypatch.setattr(embed, "_TRANSFORMER_TASK_ROWS", 4)
    path, encoder = streamidx.build(make_table(0, 40), tmp_path / "index").path, HashingEncoder()
    with pytest.raises(KeyboardInterrupt):
        streamidx.embed_documents(path, HashingEncoder(), progress=interrupt, workers=1)
    with pytest.raises(OptionError, match="has no vectors"):
        streamidx.open(path).vectors()
    streamidx.embed_documents(path, encoder)
    assert encoder.text_count == 16 + 1  # The probe text identifies the object.
    assert_vectors_match_texts(path)


def test_check_covers_vectors(index):
    manifest = read_manifest(index.path)
    first = manifest.stores[0]
    vectors = msgspec.structs.replace(first.vectors, model=msgspec.structs.replace(first.vectors.model, dimensions=38))
    stores = (msgspec.structs.replace(first, vectors=vectors), *manifest.stores[1:])
    write_manifest(index.path, msgspec.structs.replace(manifest, stores=stores))
    assert "code and scale counts" in streamidx.check(index.path)[0]
    write_manifest(index.path, manifest)
    with (index.path / vectors.file.name).open("r+b") as file:
        file.seek(70)
        file.write(b"corrupt")
    assert vectors.file.name in streamidx.check(index.path)[0]
    with pytest.raises(DamagedIndexError):
        streamidx.open(index.path).similar("d30", scoring="dense")


def test_invalid_input_is_refused(tmp_path):
    class NanEncoder:
        def encode(self, texts):
            return [[np.nan if "row1" in text else 1.0] for text in texts]

    path = streamidx.build(make_table(0, 3), tmp_path / "index").path
    with pytest.raises(InputError, match="NaN"):
        streamidx.embed_documents(path, NanEncoder())
    with pytest.raises(OptionError, match="an object with encode"):
        streamidx.embed_documents(path, 3)
    with pytest.raises(InputError, match="has none of"):
        streamidx.embed_documents(path, tmp_path)
    with pytest.raises(OptionError, match="neither a directory"):
        streamidx.embed_documents(path, tmp_path / "missing")
    streamidx.build(make_table(0, 3), path, store_text=False, overwrite=True)
    with pytest.raises(OptionError, match="store_text=False"):
        streamidx.embed_documents(path, HashingEncoder())
