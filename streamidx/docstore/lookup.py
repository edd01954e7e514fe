"""Finds the rows that have given ids."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from streamidx.docstore.id_table import hash_ids
from streamidx.docstore.reader import DocumentReader
from streamidx.errors import OptionError, UnknownIdError
from streamidx.iteration import group_by_size
from streamidx.kernels.sparse import sort_unique
from streamidx.kernels.strings import Strings, strings_from_arrow, strings_from_bytes
from streamidx.kernels.types import I64
from streamidx.lazy import compile_lazily, pa
from streamidx.option_parsers import is_collection

# Rows whose files are mapped at once. Each such part builds a hash table of all the requested ids.
_MAX_MAPPED_ROWS = 1 << 19
# Ids that are looked up at once, and what each takes as Python objects.
_ID_GROUP_BYTES, _BYTES_PER_ID = 32 << 20, 300
_PASSAGE_SUFFIX = r"#[0-9]+$"
_AUTOMATIC_ID = compile_lazily(r"0|[1-9][0-9]{0,17}")
_DECIMAL = compile_lazily(r"(-?)0*([0-9]+)(?:\.([0-9]*))?")
# Zeros pad a number to no more digits than a 64-bit integer has.
_MAX_PADDED_DIGITS = 21


def encode_ids(ids: Sequence[str]) -> Strings:
    return strings_from_bytes([id.encode(errors="backslashreplace") for id in ids])


def normalize_id(id: Any) -> str:
    """An id as sources spell it: 7, 7.0 and b"7" are all "7"."""
    value = id.as_py() if isinstance(id, pa.Scalar) else id.item() if isinstance(id, np.generic) else id
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if value is None or isinstance(value, bool) or (isinstance(value, Iterable) and not isinstance(value, str)):
        raise OptionError(f"An id is a string or a number, not the {type(value).__name__} {value!r:.60}.")
    return str(value)


def normalize_ids(ids: Any) -> list[str]:
    """One id, or a list or a column of them."""
    if hasattr(ids, "columns") or getattr(ids, "ndim", 1) > 1:
        raise OptionError(f"Pass one column of ids, not a whole {type(ids).__name__}.")
    if isinstance(ids, np.ndarray):
        ids = ids.tolist()
    return list(map(normalize_id, ids if is_collection(ids) else [ids]))


def find_row(documents: DocumentReader, id: Any) -> int:
    id = normalize_id(id)
    target_ids = encode_ids([id])
    if documents.has_automatic_ids or documents.has_passages:
        rows, _ = find_rows(documents, target_ids)
    else:
        rows, expected = (
            documents.find_hash_matches(hash_ids(target_ids)),
            id.encode(errors="backslashreplace").decode(),
        )
        rows = rows[[stored_id == expected for stored_id in documents.list_ids(rows)]]
    if len(rows) == 0:
        raise _make_unknown_id_error(documents, id)
    if len(rows) > 1 and (passage_id := documents.read_ids(rows[:1])[0].as_py()) != id:
        raise UnknownIdError(f"The document {id!r} has {len(rows):,} passages. Name one, such as {passage_id!r}.")
    if len(rows) > 1:
        raise UnknownIdError(f"The id {id!r} is repeated: {len(rows):,} documents have it, from row {rows[0]} on.")
    return int(rows[0])


def iter_id_rows(documents: DocumentReader, ids: Iterable[Any]) -> Iterator[I64]:
    """Yield all the rows of each id in turn, many ids at a time. An id that no row has raises UnknownIdError."""
    for group in group_by_size(map(normalize_id, ids), lambda id: len(id) + _BYTES_PER_ID, _ID_GROUP_BYTES):
        rows_by_id: dict[str, list[int]] = {id: [] for id in group}
        for row, position in zip(*(array.tolist() for array in find_rows(documents, encode_ids(group))), strict=True):
            rows_by_id[group[position]].append(row)
        if missing := [id for id, rows in rows_by_id.items() if not rows]:
            raise _make_unknown_id_error(documents, missing[0])
        yield np.array([row for id in group for row in rows_by_id[id]], np.int64)


def _make_unknown_id_error(documents: DocumentReader, id: str) -> UnknownIdError:
    return UnknownIdError(f"No document has the id {id!r}.{_suggest_id(documents, id)}")


def _suggest_id(documents: DocumentReader, id: str) -> str:
    """Name a stored id that differs from `id` only in its number format, case or surrounding whitespace."""
    stripped = id.strip()
    spellings = [stripped, stripped.lower(), stripped.upper(), f" {stripped}", f"{stripped} "]
    if number := _DECIMAL.fullmatch(stripped):
        sign, digits, fraction = number[1], number[2], (number[3] or "").rstrip("0")
        spellings += [f"{sign}{digits}.{fraction:0<{width}}" for width in range(1, _MAX_PADDED_DIGITS)]
        spellings += [] if fraction else [sign + digits.zfill(width) for width in range(_MAX_PADDED_DIGITS)]
    _, positions = find_rows(documents, encode_ids(spellings))
    return f" Did you mean {spellings[positions.min()]!r}?" if len(positions) else ""


def find_rows(documents: DocumentReader, target_ids: Strings) -> tuple[I64, I64]:
    """Return (row, first position of an id in `target_ids`) for each row and id that match, sorted by row.

    A passage is found by its own id and by its document's, so its row may occur twice.
    """
    rows, positions = find_document_rows(documents, target_ids)
    if not documents.has_passages:
        return rows, positions
    import pyarrow.compute as pc

    targets = target_ids.to_arrow()
    passage_ids = targets.filter(pc.match_substring_regex(targets, _PASSAGE_SUFFIX))
    document_ids = pc.replace_substring_regex(passage_ids, _PASSAGE_SUFFIX, "")
    candidates, _ = find_document_rows(documents, strings_from_arrow(document_ids))
    passage_positions = pc.index_in(documents.scan_ids(candidates), targets).fill_null(-1).to_numpy()
    is_found = passage_positions >= 0
    rows = np.concatenate([rows, candidates[is_found]])
    order = rows.argsort(kind="stable")
    return rows[order], np.concatenate([positions, passage_positions[is_found]])[order]


def find_document_rows(documents: DocumentReader, target_ids: Strings) -> tuple[I64, I64]:
    """Like `find_rows`, but a passage is found only by its document's id."""
    matches = [
        np.empty((2, 0), np.int64),
        *(_match_automatic_ids if documents.has_automatic_ids else _match_explicit_ids)(documents, target_ids),
    ]
    rows, positions = np.concatenate(matches, axis=1)
    return rows, positions


def _match_automatic_ids(documents: DocumentReader, target_ids: Strings) -> Iterator[I64]:
    parsed = [int(id) if _AUTOMATIC_ID.fullmatch(id) else -1 for id in target_ids.to_list()]
    numbers, positions = np.unique(np.array(parsed, np.int64), return_index=True)
    first_ids = [store.first_id or 0 for store in documents.stores]
    # A document's passages may continue in the next store, so each range includes its end.
    has_target = np.append(numbers.searchsorted(first_ids[1:], "right"), len(numbers)) > numbers.searchsorted(first_ids)
    for i in np.flatnonzero(has_target).tolist():
        stored_ids = documents.read_record_numbers(i)
        nearest = numbers.searchsorted(stored_ids)
        rows = np.flatnonzero(numbers.take(nearest, mode="clip") == stored_ids)
        yield np.stack([rows + documents.store_offsets[i], positions[nearest[rows]]])


def _match_explicit_ids(documents: DocumentReader, target_ids: Strings) -> Iterator[I64]:
    import pyarrow.compute as pc

    hashes = sort_unique(hash_ids(target_ids))
    stores = documents.stores
    for group in group_by_size(range(len(stores)), lambda i: stores[i].row_count, _MAX_MAPPED_ROWS):
        start, stop = group[0], group[-1] + 1
        part = documents.select_stores(slice(start, stop))
        rows = part.find_hash_matches(hashes)
        positions = pc.index_in(part.read_document_ids(rows), target_ids.to_arrow()).fill_null(-1).to_numpy()
        yield np.stack([rows + documents.store_offsets[start], positions])[:, positions >= 0]
