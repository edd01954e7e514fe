"""Hybrid nDCG@10 with --beir, a dense query against faiss, and encoding against sentence-transformers."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench, Case
from benchmarks.jobs.embeddings import STATIC_MODEL
from benchmarks.results import Check, Result, check_time_ratio
from benchmarks.suites.ranking import build_index, evaluate_scoring

_NDCG_TARGETS = {"scifact": 0.725, "cranfield": 0.414}
_QUERIES = [
    "page fault handler", "allocate a dma buffer", "usb device disconnect", "lock ordering and deadlock",
    "tcp congestion window", "suspend and resume the device", "journal commit", "read the temperature sensor",
    "scheduler load balancing", "verify a signature",
]  # fmt: skip
# About 10 seconds for sentence-transformers on two cores.
_ENCODED_ROWS = 200


def measure_ranking(bench: Bench, corpus: str) -> Iterator[Result]:
    task = "stemmed, without stop words"
    if bench.beir is None:
        yield Result(task, note="left out, for want of --beir")
        return
    build_index(bench, task, corpus)
    yield bench.run_command("embed", "embed", bench.scratch / "index", repeat=1, is_warm=True)
    for scoring in "bm25", "dense":
        yield evaluate_scoring(bench, task, corpus, scoring)
    result = evaluate_scoring(bench, task, corpus, "hybrid")
    yield result.with_checks(Check("nDCG@10", result.get_figure("nDCG@10"), at_least=_NDCG_TARGETS.get(corpus)))


def measure_query(bench: Bench, corpus: str) -> Iterator[Result]:
    index = Path(shutil.copytree(bench.get_index(corpus), bench.scratch / "index", copy_function=os.link))
    yield bench.run_command("embed, static", "embed", index, "--model", STATIC_MODEL, repeat=1, is_warm=True)
    result = bench.run_job("one dense query", "jobs.embeddings:measure_query", index, _QUERIES).unpack_output()
    peer_index = bench.get_peer_index("faiss", corpus) if bench.with_peers else None
    yield (peer := bench.run_job("one dense query", "peers.faiss:measure_query", peer_index, _QUERIES).unpack_output())
    if result.output and peer.output:
        pairs = zip(result.output, peer.output, strict=True)
        recall = np.mean([len(set(actual) & set(expected)) / len(expected) for actual, expected in pairs])
        result = result.with_checks(
            check_time_ratio(result, peer, "faiss", 0.5), Check("of faiss's top ten", float(recall), at_least=0.95)
        )
    yield result


def measure_encoding(bench: Bench, corpus: str) -> Iterator[Result]:
    task = f"encode {_ENCODED_ROWS} abstracts"
    if bench.beir is None:
        yield Result(task, note="left out, for want of --beir")
        return
    source, index = bench.beir / corpus / "docs.jsonl", bench.scratch / "index"
    result = bench.run_job(task, "jobs.embeddings:measure_encoding", source, _ENCODED_ROWS, index).unpack_output()
    yield (peer := bench.run_job(task, "peers.sentence_transformers:measure_encoding", index).unpack_output())
    if peer.output and not peer.error:
        result = result.with_checks(
            Check("× the speed of sentence-transformers", peer.seconds / result.seconds, at_least=1.8),
            Check("lowest cosine", peer.output["min_cosine"], at_least=0.98),
        )
    yield result


CASES = [
    Case("hybrid", tuple(_NDCG_TARGETS), measure_ranking),
    Case("dense-query", ("linux",), measure_query),
    Case("encoding", ("scifact",), measure_encoding),
]
