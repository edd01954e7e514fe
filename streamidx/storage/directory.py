"""The Directory, through which every file of an index is opened and created."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import xxhash

from streamidx.storage import disk
from streamidx.storage.array_file import HeapFile, MappedFile, MemoryMap, map_file, write_array_file
from streamidx.storage.files import FileRef, Section, make_unique_path, replace_file_refs

Value = TypeVar("Value")

# Sections of a compound file start at a page.
_SECTION_ALIGNMENT = 4096


def align_section(size: int) -> int:
    return -(-size // _SECTION_ALIGNMENT) * _SECTION_ALIGNMENT


class Directory:
    """Maps a file when it is opened, and unmaps it when the last array that refers to it is dropped."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # A file has one mapping at a time, so that `scan` also releases the pages that a long-lived reader touched.
        self._live_mappings: weakref.WeakValueDictionary[FileRef, MemoryMap] = weakref.WeakValueDictionary()

    def open(self, ref: FileRef) -> MappedFile:
        """Open a file for random access. Use `scan` to read much of it."""
        mapping = self._live_mappings.get(ref) or self._live_mappings.setdefault(ref, map_file(self.path, ref))
        return MappedFile(self.path, ref, mapping)

    def prefetch_footer(self, ref: FileRef, preceding_bytes: int = 0) -> None:
        """Start reading a footer, in a directory that keeps its files open. Here it would be mapped twice."""

    @contextmanager
    def scan(self, ref: FileRef) -> Iterator[MappedFile]:
        """Open a file, and release its pages afterwards so that they stop counting against the memory budget."""
        file = self.open(ref)
        try:
            yield file
        finally:
            file.release()

    def verify(self, ref: FileRef) -> None:
        """Raise DamagedIndexError unless every byte of the file matches its checksum."""
        with self.scan(ref) as file:
            file.read_bytes()

    def read_bytes(self, ref: FileRef) -> memoryview:
        return self.open(ref).read_bytes().data

    def exists(self, ref: FileRef) -> bool:
        return (self.path / ref.name).exists()

    def write_arrays(self, kind: str, arrays: Mapping[str, Any]) -> FileRef:
        """Create an array file. See `write_array_file` for the values that it takes."""
        return write_array_file(make_unique_path(self.path, kind), arrays)

    def write_bytes(self, kind: str, buffers: Iterable[bytes | memoryview]) -> FileRef:
        path, digest = make_unique_path(self.path, kind), xxhash.xxh3_64()

        def iter_hashed() -> Iterator[bytes | memoryview]:
            for buffer in buffers:
                digest.update(buffer)
                yield buffer

        disk.append(path, iter_hashed())
        return FileRef(path.name, path.stat().st_size, digest.hexdigest())

    def copy_from(self, source: "Directory", ref: FileRef) -> FileRef:
        copy = self.write_bytes(ref.kind, [source.read_bytes(ref)])
        return msgspec.structs.replace(ref, name=copy.name, section=None)

    def write_compound(self, refs: Sequence[FileRef]) -> list[FileRef]:
        """Copy files of one kind into one new file, and return their references there."""

        def iter_sections() -> Iterator[bytes | memoryview]:
            for ref in refs:
                with self.scan(ref) as file:
                    yield file.read_bytes().data
                yield bytes(align_section(ref.size) - ref.size)

        path = make_unique_path(self.path, refs[0].kind)
        disk.append(path, iter_sections())
        return _make_sections(path.name, refs)

    def open_snapshot(self, refs: Iterable[FileRef]) -> "SnapshotDirectory":
        """Open the files now. The sections of a compound file share one mapping."""
        refs_by_name = {ref.name: ref for ref in refs}
        return SnapshotDirectory(self.path, {name: map_file(self.path, ref) for name, ref in refs_by_name.items()})

    def sync(self, refs: Iterable[FileRef]) -> None:
        """Make the files, and their directory entries, durable."""
        for name in dict.fromkeys(ref.name for ref in refs):
            disk.sync(self.path / name)
        disk.sync(self.path)

    def delete(self, ref: FileRef) -> None:
        disk.remove(self.path / ref.name)


class CompoundWriter(Directory):
    """Appends the array files of each kind to one compound file, which saves packing them later.

    They can be opened only through the references that `finish` returns.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._written: dict[str, list[FileRef]] = defaultdict(list)

    def write_arrays(self, kind: str, arrays: Mapping[str, Any]) -> FileRef:
        written = self._written[kind]
        path = self.path / written[0].name if written else make_unique_path(self.path, kind)
        ref = write_array_file(path, arrays)
        disk.append(path, [bytes(align_section(ref.size) - ref.size)])
        # The section is provisional. It tells apart files with equal content.
        written.append(msgspec.structs.replace(ref, section=Section(len(written), 0)))
        return written[-1]

    def finish(self, record: Value) -> Value:
        """Return `record` with the final references to the files that were written."""
        sections: dict[FileRef, FileRef] = {}
        for refs in self._written.values():
            sections.update(zip(refs, _make_sections(refs[0].name, refs), strict=True))
        return replace_file_refs(record, sections)


def _make_sections(name: str, refs: Sequence[FileRef]) -> list[FileRef]:
    *offsets, size = itertools.accumulate((align_section(ref.size) for ref in refs), initial=0)
    return [
        msgspec.structs.replace(ref, name=name, section=Section(offset, size))
        for ref, offset in zip(refs, offsets, strict=True)
    ]


class SnapshotDirectory(Directory):
    """Keeps a fixed set of files open, so that they stay readable after a later commit deletes them."""

    def __init__(self, path: Path, mappings: Mapping[str, MemoryMap], files: Iterable[MappedFile] = ()) -> None:
        super().__init__(path)
        self._mappings, self._files = mappings, {file.ref: file for file in files}

    def open(self, ref: FileRef) -> MappedFile:
        return self._files.get(ref) or self._files.setdefault(ref, MappedFile(self.path, ref, self._mappings[ref.name]))

    def prefetch_footer(self, ref: FileRef, preceding_bytes: int = 0) -> None:
        self.open(ref).prefetch_footer(preceding_bytes)


def open_in_memory(contents: Mapping[FileRef, bytes]) -> Directory:
    """Return a directory of files that were copied out of an index."""
    return SnapshotDirectory(Path(), {}, [HeapFile(ref, content) for ref, content in contents.items()])
