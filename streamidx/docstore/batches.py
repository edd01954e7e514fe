"""Reads selected documents in batches of bounded size."""

from collections.abc import Iterator

import numpy as np

from streamidx.docstore.reader import DocumentReader
from streamidx.iteration import slice_by_size
from streamidx.kernels.types import I64
from streamidx.lazy import pa
from streamidx.options import MB

# Bytes of a batch. Rows that are out of order are read a window at a time, which decompresses each block of text once
# for the window. Reading a window takes twice its size.
_BATCH_BYTES, _WINDOW_BYTES = 4 * MB, 64 * MB
# Bytes that a row takes beside its values: offsets, and the indices that sort it.
_ROW_BYTES = 48


def estimate_field_bytes(documents: DocumentReader) -> int:
    """Return an upper bound on the mean size of a row's kept columns, whose lengths are not recorded."""
    return max((store.file.size // store.row_count for store in documents.stores if documents.has_fields), default=0)


def slice_rows(documents: DocumentReader, rows: I64, max_bytes: int, row_bytes: int) -> Iterator[I64]:
    """Split `rows` into parts of up to `max_bytes` of documents, where a row takes `row_bytes` beside its values."""
    sizes = documents.read_text_lengths(rows) + (estimate_field_bytes(documents) + row_bytes)
    return (rows[part] for part in slice_by_size(sizes, max_bytes))


def iter_document_batches(documents: DocumentReader, rows: I64) -> "Iterator[pa.RecordBatch]":
    """Yield the documents of `rows`, in the order given."""
    sizes = documents.read_id_lengths(rows) + documents.read_text_lengths(rows)
    sizes += estimate_field_bytes(documents) + _ROW_BYTES
    if np.all(rows[1:] >= rows[:-1]):
        yield from (documents.read_batch(rows[batch]) for batch in slice_by_size(sizes, _BATCH_BYTES))
        return
    for window in slice_by_size(sizes, _WINDOW_BYTES):
        distinct_rows, positions = np.unique(rows[window], return_inverse=True)
        sorted_documents = documents.read_batch(distinct_rows)
        for batch in slice_by_size(sizes[window], _BATCH_BYTES):
            yield sorted_documents.take(positions[batch])
        del sorted_documents
