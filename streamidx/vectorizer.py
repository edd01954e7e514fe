"""Turns new text into rows of an index's matrix."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import msgspec
import numpy as np
from msgspec import field

from streamidx.analysis import Analyzer
from streamidx.analysis.markup import Markup, strip_markup
from streamidx.errors import OptionError
from streamidx.kernels.sparse import sum_counts, transpose
from streamidx.option_parsers import is_collection
from streamidx.options import Analysis, Weighting
from streamidx.reader.compatibility import verify_copy, verify_index
from streamidx.reader.index_reader import IndexReader
from streamidx.reader.matrix import build_weighted_matrix
from streamidx.storage.directory import open_in_memory
from streamidx.storage.files import FileRef, Record, iter_file_refs
from streamidx.storage.manifest import VocabularyRef
from streamidx.vocabulary.reader import Vocabulary
from streamidx.weighting import compute_idfs, make_scheme

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Texts counted at once: enough to make the cost of a call vanish, and few enough for the tables to stay in the cache.
_BATCH_TEXTS = 1 << 15


class Provenance(Record, frozen=True):
    """What a copy of a vocabulary needs to check the libraries where it is loaded. Copies from 0.1 have none."""

    versions: dict[str, str] = field(name="versions")
    probes: tuple[FileRef, ...] | None = field(name="probes")


class Vectorizer:
    """An index's analysis, columns and idf, frozen. Pickle it beside a model: the copy needs no index."""

    def __init__(
        self, options: Mapping[str, Any], document_count: int, vocabulary: Vocabulary, provenance: Provenance | None
    ) -> None:
        self._provenance = provenance
        self._options, self._vocabulary = dict(options), vocabulary
        self.analyzer = Analyzer(Analysis.from_stored(options))
        self._markup = Markup.MIXED if options.get("strip_markup") else Markup.NONE
        self._scheme = make_scheme(Weighting.from_keywords(options), document_count)

    @classmethod
    def from_reader(cls, reader: IndexReader) -> Self:
        provenance = Provenance(verify_index(reader), reader.manifest.probes)
        return cls(reader.manifest.options, reader.document_count, reader.vocabulary, provenance)

    def __call__(self, texts: Iterable[str | None]) -> "csr_array":
        return self.transform(texts)

    def transform(self, texts: Iterable[str | None]) -> "csr_array":
        return stack_blocks(
            [self._transform_batch(batch) for batch in iter_text_batches(texts, _BATCH_TEXTS, "transform")], len(self)
        )

    def analyze(self, text: str) -> list[str]:
        return self.analyzer.analyze(strip_markup(_to_text(text, "analyze"), self._markup))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        return np.array([term for part in self._vocabulary.iter_columns() for term in part.terms.to_pylist()], object)

    def __len__(self) -> int:
        return self._vocabulary.ref.column_count

    def _transform_batch(self, texts: Sequence[str]) -> "csr_array":
        counts = self.analyzer.count_strings(list(map(strip_markup, texts)) if self._markup else texts)
        terms = self._vocabulary.find(counts.terms)
        idfs = compute_idfs(self._scheme, terms.df)
        lists, lengths = transpose(counts.rows, counts.terms.size), sum_counts(counts.rows)
        return build_weighted_matrix(self._scheme, lists, lengths, idfs, terms.columns, len(self))

    def __reduce__(self) -> tuple[Any, ...]:
        vocabulary = self._vocabulary
        files = {ref.name: bytes(content) for ref, content in vocabulary.read_files()}
        files |= {ref.name: bytes(vocabulary.directory.read_bytes(ref)) for ref in iter_file_refs(self._provenance)}
        ref, provenance = msgspec.to_builtins((vocabulary.ref, self._provenance))
        return restore, (self._options, self._scheme.document_count, ref, files, provenance)


def restore(
    options: Mapping[str, Any], document_count: int, vocabulary: Any, files: Mapping[str, bytes], provenance: Any = None
) -> Vectorizer:
    """Users' pickles name this function and hold only plain data for it, so that later releases can load them."""
    ref = msgspec.convert(vocabulary, VocabularyRef, from_attributes=True)
    provenance = provenance and msgspec.convert(provenance, Provenance, from_attributes=True)
    directory = open_in_memory({file: files[file.name] for file in iter_file_refs([ref, provenance])})
    vectorizer = Vectorizer(options, document_count, Vocabulary(ref, directory), provenance)
    if provenance:
        verify_copy(
            "The index of this model", vectorizer.analyzer.options, provenance.versions, provenance.probes, directory
        )
    return vectorizer


def iter_text_batches(texts: Iterable[Any], size: int, caller: str) -> Iterator[list[str]]:
    """Strings from a list, an iterator or a column. A missing value is an empty text."""
    if not is_collection(texts):
        raise OptionError(f"{caller} takes a list of strings, not a {type(texts).__name__}. For one text, pass [text].")
    if isinstance(texts, Mapping) or hasattr(texts, "columns"):
        raise OptionError(f"{caller} takes one column of strings, not a whole {type(texts).__name__}.")
    remaining = iter(texts)
    while batch := list(itertools.islice(remaining, size)):
        yield batch if set(map(type, batch)) == {str} else [_to_text(text, caller) for text in batch]


def _to_text(value: Any, caller: str) -> str:
    value = value.as_py() if hasattr(value, "as_py") else value
    if isinstance(value, str):
        return value
    if value is None or str(value) in ("nan", "<NA>"):
        return ""
    raise OptionError(f"{caller} takes strings, and was given the {type(value).__name__} {value!r:.60}.")


def stack_blocks(blocks: Sequence["csr_array"], column_count: int) -> "csr_array":
    from scipy.sparse import csr_array, vstack

    if len(blocks) == 1:
        return blocks[0]
    return vstack(blocks, format="csr") if blocks else csr_array((0, column_count), dtype=np.float32)
