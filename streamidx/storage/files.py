"""Immutable files, and the references that hold their names and checksums."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import field

from streamidx.errors import DamagedIndexError, StorageError
from streamidx.storage import disk

# The version that is written. Every earlier one is read.
FORMAT_VERSION = 2

ARRAY_KINDS = (
    "terms",
    "columns",
    "postings",
    "positions",
    "weights",
    "documents",
    "vectors",
    "map",
    "pairs",
    "scratch",
)
PLAIN_KINDS = ("sources.json", "skipped.jsonl", "probes", "partial")
# No other name is ever read or deleted, whatever a manifest says.
INDEX_FILE_NAME = re.compile(rf"\A[0-9a-f]{{16}}\.({'|'.join(map(re.escape, ARRAY_KINDS + PLAIN_KINDS))})\Z")
_SCALAR_TYPES = frozenset([int, bool, str, bytes, type(None)])


class Record(msgspec.Struct, frozen=True):
    """The base of all that is encoded as JSON. A stored field names its key explicitly, so that no rename moves it."""


class Section(Record, frozen=True):
    """Where a logical file lies in a compound file."""

    offset: int = field(name="offset")
    file_size: int = field(name="file_size")


class FileRef(Record, frozen=True, omit_defaults=True):
    name: Annotated[str, msgspec.Meta(pattern=INDEX_FILE_NAME.pattern)] = field(name="name")
    size: int = field(name="size")
    digest: str = field(name="digest")
    format_version: int = field(name="version", default=1)  # of an array file
    section: Section | None = field(name="section", default=None)

    @property
    def kind(self) -> str:
        return self.name.partition(".")[2]


def iter_file_refs(value: Any) -> Iterator[FileRef]:
    """Every file that a record refers to, at any depth."""
    return iter(_append_file_refs([value], []))


def _append_file_refs(values: Iterable[Any], refs: list[FileRef]) -> list[FileRef]:
    for value in values:
        if type(value) in _SCALAR_TYPES:  # Most are, and opening an index takes this path for its whole manifest.
            continue
        if isinstance(value, FileRef):
            refs.append(value)
        elif isinstance(value, Record):
            _append_file_refs(msgspec.structs.astuple(value), refs)
        elif isinstance(value, (tuple, list)):
            _append_file_refs(value, refs)
    return refs


def replace_file_refs(value: Any, replacements: Mapping[FileRef, FileRef]) -> Any:
    """The same record, referring to other files where `replacements` has any."""
    if not replacements:
        return value
    if isinstance(value, FileRef):
        return replacements.get(value, value)
    if isinstance(value, Record):
        return type(value)(*replace_file_refs(msgspec.structs.astuple(value), replacements))
    return tuple(replace_file_refs(member, replacements) for member in value) if isinstance(value, tuple) else value


def make_unique_path(directory: Path, kind: str) -> Path:
    """Names are random, so none is reused and a task may run twice at once. A file counts once a reference is kept."""
    return directory / f"{os.urandom(8).hex()}.{kind}"


def make_corruption_error(path: Path, problem: str) -> DamagedIndexError:
    return DamagedIndexError(f"{path} is damaged: {problem}.", path)


def make_symlink_error(path: Path) -> StorageError:
    return StorageError(
        f"{path} is a symbolic link, and links inside an index are not followed. Link the index's directory instead, "
        "or copy its files with `cp -rL`."
    )


def replace_file(path: Path, content: bytes) -> None:
    """Give a file new content, durably and all at once."""
    partial = make_unique_path(path.parent, "partial")
    disk.append(partial, [content])
    disk.sync(partial)
    disk.rename(partial, path)
    disk.sync(path.parent)
