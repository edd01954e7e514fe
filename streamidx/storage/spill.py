"""Collections that spill to an unnamed temporary file, so that their size does not count against the memory budget."""

import itertools
import operator
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Self, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from streamidx.storage.disk import translate_os_errors

Item = TypeVar("Item")

# Items. A random access decodes a whole block, in about 0.1 ms.
_BLOCK_SIZE = 64
# A list of up to this many blocks, a few megabytes, creates no file.
_MAX_RESIDENT_BLOCKS = 64
# Hashes that are sorted at once: 16 MB.
_MAX_RUN_SIZE = 1 << 21
# The first hash of each partition but the first. With 256, one partition of the largest index takes 128 MB.
_PARTITION_STARTS = np.arange(1, 256, dtype=np.uint64) << np.uint64(56)


class _SpillFile:
    """Compressed byte strings. Threads may read concurrently."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None

    def write(self, data: bytes) -> tuple[int, int, int]:
        """Return the arguments for `read`."""
        with translate_os_errors(Path(tempfile.tempdir or "$TMPDIR")):
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed with this object)
                weakref.finalize(self, self._file.close)
            offset, compressed_size = self._file.tell(), self._file.write(pa.compress(data, "lz4"))
            self._file.flush()
        return offset, compressed_size, len(data)

    def read(self, offset: int, compressed_size: int, size: int) -> bytes:
        assert self._file is not None
        return pa.decompress(os.pread(self._file.fileno(), compressed_size, offset), size, "lz4", asbytes=True)


class SpillList(Sequence[Item]):
    """An append-only list, for access that is mostly sequential. Items that fail `can_spill` stay in memory."""

    def __init__(self, items: Iterable[Item] = (), can_spill: Callable[[Item], bool] = lambda item: True) -> None:
        self._file, self._can_spill = _SpillFile(), can_spill
        self._blocks: list[list[Item] | tuple[int, int, int]] = []
        self._tail: list[Item] = []
        self._cached_block: tuple[int, list[Item]] = (-1, [])
        self.__iadd__(items)

    def __iadd__(self, items: Iterable[Item]) -> Self:
        for item in items:
            self._tail.append(item)
            if len(self._tail) == _BLOCK_SIZE:
                block, self._tail = self._tail, []
                should_spill = len(self._blocks) >= _MAX_RESIDENT_BLOCKS and all(map(self._can_spill, block))
                self._blocks.append(self._file.write(pickle.dumps(block)) if should_spill else block)
        return self

    def __len__(self) -> int:
        return len(self._blocks) * _BLOCK_SIZE + len(self._tail)

    def __iter__(self) -> Iterator[Item]:
        return itertools.chain.from_iterable(map(self._read_block, range(len(self._blocks) + 1)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        block_index, offset = divmod(range(len(self))[index], _BLOCK_SIZE)
        return self._read_block(block_index)[offset]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and all(map(operator.eq, self, other))

    __hash__ = None  # type: ignore[assignment]

    def _read_block(self, index: int) -> list[Item]:
        block = self._blocks[index] if index < len(self._blocks) else self._tail
        if isinstance(block, list):
            return block
        cached = self._cached_block
        if cached[0] != index:
            cached = self._cached_block = index, pickle.loads(self._file.read(*block))
        return cached[1]


class DistinctCounter:
    """Counts the distinct values among uniformly distributed 64-bit hashes, partition by partition."""

    def __init__(self) -> None:
        self._file = _SpillFile()
        self._buffered: list[npt.NDArray[np.uint64]] = []
        self._buffered_count = 0
        self._runs: list[npt.NDArray[np.int64]] = []  # for each partition, its extent in the file

    def add(self, hashes: npt.NDArray[np.uint64]) -> None:
        self._buffered.append(hashes)
        self._buffered_count += len(hashes)
        if self._buffered_count >= _MAX_RUN_SIZE:
            self._runs.append(np.array([self._file.write(part.tobytes()) for part in self._partition_buffered()]))
            self._buffered, self._buffered_count = [], 0

    def count(self) -> int:
        total = 0
        for index, hashes in enumerate(self._partition_buffered()):
            if spilled := [np.frombuffer(self._file.read(*run[index].tolist()), np.uint64) for run in self._runs]:
                hashes = np.sort(np.concatenate([hashes, *spilled]))
            total += len(hashes) - int(np.count_nonzero(hashes[1:] == hashes[:-1]))
        return total

    def _partition_buffered(self) -> list[npt.NDArray[np.uint64]]:
        hashes = np.concatenate([np.empty(0, np.uint64), *self._buffered])
        hashes.sort()
        return np.split(hashes, hashes.searchsorted(_PARTITION_STARTS))
