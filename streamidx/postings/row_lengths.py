"""Each row's token count before pruning, in the postings file: u16, unless a row of the shard is too long for that."""

from typing import Any, NamedTuple, cast

import numpy as np

from streamidx.kernels.jit import inline
from streamidx.kernels.record_table import Words
from streamidx.kernels.types import I64, U16, U32, int64
from streamidx.storage.array_file import MappedFile


class RowLengths(NamedTuple):
    """One of the arrays is empty."""

    narrow: U16
    wide: U32


def encode_lengths(lengths: I64) -> Any:
    return lengths.astype(np.uint16 if lengths.max(initial=0) < 1 << 16 else np.uint32)


def locate_lengths(file: MappedFile) -> RowLengths:
    lengths, empty = file.locate("postings.lengths"), cast(Any, Words((0, 0)))
    return RowLengths(lengths, empty) if file.get_dtype("postings.lengths") == np.uint16 else RowLengths(empty, lengths)


def decode_lengths(file: MappedFile) -> I64:
    return file.read("postings.lengths").astype(np.int64)


def read_length(file: MappedFile, row: int) -> int:
    return int(file.verify(file.view("postings.lengths")[row : row + 1])[0])


@inline
def get_length(lengths: RowLengths, row: int) -> int:
    return int64(lengths.wide[row] if len(lengths.wide) else lengths.narrow[row])
