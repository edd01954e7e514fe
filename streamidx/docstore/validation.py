"""Checks that a store's ids, texts and kept columns agree with the manifest."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from streamidx.docstore.fields import read_field
from streamidx.docstore.id_table import IdTable, build_id_table, compute_sorted_keys
from streamidx.docstore.ids import PASSAGE_NUMBERS, IdReader, read_automatic_ids, view_numbers
from streamidx.docstore.texts import count_malformed_blocks
from streamidx.storage.directory import Directory
from streamidx.storage.files import make_corruption_error
from streamidx.storage.manifest import StoreRef


def check_equal(path: Path, problem: str, actual: Any, expected: Any, rtol: float = 0) -> None:
    """Compare two numbers or arrays, and raise DamagedIndexError with the first values that differ."""
    if isinstance(actual, int | np.integer) and isinstance(expected, int | np.integer) and actual == expected:
        return
    actual, expected = np.ravel(actual), np.ravel(expected)
    if len(actual) != len(expected):
        raise make_corruption_error(path, f"{problem} (found {len(actual):,} values, expected {len(expected):,})")
    if not (is_equal := np.isclose(actual, expected, rtol, atol=0) if rtol else actual == expected).all():
        i = is_equal.argmin()
        position = f" at index {i:,}" if len(actual) > 1 else ""
        raise make_corruption_error(path, f"{problem} (found {actual[i]:,}{position}, expected {expected[i]:,})")


def _check_explicit_ids(directory: Directory, store: StoreRef) -> None:
    check, file = partial(check_equal, directory.path / store.file.name), directory.open(store.file)
    table = None if "ids.lookup" in file else file.view_record("ids.table", IdTable)
    check("wrong id count", len(table.rows if table else file.view("ids.lookup")), store.row_count)
    ids = IdReader([store], directory).read(np.arange(store.row_count), with_suffixes=False)
    if table:
        check("wrong id hash table", np.concatenate(table), np.concatenate(build_id_table(ids)))
    else:
        check("wrong id hash table", file.view("ids.lookup"), compute_sorted_keys(ids))


def check_store(directory: Directory, store: StoreRef, fields: pa.Schema, next_id: int | None) -> None:
    """`next_id` is the exclusive upper bound of the store's automatic ids."""
    check = partial(check_equal, directory.path / store.file.name)
    with directory.scan(store.file) as file:
        numbered = view_numbers(file, store)
        check("wrong size of id numbers", len(numbered.deltas), -(-store.row_count * numbered.width // 8))
        if store.first_id is None:
            _check_explicit_ids(directory, store)
        else:
            numbers = read_automatic_ids(directory, store)
            gaps = np.diff(numbers, prepend=store.first_id - 1, append=next_id or 0)
            check("ids out of order or range", np.sum(gaps < 0 if store.has_passages else gaps <= 0), 0)
        passage_count = len(file.view(PASSAGE_NUMBERS)) if PASSAGE_NUMBERS in file else 0
        check("wrong passage count", passage_count, store.row_count if store.has_passages else 0)
        if store.has_text:
            text_counts = len(file.view("texts.lengths")), file.read("texts.block_rows")[-1]
            check("wrong text count", text_counts, (store.row_count,) * 2)
            check("text blocks that do not decompress", count_malformed_blocks(file), 0)
        for field in fields:
            check(f"wrong length of {field.name!r}", len(read_field(file, field, store.row_count)), store.row_count)
