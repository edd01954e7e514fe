"""The write-ahead log of an unfinished operation. An entry is written only once the files that it names are durable."""

import functools
import logging
import operator
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import msgspec
import xxhash

from streamidx.storage import disk
from streamidx.storage.directory import Directory
from streamidx.storage.files import FileRef, Record, iter_file_refs, replace_file
from streamidx.storage.index_directory import JOURNAL

log = logging.getLogger(__name__)

# Entries and deletions queued for the journal's thread. A crash loses them, but the queue fills only on a slow disk.
_MAX_PENDING_STEPS = 32


class JournalEntry(Record, frozen=True, tag=True):
    """Each direct subclass is an entry type, tagged with its class name."""

    records_work: ClassVar[bool] = False  # whether a journal with such an entry is worth resuming
    is_derived: ClassVar[bool] = False  # whether it is dropped, and recomputed, when an intermediate file is corrupt


class OperationStarted(JournalEntry, frozen=True):
    operation: str
    base_digest: str  # of the manifest that it started from
    identity_digest: str  # of everything else that invalidates its results when changed
    options: dict[str, Any]  # reported by `info`


class TaskCompleted(JournalEntry, frozen=True):
    records_work = is_derived = True

    task_type: str
    task_digest: str
    result: msgspec.Raw
    files: tuple[FileRef, ...]


Entry = TypeVar("Entry", bound=JournalEntry)


class Journal:
    def __init__(self, directory: Directory, committed_names: Collection[str] = ()) -> None:
        """`committed_names` are the files of the index itself: entries may name them, but they are never deleted."""
        self._directory, self._path, self._committed_names = directory, directory.path / JOURNAL, committed_names
        self.entries = _read_entries(self._path)
        # Another operation's entries. The file keeps them until this operation records its first entry.
        self.superseded_entries: list[JournalEntry] = []
        self._executor = ThreadPoolExecutor(1, "streamidx-journal")
        self._queue: deque[JournalEntry | list[FileRef]] = deque()  # entries to write, and files to delete
        self._pending_steps: deque[Future[None]] = deque()

    def get_entries(self, entry_type: type[Entry]) -> list[Entry]:
        return [entry for entry in self.entries if isinstance(entry, entry_type)]

    def find_entry(self, entry_type: type[Entry]) -> Entry | None:
        return next(iter(self.get_entries(entry_type)), None)

    def record(self, entry: JournalEntry) -> None:
        """Append an entry. It is synced in the background; `flush` waits for that."""
        if superseded := self.superseded_entries:
            operation = next(entry.operation for entry in superseded if isinstance(entry, OperationStarted))
            log.info("Dropping the work of an unfinished %s, which is of no use to this run.", operation)
            self.superseded_entries = []
            self.rewrite(self.entries)
            self.schedule_deletion(iter_file_refs(superseded))
        self.entries.append(entry)
        self._enqueue(entry)

    def schedule_deletion(self, files: Iterable[FileRef]) -> None:
        """Delete intermediate files, once all the entries recorded so far are durable."""
        if uncommitted := [file for file in files if file.name not in self._committed_names]:
            self._enqueue(uncommitted)

    def flush(self) -> None:
        while self._pending_steps:
            self._pending_steps.popleft().result()

    def rewrite(self, entries: Sequence[JournalEntry]) -> None:
        """Keep only `entries`, whose files must already be durable. This also drops a torn last line."""
        self.flush()
        if not self.superseded_entries:
            replace_file(self._path, b"".join(map(_encode_line, entries)))
        self.entries = list(entries)

    def discard(self) -> None:
        self.flush()
        disk.remove(self._path)
        self.entries = []

    def close(self) -> None:
        self._executor.shutdown()

    def _enqueue(self, step: JournalEntry | list[FileRef]) -> None:
        pending = self._pending_steps
        previous = pending[-1] if pending else None

        def run_step() -> None:
            if previous:
                previous.result()  # A failure propagates to every step queued after it.
            self._drain_queue()

        self._queue.append(step)
        pending.append(self._executor.submit(run_step))
        while pending and (len(pending) > _MAX_PENDING_STEPS or pending[0].done()):
            pending.popleft().result()

    def _drain_queue(self) -> None:
        """Group commit: the entries that queued up during one sync share the next."""
        steps = [self._queue.popleft() for _ in range(len(self._queue))]
        if entries := [step for step in steps if isinstance(step, JournalEntry)]:
            self._directory.sync(iter_file_refs(entries))
            disk.append(self._path, map(_encode_line, entries))
            disk.sync(self._path)
        for file in iter_file_refs([step for step in steps if isinstance(step, list)]):
            self._directory.delete(file)


def _encode_line(entry: JournalEntry) -> bytes:
    encoded = msgspec.json.encode(entry)
    return b"%s %s\n" % (xxhash.xxh3_64_hexdigest(encoded).encode(), encoded)


def _read_entries(path: Path) -> list[JournalEntry]:
    """Return the entries before the first line that is torn or corrupt."""
    entry_types: list[Any] = JournalEntry.__subclasses__()
    decoder, entries = msgspec.json.Decoder(functools.reduce(operator.or_, entry_types)), []
    with (
        suppress(FileNotFoundError, NotADirectoryError, msgspec.DecodeError, UnicodeDecodeError),
        path.open("rb") as lines,
    ):
        for line in lines:
            entry = decoder.decode(line.partition(b" ")[2])
            if _encode_line(entry) != line:
                break
            entries.append(entry)
    return entries
