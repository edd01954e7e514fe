"""Decides which of an interrupted run's chunks and results are still valid."""

import itertools
from typing import Any

import msgspec
import numpy as np

from streamidx.execution.task_runner import TaskRunner
from streamidx.indexer.chunks import Chunk
from streamidx.indexer.compound_files import find_packed_files
from streamidx.indexer.journal_entries import ChunksInverted, MergePlanned, SourcesIdentified, get_journaled_chunks
from streamidx.indexer.segments import ExtractTask, Segment, SegmentPart, pack_mask
from streamidx.indexer.shards import WriteShardsTask
from streamidx.indexer.source_diff import find_keys
from streamidx.indexer.spans import PackedSpans
from streamidx.indexer.vocabulary_merge import PruneTask
from streamidx.storage.files import iter_file_refs, replace_file_refs
from streamidx.storage.manifest import compute_digest


def find_reusable_chunks(runner: TaskRunner, keys: bytes) -> list[Chunk]:
    """Return the journaled chunks whose sources are unchanged and still adjacent, renumbered to match `keys`."""
    previous = runner.journal.find_entry(SourcesIdentified)
    positions = find_keys(np.frombuffer(previous.keys if previous else b"", np.uint64), np.frombuffer(keys, np.uint64))
    merged, packed = _find_merged_segments(runner), find_packed_files(runner)
    chunks = []
    for journaled in get_journaled_chunks(runner.journal):
        chunk = msgspec.structs.replace(journaled, stores=replace_file_refs(journaled.stores, packed))
        shifts = {None if (new := int(positions[span.source])) < 0 else new - span.source for span in chunk.spans}
        required = [
            chunk.stores,
            chunk.probes,
            chunk.skipped,
            *(s for s in chunk.segments if _get_file_name(s) not in merged),
        ]
        shift = shifts.pop()
        if shift is not None and not shifts and all(runner.directory.exists(file) for file in iter_file_refs(required)):
            spans = tuple(span._replace(source=span.source + shift) for span in chunk.spans)
            chunks.append(msgspec.structs.replace(chunk, spans=PackedSpans.pack(spans)))
    return chunks


def apply_merge_plan(runner: TaskRunner, chunks: list[Chunk], options: Any) -> list[Chunk]:
    """Record the plan for merging these chunks with these options, and return the chunks to merge.

    Results of a different plan are dropped. Segments that it merged and deleted are first extracted from their shards.
    """

    def make_plan() -> MergePlanned:
        return MergePlanned(compute_digest([[chunk.segments for chunk in chunks], options]))

    previous = runner.journal.find_entry(MergePlanned)
    if previous is None:
        runner.journal.record(make_plan())
    elif previous != make_plan():
        merged = _find_merged_segments(runner)
        names = [name for chunk in chunks for name in map(_get_file_name, chunk.segments) if name in merged]
        tasks = [ExtractTask(merged[name], runner.get_results(PruneTask)[0].parts) for name in names]
        restored = dict(zip(names, runner.run("Restoring chunks", tasks), strict=True))
        chunks = [
            msgspec.structs.replace(chunk, segments=tuple(restored.get(_get_file_name(s), s) for s in chunk.segments))
            for chunk in chunks
        ]
        header = [entry for entry in runner.journal.entries if not (entry.is_derived or entry.records_work)]
        runner.retain_entries([*header, ChunksInverted(tuple(chunks)), make_plan()])
    return chunks


def _get_file_name(segment: Segment) -> str:
    return segment.parts[0].postings.file.name


def _find_merged_segments(runner: TaskRunner) -> dict[str, SegmentPart]:
    """Map the name of each postings file that weighing consumed to its rows in a shard."""
    merged, packed = {}, find_packed_files(runner)
    for result in itertools.chain.from_iterable(runner.get_results(WriteShardsTask)):
        shard, (names, row_counts) = replace_file_refs(result.shard, packed), zip(*result.inputs, strict=True)
        row_inputs = np.repeat(np.arange(len(row_counts)), row_counts)
        for position, name in enumerate(names):
            merged[name] = SegmentPart.from_shard(shard, pack_mask(row_inputs == position))
    return merged
