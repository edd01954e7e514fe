"""Reads a batch in small steps.

pyarrow grows a string column by doubling, so one large read copies its text twice more, to newly faulted pages.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from streamidx.kernels.sparse import compute_offsets
from streamidx.kernels.strings import get_arrow_buffers
from streamidx.kernels.types import I64
from streamidx.options import MB
from streamidx.sources.arrays import BINARIES, STRINGS

# Decoded at a time: few enough to stay in the CPU cache.
STEP_BYTES = 4 * MB
_NO_FIELDS = pa.struct([])


def can_concatenate(data_type: pa.DataType) -> bool:
    """Other types may hold a dictionary, which every step would copy."""
    return data_type in STRINGS + BINARIES or pa.types.is_primitive(data_type)


def concatenate_tables(tables: Iterable[pa.RecordBatch], schema: pa.Schema, sizes: Sequence[int]) -> pa.RecordBatch:
    """Copy each table's strings while they are in the CPU cache. `sizes` estimates the bytes of each column."""
    columns = [
        _StringBuilder(field.type, size) if field.type in STRINGS + BINARIES and size > STEP_BYTES else list[pa.Array]()
        for field, size in zip(schema, sizes, strict=True)
    ]
    for table in tables:
        for column, array in zip(columns, table.columns, strict=True):
            column.append(array)
    arrays = [pa.concat_arrays(column) if isinstance(column, list) else column.finish() for column in columns]
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


class _StringBuilder:
    def __init__(self, data_type: pa.DataType, capacity: int) -> None:
        # The allocator reuses the last batch's pages only for a buffer of the same size. Spare pages are not touched.
        capacity = 1 << (capacity - 1).bit_length()
        self._type, self._data, self._size = data_type, pa.allocate_buffer(capacity, resizable=True), 0
        self._lengths: list[I64] = []
        # Arrays without data, which carry the validity bitmaps.
        self._validity: list[pa.Array] = []

    def append(self, array: pa.Array) -> None:
        offsets, data = get_arrow_buffers(array)
        start, self._size = self._size, self._size + len(data)
        if self._size > self._data.size:
            self._data.resize(self._size * 5 // 4)
        np.frombuffer(self._data, np.uint8, len(data), start)[:] = data
        self._lengths.append(offsets[1:] - offsets[:-1])
        self._validity.append(pa.Array.from_buffers(_NO_FIELDS, len(array), array.buffers()[:1], offset=array.offset))

    def finish(self) -> pa.Array:
        is_large = self._type in (pa.large_string(), pa.large_binary())
        offsets = compute_offsets(np.concatenate(self._lengths)).astype(np.int64 if is_large else np.int32)
        validity = pa.concat_arrays(self._validity).buffers()[0]
        return pa.Array.from_buffers(self._type, len(offsets) - 1, [validity, pa.py_buffer(offsets), self._data])
