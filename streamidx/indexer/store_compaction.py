"""Removes deleted rows from the document stores, and merges the small stores that appends leave."""

from collections.abc import Sequence

import msgspec

from streamidx.docstore.fields import decode_schema
from streamidx.docstore.writer import rewrite_stores
from streamidx.embeddings.vectors import rewrite_vectors
from streamidx.execution.task_runner import TaskRunner
from streamidx.indexer.segments import RowMask, unpack_mask
from streamidx.options import MB
from streamidx.storage.directory import Directory
from streamidx.storage.files import FORMAT_VERSION, Record, iter_file_refs
from streamidx.storage.manifest import StoreRef

# Adjacent stores under both limits are merged. Larger ones are not worth copying.
_SMALL_ROWS = 2048
_SMALL_BYTES = MB


class RewriteStoresTask(Record, frozen=True):
    stores: tuple[StoreRef, ...]
    masks: tuple[RowMask, ...]
    fields: bytes

    @property
    def memory(self) -> int:
        return 16 * MB + 3 * sum(file.size for file in iter_file_refs(self.stores))

    @property
    def is_unchanged(self) -> bool:
        return self.masks == (None,) and self.stores[0].file.format_version == FORMAT_VERSION

    def run(self, directory: Directory) -> StoreRef:
        kept = [unpack_mask(mask, store.row_count) for store, mask in zip(self.stores, self.masks, strict=True)]
        store = rewrite_stores(directory, self.stores, kept, decode_schema(self.fields))
        return msgspec.structs.replace(store, vectors=rewrite_vectors(directory, self.stores, kept))


def compact_stores(
    runner: TaskRunner, stores: Sequence[StoreRef], masks: Sequence[RowMask], fields: bytes
) -> tuple[StoreRef, ...]:
    groups: list[RewriteStoresTask] = []
    for store, mask in zip(stores, masks, strict=True):
        if not unpack_mask(mask, store.row_count).any():
            continue
        last = groups[-1] if groups else None
        if last and _is_small(last.stores) and _is_small([store]) and _have_same_layout(last.stores[0], store):
            groups[-1] = RewriteStoresTask((*last.stores, store), (*last.masks, mask), fields)
        else:
            groups.append(RewriteStoresTask((store,), (mask,), fields))
    rewritten = iter(runner.run("Rewriting documents", [group for group in groups if not group.is_unchanged]))
    return tuple(group.stores[0] if group.is_unchanged else next(rewritten) for group in groups)


def _have_same_layout(a: StoreRef, b: StoreRef) -> bool:
    has_same_model = (a.vectors and a.vectors.model) == (b.vectors and b.vectors.model)
    return has_same_model and (a.has_text, a.text_columns, a.has_passages) == (
        b.has_text,
        b.text_columns,
        b.has_passages,
    )


def _is_small(stores: Sequence[StoreRef]) -> bool:
    """A packed store does not count, since replacing it would rewrite its whole compound file."""
    return (
        not any(store.file.section for store in stores)
        and sum(store.row_count for store in stores) < _SMALL_ROWS
        and sum(store.file.size for store in stores) < _SMALL_BYTES
    )
