import io
import json
import subprocess
import sys

import pyarrow as pa
import pytest

import streamidx

FILLER = "nothing much happens here. " * 5000
DOCUMENTS = {
    "id": ["fox", "owl", "book", "bad\x1b[2J id", "whale"],
    "text": [
        "The red\nFoxes run",
        "A red owl",
        f"{FILLER}a walrus sings. {FILLER}",
        "evil \x1b]0;\x07\x9b",
        "鲸鱼" * 99,
    ],
    "year": [2001, 2002, 2003, None, 2005],
}


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return streamidx.build(pa.table(DOCUMENTS), tmp_path_factory.mktemp("search") / "index", keep="year", stem="en")


@pytest.fixture
def search(command, index):
    return lambda *arguments: command("search", index.path, *arguments)


@pytest.fixture
def queries(tmp_path):
    def write(content):
        (tmp_path / "queries").write_bytes(content)
        return "--queries", tmp_path / "queries"

    return write


def parse_jsonl(output):
    return [json.loads(line) for line in output.splitlines()]


def test_a_table_shows_rank_score_id_and_text(search):
    status, output, errors = search("red", "fox", "yeti")
    assert (status, output) == (0, "1  0.6725  fox  The red Foxes run\n2  0.3339  owl  A red owl\n")
    assert "vocabulary: yeti\n" in errors


def test_no_hits_is_no_error(search):
    assert search("")[:2] == search("yeti")[:2] == (0, "")


def test_a_snippet_finds_a_match_deep_in_a_book(search):
    output = search("walrus", "-k", 1)[1]
    assert "a walrus sings" in output
    assert output.count("…") == 2 and len(output) < 130


def test_a_terminal_gets_highlights_and_lines_that_fit(search, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "60")
    assert "The red \x1b[1;31mFoxes\x1b[0m run" in search("fox")[1]
    monkeypatch.setenv("NO_COLOR", "1")
    assert search("鲸")[1].endswith(f"  whale  {'鲸鱼' * 10}…\n")


@pytest.mark.parametrize("output", ["table", "jsonl"])
def test_control_characters_never_reach_the_terminal(search, output):
    stdout = search("evil", "--output", output, "--explain")[1]
    assert "evil" in stdout and stdout.replace("\n", "").isprintable()


def test_jsonl_has_everything_about_a_hit(search, index):
    (hit,) = index.search("red owl", scoring="bm25", k1=1, where="year > 2001")
    options = "--scoring", "bm25", "--k1", 1, "--where", "year > 2001", "--explain"
    assert parse_jsonl(search("red owl", "--output", "jsonl", *options)[1]) == [
        {"rank": 1, "id": "owl", "score": hit.score, "row": 1, "text": "A red owl", "fields": {"year": 2002}}
        | {"explain": index.explain("red owl", "owl", "bm25", k1=1)}
    ]
    assert parse_jsonl(search("evil", "--output", "jsonl")[1])[0]["text"] == DOCUMENTS["text"][3]


def test_like_leaves_the_document_out_and_explains(search):
    assert search("--like", "fox", "--explain")[1] == "1  0.2245  owl  A red owl\n           = 0.2245 red\n"


@pytest.mark.parametrize(
    ("content", "labels"),
    [(b"fox\n\nyeti\nyeti\towl", ["0", "3"]), (b"\xef\xbb\xbfq1\tfox\r\n\r\nq2\t\r\n007\towl\r\n", ["q1", "007"])],
)
def test_queries_are_numbered_or_named(search, queries, content, labels):
    hits = parse_jsonl(search(*queries(content), "--output", "jsonl")[1])
    assert [(hit["query"], hit["id"]) for hit in hits] == list(zip(labels, ["fox", "owl"], strict=True))


def test_hits_have_their_own_text_however_many_are_read_at_once(search, queries, monkeypatch):
    arguments = *queries(b"red\nwalrus\nowl\nred\n"), "--output", "jsonl"
    expected = dict(zip(DOCUMENTS["id"], DOCUMENTS["text"], strict=True))
    for size in 1, 1200, 1 << 20:
        monkeypatch.setattr("streamidx.cli.hit_formats._BATCH_BYTES", size)
        hits = parse_jsonl(search(*arguments)[1])
        assert [hit["text"] for hit in hits] == [expected[id] for id in ("owl", "fox", "book", "owl", "owl", "fox")]


def test_trec_has_six_columns(search, queries, index):
    lines = [f"q Q0 {hit.id} {rank} {hit.score:.9g} streamidx" for rank, hit in enumerate(index.search("red"), 1)]
    assert search(*queries(b"q\tred\n"), "--output", "trec")[1].splitlines() == lines


def test_mistakes_are_named(search, queries):
    for arguments, message in [
        (lambda: queries(b"q1\tfox\nowl\n"), "line 2: there is no id"),
        (lambda: queries("fox".encode("utf-16")), "line 1: this is not UTF-8"),
        (lambda: ("--queries", "queries.csv"), "plain text"),
        (lambda: ("fox", "--like", "owl"), "only one of"),
        (lambda: ("--like", "yeti"), "No document has the id"),
        (lambda: ("evil", "--output", "trec"), "cannot hold the id"),
        (lambda: ("fox", "--output", "trec", "--explain"), "no field"),
        (lambda: ("fox", "-k", "few"), "-k must be"),
    ]:
        status, _, errors = search(*arguments())
        assert status == 2 and message in errors


def test_piped_topics_keep_their_ids(search, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"7\towl\n9\tfox\n")))
    lines = search("--output", "trec")[1].splitlines()
    assert [line.split()[:3] for line in lines] == [["7", "Q0", "owl"], ["9", "Q0", "fox"]]


def test_filters_that_nothing_passes_are_named(search):
    assert "no document passes the filters" in search("red", "--where", "year > 3000")[2]
    assert search("red", "--where", "year = 2005")[2] == "No hits.\n"


def test_a_terminal_gets_a_prompt(search, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("owl\n\nfox\n"))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    status, output, errors = search()
    assert [line.split()[2] for line in output.splitlines()] == ["owl", "fox"]
    assert (status, errors.count("search> ")) == (0, 4)


def test_each_piped_line_is_answered_before_the_next_is_sent(index):
    arguments = [sys.executable, "-m", "streamidx", "search", index.path, "--output", "jsonl"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        for word in ("owl", "fox"):
            process.stdin.write(f"{word}\n".encode())
            assert json.loads(process.stdout.readline())["id"] == word
    assert process.returncode == 0
