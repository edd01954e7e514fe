import random
import re
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.sparse.csgraph import connected_components

import streamidx
from streamidx.reader.index_reader import IndexReader, SnapshotRef
from streamidx.similarity_join import neighbors, query_rows, tasks
from tests.model import IDF, TF, expected, random_texts, write_csv

WEIGHTINGS = [{}, {"tf": "binary", "idf": "plain", "norm": "l1"}, {"tf": "log", "min_df": 3, "max_df": 0.4}]
MODES = [{"k": 3}, {"min_score": 0.55}, {"min_score": 0.8, "groups": True}]
# Scores closer than this may swap ranks between float32 and the model's float64.
TOLERANCE = 1e-6


def make_corpus(seed, count=70):
    """With duplicates, empty texts, and a text of words that no other has."""
    texts = random_texts(seed, count, 30)
    texts += [texts[0]] * 6 + texts[3:8] + ["", "", "lonely words"]
    random.Random(seed).shuffle(texts)
    return texts


def build_index(path, texts, **options):
    table = pa.table({"id": [f"d{row}" for row in range(len(texts))], "text": texts})
    return streamidx.build(table, path, store_text=False, **options)


def normalize_rows(matrix):
    norms = np.linalg.norm(matrix, axis=1, keepdims=True)
    return matrix / np.where(norms > 0, norms, 1)


def compute_cosines(texts, **weighting):
    """0 between a document and itself."""
    rows = normalize_rows(expected(texts, **weighting)[1])
    return rows @ rows.T * (1 - np.eye(len(texts)))


def assert_top_k(pairs, scores, k, min_score=0):
    for row, row_scores in enumerate(scores):
        actual = [(-pair["score"], pair["neighbor_row"]) for pair in pairs if pair["row"] == row]
        top_scores = np.sort(row_scores[(row_scores > 0) & (row_scores >= min_score)])[::-1][:k]
        assert actual == sorted(set(actual))
        np.testing.assert_allclose([-score for score, _ in actual], top_scores, atol=TOLERANCE)
        np.testing.assert_allclose(row_scores[[other for _, other in actual]], top_scores, atol=TOLERANCE)
    assert [pair["row"] for pair in pairs] == sorted(pair["row"] for pair in pairs)


@pytest.fixture
def run_neighbors(tmp_path):
    def run_neighbors(index, **options):
        streamidx.neighbors(index, tmp_path / "out.parquet", overwrite=True, **options)
        return pq.read_table(tmp_path / "out.parquet").to_pylist()

    return run_neighbors


@pytest.fixture
def use_tiny_limits(monkeypatch, shrink):
    """Many shards, tasks, batches and files from a few rows."""

    def apply():
        shrink(chunk_rows=15, shard_rows=30)
        monkeypatch.setattr(neighbors, "_TOP_K_TASK_TERMS", 70)
        monkeypatch.setattr(neighbors, "_THRESHOLD_TASK_TERMS", 70)
        monkeypatch.setattr(query_rows, "_BATCH_TERMS", 40)
        monkeypatch.setattr("streamidx.vocabulary.reader._MAX_RESIDENT_BYTES", 200)
        monkeypatch.setattr(tasks, "MAX_BUFFERED_PAIRS", 25)
        monkeypatch.setattr(neighbors, "MAX_BUFFERED_PAIRS", 25)

    return apply


@pytest.mark.parametrize("seed", range(len(WEIGHTINGS)))
def test_every_mode_equals_brute_force(tmp_path, run_neighbors, use_tiny_limits, seed):
    use_tiny_limits()
    texts = make_corpus(seed)
    index, scores = (
        build_index(tmp_path / "index", texts, **WEIGHTINGS[seed]),
        compute_cosines(texts, **WEIGHTINGS[seed]),
    )
    for k, min_score in [(1, None), (4, None), (4, 0.61), (1000, None)]:
        assert_top_k(run_neighbors(index, k=k, min_score=min_score), scores, k, min_score or 0)
    for min_score in (0, 0.61, 1):
        is_match = scores > max(min_score - TOLERANCE, 0)
        pairs = run_neighbors(index, min_score=min_score)
        assert [[pair["row"], pair["neighbor_row"]] for pair in pairs] == np.argwhere(np.triu(is_match)).tolist()
        assert all((p["id"], p["neighbor"]) == (f"d{p['row']}", f"d{p['neighbor_row']}") for p in pairs)
        np.testing.assert_allclose([pair["score"] for pair in pairs], scores[np.triu(is_match)], atol=TOLERANCE)
        assert run_neighbors(index, min_score=min_score, groups=True) == find_components(is_match)


def find_components(linked):
    labels = connected_components(linked, directed=False)[1].tolist()
    return [
        {"id": f"d{row}", "row": row, "group": labels.index(label), "size": labels.count(label)}
        for row, label in enumerate(labels)
    ]


def test_groups_with_k_follow_the_nearest(tmp_path, run_neighbors):
    index = build_index(tmp_path / "index", make_corpus(1))
    linked = np.zeros((len(index), len(index)), bool)
    for pair in run_neighbors(index, k=1):
        linked[pair["row"], pair["neighbor_row"]] = True
    assert run_neighbors(index, k=1, groups=True) == find_components(linked)


def test_the_default_is_what_similar_finds(tmp_path, run_neighbors):
    index = build_index(tmp_path / "index", make_corpus(2))
    hits = [(f"d{row}", hit.id, hit.score) for row in range(len(index)) for hit in index.similar(f"d{row}")]
    assert [(pair["id"], pair["neighbor"], pair["score"]) for pair in run_neighbors(index)] == hits


def test_results_do_not_depend_on_the_layout_or_the_workers(tmp_path, run_neighbors, use_tiny_limits):
    texts, other = make_corpus(3), streamidx.texts(make_corpus(4))
    modes = [*MODES, {"against": other}, {"against": other, "min_score": 0.3}]
    index = build_index(tmp_path / "one", texts)
    expected_results = [run_neighbors(index, **mode) for mode in modes]
    use_tiny_limits()
    index = build_index(tmp_path / "many", texts)
    assert [run_neighbors(index, workers=1, memory="512MB", **mode) for mode in modes] == expected_results


def test_duplicates_are_grouped_without_pairwise_comparison(tmp_path, run_neighbors, monkeypatch):
    texts = ["one and the same line"] * 100_000 + ["one and the same line too", "something else"]
    index, match_counts, iter_matches_above = (
        build_index(tmp_path / "index", texts, idf="none"),
        [],
        tasks.iter_matches_above,
    )

    def count_matches(*arguments):
        for matches in iter_matches_above(*arguments):
            match_counts.append(len(matches.rows))
            assert sum(match_counts) < 100
            yield matches

    monkeypatch.setattr(tasks, "iter_matches_above", count_matches)
    groups = run_neighbors(index, min_score=0.9, groups=True)
    assert match_counts and Counter((row["group"], row["size"]) for row in groups) == {
        (0, 100_001): 100_001,
        (100_001, 1): 1,
    }


@pytest.mark.parametrize("weighting", WEIGHTINGS)
def test_against_counts_unseen_words_as_the_rarest(tmp_path, run_neighbors, use_tiny_limits, weighting):
    use_tiny_limits()
    texts, others = make_corpus(5), [*random_texts(6, 40, 50), "", "never seen"]
    vocabulary, matrix = expected(texts, **weighting)
    tf, idf = TF[weighting.get("tf", "count")], IDF[weighting.get("idf", "smooth")]
    seen = {word for text in texts for word in text.split()}
    df = {term: df for term, df, _ in vocabulary} | {word: 1 for word in " ".join(others).split() if word not in seen}
    counts = [Counter(text.split()) for text in others]
    queries = np.array([[row[term] and tf(row[term], 1) * idf(df[term], len(texts)) for term in df] for row in counts])
    scores = normalize_rows(queries)[:, : len(vocabulary)] @ normalize_rows(matrix).T
    index, source = build_index(tmp_path / "index", texts, **weighting), write_csv(tmp_path / "other.csv", others)
    assert_top_k(run_neighbors(index, against=source, k=3), scores, 3)
    pairs = run_neighbors(index, against=source, min_score=0.41)
    assert [[int(pair["id"]), pair["neighbor_row"]] for pair in pairs] == np.argwhere(scores >= 0.41).tolist()


def test_the_command_joins_a_table_by_its_reading_options(tmp_path, command):
    build_index(tmp_path / "index", ["Minister", "Finance Minister", "Mayor"])
    (tmp_path / "b.csv").write_text("key;title;score;note\n007;Prime Minister;high;x\nbad\n008;mayor;low;y\n")
    reading = "--text-column title --id-column key --keep score --on-error skip".split()  # noqa: SIM905
    status, _, stderr = command(
        "neighbors",
        tmp_path / "index",
        "--against",
        tmp_path / "b.csv",
        "-k",
        1,
        "-o",
        tmp_path / "o.parquet",
        *reading,
    )
    assert status == 0 and "2 pairs for 2 documents" in stderr and "1 skipped" in stderr
    prime, mayor = pq.read_table(tmp_path / "o.parquet").to_pylist()
    assert (prime["id"], prime["neighbor"], prime["score_"]) == ("007", "d0", "high") and prime["score"] < 0.7
    assert mayor == {"id": "008", "neighbor": "d2", "score": 1, "row": 1, "neighbor_row": 2, "score_": "low"}


def interrupt_neighbors(index, file, stage, after, **options):
    def progress(update):
        if update.stage == stage and update.done >= after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        streamidx.neighbors(index, file, progress=progress, **options)
    assert not file.exists()


@pytest.mark.parametrize("mode", [*MODES, {"against": "other.csv"}])
def test_an_interrupted_run_resumes_and_leaves_only_its_result(
    tmp_path, run_neighbors, use_tiny_limits, monkeypatch, mode
):
    use_tiny_limits()
    monkeypatch.chdir(tmp_path)
    write_csv(tmp_path / "other.csv", make_corpus(8))
    index, stage = build_index(tmp_path / "index", make_corpus(7)), "Linking" if "groups" in mode else "Comparing"
    before, expected_results, updates = sorted(tmp_path.glob("index/*")), run_neighbors(index, **mode), []
    (tmp_path / "out.parquet").unlink()
    interrupt_neighbors(index, tmp_path / "out.parquet", stage, 3, **mode)
    assert run_neighbors(index, progress=updates.append, memory="600MB", **mode) == expected_results
    assert next(update.done for update in updates if update.stage == stage) == 3
    assert sorted(path.name for path in tmp_path.iterdir()) == ["index", "other.csv", "out.parquet"]
    assert sorted(tmp_path.glob("index/*")) == before


def test_damaged_work_is_redone(tmp_path, run_neighbors, use_tiny_limits):
    use_tiny_limits()
    texts = make_corpus(9)
    index = build_index(tmp_path / "index", texts)
    interrupt_neighbors(index, tmp_path / "out.parquet", "Writing", 1)
    file = next(tmp_path.glob(".out.parquet.streamidx-work/*.pairs"))
    file.write_bytes(bytes(70) + file.read_bytes()[70:])
    assert_top_k(run_neighbors(index), compute_cosines(texts), 10)


def test_two_snapshots_of_an_index_never_mix(tmp_path, run_neighbors, use_tiny_limits):
    use_tiny_limits()
    texts, path = make_corpus(10), tmp_path / "index"
    old = build_index(path, texts)
    interrupt_neighbors(path, tmp_path / "out.parquet", "Comparing", 3)
    streamidx.reweigh(path, tf="binary")
    assert_top_k(run_neighbors(path), compute_cosines(texts, tf="binary"), 10)
    assert_top_k(run_neighbors(old), compute_cosines(texts), 10)
    with pytest.raises(streamidx.StreamidxError, match="changed after it was opened"):
        SnapshotRef(IndexReader.open(path).snapshot_ref.path, "an earlier digest").open()


def test_tasks_run_in_other_processes(tmp_path, run_neighbors):
    index = build_index(tmp_path / "index", make_corpus(11))
    modes = [*MODES, {"against": write_csv(tmp_path / "other.csv", make_corpus(12))}]
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        assert [run_neighbors(index, executor=executor, **mode) for mode in modes] == [
            run_neighbors(index, **mode) for mode in modes
        ]


def test_nothing_to_pair_gives_an_empty_file(tmp_path, run_neighbors):
    index = build_index(tmp_path / "index", ["alone"])
    assert (
        run_neighbors(index)
        == run_neighbors(index, min_score=0.5)
        == run_neighbors(index, against=write_csv(tmp_path / "none.csv", []))
        == []
    )
    assert run_neighbors(index, against=streamidx.texts(["", ""])) == []
    streamidx.delete(tmp_path / "index", "d0")
    for mode in [*MODES, {"against": streamidx.texts(["alone"])}]:
        assert run_neighbors(tmp_path / "index", **mode) == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-o out.csv", "must end in .parquet"),
        ("-o existing.parquet", "--overwrite"),
        ("-o out.parquet -k 0", "-k must be an integer"),
        ("-o out.parquet --min-score 90", "--min-score must be a number from 0 to 1"),
        ("-o out.parquet --groups --against other.csv", "Leave out either"),
        ("-o out.parquet --text-column name", "--text-column says how to read"),
        ("-o out.parquet --against missing.csv", "missing.csv"),
        ("-o new/out.parquet --against other.csv --text-column name", "name"),
    ],
)
def test_a_usage_error_is_reported_and_leaves_nothing(tmp_path, command, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    build_index("index", ["a b", "b c"])
    write_csv(tmp_path / "other.csv", ["a"])
    (tmp_path / "existing.parquet").write_text("mine")
    status, _, stderr = command("neighbors", "index", *flags.split())
    assert status == 2 and re.search(f"error: .*{re.escape(message)}", stderr)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["existing.parquet", "index", "other.csv"]


@pytest.mark.parametrize("min_df", [1, 2])
def test_pruning_that_may_hide_differences_is_named(tmp_path, caplog, min_df):
    index = streamidx.build(streamidx.texts(["Acme Ltd", "Borg Ltd"]), tmp_path / "index", min_df=min_df)
    streamidx.neighbors(index, tmp_path / "pairs.parquet")
    assert ("prunes 2 terms" in caplog.text) == (min_df == 2)
