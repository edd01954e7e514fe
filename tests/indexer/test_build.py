import datetime
import decimal
import itertools
import pickle
import re
import shutil
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from sklearn.feature_extraction.text import TfidfVectorizer

import streamidx
from streamidx import StreamidxError, texts
from streamidx.execution.task_runner import TaskRunner
from streamidx.indexer.chunks import InvertSplitTask
from tests.model import IDF, NORMS, TF, assert_matches, contents, random_texts, write_csv

TEXTBOOK = ["It is a dog.", "my cat is old", "It is not a dog, it is a wolf."]


def get_terms(index):
    return index.vocabulary().read_all()["term"].to_pylist()


@pytest.mark.parametrize(
    ("tf", "idf", "third_row"),
    [
        ("binary", "none", [1, 0, 1, 1, 1, 0, 1, 0, 1]),
        ("frequency", "none", [0.22, 0, 0.11, 0.22, 0.22, 0, 0.11, 0, 0.11]),
        ("frequency", "offset", [0.22, 0, 0.11, 0.19, 0.22, 0, 0.13, 0, 0.13]),
        ("count", "plain", [0.81, 0, 0.41, 0, 0.81, 0, 1.10, 0, 1.10]),
    ],
)
def test_the_textbook_example(tmp_path, tf, idf, third_row):
    index = streamidx.build(texts(TEXTBOOK), tmp_path / "index", tf=tf, idf=idf, norm="none")
    assert get_terms(index) == ["a", "cat", "dog", "is", "it", "my", "not", "old", "wolf"]
    assert index.matrix().toarray()[2] == pytest.approx(third_row, abs=0.005)


@settings(max_examples=60)
@given(
    documents=st.lists(st.text(st.characters(codec="utf-8") | st.sampled_from("ab Σİς_1 ")), min_size=1, max_size=14),
    log=st.booleans(),
    smooth=st.booleans(),
    norm=st.sampled_from(["l2", "l1", None]),
)
def test_any_unicode_gives_scikit_learns_matrix(tmp_path, shrink, documents, log, smooth, norm):
    shrink()
    reference = TfidfVectorizer(sublinear_tf=log, smooth_idf=smooth, norm=norm)
    assume(any(map(reference.build_analyzer(), documents)))
    matrix = reference.fit_transform(documents).toarray()
    options = {"tf": "log" if log else "count", "idf": "smooth" if smooth else "unsmoothed", "norm": norm or "none"}
    index = streamidx.build(texts(documents), tmp_path / "index", tokenizer="sklearn", overwrite=True, **options)
    assert get_terms(index) == reference.get_feature_names_out().tolist()
    np.testing.assert_allclose(index.vocabulary().read_all()["idf"], reference.idf_)
    np.testing.assert_allclose(index.matrix().toarray(), matrix, atol=1e-6)


def test_every_weighting_follows_its_formula_and_transform_agrees(tmp_path):
    documents = [f"all {text}" for text in random_texts(1, 30)] + ["all " + "w1 " * 300]
    streamidx.build(texts(documents), tmp_path / "index", min_df=2)
    for tf, idf, norm in itertools.product(TF, IDF, NORMS):
        streamidx.reweigh(tmp_path / "index", tf=tf, idf=idf, norm=norm)
        index = streamidx.open(tmp_path / "index")
        assert_matches(index, documents, tf=tf, idf=idf, norm=norm, min_df=2)
        assert np.array_equal(index.transform(documents).toarray(), index.matrix().toarray())
        assert streamidx.info(tmp_path / "index")["nonzeros"] == index.matrix().nnz


@pytest.mark.parametrize(
    "pruning",
    [{"min_df": 3}, {"min_df": 0.1}, {"max_df": 1}, {"max_df": 0.25}, {"max_features": 70, "max_df": 9}, {"min_df": 0}],
)
def test_pruning_sees_the_whole_corpus(tmp_path, shrink, pruning):
    shrink()
    documents = random_texts(2, 80, words=400)
    assert_matches(streamidx.build(texts(documents), tmp_path / "index", **pruning), documents, **pruning)


@pytest.mark.parametrize("documents", [["yak elk", "cod ant"], ["cod ant", "yak elk"]])
def test_ties_for_the_last_features_go_to_the_earlier_terms(tmp_path, documents):
    assert get_terms(streamidx.build(texts(documents), tmp_path / "index", max_features=2)) == ["ant", "cod"]


def test_the_result_does_not_depend_on_layout_workers_or_path(tmp_path, shrink):
    documents = random_texts(3, 700, words=900)
    streamidx.build(texts(documents), tmp_path / "whole", workers=1)
    (tmp_path / "parts").mkdir()
    write_csv(tmp_path / "parts" / "a.csv", documents[:100])
    pq.write_table(pa.table({"text": documents[100:]}), tmp_path / "parts" / "b.parquet", row_group_size=70)
    shrink(chunk_rows=30, shard_rows=200, range_bytes=8000)
    streamidx.build(tmp_path / "parts", tmp_path / "parallel", workers=32, memory="2GB")
    (tmp_path / "parallel").rename(tmp_path / "moved")
    assert streamidx.info(tmp_path / "moved")["shards"] > 3
    assert contents(tmp_path / "moved") == contents(tmp_path / "whole")
    assert streamidx.check(tmp_path / "moved") == streamidx.check(tmp_path / "whole") == []


def test_long_words_and_high_counts_are_exact(tmp_path, shrink):
    shrink(chunk_rows=1)
    documents = ["x" * 300, "0" * 17, "0" * 18, "0" * 19 + " " + "y" * 70_000, "go " * 70_000, "y" * 70_000]
    assert_matches(streamidx.build(texts(documents), tmp_path / "index", norm="none"), documents, norm="none")


def test_chunks_without_terms_are_rows_too(tmp_path, shrink):
    shrink(chunk_rows=2, shard_rows=2)
    documents = ["", "", "red fox", None, "...", "", "owl"]
    index = streamidx.build(texts(documents), tmp_path / "index")
    assert_matches(index, [text or "" for text in documents])
    assert [hit.id for hit in index.search("owl")] == ["6"]
    assert streamidx.check(tmp_path / "index") == []


def test_no_terms_is_an_error_that_names_the_cause(tmp_path):
    with pytest.raises(StreamidxError, match=r"column 'body'.*empty"):
        streamidx.build(pa.table({"body": ["", "?"]}), tmp_path / "index")
    with pytest.raises(StreamidxError, match="min_df=5 prunes all 9 terms"):
        streamidx.build(texts(TEXTBOOK), tmp_path / "index", min_df=5)


def test_a_refused_build_deletes_the_files_of_tasks_that_were_in_flight(tmp_path, shrink, monkeypatch):
    shrink(chunk_rows=2)
    is_rolling_back, run, roll_back = threading.Event(), InvertSplitTask.run, TaskRunner._roll_back

    def run_after_the_error(task, directory):
        if next(task.split.read()).spans[0].start:
            is_rolling_back.wait(10)
        return run(task, directory)

    def signal_and_roll_back(runner):
        is_rolling_back.set()
        roll_back(runner)

    monkeypatch.setattr(InvertSplitTask, "run", run_after_the_error)
    monkeypatch.setattr(TaskRunner, "_roll_back", signal_and_roll_back)
    with pytest.raises(StreamidxError, match="names 'titel'"):
        streamidx.build(texts(random_texts(1, 4)), tmp_path / "index", boost={"titel": 3}, workers=2, memory="1GB")
    assert not (tmp_path / "index").exists()


def test_a_failed_start_leaves_no_directory(tmp_path):
    for source, options in [(tmp_path / "absent.csv", {}), (pa.table({"text": ["a"]}), {"text_column": "txet"})]:
        with pytest.raises(StreamidxError):
            streamidx.build(source, tmp_path / "index", **options)
        with pytest.raises(StreamidxError):
            streamidx.build(source, tmp_path, **options)
        assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("options", [{"min_dff": 2}, {"min_df": -1}, {"max_df": 1.5}, {"memory": "1MB"}, {"tf": "x"}])
def test_a_bad_option_is_named(tmp_path, options):
    with pytest.raises(StreamidxError, match=next(iter(options)).replace("_", "[-_]")):
        streamidx.build(texts(TEXTBOOK), tmp_path / "index", **options)


def test_building_again_changes_nothing_or_says_what_to_do(tmp_path):
    source, path = write_csv(tmp_path / "a.csv", TEXTBOOK), tmp_path / "index"
    streamidx.build(source, path)
    files = sorted(path.iterdir())
    streamidx.build(shutil.copy(source, tmp_path / "copy.csv"), path, memory="2GB", on_error="skip")
    for sources, options, advice in [
        (source, {"max_df": 1}, "reweigh"),
        (source, {"stem": "en"}, "stem=.*overwrite=True"),
        (write_csv(tmp_path / "b.csv", ["other"]), {}, "overwrite=True.*append"),
        (texts(TEXTBOOK), {}, "overwrite=True"),
    ]:
        with pytest.raises(StreamidxError, match=advice):
            streamidx.build(sources, path, **options)
    assert sorted(path.iterdir()) == files
    assert len(streamidx.build(tmp_path / "b.csv", path, overwrite=True)) == 1


def test_documents_come_back_in_the_order_asked(tmp_path, shrink):
    shrink()
    rows = [{"id": f"{n:03}", "text": "é" * (n * 4000) + " x", "year": 2000 + n} for n in range(23)]
    index = streamidx.build(pa.Table.from_pylist(rows), tmp_path / "index", keep="year")
    assert index.documents().read_all().to_pylist() == rows
    assert index.documents([22, 3, 3, 7]).read_all().to_pylist() == [rows[22], rows[3], rows[3], rows[7]]
    assert index.documents([]).read_all().num_rows == 0
    with pytest.raises(StreamidxError, match="no row 23"):
        index.documents([23])


def test_kept_columns_of_different_types_are_joined(tmp_path):
    first = pa.table({"text": ["a"], "n": pa.array([1], pa.int8()), "tag": [7]})
    second = pa.table({"text": ["b"], "n": [2.5], "tag": ["x"]})
    index = streamidx.build([first, second], tmp_path / "index", keep=["n", "tag"], store_text=False)
    assert index.documents().read_all().to_pydict() == {"id": ["0", "1"], "n": [1.0, 2.5], "tag": ["7", "x"]}


def test_skipped_rows_use_up_their_ids_and_are_listed(tmp_path, shrink):
    shrink(chunk_rows=2)
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{oops\n{"text": "b"}\n{"text": "c"}\n{again\n{"text": "d"}\n')
    index = streamidx.build(tmp_path / "a.jsonl", tmp_path / "index", on_error="skip")
    assert index.documents().read_all()["id"].to_pylist() == ["0", "2", "3", "5"]
    info = streamidx.info(tmp_path / "index")
    listing = (tmp_path / "index" / info["skipped_file"]).read_text().splitlines()
    assert info["skipped"] == 2
    assert "line 2" in listing[0] and "line 5" in listing[1]


def test_a_pickled_vectorizer_outlives_its_index(tmp_path):
    index = streamidx.build(texts(TEXTBOOK), tmp_path / "index", stem="en", min_df=2)
    saved, matrix = pickle.dumps(index.vectorizer()), index.transform(["Dogs and unicorns", None]).toarray()
    shutil.rmtree(tmp_path / "index")
    vectorizer = pickle.loads(saved)
    assert vectorizer.get_feature_names_out().tolist() == ["a", "dog", "is", "it"]
    assert (
        vectorizer.transform(["Dogs and unicorns", None]).toarray().tolist()
        == matrix.tolist()
        == [[0, 1, 0, 0], [0] * 4]
    )
    with pytest.raises(StreamidxError, match="list of strings"):
        vectorizer.transform("one string")


@pytest.mark.parametrize(
    ("memory_size", "source_mb", "batch_mb"),
    [("1GB", None, 20), ("1GB", 50, 20), ("1GB", 5000, 56), ("512MB", 5000, 13)],
)
def test_only_a_large_input_and_budget_give_large_batches(memory_size, source_mb, batch_mb):
    from streamidx.execution import memory

    plan = memory.plan_memory(streamidx.options.Running(memory=memory_size, workers=2))
    assert plan.compute_read_limits(source_mb and source_mb << 20).batch_bytes >> 20 == batch_mb


def test_a_document_past_the_budget_is_refused_with_its_row_and_a_budget_that_does(tmp_path, monkeypatch):
    from streamidx.execution import memory

    documents = ["small", "small too", " ".join(map(str, range(700_000)))]
    pq.write_table(pa.table({"text": documents}), tmp_path / "a.parquet", row_group_size=1)
    plan = memory.plan_memory(streamidx.options.Running(memory="512MB"))._replace(counting_bytes=12 << 20)
    monkeypatch.setattr("streamidx.execution.executors.plan_memory", lambda *_: plan._replace(task_bytes=60 << 20))
    with pytest.raises(StreamidxError, match=r"a\.parquet, row 3: .*memory='\d+MB'.*max_doc_tokens="):
        streamidx.build(tmp_path / "a.parquet", tmp_path / "index")
    # With enough memory for it alone, the task is run again with more.
    monkeypatch.setattr("streamidx.execution.executors.plan_memory", lambda *_: plan)
    assert streamidx.build(tmp_path / "a.parquet", tmp_path / "index").shape == (3, 700_002)


@pytest.mark.parametrize(
    ("first", "second", "joined"),
    [
        (
            [datetime.datetime.max],
            pa.array([0], pa.timestamp("ns")),
            [datetime.datetime.max, datetime.datetime(1970, 1, 1)],
        ),
        (pa.array([2**63 + 5], pa.uint64()), [-1], [str(2**63 + 5), "-1"]),
        ([123456], [decimal.Decimal("1.25")], ["123456", "1.25"]),
        ([b"\xff"], [7], [b"\xff", b"7"]),
        ([None], [7], [None, 7]),
    ],
)
def test_joining_kept_types_changes_no_value(tmp_path, first, second, joined):
    tables = [pa.table({"text": ["a"], "kept": values}) for values in (first, second)]
    assert streamidx.build(tables, tmp_path / "index", keep="kept").documents().read_all()["kept"].to_pylist() == joined


def test_a_pickled_index_is_the_same_snapshot_or_an_error(tmp_path):
    index = streamidx.build(texts(TEXTBOOK), tmp_path / "index")
    hits = index.search("dog")
    saved, copies = pickle.dumps(index), pickle.loads(pickle.dumps(hits))
    assert pickle.loads(saved).search("dog") == copies == hits
    streamidx.delete(tmp_path / "index", 0)
    assert (copies[0].text, copies[0].fields) == (TEXTBOOK[0], {})
    with pytest.raises(StreamidxError, match="changed"):
        pickle.loads(saved)


def test_options_and_texts_may_be_the_objects_that_python_users_have(tmp_path):
    table = pa.table({"text": ["c++ code"], "n": [1]})
    index = streamidx.build(table, tmp_path / "index", keep=np.array(["n"]), token_pattern=re.compile(r"\S+"))
    assert get_terms(index) == ["c++", "code"]
    assert index.transform(table["text"]).shape == (1, 2)
    for mistake in (
        lambda: index.transform(table.to_pandas()),
        lambda: index.analyze(5),
        lambda: streamidx.open("~x9"),
    ):
        with pytest.raises(StreamidxError):
            mistake()


def test_progress_must_be_true_or_a_function(tmp_path):
    with pytest.raises(StreamidxError, match="progress= must be True, or a function"):
        streamidx.build(texts(TEXTBOOK), tmp_path / "index", progress="yes")


def test_a_file_given_as_the_index_is_not_suggested_as_an_output(tmp_path):
    with pytest.raises(StreamidxError, match=r"is a file, not an index.*streamidx\.build\('\S*p\.csv', "):
        streamidx.open(write_csv(tmp_path / "p.csv", ["ant"]))
