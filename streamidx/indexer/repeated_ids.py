"""Counts the rows whose id an earlier row has too."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np
import numpy.typing as npt

from streamidx.docstore.id_table import hash_ids
from streamidx.docstore.ids import IdReader
from streamidx.docstore.reader import DocumentReader
from streamidx.execution.task_runner import TaskRunner
from streamidx.indexer.report import Report
from streamidx.iteration import group_by_size
from streamidx.kernels.jit import kernel
from streamidx.kernels.sparse import sort_unique
from streamidx.kernels.strings import Strings, strings_from_arrow
from streamidx.kernels.types import I64
from streamidx.storage.directory import Directory
from streamidx.storage.manifest import Manifest, StoreRef
from streamidx.storage.spill import DistinctCounter

# Added rows up to which their ids are looked up in each store. With more, reading every id takes about as long.
_MAX_LOOKUP_ROWS = 4096
# Rows whose stores are mapped at once.
_MAX_MAPPED_ROWS = 1 << 18
# The ids of the largest store, as stored and decoded.
_HASHING_BYTES = 48 << 20


class _HashIdsTask(NamedTuple):
    store: StoreRef

    @property
    def memory(self) -> int:
        return _HASHING_BYTES

    def run(self, directory: Directory) -> npt.NDArray[np.uint64]:
        return hash_strings(IdReader([self.store], directory).read(np.arange(self.store.row_count), with_suffixes=True))


def update_repeated_id_count(runner: TaskRunner, manifest: Manifest, report: Report) -> Manifest:
    """Make the count of the manifest and of the report include the last `report.added` rows."""
    documents = DocumentReader(manifest.stores, manifest.fields, runner.directory)
    report.repeated_ids = 0
    if not documents.has_automatic_ids:
        report.repeated_ids = _count_repeated_ids(runner, documents, manifest, report.added)
    return msgspec.structs.replace(manifest, repeated_id_count=report.repeated_ids)


def _count_repeated_ids(runner: TaskRunner, documents: DocumentReader, manifest: Manifest, added_count: int) -> int:
    """Ids are compared by 64-bit hash: a billion distinct ids have a 3% chance of counting as one repeat."""
    # A lookup finds a passage by its document's id, and so would miss a whole document that has the passage's id.
    is_mixed = len({store.has_passages for store in documents.stores}) > 1
    if manifest.repeated_id_count is None or added_count > _MAX_LOOKUP_ROWS or is_mixed:
        counter = DistinctCounter()
        for _, hashes in runner.execute(map(_HashIdsTask, manifest.stores)):
            counter.add(hashes)
        return manifest.document_count - counter.count()
    first_added = manifest.document_count - added_count
    added_rows = np.arange(first_added, manifest.document_count)
    unseen = sort_unique(_hash_row_ids(documents, added_rows))
    lookup_hashes = sort_unique(hash_ids(strings_from_arrow(documents.read_document_ids(added_rows))))
    for first_row, part in _iter_parts(runner.directory, manifest):
        rows = part.find_hash_matches(lookup_hashes)
        unseen = unseen[~np.isin(unseen, _hash_row_ids(part, rows[rows < first_added - first_row]))]
    return manifest.repeated_id_count + added_count - len(unseen)


def _iter_parts(directory: Directory, manifest: Manifest) -> Iterator[tuple[int, DocumentReader]]:
    """Yield the first row and a reader of each group of stores. Its files are unmapped when it is dropped."""
    first_row = 0
    for stores in group_by_size(manifest.stores, lambda store: store.row_count, _MAX_MAPPED_ROWS):
        yield first_row, DocumentReader(stores, manifest.fields, directory.open_snapshot(s.file for s in stores))
        first_row += sum(store.row_count for store in stores)


def _hash_row_ids(documents: DocumentReader, rows: I64) -> npt.NDArray[np.uint64]:
    return hash_strings(strings_from_arrow(documents.read_ids(rows)))


def hash_strings(strings: Strings) -> npt.NDArray[np.uint64]:
    hashes = np.empty(strings.size, np.int64)
    _hash_strings(strings, hashes)
    return hashes.view(np.uint64)


@kernel
def _hash_strings(strings: Strings, hashes: I64) -> None:
    """A multiply-xorshift step for each byte, with the multiplier of xorshift64*."""
    for i in range(len(hashes)):
        state = strings.offsets[i + 1] - strings.offsets[i]
        for byte in strings.data[strings.offsets[i] : strings.offsets[i + 1]]:
            state = (state * 257 + byte) * 0x2545F4914F6CDD1D
            state ^= (state >> 32) & 0xFFFFFFFF
        hashes[i] = state
