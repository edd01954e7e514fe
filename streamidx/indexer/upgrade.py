"""`upgrade`: converts an index to the current format, and adds the positions that its stored text can give."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np

from streamidx.analysis import Analyzer, estimate_dictionary_memory
from streamidx.docstore.fields import encode_schema
from streamidx.docstore.reader import DocumentReader
from streamidx.errors import InputError
from streamidx.execution.progress import ProgressCallback
from streamidx.indexer.commit import commit, materialize, set_totals
from streamidx.indexer.compound_files import pack_files
from streamidx.indexer.pending import PendingIndex
from streamidx.indexer.report import Report
from streamidx.indexer.row_analysis import RowTexts, analyze_rows
from streamidx.indexer.segments import BYTES_PER_POSITION
from streamidx.indexer.writer import IndexWriter, open_writer
from streamidx.kernels.sparse import compute_offsets
from streamidx.kernels.types import I64
from streamidx.messages import get_logger
from streamidx.options import MB, Analysis, Running
from streamidx.postings.positions import write_positions
from streamidx.postings.reader import ShardReader
from streamidx.postings.tokens import TokenSequence, concatenate_tokens
from streamidx.reader.compatibility import RECOUNTING_BYTES, compute_recounting_limit, verify_index
from streamidx.storage.directory import Directory
from streamidx.storage.files import FORMAT_VERSION, Record
from streamidx.storage.index_directory import read_committed_manifest
from streamidx.storage.manifest import (
    JOINED_COLUMN_SEPARATOR,
    Manifest,
    PositionsRef,
    ShardRef,
    StoreRef,
    VocabularyRef,
)
from streamidx.vocabulary.reader import Vocabulary

log = get_logger(__name__)

# For one store's text.
_TEXT_BYTES = 48 * MB


class AddPositionsTask(Record, frozen=True):
    """Tokenizes the stored text of one shard again."""

    shard: ShardRef
    stores: tuple[StoreRef, ...]  # those that overlap the shard
    first_row: int  # of the shard, counted from the first of `stores`
    default_column: str  # for a store that does not record its text columns
    analysis: Analysis
    vocabulary: VocabularyRef

    @property
    def memory(self) -> int:
        postings = self.shard.postings
        return RECOUNTING_BYTES + _TEXT_BYTES + BYTES_PER_POSITION * postings.total_length + 32 * postings.term_count

    def run(self, directory: Directory) -> PositionsRef:
        term_ids = ShardReader(directory, self.shard.postings, self.shard.weights).read_term_ids()
        sequences = list(self._iter_sequences(directory))
        if not all(np.isin(sequence.term_ids, term_ids, assume_unique=True).all() for sequence in sequences):
            raise InputError(
                "The stored text now gives other terms than the index has, so positions cannot be added. Install the "
                "versions that `streamidx info` lists, or build the index again."
            )
        return write_positions(directory, concatenate_tokens(sequences, term_ids))

    def _iter_sequences(self, directory: Directory) -> Iterator[TokenSequence]:
        analyzer, vocabulary = Analyzer(self.analysis), Vocabulary(self.vocabulary, directory)
        documents = DocumentReader(self.stores, encode_schema({}), directory)
        for position, (store, rows) in enumerate(zip(self.stores, documents.iter_store_rows(), strict=True)):
            is_in_shard = (rows >= self.first_row) & (rows < self.first_row + self.shard.postings.row_count)
            lengths, rows = documents.read_column_lengths(position), rows[is_in_shard]
            names = store.text_columns or (self.default_column,)
            texts = RowTexts(documents.read_texts(rows), names, None if lengths is None else lengths[is_in_shard])
            memory = compute_recounting_limit(documents, rows)
            for counts, sequence in analyze_rows(analyzer, texts, {}, True, memory):
                assert sequence is not None
                yield sequence._replace(term_ids=vocabulary.scan_find(counts.terms).term_ids)


def upgrade(path: Path, running: Running, progress: ProgressCallback | None = None) -> Report:
    reserved_bytes = estimate_dictionary_memory(Analysis.from_stored(read_committed_manifest(path).analysis))
    with open_writer(path, running, progress, reserved_bytes=reserved_bytes) as writer:
        manifest = writer.manifest
        pending = PendingIndex.from_manifest(writer.directory, manifest)
        pending.origin = manifest.origin
        pending.versions = verify_index(writer.open_reader())
        is_current = (manifest.format_version, manifest.versions) == (FORMAT_VERSION, pending.versions)
        if is_current and not _plan_positions(manifest, pending):
            report = set_totals(manifest, Report())
        else:
            writer.begin("upgrade", FORMAT_VERSION, {})
            with writer.roll_back_on_input_error():
                report = writer.retry_after_corruption(lambda: _upgrade(writer, pending))
        if pending.analysis.supports_positions and not all(shard.positions for shard in writer.manifest.shards):
            log.warning("Rows whose text is not stored have no positions. To get them, build again with --positions.")
        return report


def _upgrade(writer: IndexWriter, pending: PendingIndex) -> Report:
    manifest = materialize(writer, pending, may_be_empty=True, packs_files=False)
    if tasks := _plan_positions(manifest, pending):
        positions = dict(zip((task.shard for task in tasks), writer.run("Adding positions", tasks), strict=True))
        shards = tuple(msgspec.structs.replace(s, positions=positions.get(s, s.positions)) for s in manifest.shards)
        reading = dataclasses.replace(pending.reading, positions=pending.reading.positions or None)
        manifest = msgspec.structs.replace(manifest, shards=shards, reading=reading.to_json())
    return commit(writer, pack_files(writer, manifest), Report())


def _plan_positions(manifest: Manifest, pending: PendingIndex) -> Sequence[AddPositionsTask]:
    """Return a task for each shard that lacks positions and whose text is all stored."""
    store_offsets = compute_offsets([store.row_count for store in manifest.stores])
    column = JOINED_COLUMN_SEPARATOR.join(_list_format1_columns(manifest.stores, store_offsets, pending)) or "text"
    shard_offsets = compute_offsets([shard.postings.row_count for shard in manifest.shards]).tolist()
    tasks = []
    for shard, start, stop in zip(manifest.shards, shard_offsets, shard_offsets[1:], strict=False):
        first = int(store_offsets.searchsorted(start, "right")) - 1
        stores = manifest.stores[first : store_offsets.searchsorted(stop)]
        if not shard.positions and pending.analysis.supports_positions and all(store.has_text for store in stores):
            first_row = start - int(store_offsets[first])
            tasks.append(AddPositionsTask(shard, stores, first_row, column, pending.analysis, manifest.vocabulary))
    return tasks


def _list_format1_columns(stores: Sequence[StoreRef], store_offsets: I64, pending: PendingIndex) -> Sequence[str]:
    """Return the text columns of all the sources whose stores do not record them."""
    names: dict[str, None] = {}
    first_row = 0
    for entry in pending.registry:
        position = int(store_offsets.searchsorted(first_row, "right")) - 1
        if entry.rows and entry.columns and not stores[position].text_columns:
            names |= dict.fromkeys(entry.columns.text)
        first_row += entry.rows
    return list(names) or pending.reading.text_column
