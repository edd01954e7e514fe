"""Runs tasks in a locked directory and journals their results, so that an interrupted operation can resume."""

import logging
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import msgspec

from streamidx import __version__
from streamidx.errors import DamagedIndexError, InputError, StorageError, StreamidxError, WorkerError
from streamidx.execution.executors import open_workers
from streamidx.execution.journal import Journal, JournalEntry, OperationStarted, TaskCompleted
from streamidx.execution.progress import ProgressCallback, ProgressUpdate, resolve_progress
from streamidx.execution.scheduler import AnyTask, Scheduler, Task, Workers
from streamidx.options import Running
from streamidx.storage.directory import Directory
from streamidx.storage.files import FileRef, iter_file_refs
from streamidx.storage.index_directory import delete_unreferenced_files, lock_directory
from streamidx.storage.manifest import compute_digest

log = logging.getLogger(__name__)

Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)


class JournaledTask(Task, Protocol[Result_co]):
    """A Record, which a resumed run recognizes by its fields. The return annotation of `run` decodes its result."""

    def run(self, directory: Directory) -> Result_co: ...


class TaskRunner:
    """A context manager. `base` is the committed record that the operation starts from, whose files are kept."""

    def __init__(
        self, directory: Directory, workers: Workers, progress: ProgressCallback | None, base: Any = None
    ) -> None:
        self.directory, self.plan, self.base = directory, workers.plan, base
        self.progress = resolve_progress(progress)
        self.journal = Journal(directory, collect_file_names(base))
        self._scheduler = Scheduler(workers)
        self._names_from_previous_run = collect_file_names(self.journal.entries) - collect_file_names(base)

    def __enter__(self) -> Self:
        self._clean_up()
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        try:
            is_input_error = isinstance(error, StreamidxError) and not isinstance(error, StorageError | WorkerError)
            if is_input_error and not self._has_work():
                self._roll_back()
        finally:
            self._scheduler.stop()
            self.journal.close()

    @property
    def completed_task_count(self) -> int:
        return len(self.journal.get_entries(TaskCompleted))

    def begin(self, operation: str, identity: Any, options: dict[str, Any]) -> None:
        """Resume from the journal if it has the same `operation` and `identity`; otherwise restart."""
        digest = compute_digest([__version__, identity])
        started = OperationStarted(operation, compute_digest(self.base), digest, options)
        previous = self.journal.find_entry(OperationStarted)
        if previous is not None and (previous.operation, previous.identity_digest) == (operation, digest):
            self.retain_entries([started, *self.journal.entries[1:]])
        else:
            self.restart([started])

    def log_resumed_tasks(self) -> None:
        if count := self.completed_task_count:
            log.info("Resuming: kept the work of %s tasks.", f"{count:,}")

    def restart(self, entries: Sequence[JournalEntry]) -> None:
        """Earlier work stays on disk until there is new work to record, so that a mistyped command destroys nothing."""
        if self._has_work():
            self.journal.superseded_entries = self.journal.entries
        self.retain_entries(entries)

    def retain_entries(self, entries: Sequence[JournalEntry]) -> None:
        """Reduce the journal to `entries`, and delete the files that only the others referred to."""
        self.journal.rewrite(entries)
        self._delete_unreferenced_files()

    def execute(self, tasks: Iterable[AnyTask]) -> Iterator[tuple[AnyTask, Any]]:
        """Yield each task with its result, in order of completion, without journaling it."""
        return self._scheduler.run(self.directory, tasks)

    def run(
        self,
        stage: str,
        tasks: Sequence[JournaledTask[Result]],
        get_consumed_files: Callable[[int], Iterable[FileRef]] = lambda position: (),
    ) -> list[Result]:
        """Return the results in task order, running only the tasks that the journal lacks.

        `get_consumed_files(position)` names the intermediate files to delete once that task's result is durable.
        """
        digests = [compute_digest([type(task).__name__, task]) for task in tasks]
        completed = {entry.task_digest: entry for entry in self.journal.get_entries(TaskCompleted)}
        pending = {id(task): position for position, task in enumerate(tasks) if digests[position] not in completed}
        if pending:
            self.progress(ProgressUpdate(stage, len(tasks) - len(pending), len(tasks), "tasks"))
        for task, result in self.execute([tasks[position] for position in pending.values()]):
            position = pending.pop(id(task))
            encoded = msgspec.Raw(msgspec.json.encode(result))
            entry = TaskCompleted(type(task).__name__, digests[position], encoded, tuple(iter_file_refs(result)))
            completed[entry.task_digest] = entry
            self.journal.record(entry)
            self.journal.schedule_deletion(file for file in get_consumed_files(position) if file not in entry.files)
            self.progress(ProgressUpdate(stage, len(tasks) - len(pending), len(tasks), "tasks"))
        return [_decode_result(type(task), completed[digest]) for task, digest in zip(tasks, digests, strict=True)]

    def get_results(self, task_type: type[JournaledTask[Result]]) -> list[Result]:
        entries = self.journal.get_entries(TaskCompleted)
        return [_decode_result(task_type, entry) for entry in entries if entry.task_type == task_type.__name__]

    def retry_after_corruption(self, attempt: Callable[[], Result], can_repeat: bool = True) -> Result:
        """Call `attempt`. If a file from a previous run is corrupt, drop the derived results and call it once more."""
        try:
            return attempt()
        except DamagedIndexError as error:
            if error.path is None or error.path.name not in self._names_from_previous_run:
                raise
            self.retain_entries([entry for entry in self.journal.entries if not entry.is_derived])
            for file in self._find_corrupt_files(self.journal.entries):
                self.directory.delete(file)
            if not can_repeat:
                raise
            log.warning("%s Its work is being redone.", error)
        return attempt()

    @contextmanager
    def roll_back_on_input_error(self) -> Iterator[None]:
        """For steps whose InputError would recur on every rerun, so that the index is not left looking unfinished."""
        try:
            yield
        except InputError:
            self._roll_back()
            raise

    def _find_corrupt_files(self, record: Any) -> dict[FileRef, DamagedIndexError]:
        """Verify those of a record's files that a previous run wrote."""
        tasks = [_VerifyTask(file) for file in iter_file_refs(record) if file.name in self._names_from_previous_run]
        return {task.file: error for task, error in self.execute(tasks) if error}

    def _has_work(self) -> bool:
        return any(entry.records_work for entry in self.journal.entries)

    def _roll_back(self) -> None:
        # Files that a task wrote after the journal was deleted would look like an index that lost its manifest.
        self._scheduler.discard_results()
        self.journal.flush()
        self.journal.entries, self.journal.superseded_entries = self.journal.superseded_entries, []
        self._clean_up()

    def _clean_up(self) -> None:
        """Delete unreferenced files, and a stale journal such as a crash right after a commit leaves."""
        started = self.journal.find_entry(OperationStarted)
        if started is None or started.base_digest != compute_digest(self.base):
            self.journal.entries = []
        self._delete_unreferenced_files()
        if not self.journal.entries:
            self.journal.discard()

    def _delete_unreferenced_files(self) -> None:
        referenced = collect_file_names([self.base, self.journal.entries, self.journal.superseded_entries])
        delete_unreferenced_files(self.directory.path, referenced)


class _VerifyTask(NamedTuple):
    file: FileRef

    @property
    def memory(self) -> int:
        return self.file.size

    def run(self, directory: Directory) -> DamagedIndexError | None:
        try:
            directory.verify(self.file)
        except DamagedIndexError as error:
            return error
        return None


def collect_file_names(record: Any) -> set[str]:
    return {file.name for file in iter_file_refs(record)}


def _decode_result(task_type: type[JournaledTask[Result]], entry: TaskCompleted) -> Result:
    return msgspec.json.decode(entry.result, type=typing.get_type_hints(task_type.run)["return"])


def get_scratch_path(output_path: Path) -> Path:
    return output_path.with_name(f".{output_path.name}.streamidx-work")


@contextmanager
def open_scratch_runner(
    output_path: Path, running: Running, progress: ProgressCallback | None, reserved_bytes: int = 0
) -> Iterator[TaskRunner]:
    """For a job that writes no index. Its directory, beside the output, remains only if it holds work to resume."""
    path = get_scratch_path(output_path)
    directory = Directory(path.absolute())
    try:
        with (
            lock_directory(path),
            open_workers(running, directory, reserved_bytes) as workers,
            TaskRunner(directory, workers, progress) as runner,
        ):
            yield runner
            runner.retain_entries([])
            runner.journal.discard()
    finally:
        with suppress(OSError):
            path.rmdir()
