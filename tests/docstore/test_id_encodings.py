"""Ids come back exactly, and are found, whichever encoding their store chose."""

import numpy as np
import pyarrow as pa
import pytest

from streamidx.docstore.fields import encode_schema
from streamidx.docstore.lookup import encode_ids, find_rows
from streamidx.docstore.reader import DocumentReader
from streamidx.docstore.validation import check_store
from streamidx.docstore.writer import rewrite_stores, write_store
from streamidx.storage.directory import Directory

NUMBERED = [
    [f"d{i}" for i in range(2000)],
    [f"文{i:04}" for i in (7, 0, 12345, 99, 99)],
    ["0", "9999999999999999", "17"],
    ["1234567890123456789", "1230000000000000000"],
    ["x007"],
]
NOT_NUMBERED = [
    ["7", "007"],
    ["d1", "e1"],
    ["d1", "d"],
    ["d1", "d1x"],
    ["1", "-1"],
    ["1", "12345678901234567"],
    ["1", "\u0661"],
    ["", "a"],
    [f"{i}.txt" for i in range(2000)],
]


def write_ids(directory, ids, record_numbers=None):
    record_numbers = np.arange(len(ids)) if record_numbers is None else record_numbers
    return write_store(directory, ids and pa.array(ids), record_numbers, None, {}, (), None)


@pytest.mark.parametrize("ids", NUMBERED + NOT_NUMBERED, ids=lambda ids: ascii(ids[:2]))
def test_explicit_ids_are_read_and_found(tmp_path, ids):
    directory = Directory(tmp_path)
    store = write_ids(directory, ids)
    assert ("ids.given.size" not in directory.open(store.file)) == (ids in NUMBERED)
    check_store(directory, store, pa.schema([]), None)
    documents = DocumentReader([store], encode_schema({}), directory)
    assert documents.read_ids(np.arange(len(ids))[::-1].copy()).to_pylist() == ids[::-1]
    targets = [*ids[::3], "d01", "absent"]
    assert find_rows(documents, encode_ids(targets))[0].tolist() == [i for i, id in enumerate(ids) if id in targets]


def test_consecutive_numbered_ids_take_three_bytes_each(tmp_path):
    assert write_ids(Directory(tmp_path), [f"doc{i}" for i in range(65_536)]).file.size < 3.05 * 65_536


def test_automatic_ids_keep_their_gaps_through_a_rewrite(tmp_path):
    directory, numbers = Directory(tmp_path), np.array([0, 1, 5, 9, 10, 2**40])
    store = rewrite_stores(directory, [write_ids(directory, None, numbers)], [numbers != 0], pa.schema([]))
    actual = DocumentReader([store], encode_schema({}), directory).read_ids(np.arange(5))
    assert actual.to_pylist() == list(map(str, numbers[1:]))


def test_reading_an_id_opens_only_its_store(tmp_path):
    directory = Directory(tmp_path)
    stores = [write_ids(directory, ids) for ids in (["a"], ["b", "c"], ["d"])]
    for store in stores[::2]:
        directory.delete(store.file)
    assert DocumentReader(stores, encode_schema({}), directory).read_ids(np.array([2, 1])).to_pylist() == ["c", "b"]
