"""`delete`: removes the rows with the given ids, or those that pass filters."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from streamidx.analysis import Analyzer
from streamidx.docstore.lookup import encode_ids, find_rows, normalize_id, normalize_ids
from streamidx.docstore.reader import DocumentReader
from streamidx.errors import OptionError
from streamidx.execution.memory import release_freed_memory
from streamidx.execution.progress import ProgressCallback
from streamidx.indexer.commit import NO_ROWS, commit_update, materialize, set_totals
from streamidx.indexer.pending import PendingIndex
from streamidx.indexer.repeated_ids import hash_strings
from streamidx.indexer.report import Report
from streamidx.indexer.writer import open_writer
from streamidx.iteration import group_by_size
from streamidx.kernels.types import I64
from streamidx.options import MB, Filtering, Running
from streamidx.reader.compatibility import verify_index
from streamidx.reader.index_reader import IndexReader
from streamidx.storage.index_directory import read_committed_manifest
from streamidx.storage.spill import DistinctCounter

# Ids that are looked up at once, counting each string's overhead.
_MAX_BATCH_BYTES = 24 * MB


def delete(
    path: Path,
    ids: Any,
    running: Running,
    progress: ProgressCallback | None = None,
    filtering: Filtering | None = None,
    max_missing_ids: int | None = None,
) -> Report:
    """Exactly one of `ids` and `filtering` selects the rows.

    An iterator of `ids` is read lazily. The report counts all missing ids, and lists the first `max_missing_ids`.
    """
    read_committed_manifest(path)
    filtering = filtering or Filtering()
    if (ids is None) == (filtering == Filtering()):
        raise OptionError("Give either the ids to delete, or --match or --where, and not both.")
    with open_writer(path, running, progress) as writer:
        manifest = writer.manifest
        if ids is None:
            rows = _find_matching_rows(writer.open_reader(), filtering)
            report = Report(removed=len(rows))
        else:
            target_ids = map(normalize_id, ids) if isinstance(ids, Iterator) else normalize_ids(ids)
            rows, report = _find_rows_by_id(writer.open_reader().documents, target_ids, max_missing_ids)
        release_freed_memory()
        if not len(rows):
            return set_totals(manifest, report)
        writer.begin("delete", xxhash.xxh3_128_hexdigest(rows.data), {})
        pending = PendingIndex.from_manifest(writer.directory, manifest)
        return writer.retry_after_corruption(
            lambda: commit_update(writer, materialize(writer, pending, rows, may_be_empty=True), report)
        )


def _find_rows_by_id(documents: DocumentReader, ids: Iterable[str], max_missing_ids: int | None) -> tuple[I64, Report]:
    rows, missing_counter = NO_ROWS, DistinctCounter()
    missing_ids: dict[str, None] = {}
    for batch in group_by_size(ids, sys.getsizeof, _MAX_BATCH_BYTES):
        distinct_ids = list(dict.fromkeys(batch))
        encoded_ids = encode_ids(distinct_ids)
        batch_rows, id_positions = find_rows(documents, encoded_ids)
        rows = np.union1d(rows, batch_rows)
        is_missing = np.bincount(id_positions, minlength=len(distinct_ids)) == 0
        missing_counter.add(hash_strings(encoded_ids)[is_missing])
        if max_missing_ids is None or len(missing_ids) < max_missing_ids:
            missing_ids |= dict.fromkeys(
                itertools.islice(itertools.compress(distinct_ids, is_missing), max_missing_ids)
            )
    listed_ids = list(itertools.islice(missing_ids, max_missing_ids))
    return rows, Report(removed=len(rows), missing_ids=listed_ids, missing_id_count=missing_counter.count())


def _find_matching_rows(reader: IndexReader, filtering: Filtering) -> I64:
    from streamidx.search.searcher import Searcher  # Deleting by id needs none of the search package.

    verify_index(reader)
    searcher = Searcher(reader, Analyzer(reader.analysis))
    if filtering.match and (ignored := searcher.compiler.find_ignored_negations(filtering.match)):
        raise OptionError(
            f"--match excludes {ignored[0]!r:.60}, but stop words and punctuation are not indexed, so the documents "
            "that have it would be deleted too. Leave it out."
        )
    return np.concatenate([NO_ROWS, *searcher.iter_matching_rows(filtering)])
