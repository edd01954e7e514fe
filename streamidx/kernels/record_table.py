"""Lists of named tuples of arrays for kernels, so that one call can visit every file of an index."""

import ctypes
import functools
import typing
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from streamidx.concurrency import create_fork_safe_lock
from streamidx.kernels.jit import cgutils, intrinsic, lowering, types
from streamidx.kernels.types import I64

# Held only to store a record that is already open.
_store_lock = create_fork_safe_lock()


class Words(list[int]):
    """Stands for a field of a record, as the table stores it: each number, and each array's address and length."""

    owner: object  # keeps the arrays alive


class RecordTable:
    """`table` holds the numbers and the arrays' addresses and lengths. It is valid for as long as this object lives."""

    def __init__(self, records: Sequence[tuple[Any, ...]]) -> None:
        self.records = records
        self.table: I64 = np.array(_append_words(records, []), np.int64)

    def __reduce__(self) -> NoReturn:
        raise TypeError("addresses mean nothing in another process")


class LazyRecordTable(RecordTable):
    """A table with a record for each source, which `open_record` makes on demand. Kernels may read only loaded ones."""

    def __init__(self, record_class: type, sources: Sequence[Any], open_record: Callable[[Any], Any]) -> None:
        self._sources, self._open_record = sources, open_record
        self._loaded: dict[int, Any] = {}
        self._rows = np.zeros((len(sources), _count_record_words(record_class)), np.int64)
        self.table, self.is_complete = self._rows.ravel(), not sources
        # Replaced and never changed, so that a running kernel cannot see the flag of a record that is half written.
        self.is_loaded = np.zeros(len(sources), np.bool_)

    def get(self, position: int) -> Any:
        """Threads may open a record at once, and all get the one that was stored first."""
        if not self.is_loaded[position]:
            record = self._loaded.setdefault(position, self._open_record(self._sources[position]))
            with _store_lock:
                self._rows[position] = _append_words(record, [])
                self.is_loaded = self.is_loaded | (np.arange(len(self._sources)) == position)
                self.is_complete = np.count_nonzero(self.is_loaded) == len(self._sources)
        return self._loaded[position]

    def load(self, positions: I64, prefetch: Callable[[Any], None]) -> None:
        """`prefetch` is first called on the source of each missing record, so that their reads overlap."""
        missing = [
            position for position in np.bincount(positions).nonzero()[0].tolist() if not self.is_loaded[position]
        ]
        for position in missing:
            prefetch(self._sources[position])
        for position in missing:
            self.get(position)


def make_empty_words(record_class: type) -> Any:
    """Stands for a record whose numbers are 0 and whose arrays are empty."""
    return Words([0] * _count_record_words(record_class))


def _append_words(values: Sequence[Any], words: list[int]) -> list[int]:
    for value in values:
        if isinstance(value, Words):
            words += value
        elif isinstance(value, np.ndarray):
            # An array's data pointer follows its object header. `ctypes.data` takes five times as long to read it.
            words += ctypes.c_ssize_t.from_address(id(value) + object.__basicsize__).value, len(value)
        elif isinstance(value, tuple):
            _append_words(value, words)
        else:
            words.append(value)
    return words


@functools.cache
def _count_record_words(record_class: type) -> int:
    return sum(
        2 if typing.get_args(hint) else _count_record_words(hint) if issubclass(hint, tuple) else 1
        for hint in typing.get_type_hints(record_class).values()
    )


@intrinsic
def get_record(_: Any, table: Any, position: Any, record_class: Any) -> Any:
    """In a kernel, the record at a position of a RecordTable. Its fields are arrays, ints, bools and such records."""
    record_type = lowering.to_numba_type(record_class.instance_class)
    width = _count_record_words(record_class.instance_class)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def make_constant(value: int) -> Any:
            return context.get_constant(types.intp, value)

        table_data, _ = lowering.emit_fields(builder, arguments[0])
        first = builder.gep(table_data, [builder.mul(arguments[1], make_constant(width))])
        words = (builder.load(builder.gep(first, [make_constant(i)])) for i in range(width))

        def build_value(numba_type: Any) -> Any:
            if isinstance(numba_type, types.BaseTuple):
                return context.make_tuple(builder, numba_type, [build_value(field) for field in numba_type])
            if isinstance(numba_type, types.Boolean):
                return builder.icmp_unsigned("!=", next(words), make_constant(0))
            if not isinstance(numba_type, types.Array):
                return next(words)
            data = builder.inttoptr(next(words), cgutils.voidptr_t)
            return lowering.emit_array(context, builder, numba_type, data, next(words))

        return build_value(record_type)

    return record_type(table, types.intp, record_class), emit
