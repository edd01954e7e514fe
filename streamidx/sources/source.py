"""The Source type, and the only code that stats or opens the user's files."""

import contextlib
import functools
import io
import json
import os
import re
import sys
import time
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa

from streamidx.errors import InputChangedError, InputError, OptionError, StreamidxError
from streamidx.lazy import compile_lazily
from streamidx.sources.object_store import (
    REQUEST_BYTES,
    URL,
    ObjectFile,
    RemoteObject,
    is_store_error,
    make_store_error,
    map_concurrently,
    parse_url,
)
from streamidx.sources.spool import Spool

STANDARD_INPUT = "-"
GZIP_MAGIC = b"\x1f\x8b"
_ARCHIVE_MEMBER = compile_lazily(r"(.+\.zip)/(.+)", re.IGNORECASE | re.DOTALL)
# File times advance in ticks of up to 10 ms, or of 2 s on file systems that keep no fractions.
TIMESTAMP_RESOLUTION_NS = 20_000_000
COARSE_TIMESTAMP_RESOLUTION_NS = 2_000_000_000


@dataclass(frozen=True)
class Source:
    name: str  # for messages
    format: str  # one of --format's, or "memory"
    location: str | None = None  # absolute path or URL; None for pipes, frames and iterables
    size: int | None = None
    stat_signature: str | None = None  # None where it cannot be read twice
    stat_time_ns: int = field(default=0, compare=False)
    compression: str | None = None
    document_id: str | None = None  # where the whole file is one document
    partitions: tuple[tuple[str, str | None], ...] = ()  # from directories named key=value
    data: Any = field(default=None, compare=False, repr=False)  # a frame, a stream, texts, or the path of a pipe
    remote: RemoteObject | None = None
    member: "ArchiveMember | None" = None  # for a file within a zip archive

    @property
    def context(self) -> str:
        """The properties other than content and options that determine its rows. Stored in indexes."""
        return json.dumps([self.format, self.document_id, self.partitions])


class ArchiveMember(NamedTuple):
    archive: Source
    path: str  # within the archive

    def __str__(self) -> str:
        return f"{self.archive.name}/{self.path}"

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


class ListedFile(NamedTuple):
    """A file of a directory listing. It takes a quarter of the memory of a Path, and shares its prefixes."""

    prefix: str  # its directory with a final slash, or empty for the working directory
    name: str
    resolved_prefix: str  # the same directory as an absolute path without symlinks
    is_regular: bool  # not a symlink, a pipe or a device

    def __str__(self) -> str:
        return self.prefix + self.name


File: TypeAlias = Path | ListedFile | RemoteObject | ArchiveMember


@dataclass(frozen=True)
class Dicts:
    iterable: Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class Texts:
    iterable: Iterable[str | bytes | None]


def texts(iterable: Iterable[str | bytes | None]) -> Texts:
    """Mark strings as documents to index, since `build` takes bare strings for paths. They are read once, lazily.

    Parameters
    ----------
    iterable : Iterable[str | bytes | None]
        A text for each document, such as a list, a generator or one column of a table. None is an empty document.
    """
    if isinstance(iterable, str | bytes) or not isinstance(iterable, Iterable):
        raise OptionError(f"texts() takes an iterable of strings, such as a list, not a {type(iterable).__name__}.")
    if isinstance(iterable, Mapping) or hasattr(type(iterable), "columns"):
        advice = "Pass its values()." if isinstance(iterable, Mapping) else "Pass one column, or give build the table."
        raise OptionError(f"texts() takes an iterable of strings, not a whole {type(iterable).__name__}. {advice}")
    return Texts(iterable)


def format_stat_signature(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


def get_trusted_signature(source: Source) -> str | None:
    """Return the stat signature, or None if it was taken so soon after a write that a second write could keep it."""
    if source.stat_signature is None or get_stored_file(source).remote:
        return source.stat_signature
    changed_ns = int(source.stat_signature.split(":")[2])
    resolution_ns = TIMESTAMP_RESOLUTION_NS if changed_ns % 1_000_000_000 else COARSE_TIMESTAMP_RESOLUTION_NS
    return source.stat_signature if source.stat_time_ns - changed_ns > resolution_ns else None


def get_stored_file(source: Source) -> Source:
    """The file or object that holds `source`: its archive, or itself."""
    return source.member.archive if source.member else source


def describe_file(path: File, name: str, format: str, **details: Any) -> Source:
    if isinstance(path, ArchiveMember):
        archive, size = path.archive, _open_archive(path.archive, os.getpid()).getinfo(path.path).file_size
        location, signature = f"{archive.location}/{path.path}", f"{archive.stat_signature}:{path.path}"
        return Source(name, format, location, size, signature, archive.stat_time_ns, member=path, **details)
    if isinstance(path, RemoteObject):
        if (object_status := path.stat()) is None:
            raise InputError(f"{name} was removed while it was being listed. Run again once nothing writes there.")
        source = Source(name, format, str(path), *object_status, remote=path, **details)
        return _describe_transcoded(source, path) if path.is_transcoded() else source
    now_ns = time.time_ns()
    status = os.stat(str(path))  # noqa: PTH116 (making a Path takes longer)
    # Resolve only the parent: if the file is a symlink, retargeting it must count as a change to the same source.
    location = (
        path.resolved_prefix + path.name if isinstance(path, ListedFile) else str(path.parent.resolve() / path.name)
    )
    return Source(name, format, location, status.st_size, format_stat_signature(status), now_ns, **details)


def _describe_transcoded(source: Source, remote: RemoteObject) -> Source:
    """Download the object to measure it. Only its content tells whether a layer of gzip is left."""
    source = replace(source, remote=remote._replace(spool_version=source.stat_signature))
    with translate_read_errors(source), open_random_access(source) as file:
        is_gzip = file.read(len(GZIP_MAGIC)) == GZIP_MAGIC
        other_compression = None if source.compression == "gzip" else source.compression
        return replace(source, size=file.size(), compression="gzip" if is_gzip else other_compression)


def list_members(path: File) -> list[ArchiveMember]:
    """The files of a zip archive, except hidden ones and macOS's resource forks."""
    archive = describe_file(path, str(path), "zip")
    if archive.member:
        raise InputError(f"{archive.name} is an archive within an archive. Extract the outer one first.")
    with translate_read_errors(archive):
        names = dict.fromkeys(_open_archive(archive, os.getpid()).namelist())
    return [ArchiveMember(archive, name) for name in names if not re.search(r"(^|/)(\.(?!\.?/)|__MACOSX/|$)", name)]


# Parsing the central directory for each member would take quadratic time. A forked worker needs its own file offset.
@functools.lru_cache(maxsize=4)
def _open_archive(archive: Source, _process_id: int) -> zipfile.ZipFile:
    return zipfile.ZipFile(open_raw(archive))


def _open_member(member: ArchiveMember) -> Any:
    try:
        return _open_archive(member.archive, os.getpid()).open(member.path)
    except RuntimeError as error:
        cause = (
            "its compression method is not supported" if isinstance(error, NotImplementedError) else "it is encrypted"
        )
        raise InputError(f"{member} cannot be read: {cause}. Extract the archive first.") from None


def is_missing(location: str, anonymous: bool) -> bool:
    """Whether `location` no longer exists. A file whose store or archive cannot be read is assumed to exist."""
    try:
        if _find_file(location, anonymous):
            return False
        if (match := _ARCHIVE_MEMBER.fullmatch(location)) and (archive := _find_file(match[1], anonymous)):
            return match[2] not in _open_archive(describe_file(archive, match[1], "zip"), os.getpid()).NameToInfo
    except (InputError, OSError, zipfile.BadZipFile):
        return False
    return True


def _find_file(location: str, anonymous: bool) -> Path | RemoteObject | None:
    if not URL.match(location):
        return Path(location) if Path(location).is_file() else None
    remote, kind = parse_url(location, anonymous).locate()
    return remote if kind == "File" else None


def open_random_access(source: Source) -> Any:
    """Without a buffer: each read of an object is a request."""
    if source.member:
        return ObjectFile(_extract_member(source.member))
    return source.remote.open() if source.remote else pa.OSFile(os.fsencode(source.location or ""))


# A Parquet file is opened once for each row group.
@functools.lru_cache(maxsize=2)
def _extract_member(member: ArchiveMember) -> Spool:
    with _open_member(member) as stream:
        return Spool(stream)


def open_seekable(source: Source) -> Any:
    """For many small reads at any offset."""
    return open_random_access(source) if source.member else open_raw(source)


def open_raw(source: Source) -> Any:
    if source.member:
        return _open_member(source.member)
    if source.remote:
        return io.BufferedReader(open_random_access(source), min((source.size or 0) + 1, REQUEST_BYTES))
    if source.location is not None:
        return open_random_access(source)
    if source.data == STANDARD_INPUT:
        return open(sys.stdin.fileno(), "rb", closefd=False)
    return Path(source.data).open("rb")


def estimate_buffer_bytes(source: Source) -> int:
    """The memory that `open_raw` uses: its buffer and one response."""
    return 2 * min(source.size or 0, REQUEST_BYTES) if source.remote else 0


def check_unchanged(source: Source) -> None:
    stored_file = get_stored_file(source)
    if source.location is not None and _read_current_signature(stored_file) != stored_file.stat_signature:
        raise InputChangedError(source.name)


def check_all_unchanged(sources: Sequence[Source]) -> None:
    list((map_concurrently if any(source.remote for source in sources) else map)(check_unchanged, sources))


def _read_current_signature(source: Source) -> str | None:
    if source.remote:
        status = source.remote.stat()
        return status and status[1]
    try:
        return format_stat_signature(os.stat(source.location or ""))  # noqa: PTH116 (runs several times for each small file)
    except (FileNotFoundError, NotADirectoryError):
        return None


@contextlib.contextmanager
def translate_read_errors(source: Source) -> Iterator[None]:
    """Translate read errors to InputError. If `source` changed meanwhile, raise InputChangedError instead."""
    try:
        yield
    except (StreamidxError, MemoryError):
        check_unchanged(source)
        raise
    except (OSError, EOFError, UnicodeError, zipfile.BadZipFile, zlib.error, pa.ArrowException) as error:
        check_unchanged(source)
        # zipfile reports a failed read of the central directory as a damaged archive.
        origin = (error.__context__ or error) if isinstance(error, zipfile.BadZipFile) else error
        if (remote := get_stored_file(source).remote) and is_store_error(origin):
            raise make_store_error(remote, origin) from None
        cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else str(error).strip(". \n")
        kind = " ".join(filter(None, [source.compression, source.format]))
        advice = f"Check that it is a whole, readable {kind} file, or pass --format or --encoding."
        raise InputError(f"{source.name} cannot be read: {cause}. {advice}") from error
    check_unchanged(source)
