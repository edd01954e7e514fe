"""Throughput and latency of one engine, from strings to hits."""

import functools
import importlib
import itertools
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from benchmarks.jobs.timer import time_call
from benchmarks.peers import iter_texts

_MIN_QUERY_COUNT = 200
_THREAD_QUERY_COUNT = 4000


def _measure_throughput(search: Callable, queries: list[str], k: int, seconds: float) -> dict:
    """Time one batch: as many of the first queries as the engine answers in about `seconds`.

    It warms up on the last ones, so that a result cache gives no advantage.
    """
    search(queries[-8:], k)
    count = 32
    while (elapsed := time_call(search, queries[-count:], k)) < seconds / 6 and count * 16 < len(queries):
        count *= 3
    timed_queries = queries[: max(_MIN_QUERY_COUNT, int(count * seconds / elapsed))]
    seconds_per_query = time_call(search, timed_queries, k) / len(timed_queries)
    return {
        "seconds": seconds_per_query,
        "figures": {"queries/s": 1 / seconds_per_query, "queries": len(timed_queries)},
    }


def _measure_latency(search_one: Callable, queries: list[str], seconds: float) -> dict:
    search_one(queries[-1])
    deadline = time.perf_counter() + seconds
    timed_queries = itertools.takewhile(lambda _: time.perf_counter() < deadline, queries)
    times = [time_call(search_one, query) for query in timed_queries]
    return {"seconds": statistics.median(times), "figures": {"queries": len(times)}}


def _measure_engine(
    search: Callable, search_one: Callable, files: dict[str, str], k_values: list[int], seconds: float
) -> list:
    queries = {kind: list(iter_texts(file)) for kind, file in files.items()}
    results = [
        {"task": f"{kind} queries, top {k}", **_measure_throughput(search, queries[kind], k, seconds)}
        for k, kind in itertools.product(k_values, queries)
    ]
    return [
        *results,
        {"task": "median latency of one short query", **_measure_latency(search_one, queries["short"], seconds / 2)},
    ]


def _make_peer_searchers(name: str, directory: str, **settings: str) -> tuple[Callable, Callable]:
    search = importlib.import_module(f"benchmarks.peers.{name}").make_searcher(directory, **settings)
    return search, lambda query: search([query], 10)


def measure_peer(name: str, directory: str, plan: dict, **settings: str) -> list[dict]:
    return _measure_engine(*_make_peer_searchers(name, directory, **settings), **plan)


def measure_peer_latency(name: str, directory: str, queries_file: str) -> dict:
    return _measure_latency(_make_peer_searchers(name, directory)[1], list(iter_texts(queries_file)), 1)


def _make_searchers(directory: str, scoring: str) -> tuple[Callable, Callable]:
    import streamidx

    index = streamidx.open(directory)
    return functools.partial(index.search_many, scoring=scoring), lambda query: [
        hit.id for hit in index.search(query, scoring=scoring)
    ]


def measure_streamidx(directory: str, plan: dict, scoring: str) -> list[dict]:
    return _measure_engine(*_make_searchers(directory, scoring), **plan)


def measure_latency(directory: str, queries_file: str, scoring: str) -> dict:
    return _measure_latency(_make_searchers(directory, scoring)[1], list(iter_texts(queries_file)), 1)


def measure_threads(directory: str, queries_file: str) -> list[dict]:
    """Alternate between one thread and two that call `index.search`, and take each one's best of five rounds."""
    search_one = _make_searchers(directory, "cosine")[1]
    queries = list(itertools.islice(iter_texts(queries_file), _THREAD_QUERY_COUNT))

    def search_in_threads(count: int) -> None:
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(lambda thread: sum(len(search_one(query)) for query in queries[thread::count]), range(count)))

    rounds = [[time_call(search_in_threads, count) / len(queries) for count in (1, 2)] for _ in range(5)]
    return [
        {"task": f"index.search in {threads}", "seconds": seconds, "figures": {"queries/s": 1 / seconds}}
        for threads, seconds in zip(("one thread", "two threads"), map(min, *rounds), strict=True)
    ]


def compare_indexes(directory: str, fresh_directory: str, queries_file: str) -> dict:
    """Alternate between two indexes of the same documents, and take each one's best of three rounds."""
    queries = list(iter_texts(queries_file))
    searches = [_make_searchers(name, "cosine")[0] for name in (directory, fresh_directory)]
    rounds = [[_measure_throughput(search, queries, 10, 0.5)["seconds"] for search in searches] for _ in range(3)]
    seconds_per_query, fresh_seconds_per_query = map(min, *rounds)
    return {
        "seconds": seconds_per_query,
        "figures": {"queries/s": 1 / seconds_per_query, "queries/s when fresh": 1 / fresh_seconds_per_query},
    }
