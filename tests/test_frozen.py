"""Files as released versions wrote them, with the results that every later release must return from them.

Never regenerate these fixtures. A new format version gets a new directory beside them. In v1:

given-ids      two shards, pruned terms, kept columns
automatic-ids  automatic ids and a skipped row
posting-lists  short, long and dense posting lists with escaped counts; two text columns, stored; a skipped row
text-files     one document per file, no stored text; a skipped file and a deleted document
lsa            a centered LSA result of posting-lists

In v2:

positions      short, sparse and dense posting lists with overflows; two text columns, one boosted; numbered ids
passages       passages of documents with given ids, in compound files

v2-vectors is an index in format 2 with the vectors of an object, in two stores.
"""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import streamidx

FROZEN = Path(__file__).parent / "frozen"
QUERIES = ["w0 w1", "w5 w23 w23", "running cafés", "鲸鱼", "echo"]
INDEX_NAMES = ["v1/given-ids", "v1/automatic-ids", "v1/posting-lists", "v1/text-files", "v2/positions", "v2/passages"]
PHRASES = ["w0 w0", "w0 w1", "w1 the w0", "echo echo echo", "鲸鱼"]
LSA_ARRAYS = ["documents", "components", "explained_variance", "explained_variance_ratio", "singular_values"]


def read_json(path):
    return json.loads(path.read_bytes())


def read_manifest(index_path):
    return read_json(index_path / "manifest.json")["index"]


def read_sources(index_path):
    return read_json(index_path / read_manifest(index_path)["sources"]["name"])


def read_skipped_rows(index_path):
    lines = (index_path / read_manifest(index_path)["skipped"]["name"]).read_bytes().splitlines()
    return [json.loads(line) for line in lines]


def flatten_json(value, key_path=()):
    """Map the key path of each leaf to its value, so that a comparison can allow keys that a later release adds."""
    if not value or not isinstance(value, dict | list):
        return {key_path: value}
    children = value.items() if isinstance(value, dict) else enumerate(value)
    return {path: leaf for key, child in children for path, leaf in flatten_json(child, (*key_path, key)).items()}


def assert_json_preserved(actual, expected, changing_keys=()):
    """Every key of `expected` is in `actual`, with the same value unless it is under one of `changing_keys`."""
    actual, expected = flatten_json(actual), flatten_json(expected)
    assert expected.keys() - actual.keys() == set()
    stable = {path: value for path, value in expected.items() if set(path).isdisjoint(changing_keys)}
    assert {path: actual[path] for path in stable} == stable


def compute_results(index_path):
    index = streamidx.open(index_path)
    matrix, first_id = index.matrix(), next(index.documents([0]))["id"][0].as_py()
    has_positions = all(shard.positions for shard in index.reader.shards)
    return {
        "phrases": index.count_phrases(PHRASES).to_pydict() if has_positions else None,
        "vocabulary": index.vocabulary().read_all().to_pydict(),
        "documents": index.documents().read_all().to_pydict(),
        "matrix": {
            "starts": matrix.indptr.tolist(),
            "columns": matrix.indices.tolist(),
            "values": matrix.data.tolist(),
        },
        "cosine": index.search_many(QUERIES, k=5).to_pydict(),
        "bm25": index.search_many(QUERIES, k=5, scoring="bm25").to_pydict(),
        "similar": {"id": [hit.id for hit in index.similar(first_id, k=3)]},
        "info": {name: [streamidx.info(index_path)[name]] for name in ("documents", "terms", "nonzeros", "skipped")},
    }


def assert_recorded_results(index_path, name):
    actual = compute_results(index_path)
    for section, columns in read_json(FROZEN / f"{name}.json").items():
        for column, values in columns.items():
            expected = pytest.approx(values, rel=1e-6) if column in ("idf", "values", "score") else values
            assert actual[section][column] == expected, (section, column)
    assert streamidx.check(index_path) == []


@pytest.mark.parametrize("name", INDEX_NAMES)
def test_a_released_index_returns_its_results_and_accepts_a_delete(name, tmp_path):
    path = shutil.copytree(FROZEN / name, tmp_path / "index")
    assert_recorded_results(path, name)
    assert streamidx.delete(path, read_json(FROZEN / f"{name}.json")["documents"]["id"][0]).removed == 1
    assert streamidx.check(path) == []


# Any write merges the small shards of these two, which changes their manifests.
@pytest.mark.parametrize("name", [name for name in INDEX_NAMES if name not in ("v1/given-ids", "v2/passages")])
def test_reweigh_preserves_the_manifest_and_the_sources(name, tmp_path):
    path = shutil.copytree(FROZEN / name, tmp_path / "index")
    manifest = read_manifest(path)
    assert streamidx.reweigh(path, tf="binary").changed
    assert streamidx.reweigh(path, tf=manifest["weighting"]["tf"]).changed
    assert_json_preserved(read_manifest(path), manifest, changing_keys=("name", "size", "digest", "fields"))
    assert streamidx.open(path).documents().schema == streamidx.open(FROZEN / name).documents().schema
    assert_json_preserved(read_sources(path), read_sources(FROZEN / name))
    assert_recorded_results(path, name)


def test_append_preserves_table_sources_and_skipped_rows(tmp_path):
    frozen_path, source = FROZEN / "v1/posting-lists", tmp_path / "more.csv"
    path = shutil.copytree(frozen_path, tmp_path / "index")
    source.write_text("key,title,body,year,note\nnew,w0,echo,2001,x\nbad,1,2,3,4,5,6\n")
    report = streamidx.append(path, source)
    assert (report.added, report.skipped) == (1, 1)
    assert_json_preserved(read_sources(path), read_sources(frozen_path))
    old_row, new_row = read_skipped_rows(path)
    assert [old_row] == read_skipped_rows(frozen_path)
    assert new_row.keys() >= old_row.keys()
    assert streamidx.delete(path, "new").removed == 1
    actual, expected = compute_results(path), compute_results(frozen_path)
    assert actual | {"info": None} == expected | {"info": None}


def test_append_preserves_file_sources(tmp_path):
    frozen_path, source = FROZEN / "v1/text-files", tmp_path / "new.txt"
    path = shutil.copytree(frozen_path, tmp_path / "index")
    source.write_text("w0 echo\nw1\n")
    assert streamidx.append(path, source).added == 1
    assert_json_preserved(read_sources(path), read_sources(frozen_path))
    assert read_skipped_rows(path) == read_skipped_rows(frozen_path)


class LetterEncoder:
    """The model of v2-vectors, which must never change."""

    def encode(self, texts):
        return [[text.count(letter) - text.count(letter.upper()) for letter in "aeinost"] for text in texts]


def test_released_vectors_are_searched_and_extended(tmp_path):
    path, model = shutil.copytree(FROZEN / "v2-vectors", tmp_path / "index"), LetterEncoder()
    index = streamidx.open(path)
    expected = np.array(model.encode(["toast", "NOISE", "", "onion tea", "Stone"]))
    expected = expected / np.linalg.norm(expected, axis=1, keepdims=True).clip(min=1)
    np.testing.assert_allclose(np.vstack(list(index.vectors())), expected, atol=0.004)
    assert [hit.row for hit in index.search("tea", scoring="dense", model=model)] == [0, 4, 3, 2, 1]
    assert [hit.row for hit in index.search("tea", scoring="hybrid", model=model)] == [3, 0, 4, 2, 1]
    streamidx.append(path, streamidx.texts(["nest"]))
    assert streamidx.embed_documents(path, model).encoded == 1
    assert streamidx.check(path) == []


def test_a_released_lsa_result_opens_and_transforms():
    model, expected = streamidx.open_lsa(FROZEN / "v1/lsa"), read_json(FROZEN / "v1/lsa.json")
    for name in LSA_ARRAYS:
        assert getattr(model, name).tolist() == expected[name], name
    assert (model.ids(), model.top_terms) == (expected["ids"], expected["top_terms"])
    np.testing.assert_allclose(model.transform(QUERIES), expected["transform"], atol=1e-6)


def test_a_new_lsa_result_has_the_released_files_and_keys(tmp_path):
    frozen_path, path = FROZEN / "v1/lsa", tmp_path / "lsa"
    streamidx.lsa(shutil.copytree(FROZEN / "v1/posting-lists", tmp_path / "index"), path, components=2, center=True)
    assert {file.name for file in path.iterdir()} >= {file.name for file in frozen_path.iterdir()}
    solver_keys = "explained_variance", "explained_variance_ratio", "singular_values", "top_terms", "offset"
    assert_json_preserved(read_json(path / "lsa.json"), read_json(frozen_path / "lsa.json"), solver_keys)


def test_a_released_vectorizer_pickle_still_transforms():
    vectorizer = pickle.loads((FROZEN / "v1" / "vectorizer.pickle").read_bytes())
    expected = streamidx.open(FROZEN / "v1" / "given-ids").transform(QUERIES)
    assert expected.nnz and vectorizer.transform(QUERIES).toarray().tolist() == expected.toarray().tolist()


def test_released_files_keep_their_analysis_rules(tmp_path):
    path = shutil.copytree(FROZEN / "v1/text-files", tmp_path / "index")
    (tmp_path / "new.md").write_text("_left_\u200bright")
    streamidx.append(path, tmp_path / "new.md")
    assert [hit.id.endswith("new.md") for hit in streamidx.open(path).search("_left_right")] == [True]
    vectorizer = pickle.loads((FROZEN / "v1" / "vectorizer.pickle").read_bytes())
    assert streamidx.open(path).analyze("25³") == vectorizer.analyze("25³") == ["253"]
    model = streamidx.open_lsa(FROZEN / "v1/lsa")
    assert model.transform(["w\u200b0"]).tolist() == model.transform(["w0"]).tolist()
