"""Every option, declared once. The flag, the keyword, the manifest entry and the reference all derive from here."""

import dataclasses
import errno
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self, dataclass_transform

from streamidx.errors import OptionError
from streamidx.messages import FLAGS, Flag
from streamidx.option_parsers import (
    format_value,
    make_integer_parser,
    make_number_parser,
    parse_boolean,
    parse_boosts,
    parse_column_formats,
    parse_comma_separated,
    parse_conditions,
    parse_count_or_fraction,
    parse_executor,
    parse_expression,
    parse_limit,
    parse_model,
    parse_name_or_words,
    parse_ngram_size,
    parse_pattern,
    parse_range,
    parse_string,
    parse_strings,
)

MB = 1 << 20
GB = 1 << 30
# The interpreter and its libraries take half of this before any text is read.
MIN_MEMORY = 512 * MB
# Raised whenever a text would give other terms. An index keeps the version that it was built with.
ANALYSIS_VERSION = 2
# More than any machine has, and small enough for multiples of it to fit in 64 bits.
_MAX_MEMORY = 1 << 50


def declare_option(
    default: Any, parse: Callable[[Any], Any], metavar: str, help: str, *, repeated: bool = False
) -> Any:
    metadata = {"parse": parse, "metavar": metavar, "help": help, "repeated": repeated}
    return dataclasses.field(default=default, metadata=metadata)


def declare_switch(default: bool, help: str) -> Any:
    """An option without a value. One that is on by default is turned off by `--no-NAME`."""
    return declare_option(default, parse_boolean, "", help)


def declare_toggle(help: str) -> Any:
    """An option with the flags `--NAME` and `--no-NAME`. Its default, None, depends on other options."""
    return declare_option(None, parse_boolean, "", help)


def declare_keyword(parse: Callable[[Any], Any], help: str) -> Any:
    """An option that takes a Python object, and so has no flag."""
    return declare_option(None, parse, "", help)


def has_flag(field: dataclasses.Field[Any]) -> bool:
    return field.metadata["parse"] is parse_boolean or bool(field.metadata["metavar"])


def declare_choice(*choices: str, help: str, optional: bool = False) -> Any:
    def parse(value: Any) -> str:
        if (name := str(value).strip().lower()) not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return name

    return declare_option(None if optional else choices[0], parse, "|".join(choices), help)


def format_flag(field: dataclasses.Field[Any]) -> str:
    if not has_flag(field):
        return f"{field.name}="
    if field.name == "k":
        return "-k"
    return ("--no-" if field.default is True else "--") + field.name.replace("_", "-")


def get_choices(field: dataclasses.Field[Any]) -> list[str]:
    """The values of an option from `declare_choice`, and none for any other."""
    metavar = field.metadata["metavar"]
    return metavar.split("|") if "|" in metavar and metavar.islower() else []


def _register_flag(name: str, field: dataclasses.Field[Any]) -> None:
    flag = name.replace("_", "-")
    if field.metadata["parse"] is parse_boolean:
        FLAGS.update({f"--{flag}": Flag(name, True), f"--no-{flag}": Flag(name, False)})
    else:
        FLAGS[f"--{flag}"] = Flag(name, choices=get_choices(field))


def parse_memory_size(value: Any) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", str(value).strip().lower())
    size = float(match[1]) * 1024 ** " kmgt".index(match[2] or " ") if match else 0
    if size > _MAX_MEMORY:
        raise ValueError(f"a size of at most {_MAX_MEMORY >> 40}TB")
    if size < MIN_MEMORY:
        raise ValueError(f"a size of at least {MIN_MEMORY // MB}MB, such as 2GB")
    return int(size)


def count_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def expand_user_path(location: str | os.PathLike[str]) -> Path:
    """Return a local path that the operating system accepts. It need not exist."""
    # A URL is not repeated, since it may hold a secret.
    if "://" in (text := os.fsdecode(location)):
        raise OptionError("Only sources may be URLs. An index and any other file is on a local or shared file system.")
    try:
        path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises on names such as "~draft.txt")
        path.stat()
    except ValueError as error:  # a NUL, or a surrogate that stands for no byte
        raise OptionError(f"{format_value(text)} is not a valid path: {error}.") from None
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENAMETOOLONG):
            raise OptionError(f"{format_value(text)} is not a valid path: {error.strerror}.") from None
    return path


def parse_index_path(location: Any) -> Path:
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise OptionError(f"An index is a directory on a local or shared file system, and {location!r:.60} names none.")
    return expand_user_path(location)


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Options:
    """A group of options: an immutable dataclass. Its methods are shared, since generating them slows start-up."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls) -> None:
        for name, field in vars(cls).items():
            if isinstance(field, dataclasses.Field) and has_flag(field):
                _register_flag(name, field)
        dataclasses.dataclass(init=False, repr=False, eq=False)(cls)

    def __init__(self, **values: Any) -> None:
        if unknown := values.keys() - self.__dataclass_fields__.keys():
            raise TypeError(f"{type(self).__name__} has no fields {sorted(unknown)}")
        vars(self).update({name: values.get(name, field.default) for name, field in self.__dataclass_fields__.items()})
        self.__post_init__()

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(self.to_json().values()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.to_json().items())})"

    def __post_init__(self) -> None:
        values = vars(self)
        for name, field in self.__dataclass_fields__.items():
            if (value := values[name]) is field.default:
                continue
            try:
                values[name] = field.default if value is None else field.metadata["parse"](value)
            except ValueError as expected:
                raise OptionError(f"{format_flag(field)} must be {expected}, not {format_value(value)}.") from None

    @classmethod
    def select_keywords(cls, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """This group's keywords, out of some that may hold those of other groups."""
        return {name: keywords[name] for name in cls.__dataclass_fields__ if name in keywords}

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        return cls(**cls.select_keywords(keywords))

    def to_json(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def find_differences(self, other: "Options") -> list[str]:
        """The flags that the two set differently. Compared as JSON, where 1 and 1.0 differ as they do to pruning."""
        own_values, other_values = self.to_json(), other.to_json()
        return [
            format_flag(f)
            for f in dataclasses.fields(self)
            if json.dumps(own_values[f.name]) != json.dumps(other_values[f.name])
        ]


def reject_unknown_options(keywords: Iterable[str], *groups: type[Options]) -> None:
    reject_unknown_keywords(keywords, [name for group in groups for name in group.__dataclass_fields__])


def reject_unknown_keywords(keywords: Iterable[str], known: Sequence[str]) -> None:
    for keyword in keywords:
        if keyword not in known:
            import difflib

            nearest = difflib.get_close_matches(keyword, known, n=1)
            advice = f"Did you mean {nearest[0]}?" if nearest else f"The options are {', '.join(known)}."
            raise OptionError(f"There is no option {keyword} here. {advice}")


class Reading(Options):
    text_column: tuple[str, ...] = declare_option(
        (), parse_strings, "NAME", "column to index; several are joined with a space", repeated=True
    )
    id_column: str | None = declare_option(
        None, parse_string, "NAME", "column of ids (default: id or _id, else the record's number)"
    )
    keep: tuple[str, ...] = declare_option(
        (), parse_strings, "NAME", "column to store beside each document", repeated=True
    )
    store_text: bool = declare_switch(True, "leave the text out of the index; hits then show no snippet")
    positions: bool | None = declare_toggle("store token positions, for phrases (default: where the text is stored)")
    boost: tuple[str, ...] = declare_option(
        (), parse_boosts, "COLUMN=N", "count this text column's tokens N times", repeated=True
    )
    strip_markup: bool | None = declare_toggle(
        "remove HTML, terminal colors and Markdown emphasis (default: in .md and .html documents)"
    )
    passage_tokens: int | None = declare_option(
        None, make_integer_parser(1), "N", "split each document into passages of at most N tokens, a row each"
    )
    passage_overlap: int = declare_option(0, make_integer_parser(0), "N", "tokens that consecutive passages share")
    on_error: str = declare_choice("stop", "skip", "replace", help="what to do with a bad row")
    format: str | None = declare_choice(
        "parquet",
        "csv",
        "tsv",
        "jsonl",
        "arrow",
        "xlsx",
        "lines",
        "files",
        help="format of the sources (default: from the file's name)",
        optional=True,
    )
    delimiter: str | None = declare_option(
        None, parse_string, "C", "separator of a CSV file (default: from its header)"
    )
    quotes: bool = declare_switch(True, "take quotes in a CSV or TSV file as plain text")
    escape_char: str | None = declare_option(
        None, parse_string, "C", "character that escapes quotes and delimiters in a CSV file, such as a backslash"
    )
    multiline_cells: bool = declare_switch(False, "let a quoted TSV cell span lines that would also fit as rows")
    keep_blank_rows: bool = declare_switch(False, "take a CSV, TSV or Excel row of empty cells as an empty document")
    encoding: str = declare_option("utf-8", parse_string, "NAME", "encoding of text files")
    skip_rows: int | None = declare_option(None, make_integer_parser(0), "N", "lines above the header")
    column_names: tuple[str, ...] = declare_option(
        (), parse_comma_separated, "A,B", "names for a CSV file without a header"
    )
    date_format: tuple[str, ...] = declare_option(
        (), parse_column_formats, "COLUMN=FORMAT", "read a kept column as dates, with a strptime format", repeated=True
    )
    sheet: tuple[str, ...] = declare_option(
        (), parse_strings, "NAME", "sheet of an Excel workbook (default: all, if their columns agree)", repeated=True
    )
    anonymous: bool | None = declare_toggle("read s3:// and gs:// sources without credentials, as public buckets allow")

    @property
    def boost_factors(self) -> dict[str, int]:
        return {name: int(factor) for name, _, factor in (pair.rpartition("=") for pair in self.boost)}


def _parse_analysis_version(value: Any) -> int:
    if (version := make_integer_parser(1)(value)) > ANALYSIS_VERSION:
        raise ValueError(f"at most {ANALYSIS_VERSION} in this release of streamidx")
    return version


class Analysis(Options):
    tokenizer: str = declare_choice(
        "words", "sklearn", help="words suits every script; sklearn equals scikit-learn's default"
    )
    token_pattern: str | None = declare_option(
        None, parse_pattern, "REGEX", "take the matches of a Python regular expression as tokens"
    )
    lowercase: bool = declare_switch(True, "keep letter case")
    strip_accents: bool = declare_switch(False, "remove accents")
    stop_words: str | tuple[str, ...] | None = declare_option(
        None, parse_name_or_words, "LANG|FILE", "drop a language's function words, or the words of a file"
    )
    stem: str | None = declare_option(None, parse_string, "LANG", "reduce words to their Snowball stems")
    lemmatize: str | None = declare_option(None, parse_string, "LANG", "reduce words to their dictionary forms")
    ngrams: tuple[int, int] = declare_option((1, 1), parse_range, "1-2", "index runs of this many words")
    char_ngrams: tuple[int, int] | None = declare_option(
        None, parse_range, "3-5", "index runs of this many characters within words"
    )
    max_doc_tokens: int | None = declare_option(
        None, make_integer_parser(1), "N", "index only the first N tokens of each document"
    )
    analysis_version: int = declare_option(
        ANALYSIS_VERSION, _parse_analysis_version, "", "the rules for characters and markup; 1 is those of 0.1"
    )

    @classmethod
    def from_stored(cls, options: Mapping[str, Any]) -> Self:
        """Read the options of a manifest, a pickle or an LSA result. Those of 0.1 have no `analysis_version`."""
        return cls.from_keywords({"analysis_version": 1, **options})

    @property
    def supports_positions(self) -> bool:
        return self.char_ngrams is None and self.ngrams[0] == 1


class Weighting(Options):
    tf: str = declare_choice("count", "binary", "frequency", "log", help="weight of a term's count in a document")
    idf: str = declare_choice(
        "smooth", "unsmoothed", "plain", "offset", "none", help="the formula for inverse document frequency"
    )
    norm: str = declare_choice("l2", "l1", "none", help="how the matrix's rows are scaled")
    min_df: int | float = declare_option(
        1, parse_count_or_fraction, "N", "drop terms in fewer documents; 5 is a count, 0.1 a share"
    )
    max_df: int | float = declare_option(
        1.0, parse_count_or_fraction, "N", "drop terms in more documents; 1 is a count, 1.0 a share"
    )
    max_features: int | None = declare_option(None, parse_limit, "N", "keep only the N terms with the highest counts")


class Ranking(Options):
    scoring: str = declare_choice(
        "cosine",
        "bm25",
        "dense",
        "hybrid",
        help="cosine suits finding similar texts; bm25 suits keyword queries; dense and hybrid need `embed`",
    )
    k1: float = declare_option(
        1.5, make_number_parser(0, 1000), "1.5", "how long repeats of a term keep raising a BM25 score"
    )
    b: float = declare_option(0.75, make_number_parser(0, 1), "0.75", "how far BM25 discounts long documents")
    model: Any = declare_option(None, parse_model, "NAME|DIRECTORY", "the index's embedding model, if it has moved")


class Filtering(Options):
    match: str | None = declare_option(
        None, parse_expression, "EXPR", 'keep documents that match: words, "a phrase", AND, OR, NOT, pre*, word~'
    )
    where: tuple[Any, ...] = declare_option(
        (),
        parse_conditions,
        "'COLUMN OP VALUE'",
        "keep hits whose id or kept column is = != < <= > >= a value, or in a list",
        repeated=True,
    )
    require: tuple[str, ...] = declare_option((), parse_strings, "WORD", "keep hits that have this word", repeated=True)
    exclude: tuple[str, ...] = declare_option((), parse_strings, "WORD", "drop hits that have this word", repeated=True)


class Similarity(Options):
    k: int | None = declare_option(
        None, make_integer_parser(1), "10", "neighbors for each document (with --min-score: no limit)"
    )
    min_score: float | None = declare_option(None, make_number_parser(0, 1), "S", "the lowest cosine of a pair")
    groups: bool = declare_switch(False, "write each document's connected group instead of the pairs")
    columns: tuple[str, ...] = declare_option(
        (), parse_strings, "NAME", "add 'text' or a kept column, for both sides of a pair", repeated=True
    )


class Deduplication(Options):
    threshold: float = declare_option(
        0.8, make_number_parser(0.1, 1), "0.8", "the lowest Jaccard similarity of a duplicate"
    )
    ngram: int = declare_option(5, parse_ngram_size, "5", "words in each n-gram")


class Overlap(Options):
    ngram: int = declare_option(8, parse_ngram_size, "8", "words in each n-gram")


class Decomposition(Options):
    components: int = declare_option(100, make_integer_parser(1), "100", "dimensions to keep")
    center: bool = declare_switch(False, "subtract the mean document first, which makes it PCA")
    passes: int | None = declare_option(
        None, make_integer_parser(1), "N", "refining passes (default: 5, or more for a small index)"
    )
    seed: int = declare_option(0, make_integer_parser(0), "N", "seed of the random projection")


class Word2Vec(Options):
    algorithm: str = declare_choice("skipgram", "cbow", help="skipgram is better for rare words; cbow is faster")
    dimensions: int = declare_option(100, make_integer_parser(1, 10_000), "100", "length of each vector")
    window: int = declare_option(5, make_integer_parser(1, 10_000), "5", "context words on each side, at most")
    negative: int = declare_option(5, make_integer_parser(1, 1000), "5", "negative samples for each prediction")
    min_count: int = declare_option(5, make_integer_parser(1), "5", "ignore words with fewer occurrences")
    sample: float = declare_option(
        0.001, make_number_parser(0, 1), "0.001", "subsample words above this share of the tokens; 0 keeps all"
    )
    epochs: int = declare_option(5, make_integer_parser(1), "5", "passes over the index")
    seed: int = declare_option(0, make_integer_parser(0), "0", "seed of the initial weights and all sampling")


class Running(Options):
    memory: int = declare_option(GB, parse_memory_size, "1GB", "limit on peak resident memory")
    workers: int | None = declare_option(
        None, make_integer_parser(1), "N", "threads (default: the cores that the process may use)"
    )
    scheduler: str | None = declare_option(
        None, str, "ADDRESS", "run on this Dask cluster; --memory is then for each worker"
    )
    executor: Any = declare_keyword(parse_executor, "a Dask client or a concurrent.futures executor to run on")
    quiet: bool = declare_switch(False, "show no progress and no summary")
