"""The state of an index directory: recognizing one, locking it, and deleting unreferenced files."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from streamidx.errors import StorageError
from streamidx.storage import disk
from streamidx.storage.files import INDEX_FILE_NAME, make_corruption_error, make_symlink_error
from streamidx.storage.locks import lock_exclusively
from streamidx.storage.manifest import MANIFEST, Manifest, read_manifest

LOCK = "streamidx.lock"
JOURNAL = "journal.log"

# What an operating system may leave in a directory that its user regards as empty.
_SYSTEM_FILES = {".DS_Store", "lost+found"}


def read_committed_manifest(directory: Path) -> Manifest:
    """The manifest of a finished index, or an error that says what the path is instead."""
    if directory.is_file():
        raise StorageError(
            f"{directory} is a file, not an index. To index it, run `streamidx build {directory} -o INDEX`."
        )
    if not directory.is_dir():
        raise StorageError(f"There is no index at {directory}. Make one with `streamidx build SOURCE -o {directory}`.")
    if not _is_index_directory(directory):
        raise StorageError(f"{directory} is not a streamidx index.")
    if manifest := find_manifest(directory):
        return manifest
    raise StorageError(f"{directory} is unfinished. To finish it, run the same `streamidx build` or `merge` again.")


def is_read_only(directory: Path) -> bool:
    return any(path.exists() and not os.access(path, os.W_OK) for path in (directory, directory / LOCK))


def find_manifest(directory: Path) -> Manifest | None:
    # In this order, since a writer may start or finish meanwhile: its journal comes before its files, and goes last.
    has_files = any(not name.endswith(".partial") for name in _list_index_files(directory))
    is_unfinished = (directory / JOURNAL).exists()
    manifest = read_manifest(directory)
    if manifest is None and has_files and not is_unfinished:
        raise make_corruption_error(directory / MANIFEST, "it is missing")
    return manifest


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Be the directory's only writer. The operating system drops the lock of a process that dies."""
    is_new = not directory.exists()
    if not is_new and not (
        directory.is_dir() and (_is_index_directory(directory) or set(_list_names(directory)) <= _SYSTEM_FILES)
    ):
        raise StorageError(f"{directory} exists and is not a streamidx index. Choose a new or empty directory.")
    with disk.translate_os_errors(directory):
        if (directory / LOCK).is_symlink():
            raise make_symlink_error(directory / LOCK)
        directory.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(directory / LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    with lock_exclusively(descriptor, directory):
        try:
            if is_new:
                disk.sync(directory.parent)
            yield
        finally:
            if set(_list_names(directory)) - _SYSTEM_FILES == {LOCK}:
                disk.remove(directory / LOCK)
            if is_new:
                with suppress(OSError):
                    directory.rmdir()


def delete_unreferenced_files(directory: Path, keep: Collection[str]) -> None:
    """Delete the files that streamidx wrote and no longer needs."""
    for name in _list_index_files(directory):
        if name not in keep:
            disk.remove(directory / name)


def _is_index_directory(directory: Path) -> bool:
    # A copy may have lost the empty lock file.
    has_record = (directory / MANIFEST).exists() or (directory / JOURNAL).exists()
    return (directory / LOCK).exists() or (has_record and bool(_list_index_files(directory)))


def _list_names(directory: Path) -> list[str]:
    return os.listdir(directory)  # noqa: PTH208 (a Path for each name would slow down opening an index)


def _list_index_files(directory: Path) -> list[str]:
    return [name for name in _list_names(directory) if INDEX_FILE_NAME.match(name)]
