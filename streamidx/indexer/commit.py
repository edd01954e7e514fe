"""The last stages of every operation: merge the vocabulary, write the shards, and build the manifest."""

import itertools
import re
from collections.abc import Sequence

import msgspec
import numpy as np

from streamidx.docstore.fields import unify_schemas
from streamidx.errors import LimitError
from streamidx.indexer.compound_files import pack_files
from streamidx.indexer.pending import PendingIndex
from streamidx.indexer.probe_merge import merge_probe_files
from streamidx.indexer.report import Report
from streamidx.indexer.segments import RowMask, Segment, SubtractTask, pack_mask, unpack_mask
from streamidx.indexer.shards import write_shards
from streamidx.indexer.source_registry import write_registry
from streamidx.indexer.store_compaction import compact_stores
from streamidx.indexer.vocabulary_merge import PruneTask, merge_runs
from streamidx.indexer.writer import IndexWriter
from streamidx.kernels.sparse import compute_offsets, partition_positions
from streamidx.kernels.types import I64, Bools
from streamidx.storage.files import FileRef
from streamidx.storage.manifest import Manifest
from streamidx.storage.spill import SpillList
from streamidx.vocabulary.runs import count_terms
from streamidx.weighting import make_scheme

# Search keeps a row and its score in one 64-bit word.
MAX_DOCUMENTS = 2**32 - 1
NO_ROWS: I64 = np.empty(0, np.int64)


def materialize(
    writer: IndexWriter,
    pending: PendingIndex,
    deleted_rows: I64 = NO_ROWS,
    *,
    may_be_empty: bool = False,
    packs_files: bool = True,
) -> Manifest:
    """Write the pending index without `deleted_rows` (sorted), and return its manifest, not yet committed.

    Its `repeated_id_count` leaves out any added rows, until `update_repeated_id_count` is called.
    """
    fields = unify_schemas(pending.schemas)
    document_count = sum(store.row_count for store in pending.stores) - len(deleted_rows)
    if document_count > MAX_DOCUMENTS:
        raise LimitError(
            f"The corpus has {document_count:,} rows, and an index holds {MAX_DOCUMENTS:,}. Split the corpus."
        )
    segments = _delete_rows(writer, pending.segments, deleted_rows)
    is_first_an_index = any(part.weights for segment in segments[:1] for part in segment.parts)
    run, ordinal_maps = merge_runs(writer, [segment.run for segment in segments], is_first_an_index)
    (vocabulary,) = writer.run("Pruning", [PruneTask(run, pending.weighting, document_count, may_be_empty)])
    shards = write_shards(writer, segments, ordinal_maps, vocabulary, make_scheme(pending.weighting, document_count))
    stores = compact_stores(
        writer, pending.stores, _compute_row_masks([store.row_count for store in pending.stores], deleted_rows), fields
    )
    deleted_counts = np.diff(
        deleted_rows.searchsorted(compute_offsets([entry.rows for entry in pending.registry]))
    ).tolist()
    registry = SpillList(
        msgspec.structs.replace(entry, rows=entry.rows - deleted_counts[position])
        for position, entry in enumerate(pending.registry)
        if position not in pending.superseded
    )
    manifest = Manifest(
        reading=pending.reading.to_json(),
        analysis=pending.analysis.to_json(),
        weighting=pending.weighting.to_json(),
        versions=pending.versions,
        vocabulary=vocabulary,
        shards=shards,
        stores=stores,
        fields=fields,
        next_id=pending.next_id,
        sources=write_registry(
            writer.directory, (entry for entry in registry if entry.rows or entry.skipped or entry.location)
        ),
        skipped=_merge_skipped_logs(writer, pending),
        skipped_row_count=sum(entry.skipped for entry in registry),
        origin=pending.origin,
        probes=merge_probe_files(writer, pending.probes, pending.analysis, vocabulary, len(deleted_rows) > 0),
        repeated_id_count=None if len(deleted_rows) and pending.repeated_id_count else pending.repeated_id_count,
    )
    return pack_files(writer, manifest) if packs_files else manifest


def commit(writer: IndexWriter, manifest: Manifest, report: Report) -> Report:
    writer.commit(manifest)
    report.changed = True
    return set_totals(manifest, report)


def commit_update(writer: IndexWriter, manifest: Manifest, report: Report) -> Report:
    """Like `commit`, and also report whether the matrix's columns were renumbered."""
    # Adding rows only adds terms and deleting only removes them, so under either alone equal counts mean equal terms.
    report.renumbered = bool(report.added and report.removed) or _get_column_signature(
        writer.manifest
    ) != _get_column_signature(manifest)
    return commit(writer, manifest, report)


def _get_column_signature(manifest: Manifest) -> tuple[int, int, str | None]:
    parts, columns, column_count = msgspec.structs.astuple(manifest.vocabulary)
    term_count = count_terms(parts)
    return term_count, column_count, columns.digest if column_count < term_count else None


def set_totals(manifest: Manifest, report: Report) -> Report:
    report.documents, report.terms = manifest.document_count, manifest.vocabulary.column_count
    return report


def _compute_row_masks(row_counts: Sequence[int], deleted_rows: I64) -> list[RowMask]:
    masks: list[RowMask] = [None] * len(row_counts)
    for position, _, local_rows in partition_positions(row_counts, deleted_rows):
        kept: Bools = np.ones(row_counts[position], bool)
        kept[local_rows] = False
        masks[position] = pack_mask(kept)
    return masks


def _delete_rows(writer: IndexWriter, segments: Sequence[Segment], deleted_rows: I64) -> list[Segment]:
    """Mask `deleted_rows`, and append runs of negative counts that subtract their term statistics."""
    masks = iter(
        _compute_row_masks([part.postings.row_count for segment in segments for part in segment.parts], deleted_rows)
    )
    masked = [
        Segment(segment.run, tuple(msgspec.structs.replace(part, mask=next(masks)) for part in segment.parts))
        for segment in segments
    ]
    subtractions = [
        SubtractTask(
            msgspec.structs.replace(part, mask=pack_mask(~unpack_mask(part.mask, part.postings.row_count))),
            segment.run,
        )
        for segment in masked
        for part in segment.parts
        if part.mask is not None
    ]
    return masked + writer.run("Removing rows", subtractions)


def _merge_skipped_logs(writer: IndexWriter, pending: PendingIndex) -> FileRef | None:
    """Concatenate the logs of skipped records, without the lines of superseded sources."""
    is_source_kept = [position not in pending.superseded for position in range(len(pending.registry))]
    is_line_kept = np.repeat(
        np.array(is_source_kept, bool), np.array([entry.skipped for entry in pending.registry], np.int64)
    )
    if not is_line_kept.any():
        return None
    if is_line_kept.all() and len(pending.skipped) == 1:
        return pending.skipped[0]

    lines = (match[0] for ref in pending.skipped for match in re.finditer(rb".*\n", writer.directory.read_bytes(ref)))
    kept = itertools.compress(lines, is_line_kept)
    return writer.directory.write_bytes("skipped.jsonl", iter(lambda: b"".join(itertools.islice(kept, 4096)), b""))
