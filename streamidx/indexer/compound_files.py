"""Packs many files of one kind into few compound files, since an open index needs a memory mapping for each file."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import msgspec

from streamidx.execution.task_runner import TaskRunner
from streamidx.iteration import group_by_size
from streamidx.options import MB
from streamidx.storage.directory import CompoundWriter, Directory, align_section
from streamidx.storage.files import FileRef, Record, iter_file_refs, replace_file_refs
from streamidx.storage.manifest import Manifest

Value = TypeVar("Value")
Item = TypeVar("Item")

# Weights and terms are left out, since every write replaces all the weights and some terms.
_PACKED_KINDS = ("postings", "positions", "documents", "vectors")
# Deleting one row rewrites its compound files, which takes about half a second each at this size.
MAX_COMPOUND_BYTES = 256 * MB
# Packing copies the files, so it waits until a kind has many of them, or some that are quick to copy.
MANY_FILES, _SOME_FILES, _QUICK_BYTES = 512, 32, 64 * MB


class PackedFiles(Record, frozen=True):
    source_names: tuple[str, ...]
    sections: tuple[FileRef, ...]


class PackFilesTask(Record, frozen=True):
    files: tuple[FileRef, ...]

    @property
    def memory(self) -> int:
        return max(file.size for file in self.files)

    def run(self, directory: Directory) -> PackedFiles:
        return PackedFiles(tuple(file.name for file in self.files), tuple(directory.write_compound(self.files)))


def write_items(
    directory: Directory, items: Sequence[Item], write: Callable[[Directory, Item], Value], is_compound: bool
) -> tuple[Value, ...]:
    """Call `write` for each item. With `is_compound`, their new files of each kind go into one compound file."""
    if len(items) == 1 or not is_compound:
        return tuple(write(directory, item) for item in items)
    writer = CompoundWriter(directory.path)
    return writer.finish(tuple(write(writer, item) for item in items))


def pack_files(runner: TaskRunner, manifest: Manifest) -> Manifest:
    """Return the same index in fewer files, none of which holds a section that the manifest no longer refers to.

    An uncommitted file is deleted once its copy is durable, so that a build needs no disk space for a second index.
    """
    manifest = replace_file_refs(manifest, find_packed_files(runner))
    files = list(iter_file_refs(manifest))
    groups = [
        group
        for kind in _PACKED_KINDS
        for group in group_by_size(_select_files(files, kind), lambda file: file.size, MAX_COMPOUND_BYTES)
    ]
    tasks = [PackFilesTask(tuple(group)) for group in groups]
    results = runner.run("Packing files", tasks, lambda i: (file for file in groups[i] if file.section is None))
    packed = dict(zip(iter_file_refs(groups), iter_file_refs(results), strict=True))
    return replace_file_refs(manifest, packed)


def find_packed_files(runner: TaskRunner) -> dict[FileRef, FileRef]:
    """Map each whole file that an interrupted run has packed, and may have deleted, to its section."""
    return {
        msgspec.structs.replace(section, name=name, section=None): section
        for result in runner.get_results(PackFilesTask)
        for name, section in zip(result.source_names, result.sections, strict=True)
    }


def _select_files(files: list[FileRef], kind: str) -> Iterator[FileRef]:
    files = [file for file in files if file.kind == kind]
    standalone = [file.size for file in files if file.section is None]
    should_pack = len(standalone) >= (_SOME_FILES if sum(standalone) <= _QUICK_BYTES else MANY_FILES)
    live_bytes: dict[str, int] = defaultdict(int)
    for file in files:
        live_bytes[file.name] += align_section(file.size)
    # A dead section may hold deleted text, so its compound file is always rewritten.
    return (f for f in files if (live_bytes[f.name] < f.section.file_size if f.section else should_pack))
