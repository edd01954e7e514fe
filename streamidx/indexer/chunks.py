"""The inversion task: turns one input split into segments and stored documents."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from streamidx.analysis import Analyzer, DocumentTooLargeError, TermCounts
from streamidx.analysis.probes import make_character_probes, make_stem_probes, merge_probes
from streamidx.docstore.fields import encode_schema
from streamidx.docstore.passages import PassageArrays
from streamidx.docstore.writer import write_store
from streamidx.execution.memory import estimate_peak_bytes
from streamidx.indexer.batch_transforms import PASSAGE_FIELDS, transform_batch
from streamidx.indexer.probe_merge import write_probes
from streamidx.indexer.row_analysis import RowTexts, analyze_rows, should_store_positions
from streamidx.indexer.segments import BYTES_PER_POSITION, Segment, SegmentPart
from streamidx.indexer.shards import SHARD_BYTES
from streamidx.indexer.spans import PackedSpans
from streamidx.kernels.sparse import compute_offsets, sum_counts, transpose
from streamidx.options import MB, Reading
from streamidx.postings.encoding import MAX_ROWS, write_postings
from streamidx.postings.positions import write_positions, write_token_sequence
from streamidx.postings.tokens import TokenSequence
from streamidx.sources import Batch, ColumnSelection, InputSplit, ReadCounts, Span
from streamidx.sources.arrays import compute_row_sizes
from streamidx.storage.directory import Directory
from streamidx.storage.files import FileRef, Record
from streamidx.storage.manifest import PositionsRef, StoreRef
from streamidx.vocabulary.runs import write_run

# Deleting a row rewrites its store, which must be quick and fit in any budget.
_MAX_STORE_BYTES = 20 * MB


class Chunk(Record, frozen=True):
    """One inverted batch. Its row numbers are local, so it stays valid when other sources change."""

    spans: PackedSpans
    span_row_counts: tuple[int, ...]  # the rows of the index from each span: its documents, or their passages
    segments: tuple[Segment, ...]
    stores: tuple[StoreRef, ...]
    fields: bytes
    skipped: FileRef | None
    columns: ColumnSelection
    source_bytes: int
    probes: tuple[FileRef, ...]
    versions: dict[str, str]  # of the process that analyzed it
    counts: ReadCounts = ReadCounts()

    @property
    def row_count(self) -> int:
        return sum(self.span_row_counts)

    @property
    def skipped_count(self) -> int:
        return sum(span.records - span.rows for span in self.spans)

    @property
    def record_count(self) -> int:
        return sum(span.records for span in self.spans)


class OversizedDocument(NamedTuple):
    """The result when a document does not fit in the task's `counting_bytes`."""

    spans: tuple[Span, ...]  # of the split, up to the end of the document's batch
    record: int  # counted from the start of the split
    memory: int  # bytes that the document needs


@dataclass(frozen=True)
class InvertSplitTask:
    split: InputSplit
    analyzer: Analyzer
    reading: Reading
    counting_bytes: int
    is_heavy: bool = False  # exceeds a worker's share, so the analyzer's pooled buffers are freed around it

    @property
    def memory(self) -> int:
        return self.split.memory + estimate_peak_bytes(self.counting_bytes)

    def run(self, directory: Directory) -> list[Chunk] | OversizedDocument:
        if not self.is_heavy:
            return self._invert(directory)
        self.analyzer.release()
        try:
            return self._invert(directory)
        finally:
            self.analyzer.release()

    def _invert(self, directory: Directory) -> list[Chunk] | OversizedDocument:
        chunks: list[Chunk] = []
        for batch in self.split.read():
            try:
                chunks.append(self._write_chunk(directory, batch))
            except DocumentTooLargeError as error:
                spans = (*(span for chunk in chunks for span in chunk.spans), *batch.spans)
                record = sum(chunk.record_count for chunk in chunks) + int(batch.record_numbers[error.row])
                return OversizedDocument(spans, record, error.memory)
            del batch
        return chunks

    def _write_chunk(self, directory: Directory, batch: Batch) -> Chunk:
        segments: list[Segment] = []
        stores: list[StoreRef] = []
        probes: list[pa.Table] = []
        rows_per_document = np.zeros(len(batch.texts), np.int64)
        for rows, document_rows, passages in transform_batch(
            batch, self.reading, self.analyzer.options, self.counting_bytes
        ):
            try:
                segments += self._write_segments(directory, rows, probes)
            except DocumentTooLargeError as error:
                raise DocumentTooLargeError(int(document_rows[error.row]), error.memory) from None
            stores += self._write_stores(directory, rows, passages)
            rows_per_document += np.bincount(document_rows, minlength=len(batch.texts))
            del rows
        span_bounds = compute_offsets(rows_per_document)[compute_offsets([span.rows for span in batch.spans])]
        skipped = None
        if batch.skipped:
            lines = b"".join(
                msgspec.json.encode({"place": record.location, "reason": record.reason}) + b"\n"
                for record in batch.skipped
            )
            skipped = directory.write_bytes("skipped.jsonl", [lines])
        return Chunk(
            spans=PackedSpans.pack(batch.spans),
            span_row_counts=tuple(np.diff(span_bounds).tolist()),
            segments=tuple(segments),
            stores=tuple(stores),
            fields=encode_schema(batch.fields | (PASSAGE_FIELDS if self.reading.passage_tokens else {})),
            skipped=skipped,
            columns=batch.columns,
            source_bytes=batch.source_bytes,
            probes=tuple(write_probes(directory, probes[0])) if probes else (),
            versions=self.analyzer.versions,
            counts=batch.counts,
        )

    def _write_stores(self, directory: Directory, batch: Batch, passages: PassageArrays | None) -> Iterator[StoreRef]:
        texts = batch.texts if self.reading.store_text else None
        arrays = [array for array in (batch.ids, texts, *batch.fields.values()) if array is not None]
        offsets = compute_offsets(sum(map(compute_row_sizes, arrays), np.ones(len(batch.texts), np.int64)))
        targets = np.linspace(0, offsets[-1], -(-offsets[-1] // _MAX_STORE_BYTES) + 1)
        for start, stop in pairwise(sorted(set(offsets.searchsorted(targets).tolist()))):
            yield write_store(
                directory,
                None if batch.ids is None else batch.ids[start:stop],
                batch.record_numbers[start:stop],
                None if texts is None else texts[start:stop],
                {name: values[start:stop] for name, values in batch.fields.items()},
                _get_column_names(batch),
                None if batch.column_lengths is None else batch.column_lengths[start:stop],
                None if passages is None else PassageArrays(*(array[start:stop] for array in passages)),
            )

    def _write_segments(self, directory: Directory, batch: Batch, probes: list[pa.Table]) -> Iterator[Segment]:
        """Also merge the batch's probes into `probes`, which has at most one table."""
        if (characters := make_character_probes(batch.texts, self.analyzer.options)) is not None:
            probes[:] = [merge_probes([*probes, characters])]
        rows = RowTexts(batch.texts, _get_column_names(batch), batch.column_lengths)
        with_positions = should_store_positions(self.reading, self.analyzer.options)
        for counts, sequence in analyze_rows(
            self.analyzer, rows, self.reading.boost_factors, with_positions, self.counting_bytes
        ):
            if counts.stems:
                probes[:] = [merge_probes([*probes, make_stem_probes(*counts.stems)])]
            positions = sequence and _write_positions(directory, sequence, counts.rows.size)
            yield _write_segment(directory, counts, positions)
            del counts, sequence


def _get_column_names(batch: Batch) -> tuple[str, ...]:
    return batch.columns.text or ("text",)


def _write_positions(directory: Directory, sequence: TokenSequence, row_count: int) -> PositionsRef:
    """A segment of over half a shard usually becomes a shard by itself, which then keeps this file."""
    is_shard = 2 * row_count > MAX_ROWS or 2 * BYTES_PER_POSITION * len(sequence.tokens) > SHARD_BYTES
    return (write_positions if is_shard else write_token_sequence)(directory, sequence)


def _write_segment(directory: Directory, counts: TermCounts, positions: PositionsRef | None) -> Segment:
    rows = counts.rows
    posting_lists = transpose(rows, counts.terms.size)
    run = write_run(directory, counts.terms, np.diff(posting_lists.offsets), sum_counts(posting_lists))
    return Segment(run, (SegmentPart(write_postings(directory, posting_lists, sum_counts(rows)), positions=positions),))
