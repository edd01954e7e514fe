"""Submits tasks to workers, with no more in flight than the workers and the memory budget allow."""

import math
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple, Protocol, TypeVar

from streamidx.execution.memory import MemoryPlan, release_freed_memory
from streamidx.storage.directory import Directory

# How long Ctrl-C waits for the tasks in flight. Most take less, unless they are compiling.
_STOP_TIMEOUT_SECONDS = 0.7
# Interval without a finished task after which the workers are checked for liveness.
_POLL_INTERVAL_SECONDS = 2.0
# Target duration of a remote batch. Each submission costs milliseconds, so short tasks are batched.
_BATCH_SECONDS = 0.5
# Batches shrink towards the end of a stage, so that the workers finish together.
_MIN_BATCHES_PER_WORKER = 4


class Task(Protocol):
    """Idempotent: it only reads files and creates new ones, so it may be run again, or twice at once."""

    @property
    def memory(self) -> int:
        """Peak bytes while it runs."""

    def run(self, directory: Directory) -> Any: ...


AnyTask = TypeVar("AnyTask", bound=Task)


class Workers(Protocol):
    """An executor with its admission policy."""

    plan: MemoryPlan

    def has_capacity(self, task: Task, task_sizes: Collection[int]) -> bool:
        """`task_sizes` has the size that `submit` returned for each task in flight."""

    def submit(self, task: Task, directory: Directory) -> tuple[Future[Any], int]:
        """Return the future, and the bytes that this process holds until the task is done."""

    def get_result(self, future: Future[Any]) -> Any: ...

    def check_alive(self) -> None: ...


class _TaskBatch(NamedTuple):
    tasks: Sequence[Any]
    plan: MemoryPlan

    @property
    def memory(self) -> int:
        return int(max(task.memory for task in self.tasks))

    def run(self, directory: Directory) -> tuple[list[Any], float]:
        start_time = time.perf_counter()
        return [run_task(task, directory, self.plan) for task in self.tasks], time.perf_counter() - start_time


class Scheduler:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._in_flight: dict[Future[Any], tuple[int, Any]] = {}
        self._in_flight_bytes: dict[Future[Any], int] = {}

    def run(self, directory: Directory, tasks: Iterable[AnyTask]) -> Iterator[tuple[AnyTask, Any]]:
        """Yield each task with its result as it finishes.

        After a failure the tasks in flight are still finished and yielded, so that their work is kept. Then the
        failure of the earliest task is raised, so that the error does not depend on timing. The tasks of a batch fail
        together.
        """
        if self._workers.plan.limits.remote_thread_count and isinstance(tasks, Sequence):
            return self._run_batched(directory, tasks)
        return self._run_individually(directory, tasks)

    def _run_batched(self, directory: Directory, tasks: Sequence[AnyTask]) -> Iterator[tuple[AnyTask, Any]]:
        plan, target_size = self._workers.plan, 1

        def iter_batches() -> Iterator[_TaskBatch]:
            start = 0
            while remaining_count := len(tasks) - start:
                size = max(
                    1, min(target_size, remaining_count // (_MIN_BATCHES_PER_WORKER * plan.limits.remote_thread_count))
                )
                yield _TaskBatch(tasks[start : start + size], plan)
                start += size

        for batch, (results, seconds) in self._run_individually(directory, iter_batches()):
            target_size = min(int(len(results) * _BATCH_SECONDS / seconds), 2 * len(results))
            yield from zip(batch.tasks, results, strict=True)

    def _run_individually(self, directory: Directory, tasks: Iterable[AnyTask]) -> Iterator[tuple[AnyTask, Any]]:
        self._in_flight, self._in_flight_bytes = {}, {}
        failures: dict[float, BaseException] = {}
        try:
            for position, task in enumerate(tasks):
                while self._in_flight and not self._workers.has_capacity(task, self._in_flight_bytes.values()):
                    yield from self._collect_finished(failures)
                if failures:
                    break
                future, task_bytes = self._workers.submit(task, directory)
                self._in_flight[future], self._in_flight_bytes[future] = (position, task), task_bytes
                del task  # It may carry data, which must not outlive it while the next one is read.
                yield from self._collect_finished(failures, timeout=0)
        except Exception as failure:
            failures[math.inf] = failure
        while self._in_flight:
            yield from self._collect_finished(failures)
        if failures:
            raise failures[min(failures)]

    def discard_results(self) -> None:
        """Wait for the tasks in flight of an iteration that its caller left early."""
        while self._in_flight:
            list(self._collect_finished({}))

    def stop(self) -> None:
        """Cancel queued tasks. One that outlasts the wait leaves only files that the next run deletes."""
        wait([future for future in self._in_flight if not future.cancel()], _STOP_TIMEOUT_SECONDS)

    def _collect_finished(
        self, failures: dict[float, BaseException], timeout: float = _POLL_INTERVAL_SECONDS
    ) -> Iterator[Any]:
        done = wait(self._in_flight, timeout, FIRST_COMPLETED).done
        if timeout and not done:
            self._workers.check_alive()
        for future in done:
            position, task = self._in_flight.pop(future)
            del self._in_flight_bytes[future]
            try:
                result = self._workers.get_result(future)
            except Exception as failure:
                failures[position] = failure
            else:
                yield task, result


def run_task(task: Task, directory: Directory, plan: MemoryPlan) -> Any:
    if task.memory > plan.task_bytes // plan.worker_count:
        release_freed_memory()
    try:
        return task.run(directory)
    finally:
        if not plan.can_retain_freed_memory(task.memory):
            release_freed_memory()
