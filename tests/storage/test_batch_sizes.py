"""Every writer and reader of rows sizes its batches in bytes."""

import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamidx
from streamidx.docstore import texts
from streamidx.errors import LimitError

BATCH_BYTES = 5000
IDS = [f"{row:02}" * 400 for row in range(40)]
TEXTS = [f"shared {f't{row % 9}' * 300} w{row}" for row in range(40)]
WRITERS = {
    "pairs": lambda index, path: streamidx.neighbors(index, path, k=3),
    "groups": lambda index, path: streamidx.neighbors(index, path, min_score=0.1, groups=True),
    "keywords": streamidx.keywords,
    "group keywords": lambda index, path: streamidx.keywords(index, path, by="label"),
    "matrix": streamidx.export,
}


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    table = pa.table({"id": IDS, "text": TEXTS, "label": [str(row % 7) * 500 for row in range(40)]})
    return streamidx.build(table, tmp_path_factory.mktemp("batches") / "index", keep="label")


@pytest.mark.parametrize("writer", WRITERS)
def test_long_ids_and_terms_make_short_batches(index, tmp_path, monkeypatch, writer):
    WRITERS[writer](index, tmp_path / "whole.parquet")
    monkeypatch.setattr("streamidx.storage.parquet_output._BATCH_BYTES", BATCH_BYTES)
    WRITERS[writer](index, tmp_path / "split.parquet")
    file = pq.ParquetFile(tmp_path / "split.parquet")
    assert file.read() == pq.read_table(tmp_path / "whole.parquet")
    assert max(file.read_row_group(i).nbytes for i in range(file.num_row_groups)) < 1.2 * BATCH_BYTES


@pytest.mark.parametrize("by", [None, "label"])
def test_a_row_beyond_the_budget_is_refused(index, tmp_path, monkeypatch, by):
    monkeypatch.setattr("streamidx.keyword_extraction.documents.COPY_COUNT", 1 << 19)
    with pytest.raises(LimitError, match="needs memory=") as error:
        streamidx.keywords(index, tmp_path / "keywords.parquet", by=by, memory="512MB")
    assert not list(tmp_path.iterdir())
    streamidx.keywords(index, tmp_path / "keywords.parquet", by=by, memory=str(error.value).split("'")[-2])


@pytest.mark.parametrize(("window_bytes", "max_reads"), [(1 << 20, 1), (20_000, 40)])
def test_shuffled_rows_share_decompression(index, monkeypatch, window_bytes, max_reads):
    monkeypatch.setattr("streamidx.docstore.batches._BATCH_BYTES", BATCH_BYTES)
    monkeypatch.setattr("streamidx.docstore.batches._WINDOW_BYTES", window_bytes)
    reads, read_texts = [], texts.TextReader.read
    monkeypatch.setattr(texts.TextReader, "read", lambda self, rows: reads.append(rows) or read_texts(self, rows))
    rows = random.Random(0).choices(range(40), k=100)
    batches = list(index.documents(rows))
    assert pa.Table.from_batches(batches)["text"].to_pylist() == [TEXTS[row] for row in rows]
    assert max(batch.nbytes for batch in batches) <= BATCH_BYTES and len(reads) <= max_reads
    assert all((rows[1:] > rows[:-1]).all() for rows in reads)
