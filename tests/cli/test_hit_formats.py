import tracemalloc

import pyarrow as pa
import pytest

import streamidx


def build_index(tmp_path, ids, texts, **options):
    return streamidx.build(pa.table({"id": ids, "text": texts}), tmp_path / "index", **options)


def test_trec_lists_a_repeated_id_once_at_its_best_rank(tmp_path, command):
    index = build_index(tmp_path, ["x", "x", "y", "x"], ["elk a", "elk", "elk a b", "elk a b c"])
    scores = [hit.score for hit in index.search("elk")]
    lines = command("search", index.path, "elk", "--output", "trec")[1].splitlines()
    assert lines == [f"0 Q0 x 1 {scores[0]:.9g} streamidx", f"0 Q0 y 2 {scores[2]:.9g} streamidx"]


@pytest.mark.parametrize("character", ["\x00", "\x03", "\x7f", "\x9b", "\u202e", "\xa0"])
def test_trec_refuses_an_id_that_it_cannot_print(tmp_path, command, character):
    index = build_index(tmp_path, [f"x{character}"], ["elk"])
    status, stdout, stderr = command("search", index.path, "elk", "--output", "trec")
    assert (status, stdout) == (2, "") and repr(f"x{character}") in stderr


def test_trec_refuses_a_repeated_query_id(tmp_path, command):
    index = build_index(tmp_path, ["x"], ["elk"])
    (tmp_path / "queries").write_text("q\telk\nq\telk\n")
    status, _, stderr = command("search", index.path, "--queries", tmp_path / "queries", "--output", "trec")
    assert status == 2 and "Two queries have the id 'q'" in stderr


def test_an_unknown_id_suggests_its_stored_spelling(tmp_path, command):
    index = build_index(tmp_path, ["3.0", "4", "005", "6.50", "ab"], ["elk"] * 5)
    for id, expected in {"3": "3.0", "4.0": "4", "5": "005", "6.5": "6.50", "AB ": "ab"}.items():
        status, _, stderr = command("search", index.path, "--like", id)
        assert status == 2 and f"Did you mean {expected!r}?" in stderr
    assert "Did you mean" not in command("search", index.path, "--like", "6")[2]


def test_a_table_needs_at_most_twice_the_memory_of_jsonl(tmp_path, command):
    texts = [" ".join(f"w{i}" for i in range(1500)), *(f"w{i % 1500} " * 30 for i in range(3000))]
    index, peaks = build_index(tmp_path, list(map(str, range(len(texts)))), texts), {}
    for output in ["table", "jsonl"] * 2:  # The first two runs load the kernels.
        tracemalloc.start()
        stdout = command("search", index.path, "--like", 0, "-k", 3000, "--output", output)[1]
        peaks[output] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert stdout.count("\n") == 3000
    assert peaks["table"] < 2 * peaks["jsonl"]
