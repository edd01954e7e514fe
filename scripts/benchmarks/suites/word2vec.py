"""Word2Vec against gensim: the time, and Spearman's correlation on the two word-pair sets in gensim's test data."""

import functools
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Bench, Case
from benchmarks.results import Check, Result, check_peak_memory, check_speedup

_EPOCHS = 3
_WORD_PAIRS = {"WordSim-353": "wordsim353.tsv", "SimLex-999": "simlex999.txt"}
_MAX_CORRELATION_LOSS = 0.02


def _evaluate_vectors(result: Result, path: Path) -> Result:
    from gensim.models import KeyedVectors
    from gensim.test.utils import datapath

    if result.error or not path.exists():
        return result
    vectors = KeyedVectors.load_word2vec_format(path, binary=True)
    figures = {name: float(vectors.evaluate_word_pairs(datapath(file))[1][0]) for name, file in _WORD_PAIRS.items()}
    return result.replace(figures=figures)


def measure_training(algorithm: str, target: float, bench: Bench, corpus: str) -> Iterator[Result]:
    task, path, peer_path = f"{algorithm}, {_EPOCHS} epochs", bench.scratch / "vectors.bin", bench.scratch / "peer.bin"
    tokenized = bench.get_peer_index("gensim", corpus) if bench.with_peers else None
    peer = bench.run_job(task, "peers.gensim:train_word2vec", tokenized, algorithm, _EPOCHS, peer_path).unpack_output()
    yield (peer := _evaluate_vectors(peer, peer_path))
    arguments = "word2vec", bench.get_index(corpus), "-o", path, "--algorithm", algorithm, "--epochs", _EPOCHS
    result = _evaluate_vectors(bench.run_command(task, *arguments, output_path=path), path)
    differences = (
        Check(f"{name} above gensim", result.get_figure(name) - peer.get_figure(name), at_least=-_MAX_CORRELATION_LOSS)
        for name in _WORD_PAIRS
    )
    yield result.with_checks(check_speedup(result, [peer], target), *differences, check_peak_memory(result))


def measure_memory(bench: Bench, corpus: str) -> Iterator[Result]:
    """One epoch with the default options and budget."""
    task, path = "skipgram, 1 epoch", bench.scratch / "vectors.bin"
    arguments = "word2vec", bench.get_index(corpus), "-o", path, "--epochs", 1
    result = bench.run_command(task, *arguments, output_path=path, repeat=1, is_warm=True)
    yield result.with_checks(check_peak_memory(result))


CASES = [
    Case("skipgram", ("gcide",), functools.partial(measure_training, "skipgram", 4)),
    Case("cbow", ("gcide",), functools.partial(measure_training, "cbow", 2)),
    Case("memory", ("linux",), measure_memory),
]
