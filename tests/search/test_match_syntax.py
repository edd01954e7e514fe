"""What expressions mean, and how bad ones are refused."""

import json
import os
import sys

import pyarrow as pa
import pytest

import streamidx
from streamidx.errors import LimitError, OptionError
from streamidx.options import Filtering
from streamidx.search.match_compiler import Phrase
from streamidx.search.match_parser import MAX_DEPTH, MAX_LENGTH, MatchParser, looks_like_expression

TEXTS = ["out of memory", "memory out", "page fault handler", "a a a", "std::vector and mutex", "mutex rcu", ""]


@pytest.fixture
def index(build_index):
    return build_index(TEXTS, {"year": list(range(len(TEXTS)))})


def find_rows(index, match, **options):
    return sorted(hit.row for hit in index.search(match=match, k=100, **options))


def test_operators_bind_as_documented(index):
    expected = {
        "memory OR mutex rcu": [0, 1, 5],
        "(memory OR mutex) rcu": [5],
        "NOT mutex rcu OR page": [2],
        "mutex NOT rcu": [4],
        "-mutex -memory": [2, 3, 6],
        "vector and mutex": [4],
        "std::vector": [4],
        "std:vector": [4],
        "--rcu": [5],
        "“out of memory”": [0],
        '"out memory"~1': [0],
        '"handler page"~9': [],
        '"memory memory"': [],
        "mmeory~ text:out": [0, 1],
        "MEM* OR nothing*": [0, 1],
    }
    assert {match: find_rows(index, match) for match in expected} == expected


@pytest.mark.parametrize(
    ("expression", "position", "problem"),
    [
        ('a "b c', 3, "quote is not closed"),
        ("a (b (c)", 3, r"\( is not closed"),
        ("a b) c", 4, "no opening parenthesis"),
        ("a AND", 6, "found the end"),
        ("a OR OR b", 6, "found OR"),
        ("f()", 3, r"found \)"),
        ("a - b", 3, "- must directly precede"),
        ("title: b", 1, "title: must directly precede"),
        ("a b*c", 4, "may only end a word"),
        ("*", 1, "may only end a word"),
        ("word~3", 5, "up to 2 edits"),
        ('"a b"~x', 6, "may follow a phrase"),
        ("x " * 100 + ")", 201, "no opening parenthesis"),
    ],
)
def test_a_syntax_error_points_at_its_character(expression, position, problem):
    with pytest.raises(OptionError, match=f"character {position}: .*{problem}") as error:
        MatchParser(["title"]).parse(expression)
    _, excerpt, caret = str(error.value).split("\n")
    assert excerpt[len(caret) - 1 :] == expression[position - 1 :]


def test_length_and_depth_are_limited(index):
    nested = "page OR (" * MAX_DEPTH + "rcu OR out" + ")" * MAX_DEPTH
    assert find_rows(index, nested, exclude="of") == [1, 2, 5]
    assert find_rows(index, "rcu".ljust(MAX_LENGTH)) == [5]
    for expression in f"({nested})", "(" * 50_000, "NOT " * 20_000 + "a", "a" * (MAX_LENGTH + 1):
        with pytest.raises(LimitError, match="limit"):
            index.count_matches(expression)


@pytest.mark.parametrize("expression", ["", "  ", '""', "the", "-the", "(the OR ...)"])
def test_an_expression_without_terms_deletes_nothing(build_index, expression):
    index = build_index(TEXTS, stop_words=["the"])
    with pytest.raises(OptionError, match=r"has no terms|excludes 'the'"):
        streamidx.delete(index.path, match=expression)
    with pytest.raises(OptionError, match="has no terms"):
        index.search_many(match=["out", expression])
    assert len(streamidx.open(index.path)) == len(TEXTS)


def test_words_need_no_positions_and_phrases_say_how_to_get_them(build_index):
    index = build_index(TEXTS, positions=False)
    assert find_rows(index, "(mem* OR mutex) -rcu", require="out memory") == [0, 1]
    for call in lambda: index.count_matches('"out of"'), lambda: index.count_phrases(["out"]):
        with pytest.raises(OptionError, match="upgrade_index"):
            call()
    assert find_rows(build_index(TEXTS, char_ngrams="3-4"), "mutex -rcu") == [4]


def test_a_phrase_is_not_cut_at_max_doc_tokens(build_index):
    index = build_index(["a b c"], max_doc_tokens=2)
    assert index.count_phrases(["a b", "a b z"])["documents"].to_pylist() == [1, 0]


def test_a_prefix_may_be_shorter_than_a_token(build_index):
    assert find_rows(build_index(TEXTS, tokenizer="sklearn"), "M*") == [0, 1, 4, 5]


def test_scope_follows_columns_that_differ_between_shards(tmp_path):
    paths = [tmp_path / name for name in ("first", "second", "merged")]
    streamidx.build(pa.table({"page title": ["fox"], "body": ["owl"]}), paths[0], text_column=["page title", "body"])
    streamidx.build(pa.table({"body": ["fox", "owl"]}), paths[1], text_column="body")
    streamidx.merge(paths[:2], paths[2])
    index = streamidx.open(paths[2])
    assert [find_rows(index, match) for match in ("page title:fox", "body:fox", '"fox owl"')] == [[0], [1], []]


def test_positive_phrases_are_listed_for_highlighting(build_index):
    index = build_index(TEXTS, stop_words=["of"], stem="en")
    assert index.searcher.parse_match('"of out of memory"~1 -rcu (Pa* OR mutxe~)').list_positive_phrases() == [
        Phrase(("out", None, "memori"), 1),
        Phrase(("pa",), is_prefix=True),
        Phrase(("mutex",)),
    ]


def test_filters_without_a_query_list_rows_in_order(index):
    for query in None, "":
        hits = index.search(query, 3, where="year >= 2", offset=1)
        assert [(hit.row, hit.score) for hit in hits] == [(3, 0), (4, 0), (5, 0)]
    assert [hit.row for hit in index.search("rcu", where="year >= 2")] == [5]
    assert [hit.row for hit in index.similar(1, match="-mutex")] == [0, 2, 3, 6]
    table = index.search_many(["rcu", "yeti"], match="mutex", offset=1)
    assert (table["row"].to_pylist(), table["rank"].to_pylist()) == ([4, 5], [2, 2])
    assert index.search("out", offset=10**30) == []


def test_bad_arguments_are_refused(index):
    for call, message in [
        (index.search, "Give a query"),
        (lambda: index.search("a", offset=-1), "offset= must be"),
        (lambda: index.search(match=["a"]), "one expression"),
        (lambda: index.search_many(["a"], match=["a", "b"]), "as many as"),
        (lambda: index.count_phrases("a b"), "list of strings"),
        (lambda: index.count_matches("std::vec*"), "apply to one token"),
        (lambda: streamidx.delete(index.path), "either the ids"),
        (lambda: streamidx.delete(index.path, [0], match="a"), "not both"),
    ]:
        with pytest.raises(OptionError, match=message):
            call()


def test_hits_are_counted_as_search_lists_them(index):
    for query in None, "", "out mutex", "yeti":
        for filters in {"where": "year > 0"}, {"match": "-rcu"}, {"exclude": "of"}:
            assert index.searcher.count_hits(query, Filtering(**filters)) == len(index.search(query, 99, **filters))
    assert index.count_matches() == len(TEXTS)


def test_an_empty_index_matches_nothing(index):
    streamidx.delete(index.path, where="year >= 0")
    empty = streamidx.open(index.path)
    assert (empty.count_matches('"a a" OR b*'), empty.search(match="a"), len(empty.search_many(match=["a"]))) == (
        0,
        [],
        0,
    )
    assert empty.count_phrases(["a"])["documents"].to_pylist() == [0]


def test_only_likely_syntax_gets_a_hint(index, command):
    assert all(map(looks_like_expression, ['"a b"', "a AND b", "a -b", "alloc*", "word~"]))
    assert not any(map(looks_like_expression, ["a and b", "e-mail - now", "-5 degrees", '5" disk', "2 * 3"]))
    assert "use --match" in command("search", index.path, "mutex AND rcu")[2]


def test_the_count_command(index, command, tmp_path):
    (tmp_path / "phrases.txt").write_text("\ufeffa a\r\n\r\n...\r\n")
    assert command("count", index.path, "--match", "mutex", "--where", "year > 4")[:2] == (0, "1\n")
    _, stdout, stderr = command("count", index.path, "--phrase", "out", "--phrases", tmp_path / "phrases.txt")
    assert stdout == "phrase\tdocuments\toccurrences\nout\t2\t2\na a\t1\t2\n...\t\t\n"
    assert "No count for 1 phrase" in stderr
    (tmp_path / "matches.txt").write_text("out -of\n")
    _, stdout, _ = command("count", index.path, "--matches", tmp_path / "matches.txt", "--output", "jsonl")
    assert json.loads(stdout) == {"match": "out -of", "documents": 1}
    assert command("count", index.path, "--phrase", "a", "--match", "a")[:2] == (2, "")


def test_the_search_and_delete_commands_take_filters(index, command, tmp_path, monkeypatch):
    def search(*arguments):
        stdout = command("search", index.path, *arguments, "--output", "jsonl")[1]
        return [(hit["rank"], hit["row"]) for hit in map(json.loads, stdout.splitlines())]

    assert search("--match", "mutex", "--offset", 1) == [(2, 4)]
    assert "page fault" in command("search", index.path, "--match", "pa* OR -a", "-k", 7)[1]
    assert search("--where", "year > 4") == search("", "--where", "year > 4") == [(1, 5), (2, 6)]
    (tmp_path / "queries").write_text("mutex\n")
    for name, expected in (tmp_path / "queries", [(1, 5)]), (os.devnull, [(1, 5), (2, 6)]):
        with open(name) as file:  # noqa: PTH123
            monkeypatch.setattr(sys, "stdin", file)
            assert search("--where", "year > 4") == expected
    with pytest.raises(SystemExit):
        command("delete", index.path, "--match", "of", "--match", "out")
    assert "Deleted 1 row" in command("delete", index.path, "--match", '"out of"')[2]
    assert streamidx.open(index.path).count_matches("out") == 1
