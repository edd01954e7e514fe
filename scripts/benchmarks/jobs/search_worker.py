"""Keeps an index open and times the workloads that standard input names, so that two versions can alternate quickly.

Usage: python -m benchmarks.jobs.search_worker INDEX. Each request and each reply is a line of JSON.
"""

import functools
import json
import statistics
import sys
import time

import pyarrow.parquet as pq
import xxhash

import streamidx
from benchmarks.jobs.timer import time_call


@functools.cache
def _read_queries(file: str) -> list[str]:
    return pq.read_table(file)["text"].to_pylist()


def measure_workload(index: streamidx.Index, file: str, count: int, k: int, scoring: str, is_batch: bool) -> dict:
    """Return the seconds for each of the first `count` queries, and a hash of their hits."""
    queries = _read_queries(file)[:count]
    started = time.perf_counter()
    table = index.search_many(queries, k, scoring)
    seconds = (time.perf_counter() - started) / len(queries)
    if not is_batch:
        seconds = statistics.median(time_call(index.search, query, k, scoring) for query in queries)
    hits = b"".join(table[name].to_numpy().tobytes() for name in ("query", "row", "score"))
    return {"seconds": seconds, "hash": xxhash.xxh3_64_hexdigest(hits)}


if __name__ == "__main__":
    opened_index = streamidx.open(sys.argv[1])
    for line in sys.stdin:
        print(json.dumps(measure_workload(opened_index, **json.loads(line))), flush=True)
