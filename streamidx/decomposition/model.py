"""Lsa: a saved result of `lsa`, and the layout of its directory."""

import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import field

from streamidx.concurrency import cached_property
from streamidx.errors import StorageError
from streamidx.exporters.labels import IDS, VOCABULARY
from streamidx.kernels.types import F32
from streamidx.reader.index_reader import IndexReader
from streamidx.storage.files import Record, iter_file_refs
from streamidx.storage.manifest import VocabularyRef
from streamidx.vectorizer import Provenance, Vectorizer, restore

FILES = SUMMARY, DOCUMENTS, COMPONENTS, TERMS, *_ = (
    "lsa.json",
    "documents.npy",
    "components.npy",
    "terms.zip",
    IDS,
    VOCABULARY,
)


class Summary(Record, frozen=True):
    explained_variance: list[float] = field(name="explained_variance")
    explained_variance_ratio: list[float] = field(name="explained_variance_ratio")
    singular_values: list[float] = field(name="singular_values")
    top_terms: list[list[str]] = field(name="top_terms")
    # Subtracted from each projection: the projected mean with --center, else zeros.
    offset: list[float] = field(name="offset")
    options: dict[str, Any] = field(name="options")
    documents: int = field(name="documents")
    vocabulary: VocabularyRef = field(name="vocabulary")  # its files are in TERMS
    provenance: Provenance | None = field(name="provenance", default=None)  # and so are these


def copy_terms(reader: IndexReader, path: Path) -> None:
    """Copy the vocabulary files to a zip archive, so that `Lsa.transform` does not depend on the index."""
    with zipfile.ZipFile(path, "w") as archive:
        for ref, content in reader.vocabulary.read_files():
            archive.writestr(zipfile.ZipInfo(ref.name), content)
        for ref in reader.manifest.probes or ():
            archive.writestr(zipfile.ZipInfo(ref.name), reader.directory.read_bytes(ref))


class Lsa:
    """Its files are memory-mapped, so it stays valid if the directory is overwritten."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._translate_read_errors():
            self._summary = summary = msgspec.json.decode((path / SUMMARY).read_bytes(), type=Summary)
            self.documents: F32 = np.load(path / DOCUMENTS, mmap_mode="r")
            self.components: F32 = np.load(path / COMPONENTS, mmap_mode="r")
            self._terms, self._ids = (_map_file(path / name) for name in (TERMS, IDS))
        self.explained_variance = np.array(summary.explained_variance)
        self.explained_variance_ratio = np.array(summary.explained_variance_ratio)
        self.singular_values = np.array(summary.singular_values)
        self.top_terms = summary.top_terms

    def __repr__(self) -> str:
        return (
            f"<streamidx.Lsa {str(self.path)!r}: {len(self.documents):,} documents, {len(self.components)} components>"
        )

    def ids(self) -> list[str]:
        """The id of each row of `documents`."""
        with self._translate_read_errors():
            return pq.ParquetFile(pa.BufferReader(self._ids)).read()["id"].to_pylist()

    def transform(self, texts: Iterable[str | None]) -> F32:
        """Project new texts into the same space as `documents`."""
        return self._vectorizer.transform(texts) @ self.components.T - np.array(self._summary.offset, np.float32)

    @cached_property
    def _vectorizer(self) -> Vectorizer:
        summary = self._summary
        with self._translate_read_errors(), zipfile.ZipFile(pa.BufferReader(self._terms)) as archive:
            files = {ref.name: archive.read(ref.name) for ref in iter_file_refs(summary)}
        return restore(summary.options, summary.documents, summary.vocabulary, files, summary.provenance)

    @contextmanager
    def _translate_read_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, ValueError, KeyError, msgspec.DecodeError, zipfile.BadZipFile) as error:
            raise StorageError(f"{self.path} is not a whole result of `streamidx lsa`: {error}") from None


def _map_file(path: Path) -> pa.Buffer:
    with pa.memory_map(bytes(path)) as file:
        return file.read_buffer()
