"""The input weights, which become the vectors: in memory if they fit, and otherwise paged from a temporary file.

Any word may be drawn as a negative, so all output weights stay in memory. A block reads only the input rows of its own
words. Paging copies rows exactly, so the budget changes no bit of the result.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from io import BufferedRandom
from pathlib import Path
from typing import cast

import numpy as np

from streamidx.analysis import GAP
from streamidx.kernels.alignment import allocate_aligned
from streamidx.kernels.types import F32, I32, I64
from streamidx.options import MB
from streamidx.storage.disk import translate_os_errors
from streamidx.word_vectors.sgd import Block

# float32 values that are initialized, saved or restored at once.
CHUNK_VALUES = 4 * MB


class InputMatrix:
    """Holds every row in memory. Offsets and sizes count float32 values, with the rows in word order."""

    def __init__(self, word_count: int, stride: int, slot_count: int) -> None:
        self.size, self.stride = word_count * stride, stride
        self.rows = allocate_aligned(slot_count * stride)
        self.slots: I32 = np.arange(word_count, dtype=np.int32)  # each word's row in `rows`, or -1

    def load_block(self, block: Block, wait_until_idle: Callable[[], None]) -> None:
        """Give each word of `block` a slot. `wait_until_idle` is called before any slot is reused."""

    def write_chunks(self, chunks: Iterable[F32]) -> None:
        """Overwrite the matrix from its start, before any block is loaded."""
        start = 0
        for chunk in chunks:
            self.rows[start : start + len(chunk)] = chunk
            start += len(chunk)

    def iter_chunks(self, chunk_size: int) -> Iterator[F32]:
        """No thread may be training."""
        return (self.rows[start : start + chunk_size] for start in range(0, self.size, chunk_size))


class PagedInputMatrix(InputMatrix):
    """Fills its slots in order. When they run out, it writes all of them back to the file and starts again."""

    def __init__(self, word_count: int, stride: int, slot_count: int, file: BufferedRandom) -> None:
        super().__init__(word_count, stride, slot_count)
        self._file = file
        self._slot_words, self._used_count = np.empty(slot_count, np.int64), 0
        self.slots.fill(-1)

    def load_block(self, block: Block, wait_until_idle: Callable[[], None]) -> None:
        words = block.word_indices[block.tokens[block.tokens != GAP]]
        words = words[words >= 0]
        missing = np.unique(words[self.slots[words] < 0])
        if self._used_count + len(missing) > len(self._slot_words):
            wait_until_idle()
            self._write_back()
            self._used_count, missing = 0, np.unique(words)
            self.slots.fill(-1)
        start, stop = self._used_count, self._used_count + len(missing)
        self._slot_words[start:stop], self.slots[missing] = missing, np.arange(start, stop)
        self._transfer_rows(self._file.readinto, start, stop)
        # Set last, so that the checkpoint after an interrupt writes back no unread slot.
        self._used_count = stop

    def write_chunks(self, chunks: Iterable[F32]) -> None:
        self._file.seek(0)
        self._file.writelines(chunk.data for chunk in chunks)

    def iter_chunks(self, chunk_size: int) -> Iterator[F32]:
        self._write_back()
        self._file.seek(0)
        for start in range(0, self.size, chunk_size):
            self._file.readinto((chunk := np.empty(min(chunk_size, self.size - start), np.float32)).data)
            yield chunk

    def _write_back(self) -> None:
        self._transfer_rows(self._file.write, 0, self._used_count)

    def _transfer_rows(self, transfer: Callable[[memoryview], int], start: int, stop: int) -> None:
        """Read or write the slots from `start` up to `stop`, with one call for each run of consecutive words."""
        words, rows = self._slot_words[start:stop], self.rows[start * self.stride :].data
        run_starts: I64 = np.flatnonzero(np.diff(words, prepend=-2, append=-2) != 1)
        file_offsets, bounds = words[run_starts[:-1]] * self.stride * rows.itemsize, run_starts * self.stride
        for file_offset, run_start, run_stop in zip(file_offsets.data, bounds[:-1].data, bounds[1:].data, strict=True):
            self._file.seek(file_offset)
            transfer(rows[run_start:run_stop])


@contextmanager
def open_input_matrix(word_count: int, stride: int, slot_count: int, directory: Path) -> Iterator[InputMatrix]:
    """`slot_count` is the number of rows that fit in memory: at least the distinct words of any block."""
    if slot_count >= word_count:
        yield InputMatrix(word_count, stride, word_count)
        return
    # A buffered file completes partial reads and writes. The smallest buffer copies no more than is asked for.
    with translate_os_errors(directory), tempfile.TemporaryFile(buffering=2, dir=directory) as file:
        yield PagedInputMatrix(word_count, stride, slot_count, cast(BufferedRandom, file))
