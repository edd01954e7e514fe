"""Queries a second and latency, against PISA, bm25s, sparse_dot_topn and tantivy.

Times are for one query, and peaks include the lists of queries. The peers' tokenizers differ: bm25s and scikit-learn
drop words of one character, which have long lists, and tantivy and PISA split at underscores.
"""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmarks import baseline, inputs
from benchmarks.harness import PEERS, Bench, Case
from benchmarks.results import STREAMIDX, Check, Result, check_speedup, check_time_ratio

SETTINGS = {"pisa": {"algorithm": "maxscore"}, "bm25s": {}, "topn": {}, "tantivy": {}}
_TARGETS = {"top 10": 2, "top 1000": 1, "one short query": 1}
_QUERY_KINDS = "short", "long"
_K_VALUES = 10, 1000
_SCORINGS = "cosine", "bm25"
_LATENCY = "median latency of one short query"
# The target duration of one timed batch of queries.
_BATCH_SECONDS = 1.5
# Beside the baseline, many short batches give a steadier minimum than a few long ones.
_ALTERNATING_BATCH_SECONDS, _ROUNDS_PER_REPEAT = 0.3, 2


def _make_plan(bench: Bench, corpus: str, kinds: Sequence[str], k_values: Sequence[int], seconds: float) -> dict:
    files = {kind: inputs.get_queries_file(bench.corpora, corpus, kind) for kind in kinds}
    return {"files": files, "k_values": k_values, "seconds": seconds}


def measure_search(
    bench: Bench,
    corpus: str,
    kinds: Sequence[str] = _QUERY_KINDS,
    k_values: Sequence[int] = _K_VALUES,
    seconds: float = _BATCH_SECONDS,
) -> Iterator[Result]:
    plan = _make_plan(bench, corpus, kinds, k_values, seconds)
    peers: list[Result] = []
    for peer, settings in SETTINGS.items() if bench.with_peers else []:
        try:
            directory = bench.get_peer_index(peer, corpus)
        except RuntimeError as error:
            yield Result("index for search", PEERS[peer], error=str(error))
            continue
        job_result = bench.run_job("search", "jobs.search:measure_peer", peer, directory, plan, **settings)
        peers += (results := job_result.replace(engine=PEERS[peer]).unpack_results())
        yield from results
    for scoring in _SCORINGS:
        job_result = bench.run_job("search", "jobs.search:measure_streamidx", bench.get_index(corpus), plan, scoring)
        for result in job_result.replace(engine=f"{STREAMIDX} {scoring}").unpack_results():
            target = next((target for suffix, target in _TARGETS.items() if result.task.endswith(suffix)), None)
            yield result.with_checks(
                check_speedup(result, [peer for peer in peers if peer.task == result.task], target)
            )


def measure_latency(bench: Bench, corpus: str) -> Iterator[Result]:
    queries, peers = inputs.get_queries_file(bench.corpora, corpus, "short"), []
    if bench.with_peers:
        directory = bench.get_peer_index("tantivy", corpus)
        job_result = bench.run_job(_LATENCY, "jobs.search:measure_peer_latency", "tantivy", directory, queries)
        peers = [job_result.replace(engine=PEERS["tantivy"]).unpack_output()]
        yield from peers
    for scoring in _SCORINGS:
        job_result = bench.run_job(_LATENCY, "jobs.search:measure_latency", bench.get_index(corpus), queries, scoring)
        result = job_result.replace(engine=f"{STREAMIDX} {scoring}").unpack_output()
        yield result.with_checks(*(check_time_ratio(result, peer, peer.engine, 0.5) for peer in peers))


def measure_threads(bench: Bench, corpus: str) -> Iterator[Result]:
    queries = inputs.get_queries_file(bench.corpora, corpus, "short")
    job_result = bench.run_job("threads", "jobs.search:measure_threads", bench.get_index(corpus), queries)
    if job_result.error:
        yield job_result
        return
    one, two = job_result.unpack_results()
    yield one
    yield two.with_checks(Check("× the speed of one thread", one.seconds / two.seconds, at_least=1.5))


@contextlib.contextmanager
def _start_worker(version: Bench, index: Path) -> Iterator[Callable[..., dict]]:
    """Yield a function that calls `search_worker.measure_workload` in a process of that version."""
    command, pipe = [sys.executable, "-P", "-m", "benchmarks.jobs.search_worker", index], subprocess.PIPE
    with subprocess.Popen(command, env=version.environment, stdin=pipe, stdout=pipe, text=True) as process:

        def measure_workload(**workload: object) -> dict:
            print(json.dumps(workload, default=str), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield measure_workload


def compare_with_baseline(bench: Bench, corpus: str) -> Iterator[Result]:
    """Both versions answer the same queries in turn, and each one's minimum time counts.

    This version upgrades a copy of the baseline's index. A new build would have other tokens, and so other scores.
    """
    old_index, new_index = bench.baseline.get_index(corpus, "--no-store-text"), bench.scratch / "upgraded"
    shutil.copytree(old_index, new_index, copy_function=os.link)
    if error := bench.launch("upgrade", ["-m", "streamidx", "upgrade", new_index]).error:
        raise RuntimeError(error)
    batches = [(f"{kind} queries, top {k}", kind, k, True) for k in _K_VALUES for kind in _QUERY_KINDS]
    workloads = itertools.product(_SCORINGS, [*batches, (_LATENCY, "short", 10, False)])
    with _start_worker(bench.baseline, old_index) as measure_old, _start_worker(bench, new_index) as measure_new:
        for scoring, (task, kind, k, is_batch) in workloads:
            file = inputs.get_queries_file(bench.corpora, corpus, kind)
            workload = {"file": file, "count": 100, "k": k, "scoring": scoring, "is_batch": is_batch}
            # The first call loads kernels, and a batch's cost for each query falls with its size.
            seconds = min(measure_old(**workload)["seconds"] for _ in range(2))
            workload["count"] = max(100, int(_ALTERNATING_BATCH_SECONDS / seconds))
            rounds = [
                (measure_old(**workload), measure_new(**workload)) for _ in range(_ROUNDS_PER_REPEAT * bench.repeat)
            ]
            old, new = (
                Result(f"{task}, {scoring}, alternating", engine, min(run["seconds"] for run in runs), runs=len(runs))
                for engine, runs in zip((baseline.NAME, STREAMIDX), zip(*rounds, strict=True), strict=True)
            )
            hashes = {run["hash"] for runs in rounds for run in runs}
            yield old
            yield new.with_checks(check_speedup(new, [old], 0.95), Check("distinct results", len(hashes), at_most=1))


CASES = [
    Case("search", ("gcide", "linux"), measure_search),
    Case("one query", ("gcide:10000",), measure_latency),
    Case("two threads", ("gcide",), measure_threads),
    Case(baseline.NAME, ("gcide", "linux"), compare_with_baseline),
]
