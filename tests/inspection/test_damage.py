import json
import random
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pytest

import streamidx
from streamidx import StreamidxError, texts
from streamidx.postings.encoding import write_postings
from streamidx.postings.reader import ShardReader
from streamidx.storage import directory
from streamidx.storage.array_file import map_file
from streamidx.storage.files import iter_file_refs, replace_file_refs
from streamidx.storage.manifest import read_manifest, write_manifest
from tests.model import contents, random_texts


@pytest.fixture
def index(tmp_path, shrink):
    """Has every kind of file."""
    shrink(chunk_rows=150, shard_rows=150)
    lines = [json.dumps({"id": f"d{n}", "text": text, "n": n}) for n, text in enumerate(random_texts(1, 300))]
    (tmp_path / "a.jsonl").write_text("\n".join([*lines, "{bad"]))
    streamidx.build(tmp_path / "a.jsonl", tmp_path / "index", keep="n", max_features=50, on_error="skip")
    return tmp_path / "index"


def iter_corruptions(content, rng):
    yield None
    yield from (content[:size] for size in (0, len(content) // 2, len(content) - 1))
    yield content + b"\n"
    for offset in (0, len(content) - 1, *rng.sample(range(len(content)), 6)):
        yield content[:offset] + bytes([content[offset] ^ 1 << rng.randrange(8)]) + content[offset + 1 :]


def test_any_damage_to_any_file_is_named_and_never_changes_an_answer(index):
    expected, rng = contents(index), random.Random(0)
    files = [file for file in sorted(index.iterdir(), key=lambda f: f.suffix) if file.suffix != ".lock"]
    assert len({file.suffix for file in files}) == 8
    for file in files:
        content = file.read_bytes()
        for corrupted in iter_corruptions(content, rng):
            file.unlink()
            if corrupted is not None:
                file.write_bytes(corrupted)
            (problem,) = streamidx.check(index)
            assert file.name in problem
            try:
                assert contents(index) == expected
            except StreamidxError as error:
                assert file.name in str(error)
            file.unlink(missing_ok=True)
            file.write_bytes(content)


def test_check_names_each_damaged_file_and_exits_with_1(index, command):
    assert command("check", index, "--memory", "512MB", "--workers", 1)[0] == 0
    corrupted = sorted(index.glob("*.weights"))
    corrupted[0].unlink()
    corrupted[1].write_bytes(corrupted[1].read_bytes()[::-1])
    status, stdout, _ = command("check", index)
    assert status == 1 and all(file.name in stdout for file in corrupted)


def test_check_finds_files_that_have_valid_checksums_but_disagree(index):
    manifest = read_manifest(index)
    first, second = manifest.shards[:2]
    lists, lengths, _ = ShardReader(directory.Directory(index), first.postings).read_postings()
    lists.counts[0] += 1
    miscounted = write_postings(directory.Directory(index), lists, lengths).file
    files = {file: file for file in iter_file_refs(manifest)}
    for changed, problem in [
        (replace_file_refs(manifest, files | {first.postings.file: miscounted}), "do not add up"),
        (replace_file_refs(manifest, files | {first.weights: second.weights}), second.weights.name),
        (msgspec.structs.replace(manifest, stores=manifest.stores[:0]), "differ in rows"),
        (msgspec.structs.replace(manifest, shards=(first, first)), "statistics"),
        (msgspec.structs.replace(manifest, weighting={"max_features": 49}), "pruned"),
    ]:
        write_manifest(index, changed)
        assert problem in " ".join(streamidx.check(index))


def check_with_replacement(path, old_file, new_file):
    manifest = read_manifest(path)
    files = {file: file for file in iter_file_refs(manifest)}
    write_manifest(path, replace_file_refs(manifest, files | {old_file: new_file}))
    return " ".join(streamidx.check(path))


@pytest.mark.parametrize(("row", "problem"), [(0, "postings out of order (found 1"), (5, "out of range (found 1")])
def test_check_finds_a_posting_with_the_wrong_row(tmp_path, row, problem):
    reader = streamidx.build(texts(["a b", "a b"]), tmp_path / "index").reader
    lists, lengths, _ = reader.shards[0].read_postings()
    lists.indices[1] = row
    new_file = write_postings(directory.Directory(reader.path), lists, lengths).file
    assert problem in check_with_replacement(reader.path, reader.shards[0].postings.file, new_file)


def test_check_finds_positions_of_other_text(tmp_path):
    reader, other = (streamidx.build(texts([text]), tmp_path / text).reader for text in ("a a b", "a b b"))
    old_file, new_file = reader.shards[0].positions.file, other.shards[0].positions.file
    shutil.copy(other.path / new_file.name, reader.path)
    assert "more positions than occurrences" in check_with_replacement(reader.path, old_file, new_file)


@pytest.mark.parametrize(
    "block",
    [
        pytest.param(b"\x19a\xff\xff\x50a a a", id="a match from before the start"),
        pytest.param(b"\x19a\x00\x00\x50a a a", id="a match at distance 0"),
        pytest.param(b"\x30a a", id="too short"),
        pytest.param(b"\xf0\x05a a a a a a a a a a ", id="too long"),
        pytest.param(b"\xf0\x04a a", id="literals past the end"),
        pytest.param(b"\xf0\xff\xff", id="a length past the end"),
        pytest.param(b"\x2da \x02\x00", id="no last literals"),
    ],
)
def test_check_finds_a_text_block_that_does_not_decompress(tmp_path, monkeypatch, block):
    def make_malformed_block(data, offsets):
        return np.frombuffer(block, np.uint8), np.array([0, len(block)])

    monkeypatch.setattr("streamidx.docstore.texts.compress_lz4", make_malformed_block)
    streamidx.build(texts(["a a a a a a a a a a"]), tmp_path / "index")
    (problem,) = streamidx.check(tmp_path / "index")
    assert "text blocks that do not decompress (found 1, expected 0)" in problem


def test_an_invariant_error_gives_the_actual_and_the_expected_value(index):
    manifest = read_manifest(index)
    write_manifest(index, msgspec.structs.replace(manifest, stores=()))
    (problem,) = streamidx.check(index)
    assert "(found 0, expected 300)" in problem


def test_a_write_never_passes_damage_on(index):
    corrupted_file = next(index.glob("*.postings"))
    content = corrupted_file.read_bytes()
    corrupted_file.write_bytes(content[:99] + bytes([content[99] ^ 1]) + content[100:])
    for write in (
        lambda: streamidx.reweigh(index, tf="log"),
        lambda: streamidx.merge([index], index.parent / "merged"),
    ):
        with pytest.raises(StreamidxError, match=corrupted_file.name):
            write()
    assert corrupted_file.exists()


def test_a_damaged_index_is_replaced_only_with_overwrite(index):
    for corrupt in (lambda path: path.write_text("{"), lambda path: path.unlink()):
        corrupt(index / "manifest.json")
        with pytest.raises(StreamidxError, match="damaged"):
            streamidx.build(texts(["a"]), index)
        assert len(streamidx.build(texts(["a"]), index, overwrite=True)) == 1


def test_a_newer_format_says_so(index):
    path = index / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    for use in (streamidx.open, streamidx.info, streamidx.check, streamidx.reweigh):
        with pytest.raises(StreamidxError, match=r"format version 3.*Upgrade"):
            use(index)


@pytest.mark.parametrize("name", ["../0123456789abcdef.terms", "/etc/hostname", "notes.txt"])
def test_a_manifest_cannot_name_a_file_outside_the_index(index, name):
    outside = index.parent / "0123456789abcdef.terms"
    outside.write_text("mine")
    manifest = read_manifest(index)
    write_manifest(
        index, msgspec.structs.replace(manifest, sources=msgspec.structs.replace(manifest.sources, name=name))
    )
    with pytest.raises(StreamidxError, match=r"manifest\.json is damaged"):
        streamidx.open(index)
    streamidx.build(texts(["a"]), index, overwrite=True)
    assert outside.read_text() == "mine"


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["thesis.txt", "manifest.json", "journal.log"])
def test_a_directory_of_the_users_own_is_refused(tmp_path, name, overwrite):
    (tmp_path / name).write_text("{}")
    for output in (tmp_path, tmp_path / name):
        with pytest.raises(StreamidxError, match="not a streamidx index"):
            streamidx.build(texts(["a"]), output, overwrite=overwrite)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(name, "{}")]


def test_a_users_file_inside_an_index_survives(index):
    (index / "notes.txt").write_text("mine")
    streamidx.build(texts(["a"]), index, overwrite=True)
    assert (index / "notes.txt").read_text() == "mine"


def test_opening_during_a_commit_gives_the_new_state(index, monkeypatch):
    writes = [lambda: streamidx.append(index, pa.table({"id": ["x"], "text": ["new"], "n": [1]}))]

    def open_after_commit(path, ref):
        while writes:
            writes.pop()()
        return map_file(path, ref)

    monkeypatch.setattr(directory, "map_file", open_after_commit)
    assert len(streamidx.open(index)) == 301


def test_a_reader_changes_nothing_holds_no_descriptor_and_outlives_the_directory(index):
    files, descriptors = (
        {file: file.stat().st_mtime_ns for file in [index, *index.iterdir()]},
        len(list(Path("/dev/fd").iterdir())),
    )
    reader, expected = streamidx.open(index), contents(index)
    assert len(list(Path("/dev/fd").iterdir())) == descriptors
    assert {file: file.stat().st_mtime_ns for file in [index, *index.iterdir()]} == files
    shutil.rmtree(index)
    assert np.array_equal(reader.matrix().data, expected["matrix"][3])
