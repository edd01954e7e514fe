"""Block checksums, verified on first read, so that corruption is an error without a query reading the whole file.

Verifying also controls what is read from disk. A page fault would read the device's whole read-ahead, often 512 KB, so
a block's pages are requested with MADV_WILLNEED before they are touched. Sequential reads are left to read-ahead. To
overlap many reads, call `fetch` without waiting on all of the ranges, and `verify` afterwards.
"""

import mmap
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from streamidx.errors import DamagedIndexError
from streamidx.kernels.intrinsics import get_address, load_word, rotate_left
from streamidx.kernels.jit import cgutils, inline, intrinsic, ir, kernel, subroutine, types
from streamidx.kernels.loader import KernelError
from streamidx.kernels.types import U8, U64, int64, uint64
from streamidx.storage.files import make_corruption_error

# A page, which is the least that can be read. Its checksum adds 0.2% to a file.
BLOCK_BITS = 12
BLOCK_BYTES = 1 << BLOCK_BITS
FORMAT_1_BLOCK_BITS = 14

# Bytes. A longer range is a scan, and so is a read that follows 8 verified blocks.
_MAX_RANDOM_READ = 1 << 19
# Bytes after a range that word and vector loads may touch.
_OVERREAD = 64
_PAGE_BYTES, _MADV_WILLNEED = mmap.PAGESIZE, mmap.MADV_WILLNEED

_UNVERIFIED, _VALID, _REQUESTED, _CORRUPT, _REPORTED = range(5)
_EIGHT_VALID = uint64(0x0101010101010101 * _VALID)
_PRIME_1 = uint64(0x9E3779B185EBCA87)
_PRIME_2 = uint64(0xC2B2AE3D27D4EB4F)
_PRIME_3 = uint64(0x165667B19E3779F9)
_PRIME_4 = uint64(0x85EBCA77C2B2AE63)


class BlockVerifier(NamedTuple):
    """What a kernel needs to verify any byte range of one mapped file."""

    data: U8
    checksums: U64
    states: U8  # for each block
    block_bits: int = BLOCK_BITS


def make_verifier(directory: Path, name: str, data: U8, checksums: U64, block_bits: int) -> BlockVerifier:
    states = np.zeros(len(checksums), np.uint8)
    _block_states[directory, name, block_bits, id(states)] = states
    return BlockVerifier(data, checksums, states, block_bits)


_block_states: weakref.WeakValueDictionary[tuple[Path, str, int, int], U8] = weakref.WeakValueDictionary()


class _ChecksumError(KernelError):
    """A kernel cannot raise with arguments, so it marks the block, and `translate` looks for the mark."""

    def translate(self) -> DamagedIndexError:
        # If two threads fail on one block, the second finds it marked as reported.
        for state in (_CORRUPT, _REPORTED):
            for reference in _block_states.valuerefs():
                if (states := reference()) is not None and len(blocks := np.flatnonzero(states == state)):
                    states[blocks[0]] = _REPORTED
                    directory, name, block_bits, _ = reference.key
                    problem = f"the block at byte {blocks[0] << block_bits} fails its checksum"
                    return make_corruption_error(directory / name, problem)
        return DamagedIndexError("The index is damaged. `streamidx check` names the files.")


@inline
def verify(verifier: BlockVerifier, array: Any, start: int, stop: int) -> None:
    """Call before trusting `array[start:stop]`, where the array lies in the verifier's file."""
    fetch(verifier, array, start, stop, np.bool_(True))  # type: ignore[arg-type]


@inline
def fetch(verifier: BlockVerifier, array: Any, start: int, stop: int, may_wait: bool) -> bool:
    """Return whether `array[start:stop]` is verified. If it is not yet, verify it, or else only start reading it."""
    origin = get_address(verifier.data, 0)
    first, last = get_address(array, start) - origin, get_address(array, stop) - origin - 1
    for block in range(first >> verifier.block_bits, (last >> verifier.block_bits) + 1):
        if verifier.states[uint64(block)] != _VALID:
            _fetch_blocks(verifier, block, last, may_wait)
            return may_wait
    return True


@inline
def request_span(verifier: BlockVerifier, first: Any, last: Any) -> None:
    """Start reading from the start of one array of the file to the end of a later one, in a single request."""
    origin = get_address(verifier.data, 0)
    fetch(verifier, verifier.data, get_address(first, 0) - origin, get_address(last, len(last)) - origin, False)


@subroutine
def verified_lower_bound(verifier: BlockVerifier, values: Any, target: int) -> int:
    """Return the first position in a sorted array whose value is at least `target`. Verify only what is read."""
    low, high = int64(0), len(values)
    while low < high:
        middle = (low + high) >> 1
        verify(verifier, values, middle, middle + 1)
        if values[middle] < target:
            low = middle + 1
        else:
            high = middle
    return low


@subroutine
def _fetch_blocks(verifier: BlockVerifier, first_block: int, last_byte: int, may_wait: bool) -> None:
    data, checksums, states, block_bits = verifier
    start, stop_block = first_block << block_bits, (last_byte >> block_bits) + 1
    is_sequential = first_block >= 8 and load_word(states, first_block - 8) == _EIGHT_VALID
    is_scan = may_wait and (is_sequential or last_byte - start > _MAX_RANDOM_READ)
    is_new = False
    for block in range(first_block, stop_block):
        if states[block] == _UNVERIFIED:
            is_new, states[block] = True, _REQUESTED
    if is_new and not is_scan:
        address = get_address(data, start) & -_PAGE_BYTES
        stop = min(max(stop_block << block_bits, last_byte + _OVERREAD), len(data))
        _advise_will_need(address, get_address(data, stop) - address)
    for block in range(first_block, stop_block if may_wait else 0):
        if states[block] != _VALID:
            if _compute_checksum(data, block, block_bits) != checksums[block]:
                states[block] = _CORRUPT
                raise _ChecksumError
            states[block] = _VALID


@intrinsic
def _advise_will_need(_: Any, address: Any, size: Any) -> Any:
    """Call madvise, which starts reading the pages and does not wait for them."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        integer, word = ir.IntType(32), ir.IntType(64)
        declared = ir.FunctionType(integer, [word, word, integer])
        function = cgutils.get_or_insert_function(builder.module, declared, "madvise")
        builder.call(function, [*arguments, integer(_MADV_WILLNEED)])

    return types.void(types.int64, types.int64), emit


@kernel
def verify_bytes(verifier: BlockVerifier, view: U8) -> None:
    verify(verifier, view, int64(0), len(view))


@kernel
def compute_checksums(data: U8, checksums: U64) -> None:
    for block in range(len(checksums)):
        checksums[block] = _compute_checksum(data, block, int64(BLOCK_BITS))


@subroutine
def _compute_checksum(data: U8, block: int, block_bits: int) -> np.uint64:
    """XXH64 with seed 0, for a length that is a multiple of 32. Written out because kernels must be able to call it."""
    start = block << block_bits
    stop = min((block + 1) << block_bits, len(data))
    a, b, c, d = _PRIME_1 + _PRIME_2, _PRIME_2, uint64(0), uint64(0) - _PRIME_1
    for offset in range(start, stop, 32):
        a = _mix_lane(a, load_word(data, offset))
        b = _mix_lane(b, load_word(data, offset + 8))
        c = _mix_lane(c, load_word(data, offset + 16))
        d = _mix_lane(d, load_word(data, offset + 24))
    state = rotate_left(a, 1) + rotate_left(b, 7) + rotate_left(c, 12) + rotate_left(d, 18)
    for lane in (a, b, c, d):
        state = (state ^ _mix_lane(uint64(0), lane)) * _PRIME_1 + _PRIME_4
    state += uint64(stop - start)
    state = (state ^ state >> uint64(33)) * _PRIME_2
    state = (state ^ state >> uint64(29)) * _PRIME_3
    return state ^ state >> uint64(32)


@inline
def _mix_lane(lane: np.uint64, word: np.uint64) -> np.uint64:
    return rotate_left(lane + word * _PRIME_2, 31) * _PRIME_1
