"""Skip-gram and CBOW with negative sampling (Mikolov et al., 2013), by stochastic gradient descent.

Threads update the shared weights without locks (Hogwild). Skip-gram shares one set of negatives among the context
words of a center word, which turns their updates into two small matrix products.
"""

from typing import NamedTuple

import numpy as np

from streamidx.analysis import GAP
from streamidx.kernels.alignment import CACHE_LINE_FLOATS, allocate_aligned
from streamidx.kernels.intrinsics import multiply_fold, prefetch, select
from streamidx.kernels.jit import inline, kernel, subroutine
from streamidx.kernels.types import F32, F64, I32, I64, U32, U64, int64, uint64
from streamidx.word_vectors.simd import GROUP_SIZE, LANES, add_rows, compute_scores, convert_to_errors, propagate_errors

# Context words whose gradients come from the same weights: the default window. Larger batches would overshoot.
MAX_BATCH_SIZE = 10
# Negatives are drawn in proportion to this power of a word's count, as in the paper.
_NOISE_EXPONENT = 0.75
# Draws between the prefetch of an entry of the alias table and its use.
_PREFETCHED_DRAWS = uint64(11)
_UINT32_RANGE = 1 << 32
_INCREMENT, _MIXER = uint64(0xA0761D6478BD642F), uint64(0xE7037ED1A0B428DB)


class Weights(NamedTuple):
    """Two flat matrices. Columns past the dimension count are 0, and stay 0."""

    inputs: F32
    outputs: F32  # a row for each word
    stride: int
    input_slots: I32  # each word's row in `inputs`


class Sampling(NamedTuple):
    window: int
    negative_count: int
    keep_thresholds: U32  # subsampling keeps a word if a random uint32 is at most its threshold
    alias_table: U32  # for each word, a threshold and the word to take if a random uint32 is above it


class Block(NamedTuple):
    """Consecutive positions of one shard."""

    tokens: U32  # indices into `word_indices`, or GAP
    word_indices: I32  # -1 for a term that gets no vector
    span_offsets: I64  # no window crosses one
    learning_rate: float


class Buffers(NamedTuple):
    """One thread's state."""

    random_state: U64  # of two generators: the second draws only negatives
    words: I64  # the current span, after subsampling
    input_rows: I64  # offsets of the input rows of `words`
    rows: I64  # offsets of the current batch's input rows
    negatives: I64  # offsets of the next step's negatives, drawn early so that they can be prefetched
    targets: I64  # offsets of the center word and its negatives, padded to whole groups
    labels: F32  # 1, and then zeros
    rates: F32
    errors: F32
    hidden: F32  # CBOW's mean of the context
    hidden_update: F32


def compute_stride(dimensions: int) -> int:
    return -(-dimensions // LANES) * LANES


def make_sampling(counts: I64, window: int, negative_count: int, sample: float) -> Sampling:
    ratios = sample * counts.sum() / counts if sample else np.ones(len(counts))
    keep_thresholds = np.minimum((np.sqrt(ratios) + ratios) * _UINT32_RANGE, _UINT32_RANGE - 1).astype(np.uint32)
    masses, alias_table = counts**_NOISE_EXPONENT, np.empty(2 * len(counts), np.uint32)
    _fill_alias_table(masses / masses.mean(), alias_table)
    return Sampling(window, negative_count, keep_thresholds, alias_table)


def allocate_buffers(weights: Weights, sampling: Sampling, position_count: int, seed: U64) -> Buffers:
    return Buffers(
        random_state=seed.copy(),
        words=np.empty(position_count, np.int64),
        input_rows=np.empty(position_count, np.int64),
        rows=np.zeros(MAX_BATCH_SIZE, np.int64),
        negatives=np.empty(sampling.negative_count, np.int64),
        targets=np.empty(-(-(sampling.negative_count + 1) // GROUP_SIZE) * GROUP_SIZE, np.int64),
        labels=np.eye(1, LANES + 1, dtype=np.float32).ravel(),
        rates=np.zeros(LANES, np.float32),
        errors=np.empty(MAX_BATCH_SIZE * LANES, np.float32),
        hidden=allocate_aligned(weights.stride),
        hidden_update=allocate_aligned(weights.stride),
    )


@kernel
def _fill_alias_table(masses: F64, table: U32) -> None:
    """Walker's alias method, for `masses` in descending order with a mean of 1. It overwrites them."""
    for word in range(len(masses)):
        table[2 * word], table[2 * word + 1] = _UINT32_RANGE - 1, word
    donor, last = 0, len(masses) - 1
    while donor < last:
        if masses[donor] < 1:
            word, donor = donor, donor + 1
        else:
            word, last = last, last - 1
        table[2 * word], table[2 * word + 1] = min(masses[word] * _UINT32_RANGE, _UINT32_RANGE - 1), donor
        masses[donor] -= 1 - min(masses[word], 1.0)


@kernel
def train_skipgram(weights: Weights, sampling: Sampling, block: Block, buffers: Buffers) -> None:
    """Each context word predicts the center word."""
    words, input_rows = buffers.words, buffers.input_rows
    _draw_negatives(weights, sampling, buffers)
    for span in range(len(block.span_offsets) - 1):
        word_count = _subsample_span(weights, sampling, block, span, buffers)
        for center in range(word_count):
            position, stop = _draw_window(weights, sampling, center, word_count, buffers)
            while position < stop:
                row_count = int64(0)
                while position < stop and row_count < MAX_BATCH_SIZE:
                    buffers.rows[uint64(row_count)] = input_rows[uint64(position)]
                    row_count += position != center
                    position += 1
                if row_count:
                    inputs, rate = weights.inputs, block.learning_rate
                    _train_batch(weights, sampling, words[center], inputs, row_count, rate, inputs, buffers)


@kernel
def train_cbow(weights: Weights, sampling: Sampling, block: Block, buffers: Buffers) -> None:
    """The mean of the context words predicts the center word. As in word2vec, each gets the mean's whole update."""
    words, input_rows, stride = buffers.words, buffers.input_rows, weights.stride
    hidden, update = buffers.hidden, buffers.hidden_update
    _draw_negatives(weights, sampling, buffers)
    for span in range(len(block.span_offsets) - 1):
        word_count = _subsample_span(weights, sampling, block, span, buffers)
        for center in range(word_count if word_count > 1 else 0):
            start, stop = _draw_window(weights, sampling, center, word_count, buffers)
            for column in range(len(hidden)):
                hidden[column] = 0
            for column in range(len(update)):
                update[column] = 0
            for position in range(start, stop):
                if position != center:
                    add_rows(weights.inputs, input_rows[uint64(position)], hidden, 0, stride)
            scale = np.float32(1) / np.float32(stop - start - 1)
            for column in range(len(hidden)):
                hidden[column] *= scale
            _train_batch(weights, sampling, words[center], hidden, int64(1), block.learning_rate, update, buffers)
            for position in range(start, stop):
                if position != center:
                    add_rows(update, 0, weights.inputs, input_rows[uint64(position)], stride)


@inline
def _train_batch(
    weights: Weights, sampling: Sampling, word: int, inputs: F32, size: int, rate: float, updates: F32, buffers: Buffers
) -> None:
    """One gradient step in which the first `size` of `buffers.rows` predict `word` against shared negatives."""
    outputs, stride, targets, rows = weights.outputs, weights.stride, buffers.targets, buffers.rows
    # The center word pads the last group. There, and where it is drawn as a negative, its rate is 0.
    for i in range(len(targets)):
        targets[i] = buffers.negatives[uint64(i - 1)] if 0 < i <= sampling.negative_count else word * stride
    _draw_negatives(weights, sampling, buffers)
    for start in range(0, len(targets), GROUP_SIZE):
        group, labels = targets[start:], buffers.labels[min(start, 1) :]
        for i in range(GROUP_SIZE):
            buffers.rates[i] = rate * ((start + i == 0) | (group[i] != word * stride))
        for i in range(size):
            compute_scores(inputs, rows[i], outputs, group, stride, buffers.errors[i * LANES :])
        # In a loop of their own, the sigmoids of several rows overlap.
        for i in range(size):
            convert_to_errors(buffers.errors[i * LANES :], labels, buffers.rates)
        propagate_errors(inputs, rows, size, outputs, group, buffers.errors, stride, updates)


@subroutine
def _subsample_span(weights: Weights, sampling: Sampling, block: Block, span: int, buffers: Buffers) -> int:
    """Fill `buffers.words` and `input_rows`, and return their count. Windows close over whatever is dropped."""
    count = int64(0)
    for token in block.tokens[block.span_offsets[span] : block.span_offsets[span + 1]]:
        word = int64(-1) if token == GAP else int64(block.word_indices[token])
        if word >= 0:
            buffers.words[uint64(count)] = word
            buffers.input_rows[uint64(count)] = weights.input_slots[uint64(word)] * weights.stride
            count += _draw_bits(buffers.random_state) >> uint64(32) <= sampling.keep_thresholds[uint64(word)]
    return count


@inline
def _draw_window(
    weights: Weights, sampling: Sampling, center: int, word_count: int, buffers: Buffers
) -> tuple[int, int]:
    """Return the bounds of a window with a uniform radius, and prefetch the rows that the next one adds."""
    last = word_count - 1
    _prefetch_row(weights.outputs, buffers.words[uint64(min(center + 1, last))] * weights.stride, weights.stride)
    _prefetch_row(weights.inputs, buffers.input_rows[uint64(min(center + sampling.window + 1, last))], weights.stride)
    radius = 1 + _scale_bits(_draw_bits(buffers.random_state), sampling.window)
    return max(center - radius, 0), min(center + radius, last) + 1


@inline
def _draw_negatives(weights: Weights, sampling: Sampling, buffers: Buffers) -> None:
    table, state = sampling.alias_table, buffers.random_state[1:]
    for i in range(sampling.negative_count):
        upcoming_bits = _mix_bits(state[0] + _PREFETCHED_DRAWS * _INCREMENT)
        prefetch(table, 2 * _scale_bits(upcoming_bits, len(table) >> 1))
        bits = _draw_bits(state)
        word = _scale_bits(bits, len(table) >> 1)
        word = select(np.uint32(bits) <= table[uint64(2 * word)], word, int64(table[uint64(2 * word + 1)]))
        buffers.negatives[i] = word * weights.stride
        _prefetch_row(weights.outputs, word * weights.stride, weights.stride)


@inline
def _prefetch_row(matrix: F32, offset: int, stride: int) -> None:
    for line in range((stride + CACHE_LINE_FLOATS - 1) // CACHE_LINE_FLOATS):
        prefetch(matrix, offset + line * CACHE_LINE_FLOATS)


@inline
def _draw_bits(state: U64) -> np.uint64:
    """The wyrand generator."""
    state[0] += _INCREMENT
    return _mix_bits(state[0])


@inline
def _mix_bits(counter: np.uint64) -> np.uint64:
    return multiply_fold(counter, counter ^ _MIXER)


@inline
def _scale_bits(bits: np.uint64, limit: int) -> int:
    """Map the upper 32 of `bits` to an integer below `limit`."""
    return int64((bits >> uint64(32)) * uint64(limit) >> uint64(32))
