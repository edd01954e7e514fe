"""Chooses the words that get vectors, within the memory budget, and streams the index's tokens in blocks."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from streamidx.analysis import GAP
from streamidx.errors import InputError, LimitError
from streamidx.execution.memory import RESERVED_BYTES, format_memory_flag
from streamidx.execution.progress import ProgressCallback, ProgressUpdate
from streamidx.kernels.jit import kernel
from streamidx.kernels.types import I32, I64, U32
from streamidx.options import Running, Word2Vec, count_usable_cores
from streamidx.postings.reader import ShardReader
from streamidx.reader.index_reader import IndexReader
from streamidx.word_vectors.sgd import Block, compute_stride

# Positions in one task: about 10 ms of training, so that threads stay balanced and stop promptly.
BLOCK_POSITIONS = 1 << 15
# Blocks queued for each thread, which keep it busy while the next shard is decoded.
QUEUED_BLOCKS = 8
# Input rows that must fit in memory, as a multiple of a block's most distinct words. With fewer, paging would thrash.
_MIN_SLOT_BLOCKS = 2
# Bytes for a word apart from its weights: its id, count and slot, its sampling tables, and temporary copies of those.
_BYTES_PER_WORD = 72
# Bytes for reading a shard: the mapped file and the decoded tokens, and the lookup of each posting list's term.
_BYTES_PER_POSITION, _BYTES_PER_LIST = 7, 48
# Bytes for each term whose occurrences are recounted: its id and its count, and a copy of each.
_BYTES_PER_CANDIDATE = 32


class Words(NamedTuple):
    """The terms that get vectors. A word's index is its rank by descending count, and then by term id."""

    term_ids: I64  # sorted
    indices: I32  # of the word with each of `term_ids`
    counts: I64  # by word index
    slot_count: int  # the input rows that fit in memory, beside all output rows


class _Budget(NamedTuple):
    """All in bytes."""

    memory: int
    stream_bytes: int  # for the largest shard and the queued blocks
    row_bytes: int  # of one word in one of the two matrices

    @property
    def available_bytes(self) -> int:
        return self.memory - RESERVED_BYTES - self.stream_bytes

    def count_slots(self, word_count: int) -> int:
        return (self.available_bytes - word_count * (self.row_bytes + _BYTES_PER_WORD)) // self.row_bytes

    def compute_required_bytes(self, word_count: int) -> int:
        row_count = word_count + min(word_count, _MIN_SLOT_BLOCKS * BLOCK_POSITIONS)
        return row_count * self.row_bytes + word_count * _BYTES_PER_WORD


def select_words(reader: IndexReader, options: Word2Vec, running: Running, progress: ProgressCallback) -> Words:
    """Raise LimitError, before any weights are allocated, unless training on the words fits in `running.memory`."""
    budget, min_count = _plan_budget(reader, options, running), options.min_count
    histogram = _compute_histogram(counts for _, counts in reader.vocabulary.iter_statistics())
    total_count = sum(count * term_count for count, term_count in histogram.items())
    # Boosts and n-grams add to the vocabulary's counts, but have no positions. Stop words have only positions.
    is_exact = total_count == sum(map(_get_position_count, reader.shards)) and not reader.analysis.stop_words
    if is_exact or _count_words(histogram, min_count) * _BYTES_PER_CANDIDATE > budget.available_bytes:
        _check_budget(budget, histogram, min_count)
    term_ids, counts = _read_frequent_terms(reader, min_count)
    if not is_exact:
        counts = _count_occurrences(reader, term_ids, progress)
        _check_budget(budget, _compute_histogram([counts]), min_count)
        term_ids, counts = term_ids[counts >= min_count], counts[counts >= min_count]
    if len(counts) < 2:
        raise InputError(
            f"word2vec needs at least 2 words that occur {options.min_count:,} or more times, and {reader.path} has "
            f"{len(counts)}. {'Lower --min-count, or index' if options.min_count > 1 else 'Index'} more text."
        )
    order, indices = np.argsort(-counts, kind="stable"), np.empty(len(counts), np.int32)
    indices[order] = np.arange(len(counts))
    return Words(term_ids, indices, counts[order], budget.count_slots(len(counts)))


def _get_position_count(shard: ShardReader) -> int:
    assert shard.positions is not None
    return shard.positions.position_count


def count_blocks(shard: ShardReader) -> int:
    return -(-_get_position_count(shard) // BLOCK_POSITIONS)


def iter_blocks(shard: ShardReader, words: Words, block_numbers: Iterable[int]) -> Iterator[Block]:
    """Yield some blocks of a shard, without a learning rate. They are copies, so that the shard can be freed."""
    tokens, spans, term_ids = shard.read_tokens()
    matches, is_found = _find_sorted(words.term_ids, term_ids)
    word_indices = np.where(is_found, words.indices[matches], np.int32(-1))
    for number in block_numbers:
        start, stop = number * BLOCK_POSITIONS, min((number + 1) * BLOCK_POSITIONS, len(tokens))
        inner_offsets = spans.offsets[spans.offsets.searchsorted(start, "right") : spans.offsets.searchsorted(stop)]
        span_offsets = np.concatenate([[start], inner_offsets, [stop]]) - start
        yield Block(tokens[start:stop].copy(), word_indices, span_offsets, 0.0)


def _find_sorted(haystack: I64, values: I64) -> tuple[I64, np.ndarray]:
    """Return an index into `haystack` for each value, and whether the value is there."""
    matches = np.minimum(haystack.searchsorted(values), len(haystack) - 1)
    return matches, haystack[matches] == values


def _compute_histogram(batches: Iterable[I64]) -> Counter[int]:
    """Return the number of terms with each count."""
    histogram: Counter[int] = Counter()
    for counts in batches:
        values, term_counts = np.unique(counts, return_counts=True)
        histogram.update(dict(zip(values.tolist(), term_counts.tolist(), strict=True)))
    return histogram


def _count_words(histogram: Counter[int], min_count: int) -> int:
    return sum(term_count for count, term_count in histogram.items() if count >= min_count)


def _plan_budget(reader: IndexReader, options: Word2Vec, running: Running) -> _Budget:
    shard_bytes = max(map(_estimate_shard_bytes, reader.shards), default=0)
    # A queued block has 4 bytes for each position, and the one in training 16 more.
    worker_bytes = (4 * QUEUED_BLOCKS + 16) * BLOCK_POSITIONS
    row_bytes = compute_stride(options.dimensions) * np.dtype(np.float32).itemsize
    stream_bytes = shard_bytes + (running.workers or count_usable_cores()) * worker_bytes
    return _Budget(running.memory, stream_bytes, row_bytes)


def _check_budget(budget: _Budget, histogram: Counter[int], min_count: int) -> None:
    word_count = _count_words(histogram, min_count)
    if (required_bytes := budget.compute_required_bytes(word_count)) <= budget.available_bytes:
        return
    advice, fitting_count = f"Pass {format_memory_flag(budget.stream_bytes + required_bytes)}", 0
    for count in sorted(histogram, reverse=True):
        if budget.compute_required_bytes(fitting_count + histogram[count]) > budget.available_bytes:
            if fitting_count > 1:
                advice += f", or --min-count {count + 1}, which keeps {fitting_count:,} words"
            break
        fitting_count += histogram[count]
    raise LimitError(f"The {word_count:,} words with --min-count {min_count} do not fit in memory. {advice}.")


def _estimate_shard_bytes(shard: ShardReader) -> int:
    return _BYTES_PER_POSITION * _get_position_count(shard) + _BYTES_PER_LIST * shard.postings.term_count


def _read_frequent_terms(reader: IndexReader, min_count: int) -> tuple[I64, I64]:
    """Return the ids and the counts of the terms with at least `min_count` in the vocabulary."""
    id_batches, count_batches, first_id = [np.empty(0, np.int64)], [np.empty(0, np.int64)], 0
    for _, counts in reader.vocabulary.iter_statistics():
        selected = np.flatnonzero(counts >= min_count)
        id_batches.append(selected + first_id)
        count_batches.append(counts[selected])
        first_id += len(counts)
    return np.concatenate(id_batches), np.concatenate(count_batches)


def _count_occurrences(reader: IndexReader, term_ids: I64, progress: ProgressCallback) -> I64:
    """Return the number of positions of each of the sorted `term_ids`."""
    counts = np.zeros_like(term_ids)
    for done, shard in enumerate(reader.shards if len(term_ids) else [], 1):
        matches, is_found = _find_sorted(term_ids, shard.read_term_ids())
        shard_counts = np.zeros_like(matches)
        _count_tokens(shard.read_tokens().tokens, shard_counts)
        counts[matches[is_found]] += shard_counts[is_found]
        progress(ProgressUpdate("Counting words", done, len(reader.shards), "shards"))
    return counts


@kernel
def _count_tokens(tokens: U32, counts: I64) -> None:
    for token in tokens:
        if token != GAP:
            counts[token] += 1
