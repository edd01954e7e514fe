"""The ids of stores: numbered or front-coded, and with a hash table unless they are automatic.

A passage stores its document's id, which is what lookups hash, and its number. Its own id is `DOCUMENT_ID#NUMBER`.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from streamidx.docstore.format1 import append_format1_matches, view_format1_numbers
from streamidx.docstore.id_table import IdTable, append_hash_matches, build_id_table
from streamidx.docstore.numbered_ids import (
    NumberedIds,
    copy_numbered_id,
    count_digits,
    decode_numbers,
    encode_numbers,
    measure_numbered_id,
    parse_numbered_ids,
    write_digits,
)
from streamidx.kernels.intrinsics import allocate_on_stack, reinterpret
from streamidx.kernels.jit import inline, kernel, subroutine
from streamidx.kernels.record_table import LazyRecordTable, get_record
from streamidx.kernels.sparse import compute_offsets, lower_bound
from streamidx.kernels.strings import PADDING, Strings
from streamidx.kernels.types import I64, U8, U32, Bools, int64
from streamidx.storage.array_file import MappedFile, make_empty_record
from streamidx.storage.checksums import BlockVerifier, verify
from streamidx.storage.directory import Directory
from streamidx.storage.front_coding import FrontCodedStrings, copy_string, encode_strings, get_string_length
from streamidx.storage.manifest import StoreRef

DOCUMENT_ID_FIELD = "document_id"
PASSAGE_NUMBERS = "passage_numbers"
_NUMBER_SIGN = ord("#")
# Follows each of some joined ids. It is invalid in UTF-8, so decoding escapes it as a surrogate, which no id has.
_TERMINATOR_BYTE, _ESCAPED_TERMINATOR = 0xFF, "\udcff"
# Extra capacity for hash collisions, which one row in 65,536 has.
_SPARE_MATCHES = 1024
_NO_NUMBERS = make_empty_record(NumberedIds)


class StoreIds(NamedTuple):
    verifier: BlockVerifier
    strings: FrontCodedStrings  # empty if the ids are numbered
    numbered: NumberedIds
    table: IdTable  # empty for automatic ids, and in format 1
    format1_keys: U32
    passage_numbers: U32  # empty unless the store has passages


class IdsView(NamedTuple):
    """An index's ids for kernels, with the stores that were open when the view was made."""

    stores: I64  # a table of StoreIds records
    is_open: Bools
    store_offsets: I64


def encode_explicit_ids(ids: Strings) -> dict[str, object]:
    """Return the records that `IdReader` reads."""
    numbered = parse_numbered_ids(ids)
    strings = None if numbered else encode_strings(ids)
    return {"ids.given": strings, "ids.numbered": numbered, "ids.table": build_id_table(ids)}


def encode_automatic_ids(record_numbers: I64) -> dict[str, object]:
    """`record_numbers` count from the store's `first_id`."""
    return {"ids.numbered": encode_numbers(record_numbers)}


def _locate_ids(directory: Directory, store: StoreRef) -> StoreIds:
    """Return a record that is only for a RecordTable."""
    file = directory.open(store.file)
    strings, table = file.locate_record("ids.given", FrontCodedStrings), file.locate_record("ids.table", IdTable)
    numbered, keys = view_numbers(file, store), file.locate("ids.lookup")
    return StoreIds(file.locate_verifier(), strings, numbered, table, keys, file.locate(PASSAGE_NUMBERS))


def view_numbers(file: MappedFile, store: StoreRef) -> NumberedIds:
    if "ids.lookup" in file:
        numbered = view_format1_numbers(file)
    else:
        numbered = _NO_NUMBERS if "ids.given.size" in file else file.view_record("ids.numbered", NumberedIds)
    return numbered._replace(base=numbered.base + store.first_id) if store.first_id else numbered


def read_automatic_ids(directory: Directory, store: StoreRef) -> I64:
    file, numbers = directory.open(store.file), np.empty(store.row_count, np.int64)
    decode_numbers(file.verifier, view_numbers(file, store), numbers)
    return numbers


class IdReader:
    """Reads and finds ids across stores. A store is opened when one of its rows is first read."""

    def __init__(self, stores: Sequence[StoreRef], directory: Directory) -> None:
        self._store_offsets = compute_offsets([store.row_count for store in stores])
        self._stores = LazyRecordTable(StoreIds, stores, functools.partial(_locate_ids, directory))
        self._directory = directory

    def _open_stores(self, positions: I64) -> None:
        self._stores.load(positions, lambda store: self._directory.prefetch_footer(store.file))

    def get_view(self) -> IdsView:
        return IdsView(self._stores.table, self._stores.is_loaded, self._store_offsets)

    def compute_offsets(self, rows: I64, with_suffixes: bool) -> I64:
        """Return the offsets that `read` gives, without copying any text."""
        if not self._stores.is_complete:
            self._open_stores(self._store_offsets.searchsorted(rows, "right") - 1)
        offsets = np.zeros(len(rows) + 1, np.int64)
        _measure_ids(self._stores.table, self._store_offsets, rows, with_suffixes, offsets)
        return offsets

    def read(self, rows: I64, with_suffixes: bool) -> Strings:
        """A suffix is a passage's `#NUMBER`."""
        offsets = self.compute_offsets(rows, with_suffixes)
        ids = Strings(offsets, np.empty(offsets[-1] + PADDING, np.uint8))
        _copy_ids(self._stores.table, self._store_offsets, rows, with_suffixes, ids)
        return ids

    def find_hash_matches(self, hashes: U32) -> I64:
        """Return the sorted rows whose explicit id has one of some distinct hashes."""
        if not self._stores.is_complete:
            self._open_stores(np.arange(len(self._store_offsets) - 1))
        rows = np.empty(len(hashes) + _SPARE_MATCHES, np.int64)
        while (size := _find_hash_matches(self._stores.table, self._store_offsets, hashes, rows)) > len(rows):
            rows = np.empty(size, np.int64)
        return np.sort(rows[:size])


@kernel
def _find_hash_matches(stores: I64, store_offsets: I64, hashes: U32, rows: I64) -> int:
    size = int64(0)
    for position in range(len(store_offsets) - 1):
        store, first_row = get_record(stores, position, StoreIds), store_offsets[position]
        for hash_value in hashes:
            if len(store.table.rows):
                size = append_hash_matches(store.verifier, store.table, int64(hash_value), first_row, rows, size)
            else:
                keys = store.format1_keys
                size = append_format1_matches(store.verifier, keys, int64(hash_value), first_row, rows, size)
    return size


@kernel
def _measure_ids(stores: I64, store_offsets: I64, rows: I64, with_suffixes: bool, offsets: I64) -> None:
    for i, row in enumerate(rows):
        position, local_row = _locate_row(store_offsets, row)
        offsets[i + 1] = offsets[i] + _measure_id(get_record(stores, position, StoreIds), local_row, with_suffixes)


@kernel
def _copy_ids(stores: I64, store_offsets: I64, rows: I64, with_suffixes: bool, out: Strings) -> None:
    for i, row in enumerate(rows):
        position, local_row = _locate_row(store_offsets, row)
        _copy_id(get_record(stores, position, StoreIds), local_row, with_suffixes, out, i)


@subroutine
def try_join_ids(view: IdsView, rows: I64, out: U8) -> int:
    """Write ids for `split_joined_ids`, and return their size, or -1 if the view lacks a store or `out` is full."""
    slot, size = Strings(reinterpret(allocate_on_stack(16), np.int64), out), int64(0)
    with_suffixes: Any = np.bool_(True)
    for row in rows:
        position, local_row = _locate_row(view.store_offsets, row)
        if not view.is_open[position]:
            return -1
        store = get_record(view.stores, position, StoreIds)
        end = size + _measure_id(store, local_row, with_suffixes)
        if end + PADDING > len(out):
            return -1
        slot.offsets[0], slot.offsets[1] = size, end
        _copy_id(store, local_row, with_suffixes, slot, int64(0))
        out[end], size = _TERMINATOR_BYTE, end + 1
    return size


def split_joined_ids(data: memoryview) -> list[str]:
    return str(data, "utf-8", "surrogateescape").split(_ESCAPED_TERMINATOR)[:-1]


@inline
def _locate_row(store_offsets: I64, row: int) -> tuple[int, int]:
    """Return the position of a row's store, and the row's offset in it."""
    position = lower_bound(store_offsets, 0, len(store_offsets), row + 1) - 1
    return position, row - store_offsets[position]


@inline
def _measure_id(store: StoreIds, row: int, with_suffixes: bool) -> int:
    """Also verifies what `_copy_id` reads."""
    if store.strings.size:
        length = get_string_length(store.verifier, store.strings, row)
    else:
        length = measure_numbered_id(store.verifier, store.numbered, row)
    return length + _measure_suffix(store, row, with_suffixes)


@inline
def _copy_id(store: StoreIds, row: int, with_suffixes: bool, out: Strings, slot: int) -> None:
    start, end = out.offsets[slot], out.offsets[slot + 1]
    suffix_start = end - _measure_suffix(store, row, with_suffixes)
    if store.strings.size:
        copy_string(store.strings, row, out, slot)
    else:
        copy_numbered_id(store.verifier, store.numbered, row, out.data[start:suffix_start])
    if suffix_start < end:
        out.data[suffix_start] = _NUMBER_SIGN
        write_digits(int64(store.passage_numbers[row]), out.data[suffix_start + 1 : end])


@inline
def _measure_suffix(store: StoreIds, row: int, with_suffixes: bool) -> int:
    if not with_suffixes or len(store.passage_numbers) == 0:
        return 0
    verify(store.verifier, store.passage_numbers, row, row + 1)
    return 1 + count_digits(int64(store.passage_numbers[row]))
