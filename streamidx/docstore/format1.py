"""Reads the ids of a format 1 store: front-coded strings with sorted 32-bit keys, or 64-bit record numbers."""

import numpy as np

from streamidx.docstore.numbered_ids import NumberedIds
from streamidx.kernels.jit import inline
from streamidx.kernels.types import I64, U32
from streamidx.storage.array_file import MappedFile
from streamidx.storage.checksums import BlockVerifier, verified_lower_bound, verify

_ROW_MASK = 0xFFFF


def view_format1_numbers(file: MappedFile) -> NumberedIds:
    """Return the record numbers, which are stored only if they have gaps."""
    numbers = file.view("ids.numbers").view(np.uint8)
    step, width = (0, 64) if len(numbers) else (1, 0)
    return NumberedIds(numbers[:0], 1, 0, step, width, numbers)


@inline
def append_format1_matches(
    verifier: BlockVerifier, keys: U32, hash_value: int, first_row: int, rows: I64, size: int
) -> int:
    """Like `append_hash_matches`."""
    for position in range(verified_lower_bound(verifier, keys, hash_value), len(keys)):
        verify(verifier, keys, position, position + 1)
        if keys[position] > hash_value | _ROW_MASK:
            break
        if size < len(rows):
            rows[size] = first_row + (keys[position] & _ROW_MASK)
        size += 1
    return size
