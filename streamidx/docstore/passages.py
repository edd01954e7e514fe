"""What a store records about the rows that are passages of documents."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamidx.docstore.ids import PASSAGE_NUMBERS
from streamidx.kernels.types import I64, U32, Bools
from streamidx.storage.array_file import MappedFile

_SHARED_POSITIONS = "shared_positions"


class PassageArrays(NamedTuple):
    numbers: U32  # from 0 within each document
    shared_positions: U32  # how many of each passage's last positions the next one repeats


def encode_passages(passages: PassageArrays) -> dict[str, U32 | None]:
    numbers, shared_positions = passages
    return {PASSAGE_NUMBERS: numbers, _SHARED_POSITIONS: shared_positions if shared_positions.any() else None}


def read_passages(file: MappedFile, row_count: int) -> PassageArrays:
    """An array that the store lacks is all zeros."""
    names = PASSAGE_NUMBERS, _SHARED_POSITIONS
    return PassageArrays(*(file.read(name) if name in file else np.zeros(row_count, np.uint32) for name in names))


def concatenate_passages(parts: Sequence[PassageArrays], selection: I64 | Bools) -> PassageArrays:
    return PassageArrays(*(np.concatenate(arrays)[selection] for arrays in zip(*parts, strict=True)))
