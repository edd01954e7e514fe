"""Writes the documents file of up to 65,536 consecutive rows, from a source or from other such files."""

from collections.abc import Mapping, Sequence

import msgspec
import numpy as np
import pyarrow as pa

from streamidx.docstore.fields import encode_fields, read_field
from streamidx.docstore.ids import (
    IdReader,
    encode_automatic_ids,
    encode_explicit_ids,
    read_automatic_ids,
)
from streamidx.docstore.passages import PassageArrays, concatenate_passages, encode_passages, read_passages
from streamidx.docstore.texts import (
    Texts,
    compress_texts,
    concatenate_blocks,
    iter_filtered_blocks,
    read_column_lengths,
)
from streamidx.kernels.strings import strings_from_arrow
from streamidx.kernels.types import I32, I64, Bools
from streamidx.storage.directory import Directory
from streamidx.storage.files import FileRef
from streamidx.storage.manifest import StoreRef


def write_store(
    directory: Directory,
    ids: pa.Array | None,
    record_numbers: I64,
    texts: pa.Array | None,
    fields: Mapping[str, pa.Array],
    text_columns: tuple[str, ...],
    column_lengths: I32 | None,
    passages: PassageArrays | None = None,
) -> StoreRef:
    """Automatic ids count from 0 until the caller knows how many records come before."""
    has_passages = passages is not None
    first_id = int(record_numbers[0])
    stored_ids = (
        encode_automatic_ids(record_numbers - first_id) if ids is None else encode_explicit_ids(strings_from_arrow(ids))
    )
    file = _write_store_file(
        directory, stored_ids, None if texts is None else compress_texts(texts), column_lengths, fields, passages
    )
    has_text = texts is not None
    return StoreRef(
        file,
        len(record_numbers),
        first_id if ids is None else None,
        has_text,
        text_columns if has_text else (),
        has_passages,
    )


def rewrite_stores(
    directory: Directory, stores: Sequence[StoreRef], keep_masks: Sequence[Bools], schema: pa.Schema
) -> StoreRef:
    """One store with the kept rows of several, which agree in `has_text`, `text_columns` and `has_passages`."""
    first = stores[0]
    inputs = [(store, directory.open(store.file), mask) for store, mask in zip(stores, keep_masks, strict=True)]
    if first.first_id is None:
        kept_ids = IdReader(stores, directory).read(np.flatnonzero(np.concatenate(keep_masks)), with_suffixes=False)
        ids = encode_explicit_ids(kept_ids)
    else:
        numbers = np.concatenate([read_automatic_ids(directory, store)[mask] for store, _, mask in inputs])
        ids = encode_automatic_ids(numbers - first.first_id)
    blocks = [block for store, file, mask in inputs if store.has_text for block in iter_filtered_blocks(file, mask)]
    fields = {
        field.name: pa.concat_arrays(
            [read_field(file, field, store.row_count).filter(mask) for store, file, mask in inputs]
        )
        for field in schema
    }
    column_lengths = None
    if len(first.text_columns) > 1:
        column_lengths = np.concatenate([read_column_lengths(file, store)[mask] for store, file, mask in inputs])
    passages = None
    if first.has_passages:
        parts = [read_passages(file, store.row_count) for store, file, _ in inputs]
        passages = concatenate_passages(parts, np.concatenate(keep_masks))
    file = _write_store_file(
        directory, ids, concatenate_blocks(blocks) if blocks else None, column_lengths, fields, passages
    )
    return msgspec.structs.replace(first, file=file, row_count=int(sum(map(np.sum, keep_masks))))


def _write_store_file(
    directory: Directory,
    ids: Mapping[str, object],
    texts: Texts | None,
    column_lengths: I32 | None,
    fields: Mapping[str, pa.Array],
    passages: PassageArrays | None,
) -> FileRef:
    lengths = column_lengths.ravel() if texts and column_lengths is not None else None
    arrays = {
        **ids,
        "texts": texts,
        "column_lengths": lengths,
        **(encode_passages(passages) if passages else {}),
        **encode_fields(fields),
    }
    return directory.write_arrays("documents", arrays)
