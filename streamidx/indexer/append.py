"""`append`: adds the sources that are not yet indexed."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from streamidx.analysis import estimate_dictionary_memory
from streamidx.docstore.lookup import find_document_rows
from streamidx.docstore.reader import DocumentReader
from streamidx.errors import DamagedIndexError, InputError, StorageError
from streamidx.execution.memory import release_freed_memory
from streamidx.execution.progress import ProgressCallback
from streamidx.indexer.chunks import Chunk
from streamidx.indexer.commit import NO_ROWS, commit_update, materialize, set_totals
from streamidx.indexer.discovery import SourceDiscovery, SourceSet
from streamidx.indexer.input_directories import InputDirectories
from streamidx.indexer.inversion import get_inversion_identity, invert_sources
from streamidx.indexer.pending import PendingIndex
from streamidx.indexer.repeated_ids import update_repeated_id_count
from streamidx.indexer.report import Report
from streamidx.indexer.resume import apply_merge_plan
from streamidx.indexer.source_diff import Pairs, SourceDiff
from streamidx.indexer.source_keys import hash_text
from streamidx.indexer.source_registry import SourceEntry, match_indexed_formats, read_registry, write_registry
from streamidx.indexer.writer import IndexWriter, open_writer
from streamidx.iteration import group_by_size
from streamidx.kernels.strings import strings_from_arrow
from streamidx.kernels.types import I64, Bools
from streamidx.options import MB, Analysis, Reading, Running
from streamidx.reader.compatibility import verify_index
from streamidx.sources import Source, check_table_options, discover_sources, is_missing
from streamidx.sources.fingerprints import iter_prefix_fingerprints
from streamidx.storage.directory import Directory
from streamidx.storage.index_directory import read_committed_manifest
from streamidx.storage.manifest import Manifest
from streamidx.storage.spill import SpillList

# New ids that are looked up at once under --replace.
_MAX_LOOKUP_BYTES = 16 * MB


def append(
    path: Path,
    sources: Any,
    overrides: Mapping[str, Any],
    running: Running,
    replace: bool = False,
    progress: ProgressCallback | None = None,
    sync: bool = False,
) -> Report:
    """`overrides` are reading options for these sources. The others are the index's own."""
    manifest = read_committed_manifest(path)
    reading = Reading(**{**manifest.reading, **overrides})
    if sync and isinstance(sources, Iterator) and not hasattr(sources, "__arrow_c_stream__"):
        sources = list(sources)
    directories = InputDirectories(sources)
    if sync:
        directories.check_no_globs()
    registry = _read_committed_registry(path, manifest)

    def find_sources() -> Sequence[Source]:
        # Under --sync, an empty directory is more likely an unmounted one than a request to remove every row.
        discovered = discover_sources(sources, reading, path, may_be_empty=not sync)
        if not overrides.get("format"):
            discovered = SpillList(match_indexed_formats(discovered, registry, reading), lambda s: s.data is None)
        check_table_options(discovered, Reading(**overrides))
        return discovered

    discovery = SourceDiscovery(find_sources, directories)
    reserved_bytes = estimate_dictionary_memory(Analysis.from_stored(manifest.analysis))
    reserved_bytes += discovery.reserve_memory(running, len(registry))
    request = _Request(reading, replace or sync, sync, directories, not overrides.get("boost"))
    with open_writer(path, running, progress, reserved_bytes=reserved_bytes) as writer:
        if writer.manifest != manifest:
            raise StorageError(f"Another process wrote to {path} while the sources were being listed. Run again.")
        return discovery.run_with_retries(writer, registry, lambda source_set: _append(writer, source_set, request))


class _Request(NamedTuple):
    reading: Reading
    replace: bool
    sync: bool
    directories: InputDirectories
    inherits_boosts: bool


class _Changes(NamedTuple):
    is_unchanged: Bools  # for each source: whether the index has its content
    is_new_location: Bools  # for each source
    is_requested: Bools  # for each registry entry: whether its file is among the sources
    superseded: I64  # registry entries whose rows are removed
    missing: I64  # registry entries whose files are gone from the input directories
    has_moved_files: bool


def _read_committed_registry(path: Path, manifest: Manifest) -> Sequence[SourceEntry]:
    try:
        return read_registry(Directory(path), manifest.sources)
    except DamagedIndexError:
        if read_committed_manifest(path) == manifest:
            raise
        return []  # A commit has deleted the file, which is reported once the lock is held.


def _append(writer: IndexWriter, source_set: SourceSet, request: _Request) -> Report:
    pending = PendingIndex.from_manifest(writer.directory, writer.manifest)
    changes = _find_changes(pending, source_set, request)
    release_freed_memory()
    if not changes.is_unchanged.all() or len(changes.superseded):
        report = _apply_changes(writer, pending, source_set, changes, request)
    else:
        if changes.has_moved_files:
            registry_ref = write_registry(writer.directory, pending.registry)
            writer.commit(msgspec.structs.replace(writer.manifest, sources=registry_ref))
        report = set_totals(writer.manifest, Report())
    # The names are listed last, in the memory that the tasks have freed.
    release_freed_memory()
    report.already_taken = [source.name for source in itertools.compress(source_set.sources, changes.is_unchanged)]
    report.missing_sources = [entry.name for i in changes.missing if (entry := pending.registry[i]).rows]
    return report


def _find_changes(pending: PendingIndex, source_set: SourceSet, request: _Request) -> _Changes:
    """Also updates the names of moved files in `pending.registry`."""
    registry = pending.registry
    diff = SourceDiff(registry, source_set.entries, bool(request.reading.anonymous))
    absent = np.flatnonzero(diff.is_unclaimed & ~diff.is_requested)
    diff.add_outdated(_find_rotated_files(registry, absent, source_set, diff.is_unmatched, request))
    if request.replace:
        diff.add_outdated(diff.renamed)
    elif len(outdated := diff.outdated):
        position = outdated[diff.successors[outdated].argmin()]
        previous, current = registry[position], source_set.entries[diff.successors[position]]
        alias = "" if previous.location_digest == current.location_digest else f" as {previous.name}"
        others = f" (and {len(outdated) - 1:,} more)" if len(outdated) > 1 else ""
        raise InputError(
            f"{current.name}{others} has changed since it was indexed{alias}. "
            "Pass --replace to swap its rows for the new ones."
        )
    absent = absent[diff.is_unclaimed[absent]]
    missing = absent[np.fromiter((_is_missing_from_inputs(registry[i], request) for i in absent), bool, len(absent))]
    pending.registry = SpillList(diff.iter_updated_entries())
    return _Changes(
        diff.find_unchanged(with_copies=not request.sync),
        diff.find_new_locations(),
        diff.is_requested,
        np.concatenate([diff.outdated, missing if request.sync else NO_ROWS]),
        missing,
        diff.has_moved_files,
    )


def _is_missing_from_inputs(entry: SourceEntry, request: _Request) -> bool:
    paths = filter(None, [entry.location, entry.linked_path])
    return any(
        request.directories.contains(path) and is_missing(path, bool(request.reading.anonymous)) for path in paths
    )


def _find_rotated_files(
    registry: Sequence[SourceEntry],
    absent: I64,
    source_set: SourceSet,
    is_unmatched: Bools,
    request: _Request,
) -> Pairs:
    """Pair each table that is gone with a new file that starts with its bytes, as a rotated log does."""
    candidates: dict[tuple[str | None, str], list[int]] = defaultdict(list)
    sizes, pairs = set(), []
    for position in absent.tolist() if is_unmatched.any() else ():
        entry, location = registry[position], registry[position].location or ""
        # Each object takes a request, so only those under the given prefixes are checked.
        is_checked = (
            entry.rows
            and not entry.document_id
            and (location.startswith("/") or request.directories.contains(location))
        )
        if is_checked and (size := entry.get_size()) and is_missing(location, bool(request.reading.anonymous)):
            candidates[entry.fingerprint, entry.context].append(position)
            sizes.add(size)
    sorted_sizes = np.array(sorted(sizes), np.int64)
    for source_position in np.flatnonzero(is_unmatched).tolist() if sizes else ():
        source = source_set.sources[source_position]
        if source.format in ("parquet", "files"):
            continue
        keys = [(fingerprint, source.context) for _, fingerprint in iter_prefix_fingerprints(source, sorted_sizes)]
        if positions := next(filter(None, map(candidates.get, reversed(keys))), None):
            pairs.append((positions.pop(), source_position))
    return Pairs(*np.array(pairs, np.int64).reshape(-1, 2).T)


def _apply_changes(
    writer: IndexWriter, pending: PendingIndex, source_set: SourceSet, changes: _Changes, request: _Request
) -> Report:
    report, reading = Report(), request.reading
    source_set = source_set.select(~changes.is_unchanged)
    pending.versions = verify_index(writer.open_reader(), is_write=True)
    writer.begin("append", get_inversion_identity(reading, pending.analysis), reading.to_json())
    reference_columns = next((entry.columns for entry in pending.registry if entry.columns), None)
    chunks = invert_sources(
        writer, source_set, reading, pending.analysis, report, reference_columns, request.inherits_boosts
    )
    entries = source_set.get_entries_with_columns(chunks)
    replaced_rows = NO_ROWS
    if request.replace:
        replaced_rows = _find_rows_replaced_by_id(writer, chunks, pending.registry, entries, changes, request.sync)
    deleted_rows = np.union1d(replaced_rows, pending.supersede(changes.superseded))
    with writer.roll_back_on_input_error():
        pending.add_chunks(apply_merge_plan(writer, chunks, xxhash.xxh3_128_hexdigest(deleted_rows.data)), entries)
        manifest = materialize(writer, pending, deleted_rows, may_be_empty=True)
    source_set.check_unchanged()
    report.removed = len(deleted_rows)
    return commit_update(writer, update_repeated_id_count(writer, manifest, report), report)


def _find_rows_replaced_by_id(
    writer: IndexWriter,
    chunks: Sequence[Chunk],
    registry: Sequence[SourceEntry],
    new_entries: Sequence[SourceEntry],
    changes: _Changes,
    sync: bool,
) -> I64:
    """Return the existing rows whose ids occur in `chunks`."""
    documents = writer.open_reader().documents
    rows = np.concatenate([NO_ROWS, *_iter_rows_with_same_ids(writer.directory, documents, chunks)])
    if not len(rows):
        return rows
    row_counts = np.fromiter((entry.rows for entry in registry), np.int64)
    entry_positions = row_counts.cumsum().searchsorted(rows, "right")
    is_requested = changes.is_requested[entry_positions]
    if sync:  # A fresh build would have the rows of every requested file.
        rows, entry_positions = rows[~is_requested], entry_positions[~is_requested]
        is_requested = is_requested[~is_requested]
    # Relative paths are ids, and can collide across directories. Such an id replaces another file's row only if the
    # new file's location is not indexed and the old file is not requested.
    is_new_location = changes.is_new_location[~changes.is_unchanged]
    row_ids = np.fromiter((hash_text(entry.document_id or "") for entry in registry), np.uint64)[entry_positions]
    new_ids = np.fromiter((hash_text(entry.document_id or "") for entry in new_entries), np.uint64)
    is_file = np.fromiter((entry.location is not None for entry in registry), bool)[entry_positions]
    is_path_collision = is_file & (row_ids != hash_text("")) & np.isin(row_ids, new_ids)
    return rows[~is_path_collision | (np.isin(row_ids, new_ids[is_new_location]) & ~is_requested)]


def _iter_rows_with_same_ids(directory: Directory, documents: DocumentReader, chunks: Sequence[Chunk]) -> Iterator[I64]:
    new_ids = (
        DocumentReader([store], chunk.fields, directory).read_document_ids(np.arange(store.row_count))
        for chunk in chunks
        for store in chunk.stores
        if store.first_id is None
    )
    for arrays in group_by_size(new_ids, lambda ids: ids.nbytes, _MAX_LOOKUP_BYTES):
        yield find_document_rows(documents, strings_from_arrow(pa.concat_arrays(arrays)))[0]
