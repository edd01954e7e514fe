"""Compiles kernels into the cache ahead of their use, in several processes."""

import gc
import importlib
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from streamidx.errors import OptionError, WorkerError
from streamidx.execution.progress import ProgressCallback, ProgressUpdate, resolve_progress
from streamidx.kernels.cache import get_cache_directory, prepare_cache
from streamidx.kernels.jit import declared_kernels, get_object_files
from streamidx.options import MB, Running, count_usable_cores

_ROOT = Path(__file__).parent
# Peak resident bytes of a process that compiles the largest package, and of the process that waits for it.
_WORKER_BYTES, _DRIVER_BYTES = 400 * MB, 100 * MB
_SAMPLE = "id,title,text\nd1,First,One row\nd2,Second,Another row in 日本語\n"
# The modules whose kernels a `search` command calls and a build does not.
_SEARCH_MODULES = [
    *(f"streamidx.search.{name}" for name in ("maxscore", "schedule", "queries", "scorer", "explain", "highlighter")),
    "streamidx.vocabulary.reader",
    "streamidx.vocabulary.term_list",
    "streamidx.docstore.texts",
]


def compile_kernels(running: Running, progress: ProgressCallback | None) -> Path:
    """Return the cache's directory."""
    if running.scheduler or running.executor:
        raise OptionError("Kernels are compiled for this machine, without --scheduler. Run this on each worker's host.")
    directory, report = get_cache_directory(), resolve_progress(progress)
    if not prepare_cache():
        raise OptionError(f"{directory} cannot be written. Set STREAMIDX_CACHE_DIR to a directory that can.")
    packages = _group_kernel_modules()
    with ThreadPoolExecutor(_count_processes(running)) as pool:
        report(ProgressUpdate("Compiling", 0, len(packages), "packages"))
        for done, _ in enumerate(pool.map(_run_compiler, packages), 1):
            report(ProgressUpdate("Compiling", done, len(packages), "packages"))
    return directory


def compile_first_run(running: Running) -> None:
    """Compile the kernels of a plain build and of a search side by side, if `running` allows two processes.

    Under a smaller budget only the build's are compiled, so that what the compiler retains is not in the build's peak.
    """
    is_parallel = _count_processes(running) >= 2
    if not (is_parallel or running.memory < _DRIVER_BYTES + 2 * _WORKER_BYTES) or not prepare_cache():
        return
    if getattr(sys, "frozen", False) or not shutil.which(sys.executable or ""):  # There is no interpreter to start.
        return
    with tempfile.TemporaryDirectory() as directory:
        sample = Path(directory, "sample.csv")
        sample.write_text(_SAMPLE, encoding="utf-8")
        # With one worker and the default budget, this build compiles in its own process.
        build = ["streamidx", "build", str(sample), "-o", f"{directory}/index", "--workers", "1"]
        # Whatever these fail to compile is compiled on first use, which reports the error.
        commands = [build, [__name__, *_SEARCH_MODULES]] if is_parallel else [build]
        processes = [_start_module(command, subprocess.DEVNULL) for command in commands]
        try:
            for process in processes:
                process.wait()
        finally:
            for process in processes:
                process.kill()


def _count_processes(running: Running) -> int:
    return min(running.workers or count_usable_cores(), (running.memory - _DRIVER_BYTES) // _WORKER_BYTES)


def _group_kernel_modules() -> list[list[str]]:
    """Return the modules that declare kernels, by package, since those share callees. The largest is first."""
    packages: dict[str, list[str]] = {}
    for path in sorted(_ROOT.rglob("*.py")):
        if b"\n@kernel\n" in path.read_bytes():
            names = path.relative_to(_ROOT).with_suffix("").parts
            packages.setdefault(names[0], []).append(".".join(["streamidx", *names]))
    return sorted(packages.values(), key=len, reverse=True)


def _run_compiler(modules: list[str]) -> None:
    if status := _start_module([__name__, *modules]).wait():
        raise WorkerError(f"The compiler exited with status {status} at {modules[0]}. Run the same command again.")


def _start_module(arguments: list[str], stderr: int | None = None) -> "subprocess.Popen[bytes]":
    """The compiler holds the GIL and never frees its memory, so it gets a process."""
    command = [sys.executable, "-m", *arguments]
    environment = os.environ | {"STREAMIDX_CACHE_DIR": str(get_cache_directory().absolute())}
    return subprocess.Popen(command, cwd=_ROOT.parent, env=environment, stderr=stderr)


def _compile_modules(modules: list[str]) -> None:
    gc.set_threshold(200_000)
    for module in modules:
        importlib.import_module(module)
    for function in declared_kernels:
        if function.__module__ in modules:
            get_object_files(function)


if __name__ == "__main__":
    _compile_modules(sys.argv[1:])
