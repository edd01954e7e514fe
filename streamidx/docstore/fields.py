"""Kept columns: each is an Arrow stream within a store, and has one type across the index."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from streamidx.errors import InputError
from streamidx.lazy import pa
from streamidx.storage.array_file import MappedFile

# float64 holds every integer up to this magnitude, and only some beyond it.
_MAX_FLOAT_INTEGER = 1 << 53
# Metadata of a field with int64 values that are all within that range. Format 1 has no such marks.
_FITS_FLOAT = {b"fits_float64": b""}


def encode_fields(fields: "Mapping[str, pa.Array]") -> dict[str, list[Any]]:
    """The arrays to store, by name."""
    encoded = {}
    for name, values in fields.items():
        table, sink = pa.Table.from_arrays([values], [name]), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as stream:
            stream.write_table(table)
        encoded[f"fields.{name}"] = [sink.getvalue()]
    return encoded


def read_field(file: MappedFile, field: "pa.Field", row_count: int) -> "pa.Array":
    """A store's column in the index's type for it; all null if the store lacks it."""
    if f"fields.{field.name}" not in file:
        return pa.nulls(row_count, field.type)
    values = pa.ipc.open_stream(pa.py_buffer(file.read(f"fields.{field.name}"))).read_all().column(0)
    values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    if values.type == field.type:
        return values
    if field.type == pa.large_binary() and not _is_bytes(values.type):
        values = values.cast(pa.large_string())
    return values.cast(field.type, safe=False)


def get_hashable_type(data_type: "pa.DataType") -> "pa.DataType":
    """Arrow's `unique` supports neither float16, decimal32 and decimal64 nor extension types, such as UUIDs."""
    if pa.types.is_decimal32(data_type) or pa.types.is_decimal64(data_type):
        return pa.decimal128(data_type.precision, data_type.scale)
    return pa.float32() if data_type == pa.float16() else getattr(data_type, "storage_type", data_type)


def to_group_keys(cells: "pa.Array", hashable_type: "pa.DataType") -> "pa.Array":
    """Return the values that rows are grouped by. Text is trimmed, as it is for a condition that selects one group."""
    import pyarrow.compute as pc

    keys = cells.cast(hashable_type)
    return pc.utf8_trim_whitespace(keys) if hashable_type in (pa.string(), pa.large_string()) else keys


def encode_schema(columns: "Mapping[str, pa.Array]") -> bytes:
    """The types of `columns`, with what `unify_schemas` must know about their values."""
    return _serialize_fields(_make_field(name, values.type, _fits_float(values)) for name, values in columns.items())


def decode_schema(encoded: bytes) -> "pa.Schema":
    return pa.schema([field.remove_metadata() for field in _deserialize_fields(encoded)])


def unify_schemas(schemas: Iterable[bytes]) -> bytes:
    fields_by_name: dict[str, list[pa.Field]] = {}
    for schema in dict.fromkeys(schemas):
        for field in _deserialize_fields(schema):
            fields_by_name.setdefault(field.name, []).append(field)
    return _serialize_fields(map(_unify_fields, fields_by_name.values()))


def _serialize_fields(fields: "Iterable[pa.Field]") -> bytes:
    """No fields give no bytes, so that a reader needs no Arrow to tell."""
    schema = pa.schema(list(fields))
    return schema.serialize().to_pybytes() if len(schema) else b""


def _deserialize_fields(encoded: bytes) -> "Iterable[pa.Field]":
    return pa.ipc.read_schema(pa.py_buffer(encoded)) if encoded else ()


def _make_field(name: str, data_type: "pa.DataType", fits_float: bool) -> "pa.Field":
    return pa.field(name, data_type, metadata=_FITS_FLOAT if fits_float and _count_int64(data_type) else None)


def _count_int64(data_type: "pa.DataType") -> int:
    """The number of int64 types within `data_type`, itself included."""
    return (data_type == pa.int64()) + sum(_count_int64(data_type.field(n).type) for n in range(data_type.num_fields))


def _fits_float(values: "pa.Array") -> bool:
    if not len(values) or not _count_int64(values.type):
        return True
    if pa.types.is_struct(values.type):
        return all(map(_fits_float, values.flatten()))
    if values.type != pa.int64():
        return hasattr(values, "values") and _fits_float(values.values)
    integers = np.from_dlpack(values.drop_null() if values.null_count else values)
    return integers.min(initial=0) >= -_MAX_FLOAT_INTEGER and integers.max(initial=0) <= _MAX_FLOAT_INTEGER


def _unify_fields(fields: "list[pa.Field]") -> "pa.Field":
    unmarked_types = [field.type for field in fields if _count_int64(field.type) and not field.metadata]
    common_type = _find_common_type(fields[0].name, [field.type for field in fields], unmarked_types)
    return _make_field(fields[0].name, common_type, not unmarked_types)


def _is_bytes(data_type: "pa.DataType") -> bool:
    return (
        pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type) or pa.types.is_fixed_size_binary(data_type)
    )


def _find_common_type(name: str, column_types: "list[pa.DataType]", wide_types: "list[pa.DataType]") -> "pa.DataType":
    """A type that holds the values of all, or else text. The int64 values of `wide_types` do not fit in a float."""
    types = {data_type for data_type in column_types if data_type != pa.null()} or {pa.null()}
    if len(types) == 1:
        return types.pop()
    if any(map(_is_bytes, types)) and not any(map(pa.types.is_nested, types)):
        return pa.large_binary()
    if pa.uint64() not in types and not any(map(pa.types.is_decimal, types)):
        with suppress(pa.ArrowException):
            common = pa.unify_schemas(
                [pa.schema({name: data_type}) for data_type in types], promote_options="permissive"
            )[0].type
            if pa.types.is_timestamp(common) and common.unit == "ns":
                # Nanoseconds reach only from 1677 to 2262.
                return pa.timestamp("us", common.tz)
            if all(_count_int64(common) >= _count_int64(data_type) for data_type in wide_types):
                return common
    if not any(map(pa.types.is_nested, types)):
        return pa.large_string()
    type_names = " and ".join(sorted(set(map(str, types))))
    raise InputError(f"The kept column {name!r} has types that cannot be joined: {type_names}. Leave it out of --keep.")
