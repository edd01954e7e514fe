"""The on-disk cache of compiled kernels: one checksummed file each, named by a hash of all that it was compiled from.

numba's own cache is not used. It fails where nothing is writable, misses edits to a callee in another file, can be
left half-written by a kill, and imports the whole compiler, SciPy included, just to load machine code.
"""

import contextlib
import functools
import importlib.util
import marshal
import os
import stat
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import xxhash
from llvmlite import binding

from streamidx.kernels.loader import ObjectFiles

_DIGEST_BYTES = 16
_COMPILER_SETTINGS = ("NUMBA_BOUNDSCHECK", "NUMBA_OPT", "NUMBA_ENABLE_AVX", "NUMBA_LOOP_VECTORIZE")
_COMPILER_SOURCES = ("compiler.py", "entry_point.py", "lowering.py")


def get_cache_directory() -> Path:
    return Path(os.environ.get("STREAMIDX_CACHE_DIR") or platformdirs.user_cache_dir("streamidx"))


def get_cache_path(function: Callable[..., Any]) -> Path:
    key = xxhash.xxh3_128_hexdigest(_hash_toolchain() + _hash_definition(function))
    return get_cache_directory() / f"{function.__name__}-{key}.kernel"


def prepare_cache() -> bool:
    """Create the cache's directory, and return whether it is writable."""
    directory = get_cache_directory()
    with contextlib.suppress(OSError):
        directory.mkdir(mode=0o755, parents=True, exist_ok=True)
    return os.access(directory, os.W_OK)


def read_kernel(path: Path) -> ObjectFiles | None:
    """Return the object files, or None unless the file is intact and trusted."""
    try:
        # O_NONBLOCK, because opening a named pipe would wait for a writer.
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            if not _is_trusted(os.fstat(file.fileno())):
                return None
            content = file.read()
    except OSError:
        return None
    digest, body = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return marshal.loads(body) if _compute_checksum(path, body) == digest else None


def write_kernel(path: Path, object_files: ObjectFiles) -> None:
    import tempfile

    body = marshal.dumps(object_files)
    # Without a writable cache, kernels are compiled in each run.
    with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        try:
            file.write(_compute_checksum(path, body) + body)
            file.flush()
            # Readable by all, so that a cache that root fills in a container image serves every user.
            os.fchmod(file.fileno(), 0o644)
            Path(file.name).replace(path)
        finally:
            Path(file.name).unlink(missing_ok=True)


def _is_trusted(status: os.stat_result) -> bool:
    """Whether only this user or root can have written the file."""
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISREG(status.st_mode) and status.st_uid in (os.geteuid(), 0) and not is_shared


def _compute_checksum(path: Path, body: bytes) -> bytes:
    """It covers the name, so that one kernel's file, renamed or linked, is not loaded as another's."""
    return xxhash.xxh3_128_digest(path.name.encode() + body)


@functools.cache
def _hash_toolchain() -> bytes:
    """Hash the compiler, its settings and its target. numba's version is read as a file, to avoid importing it."""
    numba_spec = importlib.util.find_spec("numba")
    assert numba_spec is not None and numba_spec.origin is not None
    sources = [Path(numba_spec.origin).with_name("_version.py"), *map(Path(__file__).with_name, _COMPILER_SOURCES)]
    settings = [os.environ.get(name) for name in _COMPILER_SETTINGS]
    target = (
        binding.get_process_triple(),
        os.environ.get("NUMBA_CPU_NAME", binding.get_host_cpu_name()),
        os.environ.get("NUMBA_CPU_FEATURES", binding.get_host_cpu_features().flatten()),
    )
    return xxhash.xxh3_128_digest(_describe([sys.version, settings, target, *map(Path.read_bytes, sources)]))


_definition_hashes: dict[Any, bytes] = {}
# By id, with the object, so that the id is not reused.
_descriptions: dict[int, tuple[Any, bytes]] = {}


def _hash_definition(definition: Any) -> bytes:
    """Hash a function or class with the callees, record types and constants that it refers to, in any module."""
    if definition not in _definition_hashes:
        _definition_hashes[definition] = b""  # for a recursive reference
        annotations = getattr(definition, "__annotations__", {})
        parts = [f"{definition.__module__}.{definition.__qualname__}{list(annotations)}", *annotations.values()]
        if isinstance(definition, types.FunctionType):
            parts += _iter_code_parts(definition.__code__, definition.__globals__)
            parts += [definition.__defaults__, *(cell.cell_contents for cell in definition.__closure__ or ())]
        elif not issubclass(definition, tuple | Exception):  # a code generator, whose methods an intrinsic calls
            parts += [value for value in vars(definition).values() if isinstance(value, types.FunctionType)]
        _definition_hashes[definition] = xxhash.xxh3_128_digest(_describe(parts))
    return _definition_hashes[definition]


def _iter_code_parts(code: types.CodeType, namespace: dict[str, Any]) -> Iterator[Any]:
    constants = [None if isinstance(constant, types.CodeType) else constant for constant in code.co_consts]
    yield code.co_code + repr((code.co_names, constants)).encode()
    yield from [namespace[name] for name in code.co_names if name in namespace]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iter_code_parts(constant, namespace)


def _describe(value: Any) -> bytes:
    if isinstance(value, (tuple, list)):
        return b"(%s)" % b",".join(map(_describe, value))
    if isinstance(value, bytes):
        return value
    if value is None or isinstance(value, (str, int, float)):
        return repr(value).encode()
    if id(value) not in _descriptions:
        _descriptions[id(value)] = value, _describe_object(value)
    return _descriptions[id(value)][1]


def _describe_object(value: Any) -> bytes:
    if isinstance(value, np.ndarray):
        return value.dtype.str.encode() + value.tobytes()
    if isinstance(value, types.ModuleType):
        if value.__name__.startswith("streamidx"):
            raise TypeError(f"a kernel must import names from {value.__name__}, not the module itself")
        return value.__name__.encode()
    if hasattr(value, "__metadata__"):  # `Annotated`, whose metadata does not reach the compiler
        return _describe(value.__origin__)
    # Callees and kernels wrap a plain function.
    definition = getattr(value, "__wrapped__", value)
    if isinstance(definition, types.FunctionType | type) and not definition.__module__.startswith(("num", "builtins")):
        return _hash_definition(definition) + getattr(value, "decorator", "").encode()
    # A default repr holds an address, which differs in every process.
    return repr(value).partition(" at 0x")[0].encode()
