"""Token sequences read back from positions, against plain tokenization."""

import numpy as np
import pyarrow as pa
import pytest

import streamidx
from streamidx.analysis import GAP
from streamidx.errors import InputError, OptionError
from streamidx.postings.positions import count_positions, decode_tokens, write_positions, write_token_sequence
from streamidx.postings.tokens import TokenSequence, make_uniform_spans
from streamidx.sources import split_columns
from streamidx.storage.directory import Directory
from tests.model import contents, random_texts, read_token_rows


def build(tmp_path, texts, **options):
    return streamidx.build(streamidx.texts(texts), tmp_path / "index", overwrite=True, **options)


@pytest.mark.parametrize("write", [write_positions, write_token_sequence])
@pytest.mark.parametrize("length", [0, 1, 32, 33, 64, 65, 100_000])
def test_a_sequence_round_trips_with_lists_of_every_length(tmp_path, write, length):
    rng, directory = np.random.default_rng(length), Directory(tmp_path)
    for term_count in (1, 3, 64, 5000):
        tokens = (term_count ** rng.random(length) - 1).astype(np.uint32)
        tokens[rng.random(length) < 0.1 * (term_count > 1)] = GAP
        spans = make_uniform_spans(np.array([0, length]), ["text"])
        ref = write(directory, TokenSequence(tokens, spans, np.arange(term_count)))
        assert np.array_equal(decode_tokens(directory.open(ref.file), length, term_count), tokens)


def test_counting_positions_finds_those_past_the_sequence(tmp_path):
    tokens, directory = np.array([0, 1] * 40 + [GAP, 2], np.uint32), Directory(tmp_path)
    spans = make_uniform_spans(np.array([0, len(tokens)]), ["text"])
    file = directory.open(write_positions(directory, TokenSequence(tokens, spans, np.arange(4))).file)
    lengths, invalid_block_count = count_positions(file, len(tokens), 4)
    assert lengths.tolist() == [40, 40, 1, 0] and invalid_block_count == 0
    assert count_positions(file, 79, 4).invalid_block_count == 2


@pytest.mark.parametrize(
    ("options", "text", "expected"),
    [
        ({}, "To be, or not to be", ["to", "be", "or", "not", "to", "be"]),
        ({"stop_words": "en", "stem": "en"}, "The running of dogs", [None, "run", None, "dog"]),
        ({"stop_words": "en", "ngrams": (1, 2)}, "lack of memory now", ["lack", None, "memory", "now"]),
        ({"max_doc_tokens": 2, "max_features": 1}, "one two three", ["one", "two"]),
        ({}, "日本の人口 is 𠮷野", ["日", "本", "の", "人", "口", "is", "𠮷", "野"]),
        ({"stop_words": "zh"}, "他们的书", ["他", "们", None, "书"]),
        ({}, "น้ำดี नमस्ते", ["น้ํ", "า", "ดี", "नमस्ते"]),
        ({"tokenizer": "sklearn"}, "a 日本 b cc", ["日本", "cc"]),
        ({"token_pattern": r"\S+"}, "c++ 日本", ["c++", "日本"]),
    ],
)
def test_each_token_has_a_position_and_a_stop_word_leaves_a_gap(tmp_path, options, text, expected):
    rows = read_token_rows(build(tmp_path, [text, "", text], **options))
    assert [row["text"] for row in rows] == [expected, [], expected]


def test_positions_follow_the_stored_text_unless_asked_for(tmp_path, command):
    def has_positions(**options):
        return read_token_rows(build(tmp_path, ["some words"], **options)) != [None]

    assert has_positions() and has_positions(store_text=False, positions=True)
    assert not has_positions(store_text=False) and not has_positions(ngrams=(2, 2))
    with pytest.raises(OptionError, match="single words"):
        has_positions(positions=True, char_ngrams=(3, 4))
    (tmp_path / "a.txt").write_text("some words\n")
    assert command("build", tmp_path / "a.txt", "-o", tmp_path / "flagged", "--no-positions")[0] == 0
    assert "--no-positions" in command("info", tmp_path / "flagged")[1]
    with pytest.raises(OptionError, match="upgrade_index"):
        streamidx.open(tmp_path / "flagged").reader.require_positions("A phrase")


def test_text_columns_keep_their_boundaries_through_changes(tmp_path, shrink):
    shrink()
    columns = {name: [*random_texts(seed, 20), None, "", None] for seed, name in enumerate(["title", "body", "note"])}
    columns["body"][-1] = "only body"
    rows, path = pa.table(columns).to_pylist(), tmp_path / "index"
    streamidx.build(pa.table(columns), path, text_column=list(columns))
    streamidx.append(path, pa.table({"other": ["a new column"]}), text_column="other")
    streamidx.delete(path, [0, 7])
    expected = [*rows[1:7], *rows[8:], {"other": "a new column"}]
    index = streamidx.open(path)
    assert read_token_rows(index) == [{name: (cell or "").split() for name, cell in row.items()} for row in expected]
    documents, actual = index.reader.documents, []
    for position, (store, store_rows) in enumerate(zip(documents.stores, documents.iter_store_rows(), strict=True)):
        cells = split_columns(documents.read_texts(store_rows), documents.read_column_lengths(position))
        actual += pa.table(cells, store.text_columns).to_pylist()
    assert actual == expected and streamidx.check(path) == []


@pytest.mark.parametrize("positions", [True, False])
def test_a_boost_equals_repeating_the_column(tmp_path, shrink, positions):
    shrink()
    titles, bodies = random_texts(1, 30), random_texts(2, 30)
    table, options = pa.table({"title": titles, "text": bodies}), {"positions": positions}
    streamidx.build(table, tmp_path / "boosted", boost={"Title": 3}, **options)
    streamidx.build(table, tmp_path / "plain", **options)
    streamidx.build(table.set_column(0, "title", [[f"{t} {t} {t}" for t in titles]]), tmp_path / "repeated", **options)
    boosted, plain, repeated = (contents(tmp_path / name) for name in ("boosted", "plain", "repeated"))
    assert boosted == repeated | {name: plain[name] for name in ("documents", "tokens")}


def test_an_inherited_boost_skips_a_source_without_its_column(tmp_path):
    path = tmp_path / "index"
    streamidx.build(pa.table({"title": ["fox"], "text": ["owl"]}), path, boost="title=3")
    with pytest.raises(InputError, match="text columns are 'note'"):
        streamidx.append(path, pa.table({"note": ["cat"]}), text_column="note", boost="title=2")
    streamidx.append(path, pa.table({"note": ["cat"]}), text_column="note")
    streamidx.append(path, streamidx.texts(["dog"]))
    streamidx.append(path, pa.table({"title": ["elk"], "text": [""]}))
    terms = streamidx.open(path).find_terms().to_pylist()
    assert {term["term"]: term["count"] for term in terms} == {"fox": 3, "owl": 1, "cat": 1, "dog": 1, "elk": 3}


def test_a_boosted_title_may_first_appear_in_a_later_chunk(tmp_path, shrink):
    shrink(chunk_rows=5, shard_rows=5)
    records = [{"text": "owl"}] * 12 + [{"title": "owl", "text": "fox"}]
    index = streamidx.build(records, tmp_path / "index", boost="title=3")
    assert index.find_terms("owl")["count"].to_pylist() == [15]
    assert [index.count_matches(match) for match in ("title:owl", "text:owl", "-title:owl")] == [1, 12, 12]


def test_a_boost_must_name_a_text_column_and_a_factor(tmp_path):
    with pytest.raises(InputError, match="the text columns are 'text'"):
        build(tmp_path, ["words"], boost="title=3")
    for boost in ("text", "text=0", "text=1.5", ["text=2", "text=3"]):
        with pytest.raises(OptionError, match="title=3"):
            build(tmp_path, ["words"], boost=boost)
