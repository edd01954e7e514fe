import gzip
import json
import lzma
import random
import shutil
from collections import Counter

import pytest

import streamidx
from streamidx import StreamidxError
from streamidx.indexer import discovery, source_diff, source_registry
from streamidx.indexer.source_keys import compute_origin
from streamidx.sources import fingerprints
from streamidx.storage import spill
from streamidx.storage.manifest import compute_digest
from tests.model import random_texts, write_csv


@pytest.fixture
def inbox(tmp_path):
    (tmp_path / "inbox").mkdir()
    return tmp_path / "inbox"


@pytest.fixture
def index(tmp_path):
    return tmp_path / "index"


@pytest.fixture
def _spill_everything(monkeypatch):
    monkeypatch.setattr(spill, "_BLOCK_SIZE", 2)
    monkeypatch.setattr(spill, "_MAX_RESIDENT_BLOCKS", 0)
    monkeypatch.setattr(source_registry, "_READ_BYTES", 100)
    monkeypatch.setattr(source_registry, "_ENTRIES_PER_WRITE", 3)
    monkeypatch.setattr(discovery, "_FINGERPRINT_GROUP_SIZE", 4)


def read_texts(path):
    return sorted(streamidx.open(path).documents().read_all()["text"].to_pylist())


def encode_lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def read_unordered_contents(path):
    index = streamidx.open(path)
    documents = index.documents().read_all().to_pylist()
    rows = sorted(
        (*document.values(), row) for document, row in zip(documents, index.matrix().toarray().tolist(), strict=True)
    )
    hits = sorted((hit.id, hit.score) for hit in index.search("w0 w1 w5", k=1000, scoring="bm25"))
    return index.vocabulary().read_all().to_pydict(), rows, hits


@pytest.mark.usefixtures("_spill_everything")
@pytest.mark.parametrize("suffix", ["md", "csv"])
@pytest.mark.parametrize("seed", range(2))
def test_sync_equals_a_fresh_build_after_any_changes(inbox, index, tmp_path, suffix, seed):
    rng, texts = random.Random(seed), random_texts(seed, 6)
    (inbox / "sub").mkdir()
    paths = [directory / f"{name}.{suffix}" for directory in (inbox, inbox / "sub") for name in "abcd"]

    def write_file(path):
        if suffix == "md":
            path.write_text(rng.choice(texts))
        else:
            write_csv(path, rng.sample(texts, 2), rng.sample("uvwxyz", 2))

    for path in rng.sample(paths, 4):
        write_file(path)
    streamidx.build(inbox, index)
    for _ in range(6):
        for _ in range(rng.randint(1, 5)):
            existing, (source, target) = [path for path in paths if path.exists()], rng.sample(paths, 2)
            if source not in existing or (action := rng.choice(["write", "rename", "copy", "delete"])) == "write":
                write_file(source)
            elif action == "rename":
                source.rename(target)
            elif action == "copy":
                shutil.copy(source, target)
            elif len(existing) > 1:
                source.unlink()
        streamidx.append(index, inbox, sync=True)
        streamidx.build(inbox, tmp_path / "fresh", overwrite=True)
        assert read_unordered_contents(index) == read_unordered_contents(tmp_path / "fresh")
        assert not streamidx.append(index, inbox, sync=True).changed
    assert streamidx.check(index) == []


@pytest.mark.parametrize("suffix", ["md", "csv"])
def test_sync_with_passages_equals_a_fresh_build(inbox, index, tmp_path, suffix):
    def write_document(name, text):
        if suffix == "md":
            (inbox / f"{name}.md").write_text(text)
        else:
            write_csv(inbox / f"{name}.csv", [text], [name])

    options = {"passage_tokens": 3, "passage_overlap": 1}
    for number, name in enumerate(["deleted", "extended", "renamed", "shortened", "unchanged"]):
        write_document(name, f"w0 w1 w{number}. w5 w{number} w2 w3. w{number} w1")
    streamidx.build(inbox, index, **options)
    write_document("added", "w5 w6 w7 w0")
    write_document("extended", "w1 w5 w8. " * 6)
    write_document("shortened", "w0 w9")
    (inbox / f"renamed.{suffix}").rename(inbox / f"moved.{suffix}")
    (inbox / f"deleted.{suffix}").unlink()
    streamidx.append(index, inbox, sync=True)
    fresh = streamidx.build(inbox, tmp_path / "fresh", **options)
    assert len(fresh) > 10
    assert read_unordered_contents(index) == read_unordered_contents(tmp_path / "fresh")
    assert not streamidx.append(index, inbox, sync=True).changed
    assert streamidx.check(index) == []


def test_a_removed_file_is_named_and_only_sync_removes_it(inbox, index, tmp_path, command):
    (other := tmp_path / "inbox2").mkdir()
    for path in (inbox / "a.md", inbox / "b.md", other / "c.md"):
        path.write_text(f"note {path.stem}")
    streamidx.build([inbox, other], index)
    (inbox / "b.md").unlink()
    (other / "c.md").unlink()
    assert f"1 indexed file not found: {inbox / 'b.md'}." in command("append", index, inbox)[2]
    assert len(read_texts(index)) == 3
    assert command("append", index, inbox, "--sync")[0] == 0
    assert read_texts(index) == ["note a", "note c"]
    for source, message in [(other, "no files"), (tmp_path / "absent", "No file"), (inbox / "*.md", "is a glob")]:
        with pytest.raises(StreamidxError, match=message):
            streamidx.append(index, [inbox, source], sync=True)
    assert read_texts(index) == ["note a", "note c"]


def test_sync_removes_the_files_of_an_unlinked_directory(inbox, index, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "b.md").write_text("bee")
    (inbox / "a.md").write_text("ant")
    (inbox / "link").symlink_to(tmp_path / "elsewhere")
    streamidx.build(inbox, index)
    (inbox / "link").unlink()
    streamidx.append(index, inbox, sync=True)
    assert read_texts(index) == ["ant"]


@pytest.mark.parametrize(
    ("name", "compress"), [("app-1.jsonl.gz", gzip.compress), ("old.jsonl.xz", lzma.compress), ("app-1.jsonl", bytes)]
)
@pytest.mark.parametrize("new_texts", [[], ["restarted"]])
@pytest.mark.parametrize("segment_bytes", [16, 1 << 20])
def test_a_log_that_grew_and_was_rotated_gives_each_row_once(
    inbox, index, monkeypatch, name, compress, new_texts, segment_bytes
):
    monkeypatch.setattr(fingerprints, "SEGMENT_BYTES", segment_bytes)
    (inbox / "app.jsonl").write_bytes(encode_lines(["one", "two"]))
    (inbox / "unrelated.jsonl").write_bytes(encode_lines(["zed", "zoo"]))
    streamidx.build(inbox, index)
    for path in list(inbox.iterdir()):
        path.unlink()
    (inbox / name).write_bytes(compress(encode_lines(["one", "two", "three"])))
    if new_texts:
        (inbox / "app.jsonl").write_bytes(encode_lines(new_texts))
    with pytest.raises(StreamidxError, match="replace=True"):
        streamidx.append(index, inbox)
    streamidx.append(index, inbox, replace=True)
    assert read_texts(index) == sorted(["one", "two", "three", "zed", "zoo", *new_texts])


def make_entries(directory, count):
    return [
        source_registry.SourceEntry(f"{n}.csv", f"{directory}/{n}.csv", "ab" * 16, None, "[]", None)
        for n in range(count)
    ]


def test_equal_files_are_compared_once_each(monkeypatch):
    call_counts = Counter()
    monkeypatch.setattr(source_diff, "is_missing", lambda location, anonymous: call_counts.update([location]))
    diff = source_diff.SourceDiff(make_entries("/old", 300), make_entries("/new", 300), anonymous=False)
    assert diff.find_unchanged(with_copies=True).all()
    assert len(call_counts) == 300 and max(call_counts.values()) == 1


def test_the_origin_is_that_of_format_1():
    content = compute_digest(["ab" * 16, "[]"])
    assert compute_origin(make_entries("/old", 3)) == compute_digest([f"{content}-{n}" for n in (1, 2, 3)])


def test_too_many_files_are_refused_with_the_budget_needed(inbox, index, monkeypatch):
    monkeypatch.setattr(discovery, "_MIN_RESERVING_SOURCES", 1)
    monkeypatch.setattr(discovery, "_BYTES_PER_SOURCE", 200 << 20)
    (inbox / "a.md").write_text("ant")
    with pytest.raises(StreamidxError, match="Pass memory='640MB'"):
        streamidx.build(inbox, index, memory="512MB")
