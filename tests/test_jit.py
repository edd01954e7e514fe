import importlib
import itertools
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import streamidx
from streamidx import precompile
from streamidx.docstore import id_table
from streamidx.kernels import cache, intrinsics, jit, strings
from streamidx.kernels.sparse import Sparse, sum_counts
from streamidx.kernels.types import I64
from streamidx.options import Running
from streamidx.storage import checksums, front_coding
from streamidx.word_vectors import simd
from tests.conftest import ROOT

PROGRAM = """
import logging, numpy
from streamidx.kernels.sparse import Sparse, sum_counts
logging.basicConfig(level="INFO")
print(sum_counts(Sparse(numpy.array([0, 2]), numpy.zeros(2, "u4"), numpy.array([3, 4], "u4"))))
"""


def has_compiled(cache_directory, notice="They are cached"):
    environment = os.environ | {"STREAMIDX_CACHE_DIR": str(cache_directory)}
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True, check=True
    )
    assert result.stdout == "[7]\n"
    return notice in result.stderr


def test_a_kernel_is_compiled_once_and_again_if_its_file_is_torn(tmp_path):
    assert [has_compiled(tmp_path), has_compiled(tmp_path)] == [True, False]
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert has_compiled(tmp_path)


def test_kernels_run_where_nothing_can_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert has_compiled(tmp_path / "file" / "cache", notice="set STREAMIDX_CACHE_DIR")


def test_the_cache_key_follows_callees_and_constants_in_other_modules(monkeypatch):
    def get_path():
        monkeypatch.setattr(cache, "_definition_hashes", {})
        monkeypatch.setattr(cache, "_descriptions", {})
        return cache.get_cache_path(front_coding.decode_range.__wrapped__)

    paths = [get_path(), get_path()]
    monkeypatch.setattr(checksums, "_OVERREAD", 13)
    paths.append(get_path())
    monkeypatch.setattr(checksums, "load_word", intrinsics.get_address)
    paths.append(get_path())
    assert paths[0] == paths[1] and len(set(paths)) == 3


def test_the_cache_key_follows_the_methods_of_a_code_generator(monkeypatch):
    paths = set()
    for max_score in (8.0, 9.0):
        monkeypatch.setattr(simd, "_MAX_SCORE", max_score)
        monkeypatch.setattr(cache, "_definition_hashes", {})
        monkeypatch.setattr(cache, "_descriptions", {})
        paths.add(cache.get_cache_path(simd.convert_to_errors.__wrapped__))
    assert len(paths) == 2


def test_kernels_compile_under_numba_disable_jit(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    assert has_compiled(tmp_path)


@pytest.mark.parametrize(
    ("owner", "mode", "is_loaded"),
    [(1000, 0o644, True), (0, 0o444, True), (1001, 0o644, False), (1000, 0o664, False), (0, 0o646, False)],
)
def test_a_kernel_is_loaded_only_if_no_other_user_can_have_written_it(monkeypatch, owner, mode, is_loaded):
    path = compile_into_cache()
    status = os.stat_result((0o100000 | mode, 0, 0, 1, owner, 0, 0, 0, 0, 0))
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(os, "fstat", lambda descriptor: status)
    assert (cache.read_kernel(path) is not None) == is_loaded


def test_a_renamed_kernel_or_a_named_pipe_is_not_loaded(tmp_path):
    (tmp_path / "other.kernel").symlink_to(compile_into_cache())
    os.mkfifo(tmp_path / "pipe.kernel")
    assert [cache.read_kernel(path) for path in tmp_path.iterdir()] == [None, None]


def test_a_cached_kernel_is_loaded_without_numba(tmp_path):
    assert has_compiled(tmp_path)
    program = f"{PROGRAM}import sys; sys.exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"STREAMIDX_CACHE_DIR": str(tmp_path)}, check=True)


@pytest.mark.parametrize(
    "counts", [np.ones(2, "i4"), np.ones(2, "u8"), np.ones(4, "u4")[::2], np.ones((2, 1), "u4"), [1, 1], None]
)
def test_an_array_of_another_type_or_layout_is_refused(counts):
    with pytest.raises(TypeError, match=r"argument \w+ of _sum_counts does not match"):
        sum_counts(Sparse(np.array([0, 2]), np.zeros(2, "u4"), counts))


def test_compile_kernels_fills_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMIDX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(precompile, "_group_kernel_modules", lambda: [["streamidx.kernels.sparse"]])
    updates = []
    assert streamidx.compile_kernels(progress=updates.append) == tmp_path
    assert [update.done for update in updates] == [0, 1] and not has_compiled(tmp_path)


def test_compile_kernels_finds_every_kernel():
    modules = {module for package in precompile._group_kernel_modules() for module in package}
    declared = {function.__module__ for function in jit.declared_kernels}
    assert {module for module in declared if module.startswith("streamidx.")} <= modules


def test_compile_kernels_refuses_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STREAMIDX_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.raises(streamidx.StreamidxError, match="cannot be written"):
        streamidx.compile_kernels()


@pytest.mark.parametrize(
    ("options", "process_count"), [({"workers": 2}, 2), ({"workers": 1}, 0), ({"workers": 2, "memory": "512MB"}, 1)]
)
def test_a_first_run_starts_processes_only_within_its_limits(monkeypatch, options, process_count):
    monkeypatch.setattr(precompile, "_start_module", start_module := mock.Mock())
    precompile.compile_first_run(Running.from_keywords(options))
    assert start_module.call_count == process_count


@pytest.mark.parametrize(("name", "value"), [("frozen", True), ("executable", None), ("executable", "/absent/python")])
def test_an_embedded_interpreter_starts_no_process(monkeypatch, name, value):
    monkeypatch.setattr(precompile, "_start_module", start_module := mock.Mock())
    monkeypatch.setattr(sys, name, value, raising=False)
    precompile.compile_first_run(Running.from_keywords({"workers": 2}))
    start_module.assert_not_called()


def test_a_first_build_from_python_compiles_before_it_misses_a_kernel(tmp_path):
    program = (
        "import os, streamidx; from streamidx import precompile; "
        "precompile.compile_first_run = lambda running: os._exit(running.memory >> 24); "
        "streamidx.build(streamidx.texts(['one row']), 'index', memory='512MB')"
    )
    environment = os.environ | {"STREAMIDX_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(ROOT)}
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment).returncode == 32
    assert not list((tmp_path / "cache").iterdir())


def test_a_first_run_compiles_every_kernel_of_a_search(tmp_path):
    def list_loaded_kernels(*arguments):
        program = (
            "import sys; from streamidx import cli; from streamidx.kernels import loader; "
            "cli.main(sys.argv[1:]); print(*loader._definitions)"
        )
        return set(
            subprocess.check_output([sys.executable, "-c", program, *arguments]).splitlines()[-1].decode().split()
        )

    (tmp_path / "sample.csv").write_text(precompile._SAMPLE, encoding="utf-8")
    compiled = list_loaded_kernels("build", tmp_path / "sample.csv", "-o", tmp_path / "index")
    streamidx.build(ROOT / "data" / "sample.csv", tmp_path / "larger")
    needed = list_loaded_kernels("search", tmp_path / "larger", "ice on the moon") - compiled
    for module in precompile._SEARCH_MODULES:
        importlib.import_module(module)
    for function in jit.declared_kernels:
        if function.__module__ in precompile._SEARCH_MODULES:
            compiled |= jit.get_object_files(function).keys()
    assert needed and needed <= compiled


@jit.kernel
def _sum_slice(values: I64, start: int, stop: int) -> tuple[int, int]:
    if start == 99:
        raise ValueError("start is 99")
    view, total = values[start:stop], 0
    for i in range(len(view)):
        total += view[i]
    return len(view), total


@jit.kernel
def _store_sum(values: I64, start: int, stop: int, out: I64) -> None:
    out[0], out[-1] = _sum_slice(values, start, stop)


def test_a_kernel_calls_another_and_slices_as_python_does():
    values, out = 1 << np.arange(4), np.zeros(2, np.int64)
    for start, stop in itertools.product(range(-6, 7), repeat=2):
        _store_sum(values, start, stop, out)
        expected = len(values[start:stop]), values[start:stop].sum()
        assert tuple(out) == _sum_slice(values, start, stop) == expected
    with pytest.raises(ValueError, match="start is 99"):
        _store_sum(values, 99, 0, out)


def compile_into_cache():
    id_table.hash_ids(strings.strings_from_bytes([]))
    return cache.get_cache_path(id_table._hash_ids.__wrapped__)
