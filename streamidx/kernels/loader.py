"""Links a kernel's object code into this process, with llvmlite alone."""

import ctypes
import functools
import pickle
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import numpy as np
from llvmlite import binding

# By the symbol of each entry point: the machine code of the kernels that a kernel calls, and last its own.
ObjectFiles: TypeAlias = dict[str, bytes]

_METH_VARARGS = 1


class KernelError(Exception):
    """The base of what kernels raise. It cannot carry arguments, so its caller gets the result of `translate`."""

    def translate(self) -> Exception:
        raise NotImplementedError


class _MethodDefinition(ctypes.Structure):
    """CPython's PyMethodDef."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_make_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
# By symbol. A built-in function only points to its definition, which must outlive it.
_definitions: dict[str, _MethodDefinition] = {}


def load_object_files(object_files: ObjectFiles) -> Callable[..., Any]:
    """Return the last file's entry point as a built-in function. `kernels/entry_point.py` generates it."""
    engine = _get_engine()
    for symbol, code in object_files.items():
        if symbol not in _definitions:
            engine.add_object_file(binding.ObjectFileRef.from_data(code))
            engine.finalize_object()
            address = engine.get_function_address(symbol)
            _definitions[symbol] = _MethodDefinition(symbol.encode(), address, _METH_VARARGS)
    return _make_builtin(ctypes.addressof(_definitions[symbol]), (np.ndarray, _raise_pickled_error), None)


@functools.cache
def _get_engine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(jit=True)
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine)


def _raise_pickled_error(pickled: bytes) -> NoReturn:
    """numba compiles a `raise` to a constant: the pickled class, arguments and source location."""
    error_class, arguments, _ = pickle.loads(pickled)
    error = error_class(*arguments or ())
    raise error.translate() if isinstance(error, KernelError) else error
