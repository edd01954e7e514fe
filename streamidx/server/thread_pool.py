"""Runs blocking functions for an event loop. `run_in_executor` does too, but takes as long as a search for it."""

import asyncio
import contextlib
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

Result = TypeVar("Result")
# A future with the function and arguments that give its result. None stops a thread.
_Tasks: TypeAlias = queue.SimpleQueue[tuple[asyncio.Future[Any], Callable[..., Any], tuple[Any, ...]] | None]


class ThreadPool:
    """Threads start as they are needed, and end with the pool. They are daemons, so that no query delays an exit."""

    def __init__(self, max_threads: int) -> None:
        self.pending_count = 0  # running or queued; changed only on the event loop
        self._max_threads, self._thread_count = max_threads, 0
        self._tasks: _Tasks = queue.SimpleQueue()

    async def run_task(self, function: Callable[..., Result], *arguments: Any) -> Result:
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        if self._thread_count < min(self.pending_count + 1, self._max_threads):
            threading.Thread(target=_run_tasks, args=(self._tasks,), name="streamidx-server", daemon=True).start()
            weakref.finalize(self, self._tasks.put, None)
            self._thread_count += 1
        self.pending_count += 1
        self._tasks.put((future, function, arguments))
        try:
            return await future
        finally:
            self.pending_count -= 1


def _run_tasks(tasks: _Tasks) -> None:
    while task := tasks.get():
        _run_task(*task)
        del task  # It may refer to the pool's owner.


def _run_task(future: asyncio.Future[Any], function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    try:
        outcome = future.set_result, function(*arguments)
    except Exception as error:
        outcome = future.set_exception, error
    with contextlib.suppress(RuntimeError):  # The loop has closed.
        future.get_loop().call_soon_threadsafe(_resolve_future, future, *outcome)


def _resolve_future(future: asyncio.Future[Any], set_outcome: Callable[[Any], None], outcome: Any) -> None:
    if not future.cancelled():
        set_outcome(outcome)
