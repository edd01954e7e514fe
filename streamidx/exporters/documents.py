"""`select`: streams documents out of an index, with their text columns as they came."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa

from streamidx.docstore.batches import slice_rows
from streamidx.execution.memory import RESERVED_BYTES
from streamidx.execution.progress import ProgressCallback, ProgressUpdate, resolve_progress
from streamidx.exporters.row_files import write_rows
from streamidx.iteration import map_in_order
from streamidx.kernels.sparse import partition_positions
from streamidx.kernels.types import I64
from streamidx.options import MB, Running, count_usable_cores
from streamidx.reader.index_reader import IndexReader
from streamidx.sources import split_columns
from streamidx.sources.arrays import STRINGS
from streamidx.storage.outputs import stage_output_file

# A batch's decoded size. It is also a Parquet row group.
_BATCH_BYTES = 16 * MB
# Reading a batch holds its compressed blocks, its pieces and their concatenation, and writing it one more copy.
_COPIES_PER_BATCH = 4
# What a row is taken to cost beside its text and its kept columns.
_BYTES_PER_ROW = 256


class DocumentExport:
    """The columns are those of `Index.documents`, except that several text columns replace the joined `text`."""

    def __init__(self, reader: IndexReader, running: Running, progress: ProgressCallback | None) -> None:
        self._documents, self._running, self._progress = reader.documents, running, resolve_progress(progress)
        stores, schema = self._documents.stores, self._documents.schema
        self._text_columns: list[str] = []
        self._merged_columns: set[str] = set()
        if any(len(store.text_columns) > 1 for store in stores):
            names = dict.fromkeys(name for store in stores if store.has_text for name in store.text_columns or ["text"])
            self._text_columns = list(names)
            self._merged_columns = {
                field.name for field in self._documents.fields if field.name in names and self._can_merge_column(field)
            }
            fields = [schema.field("id")]
            fields += [pa.field(name, pa.large_string()) for name in names if name not in self._merged_columns]
            schema = _make_unique_schema([*fields, *self._documents.fields])
        self.schema = schema

    def _can_merge_column(self, field: pa.Field) -> bool:
        """Whether a kept column can stand for the text column of its name, so that it is written once.

        A passage has only a part of the kept value, and only a string can take the text of a row that kept none.
        """
        return not self._documents.has_passages and (field.type in STRINGS or not self._has_unkept_text(field))

    def _has_unkept_text(self, field: pa.Field) -> bool:
        """An append or a merge may have added rows that have the text column but did not keep it."""
        documents = self._documents
        for position, (_, read_kept) in enumerate(documents.iter_store_fields()):
            store = documents.stores[position]
            names = store.text_columns or ("text",)
            if store.has_text and field.name in names and (values := read_kept(field)).null_count:
                lengths = documents.read_column_lengths(position)
                if lengths is None or (lengths[np.asarray(values.is_null()), names.index(field.name)] > 0).any():
                    return True
        return False

    def iter_batches(self, row_arrays: Iterable[I64]) -> Iterator[pa.RecordBatch]:
        """Yield the rows in the order given. Batches are read on several threads, within the memory budget."""
        workers = self._running.workers or count_usable_cores()
        fitting = (self._running.memory - RESERVED_BYTES) // (_COPIES_PER_BATCH * _BATCH_BYTES)
        done = 0
        with ThreadPoolExecutor(workers, "streamidx") as executor:
            parts = (
                part for rows in row_arrays for part in slice_rows(self._documents, rows, _BATCH_BYTES, _BYTES_PER_ROW)
            )
            for batch in map_in_order(executor, self._read_batch, parts, max(1, min(fitting, workers + 1))):
                done += len(batch)
                yield batch
                del batch
                self._progress(ProgressUpdate("Writing documents", done, None, "rows"))

    def _read_batch(self, rows: I64) -> pa.RecordBatch:
        documents = self._documents
        if not self._text_columns:
            return documents.read_batch(rows)
        texts = dict(zip(self._text_columns, self._read_text_columns(rows), strict=True))
        kept_columns = []
        for field in documents.fields:
            values = documents.read_field(field, rows)
            if field.name in self._merged_columns:
                values = _fill_missing_values(values, texts.pop(field.name))
            kept_columns.append(values)
        return pa.record_batch([documents.scan_ids(rows), *texts.values(), *kept_columns], schema=self.schema)

    def _read_text_columns(self, rows: I64) -> list[pa.Array]:
        documents, pieces = self._documents, []
        distinct_rows, order = np.unique(rows, return_inverse=True)
        for position, selection, local_rows in partition_positions(np.diff(documents.store_offsets), distinct_rows):
            lengths = documents.read_column_lengths(position)
            texts = documents.read_texts(distinct_rows[selection])
            cells = split_columns(texts, None if lengths is None else lengths[local_rows])
            by_name = dict(zip(documents.stores[position].text_columns or ["text"], cells, strict=True))
            pieces.append([by_name.get(name, pa.nulls(len(texts), texts.type)) for name in self._text_columns])
        return [pa.concat_arrays(column).take(order) for column in zip(*pieces, strict=True)]


def _make_unique_schema(fields: list[pa.Field]) -> pa.Schema:
    """A field whose name is in use gets `_` added, until the name is no other field's."""
    original_names, renamed = {field.name for field in fields}, {}
    for field in fields:
        name = field.name
        while name in renamed or (name != field.name and name in original_names):
            name += "_"
        renamed[name] = field.with_name(name)
    return pa.schema(renamed.values())


def _fill_missing_values(kept_values: pa.Array, texts: pa.Array) -> pa.Array:
    """Take the text column's cell for the rows of an append or a merge that did not keep that column."""
    import pyarrow.compute as pc

    if not kept_values.null_count or kept_values.type not in STRINGS:
        return kept_values
    return pc.coalesce(kept_values.cast(texts.type), texts).cast(kept_values.type)


def export_documents(
    reader: IndexReader,
    row_arrays: Iterable[I64],
    path: Path,
    running: Running,
    overwrite: bool,
    progress: ProgressCallback | None,
) -> int:
    """Return the number of rows written."""
    export, row_counts = DocumentExport(reader, running, progress), []

    def iter_counted() -> Iterator[I64]:
        for rows in row_arrays:
            row_counts.append(len(rows))
            yield rows

    with stage_output_file(path, overwrite) as staged_path:
        write_rows(staged_path, export.schema, export.iter_batches(iter_counted()))
    return sum(row_counts)
