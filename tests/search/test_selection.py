import gc
import json
import pickle
import random
import weakref
from collections import Counter

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamidx
from streamidx.errors import OptionError, UnknownIdError

ROWS = [
    {"id": "a", "title": "Memory", "body": "We ran out of memory while running", "year": 2020, "tags": ["x", "y", "x"]},
    {"id": "b", "title": "Out of town", "body": "A memory of runs", "year": 2021, "tags": ["y"]},
    {"id": "c", "title": "Allocators", "body": "kernel allocation, out of MEMORY!", "year": 2021, "tags": []},
    {"id": "d", "title": "Other", "body": "nothing", "year": None, "tags": None},
]


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    path = tmp_path_factory.mktemp("selection") / "index"
    return streamidx.build(
        pa.Table.from_pylist(ROWS), path, text_column=["title", "body"], keep=["year", "tags"], stem="en"
    )


def get_ids(index, **keywords):
    return index.documents(**keywords).read_all()["id"].to_pylist()


def get_highlighted(hit):
    return [hit.text[start:stop] for start, stop in hit.highlights]


def test_documents_are_selected_by_ids_and_filters(index):
    assert get_ids(index, match='"out of memory"') == ["a", "c"]
    assert get_ids(index, match="memory", where="year = 2021") == ["b", "c"]
    assert get_ids(index, ids=["d", "a", "d"]) == ["d", "a", "d"]
    assert get_ids(index, ids=["c", "d", "a"], match="memory") == ["c", "a"]
    assert get_ids(index, ids=[]) == get_ids(index, match="absent") == []
    with pytest.raises(UnknownIdError, match=r"'A'\. Did you mean 'a'"):
        index.documents(ids=["b", "A"])
    with pytest.raises(OptionError, match="cannot be combined"):
        index.documents([0], match="memory")


def test_a_document_id_selects_all_its_passages(tmp_path):
    table = pa.table({"id": ["p", "q"], "text": ["aa bb cc dd", "ee ff"]})
    index = streamidx.build(table, tmp_path / "index", passage_tokens=2, passage_overlap=0)
    assert get_ids(index, ids=["p#1", "q", "p"]) == ["p#1", "q#0", "p#0", "p#1"]


def test_select_returns_the_original_columns(index, tmp_path, command):
    assert streamidx.export_documents(index, tmp_path / "all.parquet") == 4
    assert pq.read_table(tmp_path / "all.parquet").to_pylist() == ROWS
    stdout = command("select", index.path, "--match", '"out of memory"')[1]
    assert list(map(json.loads, stdout.splitlines())) == [ROWS[0], ROWS[2]]
    (tmp_path / "ids.txt").write_text("d\r\n\r\nb\r\n")
    command("select", index.path, "--ids", tmp_path / "ids.txt", "-o", tmp_path / "some.jsonl")
    assert list(map(json.loads, (tmp_path / "some.jsonl").read_text().splitlines())) == [ROWS[3], ROWS[1]]


def test_an_unknown_id_leaves_no_file(index, tmp_path):
    with pytest.raises(UnknownIdError):
        streamidx.export_documents(index, tmp_path / "out.parquet", ids=["a", "z"])
    assert not (tmp_path / "out.parquet").exists()


def test_facets_count_documents(index, command):
    assert index.count_facets("year").to_pydict() == {"value": [2021, 2020, None], "documents": [2, 1, 1]}
    assert index.count_facets("tags", match="memory").to_pydict() == {"value": ["y", "x"], "documents": [2, 1]}
    assert len(index.count_facets("year", match="absent")) == 0
    assert command("count", index.path, "--by", "year", "--match", "town")[1] == "value\tdocuments\n2021\t1\n"
    with pytest.raises(OptionError, match="no kept column 'month'"):
        index.count_facets("month")


def test_groups_ignore_the_whitespace_that_conditions_ignore(tmp_path):
    columns = {"city": ["Oslo", "Oslo ", "\tOslo", "Rome"], "tags": [["a", "a "], [" a"], ["b"], []]}
    table = pa.table({"text": ["one", "two", "three", "four"], **columns})
    index = streamidx.build(table, tmp_path / "index", text_column="text", keep=list(columns))
    assert index.count_facets("city").to_pydict() == {"value": ["Oslo", "Rome"], "documents": [3, 1]}
    assert index.count_matches(where="city = Oslo") == 3
    assert index.count_facets("tags").to_pydict() == {"value": ["a", "b"], "documents": [2, 1]}
    groups = streamidx.keywords(index, by="city", k=1)
    assert (groups["group"].to_pylist(), groups["documents"].to_pylist()) == (["Oslo", "Rome"], [3, 1])


def test_facets_equal_a_counter_across_appends(tmp_path):
    rng = random.Random(0)
    rows = [{"text": rng.choice(["aa", "bb"]), "group": f"g{rng.randrange(40)}"} for _ in range(600)]
    streamidx.build(pa.Table.from_pylist(rows[:300]), tmp_path / "index", keep="group")
    streamidx.append(tmp_path / "index", pa.Table.from_pylist(rows[300:]))
    facets = streamidx.open(tmp_path / "index").count_facets("group", match="aa").to_pydict()
    assert dict(zip(*facets.values(), strict=True)) == Counter(row["group"] for row in rows if row["text"] == "aa")


@pytest.mark.parametrize(
    ("keywords", "id", "expected"),
    [
        ({"query": "run"}, "a", ["running"]),
        ({"match": '"out of memory"'}, "a", ["out of memory"]),
        ({"match": '"out memory"~1'}, "c", ["out of MEMORY"]),
        ({"match": "alloc* -town"}, "c", ["Allocators", "allocation"]),
        ({"match": "kernal~"}, "c", ["kernel"]),
        ({"query": "kernel", "match": '"of memory"'}, "c", ["kernel", "of MEMORY"]),
        ({"where": "id = d"}, "d", []),
    ],
)
def test_highlights_cover_stems_and_whole_phrases(index, keywords, id, expected):
    (hit,) = (hit for hit in index.search(**keywords) if hit.id == id)
    assert get_highlighted(hit) == get_highlighted(pickle.loads(pickle.dumps(hit))) == expected


def test_a_snippet_shows_the_phrase_as_the_command_does(tmp_path, command):
    text = f"page {'filler ' * 30_000}fault {'filler ' * 50}Page-fault here {'filler ' * 50}"
    index = streamidx.build(pa.table({"text": [text]}), tmp_path / "index")
    (hit,) = index.search(match='"page fault"')
    assert get_highlighted(hit) == ["Page-fault"]
    assert "filler Page-fault here" in hit.snippet and hit.snippet in repr(hit)
    assert command("search", index.path, "--match", '"page fault"')[1].endswith(f"  {hit.snippet}\n")
    assert len(index.search("filler")[0].highlights) == 30_100


def test_hits_make_a_data_frame(index):
    frame = pd.DataFrame(index.search("town"))
    assert list(frame) == ["id", "score", "row", "text", "fields", "snippet", "highlights"]
    assert frame.loc[0, ["id", "snippet"]].tolist() == ["b", "Out of town A memory of runs"]


def test_facets_count_a_missing_list_but_not_an_empty_one(index):
    assert index.count_facets("tags").to_pydict() == {"value": ["y", "x", None], "documents": [2, 1, 1]}


def test_select_returns_the_text_of_a_passage_whose_text_column_is_also_kept(tmp_path):
    table = pa.table({"title": ["aa bb"], "body": ["cc dd ee ff"]})
    index = streamidx.build(table, tmp_path / "index", text_column=["title", "body"], keep="body", passage_tokens=2)
    streamidx.export_documents(index, tmp_path / "out.parquet")
    actual = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert actual["body"] == ["", "cc dd", "ee ff"]
    assert actual["body_"] == ["cc dd ee ff"] * 3


@pytest.mark.parametrize("data_type", [pa.string(), pa.string_view(), pa.dictionary(pa.int32(), pa.string())])
def test_select_returns_a_text_column_that_only_some_rows_keep(tmp_path, data_type):
    table = pa.table({"title": pa.array(["aa", None], data_type), "body": ["bb", "cc"]})
    streamidx.build(table, tmp_path / "kept", text_column=["title", "body"], keep="title")
    streamidx.build(table, tmp_path / "plain", text_column=["title", "body"])
    index = streamidx.merge([tmp_path / "kept", tmp_path / "plain"], tmp_path / "merged")
    streamidx.export_documents(index, tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet")["title"].to_pylist() == ["aa", None, "aa", None]


def test_select_returns_a_text_column_of_lists_that_only_some_rows_keep(tmp_path):
    options, output = {"text_column": ["tags", "text"]}, tmp_path / "out.parquet"
    rows = [{"id": "a", "tags": ["x", "y"], "text": "aa"}, {"id": "n", "tags": None, "text": "nn"}]
    streamidx.export_documents(streamidx.build(rows, tmp_path / "kept", keep="tags", **options), output)
    assert pq.read_table(output).to_pylist() == rows
    streamidx.build([{"id": "b", "tags": ["whale", "sea"], "text": "bb"}], tmp_path / "plain", **options)
    merged = streamidx.merge([tmp_path / "kept", tmp_path / "plain"], tmp_path / "merged")
    streamidx.export_documents(merged, output, overwrite=True)
    assert pq.read_table(output, columns=["tags", "tags_"]).to_pydict() == {
        "tags": ["x y", None, "whale sea"],
        "tags_": [["x", "y"], None, None],
    }


@pytest.mark.parametrize("values", [pa.array([(1, 2, 3)], pa.month_day_nano_interval()), pa.array([{}])])
def test_a_kept_type_that_parquet_or_facets_cannot_take_is_refused(tmp_path, values):
    index = streamidx.build(pa.table({"text": ["aa"], "extra": values}), tmp_path / "index", keep="extra")
    with pytest.raises(OptionError, match="cannot store the column 'extra'"):
        streamidx.export_documents(index, tmp_path / "out.parquet")
    assert not (tmp_path / "out.parquet").exists()
    assert streamidx.export_documents(index, tmp_path / "out.jsonl") == 1
    with pytest.raises(OptionError, match="need plain values"):
        index.count_facets("extra")


def test_snippets_do_not_keep_a_closed_index_alive(tmp_path):
    index = streamidx.build(streamidx.texts([f"{'filler ' * 50}otter"]), tmp_path / "index")
    assert index.search("otter")[0].snippet.endswith("filler otter")
    analyzer = weakref.ref(index.searcher.analyzer)
    del index
    gc.collect()
    assert analyzer() is None


def test_json_lines_keep_nanoseconds(tmp_path):
    times = pa.array([1_000_000_001, -1, 1000, None], pa.timestamp("ns", "UTC"))
    laps = pa.array([[{"at": 1001}], [], [None], None], pa.list_(pa.struct({"at": pa.time64("ns")})))
    delays = pa.array([[("x", -1)], [], [], None], pa.map_(pa.string(), pa.duration("ns")))
    table = pa.table({"text": ["a"] * 4, "time": times, "laps": laps, "delays": delays})
    index = streamidx.build(table, tmp_path / "index", keep=["time", "laps", "delays"])
    streamidx.export_documents(index, tmp_path / "rows.jsonl")
    rows = list(map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines()))
    assert [row["time"] for row in rows] == [
        "1970-01-01T00:00:01.000000001Z",
        "1969-12-31T23:59:59.999999999Z",
        "1970-01-01T00:00:00.000001Z",
        None,
    ]
    assert (rows[0]["laps"], rows[0]["delays"]) == ([{"at": "00:00:00.000001001"}], [["x", "-PT0.000000001S"]])


def test_delete_refuses_a_negation_that_it_cannot_check(tmp_path):
    streamidx.build(streamidx.texts(["spam", "not spam", "the owl"]), tmp_path / "index", stop_words="en")
    with pytest.raises(OptionError, match="excludes 'not'"):
        streamidx.delete(tmp_path / "index", match="spam -not")
    assert streamidx.delete(tmp_path / "index", match="the owl -spam").removed == 1
