"""IndexReader: the vocabulary, shards, stored fields and weighting of one manifest."""

import contextlib
import os
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from streamidx.concurrency import cached_property
from streamidx.docstore.reader import DocumentReader
from streamidx.embeddings.vectors import VectorReader
from streamidx.errors import DamagedIndexError, OptionError, StorageError
from streamidx.kernels.sparse import compute_offsets
from streamidx.kernels.types import I64
from streamidx.options import Analysis, Weighting
from streamidx.postings.inverted import InvertedRows
from streamidx.postings.reader import ShardReader
from streamidx.reader.matrix import build_weighted_matrix
from streamidx.storage.directory import Directory
from streamidx.storage.files import Record, iter_file_refs
from streamidx.storage.index_directory import read_committed_manifest
from streamidx.storage.manifest import MANIFEST, Manifest, compute_digest
from streamidx.vocabulary.reader import Vocabulary
from streamidx.weighting import compute_idfs, make_scheme

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class IndexReader:
    """Thread-safe. A writer, which holds the lock, constructs one directly; everyone else calls `open`."""

    def __init__(self, directory: Directory, manifest: Manifest) -> None:
        self.directory, self.manifest = directory, manifest
        self.path, self._absolute_path = directory.path, directory.path.absolute()
        # Retrievers reopen before each query, so a manifest file that was found to be unchanged is not parsed again.
        self._manifest_path = self._absolute_path / MANIFEST
        self._manifest_content: bytes | None = None
        self.document_count = manifest.document_count
        self.analysis, self.weighting = Analysis.from_stored(manifest.analysis), Weighting(**manifest.weighting)
        self.scheme = make_scheme(self.weighting, self.document_count)
        self.vocabulary = Vocabulary(manifest.vocabulary, directory)
        self.documents = DocumentReader(manifest.stores, manifest.fields, directory)
        # The first row of each shard, and then the row count.
        self.shard_offsets = compute_offsets([shard.postings.row_count for shard in manifest.shards])
        self.shards = [
            ShardReader(directory, shard.postings, shard.weights, first_row, shard.positions)
            for shard, first_row in zip(manifest.shards, self.shard_offsets.tolist(), strict=False)
        ]

    @classmethod
    def open(cls, path: Path) -> Self:
        """Open the latest commit as a snapshot, which later writes do not change."""
        directory, manifest = Directory(path), read_committed_manifest(path)
        while True:
            try:
                return cls(directory.open_snapshot(iter_file_refs(manifest)), manifest)
            except DamagedIndexError:
                # Readers take no lock, so a writer may have committed and deleted files since the manifest was read.
                previous, manifest = manifest, read_committed_manifest(path)
                if manifest == previous:
                    raise

    def reopen(self) -> Self:
        """Return a reader of the latest commit, or this one if it is that. The working directory may have changed."""
        content = None
        with contextlib.suppress(OSError):  # `read_committed_manifest` names the cause.
            content = self._manifest_path.read_bytes()
        if content is None or content != self._manifest_content:
            if read_committed_manifest(self._absolute_path) != self.manifest:
                return self.open(self._absolute_path)
            self._manifest_content = content
        return self

    @property
    def shape(self) -> tuple[int, int]:
        """The row count and the column count of the TF-IDF matrix."""
        return self.document_count, self.manifest.vocabulary.column_count

    @cached_property
    def snapshot_ref(self) -> "SnapshotRef":
        ref = SnapshotRef(bytes(self._absolute_path), compute_digest(self.manifest))
        _open_readers[ref] = self
        return ref

    @cached_property
    def vectors(self) -> VectorReader:
        """Raises an error that says how to get vectors, unless every row has one."""
        return VectorReader(self.directory, self.manifest.stores, self.path)

    def require_positions(self, feature: str) -> None:
        """Raise an error that says how to get positions, unless every shard has them."""
        if all(shard.positions for shard in self.shards):
            return
        if not self.analysis.supports_positions:
            advice = "They need single words as terms: build it without --char-ngrams, and with --ngrams from 1."
        elif all(store.has_text for store in self.manifest.stores):
            advice = f"Run `streamidx upgrade {self.path}` to add them from the stored text."
        else:
            advice = "Its text is not stored, so build it again with --positions."
        raise OptionError(f"{feature} needs token positions, which {self.path} lacks. {advice}")

    def find_shard(self, row: int) -> int:
        """Return the position of the shard that holds a row."""
        return int(self.shard_offsets.searchsorted(row, "right")) - 1

    def read_list_df(self, shard: ShardReader, postings: InvertedRows) -> I64:
        """Return the df of each of a shard's posting lists, or 0 if its term is pruned."""
        df = np.diff(postings.lists.offsets) if len(self.shards) == 1 else shard.read_df()
        if df is None:
            return self.vocabulary.read_df(postings.term_ids)
        return self.vocabulary.mask_pruned(postings.term_ids, df)

    def read_matrix(self, shard: ShardReader) -> "csr_array":
        """Return a shard's rows of the TF-IDF matrix."""
        lists, lengths, term_ids = postings = shard.read_postings()
        idfs, columns = (
            compute_idfs(self.scheme, self.read_list_df(shard, postings)),
            self.vocabulary.find_columns(term_ids),
        )
        return build_weighted_matrix(self.scheme, lists, lengths, idfs, columns, self.shape[1])


class SnapshotRef(Record, frozen=True):
    """Names one commit of an index for a task or a pickle, in any process."""

    path: bytes
    digest: str

    def open(self) -> IndexReader:
        """Reuse this process's reader if there is one."""
        return _open_readers.get(self) or self.reopen()

    def reopen(self) -> IndexReader:
        """Open the index, which must still be at this commit."""
        reader = IndexReader.open(Path(os.fsdecode(self.path)))
        if compute_digest(reader.manifest) != self.digest:
            raise StorageError(f"{reader.path} changed after it was opened. Try again once nothing writes to it.")
        return reader


_open_readers: weakref.WeakValueDictionary[SnapshotRef, IndexReader] = weakref.WeakValueDictionary()
