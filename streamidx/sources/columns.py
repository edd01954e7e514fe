"""Selection of the text, id and kept columns of a source."""

import difflib
import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from streamidx.errors import InputError, OptionError
from streamidx.options import Reading
from streamidx.sources.arrays import is_list, is_text
from streamidx.sources.batch import ColumnSelection
from streamidx.sources.source import Source

TEXT_NAMES = ("text", "content", "contents", "body")
ID_NAMES = ("id", "_id")
TITLE = "title"
# Other names of id columns, the more specific first.
_ID_PATTERNS = (
    re.compile(r"(?i)doc(ument)?[-_ ]?(id|no)|(p|pm|u|uu|gu)id"),
    re.compile(r".+[-_ ](?i:id)|.*[a-z]I[dD]"),
)
# A list of more columns than this would hide the rest of a message.
MAX_LISTED_COLUMNS = 30


class ColumnMapping(NamedTuple):
    columns: ColumnSelection
    kept: dict[str, str]  # from the user's spelling to the source's
    partition_columns: tuple[str, ...] = ()  # from directories named key=value

    @property
    def required(self) -> list[str]:
        names = (*self.columns.text, self.columns.id, *self.kept.values())
        return list(dict.fromkeys(name for name in names if name is not None))

    def requires_column(self, name: str) -> bool:
        """Whether a top-level column, or any field within it, is required."""
        return any(f"{required}.".startswith(f"{name}.") for required in self.required)


def fold_name(name: str) -> str:
    return name.strip().casefold()


def select_columns(
    source: Source,
    names: Sequence[str],
    candidates: Collection[str],
    reading: Reading,
    hint: str = "",
    nested_candidates: Sequence[str] = (),
) -> ColumnMapping:
    """Select among the columns `names`, of which `candidates` hold text. `hint` is appended to error messages.

    `nested_candidates` are the dotted names of text fields within columns. They make the default text ambiguous.
    """
    source_names = set(map(fold_name, names))
    partition_columns = tuple(key for key, _ in source.partitions if fold_name(key) not in source_names)
    names = [*names, *partition_columns]
    folded_names = [fold_name(name) for name in names]

    def make_error(description: str, advice: str) -> InputError:
        return InputError(f"{source.name} {description}. Its columns are {_format_names(names)}. {advice}{hint}")

    def find_column(target: str, flag: str) -> str:
        matches = [name for name in names if name == target] or [
            name for name in names if fold_name(name) == fold_name(target)
        ]
        if len(matches) > 1:
            raise make_error(f"has {len(matches)} columns named {target!r}", "Give them different names.")
        if not matches:
            nearest = difflib.get_close_matches(fold_name(target), folded_names, n=1)
            advice = (
                f"Did you mean {flag} {names[folded_names.index(nearest[0])]}?" if nearest else f"Pass one to {flag}."
            )
            if "," in target and flag != "--id-column":
                advice = f"Repeat {flag} for several columns, since a comma is part of a name."
            raise make_error(f"has no column {target!r}", advice)
        return matches[0]

    id_name = reading.id_column or next((name for name in ID_NAMES if name in folded_names), None)
    id = find_column(id_name, "--id-column") if id_name else None
    text_names = reading.text_column or find_default_text(source_names) or [name for name in candidates if name != id]
    if not reading.text_column and not find_default_text(source_names):
        if nested := [name for name in nested_candidates if not f"{name}.".startswith(f"{id}.")]:
            nested.sort(key=lambda name: fold_name(name).rpartition(".")[2] not in TEXT_NAMES)
            advice = f"Choose with --text-column, as in --text-column {shlex.quote(nested[0]):.200}."
            raise make_error(f"has text in the nested fields {_format_names(nested)}", advice)
        if len(text_names) != 1:
            raise make_error(
                f"has {'several columns' if text_names else 'no column'} of text", "Choose with --text-column."
            )
    text = tuple(find_column(name, "--text-column") for name in text_names)
    kept = {name: find_column(name, "--keep") for name in reading.keep}
    used = {*text, id, *kept.values()}
    parents = {other[:index] for other in used if other for index, letter in enumerate(f"{other}.") if letter == "."}
    named = {*names} - {""}
    unused = [name for name in names if name and name not in parents and name.rpartition(".")[0] not in named]
    return ColumnMapping(ColumnSelection(text, id, tuple(unused)), kept, partition_columns)


def _format_names(names: Sequence[str]) -> str:
    listed = ", ".join(f"{name!r:.60}" for name in names[:MAX_LISTED_COLUMNS])
    return listed + ", ..." * (len(names) > MAX_LISTED_COLUMNS)


def suggest_id_column(columns: ColumnSelection) -> str | None:
    """Return the unused column that is most likely a document id, if the ids are record numbers."""
    matches = (name for pattern in _ID_PATTERNS for name in columns.unused if pattern.fullmatch(name.strip()))
    return next(matches, None) if columns.id is None else None


def find_default_text(folded_names: Collection[str]) -> list[str]:
    """Return the conventional text columns among `folded_names`: a body and an optional title."""
    body = next((name for name in TEXT_NAMES if name in folded_names), None)
    return [] if body is None else [TITLE, body] if TITLE in folded_names else [body]


def select_schema_columns(source: Source, schema: pa.Schema, reading: Reading) -> ColumnMapping:
    fields = list(_iter_dotted_fields(schema))
    candidates = [field.name for field in schema if is_text(field.type) and not field.name.startswith("__index_level_")]
    candidates = candidates or [field.name for field in schema if _is_bytes(field.type)]
    top_level_names = set(schema.names)
    nested = [name for name, data_type in fields if is_text(data_type) and name not in top_level_names]
    return select_columns(source, [name for name, _ in fields], candidates, reading, nested_candidates=nested)


def _is_bytes(data_type: pa.DataType) -> bool:
    return data_type in (pa.binary(), pa.large_binary(), pa.binary_view())


def _iter_dotted_fields(fields: pa.Schema | pa.StructType, prefix: str = "") -> Iterator[tuple[str, pa.DataType]]:
    for field in fields:
        yield prefix + field.name, field.type
        data_type = field.type
        while is_list(data_type):
            data_type = data_type.value_type
        if pa.types.is_struct(data_type):
            yield from _iter_dotted_fields(data_type, f"{prefix}{field.name}.")


def parse_date_formats(reading: Reading) -> dict[str, str]:
    """The strptime format of each kept column that has one."""
    kept = {fold_name(name): name for name in reading.keep}
    formats = {}
    for column, _, format in (pair.partition("=") for pair in reading.date_format):
        if fold_name(column) not in kept:
            raise OptionError(f"--date-format names {column!r}, which is not kept. Add --keep {column}.")
        formats[kept[fold_name(column)]] = format
    return formats


class ReferenceColumns:
    """The default text columns of the first table, which later tables must be consistent with."""

    def __init__(self) -> None:
        self.first: tuple[str, ColumnSelection] | None = None

    def check(self, source: Source, columns: ColumnSelection) -> None:
        """Text columns may differ (`text`, `body`) only if both are conventional and neither file leaves the other's
        unused."""
        if columns.unused and not columns.text:
            self._check_single_row(source, columns.unused)
        if not columns.text:
            return
        name, first = self.first = self.first or (source.name, columns)
        expected, actual = set(map(fold_name, first.text)), set(map(fold_name, columns.text))
        if expected == actual:
            return
        if (expected ^ actual) & set(map(fold_name, first.unused + columns.unused)) or not all(
            map(find_default_text, (expected, actual))
        ):
            raise InputError(
                f"The text of {name} is in {' and '.join(first.text)}, but that of {source.name} would be "
                f"{' and '.join(columns.text)}. Choose with --text-column, or give the columns the same name."
            )

    def _check_single_row(self, source: Source, cells: tuple[str, ...]) -> None:
        """A file's only row is a header if it names the text of the other files. Otherwise it may be a record."""
        if not self.first or not set(map(fold_name, self.first[1].text)) <= set(map(fold_name, cells)):
            raise InputError(
                f"{source.name} has a single row, {', '.join(cells)!r:.80}, which names no column of text. "
                "Give the file a header or leave it out. If that row is its header, pass --text-column."
            )
