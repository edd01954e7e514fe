"""Every system call that changes an index directory, in one place so that tests can fail each in turn."""

import errno
import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from streamidx.errors import StorageError


@contextmanager
def translate_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            problem = "the disk is full. Free some space, then run the same command again to resume"
        else:
            problem = error.strerror or str(error)
        raise StorageError(f"Cannot write {path}: {problem}.") from error


def append(path: Path, buffers: Iterable[Any]) -> None:
    """Add bytes to the end of a file, which is created if need be."""
    with translate_os_errors(path):
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o666)
        try:
            for buffer in buffers:
                unwritten = memoryview(buffer)
                while unwritten:
                    unwritten = unwritten[os.write(descriptor, unwritten) :]
        finally:
            os.close(descriptor)


def sync(path: Path) -> None:
    """Make a file's content, or a directory's list of names, survive a power cut."""
    with translate_os_errors(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            _sync_descriptor(descriptor)
        finally:
            os.close(descriptor)


def _sync_descriptor(descriptor: int) -> None:
    """On macOS, fsync leaves the data in the drive's cache, and only F_FULLFSYNC flushes that."""
    if command := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(descriptor, command)
            return
        except OSError as error:
            # Network file systems do not implement it. Any other error means that the data is not durable.
            if error.errno not in (errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY):
                raise
    os.fsync(descriptor)


def rename(source: Path, target: Path) -> None:
    with translate_os_errors(target):
        source.replace(target)


def remove(path: Path) -> None:
    with translate_os_errors(path):
        path.unlink(missing_ok=True)
