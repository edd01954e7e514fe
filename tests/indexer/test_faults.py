"""Each operation is stopped at every write, sync, rename and removal, and must then resume to the same result."""

import errno
import itertools
import os
import shutil
import threading
from pathlib import Path

import pytest

import streamidx
from streamidx import StreamidxError
from streamidx.storage import disk
from streamidx.storage.files import iter_file_refs
from streamidx.storage.index_directory import LOCK
from streamidx.storage.manifest import MANIFEST, read_manifest
from tests.model import contents, random_texts, write_csv

CALLS = ["append", "sync", "rename", "remove"]


@pytest.fixture(params=["build", "overwrite", "append", "delete", "merge", "reweigh", "upgrade"])
def operation(request, tmp_path, shrink, monkeypatch):
    """A function that runs the operation on a directory, and the directory as it is beforehand."""
    shrink(chunk_rows=2, shard_rows=4, fan_in=2, range_bytes=1 << 20)
    old = write_csv(tmp_path / "old.csv", random_texts(1, 6), ids=range(6))
    size = 6 if request.param == "build" else 2  # Three chunks take two levels of merging.
    new = write_csv(tmp_path / "new.csv", random_texts(2, size), ids=range(5, 5 + size))
    start = tmp_path / "start"
    start.mkdir()
    if request.param == "upgrade":
        shutil.copytree(Path(__file__).parents[1] / "frozen/v1/given-ids", start, dirs_exist_ok=True)
    else:
        streamidx.build(old, tmp_path / "part" if request.param in ("build", "merge") else start)
    if request.param in ("delete", "append"):
        monkeypatch.setattr("streamidx.indexer.compound_files._SOME_FILES", 2)
    if request.param in ("merge", "reweigh"):
        monkeypatch.setattr("streamidx.indexer.shards._MIN_COMPOUND_SHARDS", 1)
    run = {
        "build": lambda path: streamidx.build(new, path),
        "overwrite": lambda path: streamidx.build(new, path, overwrite=True),
        "append": lambda path: streamidx.append(path, new, replace=True),
        "delete": lambda path: streamidx.delete(path, [1, 5]),
        "merge": lambda path: streamidx.merge([tmp_path / "part"] * 2, path),
        "reweigh": lambda path: streamidx.reweigh(path, min_df=2, tf="log"),
        "upgrade": streamidx.upgrade_index,
    }[request.param]
    return run, start


def read_committed_files(path):
    """The bytes of the committed index, if there is one."""
    manifest = read_manifest(path)
    return manifest and [(path / file.name).read_bytes() for file in iter_file_refs(manifest)]


def assert_recovers(run, path, before, after):
    assert read_committed_files(path) == before or contents(path) == after
    run(path)
    assert contents(path) == after
    expected_names = {LOCK, MANIFEST, *(file.name for file in iter_file_refs(read_manifest(path)))}
    assert {file.name for file in path.iterdir()} == expected_names


class CrashRecorder:
    """Collects what a kill or a power cut would leave of a directory, before and during each call that changes it."""

    def __init__(self, path):
        self.path, self.lock, self.states = path, threading.Lock(), {}
        # A file is a one-item list of its synced bytes, so that it keeps its identity through a rename.
        self.names = {file.name: [file.read_bytes()] for file in path.iterdir()}
        self.synced_names = dict(self.names)

    def watch(self, monkeypatch):
        for call in CALLS:
            monkeypatch.setattr(disk, call, self.wrap_call(call, getattr(disk, call)))

    def wrap_call(self, call, original):
        def step(path, *arguments):
            with self.lock:
                size = path.stat().st_size if call == "append" and path.exists() else 0
                original(path, *arguments)
                if call == "append":
                    self.names.setdefault(path.name, [b""])
                    written = path.read_bytes()
                    self.record_state({**self.read_current_files(), path.name: written[: (size + len(written)) // 2]})
                elif call == "rename":
                    self.names[arguments[0].name] = self.names.pop(path.name)
                elif call == "remove":
                    self.names.pop(path.name, None)
                elif path == self.path:
                    self.synced_names = dict(self.names)
                elif path.is_file():
                    self.names[path.name][0] = path.read_bytes()
                self.record_state(self.read_current_files())
                for names in (self.names, self.synced_names):
                    self.record_state({name: content for name, (content,) in names.items()})

        return step

    def read_current_files(self):
        return {name: (self.path / name).read_bytes() for name in self.names}

    def record_state(self, files):
        # Unreferenced files are only ever deleted, so states that differ only in those are tested once.
        references = b"".join(content for name, content in files.items() if name in (MANIFEST, "journal.log"))
        referenced = {n: c for n, c in files.items() if n in (MANIFEST, "journal.log") or n.encode() in references}
        self.states.setdefault((frozenset(referenced.items()), len(referenced) < len(files)), files)


def test_a_kill_or_a_power_cut_at_any_point_loses_nothing(operation, tmp_path, monkeypatch):
    run, start = operation
    before, watched = read_committed_files(start), shutil.copytree(start, tmp_path / "watched")
    crashes = CrashRecorder(watched)
    with monkeypatch.context() as patch:
        crashes.watch(patch)
        run(watched)
    after = contents(watched)
    assert crashes.synced_names[MANIFEST] == [(watched / MANIFEST).read_bytes()]
    assert len(crashes.states) > 5
    for number, files in enumerate(crashes.states.values()):
        path = tmp_path / f"crash{number}"
        path.mkdir()
        for name, content in {**files, LOCK: b""}.items():
            (path / name).write_bytes(content)
        assert_recovers(run, path, before, after)


def test_a_full_disk_at_any_point_is_a_clear_error_and_the_run_resumes(operation, tmp_path, monkeypatch):
    run, start = operation
    before, reference = read_committed_files(start), shutil.copytree(start, tmp_path / "whole")
    run(reference)
    after = contents(reference)
    for failing_call in itertools.count():
        path, calls = shutil.copytree(start, tmp_path / f"full{failing_call}"), itertools.count()

        def make_fail_once(original, calls=calls, failing_call=failing_call):
            def call(*arguments, **keywords):
                if next(calls) == failing_call:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                return original(*arguments, **keywords)

            return call

        with monkeypatch.context() as patch:
            for name in ("write", "fsync", "replace", "unlink"):
                patch.setattr(os, name, make_fail_once(getattr(os, name)))
            try:
                run(path)
            except StreamidxError as error:
                assert "the disk is full" in str(error)
            else:
                assert 10 < next(calls) <= failing_call, "a failure was swallowed"
                break
        assert_recovers(run, path, before, after)
