"""Arrow values as Python objects, whose times stop at microseconds and at the year 9999."""

from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any

from streamidx.lazy import pa


def to_python_values(values: "pa.Array") -> list[Any]:
    """Nanoseconds are dropped, and a cell past the year 9999 is given as text."""
    if (data_type := _replace_nanosecond_types(values.type, _get_microsecond_type)) != values.type:
        values = values.cast(data_type, safe=False)
    with suppress(OverflowError):
        return values.to_pylist()
    if len(values) == 1:
        return [values.to_string(skip_new_lines=True)[1:-1]]
    return [value for i in range(len(values)) for value in to_python_values(values[i : i + 1])]


def to_exact_values(values: "pa.Array") -> list[Any]:
    """Like `to_python_values`, for output: a time with a fraction of a microsecond is given as ISO 8601 text."""
    python_values = to_python_values(values)
    if (integer_type := _replace_nanosecond_types(values.type, lambda _: pa.int64())) == values.type:
        return python_values
    pairs = zip(python_values, to_python_values(values.cast(integer_type)), strict=True)
    return [_restore_nanoseconds(value, exact, values.type) for value, exact in pairs]


def _restore_nanoseconds(value: Any, exact: Any, data_type: "pa.DataType") -> Any:
    """`exact` is `value` with an integer in place of each nanosecond time."""
    if isinstance(value, dict) and pa.types.is_struct(data_type):
        return {f.name: _restore_nanoseconds(value[f.name], exact[f.name], f.type) for f in data_type}
    if isinstance(value, tuple):  # an entry of a map
        return tuple(map(_restore_nanoseconds, value, exact, (field.type for field in data_type)))
    if isinstance(value, list):
        return [_restore_nanoseconds(*pair, data_type.field(0).type) for pair in zip(value, exact, strict=True)]
    if getattr(data_type, "unit", None) != "ns" or not exact or exact % 1000 == 0:
        return value
    if pa.types.is_duration(data_type):
        return f"{'-' * (exact < 0)}PT{Decimal(abs(exact)).scaleb(-9):f}S"
    microseconds, nanoseconds = divmod(exact, 1000)
    text = pa.scalar(microseconds, _get_microsecond_type(data_type)).as_py().isoformat(timespec="microseconds")
    end = text.index(".") + len(".000000")
    return f"{text[:end]}{nanoseconds:03}{text[end:].replace('+00:00', 'Z')}"


def _replace_nanosecond_types(
    data_type: "pa.DataType", replace: "Callable[[pa.DataType], pa.DataType]"
) -> "pa.DataType":
    def recurse(child: pa.DataType) -> pa.DataType:
        return _replace_nanosecond_types(child, replace)

    if pa.types.is_struct(data_type):
        return pa.struct([field.with_type(recurse(field.type)) for field in data_type])
    if pa.types.is_map(data_type):
        return pa.map_(recurse(data_type.key_type), recurse(data_type.item_type))
    if hasattr(data_type, "value_field") and (item := recurse(data_type.value_type)) != data_type.value_type:
        return pa.large_list(item)
    return replace(data_type) if getattr(data_type, "unit", None) == "ns" else data_type


def _get_microsecond_type(data_type: "pa.DataType") -> "pa.DataType":
    if pa.types.is_timestamp(data_type):
        return pa.timestamp("us", data_type.tz)
    return pa.duration("us") if pa.types.is_duration(data_type) else pa.time64("us")
