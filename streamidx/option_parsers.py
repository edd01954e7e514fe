"""Parsers of options' values. A ValueError says what was expected.

Each takes the flag's text, a Python value or what it returned before, so options survive a trip through JSON.
"""

import datetime
import numbers
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from streamidx.errors import OptionError

# Keeps a row's length within 32 bits for any record that is read.
MAX_BOOST = 100
# An n-gram's length is stored in one byte.
MAX_NGRAM_SIZE = 255
_SURROGATE = re.compile("[\ud800-\udfff]")
# Characters of a value that a message repeats.
_MAX_VALUE_LENGTH = 80


def abbreviate(text: str, max_length: int = _MAX_VALUE_LENGTH) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


def format_value(value: Any) -> str:
    """Return a short repr of a user's value, for an error message."""
    return abbreviate(repr(value) if isinstance(value, str) else reprlib.repr(value))


def is_collection(value: Any) -> bool:
    """Whether `value` holds items. Text does not, nor does an array of 0 dimensions, though both are Iterable."""
    return isinstance(value, Iterable) and not isinstance(value, str | bytes) and getattr(value, "ndim", 1) != 0


def parse_boolean(value: Any) -> bool:
    # NumPy's booleans are no numbers.Real. An array or pandas.NA has no single truth value to compare.
    is_scalar = isinstance(value, numbers.Real) or (getattr(value, "shape", None) == () and value.dtype == bool)
    if not is_scalar or value not in (True, False):
        raise ValueError("True or False")
    return bool(value)


def parse_switch(value: Any, name: str) -> bool:
    """Parse a boolean parameter that is no declared option, such as `overwrite`."""
    try:
        return value is not None and parse_boolean(value)
    except ValueError as expected:
        raise OptionError(f"{name}= must be {expected}, not {format_value(value)}.") from None


def make_integer_parser(minimum: int, maximum: int | None = None) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if not (digits := re.fullmatch(r"\s*(\d+)\s*", str(value))) or int(digits[1]) < minimum:
            raise ValueError(f"an integer of at least {minimum}")
        if maximum is not None and int(digits[1]) > maximum:
            raise ValueError(f"at most {maximum:,}")
        return int(digits[1])

    return parse


def parse_limit(value: Any) -> int | None:
    return None if str(value).strip().lower() == "none" else make_integer_parser(1)(value)


def make_number_parser(minimum: float, maximum: float) -> Callable[[Any], float]:
    def parse(value: Any) -> float:
        try:
            if minimum <= float(value) <= maximum:
                return float(value)
        except (TypeError, ValueError, OverflowError):
            pass
        raise ValueError(f"a number from {minimum:g} to {maximum:g}")

    return parse


def parse_count_or_fraction(value: Any) -> int | float:
    try:
        is_count = isinstance(value, numbers.Integral) or str(value).strip().isdecimal()
        return make_integer_parser(0)(value) if is_count else make_number_parser(0, 1)(value)
    except ValueError:
        raise ValueError("a count of documents such as 5, or a share from 0.0 to 1.0") from None


def parse_range(value: Any) -> tuple[int, int]:
    text = "-".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    match = re.fullmatch(r"\s*(\d+)\s*(?:[-,]\s*(\d+)\s*)?", text)
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
        raise ValueError("a range such as 1-2, from 1 up")
    return int(match[1]), int(match[2] or match[1])


def parse_string(value: Any) -> str:
    # Bytes of a command line that are not UTF-8 arrive as lone surrogates, which no manifest or Arrow array can hold.
    if _SURROGATE.search(str(value)):
        raise ValueError("text in UTF-8")
    return str(value)


def parse_expression(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("one expression as a string")
    return parse_string(value)


def parse_strings(value: Any) -> tuple[str, ...]:
    items = tuple(value) if is_collection(value) else (value,)
    if not all(isinstance(name, str) for name in items):
        raise ValueError("a string or a list of strings")
    return tuple(map(parse_string, items))


def parse_pattern(value: Any) -> str:
    if isinstance(value, re.Pattern) and value.flags == re.compile(value.pattern).flags:
        value = value.pattern
    if not isinstance(value, str):
        raise ValueError("a regular expression, with any flags written in it as in (?i)")
    return parse_string(value)


def parse_conditions(value: Any) -> tuple[Any, ...]:
    items = tuple(value) if isinstance(value, list | tuple | set) else (value,)
    if not all(isinstance(item, str) or type(item).__name__ == "Expression" for item in items):
        raise ValueError("a condition such as 'year >= 2020', a pyarrow expression, or a list of those")
    return tuple(parse_string(item) if isinstance(item, str) else item for item in items)


def parse_comma_separated(value: Any) -> tuple[str, ...]:
    return parse_strings([name.strip() for name in value.split(",")] if isinstance(value, str) else value)


def parse_column_formats(value: Any) -> tuple[str, ...]:
    pairs = parse_strings(
        [f"{column}={date_format}" for column, date_format in value.items()] if isinstance(value, Mapping) else value
    )
    if not all(re.fullmatch(r".+=.*%.+", pair) for pair in pairs):
        raise ValueError("a column and a strptime format, such as 'created=%d-%m-%Y %H:%M'")
    for date_format in (pair.partition("=")[2] for pair in pairs):
        try:
            datetime.datetime.strptime(
                datetime.datetime(2000, 1, 2, tzinfo=datetime.UTC).strftime(date_format), date_format
            )
        except re.error:
            raise ValueError("a strptime format with each directive once (%m is the month, %M the minute)") from None
        except ValueError:
            raise ValueError("a format that Python's strptime knows (%Y-%m-%d for %F, %m for %-m)") from None
    return pairs


def parse_ngram_size(value: Any) -> int:
    if (size := make_integer_parser(1)(value)) > MAX_NGRAM_SIZE:
        raise ValueError(f"at most {MAX_NGRAM_SIZE}")
    return size


def parse_boosts(value: Any) -> tuple[str, ...]:
    pairs = parse_strings(
        [f"{name}={factor}" for name, factor in value.items()] if isinstance(value, Mapping) else value
    )
    matches = [re.fullmatch(r"(.+?)\s*=\s*([0-9]{1,9})\s*", pair) for pair in pairs]
    factors = {match[1]: int(match[2]) for match in matches if match and 1 <= int(match[2]) <= MAX_BOOST}
    if len(factors) < len(pairs):
        raise ValueError(f"a text column and an integer from 1 to {MAX_BOOST}, such as title=3, once for each column")
    return tuple(f"{name}={factor}" for name, factor in sorted(factors.items()))


def parse_name_or_words(value: Any) -> str | tuple[str, ...]:
    return os.fspath(value) if isinstance(value, str | os.PathLike) else tuple(sorted(set(parse_strings(value))))


def parse_executor(value: Any) -> Any:
    if isinstance(value, type) or not hasattr(value, "submit"):
        raise ValueError("a Dask client or a concurrent.futures executor")
    return value


def parse_model(value: Any) -> Any:
    if isinstance(value, str | os.PathLike) and (name := os.fsdecode(value)):
        return name
    if isinstance(value, str | type) or not callable(getattr(value, "encode", None)):
        raise ValueError("a hub name, a directory, or an object with encode(texts)")
    return value
