"""Verifies every checksum of an index, and then that its files agree with each other."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TypeAlias

from streamidx.errors import DamagedIndexError
from streamidx.execution.progress import ProgressCallback, ProgressUpdate, resolve_progress
from streamidx.inspection.invariants import Check, InvariantChecker
from streamidx.options import Running
from streamidx.reader.compatibility import AnalysisMismatchError, verify_index
from streamidx.reader.index_reader import IndexReader
from streamidx.reader.shard_stream import ShardStream
from streamidx.storage.directory import Directory
from streamidx.storage.files import iter_file_refs
from streamidx.storage.index_directory import read_committed_manifest
from streamidx.storage.manifest import Manifest

_Map: TypeAlias = Callable[..., Iterable[str | None]]


def find_damage(path: Path, running: Running, progress: ProgressCallback | None) -> list[str]:
    progress = resolve_progress(progress)
    try:
        manifest = read_committed_manifest(path)
    except DamagedIndexError as error:
        return [str(error)]
    try:
        reader = IndexReader.open(path)
    except DamagedIndexError as error:
        # Opening stops at the first missing or truncated file, so verify all of them.
        return _verify_checksums(manifest, Directory(path), progress) or [str(error)]
    checker = InvariantChecker(reader)
    with ShardStream(reader, running, progress) as stream:
        max_in_flight = max(1, min(stream.available_bytes // checker.bytes_per_check, 2 * stream.workers))
        map_checks = partial(stream.map_in_order, max_in_flight=max_in_flight)
        if problems := _verify_checksums(reader.manifest, reader.directory, progress, map_checks):
            return problems
        problems = _run_checks("Verifying contents", list(checker.iter_checks()), progress, map_checks)
    return problems or list(
        filter(None, [_run_check(checker.check_totals) or _run_check(partial(_verify_analysis, reader))])
    )


def _verify_checksums(
    manifest: Manifest, directory: Directory, progress: ProgressCallback, map_checks: _Map = map
) -> list[str]:
    checks: list[Check] = [partial(directory.verify, ref) for ref in iter_file_refs(manifest)]
    return _run_checks("Verifying checksums", checks, progress, map_checks)


def _run_check(check: Check) -> str | None:
    try:
        check()
    except (DamagedIndexError, AnalysisMismatchError) as error:
        return str(error)
    return None


def _verify_analysis(reader: IndexReader) -> None:
    verify_index(reader)


def _run_checks(stage: str, checks: list[Check], progress: ProgressCallback, map_checks: _Map) -> list[str]:
    problems = []
    for done, problem in enumerate(map_checks(_run_check, checks), 1):
        problems += [problem] if problem else []
        progress(ProgressUpdate(stage, done, len(checks), "files"))
    return list(dict.fromkeys(problems))  # Each section of a missing compound file reports it.
