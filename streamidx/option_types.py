"""The `**options` of each public function, for type checkers. Written by scripts/reference.py from options.py."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from re import Pattern
from typing import Any, Literal, TypeAlias, TypedDict

from streamidx.execution.progress import ProgressCallback

Expression: TypeAlias = Any  # pyarrow.compute.Expression; pyarrow has no type information


class _Reading(TypedDict, total=False):
    text_column: str | Iterable[str] | None
    id_column: str | None
    keep: str | Iterable[str] | None
    store_text: bool | None
    positions: bool | None
    boost: Mapping[str, int] | str | Iterable[str] | None
    strip_markup: bool | None
    passage_tokens: int | None
    passage_overlap: int | None
    on_error: Literal["stop", "skip", "replace"] | None
    format: Literal["parquet", "csv", "tsv", "jsonl", "arrow", "xlsx", "lines", "files"] | None
    delimiter: str | None
    quotes: bool | None
    escape_char: str | None
    multiline_cells: bool | None
    keep_blank_rows: bool | None
    encoding: str | None
    skip_rows: int | None
    column_names: str | Iterable[str] | None
    date_format: Mapping[str, str] | str | Iterable[str] | None
    sheet: str | Iterable[str] | None
    anonymous: bool | None


class _Running(TypedDict, total=False):
    memory: int | str | None
    workers: int | None
    scheduler: str | None
    executor: Any | None
    quiet: bool | None
    progress: bool | ProgressCallback | None


class _Analysis(TypedDict, total=False):
    tokenizer: Literal["words", "sklearn"] | None
    token_pattern: str | Pattern[str] | None
    lowercase: bool | None
    strip_accents: bool | None
    stop_words: str | PathLike[str] | Iterable[str] | None
    stem: str | None
    lemmatize: str | None
    ngrams: tuple[int, int] | int | str | None
    char_ngrams: tuple[int, int] | int | str | None
    max_doc_tokens: int | None
    analysis_version: int | None


class _Weighting(TypedDict, total=False):
    tf: Literal["count", "binary", "frequency", "log"] | None
    idf: Literal["smooth", "unsmoothed", "plain", "offset", "none"] | None
    norm: Literal["l2", "l1", "none"] | None
    min_df: int | float | None
    max_df: int | float | None
    max_features: int | None


class _Filtering(TypedDict, total=False):
    match: str | None
    where: str | Expression | Sequence[str | Expression] | None
    require: str | Iterable[str] | None
    exclude: str | Iterable[str] | None


class _Decomposition(TypedDict, total=False):
    components: int | None
    center: bool | None
    passes: int | None
    seed: int | None


class _Overlap(TypedDict, total=False):
    ngram: int | None


class _Deduplication(TypedDict, total=False):
    threshold: float | None
    ngram: int | None


class _Word2Vec(TypedDict, total=False):
    algorithm: Literal["skipgram", "cbow"] | None
    dimensions: int | None
    window: int | None
    negative: int | None
    min_count: int | None
    sample: float | None
    epochs: int | None
    seed: int | None


class AppendOptions(_Reading, _Running, total=False):
    pass


class BuildOptions(_Reading, _Analysis, _Weighting, _Running, total=False):
    pass


class CheckOptions(_Running, total=False):
    pass


class CompileKernelsOptions(_Running, total=False):
    pass


class DeleteOptions(_Filtering, _Running, total=False):
    pass


class EmbedDocumentsOptions(_Running, total=False):
    pass


class ExportOptions(_Running, total=False):
    pass


class ExportDocumentsOptions(_Running, total=False):
    require: str | Iterable[str] | None
    exclude: str | Iterable[str] | None


class KeywordsOptions(_Running, total=False):
    pass


class LsaOptions(_Decomposition, _Running, total=False):
    pass


class MeasureOverlapOptions(_Overlap, _Reading, _Running, total=False):
    pass


class MergeOptions(_Running, total=False):
    pass


class NeighborsOptions(_Reading, _Running, total=False):
    min_score: float | None
    groups: bool | None
    columns: str | Iterable[str] | None


class RemoveDuplicatesOptions(_Deduplication, _Running, total=False):
    pass


class ReweighOptions(_Weighting, _Running, total=False):
    pass


class TrainWord2VecOptions(_Word2Vec, _Running, total=False):
    pass


class UpgradeIndexOptions(_Running, total=False):
    pass


class SearchOptions(TypedDict, total=False):
    k1: float | None
    b: float | None
    model: Any | None
    where: str | Expression | Sequence[str | Expression] | None
    require: str | Iterable[str] | None
    exclude: str | Iterable[str] | None


class SearchManyOptions(TypedDict, total=False):
    k1: float | None
    b: float | None
    model: Any | None
    where: str | Expression | Sequence[str | Expression] | None
    require: str | Iterable[str] | None
    exclude: str | Iterable[str] | None


class CountMatchesOptions(_Running, total=False):
    require: str | Iterable[str] | None
    exclude: str | Iterable[str] | None


class CountFacetsOptions(_Running, total=False):
    require: str | Iterable[str] | None
    exclude: str | Iterable[str] | None


class CountManyOptions(_Running, total=False):
    match: str | None
    require: str | Iterable[str] | None
    exclude: str | Iterable[str] | None


class CountPhrasesOptions(_Running, total=False):
    pass


class SimilarOptions(_Filtering, total=False):
    k1: float | None
    b: float | None
    model: Any | None


class ExplainOptions(TypedDict, total=False):
    k1: float | None
    b: float | None
    model: Any | None
