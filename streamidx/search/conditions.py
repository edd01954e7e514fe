"""Conditions on kept columns and ids. The value decides how text cells are read: as numbers, as dates or as text."""

import contextlib
import datetime
import decimal
import functools
import logging
import math
import re
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamidx.docstore.python_values import to_python_values
from streamidx.docstore.reader import DocumentReader
from streamidx.errors import OptionError
from streamidx.kernels.types import Bools
from streamidx.lazy import compile_lazily
from streamidx.search.dates import normalize_dates

_COMPARISONS = {
    "=": "equal",
    "==": "equal",
    "!=": "not_equal",
    "<>": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}
_CONDITION = compile_lazily(r"\s*(.+?)\s*(==|!=|<>|<=|>=|=|<|>)(?![=<>])\s*(.+?)\s*", re.DOTALL)
_SECOND_VALUE = r"""['"]\s*(?:or|and|,)\s*['"]"""
_NUMBER = compile_lazily(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_DATE = compile_lazily(r"\d{4}-\d\d-\d\d([T ]\d.*)?", re.ASCII)
_YEAR_LAST = compile_lazily(r"(\d\d?[/.-]\d\d?[/.-]\d{4}|\d\d?/\d\d?/\d\d)( \d.*)?", re.ASCII)
_ZONE = r"(:\d\d(?:\.\d+)?) ?(Z|UTC|[+-]\d\d(?::?\d\d)?)$"
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_TEXT = (pa.string(), pa.large_string())
_MEMBERSHIP = compile_lazily(r"\s+(not\s+)?in(?:\s+|(?=[(\[]))", re.IGNORECASE)
_LIST_ITEM = compile_lazily(r"""\s*("[^"]*"|'[^']*'|[^,]*?)\s*(?:,|\Z)""")
# Stands for the documents' ids, unless a kept column has that name.
_ID_FIELD = pa.field("id", pa.large_string(), metadata={"is_id": "true"})
_SAMPLED_CELLS, _SHOWN_VALUES = 4096, 5
# For each open index: 128 MB.
_MAX_CACHED_TIMESTAMPS = 1 << 24

log = logging.getLogger(__name__)
_timestamp_caches: weakref.WeakKeyDictionary[DocumentReader, dict[Any, pa.Array]] = weakref.WeakKeyDictionary()


class Condition(NamedTuple):
    text: str
    field: pa.Field
    comparison: str  # the name of a pyarrow.compute function
    value: str
    is_quoted: bool

    @property
    def is_equality(self) -> bool:
        return self.comparison in ("equal", "not_equal")

    @property
    def is_literal(self) -> bool:
        """Whether text that only looks like a number or a date is to be matched as it stands."""
        return self.is_quoted and self.is_equality

    def make_error(self, problem: str) -> OptionError:
        return OptionError(f"--where {self.text!r}: {problem}")


class Membership(NamedTuple):
    """`column in a, b`: any of some equalities. A plain comparison is a membership of one condition."""

    conditions: list[Condition]
    is_negated: bool = False


def apply_conditions(documents: DocumentReader, where: Sequence[Any], is_accepted: Bools) -> None:
    """Clear the rows that fail one of the conditions: strings or pyarrow expressions. A missing value fails any."""
    fields = documents.fields if _find_field("id", documents.fields) else documents.fields.append(_ID_FIELD)
    tests = [_parse_membership(text, fields) for text in where if isinstance(text, str)]
    expressions = [expression for expression in where if not isinstance(expression, str)]
    never_passed = list(tests)
    for rows, read_kept in documents.iter_store_fields():
        read_column = functools.partial(_read_column, documents, rows, read_kept)
        store_mask = is_accepted[rows]
        for test in tests:
            parse_dates = functools.partial(_parse_cached_timestamps, documents, rows.start)
            passed = _evaluate_membership(test, read_column(test.conditions[0].field), parse_dates)
            never_passed = [other for other in never_passed if other is not test or not passed.any()]
            store_mask &= passed
        for expression in expressions:
            columns = {field.name: read_column(field) for field in fields if field.name in str(expression)}
            store_mask &= _evaluate_expression(expression, columns, len(store_mask), documents.fields.names)
    for test in never_passed:
        _log_sample_values(documents, test.conditions[0])


def _read_column(
    documents: DocumentReader, rows: slice, read_kept: Callable[[pa.Field], pa.Array], field: pa.Field
) -> pa.Array:
    return documents.scan_ids(np.arange(rows.start, rows.stop)) if _is_id(field) else read_kept(field)


def _is_id(field: pa.Field) -> bool:
    return field.equals(_ID_FIELD, check_metadata=True)


def _log_sample_values(documents: DocumentReader, condition: Condition) -> None:
    for rows, read_kept in documents.iter_store_fields():
        cells = _read_column(documents, rows, read_kept, condition.field).drop_null()
        if len(cells):
            counts = Counter(map(str, to_python_values(cells[:: -(-len(cells) // _SAMPLED_CELLS)])))
            values = ", ".join(f"{value!r:.40}" for value, _ in counts.most_common(_SHOWN_VALUES))
            log.info("No document has %r. Some values of %s are %s.", condition.text, condition.field.name, values)
            return


def _evaluate_membership(
    test: Membership, cells: pa.Array, parse_dates: Callable[[Condition, pa.Array], pa.Array]
) -> Bools:
    conditions, results = test.conditions, []
    is_text = cells.type in _TEXT and cells.null_count < len(cells)
    if is_text and (literals := [c.value for c in conditions if c.comparison == "equal" and _is_plain_text(c)]):
        # One hash lookup for each cell, however long the list.
        conditions = [c for c in conditions if not (c.comparison == "equal" and _is_plain_text(c))]
        is_listed = pc.is_in(pc.utf8_trim_whitespace(cells), pa.array(map(str.strip, literals), cells.type))
        results.append(pc.if_else(cells.is_null(), None, is_listed))
    for condition in conditions:
        is_date = (
            is_text and _DATE.fullmatch(condition.value) and not (_is_id(condition.field) and condition.is_equality)
        )
        results.append(_evaluate_condition(condition, parse_dates(condition, cells) if is_date else cells))
    passed = functools.reduce(pc.or_kleene, results)
    return (pc.invert(passed) if test.is_negated else passed).fill_null(False).to_numpy(zero_copy_only=False)


def _is_plain_text(condition: Condition) -> bool:
    """Whether a text cell is compared with the value as it stands."""
    if _DATE.fullmatch(condition.value):
        return _is_id(condition.field)
    is_special = _NUMBER.fullmatch(condition.value) or _YEAR_LAST.fullmatch(condition.value)
    return condition.is_quoted or not (is_special or condition.value.lower() in ("true", "false"))


def _parse_cached_timestamps(
    documents: DocumentReader, first_row: int, condition: Condition, cells: pa.Array
) -> pa.Array:
    """Parse one store's dates once for each reader, as long as the cache has capacity."""
    cache = _timestamp_caches.setdefault(documents, {})
    key = condition.field.name, _parse_timestamp(condition).tzinfo is not None, first_row
    if (timestamps := cache.get(key)) is None:
        distinct = pc.utf8_trim_whitespace(cells).dictionary_encode()
        timestamps = _parse_timestamps(condition, distinct.dictionary).take(distinct.indices)
        if sum(map(len, list(cache.values()))) < _MAX_CACHED_TIMESTAMPS:
            cache[key] = timestamps
    return timestamps


def _evaluate_expression(expression: Any, columns: dict[str, pa.Array], rows: int, kept_names: list[str]) -> Bools:
    passed, row_column = np.zeros(rows, np.bool_), "_".join(["row", *columns])
    try:
        passed[pa.table({**columns, row_column: np.arange(rows)}).filter(expression)[row_column].to_numpy()] = True
    except pa.ArrowException as error:
        cause = str(error).partition("\n")[0]
        raise OptionError(
            f"where={expression} cannot be applied: {cause}. {_format_kept_columns(kept_names)}"
        ) from None
    return passed


def find_kept_column(name: str, fields: pa.Schema, context: str) -> pa.Field:
    if (field := _find_field(name, fields)) is None:
        names = [field.name for field in fields if not _is_id(field)]
        raise OptionError(f"{context}: there is no kept column {name!r}. {_format_kept_columns(names)}")
    return field


def _format_kept_columns(names: list[str]) -> str:
    prefix = f"The kept columns are {', '.join(map(repr, names))}" if names else "The index keeps no columns"
    return f"{prefix}; build --keep NAME stores one."


def _parse_membership(text: str, fields: pa.Schema) -> Membership:
    # A column's own name may have the word, as in "time in hours > 3".
    for keyword in _MEMBERSHIP.finditer(text):
        name = _strip_quotes(text[: keyword.start()].strip())
        is_last = not (_CONDITION.fullmatch(text) or _MEMBERSHIP.search(text, keyword.end()))
        if not _find_field(name, fields) and not is_last:
            continue
        field, listed = find_kept_column(name, fields, f"--where {text!r}"), text[keyword.end() :].strip()
        listed = listed[1:-1] if listed[:1] + listed[-1:] in ("()", "[]") else listed
        if not (items := list(filter(None, _LIST_ITEM.findall(listed)))):
            raise OptionError(f"--where {text!r} lists no values. Give some, like 'airline in Delta,United'.")
        return Membership([_make_condition(text, field, "equal", item) for item in items], bool(keyword[1]))
    return Membership([_parse_condition(text, fields)])


def _make_condition(text: str, field: pa.Field, comparison: str, spelling: str) -> Condition:
    value = _strip_quotes(spelling)
    # Ids are strings: "007" is not 7.
    condition = Condition(text, field, comparison, value, is_quoted=value != spelling or _is_id(field))
    if condition.is_literal or not re.search(r"\d{4}", value):
        return condition
    as_date = normalize_dates(pa.array([value]))[0].as_py()
    return condition._replace(value=as_date) if _DATE.fullmatch(as_date) else condition


def _parse_condition(text: str, fields: pa.Schema) -> Condition:
    parts = _CONDITION.fullmatch(text)
    if not parts or parts[1][-1] in "=<>!":
        raise OptionError(
            f"--where {text!r} is not a column, one of = != < <= > >= in, and a value, like 'year >= 2020'."
        )
    if parts[3].isspace():
        # After `!=`, an unset shell variable would select, or delete, every row.
        raise OptionError(f'--where {text!r} has no value. For empty text, write "".')
    field = find_kept_column(_strip_quotes(parts[1]), fields, f"--where {text!r}")
    condition = _make_condition(text, field, _COMPARISONS[parts[2]], parts[3])
    names = "|".join(re.escape(name.strip()) for name in fields.names)
    if re.search(rf"[\s&|,;](?:{names})\s*(?:!=|[=<>])|{_SECOND_VALUE}", parts[3], re.IGNORECASE):
        raise condition.make_error("it takes one condition. Repeat --where for several, which must all hold.")
    return condition


def _strip_quotes(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _find_field(name: str, fields: pa.Schema) -> pa.Field | None:
    case_insensitive_matches = (field for field in fields if field.name.strip().casefold() == name.strip().casefold())
    return fields.field(name) if name in fields.names else next(case_insensitive_matches, None)


def _evaluate_condition(condition: Condition, cells: pa.Array) -> pa.Array:
    data_type = cells.type
    if cells.null_count == len(cells):
        return pa.nulls(len(cells), pa.bool_())
    if data_type in _TEXT:
        return _compare_text(condition, pc.utf8_trim_whitespace(cells))
    if pa.types.is_integer(data_type):
        return _compare_integers(condition, cells)
    if pa.types.is_floating(data_type):
        return _compare_floats(condition, cells)
    if pa.types.is_decimal(data_type):
        return _compare_numerals(condition, cells.cast(pa.string()))
    if pa.types.is_timestamp(data_type) or pa.types.is_date(data_type):
        return _compare_timestamps(condition, cells)
    if pa.types.is_boolean(data_type):
        if (boolean := _BOOLEANS.get(condition.value.lower())) is None:
            raise condition.make_error(f"the column holds true and false, and {condition.value!r} is neither.")
        return _compare(condition, cells, boolean)
    raise condition.make_error(f"a column of {data_type} cannot be compared. From Python, pass a pyarrow expression.")


def _compare(condition: Condition, cells: pa.Array, value: Any) -> pa.Array:
    return pc.call_function(condition.comparison, [cells, pa.scalar(value, cells.type)])


def _compare_text(condition: Condition, cells: pa.Array) -> pa.Array:
    if _NUMBER.fullmatch(condition.value) and not condition.is_literal:
        return _compare_numerals(condition, cells)
    if not condition.is_equality:
        raise condition.make_error(
            f"only numbers and dates such as 2024-12-31 have an order, and {condition.value!r} is neither."
        )
    if _YEAR_LAST.fullmatch(condition.value) and not condition.is_quoted:
        raise condition.make_error(
            f"{condition.value!r} may have the day or the month first. Spell it as 2024-12-31, or to compare as text, "
            "put it in quotes."
        )
    if condition.value.lower() in ("true", "false") and not condition.is_quoted:
        return _compare(condition, pc.ascii_lower(_replace_empty_with_null(cells)), condition.value.lower())
    return _compare(condition, cells, condition.value.strip())


def _parse_timestamps(condition: Condition, cells: pa.Array) -> pa.Array:
    """Against a value without a time zone, a cell counts as the time that it shows."""
    has_zone = _parse_timestamp(condition).tzinfo is not None

    def convert(texts: pa.Array) -> pa.Array:
        texts = pc.replace_substring_regex(normalize_dates(texts), r"(\.\d{6})\d+", r"\1")
        texts = pc.replace_substring_regex(texts, _ZONE, r"\1\2" if has_zone else r"\1")
        return pc.replace_substring(texts, "UTC", "Z").cast(pa.timestamp("us", "UTC" if has_zone else None))

    example = "2024-12-31T23:59+01:00, with a time zone as the value has" if has_zone else "2024-12-31"
    advice = f"Build the index with --date-format '{condition.field.name}=FORMAT', in a format like %d-%m-%Y %H:%M."
    return _convert_cells(condition, cells, convert, f"a date such as {example}. {advice}")


def _replace_empty_with_null(cells: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(cells, ""), None, cells)


def _convert_cells(
    condition: Condition, cells: pa.Array, convert: Callable[[pa.Array], pa.Array], expected: str
) -> pa.Array:
    cells = _replace_empty_with_null(cells)
    with contextlib.suppress(pa.ArrowInvalid):
        return convert(cells)
    while len(cells) > 1:
        half = len(cells) // 2
        try:
            convert(cells[:half])
            cells = cells[half:]
        except pa.ArrowInvalid:
            cells = cells[:half]
    raise condition.make_error(f"the column has the cell {cells[0].as_py()!r:.80}, which is not {expected}")


def _parse_number(condition: Condition) -> decimal.Decimal:
    if not _NUMBER.fullmatch(condition.value):
        raise condition.make_error(f"the column holds numbers, and {condition.value!r} is not one.")
    return decimal.Decimal(condition.value)


def _compare_floats(condition: Condition, cells: pa.Array) -> pa.Array:
    # The value is rounded to the cells' precision, so that 0.1 finds a float32 0.1.
    value = pa.scalar(float(_parse_number(condition))).cast(cells.type).as_py()
    return _compare(condition, pc.if_else(pc.is_nan(cells), None, cells).cast(pa.float64()), value)


def _compare_integers(condition: Condition, cells: pa.Array) -> pa.Array:
    """Exact for fractions and past 2**53, since NumPy compares with Python's integers of any size."""
    numbers, value = cells.fill_null(0).to_numpy(), _parse_number(condition)
    is_before, is_after = numbers < math.ceil(value), numbers > math.floor(value)
    return _compare(condition, pa.array(is_after * 1 - is_before, mask=np.asarray(cells.is_null())), 0)


def _compare_numerals(condition: Condition, cells: pa.Array) -> pa.Array:
    """Exact for any number of digits: the cells that round to the same float as the value are compared again."""
    value, advice = _parse_number(condition), " To compare as text, put the value in quotes." * condition.is_equality
    rounded = _convert_cells(condition, cells, lambda texts: texts.cast(pa.float64()), f"a number.{advice}")
    is_tied = pc.equal(rounded, float(value)).fill_null(False)
    tied = cells.filter(is_tied).dictionary_encode()
    signs = pa.array([int(decimal.Decimal(cell).compare(value)) for cell in tied.dictionary.to_pylist()], pa.int8())
    exact = _compare(condition, signs, 0).take(tied.indices)
    return pc.replace_with_mask(_compare_floats(condition, rounded), is_tied, exact)


def _parse_timestamp(condition: Condition) -> datetime.datetime:
    if _DATE.fullmatch(condition.value):
        with contextlib.suppress(ValueError):
            return datetime.datetime.fromisoformat(condition.value)
    raise condition.make_error(f"{condition.value!r} is not a date such as 2024-12-31 or 2024-12-31 23:59.")


def _compare_timestamps(condition: Condition, cells: pa.Array) -> pa.Array:
    timestamp, zone = _parse_timestamp(condition), getattr(cells.type, "tz", None)
    if timestamp.tzinfo and not zone:
        raise condition.make_error("the value has a time zone and the column has none. Leave it out of the value.")
    cells = cells.cast(pa.timestamp("us", zone), safe=False)
    if zone and not timestamp.tzinfo:
        cells = pc.local_timestamp(cells)
    if condition.value == timestamp.date().isoformat():
        cells = pc.floor_temporal(cells, unit="day")
    return _compare(condition, cells, timestamp)
