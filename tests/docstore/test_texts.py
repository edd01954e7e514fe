import random

import numpy as np
import pyarrow as pa
import pytest

import streamidx
from streamidx.docstore.texts import BLOCK_BYTES


@pytest.fixture(scope="module")
def texts():
    rng = random.Random(0)
    words = ["a" * 300, "ab" * 9, "é", " ", *(rng.randbytes(n).hex() for n in range(40))]
    sizes = [*rng.choices([0, 1, 5, 40], k=300), BLOCK_BYTES // 4, 0, 3]
    return ["".join(rng.choices(words, k=size)) for size in sizes]


@pytest.fixture(scope="module")
def documents(tmp_path_factory, texts):
    """The index has the texts, rows without stored text, and the texts again."""
    path, table = tmp_path_factory.mktemp("texts"), pa.table({"text": texts})
    streamidx.build(table, path / "stored", positions=False)
    streamidx.build(table, path / "unstored", store_text=False)
    streamidx.build(table, path / "again", positions=False)
    return streamidx.merge([path / "stored", path / "unstored", path / "again"], path / "index").reader.documents


def test_rows_are_read_in_any_order(documents, texts):
    expected = [*texts, *[""] * len(texts), *texts]
    rows = list(range(len(expected)))
    for order in rows, rows[::-1], random.Random(1).choices(rows, k=500), [7, 7], []:
        actual = documents.texts.read(np.array(order, np.int64)).to_arrow().to_pylist()
        assert actual == [expected[row] for row in order]


def test_a_read_stops_at_max_bytes_but_has_a_row(documents, texts):
    assert documents.texts.read(np.array([302, 302, 300, 302]), 1000).to_arrow().to_pylist() == [texts[302]] * 2
    assert documents.texts.read(np.array([300, 302]), 1000).to_arrow().to_pylist() == [texts[300]]
