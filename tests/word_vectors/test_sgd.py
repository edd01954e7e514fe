import numpy as np
import pytest

from streamidx.analysis import GAP
from streamidx.kernels.alignment import allocate_aligned
from streamidx.word_vectors import sgd

RATE = 0.05


def approximate_sigmoid(scores):
    return 1 / (1 + np.polyval([1 / 6, 1 / 2, 1, 1], -scores.clip(-8, 8) / 16) ** 16)


def test_the_approximate_sigmoid_is_accurate():
    scores = np.linspace(-8, 8, 1001)
    np.testing.assert_allclose(approximate_sigmoid(scores), 1 / (1 + np.exp(-scores)), atol=1e-4)


class ReferenceTrainer:
    """The same random numbers as the kernels, with each step in float64 NumPy."""

    def __init__(self, weights, sampling, seed):
        self.inputs, self.outputs = (matrix.reshape(-1, weights.stride).astype(float) for matrix in weights[:2])
        self.sampling, self.states = sampling, list(seed)
        self.negatives = self.draw_negatives()

    def draw_bits(self, generator=0):
        self.states[generator] = state = (self.states[generator] + int(sgd._INCREMENT)) % 2**64
        high, low = divmod(state * (state ^ int(sgd._MIXER)), 2**64)
        return divmod(high ^ low, 2**32)

    def draw_negatives(self):
        table, negatives = self.sampling.alias_table.reshape(-1, 2).tolist(), []
        for _ in range(self.sampling.negative_count):
            high, low = self.draw_bits(1)
            threshold, alias = table[word := high * len(table) >> 32]
            negatives.append(word if low <= threshold else alias)
        return negatives

    def train_batch(self, word, inputs, rows, updates):
        targets, self.negatives = np.array([word, *self.negatives]), self.draw_negatives()
        labels = np.arange(len(targets)) == 0
        for group in np.split(np.arange(len(targets)), range(6, len(targets), 6)):
            left, right = inputs[rows], self.outputs[targets[group]]
            errors = RATE * (labels[group] - approximate_sigmoid(left @ right.T))
            errors *= labels[group] | (targets[group] != word)
            for row, row_errors in zip(rows, errors, strict=True):
                np.add.at(self.outputs, targets[group], np.outer(row_errors, inputs[row]))
                updates[row] += row_errors @ right

    def train_span(self, words, algorithm):
        words = [word for word in words if self.draw_bits()[0] <= self.sampling.keep_thresholds[word]]
        for center, word in enumerate(words if len(words) > 1 or algorithm == "skipgram" else []):
            radius = 1 + (self.draw_bits()[0] * self.sampling.window >> 32)
            context = words[max(center - radius, 0) : center] + words[center + 1 : center + radius + 1]
            if algorithm == "skipgram":
                for start in range(0, len(context), sgd.MAX_BATCH_SIZE):
                    self.train_batch(word, self.inputs, context[start : start + sgd.MAX_BATCH_SIZE], self.inputs)
            else:
                hidden = self.inputs[context].mean(axis=0, keepdims=True)
                self.train_batch(word, hidden, [0], update := np.zeros_like(hidden))
                np.add.at(self.inputs, context, update)


@pytest.mark.parametrize("algorithm", ["skipgram", "cbow"])
@pytest.mark.parametrize(("dimensions", "window", "negative_count"), [(100, 5, 5), (3, 1, 1), (16, 14, 13)])
def test_kernels_match_the_reference_implementation(algorithm, dimensions, window, negative_count):
    rng = np.random.default_rng(dimensions)
    sampling = sgd.make_sampling(1000 // np.arange(1, 31), window, negative_count, 0.02)
    stride, slots = sgd.compute_stride(dimensions), np.arange(30, dtype=np.int32)
    weights = sgd.Weights(allocate_aligned(30 * stride), allocate_aligned(30 * stride), stride, slots)
    for matrix in weights[:2]:
        matrix.reshape(30, -1)[:, :dimensions] = rng.normal(0, dimensions**-0.25 / 2, (30, dimensions))
    word_indices = np.append(rng.permutation(30), [-1, -1]).astype(np.int32)
    tokens = np.where(rng.random(120) < 0.1, GAP, rng.integers(32, size=120)).astype(np.uint32)
    offsets = np.array([0, 0, 1, 3, 70, 120])
    expected = ReferenceTrainer(weights, sampling, [7, 8])
    for span in np.split(tokens, offsets[1:-1]):
        expected.train_span([word for word in word_indices[span[span != GAP]].tolist() if word >= 0], algorithm)

    buffers = sgd.allocate_buffers(weights, sampling, len(tokens), np.array([7, 8], np.uint64))
    getattr(sgd, f"train_{algorithm}")(weights, sampling, sgd.Block(tokens, word_indices, offsets, RATE), buffers)
    np.testing.assert_allclose(weights.inputs, expected.inputs.ravel(), atol=2e-5)
    np.testing.assert_allclose(weights.outputs, expected.outputs.ravel(), atol=2e-5)


@pytest.mark.parametrize("counts", [[5, 5], [7] * 10, [10**9, 1, 1], 10**6 // np.arange(1, 5001)])
def test_negatives_follow_the_counts_to_the_power_of_three_quarters(counts):
    counts = np.array(counts)
    thresholds, aliases = sgd.make_sampling(counts, 5, 5, 0).alias_table.reshape(-1, 2).T
    shares = (thresholds + 1.0) / 2**32
    actual = (shares + np.bincount(aliases, 1 - shares, len(counts))) / len(counts)
    np.testing.assert_allclose(actual, counts**0.75 / (counts**0.75).sum(), atol=1e-9)


def test_subsampling_follows_the_formula_of_word2vec():
    counts = np.array([900, 90, 10])
    assert sgd.make_sampling(counts, 5, 5, 0.009).keep_thresholds / 2**32 == pytest.approx([0.11, 0.41623, 1], 1e-4)
    assert set(sgd.make_sampling(counts, 5, 5, 0).keep_thresholds) == {2**32 - 1}
