"""How kernels are declared.

A kernel is a plain function whose annotations are its one signature: `int`, `float`, `bool`, NumPy scalar types, the
array types of `kernels.types`, and named tuples of those. It runs without the GIL and without numba's runtime, so it
cannot allocate and never pays for reference counts: its caller passes the output arrays.

Importing numba takes longer than most commands, so nothing here imports it until a kernel has to be compiled.
"""

import logging
import typing
from collections.abc import Callable
from typing import Any, TypeVar

from streamidx.concurrency import cached_property, create_fork_safe_lock
from streamidx.kernels.cache import get_cache_path, prepare_cache, read_kernel, write_kernel
from streamidx.kernels.loader import ObjectFiles, load_object_files
from streamidx.lazy import import_lazily

Function = TypeVar("Function", bound=Callable[..., Any])

log = logging.getLogger(__name__)

_CACHED = "They are cached for later runs; `streamidx compile` compiles them all at once."
_NOT_CACHED = "To keep them for later runs, set STREAMIDX_CACHE_DIR to a directory that can be written."

_load_lock = create_fork_safe_lock()

# The Python function of each kernel in the modules imported so far.
declared_kernels: list[Callable[..., Any]] = []
# Each is called once, when a kernel is next missing from the cache.
cache_miss_hooks: list[Callable[[], None]] = []

# For the bodies of intrinsics, which run only during compilation.
ir = import_lazily("llvmlite.ir")
types = import_lazily("numba.core.types")
cgutils = import_lazily("numba.core.cgutils")
compiler = import_lazily("streamidx.kernels.compiler")
lowering = import_lazily("streamidx.kernels.lowering")


class _Kernel:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function
        self._entry_point: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any) -> Any:
        if self._entry_point is None:
            with _load_lock:
                self._entry_point = self._entry_point or load_object_files(get_object_files(self.__wrapped__))
        return self._entry_point(*arguments)

    @cached_property
    def _numba_type_(self) -> Any:
        return lowering.KernelType(self.__wrapped__, get_cache_path(self.__wrapped__).stem)


def kernel(function: Function) -> Function:
    """Compile a function on first use. Python can call it, and so can other kernels."""
    declared_kernels.append(function)
    return typing.cast(Function, _Kernel(function))


def is_cached(declared_kernel: Any) -> bool:
    return get_cache_path(declared_kernel.__wrapped__).exists()


def get_object_files(function: Callable[..., Any]) -> ObjectFiles:
    """Return a kernel's machine code, from the cache if it is there."""
    path = get_cache_path(function)
    if object_files := read_kernel(path):
        return object_files
    log.info("Compiling kernels for this machine. %s", _CACHED if prepare_cache() else _NOT_CACHED)
    if cache_miss_hooks:
        cache_miss_hooks.pop()()
        return get_object_files(function)
    code, callees = compiler.compile_kernel(function, path.stem)
    object_files = {}
    for callee in dict.fromkeys(callees):
        object_files |= get_object_files(callee)
    object_files[path.stem] = code
    write_kernel(path, object_files)
    return object_files


class _Callee:
    """A function that only kernels call. numba wraps it when it first reads one of these attributes."""

    def __init__(self, function: Callable[..., Any], decorator: str) -> None:
        self.__wrapped__ = self.py_func = function
        self.decorator = decorator
        self.targetoptions = {"inline": "always"} if decorator == "macro" else {}

    @cached_property
    def _numba_type_(self) -> Any:
        return compiler.declare_callee(self.py_func, self.decorator)


def inline(function: Function) -> Function:
    """Mark a small function that only kernels call. It is inlined into each of them."""
    return typing.cast(Function, _Callee(function, "inline"))


def subroutine(function: Function) -> Function:
    """Like `inline`, for a large function: LLVM decides whether to inline it."""
    return typing.cast(Function, _Callee(function, "subroutine"))


def macro(function: Function) -> Function:
    """Like `inline`, but expanded before compilation, so that its stack allocations are in the caller's frame."""
    return typing.cast(Function, _Callee(function, "macro"))


def intrinsic(function: Callable[..., Any]) -> Any:
    """Mark a function that takes the numba types of its arguments, and returns a signature and a code generator."""
    return _Callee(function, "intrinsic")


def literal_intrinsic(function: Callable[..., Any]) -> Any:
    """Like `intrinsic`, for one whose arguments are constants."""
    return _Callee(function, "literal_intrinsic")
