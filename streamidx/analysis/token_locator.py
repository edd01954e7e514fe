"""Finds where in a batch of texts their words and terms occur."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from streamidx.analysis.normalizer import TextBatch
from streamidx.analysis.term_hash_table import ROW_END
from streamidx.analysis.token_filter import DROPPED
from streamidx.analysis.token_pipeline import TokenPipeline
from streamidx.analysis.token_recorder import find_bigrams
from streamidx.kernels.types import I32, I64, U32

# A pipeline keeps its strings and their stems between batches, until there are more than fit in the CPU cache.
_MAX_KEPT_STRINGS = 1 << 14
# N-grams that are generated at a time.
_NGRAM_BATCH_SIZE = 1 << 14


class Occurrences(NamedTuple):
    """String ids in the order of the texts, with ROW_END after each text. Offsets are in bytes, from the first text."""

    ids: U32
    starts: I32
    ends: I32


class LocatedWords:
    """The word of each token, or DROPPED. Its ids are valid until the pipeline is used for other texts."""

    def __init__(self, pipeline: TokenPipeline, texts: TextBatch) -> None:
        if max(len(pipeline.tokens), len(pipeline.terms)) > _MAX_KEPT_STRINGS:
            pipeline.reset(_MAX_KEPT_STRINGS)
        self.pipeline = pipeline
        self._tokens, starts, ends = pipeline.tokenizer.tokenize_with_offsets(texts)
        words = self._tokens
        if pipeline.token_filter:
            pipeline.token_filter.update_cache(self._tokens)
            words = pipeline.token_filter.words[self._tokens]
        self.occurrences = Occurrences(words, starts, ends)

    def list_positioned_tokens(self) -> I64:
        """Return the index of the token at each position. Stop words have positions, and bigrams do not."""
        tokens = self.pipeline.tokens
        if self.pipeline.has_bigrams and tokens.table.data[1 : tokens.total_bytes].max(initial=0) >= 0x80:
            return np.flatnonzero(~find_bigrams(tokens, self._tokens))
        return np.arange(len(self._tokens))

    def iter_ngram_tokens(self, term_ids: U32) -> Iterator[tuple[U32, I64]]:
        """Yield the n-grams that are among `term_ids`, once for each token that they come from, and those tokens."""
        pipeline, words = self.pipeline, self.occurrences.ids
        if pipeline.has_character_ngrams:
            tokens = np.flatnonzero((words != DROPPED) & (words != ROW_END))
            single_word_rows = np.column_stack([words[tokens], np.full(len(tokens), ROW_END, np.uint32)]).ravel()
            for ngrams in self._generate_ngrams(single_word_rows, pipeline.sizes):
                word_indices, is_match = np.cumsum(ngrams == ROW_END), np.isin(ngrams, term_ids)
                yield ngrams[is_match], tokens[word_indices[is_match]]
                tokens = tokens[word_indices[-1] :]
            return
        tokens = np.flatnonzero(words != DROPPED)
        words, indices = words[tokens], np.arange(len(tokens))
        words_so_far = indices - np.maximum.accumulate(np.where(words == ROW_END, indices, -1))
        for size in range(pipeline.sizes[0], min(pipeline.sizes[1], words_so_far.max(initial=0)) + 1):
            last_words = np.flatnonzero((words_so_far >= size) | (words == ROW_END))
            for ngrams in self._generate_ngrams(words, (size, size)):
                matches = np.flatnonzero(np.isin(ngrams, term_ids))
                yield ngrams[matches].repeat(size), tokens[(last_words[matches, None] - np.arange(size)).ravel()]
                last_words = last_words[len(ngrams) :]

    def _generate_ngrams(self, words: U32, sizes: tuple[int, int]) -> Iterable[U32]:
        assert self.pipeline.ngrams is not None
        return self.pipeline.ngrams.generate([words], sizes, _NGRAM_BATCH_SIZE)
