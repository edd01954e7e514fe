"""Counts matching documents by the value of a kept column."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamidx.docstore.fields import get_hashable_type, to_group_keys
from streamidx.docstore.reader import DocumentReader
from streamidx.errors import LimitError, OptionError
from streamidx.execution.memory import format_memory_flag
from streamidx.kernels.types import I64
from streamidx.search.conditions import find_kept_column

# Partial counts are merged whenever they have grown by this many values, or have doubled.
_MIN_MERGE_VALUES = 1 << 16
# Merging holds the counts, a hash table of them and the result.
_COPIES_WHILE_MERGING = 5


def count_facets(documents: DocumentReader, column: str, row_arrays: Iterable[I64], max_bytes: int) -> pa.Table:
    """Return `value` and `documents`, the largest first and ties by value. Each item of a list counts on its own."""
    if not isinstance(column, str):
        raise OptionError(f"Facets are counted for the name of one kept column, not {column!r:.60}.")
    field = find_kept_column(column, documents.fields, "Cannot count facets")
    is_list = pa.types.is_list(field.type) or pa.types.is_large_list(field.type)
    value_type = field.type.value_type if is_list or pa.types.is_dictionary(field.type) else field.type
    hashable_type = get_hashable_type(value_type)
    if pa.types.is_nested(hashable_type) or pa.types.is_interval(hashable_type):
        raise OptionError(f"Facets need plain values or lists of them, and {field.name!r} holds {field.type}.")
    tables = [pa.table({"value": pa.nulls(0, hashable_type), "documents": np.empty(0, np.int64)})]
    for rows in row_arrays:
        cells = documents.read_field(field, rows)
        values = _flatten_distinct(cells, hashable_type) if is_list else to_group_keys(cells, hashable_type)
        tables.append(pa.table(pc.value_counts(values).flatten(), ["value", "documents"]))
        if sum(map(len, tables)) > max(_MIN_MERGE_VALUES, 2 * len(tables[0])):
            if (size := _COPIES_WHILE_MERGING * sum(table.nbytes for table in tables)) > max_bytes:
                raise LimitError(
                    f"{field.name!r} has so many values that counting them needs {format_memory_flag(2 * size)}."
                )
            tables = [_merge_counts(tables)]
    counts = _merge_counts(tables).sort_by([("documents", "descending"), ("value", "ascending")])
    return counts.set_column(0, "value", counts["value"].cast(value_type))


def _flatten_distinct(lists: pa.Array, value_type: pa.DataType) -> pa.Array:
    """Return the items of all lists, each once for a list, and a null for each list that is null."""
    items = pa.table({"row": pc.list_parent_indices(lists), "value": to_group_keys(lists.flatten(), value_type)})
    distinct = items.group_by(["row", "value"], use_threads=False).aggregate([])["value"]
    return pa.concat_arrays([*distinct.chunks, pa.nulls(lists.null_count, value_type)])


def _merge_counts(tables: list[pa.Table]) -> pa.Table:
    merged = pa.concat_tables(tables).group_by("value", use_threads=False).aggregate([("documents", "sum")])
    return pa.table({"value": merged["value"], "documents": merged["documents_sum"]})
