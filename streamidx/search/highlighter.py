"""Finds where texts match a query's terms and an expression's phrases, and cuts a snippet around the best match.

The texts are analyzed again, as one batch. One kernel then reads their occurrences of words, among which NumPy has
put those of n-grams and phrases, if the query has any.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from streamidx.analysis import Analyzer
from streamidx.analysis.normalizer import TextBatch
from streamidx.analysis.term_hash_table import (
    ROW_END,
    TABLE_FULL,
    HashTableArrays,
    Spans,
    find_or_add,
    hash_bytes,
    make_spans,
)
from streamidx.analysis.token_filter import DROPPED
from streamidx.analysis.token_locator import LocatedWords, Occurrences
from streamidx.kernels.jit import inline, kernel
from streamidx.kernels.strings import Strings, strings_from_bytes
from streamidx.kernels.types import F32, I32, I64, U8, U32, int64, uint64
from streamidx.search.explain import Contributions
from streamidx.search.snippets import (
    allocate_snippets,
    classify_characters,
    find_cuts,
    get_character_classes,
    write_snippet,
)

if TYPE_CHECKING:
    from streamidx.search.match_compiler import Phrase

Range: TypeAlias = tuple[int, int]

# In one text. A document as the query would otherwise highlight every word.
MAX_HIGHLIGHTED_TERMS = 20
# The id of a phrase's occurrence. No table has that many strings.
_PHRASE = DROPPED - 1
# The priority of an expression's single words, which is below any term's contribution.
_WORD_PRIORITY = float(np.finfo(np.float32).tiny)
_UNCLASSIFIED = -1


class RangeLists(NamedTuple):
    """Sorted ranges of characters for each text, with overlapping ones merged."""

    offsets: I64  # into `bounds`
    bounds: I32  # the start and the stop of each range

    def copy_first(self, count: int) -> "RangeLists":
        return RangeLists(self.offsets[: count + 1].copy(), self.bounds[: self.offsets.item(count)].copy())

    def to_lists(self) -> list[list[Range]]:
        offsets = self.offsets.tolist()
        bounds = iter(self.bounds[: offsets[-1]].tolist())
        ranges = list(zip(bounds, bounds, strict=False))
        return [ranges[start >> 1 : stop >> 1] for start, stop in itertools.pairwise(offsets)]


class Highlights(NamedTuple):
    snippets: list[str]
    snippet_ranges: RangeLists
    text_ranges: RangeLists


# Takes the rows of some hits of one search, their texts, and the snippets' width.
HighlightHits: TypeAlias = Callable[[I64, Strings, int], Highlights]


class HighlightedTerms(NamedTuple):
    """The terms to highlight. In each text, only those that have a priority there are."""

    strings: Strings
    priorities: Contributions  # a row for each text
    table: HashTableArrays  # that the ids of occurrences refer to
    ids: I64  # scratch for the id of each term
    priority_by_id: F32  # scratch, all 0


def highlight_texts(
    analyzer: Analyzer,
    texts: Strings,
    terms: Strings,
    priorities: Contributions,
    phrases: Sequence["Phrase"],
    width: int,
) -> Highlights:
    """`priorities` has a row for each text, and indexes `terms`.

    A snippet has at most `width` terminal cells, around the first phrase or else the term with the highest priority.
    """
    if phrases:
        words = [phrase.terms[0] or "" for phrase in phrases if _is_single_word(phrase)]
        word_indices = np.tile(np.arange(terms.size, terms.size + len(words)), (texts.size, 1))
        terms = strings_from_bytes([*terms.to_bytes(), *map(str.encode, words)])
        priorities = Contributions(
            np.hstack([priorities.terms, word_indices]),
            np.hstack([priorities.values, np.full(word_indices.shape, _WORD_PRIORITY)]),
        )
        phrases = [phrase for phrase in phrases if not _is_single_word(phrase)]
    with analyzer.locate_tokens(TextBatch(*texts)) as located:
        has_only_words = not (phrases or located.pipeline.ngrams)
        occurrences = located.occurrences if has_only_words else _list_occurrences(located, terms, phrases)
        table, term_count = located.pipeline.terms, terms.size
        scratch = np.empty(term_count, np.int64), np.zeros(len(table) + term_count, np.float32)
        term_table = HighlightedTerms(terms, priorities.flatten(), table.table, *scratch)
        snippet_ranges, text_ranges = (allocate_ranges(texts.size, len(occurrences.ids)) for _ in range(2))
        lines = allocate_snippets(texts.size, texts.offsets.item(-1), width)
        arguments = texts, occurrences, term_table, get_character_classes(), width, lines, snippet_ranges, text_ranges
        while (size := highlight_occurrences(*arguments)) == _UNCLASSIFIED:
            classify_characters(texts)
    return Highlights(split_lines(lines, size), snippet_ranges, text_ranges)


def split_lines(lines: U8, size: int) -> list[str]:
    return str(lines.data[:size], "utf-8").split("\n")[:-1]


def _is_single_word(phrase: "Phrase") -> bool:
    return len(phrase.terms) == 1 and not phrase.is_prefix


def allocate_ranges(text_count: int, range_count: int) -> RangeLists:
    return RangeLists(np.zeros(text_count + 1, np.int64), np.empty(2 * range_count, np.int32))


def _list_occurrences(located: LocatedWords, terms: Strings, phrases: Sequence["Phrase"]) -> Occurrences:
    """Return the occurrences of the phrases together with those of the index's terms, which may be n-grams."""
    pipeline, (words, starts, ends) = located.pipeline, located.occurrences
    tokens = np.flatnonzero(words == ROW_END) if pipeline.ngrams else np.arange(len(words))
    parts = [(words[tokens], tokens, tokens)]
    if pipeline.ngrams:
        term_ids = pipeline.terms.intern(Spans(terms.data, terms.offsets[:-1], terms.offsets[1:]))
        parts += [(ids, tokens, tokens) for ids, tokens in located.iter_ngram_tokens(term_ids)]
    for firsts, lasts in _iter_phrase_tokens(located, phrases) if phrases else ():
        parts.append((np.full(len(firsts), _PHRASE, np.uint32), firsts, lasts))
    ids, firsts, lasts = map(np.concatenate, zip(*parts, strict=True))
    order = firsts.argsort(kind="stable")
    return Occurrences(ids[order], starts[firsts[order]], ends[lasts[order]])


def _iter_phrase_tokens(located: LocatedWords, phrases: Sequence["Phrase"]) -> Iterator[tuple[I64, I64]]:
    """Yield the first and the last token of each occurrence: from a phrase's first word, take the nearest next one."""
    table, tokens = located.pipeline.tokens, located.list_positioned_tokens()
    words = located.occurrences.ids[tokens]
    text_indices = np.cumsum(words == ROW_END)
    if prefixes := tuple((phrase.terms[0] or "").encode() for phrase in phrases if phrase.is_prefix):
        distinct = np.setdiff1d(words, np.array([ROW_END, DROPPED], np.uint32))
        has_prefix = np.array([word.startswith(prefixes) for word in table.get_bytes(distinct)], np.bool_)
        yield (tokens[np.isin(words, distinct[has_prefix])],) * 2
    for phrase in (phrase for phrase in phrases if not phrase.is_prefix):
        offsets = [offset for offset, term in enumerate(phrase.terms) if term is not None]
        ids: U32 = table.intern(make_spans(term.encode() for term in phrase.terms if term is not None))
        firsts = lasts = np.flatnonzero(words == ids[0])
        for distance, word in zip(np.diff(offsets), ids[1:], strict=True):
            candidates = np.flatnonzero(words == word)
            nearest = candidates.searchsorted(lasts + distance)
            exists = nearest < len(candidates)
            firsts, lasts = firsts[exists], candidates[nearest[exists]]
        is_close = (lasts - firsts <= offsets[-1] + phrase.slop) & (text_indices[firsts] == text_indices[lasts])
        yield tokens[firsts[is_close]], tokens[lasts[is_close]]


@kernel
def highlight_occurrences(
    texts: Strings,
    occurrences: Occurrences,
    terms: HighlightedTerms,
    classes: U8,
    width: int,
    lines: U8,
    snippet_ranges: RangeLists,
    text_ranges: RangeLists,
) -> int:
    """Write a line for each text. Return their size in bytes, or _UNCLASSIFIED if `classes` lacks a character."""
    _find_term_ids(terms)
    next_occurrence = size = int64(0)
    text_count = len(texts.offsets) - 1
    term_count = len(terms.priorities.values) // max(text_count, 1)
    for i in range(text_count):
        start = texts.offsets[i]
        text, bounds = texts.data[start : texts.offsets[i + 1]], text_ranges.bounds[text_ranges.offsets[i] :]
        _set_priorities(terms, i * term_count, (i + 1) * term_count)
        next_occurrence, bound_count, anchor = _merge_matches(occurrences, next_occurrence, start, terms, bounds)
        _clear_priorities(terms, i * term_count, (i + 1) * term_count)
        left, right = find_cuts(text, classes, anchor, width)
        if min(left.width, right.width) < 0:
            return _UNCLASSIFIED
        bounds, snippet_bounds = bounds[:bound_count], snippet_ranges.bounds[snippet_ranges.offsets[i] :]
        line_size, snippet_bound_count = write_snippet(text, classes, left, right, bounds, lines[size:], snippet_bounds)
        _convert_to_characters(text, bounds)
        size += line_size
        text_ranges.offsets[i + 1] = text_ranges.offsets[i] + bound_count
        snippet_ranges.offsets[i + 1] = snippet_ranges.offsets[i] + snippet_bound_count
    return size


@inline
def _find_term_ids(terms: HighlightedTerms) -> None:
    """A term that the table has no capacity for is in none of the texts. It gets ROW_END, whose priority is unused."""
    offsets, data = terms.strings
    for i in range(len(terms.ids)):
        start, length = offsets[i], offsets[i + 1] - offsets[i]
        term_id = find_or_add(terms.table, data, start, length, hash_bytes(data, start, length))
        terms.ids[i] = ROW_END if term_id == TABLE_FULL else term_id


@inline
def _set_priorities(terms: HighlightedTerms, start: int, stop: int) -> None:
    """A term that is in two cells of `terms.priorities` gets the higher value."""
    for cell in range(start, stop):
        if terms.priorities.values[cell] > 0:
            term_id = terms.ids[terms.priorities.terms[cell]]
            terms.priority_by_id[term_id] = max(terms.priority_by_id[term_id], terms.priorities.values[cell])


@inline
def _clear_priorities(terms: HighlightedTerms, start: int, stop: int) -> None:
    for cell in range(start, stop):
        if terms.priorities.values[cell] > 0:
            terms.priority_by_id[terms.ids[terms.priorities.terms[cell]]] = 0


@inline
def _merge_matches(
    occurrences: Occurrences, first: int, text_start: int, terms: HighlightedTerms, bounds: I32
) -> tuple[int, int, int]:
    """Write one text's ranges in bytes. Return the next text's first occurrence, the bound count and the anchor."""
    ids, starts, ends = occurrences
    i, bound_count, anchor, top_priority = first, int64(0), int64(0), 0.0
    while ids[uint64(i)] != ROW_END:
        string_id = ids[uint64(i)]
        priority = np.inf if string_id == _PHRASE else 0.0
        if string_id < len(terms.priority_by_id):
            priority = np.float64(terms.priority_by_id[string_id])
        if priority > 0 and starts[i] < ends[i]:
            start, end = starts[i] - text_start, ends[i] - text_start
            if priority > top_priority:
                anchor, top_priority = start, priority
            if bound_count and start < bounds[bound_count - 1]:
                bounds[bound_count - 1] = max(bounds[bound_count - 1], end)
            else:
                bounds[bound_count], bounds[bound_count + 1] = start, end
                bound_count += 2
        i += 1
    return i + 1, bound_count, anchor


@inline
def _convert_to_characters(text: U8, byte_offsets: I32) -> None:
    """Convert ascending offsets in place."""
    previous = character_count = int64(0)
    for i in range(len(byte_offsets)):
        part, previous = text[previous : byte_offsets[i]], int64(byte_offsets[i])
        for j in range(len(part)):
            character_count += part[j] & 0xC0 != 0x80
        byte_offsets[i] = character_count
