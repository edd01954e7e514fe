import importlib.metadata
import pickle
import re
import unicodedata

import msgspec
import pytest
import simplemma

import streamidx
from streamidx.analysis import characters, probes
from streamidx.errors import StorageError
from streamidx.reader import compatibility
from streamidx.storage.manifest import read_manifest, write_manifest
from tests.analysis.library_versions import install_stemmer
from tests.test_frozen import FROZEN

TEXTS = ["otters swimming", "rivers and an otter", "herons fishing", "otters fishing 🦦"]
BOTH_VERSIONS = rf"built with PyStemmer {importlib.metadata.version('PyStemmer')}, but PyStemmer 99.0 is installed"


def build_index(path, texts=TEXTS, **options):
    return streamidx.build(streamidx.texts(texts), path, **{"stem": "en"} | options)


def read_probe_inputs(path):
    (file,) = path.glob("*.probes")
    return {value.decode() for value in probes.decode_probes(file.read_bytes())["input"].to_pylist()}


def remove_probes(path):
    """Leave the index with as little to check as a format 1 index has."""
    write_manifest(path, msgspec.structs.replace(read_manifest(path), probes=None))


@pytest.fixture(params=[{}, {"store_text": False}, {"ngrams": "1-2"}])
def operations(request, tmp_path, shrink):
    """Everything that analyzes new text for an index that was built before the library changed."""
    shrink(chunk_rows=2)
    path = tmp_path / "index"
    index = build_index(path, **request.param)
    pickled = pickle.dumps(index.vectorizer())
    streamidx.lsa(index, tmp_path / "lsa", components=2)

    def merge_with_new_index():
        build_index(tmp_path / "new", ["otters"], **request.param)
        return streamidx.merge([tmp_path / "new", path], tmp_path / "merged").search("herons")

    return [
        lambda: streamidx.open(path).search("otters"),
        lambda: pickle.loads(pickle.dumps(pickle.loads(pickled))).transform(["otters"]).nnz,
        lambda: streamidx.open_lsa(tmp_path / "lsa").transform(["otters"]).any(),
        lambda: streamidx.neighbors(path, tmp_path / "pairs.parquet", against=streamidx.texts(["otters"])),
        merge_with_new_index,
        lambda: streamidx.append(path, streamidx.texts(["otters"])).added,
        lambda: streamidx.delete(path, match="otters").removed,
    ]


def test_a_stemmer_that_changes_an_indexed_word_is_refused(operations, tmp_path, monkeypatch):
    install_stemmer(monkeypatch, "99.0", {b"otters": b"river"})
    for operation in operations:
        with pytest.raises(StorageError, match=f"{BOTH_VERSIONS}, and 'otters' gives 'river', not 'otter'. Install"):
            operation()
    assert ["PyStemmer 99.0" in problem for problem in streamidx.check(tmp_path / "index")] == [True]


def test_a_stemmer_that_changes_other_words_is_accepted(operations, tmp_path, monkeypatch, caplog):
    install_stemmer(monkeypatch, "99.0", {b"badgers": b"badge"})
    assert all(operation() for operation in operations)
    assert streamidx.check(tmp_path / "index") == [] and "PyStemmer" not in caplog.text
    assert streamidx.info(tmp_path / "index")["versions"]["stemmer"] == "99.0"


def test_equal_versions_read_no_probes(tmp_path, monkeypatch):
    build_index(tmp_path)
    monkeypatch.delattr(compatibility, "decode_probes")
    assert len(streamidx.open(tmp_path).search("otters")) == 3


@pytest.mark.parametrize("stem", [b"ott", b"river"])
def test_without_probes_the_stored_text_decides(tmp_path, monkeypatch, stem):
    build_index(tmp_path, boost="text=2")
    remove_probes(tmp_path)
    install_stemmer(monkeypatch, "99.0", {b"otters": stem})
    with pytest.raises(StorageError, match=f"{BOTH_VERSIONS}, and its text gives"):
        streamidx.open(tmp_path).search("otters")
    monkeypatch.undo()
    install_stemmer(monkeypatch, "99.1", {})
    assert len(streamidx.open(tmp_path).search("otters")) == 3
    assert streamidx.upgrade_index(tmp_path).changed
    assert streamidx.info(tmp_path)["versions"]["stemmer"] == "99.1"


def test_an_index_without_probes_or_text_opens_but_takes_no_rows_under_another_stemmer(tmp_path, monkeypatch, caplog):
    path = build_index(tmp_path, store_text=False).path
    remove_probes(path)
    install_stemmer(monkeypatch, "99.0", {})
    assert streamidx.open(path).search("otters") and re.search(BOTH_VERSIONS, caplog.text)
    with pytest.raises(StorageError, match="cannot be checked"):
        streamidx.append(path, streamidx.texts(["w0"]))


def test_a_released_index_is_checked_by_its_text(monkeypatch):
    install_stemmer(monkeypatch, "99.0", {})
    assert streamidx.open(FROZEN / "v1/given-ids").search("running")
    monkeypatch.undo()
    install_stemmer(monkeypatch, "99.1", {b"running": b"running"})
    with pytest.raises(StorageError, match=r"built with (Unicode \S+ and )?PyStemmer 3\.1\.0"):
        streamidx.open(FROZEN / "v1/given-ids").search("running")


def test_another_lemmatizer_is_checked(tmp_path, monkeypatch):
    build_index(tmp_path, stem=None, lemmatize="en")
    monkeypatch.setattr(simplemma, "__version__", "99.0")
    assert len(streamidx.open(tmp_path).search("otters")) == 3
    monkeypatch.setattr(simplemma, "lemmatize", lambda word, **_: word)
    with pytest.raises(StorageError, match=r"but simplemma 99\.0 is installed"):
        streamidx.open(tmp_path).search("otters")


def test_another_unicode_version_is_refused_only_if_it_changes_an_indexed_character(tmp_path, monkeypatch):
    unassigned = "\U00050000"
    build_index(tmp_path / "alike", stem=None)
    build_index(tmp_path / "changed", [f"a{unassigned}b"], stem=None)
    is_token_char = characters._is_token_char
    monkeypatch.setattr(characters, "_is_token_char", lambda char: char == unassigned or is_token_char(char))
    monkeypatch.setattr(unicodedata, "unidata_version", "99.0.0")
    assert len(streamidx.open(tmp_path / "alike").search("otters")) == 2
    with pytest.raises(StorageError, match=r"but Unicode 99\.0\.0 is installed, and the character U\+50000"):
        streamidx.open(tmp_path / "changed").search("a")


def test_indexes_of_two_analysis_versions_merge_unless_their_terms_depend_on_it(tmp_path):
    for name, text, version in [("old", "25³", 1), ("plain", "café 🦦", 2), ("exponent", "25³", 2)]:
        build_index(tmp_path / name, [text], analysis_version=version)
    assert streamidx.merge([tmp_path / "plain", tmp_path / "old"], tmp_path / "merged").analyze("25³") == ["253"]
    with pytest.raises(StorageError, match=r"U\+00B3 gives other tokens. Build the older index again"):
        streamidx.merge([tmp_path / "exponent", tmp_path / "old"], tmp_path / "refused")


def test_deleted_words_leave_the_probes(tmp_path):
    build_index(tmp_path)
    assert "herons" in read_probe_inputs(tmp_path)
    streamidx.delete(tmp_path, 2)
    assert read_probe_inputs(tmp_path) == {"otters", "otter", "swimming", "rivers", "fishing", "🦦"}


def test_the_most_frequent_probes_are_kept(tmp_path, monkeypatch, shrink):
    shrink(chunk_rows=1)
    monkeypatch.setattr(probes, "MAX_PROBES", 2)
    build_index(tmp_path, ["swimming", "swimming cats", "dogs 🦦"])
    assert read_probe_inputs(tmp_path) == {"swimming", "🦦"}
