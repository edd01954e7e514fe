"""`overlap` against a plain-Python reference."""

import itertools
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamidx
from streamidx.deduplication import overlap
from streamidx.indexer import batch_transforms


def list_ngrams(words, n):
    return [tuple(words[i : i + n]) for i in range(len(words) - n + 1)]


def compute_reference(documents, test_rows, n):
    documents, rows, shared = [text.split() for text in documents], [], [set() for _ in documents]
    for number, words in enumerate(text.split() for text in test_rows):
        size = max(1, min(n, len(words)))
        covered_by = []
        for document, found in zip(documents, shared, strict=True):
            ngrams = set(list_ngrams(document, size))
            starts = [i for i, ngram in enumerate(list_ngrams(words, size)) if ngram in ngrams]
            found.update(tuple(words[i : i + size]) for i in starts)
            covered_by.append({i + offset for i in starts for offset in range(size)})
        covered, best = set().union(*covered_by), max(covered_by, key=len)
        runs = [
            list(run) for is_covered, run in itertools.groupby(range(len(words)), covered.__contains__) if is_covered
        ]
        rows.append(
            {
                "id": str(number),
                "coverage": len(covered) / max(len(words), 1),
                "best_id": str(covered_by.index(best)) if best else None,
                "best_coverage": len(best) / max(len(words), 1),
                "matched_text": " ".join(words[i] for i in max(runs, key=len)) if runs else None,
            }
        )
    return rows, [{"id": str(row), "row": row, "ngram_count": len(found)} for row, found in enumerate(shared) if found]


def measure(index, against, **options):
    paths = index.path.parent / "rows.parquet", index.path.parent / "documents.parquet"
    streamidx.measure_overlap(index, paths[0], against=against, documents=paths[1], overwrite=True, **options)
    return tuple(pq.read_table(path).to_pylist() for path in paths)


@pytest.mark.parametrize(("seed", "n", "tokens_per_table"), [(0, 1, 10**6), (1, 3, 10**6), (2, 4, 300), (3, 8, 10**6)])
def test_coverage_equals_the_reference(tmp_path, shrink, monkeypatch, seed, n, tokens_per_table):
    shrink(chunk_rows=25, shard_rows=50, range_bytes=1 << 20)
    monkeypatch.setattr(overlap, "_TOKENS_PER_TABLE", tokens_per_table)
    rng = random.Random(seed)
    boilerplate = [f"b{i}" for i in range(12)]

    def make_words(vocabulary):
        words = [f"w{int(vocabulary ** rng.random())}" for _ in range(rng.randrange(25))]
        return boilerplate[rng.randrange(3) : rng.choice([0, 9, 12, 12])] + words

    documents = [make_words(20) for _ in range(120)]
    test_rows = [make_words(25) + rng.choice(documents)[rng.randrange(20) : rng.randrange(40)] for _ in range(80)]
    documents, test_rows = (list(map(" ".join, rows)) for rows in (documents, [*test_rows, [], ["w1", "w2"], ["new"]]))
    index = streamidx.build(streamidx.texts(documents), tmp_path / "index", min_df=5)
    assert measure(index, streamidx.texts(test_rows), ngram=n) == compute_reference(documents, test_rows, n)


def test_matched_text_is_the_original_text_and_no_ngram_spans_two_columns(tmp_path):
    table = pa.table({"title": ["red green", "日本の人口"], "text": ["blue running dogs of the town", ""]})
    index = streamidx.build(table, tmp_path / "index", stop_words="en", stem="en")
    rows, _ = measure(index, streamidx.texts(["Red green blue", "So: Runs, DOGS in towns!", "今の日本の人は"]), ngram=3)
    assert [row["matched_text"] for row in rows] == [None, "Runs, DOGS in towns", "日本の人"]
    assert [row["coverage"] for row in rows] == [0, 1, 4 / 7]


@pytest.mark.parametrize(
    ("words", "separator", "options"),
    [
        (["a", "b", "c", "d", "e", "f"], " ", {"passage_tokens": 3}),
        (["a", "b", "c", "the", "of", "d."], " ", {"passage_tokens": 4, "passage_overlap": 2, "stop_words": "en"}),
        (["a", "b", "c", "d\n\n"], " ", {"passage_tokens": 9, "passage_overlap": 6, "store_text": False}),
        (["x", "aa", "bb", "cc", "dd."], " ", {"passage_tokens": 5, "passage_overlap": 1, "tokenizer": "sklearn"}),
        ([*"日本の人口今山川。"], "", {"passage_tokens": 8, "passage_overlap": 3}),
    ],
)
def test_passages_give_the_coverage_of_their_documents(tmp_path, shrink, words, separator, options):
    shrink(shard_rows=40, range_bytes=1 << 20)
    rng = random.Random(0)

    def make_texts(count, max_length):
        return [separator.join(rng.choices(words, k=rng.randrange(max_length))) for _ in range(count)]

    table = pa.table({"title": make_texts(30, 10), "text": make_texts(30, 40)})
    test_rows = make_texts(200, 12) + table["text"].to_pylist()
    results = []
    for name, passages in [("passages", {}), ("documents", {"passage_tokens": None, "passage_overlap": 0})]:
        index = streamidx.build(table, tmp_path / name, positions=True, **options | passages)
        rows, documents = measure(index, streamidx.texts(test_rows), ngram=5)
        document_ids = {document["id"].partition("#")[0] for document in documents}
        results.append(([(row["coverage"], row["matched_text"]) for row in rows], document_ids))
    assert results[0] == results[1]


def test_an_ngram_counts_for_the_passage_that_it_starts_in(tmp_path, monkeypatch, shrink):
    shrink(shard_rows=2)
    monkeypatch.setattr(batch_transforms, "MAX_ROWS", 2)
    path = tmp_path / "index"
    streamidx.build(streamidx.texts(["a b c d e f g h", "i j k l", "m n o p"]), path, passage_tokens=2)
    streamidx.append(path, streamidx.texts(["q r s t u"]), passage_tokens=3, passage_overlap=1)
    streamidx.delete(path, ["1#1", "2#0"])
    test_rows = ["b c d e", "d e f g", "e", "g h i j", "i j o p", "r s t u"]
    rows, documents = measure(streamidx.open(path), streamidx.texts(test_rows), ngram=4)
    assert [row["best_id"] for row in rows] == ["0#0", "0#1", "0#2", None, None, "3#0"]
    assert [document["id"] for document in documents] == ["0#0", "0#1", "0#2", "3#0"]


def test_max_doc_tokens_does_not_truncate_test_rows(tmp_path, caplog):
    index = streamidx.build(streamidx.texts(["a b c d"]), tmp_path / "index", max_doc_tokens=3)
    rows, _ = measure(index, streamidx.texts(["a b c x y z", "x y z a b c"]), ngram=3)
    assert [(row["coverage"], row["matched_text"]) for row in rows] == [(0.5, "a b c")] * 2
    assert "first 3 tokens" in caplog.text


def test_two_spellings_of_one_output_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    index = streamidx.build(streamidx.texts(["a"]), "index")
    with pytest.raises(streamidx.StreamidxError, match="Both outputs"):
        streamidx.measure_overlap(index, "out.jsonl", streamidx.texts(["a"]), tmp_path / "out.jsonl")


def test_the_command_summarizes_the_coverage(tmp_path, command):
    streamidx.build(streamidx.texts(["a b c d e", "x"]), tmp_path / "index")
    (tmp_path / "test.csv").write_text("id,text\nq1,a b c d e\nq2,a b c y z\nq3,a b y z w\nq4,y z\n")
    arguments = "--against", tmp_path / "test.csv", "-o", tmp_path / "o.jsonl", "--documents", tmp_path / "d.jsonl"
    status, _, stderr = command("overlap", tmp_path / "index", *arguments, "--ngram", 2)
    assert status == 0 and "3 overlap the index, 2 by 50% or more and 1 by 80% or more" in stderr
    assert json.loads((tmp_path / "d.jsonl").read_text()) == {"id": "0", "row": 0, "ngram_count": 4}
