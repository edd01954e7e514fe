"""The token pipeline: tokenizer, token filter, n-gram generator and term counter, over one buffer pool.

Stages pass batches: arrays of string ids in which ROW_END ends each row. A pipeline is not thread-safe.
"""

from collections.abc import Collection, Iterable, Iterator

import numpy as np

from streamidx.analysis.buffer_pool import BufferPool, BufferPoolFullError
from streamidx.analysis.characters import CharacterRules
from streamidx.analysis.ngrams import NgramGenerator
from streamidx.analysis.normalizer import TextBatch
from streamidx.analysis.pattern_tokenizer import PatternTokenizer
from streamidx.analysis.term_counter import TermCounter, TermCounts
from streamidx.analysis.term_hash_table import TermHashTable
from streamidx.analysis.token_filter import TokenFilter, create_stemmer
from streamidx.analysis.token_recorder import TokenRecorder
from streamidx.analysis.tokenizer import Tokenizer
from streamidx.kernels.types import U32
from streamidx.options import Analysis

# These keep the memory for rewriting the result of one call within that for a shard.
MAX_ENTRIES, MAX_POSITIONS = 4_000_000, 8_000_000
# Tokens in a batch: enough that the GIL is seldom needed, few enough to stay in the CPU cache.
_MIN_BATCH, _MAX_BATCH = 1 << 10, 1 << 17
# Bytes of text per distinct token, chosen to underestimate the hash table's size.
_BYTES_PER_DISTINCT_TOKEN = 128
# The stem cache is kept between calls until it takes this fraction of the memory limit, or this many bytes.
_CACHE_FRACTION, _MAX_CACHE_BYTES = 1 / 4, 10 << 20
_CACHE_BYTES_PER_TOKEN = 32
# Below this size, iterating over the cache is faster than stemming again, even for a short query.
_SMALL_CACHE_TOKENS = 2048
# If the pool fills with a result below this fraction of its limit, its buffers are badly sized: discard the pipeline.
_MIN_RESULT_FRACTION = 1 / 8


class TokenPipeline:
    def __init__(self, options: Analysis, stop_tokens: Collection[str] = ()) -> None:
        pool = self.pool = BufferPool()
        tokens = self.tokens = TermHashTable(pool, "tokens")
        rules, max_tokens = CharacterRules.from_options(options), options.max_doc_tokens
        self.tokenizer = (
            Tokenizer(rules, max_tokens, pool, tokens)
            if options.token_pattern is None
            else PatternTokenizer(options.token_pattern, rules, max_tokens, pool, tokens)
        )
        stemmer = create_stemmer(options, rules)
        self._has_stem_cache = self._is_cache_valid = stemmer is not None
        self.token_filter = TokenFilter(stop_tokens, stemmer, pool, tokens) if stemmer or stop_tokens else None
        self.sizes = options.char_ngrams or options.ngrams
        self.ngrams = (
            NgramGenerator(rules.keep_symbols, pool, tokens) if rules.keep_symbols or self.sizes[1] > 1 else None
        )
        self.has_character_ngrams = rules.keep_symbols
        self.terms = self.ngrams.terms if self.ngrams else tokens
        self._counter = TermCounter(pool, self.terms)
        self.has_bigrams = options.tokenizer == "words" and options.token_pattern is None
        self._recorder = TokenRecorder(pool, tokens, self.terms, self.has_bigrams)
        self._batch_size = _MIN_BATCH
        self.should_discard = False

    def reset(self, text_bytes: int) -> None:
        """Clear the tables and size them for `text_bytes` of text. Clearing takes time in proportion to their size."""
        estimated_tokens = int(min(text_bytes, self.pool.limit / 4)) // _BYTES_PER_DISTINCT_TOKEN
        self._batch_size = max(_MIN_BATCH, min(_MAX_BATCH, estimated_tokens))
        if not (self._is_cache_valid and self._should_keep_cache(text_bytes)):
            self.tokens.clear(max(estimated_tokens, min(len(self.tokens), text_bytes // 16)))
            if self.token_filter:
                self.token_filter.clear()
            self._is_cache_valid = self._has_stem_cache
        if self.ngrams:
            self.terms.clear(min(len(self.terms), text_bytes))
        self._counter.clear()

    def tokenize(self, texts: TextBatch) -> Iterator[U32]:
        return self.tokenizer.tokenize(texts, self.pool.get_array("batch", np.uint32, self._batch_size))

    def iter_terms(self, batches: Iterable[U32], sizes: tuple[int, int]) -> Iterable[U32]:
        if self.token_filter:
            batches = self.token_filter.apply(batches)
        return self.ngrams.generate(batches, sizes, self._batch_size) if self.ngrams else batches

    def count_all(self, batches: Iterable[U32], with_tokens: bool = False) -> TermCounts:
        for batch in self.iter_terms(self._recorder.record(batches) if with_tokens else batches, self.sizes):
            self._counter.add(batch)
        return self._finish(self._counter.rows, with_tokens)

    def count_leading_rows(self, texts: TextBatch, with_tokens: bool) -> TermCounts | None:
        """Count as many leading rows as fit in the pool and the limits. Return None if no row fits in the pool."""
        counter, recorder = self._counter, self._recorder
        counter.clear()
        if self.token_filter:
            self.token_filter.clear_usage()
        try:
            self.reset(int(texts.offsets[-1] - texts.offsets[0]))
            batches = self.tokenize(texts)
            for batch in self.iter_terms(recorder.record(batches) if with_tokens else batches, self.sizes):
                counter.add(batch)
                if counter.rows and (counter.entries > MAX_ENTRIES or with_tokens * recorder.size > MAX_POSITIONS):
                    break
        except BufferPoolFullError:
            self._is_cache_valid = False
            self.should_discard = (
                counter.result_bytes + with_tokens * recorder.result_bytes < _MIN_RESULT_FRACTION * self.pool.limit
            )
        if not counter.rows:
            return None
        stems = self.token_filter.get_stems() if self.token_filter else None
        return self._finish(max(1, counter.count_rows_within(MAX_ENTRIES)), with_tokens)._replace(stems=stems)

    def _finish(self, row_count: int, with_tokens: bool) -> TermCounts:
        counts = self._counter.finish(row_count)
        if not with_tokens:
            return counts
        words = self.token_filter.words if self.token_filter else None
        tokens, token_offsets = self._recorder.finish(row_count, words, self._counter.ranks)
        return counts._replace(tokens=tokens, token_offsets=token_offsets)

    def _should_keep_cache(self, text_bytes: int) -> bool:
        """The cache has a cost: each call iterates over all cached tokens, which also count against its memory."""
        used_bytes = _CACHE_BYTES_PER_TOKEN * len(self.tokens) + self.tokens.total_bytes
        fits = used_bytes < min(_CACHE_FRACTION * self.pool.limit, _MAX_CACHE_BYTES)
        return fits and len(self.tokens) < max(_SMALL_CACHE_TOKENS, text_bytes)
