"""Generates the CPython function that checks a kernel's arguments, releases the GIL and calls it.

numba's own wrapper needs numba's C helpers at run time, and does not check an array's type.
"""

import inspect
import pickle
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.compiler import CompileResult
from numba.np.numpy_support import as_dtype

from streamidx.kernels.lowering import emit_array

_BYTE, _INT, _WORD = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_POINTER = _BYTE.as_pointer()
# PyArrayObject and PyArray_Descr, as NumPy 2's ABI fixes them, up to the last field that is read.
_OBJECT_HEADER = ir.ArrayType(_BYTE, object.__basicsize__)
_DTYPE = ir.LiteralStructType([_OBJECT_HEADER, _POINTER, _BYTE, _INT, _WORD, _WORD])
_ARRAY = ir.LiteralStructType(
    [_OBJECT_HEADER, _POINTER, _INT, _WORD.as_pointer(), _POINTER, _POINTER, _DTYPE.as_pointer(), _INT]
)
_KIND, _ITEM_SIZE = 2, 5
_DATA, _NDIM, _SHAPE, _DESCRIPTOR, _FLAGS = 1, 2, 3, 6, 7
_C_CONTIGUOUS = 1


def emit_entry_point(kernel: CompileResult, signature: inspect.Signature, symbol: str) -> ir.Module:
    """Return a module that defines `symbol(self, arguments)`. `self` is `numpy.ndarray` and a function that raises."""
    context, description = kernel.target_context, kernel.fndesc
    module = context.create_module(symbol)
    function = ir.Function(module, ir.FunctionType(_POINTER, [_POINTER] * 2), symbol)
    builder = ir.IRBuilder(function.append_basic_block())
    python = context.get_python_api(builder)
    array_class, raise_error = (python.tuple_getitem(function.args[0], index) for index in range(2))

    unboxer = _Unboxer(context, builder, array_class, raise_error)
    unboxer.begin_argument(f"{description.qualname} takes {len(signature.parameters)} arguments")
    items, values = unboxer.unpack_tuple(function.args[1], len(signature.parameters)), []
    for item, name, numba_type in zip(items, signature.parameters, kernel.signature.args, strict=True):
        unboxer.begin_argument(f"argument {name} of {description.qualname} does not match its annotation")
        values.append(unboxer.unbox(item, numba_type))

    thread_state = python.save_thread()
    status, result = context.call_conv.call_function(
        builder,
        context.declare_function(module, description),
        description.restype,
        description.argtypes,
        values,
        attrs=("noinline",),
    )
    python.restore_thread(thread_state)
    with cgutils.if_unlikely(builder, status.is_error):
        data, size = (_load_field(builder, status.excinfoptr, index) for index in range(2))
        _emit_raise(python, raise_error, data, builder.sext(size, python.py_ssize_t))
    builder.ret(python.from_native_value(description.restype, result))
    return module


class _Unboxer:
    """Emits the conversion of Python objects to a kernel's values. A mismatch returns with a TypeError."""

    def __init__(self, context: Any, builder: Any, array_class: Any, raise_error: Any) -> None:
        self._context, self._builder, self._array_class, self._raise_error = context, builder, array_class, raise_error
        self._python = context.get_python_api(builder)
        self._is_array = _emit_array_test(builder.module)

    def begin_argument(self, message: str) -> None:
        self._mismatch = self._builder.append_basic_block()
        with self._builder.goto_block(self._mismatch):
            pickled = pickle.dumps((TypeError, (message,), None))
            data = self._context.insert_const_bytes(self._builder.module, pickled)
            self._python.err_clear()
            _emit_raise(self._python, self._raise_error, data, self._python.py_ssize_t(len(pickled)))

    def unpack_tuple(self, value: Any, size: int) -> list[Any]:
        self._require(self._builder.icmp_signed("==", self._python.tuple_size(value), self._python.py_ssize_t(size)))
        return [self._python.tuple_getitem(value, index) for index in range(size)]

    def unbox(self, value: Any, numba_type: Any) -> Any:
        if isinstance(numba_type, types.BaseTuple):
            fields = map(self.unbox, self.unpack_tuple(value, len(numba_type)), numba_type)
            return self._context.make_tuple(self._builder, numba_type, list(fields))
        if isinstance(numba_type, types.Array):
            return self._unbox_array(value, numba_type)
        scalar = self._python.to_native_value(numba_type, value)
        self._require(self._builder.not_(scalar.is_error))
        return scalar.value

    def _unbox_array(self, value: Any, array_type: Any) -> Any:
        builder, dtype = self._builder, as_dtype(array_type.dtype)
        item_size = _WORD(dtype.itemsize)
        self._require(builder.call(self._is_array, [value, self._array_class, _BYTE(ord(dtype.kind)), item_size]))
        fields = builder.bitcast(value, _ARRAY.as_pointer())
        length = builder.load(_load_field(builder, fields, _SHAPE))
        return emit_array(self._context, builder, array_type, _load_field(builder, fields, _DATA), length)

    def _require(self, condition: Any) -> None:
        following = self._builder.append_basic_block()
        self._builder.cbranch(condition, following, self._mismatch)
        self._builder.position_at_end(following)


def _emit_array_test(module: ir.Module) -> ir.Function:
    """Define a function that tests for a contiguous, one-dimensional array of a given kind and item size."""
    function = ir.Function(module, ir.FunctionType(cgutils.bool_t, [_POINTER, _POINTER, _BYTE, _WORD]), "is_array")
    function.attributes.add("noinline")
    value, array_class, kind, item_size = function.args
    builder = ir.IRBuilder(function.append_basic_block())
    is_instance = cgutils.get_or_insert_function(module, ir.FunctionType(_INT, [_POINTER] * 2), "PyObject_IsInstance")
    with builder.if_then(builder.icmp_signed("!=", builder.call(is_instance, [value, array_class]), _INT(1))):
        builder.ret(cgutils.false_bit)
    array = builder.bitcast(value, _ARRAY.as_pointer())
    dtype = _load_field(builder, array, _DESCRIPTOR)
    is_match = cgutils.true_bit
    for actual, expected in (
        (_load_field(builder, array, _NDIM), _INT(1)),
        (builder.and_(_load_field(builder, array, _FLAGS), _INT(_C_CONTIGUOUS)), _INT(_C_CONTIGUOUS)),
        (_load_field(builder, dtype, _KIND), kind),
        (_load_field(builder, dtype, _ITEM_SIZE), item_size),
    ):
        is_match = builder.and_(is_match, builder.icmp_unsigned("==", actual, expected))
    builder.ret(is_match)
    return function


def _emit_raise(python: Any, raise_error: Any, data: Any, size: Any) -> None:
    """Return from the entry point with the error whose pickle is at `data`."""
    pickled = python.bytes_from_string_and_size(data, size)
    failure = python.call_function_objargs(raise_error, [pickled])
    python.decref(pickled)
    python.builder.ret(failure)


def _load_field(builder: Any, pointer: Any, index: int) -> Any:
    return builder.load(cgutils.gep_inbounds(builder, pointer, 0, index))
