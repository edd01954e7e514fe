"""Lists the terms that match a word, a prefix or a fuzzy word, with their statistics."""

import dataclasses
import re

import numpy as np

from streamidx.analysis import Analyzer
from streamidx.analysis.characters import CharacterRules
from streamidx.errors import OptionError
from streamidx.kernels.types import I64
from streamidx.lazy import compile_lazily, pa
from streamidx.option_parsers import format_value
from streamidx.reader.index_reader import IndexReader
from streamidx.search.match_parser import MAX_LENGTH
from streamidx.vocabulary.levenshtein import MAX_EDITS
from streamidx.vocabulary.reader import Vocabulary

_FUZZY_PATTERN = compile_lazily(r"(.*)~([0-9.]*)", re.DOTALL)
_EDIT_COUNTS = {"": 1} | {str(count): count for count in range(MAX_EDITS + 1)}


def find_terms(reader: IndexReader, analyzer: Analyzer, pattern: str | None, k: int | None) -> "pa.Table":
    """Pruned terms are included, with their true df."""
    if not isinstance(pattern, str | None):
        raise OptionError(f"A pattern is a string such as word, pre* or word~, not {format_value(pattern)}.")
    term_ids = _expand_pattern(reader.vocabulary, analyzer, "*" if pattern is None else pattern.strip())
    term_ids, df, counts = select_frequent_terms(reader.vocabulary, term_ids, k)
    return pa.table({"term": reader.vocabulary.look_up_terms(term_ids).to_arrow(), "df": df, "count": counts})


def select_frequent_terms(vocabulary: Vocabulary, term_ids: I64 | range, k: int | None) -> I64:
    """Return three rows: the ids, df and counts of the top `k` terms, by descending df, descending count, and id."""
    batches = [np.empty((3, 0), np.int64)]
    for ids, df, counts in vocabulary.iter_selected_statistics(term_ids):
        batch = np.array([ids, df, counts])
        if k is not None and len(df) > k:
            batch = _sort_by_frequency(batch[:, df >= np.partition(df, -k)[-k]])[:, :k].copy()
        batches.append(batch)
    return np.ascontiguousarray(_sort_by_frequency(np.concatenate(batches, axis=1))[:, :k])


def _sort_by_frequency(batch: I64) -> I64:
    term_ids, df, counts = batch
    return batch[:, np.lexsort((term_ids, -counts, -df))]


def _expand_pattern(vocabulary: Vocabulary, analyzer: Analyzer, pattern: str) -> I64 | range:
    if not 0 < len(pattern) <= MAX_LENGTH:
        raise OptionError(f"The pattern has {len(pattern):,} characters, expected 1 to {MAX_LENGTH:,}.")
    if "*" in pattern[:-1]:
        raise OptionError(f"* may only end a pattern, as in alloc*, and {pattern!r:.60} has one before its end.")
    fold = CharacterRules.from_options(analyzer.options).fold
    if pattern.endswith("*"):
        return vocabulary.find_prefix(fold(pattern[:-1]))
    if not (match := _FUZZY_PATTERN.fullmatch(pattern)):
        term_ids = vocabulary.find(analyzer.count_strings([pattern]).terms).term_ids
        return np.sort(term_ids[term_ids >= 0])
    word, suffix = match.groups()
    if not word or suffix not in _EDIT_COUNTS:
        raise OptionError(f"~ must follow a word and allows up to {MAX_EDITS} edits, as in recieve~{MAX_EDITS}.")
    # As in --match, a word is stemmed, but kept even if it is a stop word. Several tokens are compared as one term.
    if analyzer.options.stop_words and not analyzer.analyze(word):
        analyzer = Analyzer(dataclasses.replace(analyzer.options, stop_words=None))
    terms = analyzer.analyze(word)
    return vocabulary.find_similar(terms[0] if len(terms) == 1 else fold(word), _EDIT_COUNTS[suffix])
