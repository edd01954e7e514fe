"""Suggests a term of the index for a misspelled word."""

from collections.abc import Sequence

from streamidx.reader.index_reader import IndexReader
from streamidx.search.term_patterns import select_frequent_terms

# For each number of edits, the shortest word that it suits. A shorter one is that near to unrelated terms.
_MIN_LENGTHS = {1: 3, 2: 6}
# Two edits visit much of a vocabulary, which past this many terms takes too long for a hint.
_MAX_TERMS_FOR_TWO_EDITS = 20_000_000
# In one query. Each correction visits part of the vocabulary.
MAX_CORRECTED_WORDS = 3


def suggest_term(reader: IndexReader, word: str) -> str | None:
    """Return the most frequent of the nearest terms that are not pruned, or None if `word` is itself a term.

    `word` must be analyzed already.
    """
    vocabulary = reader.vocabulary
    if len(vocabulary.find_similar(word, 0)):
        return None
    for max_edits, min_length in _MIN_LENGTHS.items():
        if len(word) < min_length or (max_edits == 2 and vocabulary.term_count > _MAX_TERMS_FOR_TWO_EDITS):
            break
        term_ids = vocabulary.find_similar(word, max_edits)
        if len(term_ids := term_ids[vocabulary.find_columns(term_ids) >= 0]):
            return vocabulary.look_up_terms(select_frequent_terms(vocabulary, term_ids, 1)[0]).to_list()[0]
    return None


def suggest_terms(reader: IndexReader, words: Sequence[str]) -> list[str]:
    """Return the distinct suggestions for the first few of `words`."""
    suggestions = (suggest_term(reader, word) for word in words[:MAX_CORRECTED_WORDS])
    return list(dict.fromkeys(filter(None, suggestions)))
