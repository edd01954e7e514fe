"""Reusable buffers under a memory limit."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


class BufferPoolFullError(Exception):
    """An allocation would exceed the limit. The pool is unchanged, and earlier reservations remain valid."""


class BufferPool:
    """Named arrays that are reused between calls, since page faults on new memory cost more than the counting."""

    def __init__(self) -> None:
        self.limit: float = math.inf
        self.used_bytes = 0
        self._arrays: dict[str, NDArray[Any]] = {}
        self._reservations: dict[str, int] = {}

    def get_array(self, name: str, dtype: DTypeLike, size: int, keep_count: int = 0) -> NDArray[Any]:
        """Return the array `name`, with at least `size` items. Growing it preserves the first `keep_count` items."""
        old = self._arrays.get(name)
        if old is not None and len(old) >= size:
            return old
        item_bytes = np.dtype(dtype).itemsize
        old_size = 0 if old is None else len(old)
        # Growing by half keeps copies rare, but one array must not take all the available bytes.
        spare_bytes = min(old_size * item_bytes // 2, (self.limit - self.used_bytes - size * item_bytes) / 4)
        size = max(size, old_size + int(spare_bytes) // item_bytes)
        self._check_available(size * item_bytes)
        new = self._arrays[name] = np.empty(size, dtype)
        if old is not None:
            new[:keep_count] = old[:keep_count]
        self.used_bytes += (size - old_size) * item_bytes
        return new

    def detach_array(self, name: str) -> None:
        """Leave the array `name` to the caller, and stop accounting for it."""
        self.used_bytes -= self._arrays.pop(name).nbytes

    def reserve(self, name: str, size: int) -> None:
        """Account for `size` bytes that are allocated elsewhere, replacing the previous reservation for `name`."""
        extra_bytes = size - self._reservations.get(name, 0)
        if extra_bytes > 0:
            self._check_available(extra_bytes)
        self._reservations[name] = size
        self.used_bytes += extra_bytes

    def _check_available(self, extra_bytes: int) -> None:
        if self.used_bytes + extra_bytes > self.limit:
            raise BufferPoolFullError
