"""scikit-learn's two text vectorizers, with streamidx's counting, pruning and weighting inside.

They subclass the originals, so parameters, validation, warnings and fitted attributes are scikit-learn's own.
"""

import functools
import inspect
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array, csr_matrix

from streamidx.analysis import Analyzer, TermCounts
from streamidx.analysis.characters import CharacterRules
from streamidx.analysis.token_filter import MAX_WORD_BYTES, create_stemmer
from streamidx.errors import OptionError
from streamidx.kernels.sparse import Sparse, remap_indices, sum_counts, transpose
from streamidx.kernels.types import Bools
from streamidx.options import Analysis, Weighting
from streamidx.vocabulary.pruning import iter_kept_masks
from streamidx.weighting import compute_row_weights, make_scheme

try:
    from sklearn import get_config
    from sklearn.feature_extraction import text as original
    from sklearn.utils.validation import check_is_fitted
except ImportError as error:
    raise ImportError(
        "streamidx.sklearn needs scikit-learn. Install it with: pip install 'streamidx[sklearn]'"
    ) from error

__all__ = ["CountVectorizer", "TfidfVectorizer"]

_DEFAULT_PATTERN = original.CountVectorizer().token_pattern
_INTEGER_TYPES: Any = (int, np.integer)
_find_unspaced_runs = re.compile(r"\S+").findall
# Overriding one of these is scikit-learn's documented way to change what the terms are.
_ANALYSIS_METHODS = (
    *("decode", "build_analyzer", "build_preprocessor", "build_tokenizer"),
    *("_word_ngrams", "_char_ngrams", "_char_wb_ngrams"),
)
# Documents held at once, so that files and generators are streamed.
_BATCH_DOCUMENTS = 1024
# Below this length, counting in Python is faster than the overhead of calling the kernels.
_SHORT_CHARACTERS = 400
_STEMMING_DOCUMENTATION = """\
stem : str, default=None
    A language, such as 'en'. Words are reduced to their Snowball stems, after stop words are
    removed and before n-grams are formed. It needs ``analyzer='word'``.

lemmatize : str, default=None
    Like ``stem``, with dictionary forms. It needs the lemmas extra.

"""

Class = TypeVar("Class", bound=type)


def _inherit_parameters(cls: Class) -> Class:
    """Replace `**parameters` with the base class's, since `get_params` and `clone` read the signature."""
    base, initializer = cls.__bases__[0], vars(cls)["__init__"]
    _, *own_parameters, _ = inspect.signature(initializer).parameters.values()
    inherited_parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
    initializer.__signature__ = inspect.Signature([*inherited_parameters, *own_parameters])
    sections = (inspect.getdoc(base) or "").partition("\n\n")[2]
    sections = sections.replace("Attributes\n---", _STEMMING_DOCUMENTATION + "Attributes\n---", 1)
    cls.__doc__ = f"{cls.__doc__}\n\n{sections}"
    return cls


@_inherit_parameters
class CountVectorizer(original.CountVectorizer):
    """sklearn.feature_extraction.text.CountVectorizer, with the same results, and with `stem` and `lemmatize`."""

    # Pickles from 0.1 lack these attributes.
    stem: str | None = None
    lemmatize: str | None = None

    def __init__(self, *, stem: str | None = None, lemmatize: str | None = None, **parameters: Any) -> None:
        super().__init__(**parameters)
        self.stem, self.lemmatize = stem, lemmatize

    def build_analyzer(self) -> Any:
        if self._has_stemmer():
            if self.analyzer != "word":
                raise OptionError(f"stem= and lemmatize= need analyzer='word', not {self.analyzer!r}.")
            self._get_stemming_options()  # It refuses an unknown language.
        return super().build_analyzer()

    def _has_stemmer(self) -> bool:
        return self.stem is not None or self.lemmatize is not None

    def _get_stemming_options(self) -> Analysis:
        folding = {"lowercase": bool(self.lowercase), "strip_accents": self.strip_accents == "unicode"}
        languages = Analysis(stem=self.stem, lemmatize=self.lemmatize)
        return _get_analyzer(stem=languages.stem, lemmatize=languages.lemmatize, **folding).options

    def _word_ngrams(self, tokens: Any, stop_words: Any = None) -> Any:
        if not self._has_stemmer():
            return super()._word_ngrams(tokens, stop_words)
        words = [token for token in tokens if token not in (stop_words or ())]
        return super()._word_ngrams(_stem_words(words, self._get_stemming_options()))

    def _has_native_tokenizer(self) -> bool:
        is_plain = self.input == "content" and self.preprocessor is None and self.strip_accents in (None, "unicode")
        return is_plain and self.token_pattern == _DEFAULT_PATTERN

    def _count_vocab(self, raw_documents: Iterable[Any], fixed_vocab: bool) -> tuple[dict[Any, int], Any]:
        if self._is_custom():
            return super()._count_vocab(raw_documents, fixed_vocab)
        if fixed_vocab:
            return self.vocabulary_, self._make_matrix(self._count_known_terms(raw_documents), len(self.vocabulary_))
        counts = self._count_terms(raw_documents)
        if not counts.terms.size:
            raise ValueError("empty vocabulary; perhaps the documents only contain stop words")
        documents, terms = len(counts.row_starts) - 1, counts.terms.to_arrow()
        postings = transpose(counts.rows, len(terms))
        rows, kept = transpose(postings, documents), self._select_terms(postings, documents)
        if not kept.all():
            rows, terms = remap_indices(rows, np.where(kept, np.cumsum(kept) - 1, -1)), terms.filter(kept)
        return dict(zip(_decode_terms(terms), itertools.count())), self._make_matrix(rows, len(terms))

    # `_count_vocab` has sorted and pruned already, so that no dropped term ever becomes a Python string.

    def _sort_features(self, X: Any, vocabulary: dict[Any, int]) -> Any:
        return super()._sort_features(X, vocabulary) if self._is_custom() else X

    def _limit_features(self, X: Any, vocabulary: dict[Any, int], *limits: Any, **named_limits: Any) -> Any:
        is_done = vocabulary and not self._is_custom()
        return X if is_done else super()._limit_features(X, vocabulary, *limits, **named_limits)

    def _is_custom(self) -> bool:
        """Whether the user's own code makes the terms. They may then be any objects, and scikit-learn counts them."""
        return (
            callable(self.analyzer)
            or self.tokenizer is not None
            or (self._has_stemmer() and not self._has_native_tokenizer())
            or _overrides_analysis(type(self))
            or not vars(self).keys().isdisjoint(_ANALYSIS_METHODS)
            or not _is_valid_range(*self.ngram_range)
        )

    def _count_known_terms(self, raw_documents: Any) -> Sparse:
        get_column = self.vocabulary_.get
        if self.input == "content" and _is_one_short_text(raw_documents):
            column_counts = Counter(map(get_column, self.build_analyzer()(raw_documents[0])))
            del column_counts[None]
            return Sparse(
                np.array([0, len(column_counts)]), *np.array([[*column_counts], [*column_counts.values()]], np.uint32)
            )
        counts = self._count_terms(raw_documents)
        columns = map(get_column, _decode_terms(counts.terms.to_arrow()), itertools.repeat(-1))
        sorted_rows = transpose(transpose(counts.rows, counts.terms.size), counts.rows.size)
        return remap_indices(sorted_rows, np.fromiter(columns, np.int64, counts.terms.size))

    def _count_terms(self, documents: Iterable[Any]) -> TermCounts:
        analyze = self.build_analyzer()  # It also checks the parameters, and warns of stop words that cannot match.
        if self.analyzer == "char":
            return _get_analyzer().count_tokens(map(analyze, documents))
        preprocess, sizes = self.build_preprocessor(), tuple(self.ngram_range)
        prepared = map(preprocess, map(self.decode, documents))
        if self.analyzer == "char_wb":
            return _get_analyzer(char_ngrams=sizes).count_tokens(map(_find_unspaced_runs, prepared))
        stop_words, tokenize = frozenset(self.get_stop_words() or ()), self.build_tokenizer()
        if self.token_pattern != _DEFAULT_PATTERN:
            return _get_analyzer(stop_words, ngrams=sizes).count_tokens(map(tokenize, prepared))
        if self._has_native_tokenizer():
            folding = {"lowercase": bool(self.lowercase), "strip_accents": bool(self.strip_accents)}
            batches = _iter_batches(documents, self._to_text)
        else:
            folding = {"lowercase": False}
            batches = _iter_batches(prepared, lambda text: " ".join(tokenize(text)))
        first = next(batches, [])
        more_batches = batches if len(first) == _BATCH_DOCUMENTS else None
        analyzer = _get_analyzer(stop_words, ngrams=sizes, stem=self.stem, lemmatize=self.lemmatize, **folding)
        return analyzer.count_strings(first, more_batches)

    def _to_text(self, document: Any) -> str:
        text = self.decode(document)
        # None or a number fails here, as it does in scikit-learn.
        return text if isinstance(text, str) else " ".join(self.build_tokenizer()(self.build_preprocessor()(text)))

    def _select_terms(self, postings: Sparse, documents: int) -> Bools:
        df = np.diff(postings.offsets)
        totals = df if self.binary or np.dtype(self.dtype) == bool else sum_counts(postings)
        min_df, max_df = (int(n) if isinstance(n, Integral) else float(n) for n in (self.min_df, self.max_df))
        (kept,) = iter_kept_masks(lambda: [(df, totals)], Weighting(min_df=min_df, max_df=max_df), documents)
        if self.max_features is not None:
            # An index gives a tie to the earlier term. scikit-learn leaves it to this unstable sort, in this type.
            eligible, total_type = np.flatnonzero(kept), np.zeros(0, self.dtype).sum().dtype
            kept[eligible[np.argsort(-totals[eligible].astype(total_type))[self.max_features :]]] = False
        return kept

    def _make_matrix(self, rows: Sparse, column_count: int) -> Any:
        starts, indices, counts = rows
        # SciPy widens the indices to match the starts.
        arrays = counts, indices.view(np.int32), starts if len(counts) >> 31 else starts.astype(np.int32)
        cls = csr_array if get_config()["sparse_interface"] == "sparray" else csr_matrix
        matrix = cls(arrays, shape=(rows.size, column_count), dtype=self.dtype or np.intc)
        matrix.sort_indices()  # A given vocabulary may be in any order.
        return matrix


@_inherit_parameters
class TfidfVectorizer(original.TfidfVectorizer, CountVectorizer):
    """sklearn.feature_extraction.text.TfidfVectorizer, with the same results, and with `stem` and `lemmatize`."""

    def __init__(self, *, stem: str | None = None, lemmatize: str | None = None, **parameters: Any) -> None:
        super().__init__(**parameters)
        self.stem, self.lemmatize = stem, lemmatize

    def fit_transform(self, raw_documents: Iterable[Any], y: Any = None) -> Any:
        self._check_params()
        weighting = {name: getattr(self, name) for name in ("norm", "use_idf", "smooth_idf", "sublinear_tf")}
        self._tfidf = original.TfidfTransformer(**weighting)
        counts = CountVectorizer.fit_transform(self, raw_documents)
        self._tfidf.fit(counts)
        return self._apply_weights(counts)

    def transform(self, raw_documents: Iterable[Any]) -> Any:
        check_is_fitted(self, msg="The TF-IDF vectorizer is not fitted")
        return self._apply_weights(CountVectorizer.transform(self, raw_documents))

    def _apply_weights(self, counts: Any) -> Any:
        fitted, (documents, column_count) = self._tfidf, counts.shape
        if not documents or counts.dtype.kind != "f" or column_count != getattr(fitted, "n_features_in_", None):
            return fitted.transform(counts, copy=False)  # It has the errors and conversions for these.
        idfs, indices = getattr(fitted, "idf_", np.broadcast_to(1.0, column_count)), counts.indices
        if counts.nnz < column_count or len(idfs) != column_count:
            idfs, indices = idfs[indices], np.arange(counts.nnz)  # A short text must not pay for every column.
        if not fitted.smooth_idf and np.isinf(idfs).any():  # from a given term that no document had
            return fitted.transform(counts, copy=False)
        rows = Sparse(counts.indptr.astype(np.int64), indices.astype(np.uint32), counts.data.astype(np.uint32))
        scheme = _get_scheme(fitted.sublinear_tf, fitted.norm)
        weights = compute_row_weights(
            scheme, rows, np.ascontiguousarray(idfs, np.float64), np.ones(documents, np.int64)
        )
        counts.data = weights.astype(counts.dtype, copy=False)
        return counts


@functools.lru_cache(maxsize=8)
def _get_analyzer(stop_words: frozenset[Any] = frozenset(), **options: Any) -> Analyzer:
    """Cached outside the vectorizers, so that they pickle and clone as the originals do."""
    words = tuple(word for word in stop_words if isinstance(word, str))
    return Analyzer(Analysis(tokenizer="sklearn", stop_words=words, **options))


def _stem_words(words: list[str], options: Analysis) -> list[str]:
    """Apply the stemmer or lemmatizer that the kernels use. A new one for each call keeps this thread-safe."""
    stemmer = create_stemmer(options, CharacterRules.from_options(options))
    assert stemmer is not None
    # A lone surrogate has no UTF-8 form, and is in no word of any language.
    selected = [word for word in set(words) if word.isprintable() and 0 < len(word.encode()) <= MAX_WORD_BYTES]
    stems = dict(zip(selected, map(bytes.decode, stemmer.stem_words(list(map(str.encode, selected)))), strict=True))
    return [stems.get(word, word) for word in words]


@functools.cache
def _get_scheme(sublinear_tf: bool, norm: str | None) -> Any:
    return make_scheme(Weighting(tf="log" if sublinear_tf else "count", norm=norm or "none"), document_count=0)


def _overrides_analysis(cls: type) -> bool:
    return cls not in (CountVectorizer, TfidfVectorizer) and any(
        getattr(cls, name) is not getattr(CountVectorizer, name) for name in _ANALYSIS_METHODS
    )


def _is_valid_range(min_size: Any, max_size: Any) -> bool:
    return isinstance(min_size, _INTEGER_TYPES) and isinstance(max_size, _INTEGER_TYPES) and 0 < min_size <= max_size


def _is_one_short_text(documents: Any) -> bool:
    is_one = isinstance(documents, list | tuple | np.ndarray) and len(documents) == 1
    return is_one and isinstance(documents[0], str) and len(documents[0]) < _SHORT_CHARACTERS


def _iter_batches(documents: Iterable[Any], to_text: Callable[[Any], str]) -> Iterator[list[str]]:
    remaining = iter(documents)
    while batch := list(itertools.islice(remaining, _BATCH_DOCUMENTS)):
        yield batch if set(map(type, batch)) == {str} else list(map(to_text, batch))


def _decode_terms(terms: pa.Array) -> list[str]:
    try:
        return terms.to_pylist()
    except UnicodeDecodeError:
        return [term.decode("utf-8", "surrogatepass") for term in terms.view(pa.large_binary()).to_pylist()]
