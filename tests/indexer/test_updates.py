import gzip
import os
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import streamidx
from streamidx import StreamidxError, texts
from tests.model import contents, random_texts, write_csv


@pytest.fixture
def inbox(tmp_path):
    (tmp_path / "inbox").mkdir()
    write_csv(tmp_path / "inbox" / "a.csv", ["ant", "ape"])
    streamidx.build(tmp_path / "inbox", tmp_path / "index")
    return tmp_path / "inbox"


@pytest.fixture
def index(inbox):
    return inbox.parent / "index"


def read_rows(path):
    return [(row["id"], row["text"]) for row in streamidx.open(path).documents().read_all().to_pylist()]


def test_a_nightly_append_takes_only_the_new_files(inbox, index):
    write_csv(inbox / "b.csv", ["bee"])
    report = streamidx.append(index, inbox)
    assert (report.added, report.already_taken) == (1, [str(inbox / "a.csv")])
    assert not streamidx.append(index, inbox).changed
    assert read_rows(index) == [("0", "ant"), ("1", "ape"), ("2", "bee")]


def test_a_grown_file_needs_replace(inbox, index):
    write_csv(inbox / "a.csv", ["ant", "ape", "asp"])
    with pytest.raises(StreamidxError, match=r"a\.csv has changed.*replace=True"):
        streamidx.append(index, inbox)
    streamidx.append(index, inbox, replace=True)
    assert read_rows(index) == [("2", "ant"), ("3", "ape"), ("4", "asp")]


def test_a_file_that_is_touched_copied_or_moved_is_not_indexed_again(inbox, index):
    for change in (
        lambda: os.utime(inbox / "a.csv", (0, 0)),
        lambda: shutil.copy(inbox / "a.csv", inbox / "copy.csv"),
        lambda: (inbox / "a.csv").rename(inbox / "moved.csv"),
    ):
        change()
        report = streamidx.append(index, inbox, replace=True)
        assert (report.added, len(report.already_taken)) == (0, len(list(inbox.iterdir())))


def test_a_file_that_moves_and_later_changes_is_still_known(inbox, index):
    (inbox / "a.csv").rename(inbox / "moved.csv")
    streamidx.append(index, inbox)
    write_csv(inbox / "moved.csv", ["ant", "ape", "asp"])
    with pytest.raises(StreamidxError, match="replace=True"):
        streamidx.append(index, inbox)


def test_a_rotated_log_keeps_its_rows(inbox, index):
    (inbox / "a.csv").rename(inbox / "a.1.csv")
    write_csv(inbox / "a.csv", ["new"])
    streamidx.append(index, inbox, replace=True)
    assert [text for _, text in read_rows(index)] == ["ant", "ape", "new"]


def test_a_file_that_is_compressed_or_decompressed_is_not_added_twice(inbox, index):
    plain, compressed = inbox / "a.csv", inbox / "a.csv.gz"
    for old, new, convert in [(plain, compressed, gzip.compress), (compressed, plain, gzip.decompress)]:
        new.write_bytes(convert(old.read_bytes()))
        old.unlink()
        with pytest.raises(StreamidxError, match=f"{new.name} has changed.* as .*{old.name}. Pass replace=True"):
            streamidx.append(index, inbox)
        streamidx.append(index, inbox, replace=True)
        assert [text for _, text in read_rows(index)] == ["ant", "ape"]
        assert not streamidx.append(index, inbox).changed


def test_a_daily_pipe_is_indexed_every_time(index):
    for _ in range(2):
        streamidx.append(index, texts(["same"]), replace=True)
    assert read_rows(index)[2:] == [("2", "same"), ("3", "same")]


def test_going_back_to_an_earlier_version_is_a_change_too(inbox, index):
    for version in (["two"], ["ant", "ape"], ["two"]):
        write_csv(inbox / "a.csv", version)
        streamidx.append(index, inbox, replace=True)
        assert [text for _, text in read_rows(index)] == version


def test_deleted_rows_do_not_come_back_and_their_ids_are_not_reused(inbox, index):
    write_csv(inbox / "b.csv", ["bee", "bat"])
    streamidx.append(index, inbox)
    streamidx.delete(index, [0, "3"])
    write_csv(inbox / "c.csv", ["cod"])
    streamidx.append(index, inbox)
    write_csv(inbox / "b.csv", ["boa"])
    streamidx.append(index, inbox, replace=True)
    assert read_rows(index) == [("1", "ape"), ("4", "cod"), ("5", "boa")]


def test_given_and_automatic_ids_do_not_mix(index, tmp_path):
    with_ids = pa.table({"id": ["x"], "text": ["yak"]})
    with pytest.raises(StreamidxError, match="do not mix"):
        streamidx.append(index, with_ids)
    streamidx.build(with_ids, tmp_path / "other")
    with pytest.raises(StreamidxError, match="do not mix"):
        streamidx.merge([index, tmp_path / "other"], tmp_path / "merged")
    assert len(read_rows(index)) == 2
    assert not (tmp_path / "merged").exists()


def test_nothing_of_a_deleted_row_stays_in_the_files(tmp_path):
    secrets = [b"QQ-private-id", b"zzconfidential", b"Kept-Secret"]
    rows = {
        "id": ["a", "QQ-private-id", "b"],
        "text": ["one", "one zzconfidential", "two"],
        "note": ["", "Kept-Secret", ""],
    }
    streamidx.build(pa.table(rows), tmp_path / "index", keep="note")

    def find_secrets():
        return [s for s in secrets if any(s in file.read_bytes() for file in (tmp_path / "index").iterdir())]

    assert find_secrets() == secrets
    streamidx.delete(tmp_path / "index", "QQ-private-id")
    assert find_secrets() == []


def test_merge_refuses_another_analysis_and_names_it(index, tmp_path):
    streamidx.build(texts(["dogs"]), tmp_path / "stemmed", stem="en")
    with pytest.raises(StreamidxError, match="stem="):
        streamidx.merge([index, tmp_path / "stemmed"], tmp_path / "merged")


def test_merge_shifts_automatic_ids_and_says_so(index, tmp_path, command):
    files = {file: file.read_bytes() for file in index.iterdir()}
    status, _, stderr = command("merge", index, index, "-o", tmp_path / "merged")
    assert (status, "shifted by 2" in stderr) == (0, True)
    assert read_rows(tmp_path / "merged") == [("0", "ant"), ("1", "ape"), ("2", "ant"), ("3", "ape")]
    assert {file: file.read_bytes() for file in index.iterdir()} == files
    assert "Nothing to do" in command("merge", index, index, "-o", tmp_path / "merged")[2]
    assert command("merge", index, "-o", index, "--overwrite")[0] == 2


def test_small_appends_are_compacted(tmp_path):
    documents = random_texts(4, 90)
    streamidx.build(texts(documents[:3]), tmp_path / "grown")
    for start in range(3, 90, 3):
        streamidx.append(tmp_path / "grown", texts(documents[start : start + 3]))
    streamidx.build(texts(documents), tmp_path / "fresh")
    assert contents(tmp_path / "grown") == contents(tmp_path / "fresh")
    assert len(list((tmp_path / "grown").iterdir())) == len(list((tmp_path / "fresh").iterdir()))


def test_only_a_change_of_columns_is_reported_as_one(index):
    assert not streamidx.append(index, texts(["ant ant"])).renumbered
    assert not streamidx.reweigh(index, tf="log").renumbered
    assert streamidx.append(index, texts(["aardvark"])).renumbered
    assert streamidx.reweigh(index, min_df=2).renumbered
    assert streamidx.reweigh(index, min_df=1).renumbered
    assert streamidx.delete(index, "1").renumbered


def test_a_changed_file_is_known_under_any_spelling_of_its_path(inbox, index, tmp_path):
    (tmp_path / "link").symlink_to(inbox)
    for spelling in (inbox / ".." / "inbox", tmp_path / "link"):
        write_csv(inbox / "a.csv", [spelling.name])
        streamidx.append(index, spelling, replace=True)
        assert [text for _, text in read_rows(index)] == [spelling.name]


def test_a_file_that_another_is_moved_over_has_changed(inbox, index):
    write_csv(inbox / "b.csv", ["bee"])
    streamidx.append(index, inbox)
    (inbox / "b.csv").rename(inbox / "a.csv")
    with pytest.raises(StreamidxError, match="replace=True"):
        streamidx.append(index, inbox)
    streamidx.append(index, inbox, replace=True)
    assert read_rows(index) == [("2", "bee")]


def test_an_empty_inbox_is_nothing_to_do(inbox, index):
    (inbox / "a.csv").unlink()
    assert not streamidx.append(index, inbox).changed


def test_the_same_file_in_another_partition_is_new(tmp_path):
    (tmp_path / "t" / "day=1").mkdir(parents=True)
    write_csv(tmp_path / "t" / "day=1" / "p.csv", ["same"])
    streamidx.build(tmp_path / "t", tmp_path / "index", keep="day")
    (tmp_path / "t" / "day=1").rename(tmp_path / "t" / "day=2")
    streamidx.append(tmp_path / "index", tmp_path / "t")
    assert streamidx.open(tmp_path / "index").documents().read_all()["day"].to_pylist() == [1, 2]


@pytest.fixture
def notes(tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "today.txt").write_text("first")
    streamidx.build(tmp_path / "notes", tmp_path / "index")
    return tmp_path / "notes"


@pytest.mark.parametrize("append_between", [False, True])
def test_a_renamed_document_is_neither_added_twice_nor_lost(notes, append_between):
    index = notes.parent / "index"
    (notes / "today.txt").rename(notes / "monday.txt")
    if append_between:
        assert not streamidx.append(index, notes).changed
    (notes / "today.txt").write_text("second")
    streamidx.append(index, notes, replace=True)
    assert read_rows(index) == [("monday.txt", "first"), ("today.txt", "second")]


@pytest.mark.parametrize("is_first_gone", [False, True])
def test_a_changed_document_does_not_replace_another_with_the_same_id(notes, is_first_gone):
    index, other = notes.parent / "index", notes.parent / "other"
    other.mkdir()
    for text in ("second", "second again"):
        (other / "today.txt").write_text(text)
        streamidx.append(index, [notes, other], replace=True)
        assert read_rows(index) == [("today.txt", "first"), ("today.txt", text)]
        if is_first_gone:
            (notes / "today.txt").unlink(missing_ok=True)


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_a_document_that_moved_and_changed_is_replaced_by_its_id(notes, relocate):
    relocate(notes, moved := notes.parent / "moved")
    (moved / "today.txt").write_text("second")
    streamidx.append(notes.parent / "index", moved, replace=True)
    assert read_rows(notes.parent / "index") == [("today.txt", "second")]


def test_one_document_is_appended_as_its_directory_would_be(notes):
    (notes / "more.txt").write_text("two\nlines")
    streamidx.append(notes.parent / "index", notes / "more.txt")
    assert not streamidx.append(notes.parent / "index", notes).changed
    assert read_rows(notes.parent / "index") == [("today.txt", "first"), ("more.txt", "two\nlines")]


def test_a_deleted_document_leaves_no_name_and_does_not_come_back(notes):
    index = notes.parent / "index"
    streamidx.delete(index, "today.txt")
    assert not streamidx.append(index, notes, replace=True).changed
    assert not any(b"today" in file.read_bytes() for file in index.iterdir())
    streamidx.reweigh(index, tf="log")
    (notes / "today.txt").write_text("rewritten")
    streamidx.append(index, notes, replace=True)
    assert read_rows(index) == [("today.txt", "rewritten")]


def test_inherited_reading_options_never_misread_a_new_file(tmp_path):
    (tmp_path / "a.log").write_text("ant\n")
    streamidx.build(tmp_path / "a.log", tmp_path / "lines", format="lines")
    with pytest.raises(StreamidxError, match="format="):
        streamidx.append(tmp_path / "lines", write_csv(tmp_path / "b.csv", ["bee"]))
    streamidx.build(tmp_path / "a.log", tmp_path / "named", format="csv", column_names="text")
    streamidx.append(tmp_path / "named", tmp_path / "b.csv")
    assert read_rows(tmp_path / "named") == [("0", "ant"), ("1", "bee")]


def test_an_appended_table_must_agree_on_the_default_text(tmp_path):
    index = tmp_path / "index"
    for name, content in {"a": "review,n\ngood,1", "b": "author,n\nbob,1", "c": "n,Review\n1,bad"}.items():
        (tmp_path / f"{name}.csv").write_text(content)
    streamidx.build(tmp_path / "a.csv", index)
    for source in (tmp_path / "b.csv", pa.table({"author": ["bob"]})):
        with pytest.raises(StreamidxError, match=r"index is in review.*would be author.*text_column="):
            streamidx.append(index, source)
    streamidx.append(index, tmp_path / "b.csv", text_column="author")
    streamidx.append(index, texts(["plain"]))
    streamidx.append(index, tmp_path / "c.csv")
    assert [text for _, text in read_rows(index)] == ["good", "bob", "plain", "bad"]


def test_a_replaced_file_takes_its_skipped_rows_with_it(inbox, index):
    (inbox / "b.csv").write_text("text\nbee\nb,ad\n")
    for rows, skipped in [("ant\nc,od\nd,og\n", 3), ("ant\n", 1)]:
        (inbox / "a.csv").write_text("text\n" + rows)
        streamidx.append(index, inbox, replace=True, on_error="skip")
        info = streamidx.info(index)
        assert info["skipped"] == len((index / info["skipped_file"]).read_text().splitlines()) == skipped
    assert "b.csv, line 3" in (index / info["skipped_file"]).read_text()


def test_a_refused_change_leaves_nothing_unfinished(index):
    files = sorted(index.iterdir())
    for refused in (
        lambda: streamidx.reweigh(index, min_df=9),
        lambda: streamidx.append(index, pa.table({"id": ["x"], "text": ["yak"]})),
    ):
        with pytest.raises(StreamidxError):
            refused()
        assert sorted(index.iterdir()) == files


@pytest.mark.parametrize("ids", [1, b"1", 1.0, np.array(1), np.array([b"1"]), pa.array([1]), pd.Series(["1"]), {1}])
def test_ids_may_come_in_any_usual_form(index, ids):
    streamidx.delete(index, ids)
    assert read_rows(index) == [("0", "ant")]


@pytest.mark.parametrize("ids", [None, [None], True, pd.DataFrame([[1]]), [[0, 1]]])
def test_what_is_no_id_deletes_nothing(index, ids):
    with pytest.raises(StreamidxError):
        streamidx.delete(index, ids)
    assert len(read_rows(index)) == 2


@pytest.mark.parametrize("remaining_count", [0, 64, 512])
def test_deleting_the_last_terms_of_a_pruned_vocabulary(tmp_path, remaining_count):
    words = [f"w{number:03}" for number in range(remaining_count)]
    surviving = [" ".join(words), " ".join(words[1:])]
    streamidx.build(streamidx.texts([*surviving, "zebra", "zebra zulu"]), tmp_path / "index", min_df=2)
    streamidx.delete(tmp_path / "index", ["2", "3"])
    index = streamidx.open(tmp_path / "index")
    assert index.vocabulary().read_all()["term"].to_pylist() == words[1:]
    assert index.matrix().nnz == 2 * len(words[1:]) and streamidx.check(index.path) == []


def test_redirected_input_is_a_pipe_each_time(tmp_path):
    index = streamidx.build(streamidx.texts(["first"]), tmp_path / "index").path
    for day in "monday", "tuesday":
        (tmp_path / day).write_text(f"{day}\n")
        with (tmp_path / day).open() as file:
            streamidx.append(index, f"/dev/fd/{file.fileno()}", format="lines")
    assert streamidx.open(index).documents().read_all()["text"].to_pylist() == ["first", "monday", "tuesday"]


def test_append_refuses_flags_for_tables_on_plain_text(tmp_path):
    index = streamidx.build(streamidx.texts(["first"]), tmp_path / "index").path
    (tmp_path / "saved.txt").write_text("n\ttext\n7\tred\n")
    with pytest.raises(streamidx.StreamidxError, match="format='tsv'"):
        streamidx.append(index, tmp_path / "saved.txt", delimiter="tab")


@pytest.mark.parametrize("text", ["t0003 t0500 t0999", "a t0003 t05 t0500 t0500x z"])
def test_one_row_updates_a_vocabulary_of_many_files_in_place(tmp_path, shrink, text):
    shrink(chunk_rows=20, shard_rows=20, range_bytes=12_000)
    old_texts = [" ".join(f"t{term:04}" for term in range(row % 7, 1000, 1 + row % 5)) for row in range(40)]
    path = tmp_path / "index"
    streamidx.build(streamidx.texts(old_texts), path)
    before, old_parts = contents(path), streamidx.open(path).reader.vocabulary.ref.parts
    streamidx.append(path, streamidx.texts([text]))
    streamidx.build(streamidx.texts([*old_texts, text]), tmp_path / "fresh")
    assert contents(path) == contents(tmp_path / "fresh") and streamidx.check(path) == []
    new_parts = streamidx.open(path).reader.vocabulary.ref.parts
    assert len(new_parts) == len(old_parts) > len(set(new_parts) - set(old_parts)) == 3
    streamidx.delete(path, [40])
    assert contents(path) == before and streamidx.check(path) == []
