"""Many byte strings in two arrays, as kernels read them."""

import itertools
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from streamidx.kernels.intrinsics import load_word, store_word, trailing_zeros
from streamidx.kernels.jit import inline
from streamidx.kernels.types import I64, U8
from streamidx.lazy import pa

# Spare bytes after the last string, so that kernels can load and store whole words without looking for its end.
PADDING = 32


class Strings(NamedTuple):
    """String i is `data[offsets[i]:offsets[i + 1]]`. At least PADDING bytes of any value follow the last one."""

    offsets: I64
    data: U8

    @property
    def size(self) -> int:
        return len(self.offsets) - 1

    def copy_first(self, count: int) -> "Strings":
        return Strings(self.offsets[: count + 1].copy(), self.data[: self.offsets.item(count) + PADDING].copy())

    def to_bytes(self) -> list[bytes]:
        offsets = self.offsets.tolist()
        data = self.data[: offsets[-1]].tobytes()
        return [data[start:stop] for start, stop in pairwise(offsets)]

    def to_list(self) -> list[str]:
        return [value.decode() for value in self.to_bytes()]

    def to_arrow(self) -> "pa.LargeStringArray":
        return pa.LargeStringArray.from_buffers(self.size, pa.py_buffer(self.offsets), pa.py_buffer(self.data))


def allocate_strings(size: int, total_bytes: int) -> Strings:
    """Allocate strings for a kernel to fill."""
    offsets = np.empty(size + 1, np.int64)
    offsets[0] = 0
    return Strings(offsets, np.empty(total_bytes + PADDING, np.uint8))


def get_arrow_buffers(array: "pa.Array") -> tuple[I64, U8]:
    """The offsets, from 0, and the bytes of a string or binary array without nulls. The bytes are not copied."""
    if len(array) == 0:
        return np.zeros(1, np.int64), np.empty(0, np.uint8)
    _, offset_buffer, data_buffer = array.buffers()
    is_large = pa.types.is_large_string(array.type) or pa.types.is_large_binary(array.type)
    offsets = np.frombuffer(offset_buffer, np.int64 if is_large else np.int32, array.offset + len(array) + 1)
    offsets = offsets[array.offset :].astype(np.int64)
    return offsets - offsets[0], np.frombuffer(data_buffer or b"", np.uint8)[offsets[0] : offsets[-1]]


def strings_from_arrow(array: "pa.Array") -> Strings:
    offsets, data = get_arrow_buffers(array)
    return Strings(offsets, np.concatenate([data, np.zeros(PADDING, np.uint8)]))


def strings_from_bytes(values: Sequence[bytes]) -> Strings:
    offsets = np.fromiter(itertools.accumulate(map(len, values), initial=0), np.int64, len(values) + 1)
    return Strings(offsets, np.frombuffer(b"".join([*values, bytes(PADDING)]), np.uint8))


@inline
def copy_bytes(source: U8, start: int, length: int, target: U8, target_start: int) -> None:
    """Reads and overwrites up to 16 bytes too many, which the padding allows."""
    done = 0
    while True:
        store_word(target, target_start + done, load_word(source, start + done))
        store_word(target, target_start + done + 8, load_word(source, start + done + 8))
        done += 16
        if done >= length:
            break


@inline
def measure_common_prefix(a: U8, a_start: int, b: U8, b_start: int, limit: int) -> int:
    """How many of the first `limit` bytes agree."""
    for done in range(0, limit, 8):
        difference = load_word(a, a_start + done) ^ load_word(b, b_start + done)
        if difference:
            return min(done + (trailing_zeros(difference) >> 3), limit)
    return limit


@inline
def compare_bytes(a: U8, a_start: int, a_length: int, b: U8, b_start: int, b_length: int) -> int:
    """Negative, zero or positive as a sorts before, with or after b. For UTF-8 this is code-point order."""
    limit = min(a_length, b_length)
    shared = measure_common_prefix(a, a_start, b, b_start, limit)
    if shared == limit:
        return a_length - b_length
    return 1 if a[a_start + shared] > b[b_start + shared] else -1
