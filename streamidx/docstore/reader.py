"""Reads ids, texts and kept columns by row, across all the stores of an index."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from streamidx.concurrency import cached_property
from streamidx.docstore.fields import decode_schema, read_field
from streamidx.docstore.ids import DOCUMENT_ID_FIELD, IdReader, IdsView, read_automatic_ids
from streamidx.docstore.passages import PassageArrays, concatenate_passages, read_passages
from streamidx.docstore.texts import TextReader, read_column_lengths, read_text_lengths
from streamidx.kernels.sparse import compute_offsets, partition_positions
from streamidx.kernels.types import I32, I64, U32
from streamidx.lazy import pa
from streamidx.storage.array_file import MappedFile
from streamidx.storage.directory import Directory
from streamidx.storage.manifest import StoreRef


class DocumentReader:
    """Rows must be in range. They may come in any order, and more than once."""

    def __init__(self, stores: Sequence[StoreRef], fields: bytes, directory: Directory) -> None:
        self.stores, self._directory = stores, directory
        self._encoded_fields = fields
        self._row_counts = [store.row_count for store in stores]
        self.store_offsets = compute_offsets(self._row_counts)  # each store's first row, and then the row count
        self.has_text = any(store.has_text for store in stores)
        self.has_automatic_ids = any(store.first_id is not None for store in stores)
        self.has_passages = any(store.has_passages for store in stores)

    @cached_property
    def fields(self) -> "pa.Schema":
        """The kept columns."""
        return decode_schema(self._encoded_fields)

    @property
    def has_fields(self) -> bool:
        return bool(self._encoded_fields and self.fields)

    def select_stores(self, positions: slice) -> "DocumentReader":
        """Return a reader of some of the stores, whose rows count from the first of those."""
        return DocumentReader(self.stores[positions], self._encoded_fields, self._directory)

    def iter_store_rows(self) -> Iterator[I64]:
        """Yield the rows of each store, which are the cheapest batches to read."""
        return map(np.arange, self.store_offsets[:-1], self.store_offsets[1:])

    def find_hash_matches(self, hashes: U32) -> I64:
        """Return the sorted rows whose explicit id has one of some distinct hashes."""
        return self._ids.find_hash_matches(hashes)

    def read_ids(self, rows: I64) -> "pa.Array":
        return self._ids.read(rows, with_suffixes=True).to_arrow()

    def list_ids(self, rows: I64) -> list[str]:
        return self._ids.read(rows, with_suffixes=True).to_list()

    def get_ids_view(self) -> IdsView:
        return self._ids.get_view()

    def read_document_ids(self, rows: I64) -> "pa.Array":
        """Like `read_ids`, but a passage gives the id of its document."""
        return self._ids.read(rows, with_suffixes=False).to_arrow()

    def scan_ids(self, rows: I64) -> "pa.Array":
        """Like `read_ids`, for a job with a memory budget: only one store's pages are resident at a time."""
        return self._gather(rows, pa.large_string(), lambda i, _, local: [self.read_ids(local + self.store_offsets[i])])

    def read_id_lengths(self, rows: I64) -> I64:
        """Return each id's size in bytes. As in `scan_ids`, only one store's pages are resident at a time."""
        order, lengths = rows.argsort(), np.empty_like(rows)
        for position, selection, _ in partition_positions(self._row_counts, rows[order]):
            with self._directory.scan(self.stores[position].file):
                offsets = self._ids.compute_offsets(rows[order[selection]], with_suffixes=True)
            lengths[order[selection]] = np.diff(offsets)
        return lengths

    def read_record_numbers(self, position: int) -> I64:
        """Return the automatic ids of one store's rows, ascending."""
        return read_automatic_ids(self._directory, self.stores[position])

    def read_passages(self, start_row: int, stop_row: int) -> PassageArrays:
        """A row that is a whole document is its passage 0."""
        first, stop = self.store_offsets.searchsorted([start_row + 1, stop_row]) - [1, 0]
        parts = [read_passages(self._directory.open(store.file), store.row_count) for store in self.stores[first:stop]]
        return concatenate_passages(parts, np.arange(start_row, stop_row) - self.store_offsets[first])

    def read_texts(self, rows: I64) -> "pa.Array":
        """A row whose text was not stored is null. Only one store's pages are resident at a time."""

        def read_store(position: int, file: MappedFile, local_rows: I64) -> list[pa.Array]:
            if not self.stores[position].has_text:
                return [pa.nulls(len(local_rows), pa.large_string())]
            return [self.texts.read(local_rows + self.store_offsets[position]).to_arrow()]

        return self._gather(rows, pa.large_string(), read_store)

    def list_texts(self, rows: I64) -> list[str | None]:
        """Like `read_texts`, for a page of hits."""
        texts = self.texts.read(rows).to_list()
        return [text if text or self.has_row_text(row) else None for row, text in zip(rows, texts, strict=True)]

    def has_row_text(self, row: int) -> bool:
        return self.stores[int(self.store_offsets.searchsorted(row, "right")) - 1].has_text

    def read_text_lengths(self, rows: I64) -> I64:
        """Return each text's size in bytes, which is 0 where it was not stored."""
        order, lengths = rows.argsort(), np.zeros(len(rows), np.int64)
        for i, selection, local_rows in partition_positions(self._row_counts, rows[order]):
            if self.stores[i].has_text:
                lengths[order[selection]] = read_text_lengths(self._directory.open(self.stores[i].file))[local_rows]
        return lengths

    def read_column_lengths(self, position: int) -> I32 | None:
        """Return what `sources.split_columns` needs to split one store's texts into its `text_columns`."""
        store = self.stores[position]
        return read_column_lengths(self._directory.open(store.file), store) if len(store.text_columns) > 1 else None

    def read_field(self, field: "pa.Field", rows: I64) -> "pa.Array":
        return self._gather(rows, field.type, lambda i, file, local: [self._read_store_field(i, file, field, local)])

    def _read_store_field(
        self, position: int, file: MappedFile, field: "pa.Field", rows: I64 | None = None
    ) -> "pa.Array":
        """Read some rows of a store's column, by default all. The `document_id` of passages is read from their ids."""
        store = self.stores[position]
        if store.has_passages and field.name == DOCUMENT_ID_FIELD:
            rows = np.arange(store.row_count) if rows is None else rows
            return self.read_document_ids(rows + self.store_offsets[position]).cast(field.type)
        values = read_field(file, field, store.row_count)
        return values if rows is None else values.take(rows)

    def iter_store_fields(self) -> "Iterator[tuple[slice, Callable[[pa.Field], pa.Array]]]":
        """Yield each store's rows, and a function that reads a whole kept column of it without copying."""
        for position, (store, first_row) in enumerate(zip(self.stores, self.store_offsets.tolist(), strict=False)):
            with self._directory.scan(store.file) as file:
                rows = slice(first_row, first_row + store.row_count)
                yield rows, functools.partial(self._read_store_field, position, file)

    @property
    def schema(self) -> "pa.Schema":
        """A kept column that is itself named `id` or `text` gets a `_` added."""
        reserved_names = ["id", "text"] if self.has_text else ["id"]
        fields = [pa.field(name, pa.large_string()) for name in reserved_names]
        for field in self.fields:
            name = field.name
            while name in reserved_names or (name != field.name and name in self.fields.names):
                name += "_"
            fields.append(field.with_name(name))
        return pa.schema(fields)

    def read_batch(self, rows: I64) -> "pa.RecordBatch":
        columns = [self.read_ids(rows), *([self.read_texts(rows)] if self.has_text else [])]
        columns += [self.read_field(field, rows) for field in self.fields]
        return pa.RecordBatch.from_arrays(columns, schema=self.schema)

    def _gather(
        self, rows: I64, data_type: "pa.DataType", read_store: "Callable[[int, MappedFile, I64], list[pa.Array]]"
    ) -> "pa.Array":
        """Call `read_store` with each store's position, file and sorted distinct rows, and restore the order."""
        is_sorted = np.all(rows[1:] > rows[:-1])
        distinct_rows, order = (rows, None) if is_sorted else np.unique(rows, return_inverse=True)
        arrays = []
        for position, _, local_rows in partition_positions(self._row_counts, distinct_rows):
            with self._directory.scan(self.stores[position].file) as file:
                arrays += read_store(position, file, local_rows)
        values = pa.concat_arrays(arrays) if arrays else pa.nulls(0, data_type)
        return values if order is None else values.take(order)

    @cached_property
    def texts(self) -> TextReader:
        """For hits: unlike `read_texts`, it leaves the pages resident."""
        stores, directory = self.stores, self._directory
        return TextReader(self._row_counts, lambda position: directory.open(stores[position].file))

    @cached_property
    def _ids(self) -> IdReader:
        return IdReader(self.stores, self._directory)
