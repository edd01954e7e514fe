"""Results that are ready for a data frame, a plot or a pipeline."""

import dataclasses
import itertools
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import Stemmer
from sklearn.feature_extraction import text as original
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import streamidx
from streamidx import cli
from streamidx.errors import InputError, OptionError
from streamidx.inspection import plots
from streamidx.sklearn import CountVectorizer, TfidfVectorizer
from tests.conftest import ROOT

SAMPLE_PATH = ROOT / "data/sample.csv"
SAMPLE = pd.read_csv(SAMPLE_PATH)


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return streamidx.build(SAMPLE_PATH, tmp_path_factory.mktemp("api") / "index", text_column="text", keep="topic")


def test_a_report_has_only_its_own_fields(tmp_path):
    streamidx.build(streamidx.texts(["otter", "elk"]), tmp_path / "index")
    appended = streamidx.append(tmp_path / "index", streamidx.texts(["elk"]))
    assert repr(appended) == "AppendReport(changed=True, documents=3, terms=2, added=1)"
    assert not hasattr(appended, "missing_ids")
    deleted = streamidx.delete(tmp_path / "index", [f"x{number}" for number in range(100)])
    assert len(deleted.missing_ids) == 100 and len(repr(deleted)) < 160 and not hasattr(deleted, "added")
    assert list(dataclasses.asdict(streamidx.reweigh(tmp_path / "index"))) == [
        "changed",
        "documents",
        "terms",
        "renumbered",
    ]


def test_neighbors_returns_the_table_that_it_would_write(index, tmp_path):
    table = streamidx.neighbors(index, k=2, columns=["text", "topic"])
    report = streamidx.neighbors(index, tmp_path / "pairs.parquet", k=2, columns=["text", "topic"])
    assert table == pq.read_table(tmp_path / "pairs.parquet")
    assert repr(report) == f"NeighborsReport(documents=100, pairs={len(table)})"
    for prefix in ("", "neighbor_"):
        for name in ("text", "topic"):
            assert table[prefix + name].to_pylist() == SAMPLE[name][table[f"{prefix}row"].to_pylist()].tolist()


def test_a_fuzzy_join_has_the_text_of_both_sides(index):
    against = pa.table({"query": ["sourdough starter"], "score": [7]})
    (pair,) = streamidx.neighbors(index, against=against, keep="score", k=1, columns=["text", "topic"]).to_pylist()
    expected = {"text": "sourdough starter", "score_": 7, "neighbor_text": SAMPLE.text[0], "neighbor_topic": "cooking"}
    assert dict(list(pair.items())[5:]) == expected


def test_groups_take_columns(index):
    assert streamidx.neighbors(index, min_score=0.9, groups=True, columns="text")["text"].to_pylist() == list(
        SAMPLE.text
    )
    with pytest.raises(OptionError, match="'title', but the index's columns are: 'text', 'topic'"):
        streamidx.neighbors(index, columns="title")


@pytest.mark.parametrize("convert", [list, np.array, pd.Categorical, pd.Series, pl.Series, iter])
def test_labels_give_the_keywords_of_a_kept_column(index, convert):
    actual = streamidx.keywords(index, by=convert(SAMPLE.topic.tolist()))
    assert actual.to_pylist() == streamidx.keywords(index, by="topic").to_pylist()


@pytest.mark.parametrize(("labels", "message"), [([0, 1], "100 rows, and got 2"), ([1, "a"] * 50, "all of one type")])
def test_wrong_labels_are_refused(index, labels, message):
    with pytest.raises(OptionError, match=message):
        streamidx.keywords(index, by=labels)


def test_a_plot_is_colored_by_a_kept_column(index, tmp_path, command):
    arguments = ["lsa", index.path, "-o", tmp_path / "lsa", "--components", 2, "--color", "topic"]
    assert "--color needs --plot" in command(*arguments)[2]
    assert command(*arguments, "--plot", tmp_path / "plot.svg")[0] == 0
    assert all(f"<!-- {topic} -->" in (tmp_path / "plot.svg").read_text() for topic in SAMPLE.topic)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["_a", "_a ", "$x^$", None], ["_a", "$x^$", "(null)"]),
        (list("abcdefghijkl"), [*"abcdefghi", "3 others"]),
        ([*range(20), None], None),
    ],
)
def test_a_legend_lists_the_frequent_values_and_numbers_get_a_color_bar(tmp_path, values, expected):
    with plots.open_figure(tmp_path / "plot.svg", overwrite=False) as figure:
        points = np.zeros((len(values), 2), np.float32)
        plots.draw_documents(figure, points, len(values), [0.5, 0.5], [[], []], ("name", pa.array(values)))
    if expected is None:
        assert figure.axes[1].get_ylim() == (0, 19)
    else:
        assert [text.get_text() for text in figure.legends[0].get_texts()] == expected


@pytest.mark.parametrize(
    "parameters", [{}, {"lowercase": False}, {"token_pattern": r"\w+"}, {"strip_accents": "ascii"}]
)
def test_stemming_equals_a_custom_analyzer(parameters):
    parameters = parameters | {"stop_words": "english"}
    get_words = original.CountVectorizer(**parameters).build_analyzer()

    def analyze(text):
        stems = Stemmer.Stemmer("english").stemWords(get_words(text))
        return stems + [" ".join(pair) for pair in itertools.pairwise(stems)]

    expected = original.TfidfVectorizer(analyzer=analyze).fit(SAMPLE.text)
    actual = pickle.loads(pickle.dumps(TfidfVectorizer(stem="en", ngram_range=(1, 2), **parameters).fit(SAMPLE.text)))
    assert actual.vocabulary_ == expected.vocabulary_
    for texts in (SAMPLE.text, ["Feeding the starters"]):
        np.testing.assert_allclose(actual.transform(texts).toarray(), expected.transform(texts).toarray())


def test_lemmas_are_the_same_in_fit_and_in_a_short_transform():
    vectorizer = CountVectorizer(lemmatize="en").fit(["Mice ran", "a mouse runs"])
    assert list(vectorizer.vocabulary_) == ["mouse", "run"]
    assert vectorizer.transform(["mice ran"]).toarray().tolist() == [[1, 1]]


def test_a_grid_search_chooses_stemming():
    texts, labels = ["cooks", "sails", "cooked", "sailed", "cooking", "sailing"], [0, 1] * 3
    pipeline = make_pipeline(TfidfVectorizer(), LogisticRegression())
    search = GridSearchCV(pipeline, {"tfidfvectorizer__stem": [None, "en"]}, cv=3).fit(texts, labels)
    assert search.cv_results_["mean_test_score"].tolist() == [0.5, 1.0]


@pytest.mark.parametrize("parameters", [{"stem": "xx"}, {"stem": ["en"]}, {"stem": "en", "analyzer": "char"}])
def test_unusable_stemming_is_refused(parameters):
    with pytest.raises(OptionError, match="stem="):
        CountVectorizer(**parameters).fit(["otters"])


def test_a_comma_in_keep_is_explained(tmp_path, command):
    assert "Repeat --keep for several" in command("build", SAMPLE_PATH, "-o", tmp_path / "a", "--keep", "topic,date")[2]
    with pytest.raises(InputError, match="Pass a list to keep= for several"):
        streamidx.build(SAMPLE_PATH, tmp_path / "a", keep="topic,date")


def test_help_groups_the_commands():
    section = cli.make_parser().format_help().partition("\nsearch:\n")[2].partition("\n\n")[0]
    assert "  count " in section and "  build " not in section


@pytest.mark.parametrize("rows", [[29, 0, 13, 13, 2], range(0, 30, 7), slice(None, None, -1), []])
def test_matrix_gives_rows_in_the_order_given(tmp_path, shrink, rows):
    shrink()
    index = streamidx.build(streamidx.texts(SAMPLE.text[:30]), tmp_path / "index")
    assert len(index.reader.shards) > 1
    np.testing.assert_array_equal(index.matrix(rows=rows).toarray(), index.matrix().toarray()[rows])


def test_search_many_adds_text_and_kept_columns(index):
    table = index.search_many(["bread", "zzz", "moon"], k=2, columns=["topic", "text"])
    assert table.column_names[5:] == ["topic", "text"] and len(table) == 4
    assert table.select(["topic", "text"]).to_pylist() == SAMPLE.loc[
        table["row"].to_pylist(), ["topic", "text"]
    ].to_dict("records")
    assert index.search_many([], columns="text").schema == table.drop_columns("topic").schema
