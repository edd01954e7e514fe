"""After any sequence of operations, an index equals a fresh build of the surviving documents."""

import random

import pyarrow as pa
import pytest

import streamidx
from tests.model import IDF, NORMS, TF, assert_matches, contents, expected, random_texts, read_token_rows


class IndexStateMachine:
    def __init__(self, root_path, seed):
        self.root_path, self.rng, self.has_ids = root_path, random.Random(seed), seed % 2 == 0
        self.path, self.weighting, self.next_id = root_path / "index", {}, 0
        table, self.rows = self.make_rows(25)
        streamidx.build(table, self.path, keep="tag")

    def make_rows(self, count):
        texts = random_texts(self.rng.random(), count, words=self.rng.choice([20, 200]))
        numbers = range(self.next_id, self.next_id + count)
        self.next_id += count
        ids = [f"d{self.rng.randrange(80)}" if self.has_ids else str(number) for number in numbers]
        rows = [{"id": id, "text": text, "tag": n} for id, text, n in zip(ids, texts, numbers, strict=True)]
        return pa.Table.from_pylist(rows).drop_columns([] if self.has_ids else ["id"]), rows

    def append(self):
        (table, rows), replace = self.make_rows(self.rng.randint(1, 14)), self.rng.random() < 0.5
        streamidx.append(self.path, table, replace=replace)
        replaced = {row["id"] for row in rows if replace}
        self.rows = [row for row in self.rows if row["id"] not in replaced] + rows

    def delete(self):
        share = self.rng.choice([0.05, 0.3, 0.3, 1])
        ids = {row["id"] for row in self.rows if self.rng.random() < share}
        assert streamidx.delete(self.path, [*sorted(ids), "absent"]).missing_ids == ["absent"]
        self.rows = [row for row in self.rows if row["id"] not in ids]

    def merge(self):
        table, rows = self.make_rows(self.rng.randint(1, 14))
        streamidx.build(table, self.root_path / "other", keep="tag", overwrite=True)
        merged = self.root_path / f"merged{self.next_id}"
        streamidx.merge([self.path, self.root_path / "other"], merged)
        self.path, self.rows = merged, self.rows + rows

    def reweigh(self):
        choices = {"tf": list(TF), "idf": list(IDF), "norm": NORMS}
        choices |= {"min_df": [1, 2, 0.1], "max_df": [1.0, 0.6, 8], "max_features": [None, 12]}
        changes = {name: self.rng.choice(values) for name, values in self.rng.sample(sorted(choices.items()), 3)}
        if expected(self.texts, **self.weighting | changes)[0]:
            streamidx.reweigh(self.path, **changes)
            self.weighting |= changes

    @property
    def texts(self):
        return [row["text"] for row in self.rows]

    def verify(self):
        index = streamidx.open(self.path)
        assert_matches(index, self.texts, **self.weighting)
        assert index.documents().read_all().to_pylist() == self.rows
        assert read_token_rows(index) == [{"text": text.split()} for text in self.texts]
        assert len(index) == len(self.rows)
        assert streamidx.check(self.path) == []
        if index.shape[1]:
            fresh = self.root_path / "fresh"
            streamidx.build(pa.Table.from_pylist(self.rows), fresh, keep="tag", overwrite=True, **self.weighting)
            assert contents(self.path) == contents(fresh)
        else:
            assert index.search("w0") == []


@pytest.mark.parametrize("seed", range(6))
def test_any_sequence_of_operations_equals_a_fresh_build(tmp_path, shrink, monkeypatch, seed):
    # Chunks of 9 rows are over half a shard, and so have their positions inverted at once.
    shrink(chunk_rows=9 if seed % 3 == 0 else 6, shard_rows=16, store_bytes=150)
    monkeypatch.setattr("streamidx.indexer.store_compaction._SMALL_ROWS", 8)
    monkeypatch.setattr("streamidx.indexer.compound_files._SOME_FILES", 2 + seed * 4)
    monkeypatch.setattr("streamidx.indexer.shards._MIN_COMPOUND_SHARDS", 1 + seed * 2)
    machine = IndexStateMachine(tmp_path, seed)
    for _ in range(12):
        before, reader = machine.path, streamidx.open(machine.path)
        snapshot_results = reader.documents().read_all(), reader.search_many(["w0 w2"])
        machine.rng.choice([machine.append, machine.append, machine.delete, machine.merge, machine.reweigh])()
        machine.verify()
        assert (reader.documents().read_all(), reader.search_many(["w0 w2"])) == snapshot_results
        assert streamidx.check(before) == []
