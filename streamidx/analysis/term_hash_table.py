"""A hash table that interns byte strings: each distinct string gets the next id, in order of first occurrence."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from streamidx.analysis.buffer_pool import BufferPool
from streamidx.kernels.intrinsics import compare_32_bytes, load_word, multiply_fold, prefetch, select, trailing_zeros
from streamidx.kernels.jit import inline, kernel
from streamidx.kernels.strings import PADDING, copy_bytes, measure_common_prefix
from streamidx.kernels.types import I64, U8, U32, int64, uint64

# A sentinel token ends each row in every stage. Its byte is invalid in UTF-8, and its id is always 0.
ROW_END = 0
ROW_END_BYTE = 0xFF
TABLE_FULL = -1
# Separates strings that are passed to or from Python in one buffer. Also invalid in UTF-8.
_SEPARATOR_BYTE = 0xFE
_SEPARATOR = bytes([_SEPARATOR_BYTE])

# Strings that are looked up together, one for each bit of a mask.
_BATCH_SIZE = 64
_MIN_SLOTS = 256
_SEEDS = (uint64(0x9E3779B97F4A7C15), uint64(0xD6E8FEB86659FD93))
_PREFIX_MASKS = np.array([(1 << 8 * min(max(n, 0), 8)) - 1 for n in range(-8, 17)], np.uint64)


class HashTableArrays(NamedTuple):
    """Linear probing, at most half full.

    A slot is 0 if empty. Otherwise it is a hash code whose low bits, which gave its index, are replaced by a string id.
    """

    slots: U32
    offsets: I64  # string i is data[offsets[i]:offsets[i + 1]]
    data: U8
    size: I64  # one item: the number of strings
    candidates: U32  # scratch for one batch


class Spans(NamedTuple):
    """Strings that may overlap. At least PADDING bytes follow the last one."""

    data: U8
    starts: I64
    ends: I64


@inline
def hash_bytes(data: U8, start: int, length: int) -> int:
    """Return a 32-bit hash that is never 0."""
    state = _SEEDS[1] + uint64(length)
    while length > 16:
        state = multiply_fold(load_word(data, start) ^ _SEEDS[0], load_word(data, start + 8) ^ state)
        start += 16
        length -= 16
    low = load_word(data, start) & _PREFIX_MASKS[uint64(length + 8)]
    high = load_word(data, start + 8) & _PREFIX_MASKS[uint64(length)]
    return int64(multiply_fold(low ^ _SEEDS[0], high ^ state) * _SEEDS[0] >> 32) | 1 << 31


@inline
def find_or_add(table: HashTableArrays, data: U8, start: int, length: int, hash_code: int) -> int:
    """Return the string's id, inserting it if it is new, or TABLE_FULL."""
    slots, offsets, stored, size, _ = table
    mask = len(slots) - 1
    slot_index = hash_code & mask
    while slots[uint64(slot_index)]:
        string_id = int64(slots[uint64(slot_index)]) ^ hash_code & ~mask
        if string_id <= mask:
            offset = offsets[uint64(string_id)]
            if offsets[uint64(string_id + 1)] - offset == length:
                prefix_length = trailing_zeros(compare_32_bytes(data, start, stored, offset) | 1 << 32)
                if prefix_length >= length or measure_common_prefix(data, start, stored, offset, length) == length:
                    return string_id
        slot_index = (slot_index + 1) & mask
    string_id = size[0]
    offset = offsets[uint64(string_id)]
    if 2 * string_id > mask or offset + length + PADDING > len(stored):
        return TABLE_FULL
    copy_bytes(data, start, length, stored, offset)
    offsets[uint64(string_id + 1)] = offset + length
    slots[uint64(slot_index)] = hash_code & ~mask | string_id
    size[0] = string_id + 1
    return string_id


@inline
def _probe_candidate(slots: U32, hash_code: int) -> int:
    """Return the id in the first two probed slots that has the high bits of `hash_code`, else ROW_END."""
    mask = len(slots) - 1
    home_slot, next_slot = int64(slots[uint64(hash_code & mask)]), int64(slots[uint64(hash_code + 1 & mask)])
    string_id = min(home_slot ^ hash_code & ~mask, next_slot ^ hash_code & ~mask)
    return select(string_id <= mask, string_id, ROW_END)


@kernel
def intern_spans(table: HashTableArrays, spans: Spans, first: int, last: int, ids: U32) -> int:
    """Write the ids of spans[first:last] to `ids`. Return how many were written before the table became full.

    A lookup is three dependent cache misses: slot, offset, bytes. Each step runs over a whole batch in a branchless
    loop, so that the misses overlap. Strings that this does not find fall back to `find_or_add`.
    """
    slots, offsets, stored, _, candidates = table
    data, starts, ends = spans.data, spans.starts[first:last], spans.ends[first:last]
    for batch in range(0, last - first, _BATCH_SIZE):
        base, size = uint64(batch), uint64(min(_BATCH_SIZE, last - first - batch))
        # Hashing runs one batch ahead, since the slots are the furthest from the cache.
        for i in range(uint64(batch + _BATCH_SIZE if batch else 0), uint64(min(batch + 2 * _BATCH_SIZE, last - first))):
            ids[i] = hash_bytes(data, starts[i], ends[i] - starts[i])
            prefetch(slots, ids[i] & (len(slots) - 1))
        for i in range(size):
            candidates[i] = _probe_candidate(slots, int64(ids[base + i]))
            prefetch(offsets, candidates[i])
        for i in range(size):
            prefetch(stored, offsets[candidates[i]])
        miss_mask = 0
        for i in range(size):
            candidate, start, length = int64(candidates[i]), starts[base + i], ends[base + i] - starts[base + i]
            prefix_length = trailing_zeros(compare_32_bytes(data, start, stored, offsets[uint64(candidate)]) | 1 << 32)
            stored_length = offsets[uint64(candidate + 1)] - offsets[uint64(candidate)]
            is_match = (stored_length == length) & (prefix_length >= length)
            ids[base + i] = select(is_match, candidate, ids[base + i])
            miss_mask |= int64(not is_match) << int64(i)
        while miss_mask:
            offset = batch + trailing_zeros(miss_mask)
            string_id = find_or_add(table, data, starts[offset], ends[offset] - starts[offset], int64(ids[offset]))
            if string_id == TABLE_FULL:
                return offset
            ids[offset] = string_id
            miss_mask &= miss_mask - 1
    return last - first


@kernel
def _rehash(table: HashTableArrays, size: int) -> None:
    """Truncate the table to its first `size` strings, and rebuild the slots."""
    slots, offsets, data, _, _ = table
    for slot_index in range(len(slots)):
        slots[slot_index] = 0
    offsets[0], offsets[1], data[0], table.size[0] = 0, 1, ROW_END_BYTE, size
    for string_id in range(size):
        hash_code = hash_bytes(data, offsets[string_id], offsets[string_id + 1] - offsets[string_id])
        slot_index = hash_code & (len(slots) - 1)
        while slots[slot_index]:
            slot_index = (slot_index + 1) & (len(slots) - 1)
        slots[slot_index] = hash_code & -len(slots) | string_id


@kernel
def _measure_joined(table: HashTableArrays, ids: U32) -> int:
    size = len(ids)
    for string_id in ids:
        size += table.offsets[string_id + 1] - table.offsets[string_id]
    return size


@kernel
def _join_strings(table: HashTableArrays, ids: U32, joined: U8) -> int:
    filled = 0
    for string_id in ids:
        start, end = table.offsets[string_id], table.offsets[string_id + 1]
        copy_bytes(table.data, start, end - start, joined, filled)
        filled += end - start + 1
        joined[filled - 1] = _SEPARATOR_BYTE
    return filled


def encode_utf8(text: str) -> bytes:
    """A lone surrogate becomes a question mark."""
    return text.encode("utf-8", "replace")


def make_spans(strings: Iterable[bytes]) -> Spans:
    data = np.frombuffer(_SEPARATOR.join([*strings, bytes(PADDING)]), np.uint8)
    ends = np.flatnonzero(data == _SEPARATOR_BYTE)
    starts = np.zeros_like(ends)
    starts[1:] = ends[:-1] + 1
    return Spans(data, starts, ends)


class TermHashTable:
    """Owns HashTableArrays, and grows them within a buffer pool."""

    def __init__(self, pool: BufferPool, name: str) -> None:
        self._pool, self._name = pool, name
        empty_arrays = np.empty(0, np.uint32), np.empty(0, np.int64), np.empty(0, np.uint8)
        self.table = HashTableArrays(*empty_arrays, np.zeros(1, np.int64), np.empty(_BATCH_SIZE, np.uint32))
        self.clear()

    def __len__(self) -> int:
        return self.table.size.item()

    def measure_bytes(self, ids: U32) -> int:
        return _measure_joined(self.table, ids)

    @property
    def total_bytes(self) -> int:
        return self.table.offsets.item(self.table.size.item())

    def clear(self, expected_count: int = 0) -> None:
        slots = max(_MIN_SLOTS, 2 << expected_count.bit_length())
        if slots != len(self.table.slots):
            self._resize(slots, 4 * slots, 0, 0)
        _rehash(self.table, 1)

    def ensure_capacity(self, length: int) -> None:
        """Ensure capacity for one more string of `length` bytes."""
        size, used_bytes, slots = len(self), self.total_bytes, len(self.table.slots)
        is_full = 2 * size >= slots
        self._resize(2 * slots if is_full else slots, used_bytes + length + PADDING, size + 1, used_bytes)
        if is_full:
            _rehash(self.table, size)

    def intern_into(self, spans: Spans, count: int, ids: U32) -> U32:
        """Intern the first `count` spans, and return the prefix of `ids` that holds their ids."""
        interned = 0
        while (interned := interned + intern_spans(self.table, spans, interned, count, ids[interned:])) < count:
            self.ensure_capacity(int(spans.ends[interned] - spans.starts[interned]))
        return ids[:count]

    def get_bytes(self, ids: U32) -> list[bytes]:
        joined = np.empty(_measure_joined(self.table, ids) + PADDING, np.uint8)
        return joined[: _join_strings(self.table, ids, joined)].tobytes().split(_SEPARATOR)[:-1]

    def get_strings(self, ids: U32) -> list[str]:
        return list(map(bytes.decode, self.get_bytes(ids)))

    def intern(self, spans: Spans) -> U32:
        return self.intern_into(spans, len(spans.starts), np.empty(len(spans.starts), np.uint32))

    def _resize(self, slots: int, total_bytes: int, kept_offsets: int, kept_bytes: int) -> None:
        # The table is replaced after each step, so that an outgrown array is freed before the next one is made.
        get_array, name = self._pool.get_array, self._name
        self.table = self.table._replace(data=get_array(f"{name} data", np.uint8, total_bytes, kept_bytes))
        self.table = self.table._replace(offsets=get_array(f"{name} offsets", np.int64, slots // 2 + 1, kept_offsets))
        self.table = self.table._replace(slots=get_array(f"{name} slots", np.uint32, slots)[:slots])
