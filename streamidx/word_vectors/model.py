"""The result of `train_word2vec`."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from streamidx.analysis import Analyzer
from streamidx.concurrency import cached_property
from streamidx.errors import OptionError
from streamidx.kernels.types import F32, I64
from streamidx.option_parsers import format_value, parse_string
from streamidx.search.searcher import parse_k


class WordVectors:
    """`terms`, `counts` and the rows of `vectors` are in the order of the file: the most frequent word first."""

    def __init__(self, path: Path, terms: pa.Array, counts: I64, vectors: F32, analyzer: Analyzer) -> None:
        self.path, self.counts, self.vectors = path, counts, vectors
        self._terms, self._analyzer = terms, analyzer

    def __repr__(self) -> str:
        return f"<WordVectors of {len(self.vectors):,} words in {self.vectors.shape[1]} dimensions>"

    @cached_property
    def terms(self) -> list[str]:
        return self._terms.to_pylist()

    def get_term(self, row: int) -> str:
        """Like `terms[row]`, without creating the list."""
        return self._terms[row].as_py()

    def get_vector(self, word: str) -> F32:
        """Return the vector of a term, or of a word that the index's analysis turns into one term."""
        return self.vectors[self._find_row(word)]

    def find_nearest(self, word: str, k: int = 10) -> list[tuple[str, float]]:
        """Return the `k` other terms with the highest cosine similarity to `word`, each with that cosine."""
        row, k = self._find_row(word), min(parse_k(k), len(self.vectors) - 1)
        cosines = self.vectors @ self.vectors[row] / (self._norms * self._norms[row])
        cosines[row] = -np.inf
        rows = np.sort(np.argpartition(-cosines, k)[:k])
        return [(self.get_term(i), float(cosines[i])) for i in rows[np.argsort(-cosines[rows], kind="stable")]]

    @cached_property
    def _norms(self) -> F32:
        return np.sqrt(np.einsum("ij,ij->i", self.vectors, self.vectors)).clip(min=np.finfo(np.float32).eps)

    def _find_row(self, word: str) -> int:
        try:
            if not isinstance(word, str):
                raise ValueError("a string")
            row = self._terms.index(parse_string(word)).as_py()
        except ValueError as expected:
            raise OptionError(f"word must be {expected}, not {format_value(word)}.") from None
        if row < 0 and len(terms := self._analyzer.analyze(word)) == 1:
            row = self._terms.index(terms[0]).as_py()
        if row < 0:
            raise OptionError(
                f"{format_value(word)} has no vector: it is not one term of the index with min_count occurrences."
            )
        return row
