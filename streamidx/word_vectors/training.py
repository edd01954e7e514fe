"""`word2vec`: schedules the blocks of every epoch on threads, with checkpoints, and writes the vectors."""

import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from streamidx.analysis import Analyzer
from streamidx.errors import LimitError
from streamidx.execution.memory import release_freed_memory
from streamidx.execution.progress import ProgressCallback, ProgressUpdate, resolve_progress
from streamidx.kernels.alignment import allocate_aligned
from streamidx.kernels.types import F32
from streamidx.messages import get_logger
from streamidx.options import Running, Word2Vec, count_usable_cores
from streamidx.reader.index_reader import IndexReader
from streamidx.storage.outputs import stage_output_file
from streamidx.word_vectors.checkpoints import CheckpointStore, open_checkpoints
from streamidx.word_vectors.corpus import QUEUED_BLOCKS, Words, count_blocks, iter_blocks, select_words
from streamidx.word_vectors.formats import check_labels, write_vectors
from streamidx.word_vectors.input_matrix import CHUNK_VALUES, InputMatrix, open_input_matrix
from streamidx.word_vectors.model import WordVectors
from streamidx.word_vectors.sgd import (
    Block,
    Weights,
    allocate_buffers,
    compute_stride,
    make_sampling,
    train_cbow,
    train_skipgram,
)

log = get_logger(__name__)

# The learning rate falls between gensim's defaults, with the square of the progress. A linear fall undertrains, CBOW
# most of all. gensim's `corpus_file` mode also stays above it, since each thread counts only its own words as progress.
_INITIAL_RATE, _FINAL_RATE = 0.025, 0.0001


def train_word2vec(
    reader: IndexReader,
    analyzer: Analyzer,
    path: Path,
    options: Word2Vec,
    running: Running,
    overwrite: bool,
    progress: ProgressCallback | None,
) -> WordVectors:
    progress = resolve_progress(progress)
    reader.require_positions("word2vec")
    if running.scheduler is not None or running.executor is not None:
        log.warning("word2vec does not use a cluster. It runs on this machine, within --memory.")
    with (
        open_checkpoints(path, [reader.snapshot_ref.digest, options]) as checkpoints,
        stage_output_file(path, overwrite) as staged,
    ):
        words = select_words(reader, options, running, progress)
        term_ids = words.term_ids[words.indices.argsort()]
        check_labels(reader.vocabulary.read_terms(words.term_ids))
        release_freed_memory()
        vectors = _train_vectors(reader, words, options, checkpoints, running.workers or count_usable_cores(), progress)
        release_freed_memory()
        terms = reader.vocabulary.read_terms(term_ids)
        write_vectors(staged, terms, vectors, progress)
    return WordVectors(path, terms, words.counts, vectors, analyzer)


def _train_vectors(
    reader: IndexReader,
    words: Words,
    options: Word2Vec,
    checkpoints: CheckpointStore,
    worker_count: int,
    progress: ProgressCallback,
) -> F32:
    """Return the input weights, as a matrix with a row for each word."""
    stride = compute_stride(options.dimensions)
    with open_input_matrix(len(words.counts), stride, words.slot_count, checkpoints.directory.path) as inputs:
        _Trainer(reader, words, options, inputs, checkpoints).train(worker_count, progress)
        # The trainer's output weights are freed by now, so paged input weights fit.
        (vectors,) = inputs.iter_chunks(inputs.size)
    if not np.isfinite(vectors.sum(dtype=np.float64)):
        checkpoints.delete()
        raise LimitError("Training diverged: some weights are not finite. Lower --sample, --window or --negative.")
    return vectors.reshape(-1, stride)[:, : options.dimensions]


def _iter_initial_inputs(word_count: int, stride: int, options: Word2Vec) -> Iterator[F32]:
    """Yield chunks of whole rows, uniform within ±1 / dimensions."""
    rng, chunk_rows = np.random.default_rng(options.seed), CHUNK_VALUES // stride
    for start in range(0, word_count, chunk_rows):
        rows = rng.random((min(chunk_rows, word_count - start), stride), np.float32)
        rows -= 0.5
        rows *= 2 / options.dimensions
        rows[:, options.dimensions :] = 0
        yield rows.ravel()


class _Trainer:
    """A step trains one block. Its tokens, learning rate and random numbers depend only on its number and the seed."""

    def __init__(
        self, reader: IndexReader, words: Words, options: Word2Vec, inputs: InputMatrix, checkpoints: CheckpointStore
    ) -> None:
        self._shards, self._words, self._options, self._checkpoints = reader.shards, words, options, checkpoints
        self._sampling = make_sampling(words.counts, options.window, options.negative, options.sample)
        self._total_steps = options.epochs * sum(map(count_blocks, self._shards))
        outputs = allocate_aligned(inputs.size)
        self._inputs, self._weights = inputs, Weights(inputs.rows, outputs, inputs.stride, inputs.slots)
        self._first_step = checkpoints.restore(inputs, outputs)
        if self._first_step:
            log.info("Resuming from a checkpoint at %.0f%%.", 100 * self._first_step / self._total_steps)
        else:
            inputs.write_chunks(_iter_initial_inputs(len(words.counts), inputs.stride, options))
            outputs.fill(0)
        # Workers record their own steps, so that an interrupt loses none. If the count equals the next step, the
        # completed steps have no gap and can be saved.
        self._completed_count, self._lock = self._first_step, threading.Lock()
        self._next_step = self._first_step

    def train(self, worker_count: int, progress: ProgressCallback) -> None:
        executor = ThreadPoolExecutor(worker_count, "streamidx-word2vec")
        try:
            self._run_steps(executor, QUEUED_BLOCKS * worker_count, progress)
        except BaseException:
            executor.shutdown(cancel_futures=True)
            if self._first_step < self._completed_count == self._next_step:
                self._checkpoints.save(self._inputs, self._weights.outputs, self._next_step)
            raise
        executor.shutdown()

    def _run_steps(self, executor: Executor, max_in_flight: int, progress: ProgressCallback) -> None:
        in_flight: deque[Future[None]] = deque()

        def wait_for_steps(remaining_count: int = 0) -> None:
            while len(in_flight) > remaining_count:
                in_flight.popleft().result()
                progress(ProgressUpdate("Training", self._completed_count, self._total_steps, "blocks"))

        for step, block in enumerate(self._iter_remaining_blocks(), self._first_step):
            self._inputs.load_block(block, wait_for_steps)
            in_flight.append(executor.submit(self._train_block, step, block))
            wait_for_steps(max_in_flight)
            if self._checkpoints.is_due():
                wait_for_steps()
                self._checkpoints.save(self._inputs, self._weights.outputs, step + 1)
        wait_for_steps()

    def _iter_remaining_blocks(self) -> Iterator[Block]:
        """Each epoch shuffles the shards, and the blocks within each, so that a sorted corpus biases less."""
        rng, skipped_count = np.random.default_rng([self._options.seed, 1]), self._first_step
        for _ in range(self._options.epochs):
            for position in rng.permutation(len(self._shards)):
                block_numbers = rng.permutation(count_blocks(shard := self._shards[position])).tolist()
                if skipped_count < len(block_numbers):
                    yield from iter_blocks(shard, self._words, block_numbers[skipped_count:])
                skipped_count = max(0, skipped_count - len(block_numbers))

    def _train_block(self, step: int, block: Block) -> None:
        rate = _INITIAL_RATE + (_FINAL_RATE - _INITIAL_RATE) * (step / self._total_steps) ** 2
        seed = np.random.SeedSequence([self._options.seed, 2, step]).generate_state(2, np.uint64).astype(np.uint64)
        buffers = allocate_buffers(self._weights, self._sampling, len(block.tokens), seed)
        train = train_cbow if self._options.algorithm == "cbow" else train_skipgram
        train(self._weights, self._sampling, block._replace(learning_rate=rate), buffers)
        with self._lock:
            self._completed_count, self._next_step = self._completed_count + 1, max(self._next_step, step + 1)
