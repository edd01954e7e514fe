import pickle
import random
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from streamidx.analysis import Analyzer, DocumentTooLargeError, token_pipeline
from streamidx.options import MB, Analysis
from tests.analysis import reference

ANALYZER = Analyzer(Analysis())
OPTIONS = [{}, {"ngrams": "1-3"}, {"char_ngrams": "3-5"}, {"stem": "en"}, {"token_pattern": r"\w+"}]


def make_distinct_words(count, seed=0):
    letters = np.random.default_rng(seed).integers(ord("a"), ord("z") + 1, (count, 8), np.uint8)
    letters[:, -1] = ord(" ")
    return letters.tobytes().decode()


def measure_count(analyzer, texts, memory):
    """Return the row count, the total of term occurrences, and the peak memory in bytes."""
    list(analyzer.count(pa.array(["so that the kernels are loaded", make_distinct_words(500)]), 64 * MB))
    analyzer.release()
    texts, rows, total = pa.array(texts), 0, 0
    tracemalloc.start()
    try:
        for counts in analyzer.count(texts, memory):
            rows, total = rows + len(counts.row_starts) - 1, total + int(counts.entry_counts.sum())
            del counts
        return rows, total, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_long_and_nearly_equal_words_are_distinct_terms():
    terms = ["0" * n for n in (7, 8, 15, 16, 17, 18, 19, 32, 33)] + ["x" * 299 + last for last in "ab"]
    assert reference.to_row_counters(ANALYZER.count_strings([" ".join(terms * 2)])) == [dict.fromkeys(terms, 2)]


def test_a_count_exceeds_sixteen_bits():
    assert reference.to_row_counters(ANALYZER.count_strings(["ho " * 70_000])) == [{"ho": 70_000}]


def test_terms_with_long_shared_prefixes_are_sorted():
    rng = random.Random(0)
    prefixes = ["".join(rng.choices("a\0é", k=rng.randrange(40))) for _ in range(30)]
    tokens = [rng.choice(prefixes) + "".join(rng.choices("ab\0\x7f𠀀", k=rng.randrange(9))) for _ in range(20_000)]
    assert reference.to_row_counters(ANALYZER.count_tokens([tokens])) == [Counter(tokens)]


@pytest.mark.parametrize("arrow_type", [pa.string(), pa.large_string()])
def test_slices_and_empty_rows_keep_their_row_index(arrow_type):
    texts = pa.array(["left", "red fox", "", "owl", "right"], arrow_type)
    assert reference.to_row_counters(*ANALYZER.count(texts[1:4], 64 * MB)) == [{"red": 1, "fox": 1}, {}, {"owl": 1}]
    assert list(ANALYZER.count(texts[:0], 64 * MB)) == []
    assert reference.to_row_counters(ANALYZER.count_strings([])) == []
    assert reference.to_row_counters(*ANALYZER.count(pa.array([""] * 9000, arrow_type), 64 * MB)) == [{}] * 9000


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_counts_do_not_depend_on_memory(options):
    analyzer = Analyzer(Analysis(**options))
    texts = [
        make_distinct_words(row % 70, row) + "and again" for row in range(400 if "char_ngrams" in options else 1000)
    ]
    parts = list(analyzer.count(pa.array(texts), 4 * MB))
    assert len(parts) > 1
    assert reference.to_row_counters(*parts) == reference.to_row_counters(analyzer.count_strings(texts))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_distinct_tokens_stay_within_the_budget(options):
    rows, _, peak = measure_count(
        Analyzer(Analysis(**options)), [make_distinct_words(100, row) for row in range(1500)], 8 * MB
    )
    assert rows == 1500
    assert peak <= 8 * MB


@pytest.mark.parametrize(("unit", "terms"), [("red fox ", 2), ("鲸", 2)])
def test_a_document_larger_than_the_budget_is_counted_in_windows(unit, terms):
    _, total, peak = measure_count(ANALYZER, [unit * 2_000_000], 4 * MB)
    assert total == pytest.approx(2_000_000 * terms, abs=1)
    assert peak <= 4 * MB


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(
    "document", [make_distinct_words(100_000), "a b " + "s" * 3 * MB + " c d"], ids=["many", "long"]
)
def test_a_document_that_cannot_fit_names_its_row_and_a_budget_that_does(options, document):
    analyzer, rows = Analyzer(Analysis(**options)), 0
    with pytest.raises(DocumentTooLargeError, match="memory=") as raised:
        for counts in analyzer.count(pa.array(["a"] * 50 + [document, "b"]), 6 * MB):
            rows += len(counts.row_starts) - 1
    error = pickle.loads(pickle.dumps(raised.value))
    assert error.row == rows == 50
    rows, _, peak = measure_count(analyzer, [document], error.memory)
    assert rows == 1
    assert peak <= error.memory


def test_truncating_documents_makes_them_fit():
    assert measure_count(Analyzer(Analysis(max_doc_tokens=10)), [make_distinct_words(300_000)] * 2, 4 * MB)[:2] == (
        2,
        20,
    )


def test_only_a_single_row_exceeds_the_limit_on_entries(monkeypatch):
    monkeypatch.setattr(token_pipeline, "MAX_ENTRIES", 100)
    texts = [make_distinct_words(size) for size in (60, 40, 1, 5000, 50, 50, 50)]
    parts = list(ANALYZER.count(pa.array(texts), 64 * MB))
    assert [len(part.entry_terms) for part in parts] == [100, 1, 5000, 100, 50]
    assert reference.to_row_counters(*parts) == [Counter(text.split()) for text in texts]


def test_a_part_ends_soon_after_the_limit_on_positions(monkeypatch):
    monkeypatch.setattr(token_pipeline, "MAX_POSITIONS", 5000)
    parts = list(ANALYZER.count(pa.array(["a b " * 50] * 200), 64 * MB, with_tokens=True))
    assert sum(len(part.tokens) for part in parts) == 20_000
    assert len(parts) > 2


def test_threads_share_an_analyzer():
    analyzer = Analyzer(Analysis(stem="en", ngrams="1-2"))
    batches = [pa.array([make_distinct_words(50, 100 * batch + row) + "é́" for row in range(40)]) for batch in range(16)]

    def count(batch):
        return reference.to_row_counters(*analyzer.count(batch, 16 * MB))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count, batches)) == list(map(count, batches))
