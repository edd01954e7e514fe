"""Text into terms and counts, for indexing and for queries alike."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from streamidx.analysis.characters import is_unspaced
from streamidx.analysis.normalizer import BLOCK_BYTES, TextBatch
from streamidx.analysis.pattern_tokenizer import PYTHON_BYTES_PER_BYTE, intern_token_lists
from streamidx.analysis.probes import get_versions
from streamidx.analysis.settings import resolve_options
from streamidx.analysis.term_counter import TermCounts
from streamidx.analysis.term_hash_table import ROW_END, encode_utf8
from streamidx.analysis.token_filter import DROPPED
from streamidx.analysis.token_locator import LocatedWords
from streamidx.analysis.token_pipeline import TokenPipeline
from streamidx.concurrency import cached_property
from streamidx.errors import LimitError
from streamidx.kernels.strings import get_arrow_buffers
from streamidx.kernels.types import I64, U8
from streamidx.lazy import pa
from streamidx.options import MB, Analysis

# After a call without a budget, a pipeline is reused only if it holds at most this many bytes.
_MAX_IDLE_BYTES, _MAX_IDLE_LOCATING_BYTES = 16 * MB, 4 * MB
# The text size for which tables are sized when the length is unknown.
_STREAM_BYTES = 8 * MB
# Memory outside the buffer pool: the character tables and small objects.
_OVERHEAD_BYTES = 2 * MB
# The most that counting one document holds, with every array just doubled: per distinct string, per byte of those
# strings, and for the buffers between steps.
_BOUND_PER_STRING, _BOUND_PER_BYTE, _BOUND_FIXED = 160, 4, 24 * MB
_BOUND_PER_POSITION = 16
# Lets the last characters take the SIMD path too.
_TEXT_PADDING = bytes(BLOCK_BYTES + 1)


class DocumentTooLargeError(LimitError):
    """Row `row` of the texts does not fit in the budget. A budget of `memory` bytes is sufficient."""

    def __init__(self, row: int, memory: int) -> None:
        super().__init__(row, memory)
        self.row, self.memory = row, memory

    @property
    def flag_message(self) -> str:
        return (
            f"Document {self.row} needs up to {math.ceil(self.memory / MB)}MB to count its terms. "
            "Raise --memory, or pass --max-doc-tokens."
        )


class Analyzer:
    """Thread-safe: each call acquires its own token pipeline."""

    def __init__(self, options: Analysis) -> None:
        self.options = resolve_options(options)
        self._idle_pipelines: list[TokenPipeline] = []
        # These keep their tables between calls, while the others clear them.
        self._idle_locating_pipelines: list[TokenPipeline] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Analyzer, (self.options,)

    @cached_property
    def versions(self) -> dict[str, str]:
        return get_versions(self.options)

    def release(self) -> None:
        """Free the buffers and stem caches of all idle pipelines."""
        self._idle_pipelines.clear()
        self._idle_locating_pipelines.clear()

    def count(self, texts: "pa.Array", memory: int, with_tokens: bool = False) -> Iterator[TermCounts]:
        """Yield the counts of all rows, in as many consecutive parts as needed to stay within `memory` bytes."""
        offsets, data = get_arrow_buffers(texts)
        limit = memory - _OVERHEAD_BYTES - 2 * offsets.nbytes
        row, rows = 0, len(texts)
        while row < len(texts):
            pipeline = self._acquire_pipeline()
            if is_fresh := pipeline.pool.used_bytes > limit or rows == 1:
                pipeline = self._create_pipeline()
            pipeline.pool.limit = limit
            counts = pipeline.count_leading_rows(TextBatch(offsets[row : row + rows + 1], data), with_tokens)
            if not pipeline.should_discard:
                self._idle_pipelines.append(pipeline)
            del pipeline
            if counts is not None:
                row, rows = row + len(counts.row_starts) - 1, len(texts)
                yield counts
                del counts
            elif rows == 1 and is_fresh:
                required_bytes = self._estimate_memory(data[offsets[row] : offsets[row + 1]], memory, with_tokens)
                raise DocumentTooLargeError(row, required_bytes + 2 * offsets.nbytes)
            else:
                # Read-ahead rows or buffers from earlier calls may have filled the pool: retry with fewer rows.
                rows = max(1, min(rows, len(texts) - row) // 16)

    def count_strings(
        self, texts: Sequence[str], more_batches: Iterable[Sequence[str]] | None = None, with_tokens: bool = False
    ) -> TermCounts:
        """Count `texts`, then each batch of `more_batches`, into one matrix. One batch is in memory at a time."""
        encoded = _encode_texts(texts)
        pipeline = self._acquire_pipeline()
        pipeline.reset(len(encoded.data) if more_batches is None else _STREAM_BYTES)
        batches = pipeline.tokenize(encoded)
        if more_batches is not None:
            batches = itertools.chain(
                batches, (ids for rows in more_batches for ids in pipeline.tokenize(_encode_texts(rows)))
            )
        counts = pipeline.count_all(batches, with_tokens)
        self._release_pipeline(pipeline)
        return counts

    def count_tokens(self, rows: Iterable[Iterable[str]]) -> TermCounts:
        """Like `count_strings`, for rows that are tokenized already. Stop words, stems and n-grams still apply.

        Lone surrogates stay in the terms, as "surrogatepass" encodes them.
        """
        pipeline = self._acquire_pipeline()
        pipeline.reset(MB)
        truncated_rows = (itertools.islice(row, self.options.max_doc_tokens) for row in rows)
        counts = pipeline.count_all(intern_token_lists(truncated_rows, pipeline.tokens))
        self._release_pipeline(pipeline)
        return counts

    def analyze(self, text: str) -> list[str]:
        """The terms in order, shorter word n-grams first."""
        encoded = _encode_texts([text])
        pipeline = self._acquire_pipeline()
        pipeline.reset(len(encoded.data))
        terms: list[str] = []
        for sizes in [pipeline.sizes] if self.options.char_ngrams else _iter_sizes(*pipeline.sizes):
            previous_count = len(terms)
            for batch in pipeline.iter_terms(pipeline.tokenize(encoded), sizes):
                terms += pipeline.terms.get_strings(batch[batch != ROW_END])
            if len(terms) == previous_count:
                break
        self._release_pipeline(pipeline)
        return terms

    @contextlib.contextmanager
    def locate_tokens(self, texts: TextBatch) -> Iterator[LocatedWords]:
        try:
            pipeline = self._idle_locating_pipelines.pop()
        except IndexError:
            pipeline = self._create_pipeline()
        yield LocatedWords(pipeline, texts)
        if pipeline.pool.used_bytes <= _MAX_IDLE_LOCATING_BYTES:
            self._idle_locating_pipelines.append(pipeline)

    def locate_words(self, text: str) -> tuple[I64, I64]:
        """Return the character offsets at which the words that have positions start and end."""
        texts = _encode_texts([text])
        with self.locate_tokens(texts) as located:
            tokens, (words, starts, ends) = located.list_positioned_tokens()[:-1], located.occurrences
        tokens, character_starts = tokens[words[tokens] != DROPPED], np.flatnonzero(texts.data & 0xC0 != 0x80)
        return character_starts.searchsorted(starts[tokens]), character_starts.searchsorted(ends[tokens])

    def _acquire_pipeline(self) -> TokenPipeline:
        try:
            pipeline = self._idle_pipelines.pop()
        except IndexError:
            return self._create_pipeline()
        pipeline.pool.limit = math.inf
        return pipeline

    def _release_pipeline(self, pipeline: TokenPipeline) -> None:
        if pipeline.pool.used_bytes <= _MAX_IDLE_BYTES:
            self._idle_pipelines.append(pipeline)

    def _create_pipeline(self) -> TokenPipeline:
        return TokenPipeline(self.options, self._stop_tokens)

    @cached_property
    def _stop_tokens(self) -> Collection[str]:
        """Stop words are tokenized like text, so that "Wasn't" drops "wasn" and "t". scikit-learn takes them as is."""
        words = self.options.stop_words or ()
        if not words or self.options.tokenizer == "sklearn":
            return words
        pipeline = TokenPipeline(dataclasses.replace(self.options, stem=None, lemmatize=None, max_doc_tokens=None))
        ids = np.concatenate([batch.copy() for batch in pipeline.tokenize(_encode_texts(words))])
        stop_tokens = set()
        for row in np.split(ids, np.flatnonzero(ids == ROW_END)):
            tokens = pipeline.tokens.get_strings(row[row != ROW_END])
            # A stop word in an unspaced script drops its bigrams, but not its unigrams.
            unigrams = {a for a in tokens for b in tokens if a and a != b and a in b and is_unspaced(a[0])}
            stop_tokens |= set(tokens) - unigrams
        return sorted(stop_tokens)

    def _estimate_memory(self, document: U8, memory: int, with_tokens: bool) -> int:
        """Return an upper bound: `document` has no more distinct terms than the sum over its slices."""
        max_size = (self.options.char_ngrams or self.options.ngrams)[1]
        slice_bytes = max(1 << 12, memory // (256 * max_size))
        options = dataclasses.replace(self.options, max_doc_tokens=None)
        token_count = string_count = token_bytes = term_bytes = 0
        for start in range(0, len(document), slice_bytes):
            encoded = _encode_texts([str(document[start : start + slice_bytes].data, "utf-8", "ignore")])
            pipeline = TokenPipeline(options, self._stop_tokens)
            pipeline.reset(slice_bytes)
            token_count += sum(map(len, pipeline.tokenize(encoded)))
            for _ in pipeline.iter_terms(pipeline.tokenize(encoded), pipeline.sizes):
                pass
            string_count += len(pipeline.tokens) + len(pipeline.terms) * bool(pipeline.ngrams) + max_size**2
            token_bytes += pipeline.tokens.total_bytes
            term_bytes += pipeline.terms.total_bytes
        # A word longer than a slice is in n-grams that no slice has.
        copies = max_size**2 if self.options.ngrams[1] > 1 else 1
        string_bytes = max(copies * token_bytes, token_bytes + term_bytes)
        required_bytes = _BOUND_PER_STRING * string_count + _BOUND_PER_BYTE * string_bytes
        required_bytes += _BOUND_PER_POSITION * token_count * with_tokens
        if self.options.token_pattern is not None:
            required_bytes += PYTHON_BYTES_PER_BYTE * max(len(document), token_bytes)
        return max(required_bytes + _BOUND_FIXED, memory + MB)


def _iter_sizes(min_size: int, max_size: int) -> Iterator[tuple[int, int]]:
    return ((size, size) for size in range(min_size, max_size + 1))


def _encode_texts(texts: Sequence[str]) -> TextBatch:
    if len(texts) == 1:
        data = encode_utf8(texts[0])
        return TextBatch(np.array((0, len(data))), np.frombuffer(data + _TEXT_PADDING, np.uint8))
    offsets = np.zeros(len(texts) + 1, np.int64)
    parts: Sequence[Any] = texts
    if all(map(str.isascii, texts)):
        data = "".join(texts).encode()
    else:
        parts = list(map(encode_utf8, texts))
        data = b"".join(parts)
    np.cumsum(np.fromiter(map(len, parts), np.int64, len(parts)), out=offsets[1:])
    return TextBatch(offsets, np.frombuffer(data + _TEXT_PADDING, np.uint8))
