"""The one binary file layout: named arrays, a checksum for each block of them, and a table of contents.

A record is a named tuple of arrays, ints and other records. Each field declares its stored name, as in
`rows: Annotated[U16, "rows"]`, so that renaming it in Python does not change the format.
"""

import ctypes
import errno
import functools
import mmap
import os
import stat
import typing
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
import xxhash
from msgspec import field

from streamidx.concurrency import cached_property
from streamidx.errors import StorageError
from streamidx.kernels.record_table import Words
from streamidx.kernels.strings import PADDING
from streamidx.kernels.types import U8
from streamidx.storage import disk
from streamidx.storage.checksums import (
    BLOCK_BITS,
    BLOCK_BYTES,
    FORMAT_1_BLOCK_BITS,
    BlockVerifier,
    compute_checksums,
    make_verifier,
    verify_bytes,
)
from streamidx.storage.files import (
    ARRAY_KINDS,
    FORMAT_VERSION,
    FileRef,
    Record,
    make_corruption_error,
    make_symlink_error,
)

Stored = TypeVar("Stored")
Array = TypeVar("Array", bound=np.ndarray)

_MAGIC = b"streamidx".ljust(12, b"\0")
_HEADER = _MAGIC + FORMAT_VERSION.to_bytes(4, "little")
_ALIGNMENT = 64  # bytes: a cache line
_BUFFER_BYTES = 128 * BLOCK_BYTES  # stays in the processor's cache between the copy, the checksum and the write
_OFFSET_BYTES = 8
_USUAL_CONTENTS_BYTES = 2048  # A longer table of contents only costs a slower first read.


class _Contents(Record, frozen=True):
    arrays: dict[str, tuple[str, int, int]] = field(name="arrays")  # NumPy type, offset in bytes, length
    numbers: dict[str, int] = field(name="numbers")


_contents_decoder = msgspec.json.Decoder(_Contents)
_ABSENT_ARRAY = ("", 0, 0)
_NO_BYTES = np.empty(0, np.uint8)


def write_array_file(path: Path, values: Mapping[str, Any]) -> FileRef:
    """A value is an int, an array, a list of byte buffers to store as one array, a record, or None to omit."""
    contents = _Contents({}, {})
    buffers, size = [np.frombuffer(_HEADER.ljust(_ALIGNMENT, b"\0"), np.uint8)], _ALIGNMENT
    for name, value in _flatten(values.items()):
        if isinstance(value, int):
            contents.numbers[name] = value
            continue
        parts = [np.frombuffer(buffer, np.uint8) for buffer in (value if isinstance(value, list) else [value])]
        length = sum(map(len, parts))
        dtype = np.dtype(np.uint8) if isinstance(value, list) else value.dtype
        contents.arrays[name] = (dtype.str, size, length // dtype.itemsize)
        padding = PADDING + -(length + PADDING) % _ALIGNMENT
        buffers += [*parts, np.zeros(padding, np.uint8)]
        size += length + padding

    checksums = np.empty(-(-size // BLOCK_BYTES), np.uint64)
    disk.append(path, _iter_checksummed(buffers, checksums))
    footer = checksums.tobytes() + msgspec.json.encode(contents) + size.to_bytes(_OFFSET_BYTES, "little")
    disk.append(path, [footer])
    return FileRef(path.name, size + len(footer), xxhash.xxh3_64_hexdigest(footer), FORMAT_VERSION)


def _flatten(values: Iterable[tuple[str, Any]], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values:
        if hasattr(value, "_fields"):
            names = [stored_name for stored_name, _ in _get_stored_fields(value.__class__)]
            yield from _flatten(zip(names, value, strict=True), f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, value


def _iter_checksummed(buffers: list[U8], checksums: Any) -> Iterator[U8]:
    buffer, filled = np.empty(_BUFFER_BYTES, np.uint8), 0
    for source in buffers:
        while len(source):
            copied = min(len(source), _BUFFER_BYTES - filled)
            buffer[filled : filled + copied] = source[:copied]
            source, filled = source[copied:], filled + copied
            if filled == _BUFFER_BYTES:
                compute_checksums(buffer, checksums[: _BUFFER_BYTES // BLOCK_BYTES])
                checksums, filled = checksums[_BUFFER_BYTES // BLOCK_BYTES :], 0
                yield buffer
    compute_checksums(buffer[:filled], checksums)
    yield buffer[:filled]


class MemoryMap:
    """Owns a mapping. Python's mmap would hold a descriptor for each file, and Arrow's would read from each."""

    def __init__(self, path: str, size: int) -> None:
        self.address = _map_read_only(path, size) if size else _NO_BYTES.ctypes.data
        self.__array_interface__ = {"data": (self.address, True), "shape": (size,), "typestr": "|u1", "version": 3}
        if size:  # Daemon threads may still read it while the interpreter exits.
            weakref.finalize(self, _load_libc().munmap, self.address, size).atexit = False


def map_file(directory: Path, ref: FileRef) -> MemoryMap:
    """Map the whole file that a reference names. The mapping holds no descriptor, and outlives the file's deletion."""
    # A Path takes longer to make than the file does to map.
    path, size = f"{directory}/{ref.name}", ref.section.file_size if ref.section else ref.size
    try:
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            raise make_symlink_error(Path(path))
        if not stat.S_ISREG(status.st_mode):
            raise make_corruption_error(Path(path), "it is not a plain file")
        if status.st_size != size:
            raise make_corruption_error(Path(path), f"it has {status.st_size:,} bytes instead of {size:,}")
        return MemoryMap(path, size)
    except FileNotFoundError:
        raise make_corruption_error(Path(path), "it is missing") from None
    except OSError as error:
        advice = " A very large index needs a higher vm.max_map_count." if error.errno == errno.ENOMEM else ""
        raise StorageError(f"Cannot map {path}: {error.strerror}.{advice}") from error


def _map_read_only(path: str, size: int) -> int:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        address = _load_libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    finally:
        os.close(descriptor)
    return int(address)


class MappedFile:
    """One logical file: a whole file, or a section of a compound file."""

    _is_footer_requested = False

    def __init__(self, directory: Path, ref: FileRef, mapping: MemoryMap) -> None:
        self.ref, self._directory, offset = ref, directory, ref.section.offset if ref.section else 0
        self._bytes, self._address = np.asarray(mapping)[offset : offset + ref.size], mapping.address + offset

    @property
    def path(self) -> Path:
        return self._directory / self.ref.name

    @cached_property
    def _footer(self) -> tuple[BlockVerifier, _Contents]:
        self.prefetch_footer()
        data, block_bits = self._bytes.data, self._block_bits
        # NumPy copies this much without the GIL, so the first page fault does not stop other threads.
        tail = self._bytes[-_USUAL_CONTENTS_BYTES:].copy()
        size = int.from_bytes(tail.data[-_OFFSET_BYTES:], "little")
        self._expect_digest(data[size:])
        contents_start = size + 8 * -(-size >> block_bits)
        checksums = self._bytes[size:contents_start].view(np.uint64)
        verifier = make_verifier(self._directory, self.ref.name, self._bytes[:size], checksums, block_bits)
        return verifier, _contents_decoder.decode(data[contents_start:-_OFFSET_BYTES])

    @property
    def _block_bits(self) -> int:
        return FORMAT_1_BLOCK_BITS if self.ref.format_version == 1 else BLOCK_BITS

    def prefetch_footer(self, preceding_bytes: int = 0) -> None:
        """Start reading the footer, which the first use of the file waits for, and `preceding_bytes` before it."""
        if not self._is_footer_requested:
            self._is_footer_requested = True
            size = min(8 * (self.ref.size >> self._block_bits) + _USUAL_CONTENTS_BYTES + preceding_bytes, self.ref.size)
            _advise(self._address + self.ref.size - size, size, mmap.MADV_WILLNEED)

    def prefetch(self, view: np.ndarray) -> None:
        """Start reading a slice of one of this file's arrays, without waiting for it."""
        _advise(view.ctypes.data, view.nbytes, mmap.MADV_WILLNEED)

    @property
    def verifier(self) -> BlockVerifier:
        return self._footer[0]

    def _expect_digest(self, data: memoryview) -> None:
        if (actual := xxhash.xxh3_64_hexdigest(data)) != self.ref.digest:
            raise make_corruption_error(self.path, f"its digest is {actual} instead of {self.ref.digest}")

    def __contains__(self, name: str) -> bool:
        contents = self._footer[1]
        return name in contents.arrays or name in contents.numbers

    def view(self, name: str) -> Any:
        """Return an array without verifying it."""
        dtype, offset, length = self._footer[1].arrays[name]
        return np.frombuffer(self._bytes, dtype, length, offset)

    def view_record(self, name: str, record_type: type[Stored]) -> Stored:
        """Return a record without verifying its arrays."""
        fields = _get_stored_fields(typing.cast(Any, record_type))
        return record_type(*[self._view_field(f"{name}.{field}", hint) for field, hint in fields])

    def _view_field(self, name: str, hint: Any) -> Any:
        if hint is int:
            return self._footer[1].numbers[name]
        return self.view(name) if name in self._footer[1].arrays else self.view_record(name, hint)

    def get_dtype(self, name: str) -> np.dtype:
        return np.dtype(self._footer[1].arrays[name][0])

    def locate(self, name: str) -> Any:
        """Like `view`, but only for a RecordTable. This and the next two are quicker, since they create no arrays.

        An array or a record that the file lacks is empty.
        """
        _, offset, length = self._footer[1].arrays.get(name, _ABSENT_ARRAY)
        return Words((self._address + offset, length))

    def locate_record(self, name: str, record_type: type[Stored]) -> Stored:
        contents, words = self._footer[1], Words()
        for field_name, is_number in _list_stored_leaves(name, typing.cast(Any, record_type)):
            if is_number:
                words.append(contents.numbers.get(field_name, 0))
            else:
                _, offset, length = contents.arrays.get(field_name, _ABSENT_ARRAY)
                words += self._address + offset, length
        return typing.cast(Stored, words)

    def locate_verifier(self) -> BlockVerifier:
        """The result keeps the file mapped."""
        data, checksums, states, block_bits = self.verifier
        words = Words((self._address, len(data), self._address + len(data), len(checksums)))
        words += ctypes.addressof(ctypes.c_char.from_buffer(states.data)), len(states), block_bits
        words.owner = self
        return typing.cast(BlockVerifier, words)

    def verify(self, view: Array) -> Array:
        """Return `view`, a slice of one of this file's arrays, or raise DamagedIndexError."""
        if len(view):
            verify_bytes(self.verifier, view.view(np.uint8))
        return view

    def read(self, name: str) -> Any:
        return self.verify(self.view(name))

    def read_bytes(self) -> U8:
        """Return all of the file's bytes, verified."""
        if self.ref.kind in ARRAY_KINDS:
            self.verify(self.verifier.data)
        else:
            self._expect_digest(self._bytes.data)
        return self._bytes

    def release(self) -> None:
        """Stop counting the pages read so far as resident. They are read again if they are needed."""
        _advise(self._address, self.ref.size, mmap.MADV_DONTNEED)


class HeapFile(MappedFile):
    """A file's bytes on the heap, away from any index."""

    def __init__(self, ref: FileRef, content: bytes) -> None:
        self.ref, self._directory, self._bytes = ref, Path(), np.frombuffer(content, np.uint8)
        self._address = self._bytes.ctypes.data

    def release(self) -> None:
        """Do nothing: releasing heap pages would zero them."""


@functools.cache
def make_empty_record(record_type: Any) -> Any:
    """Return a record whose numbers are 0 and whose arrays are empty."""

    def make_field(hint: Any) -> Any:
        if hint is int or hasattr(hint, "_fields"):
            return 0 if hint is int else make_empty_record(hint)
        element = typing.get_args(hint)[-1]
        return np.empty(0, (typing.get_args(element) or [element])[0])

    return record_type(*(make_field(hint) for _, hint in _get_stored_fields(record_type)))


def _advise(address: int, size: int, advice: int) -> None:
    start = address & -mmap.PAGESIZE
    _load_libc().madvise(start, address - start + size, advice)


@functools.cache
def _list_stored_leaves(name: str, hint: Any) -> list[tuple[str, bool]]:
    """Return the stored name of each array and number in a record, at any depth, and whether it is a number."""
    if not hasattr(hint, "_fields"):
        return [(name, hint is int)]
    return [leaf for field, inner in _get_stored_fields(hint) for leaf in _list_stored_leaves(f"{name}.{field}", inner)]


@functools.cache
def _get_stored_fields(record_type: Any) -> list[tuple[str, Any]]:
    """Return the stored name and the type of each field."""
    hints = typing.get_type_hints(record_type, include_extras=True).values()
    return [(hint.__metadata__[0], hint.__origin__) for hint in hints]


@functools.cache
def _load_libc() -> ctypes.CDLL:
    libc, pointer, size, integer = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes, libc.mmap.restype = (pointer, size, integer, integer, integer, ctypes.c_long), ctypes.c_ssize_t
    libc.munmap.argtypes, libc.madvise.argtypes = (pointer, size), (pointer, size, integer)
    return libc
