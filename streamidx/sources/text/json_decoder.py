"""Decoding of the selected fields of JSON records into columns."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from streamidx.errors import LimitError
from streamidx.kernels.strings import PADDING, allocate_strings, strings_from_arrow
from streamidx.kernels.types import I64, U8, Bools
from streamidx.options import MB
from streamidx.sources import arrays
from streamidx.sources.columns import TEXT_NAMES, ColumnMapping, fold_name
from streamidx.sources.records import CELL_BYTES, ReadJob, RowError, make_nested_id_error
from streamidx.sources.text import json_values
from streamidx.sources.text.csv_scanner import QUOTE
from streamidx.sources.text.json_scanner import (
    ESCAPES,
    MALFORMED,
    OPEN_BRACKET,
    copy_strings,
    count_items,
    find_fields,
    find_slice_starts,
)

# A deeper value is a bad row, which keeps the recursion over values far below Python's limit.
MAX_DEPTH = 100
# A deeper kept list is stored as JSON text: Arrow IPC allows 64 levels, and Parquet readers about 30 of lists.
MAX_LIST_DEPTH = 16
# Peak bytes for each item of a parsed container: its object, its encoded copy and the references to both.
ITEM_BYTES = 160
_ESCAPES = np.frombuffer(ESCAPES, np.uint8)


class DecodedFields(NamedTuple):
    start: int  # the range of the block's records
    stop: int
    mapping: ColumnMapping
    columns: dict[str, pa.Array]
    row_errors: dict[int, RowError]  # by index from `start`
    surrogate_count: int


def iter_decoded_fields(
    job: ReadJob, mapping: ColumnMapping, data: U8, records: I64, lines: I64
) -> Iterator[DecodedFields]:
    """Decode the (start, stop) ranges in `records`, in slices of a bounded number of cells and of container bytes."""
    names = [name for name in mapping.required if name not in mapping.partition_columns]
    keys = list(dict.fromkeys([*names, *(name.partition(".")[0] for name in names)]))
    max_rows = max(job.limits.batch_bytes // (CELL_BYTES * max(len(keys), 1)), 1)
    for first in range(0, max(len(records), 1), max_rows):
        group = records[first : first + max_rows]
        matches, malformed = _find_values(data, group, keys)
        if not job.reading.text_column:
            _fill_missing_text(data, group, matches[:, keys.index(body := mapping.columns.text[-1])], body)
        slice_starts = np.empty(len(group), np.int64)
        start_count = find_slice_starts(data, matches.ravel(), json_values.PARSE_BYTES, slice_starts)
        for start, stop in itertools.pairwise([0, *slice_starts[:start_count].tolist(), len(group)]):
            bounds = {key: matches[start:stop, index] for index, key in enumerate(keys)}
            decoder = _ColumnDecoder(job, mapping, data, bounds, malformed[start:stop], lines[first + start :])
            columns = {name: decoder.decode_column(name) for name in names}
            for row in decoder.malformed.nonzero()[0].tolist():
                text = data[slice(*group[start + row])].tobytes()
                decoder.row_errors[row] = RowError(json_values.describe_json_error(text))
            present = mapping if job.reading.text_column else _drop_absent_title(mapping, columns)
            yield DecodedFields(
                first + start, first + stop, present, columns, decoder.row_errors, decoder.surrogate_count
            )


def _find_values(data: U8, records: I64, keys: Sequence[str]) -> tuple[I64, Bools]:
    """Return the byte range of each value by record and key, (0, 0) if it is absent, and the malformed records."""
    matches = np.zeros((len(records), len(keys), 2), np.int64)
    malformed = np.zeros(len(records), np.bool_)
    scratch = np.empty(int(np.diff(records).max(initial=0)) + PADDING, np.uint8)
    encoded = strings_from_arrow(arrays.from_bytes([arrays.encode_value(key) or b"" for key in keys]))
    find_fields(data, records.ravel(), encoded, _ESCAPES, scratch, matches.ravel(), malformed)
    matches[malformed] = 0
    return matches, malformed


def _fill_missing_text(data: U8, records: I64, bounds: I64, body: str) -> None:
    """Where `body` is absent or null, point `bounds` at the text under another conventional name."""
    rows = np.flatnonzero(bounds[:, 1] - bounds[:, 0] <= len(b"null"))
    rows = rows[(bounds[rows, 0] == 0) | (data[bounds[rows, 0]] == ord("n"))]
    if len(rows):
        matches, _ = _find_values(data, records[rows], [name for name in TEXT_NAMES if name != fold_name(body)])
        for alternative in matches.transpose(1, 0, 2)[::-1]:
            is_text = (alternative[:, 0] > 0) & np.isin(data[alternative[:, 0]], (QUOTE, OPEN_BRACKET))
            bounds[rows[is_text]] = alternative[is_text]


def _drop_absent_title(mapping: ColumnMapping, columns: dict[str, pa.Array]) -> ColumnMapping:
    *titles, body = mapping.columns.text
    text = [title for title in titles if columns[title].null_count < len(columns[title])]
    return mapping._replace(columns=mapping.columns._replace(text=(*text, body)))


class _ColumnDecoder:
    """Decodes the columns of one slice of records, and collects their errors."""

    def __init__(
        self, job: ReadJob, mapping: ColumnMapping, data: U8, bounds: dict[str, I64], malformed: Bools, lines: I64
    ) -> None:
        self._job, self._mapping, self._data, self._bounds, self._lines = job, mapping, data, bounds, lines
        self.malformed = malformed
        self.row_errors: dict[int, RowError] = {}
        self.surrogate_count = 0

    def decode_column(self, name: str) -> pa.Array:
        outer, _, inner = name.partition(".")
        is_text, is_id = name in self._mapping.columns.text, name == self._mapping.columns.id
        if not inner and (strings := self._decode_strings(name, joins_lists=is_text)) is not None:
            return strings
        values, deep_rows = self._parse_values(name)
        if inner:
            parents, deep_parents = self._parse_values(outer)
            deep_rows += deep_parents
            values = [
                json_values.get_nested_value(parent, inner) if value is None else value
                for value, parent in zip(values, parents, strict=True)
            ]
        if is_text:
            advice = f"Name a field within it, as in --text-column {name}.NAME, or pass --on-error skip."
            row_error = RowError(f"{name!r} holds an object, not text", advice)
            self.row_errors |= {row: row_error for row, value in enumerate(values) if json_values.holds_object(value)}
            return arrays.from_python(list(map(json_values.encode_text, values)))
        if {dict, list}.isdisjoint(map(type, values)):
            return arrays.from_python(values)
        if is_id:
            values = list(map(json_values.unwrap_id, values))
            self.row_errors |= {
                row: make_nested_id_error(name, id) for row, id in enumerate(values) if isinstance(id, dict | list)
            }
        for row in deep_rows:
            if json_values.measure_depth(values[row]) > MAX_LIST_DEPTH:
                values[row] = arrays.encode_value(values[row])
        # Objects stay JSON, since their fields can differ from record to record.
        return arrays.from_python(
            [arrays.encode_value(value) if is_id or json_values.holds_object(value) else value for value in values]
        )

    def _decode_strings(self, key: str, joins_lists: bool) -> pa.Array | None:
        """Return None unless every value is a string, a null or, with `joins_lists`, a list of strings."""
        bounds = self._bounds[key]
        if not bounds[:, 0].any():
            return pa.nulls(len(bounds))
        strings = allocate_strings(len(bounds), int(bounds[:, 1].sum() - bounds[:, 0].sum()))
        is_valid = np.empty(len(bounds), np.bool_)
        count = copy_strings(self._data, bounds.ravel(), _ESCAPES, joins_lists, strings, is_valid, self.malformed)
        if count == MALFORMED:
            return None
        self.surrogate_count += count
        if not is_valid.any():
            return pa.nulls(len(bounds))
        validity = pa.py_buffer(np.packbits(is_valid, bitorder="little"))
        return pa.LargeStringArray.from_buffers(len(bounds), *map(pa.py_buffer, strings), validity)

    def _parse_values(self, key: str) -> tuple[list[Any], list[int]]:
        """Return the values of `key`, and the rows in which they are deeper than MAX_LIST_DEPTH."""
        bounds = self._bounds[key]
        for row in np.flatnonzero(np.diff(bounds) > json_values.PARSE_BYTES).tolist():
            self._check_item_count(key, row)
        texts = [self._data.data[start:stop] or b"null" for start, stop in bounds.tolist()]
        joined, surrogate_count = json_values.replace_lone_surrogates(b"[%b]" % b",".join(texts))
        self.surrogate_count += surrogate_count
        values = json_values.parse_json(joined)
        if not isinstance(values, list) or len(values) != len(texts):
            values = [json_values.parse_json(json_values.replace_lone_surrogates(bytes(text))[0]) for text in texts]
            self.malformed |= np.array([isinstance(value, Exception) for value in values])
            values = [None if isinstance(value, Exception) else value for value in values]
        deep_rows = []
        if json_values.measure_depth(values) > MAX_LIST_DEPTH + 1:
            for row, depth in enumerate(map(json_values.measure_depth, values)):
                if depth > MAX_DEPTH:
                    reason = f"{key!r} is nested {depth} levels deep, and the limit is {MAX_DEPTH}"
                    values[row], self.row_errors[row] = None, RowError(reason)
                elif depth > MAX_LIST_DEPTH:
                    deep_rows.append(row)
        return values, deep_rows

    def _check_item_count(self, key: str, row: int) -> None:
        limits, item_count = self._job.limits, count_items(self._data, *self._bounds[key][row].tolist())
        # record_bytes is an eighth of the tasks' memory, of which the objects may take a quarter.
        if (required_bytes := item_count * ITEM_BYTES) > 2 * limits.record_bytes:
            raise LimitError(
                f"{self._job.source.name}, line {self._lines[row] + 1}: {key!r} has {item_count:,} items, which take "
                f"{required_bytes / MB:,.0f} MB to parse. Pass {limits.format_memory_flag(4 * required_bytes)}, "
                "or split the record."
            )
