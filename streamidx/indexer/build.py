"""`build`: creates an index from sources."""

import dataclasses
from pathlib import Path
from typing import Any

from streamidx.analysis import estimate_dictionary_memory, get_versions, resolve_options
from streamidx.analysis.term_hash_table import intern_spans
from streamidx.errors import InputError, StorageError
from streamidx.execution.executors import open_workers
from streamidx.execution.progress import ProgressCallback
from streamidx.execution.task_runner import TaskRunner
from streamidx.indexer.batch_transforms import check_passage_options
from streamidx.indexer.commit import commit, materialize, set_totals
from streamidx.indexer.discovery import SourceDiscovery, SourceSet
from streamidx.indexer.input_directories import InputDirectories
from streamidx.indexer.inversion import get_inversion_identity, invert_sources
from streamidx.indexer.pending import PendingIndex
from streamidx.indexer.repeated_ids import update_repeated_id_count
from streamidx.indexer.report import Report
from streamidx.indexer.resume import apply_merge_plan
from streamidx.indexer.source_keys import compute_origin
from streamidx.indexer.source_registry import read_registry
from streamidx.indexer.writer import IndexWriter, open_writer
from streamidx.kernels.jit import cache_miss_hooks, is_cached
from streamidx.options import Analysis, Reading, Running, Weighting
from streamidx.sources import discover_sources
from streamidx.storage.directory import Directory
from streamidx.storage.index_directory import is_read_only, read_committed_manifest
from streamidx.storage.manifest import MANIFEST, Manifest


def build(
    sources: Any,
    path: Path,
    reading: Reading,
    analysis: Analysis,
    weighting: Weighting,
    running: Running,
    overwrite: bool = False,
    progress: ProgressCallback | None = None,
) -> Report:
    analysis = resolve_options(analysis)
    check_passage_options(reading, analysis)
    if not is_cached(intern_spans):  # Every build calls it. The hook lets a bad argument fail first.
        from streamidx.precompile import compile_first_run

        cache_miss_hooks[:] = [lambda: compile_first_run(running)]
    discovery = SourceDiscovery(lambda: discover_sources(sources, reading, path), InputDirectories(sources))

    def make_pending(source_set: SourceSet) -> PendingIndex:
        origin = compute_origin(source_set.entries)
        return PendingIndex(reading, analysis, weighting, get_versions(analysis), origin=origin)

    def check_existing(runner: TaskRunner, manifest: Manifest) -> Report:
        registry = read_registry(runner.directory, manifest.sources)
        return discovery.run_with_retries(
            runner, registry, lambda source_set: _check_already_built(path, manifest, make_pending(source_set))
        )

    if not overwrite and is_read_only(path) and (path / MANIFEST).exists():
        # The lock cannot be taken, so the runner is not entered, which would clean up, and remote workers are not used.
        directory = Directory(path.absolute())
        with open_workers(dataclasses.replace(running, scheduler=None, executor=None), directory, 0) as workers:
            return check_existing(TaskRunner(directory, workers, progress), read_committed_manifest(path))
    reserved_bytes = estimate_dictionary_memory(analysis) + discovery.reserve_memory(running)
    with open_writer(path, running, progress, overwrite=overwrite, reserved_bytes=reserved_bytes) as writer:
        if writer.base and not overwrite:
            return check_existing(writer, writer.base)
        return discovery.run_with_retries(
            writer, [], lambda source_set: _build(writer, source_set, make_pending(source_set))
        )


def _build(writer: IndexWriter, source_set: SourceSet, pending: PendingIndex) -> Report:
    report = Report()
    writer.begin("build", get_inversion_identity(pending.reading, pending.analysis), pending.options)
    chunks = invert_sources(writer, source_set, pending.reading, pending.analysis, report)
    if report.empty == report.added:
        raise InputError(_format_no_terms_error(source_set, pending, report))
    pending.add_chunks(apply_merge_plan(writer, chunks, pending.weighting), source_set.get_entries_with_columns(chunks))
    manifest = materialize(writer, pending)
    source_set.check_unchanged()
    manifest = update_repeated_id_count(writer, manifest, report)
    return commit(writer, manifest, report)


def _check_already_built(path: Path, manifest: Manifest, requested: PendingIndex) -> Report:
    built = PendingIndex.from_manifest_options(manifest)
    if not manifest.skipped_row_count:
        built.reading = dataclasses.replace(built.reading, on_error=requested.reading.on_error)
    built.analysis = dataclasses.replace(built.analysis, analysis_version=requested.analysis.analysis_version)
    if flags := built.reading.find_differences(requested.reading) + built.analysis.find_differences(requested.analysis):
        problem = f"was built with another {' and '.join(flags)}. Pass --overwrite to replace it"
    elif manifest.origin != requested.origin:
        problem = "holds other content. Pass --overwrite to replace it, or use `streamidx append` to add to it"
    elif flags := built.weighting.find_differences(requested.weighting):
        problem = f"has another {' and '.join(flags)}. Use `streamidx reweigh`, or pass --overwrite to build it anew"
    else:
        return set_totals(manifest, Report())
    raise StorageError(f"{path} is a finished index that {problem}.")


def _format_no_terms_error(source_set: SourceSet, pending: PendingIndex, report: Report) -> str:
    name = source_set.sources[0].name if len(source_set.sources) == 1 else "the sources"
    if report.skipped and not report.added:
        return f"All {report.skipped:,} records of {name} were skipped as bad. Leave out --on-error to see the first."
    if report.columns is None:
        return f"There are no rows in {name}."
    where = f" in the column {' + '.join(map(repr, report.columns.text))}" if report.columns.text else ""
    flags = pending.analysis.find_differences(resolve_options(Analysis()))
    advice = f"Check --text-column{''.join(', ' + flag for flag in flags)}."
    return f"Every text{where} of {name} is empty or has no terms. {advice}"
