"""Divides the memory budget among workers."""

import ctypes
import math
import resource
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import pyarrow as pa

from streamidx.errors import LimitError
from streamidx.options import MB, Running, count_usable_cores
from streamidx.postings.encoding import MAX_ROWS
from streamidx.sources import ReadLimits

# The interpreter, the libraries, the compiler on a first run, and what the allocators keep after it is freed.
RESERVED_BYTES = 270 * MB
# Bytes. With less, a worker's chunks are so small that one worker fewer is faster.
MIN_WORKER_BYTES = 110 * MB
# Bytes. A batch of about this size fills a shard, so its postings and positions are written only once.
_MAX_BATCH_BYTES = 56 * MB
# Bytes. The limit for an input that is small or of unknown size, which larger batches might leave to one worker.
_DEFAULT_BATCH_BYTES = 20 * MB
_MIN_BATCHES_PER_WORKER = 3
# A split holds the buffer that it reads from and up to two batches, and these bytes for pages and offsets.
_BATCHES_PER_SPLIT, _SPLIT_OVERHEAD_BYTES = 3, 20 * MB
_MAX_COUNTING_BYTES = 160 * MB
# Freed memory that the allocators may keep for the next task, which avoids page faults.
_RETAINED_BYTES = 100 * MB


class MemoryPlan(NamedTuple):
    worker_count: int
    task_bytes: int  # for all the tasks in flight together
    counting_bytes: int  # for one task's hash tables
    limits: ReadLimits

    def compute_read_limits(self, source_bytes: int | None) -> ReadLimits:
        """Return `limits`, with larger batches if the input and each worker's share of memory are large enough."""
        limits, thread_count = self.limits, self.limits.remote_thread_count or self.worker_count
        max_bytes = min((source_bytes or 0) // (_MIN_BATCHES_PER_WORKER * thread_count), _MAX_BATCH_BYTES)
        # A task whose split needs all of these bytes counts with a sixth less memory.
        split_bytes = self.task_bytes // self.worker_count - estimate_peak_bytes(self.counting_bytes * 5 // 6)
        batch_bytes = min((split_bytes - _SPLIT_OVERHEAD_BYTES) // _BATCHES_PER_SPLIT, max_bytes)
        # An error that suggests a larger budget must allow for the larger batches that it would give.
        growth_bytes = (_BATCHES_PER_SPLIT + 1) * max(max_bytes - _DEFAULT_BATCH_BYTES, 0)
        return limits._replace(
            batch_bytes=max(batch_bytes, limits.batch_bytes), other_memory=limits.other_memory + growth_bytes
        )

    def can_retain_freed_memory(self, task_memory: int) -> bool:
        """Whether the budget has a margin for it, by the task's estimate or by this process's actual peak."""
        if task_memory + _RETAINED_BYTES <= self.task_bytes // self.worker_count:
            return True
        return _measure_peak_bytes() + self.worker_count * _RETAINED_BYTES <= RESERVED_BYTES + self.task_bytes


def plan_memory(running: Running, reserved_bytes: int = 0) -> MemoryPlan:
    """`reserved_bytes` is what the operation itself holds throughout."""
    task_bytes = running.memory - RESERVED_BYTES - reserved_bytes
    worker_count = max(1, min(running.workers or count_usable_cores(), task_bytes // MIN_WORKER_BYTES))
    worker_bytes = task_bytes // worker_count
    limits = ReadLimits(
        batch_rows=MAX_ROWS,
        batch_bytes=min(worker_bytes // 14, _DEFAULT_BATCH_BYTES, _MAX_BATCH_BYTES),
        record_bytes=min(task_bytes // 8, 1024 * MB),
        split_memory=task_bytes - 48 * MB,
        other_memory=running.memory - task_bytes + 48 * MB,
    )
    return MemoryPlan(worker_count, task_bytes, min(worker_bytes * 2 // 5, _MAX_COUNTING_BYTES), limits)


def estimate_peak_bytes(counting_bytes: int) -> int:
    """Add the bytes for writing the counts to files while the hash tables are still held."""
    return counting_bytes * 3 // 2


def _measure_peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def release_freed_memory() -> None:
    """Allocators keep freed memory for reuse, where it counts as resident and is no use to another allocator."""
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it, and only glibc needs it
        trim(0)


def format_memory_flag(size: int) -> str:
    """Return the --memory flag that leaves `size` bytes for tasks."""
    return f"--memory {64 * math.ceil((size + RESERVED_BYTES) / (64 * MB))}MB"


def check_task_budget(running: Running, tasks: Iterable[Any], operation: str) -> None:
    """Refuse a stage whose largest task does not fit in the budget."""
    check_budget(running, max((task.memory for task in tasks), default=0), operation)


def check_budget(running: Running, size: int, operation: str) -> None:
    if size > running.memory - RESERVED_BYTES:
        raise LimitError(f"{operation} needs {format_memory_flag(size)}.")
