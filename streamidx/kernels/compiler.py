"""Compiles a kernel to object code, with numba's front end and none of the steps that kernels do not need."""

import contextlib
import ctypes
import inspect
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numba
from llvmlite import binding
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher, cpu_target
from numba.core.typed_passes import IRLegalization, NativeLowering, NopythonRewrites
from numba.core.untyped_passes import InlineClosureLikes

from streamidx.kernels.entry_point import emit_entry_point
from streamidx.kernels.lowering import KernelLowering, KernelType

_OPTIONS = {
    "nopython": True,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "no_cpython_wrapper": True,
    "_nrt": False,
}
# Kernels have no closures, no array expressions and no reference counts to release.
_UNUSED_PASSES = (InlineClosureLikes, NopythonRewrites, IRLegalization)


class _IrLibrary(JITCodeLibrary):
    """Stays one function's LLVM IR. numba would link, optimize and assemble a callee again for each caller above it."""

    def __init__(self, codegen: Any, name: str) -> None:
        super().__init__(codegen, name)
        self.called_kernels: list[KernelType] = []

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def finalize(self) -> None:
        self._finalized = True

    @property
    def codegen(self) -> Any:
        # numba looks up machine code for every function that it finishes, and there is none.
        return SimpleNamespace(set_env=lambda *_: None) if self._finalized else self._codegen

    def link_into(self, module: Any, linked: set[Any]) -> None:
        """Add this function, and each callee that is not in `linked`, to `module`."""
        module.link_in(self._final_module, preserve=True)
        for callee in self._linking_libraries:
            if callee not in linked:
                linked.add(callee)
                if isinstance(callee, _IrLibrary):
                    callee.link_into(module, linked)
                else:
                    module.link_in(callee._get_module_for_linking(), preserve=True)


class _IrCompiler(Compiler):
    def compile_extra(self, function: Callable[..., Any]) -> CompileResult:
        self.state.library = _IrLibrary(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)

    def define_pipelines(self) -> list[Any]:
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [
            (KernelLowering if step is NativeLowering else step, description)
            for step, description in pipeline.passes
            if step not in _UNUSED_PASSES
        ]
        pipeline.finalize()
        return [pipeline]


class _InlineDispatcher(CPUDispatcher):
    """numba would compile a callee again for each constant argument, which inlining propagates anyway."""

    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        return super().get_call_template(tuple(map(numba.types.unliteral, arguments)), keywords)


def _make_dispatcher(function: Callable[..., Any], decorator: str) -> Any:
    is_inline = decorator in ("inline", "macro")
    dispatcher_class = _InlineDispatcher if is_inline else CPUDispatcher
    options = _OPTIONS | {"forceinline": is_inline, "nogil": decorator == "kernel"}
    return dispatcher_class(function, targetoptions=options, pipeline_class=_IrCompiler)


def compile_kernel(function: Callable[..., Any], symbol: str) -> tuple[bytes, list[Callable[..., Any]]]:
    """Return an object file, and the kernels that it imports. Python calls it through the entry point `symbol`."""
    kernel_type = KernelType(function, symbol)
    with _enable_jit(), _cache_call_types():
        dispatcher = _make_dispatcher(function, "kernel")
        dispatcher.compile(kernel_type.sig)
        (result,) = dispatcher.overloads.values()
        library, linked = result.library, set[Any]()
        module = binding.parse_assembly(str(emit_entry_point(result, inspect.signature(function), symbol)))
        library.link_into(module, linked)
        module.get_function(result.fndesc.mangled_name).name = kernel_type.symbol
        for value in *module.functions, *module.global_variables:
            if not value.is_declaration and value.name not in (symbol, kernel_type.symbol):
                value.linkage = "internal"
        passes, builder = library._codegen._module_pass_manager()
        passes.run(module, builder)
        callees = [callee for each in (library, *linked) for callee in getattr(each, "called_kernels", ())]
        _check_imports(module, function.__name__, {callee.symbol for callee in callees})
        return library._codegen._tm.emit_object(module), [callee.function for callee in callees]


def declare_callee(function: Callable[..., Any], decorator: str) -> Any:
    """Return the numba type of a function that has the named `decorator` of `kernels.jit`."""
    if not decorator.endswith("intrinsic"):
        return numba.typeof(_retain(_make_dispatcher(function, decorator)))
    declared = numba.extending.intrinsic(prefer_literal=decorator == "literal_intrinsic")(function)
    cpu_target.typing_context.refresh()
    return cpu_target.typing_context.resolve_value_type(_retain(declared))


_retained: list[Any] = []


def _retain(callee: Any) -> Any:
    """A numba type has only a weak reference to its function."""
    _retained.append(callee)
    return callee


@contextlib.contextmanager
def _enable_jit() -> Iterator[None]:
    """Suspend NUMBA_DISABLE_JIT, which users set to debug their own code. Intrinsics cannot be interpreted."""
    with global_compiler_lock:
        was_disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, 0
        try:
            yield
        finally:
            numba.config.DISABLE_JIT = was_disabled


@contextlib.contextmanager
def _cache_call_types() -> Iterator[None]:
    """numba tries every overload of an operator again at each use, in each round of type inference."""
    context, signatures = cpu_target.typing_context, {}
    resolve = context.resolve_function_type

    def resolve_once(function: Any, arguments: Any, keywords: Any) -> Any:
        if keywords or not isinstance(function, numba.types.Function):
            return resolve(function, arguments, keywords)
        key = function, tuple(arguments)
        if key not in signatures:
            signatures[key] = resolve(function, arguments, keywords)
        return signatures[key]

    context.resolve_function_type = resolve_once
    try:
        yield
    finally:
        del context.resolve_function_type


def _check_imports(module: Any, kernel_name: str, kernel_symbols: set[str]) -> None:
    """A cached kernel is loaded without numba, so it may import only from kernels, CPython and the C library."""
    for value in *module.functions, *module.global_variables:
        is_defined = not value.is_declaration or value.name in kernel_symbols or value.name.startswith("llvm.")
        if not is_defined and not hasattr(ctypes.pythonapi, value.name):
            raise TypeError(f"kernel {kernel_name} needs {value.name}, which only numba's runtime defines")
