"""Lowers typed kernels to less LLVM IR than numba does. Printing, parsing and optimizing IR is most of a compilation.

numba passes a named tuple of arrays as hundreds of scalars, and indexes an array through a copy on the stack, for any
number of dimensions. A kernel's arrays are one-dimensional and contiguous.
"""

import typing
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.callconv import RETCODE_USEREXC
from numba.core.compiler_machinery import register_pass
from numba.core.funcdesc import ExternalFunctionDescriptor
from numba.core.lowering import Lower
from numba.core.typed_passes import NativeLowering
from numba.extending import models, register_model

_SCALARS = {int: np.int64, float: np.float64, bool: np.bool_}
_WORD = ir.IntType(64)
# Fields of numba's array structure.
_LENGTH, _DATA, _SHAPE = 2, 4, (5, 0)


def to_numba_type(hint: Any) -> Any:
    arguments = typing.get_args(hint)
    if hint is type(None):
        return types.none
    if typing.get_origin(hint) is tuple:
        return types.BaseTuple.from_types([to_numba_type(argument) for argument in arguments])
    if arguments:
        (element,) = typing.get_args(arguments[-1]) or arguments[-1:]
        return to_numba_type(element)[::1]
    if issubclass(hint, tuple):
        return types.BaseTuple.from_types([to_numba_type(h) for h in typing.get_type_hints(hint).values()], hint)
    return numba.from_dtype(np.dtype(_SCALARS.get(hint, hint)))


def get_signature(function: Callable[..., Any]) -> Any:
    *parameters, result = map(to_numba_type, typing.get_type_hints(function).values())
    return result(*parameters)


def emit_array(context: Any, builder: Any, array_type: Any, data: Any, length: Any) -> Any:
    """Return an array over `data`, a pointer of any type."""
    array, item_bytes = (
        context.get_value_type(array_type),
        context.get_abi_sizeof(context.get_data_type(array_type.dtype)),
    )
    empty = array([None, None, 0, item_bytes, None, [0], [item_bytes]])
    return _emit_view(builder, empty, builder.bitcast(data, array.elements[_DATA]), length)


def emit_fields(builder: Any, array: Any) -> tuple[Any, Any]:
    """Return an array's data pointer and length."""
    return builder.extract_value(array, _DATA), builder.extract_value(array, _SHAPE)


def _emit_view(builder: Any, array: Any, data: Any, length: Any) -> Any:
    for field, value in (_LENGTH, length), (_DATA, data), (_SHAPE, length):
        array = builder.insert_value(array, value, field)
    return array


class KernelType(types.ExternalFunction):
    """A kernel as the callee of another. The call is linked by symbol, so the callee is compiled only once."""

    def __init__(self, function: Callable[..., Any], symbol: str) -> None:
        super().__init__(f"{symbol}.native", get_signature(function))
        self.function = function


register_model(KernelType)(models.OpaqueModel)


class _Aggregate(types.Type):
    """The type of a parameter that is passed as one LLVM value, however many fields it has."""

    def __init__(self, value_type: Any) -> None:
        super().__init__(f"aggregate({value_type})")
        self.value_type = value_type

    @property
    def key(self) -> Any:
        return self.value_type


@register_model(_Aggregate)
class _AggregateModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _Aggregate) -> None:
        super().__init__(manager, numba_type, manager.lookup(numba_type.value_type).get_value_type())


def _to_aggregates(parameters: Any) -> tuple[Any, ...]:
    return tuple(_Aggregate(each) if isinstance(each, types.Array | types.BaseTuple) else each for each in parameters)


class _KernelLower(Lower):
    def init(self) -> None:
        super().init()
        # A subroutine keeps its scalar parameters, so that LLVM can drop those that it does not use.
        if self.fndesc.inline or self.flags.release_gil:
            self.fndesc.argtypes = _to_aggregates(self.fndesc.argtypes)

    def _lower_call_ExternalFunction(self, callee: KernelType, call: Any, signature: Any) -> Any:
        self.library.called_kernels.append(callee)
        arguments = self.fold_call_args(callee, signature, call.args, call.vararg, call.kws)
        description = ExternalFunctionDescriptor(callee.symbol, signature.return_type, _to_aggregates(signature.args))
        return _emit_call(self.context, self.builder, description, arguments)

    def lower_getitem(self, result_type: Any, expression: Any, array: Any, index: Any, signature: Any) -> Any:
        array_type, index_type = signature.args
        if _is_vector(array_type) and isinstance(index_type, types.Integer):
            item = self.builder.load(self._emit_item_pointer(array, index, index_type))
            item = self.context.data_model_manager[array_type.dtype].from_data(self.builder, item)
            return self.context.cast(self.builder, item, array_type.dtype, result_type)
        if _is_vector(array_type) and index_type == types.slice2_type:
            return self._emit_slice(self.loadvar(array.name), self.loadvar(index.name))
        return super().lower_getitem(result_type, expression, array, index, signature)

    def lower_setitem(self, array: Any, index: Any, value: Any, signature: Any) -> Any:
        array_type, index_type, _ = signature.args
        if not (_is_vector(array_type) and isinstance(index_type, types.Integer)):
            return super().lower_setitem(array, index, value, signature)
        item = self.context.get_value_as_data(self.builder, array_type.dtype, self._cast_var(value, array_type.dtype))
        return self.builder.store(item, self._emit_item_pointer(array, index, index_type))

    def _emit_item_pointer(self, array_variable: Any, index_variable: Any, index_type: Any) -> Any:
        data, length = emit_fields(self.builder, self.loadvar(array_variable.name))
        index = self._cast_var(index_variable, types.intp if index_type.signed else types.uintp)
        if index_type.signed:
            index = self._emit_wraparound(index, length)
        if self.context.enable_boundscheck:
            cgutils.do_boundscheck(self.context, self.builder, index, length, 0)
        return self.builder.gep(data, [index])

    def _emit_slice(self, array: Any, bounds: Any) -> Any:
        builder, (data, length) = self.builder, emit_fields(self.builder, array)
        start, stop = (self._emit_wraparound(builder.extract_value(bounds, field), length) for field in range(2))
        start = self._emit_clamp(start, _WORD(0), length)
        stop = self._emit_clamp(stop, start, length)
        return _emit_view(builder, array, builder.gep(data, [start]), builder.sub(stop, start))

    def _emit_wraparound(self, index: Any, length: Any) -> Any:
        builder = self.builder
        return builder.select(builder.icmp_signed("<", index, _WORD(0)), builder.add(index, length), index)

    def _emit_clamp(self, value: Any, low: Any, high: Any) -> Any:
        builder = self.builder
        value = builder.select(builder.icmp_signed("<", value, low), low, value)
        return builder.select(builder.icmp_signed(">", value, high), high, value)


def _emit_call(context: Any, builder: Any, callee: Any, arguments: Any) -> Any:
    """Kernels catch nothing, so the callee writes an error straight to the caller's caller."""
    function, error_pointer = context.declare_function(builder.module, callee), builder.function.args[1]
    result_pointer = cgutils.alloca_once(builder, function.args[0].type.pointee)
    arguments = context.get_arg_packer(callee.argtypes).as_arguments(builder, arguments)
    status = builder.call(function, [result_pointer, error_pointer, *arguments])
    with cgutils.if_unlikely(builder, builder.icmp_signed(">=", status, RETCODE_USEREXC)):
        builder.ret(status)
    return context.get_returned_value(builder, callee.restype, builder.load(result_pointer))


def _is_vector(numba_type: Any) -> bool:
    return isinstance(numba_type, types.Array) and (numba_type.ndim, numba_type.layout) == (1, "C")


@register_pass(mutates_CFG=True, analysis_only=False)
class KernelLowering(NativeLowering):
    _name = "streamidx_lowering"
    lowering_class = _KernelLower

    def run_pass(self, state: Any) -> bool:
        """Also replace how numba calls the function."""
        super().run_pass(state)
        library, description, key = state.library, state.cr.fndesc, state.cr.cfunc

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            context.add_linking_libs([library])
            return _emit_call(context, builder, description, arguments)

        state.targetctx.remove_user_function(key)
        state.targetctx.insert_func_defn([(emit, key, state.args)])
        return True
