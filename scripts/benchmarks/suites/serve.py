"""The HTTP API with 32 clients: its rate, its latency beside slow queries, and its stability under writes."""

import os
import shutil
from collections.abc import Iterator

from benchmarks import inputs
from benchmarks.harness import Bench, Case
from benchmarks.results import Check, Result, with_figure_limits


def measure_rates(bench: Bench, corpus: str) -> Iterator[Result]:
    queries = inputs.get_queries_file(bench.corpora, corpus, "short")
    job_result = bench.run_job("serve", "jobs.serve:measure_rates", bench.get_index(corpus), queries)
    constant, *searches = job_result.without_usage().unpack_results()
    yield constant
    for search in searches:
        ratio = search.get_figure("requests/s") / constant.get_figure("requests/s")
        search = search.with_checks(Check("× the rate of a constant", ratio, at_least=0.4))
        yield with_figure_limits(search, {"failed requests": 0})


def measure_beside_slow_queries(bench: Bench, corpus: str) -> Iterator[Result]:
    queries = inputs.get_queries_file(bench.corpora, corpus, "short")
    job_result = bench.run_job("serve", "jobs.serve:measure_beside_slow_queries", bench.get_index(corpus), queries)
    for result in job_result.without_usage().unpack_results():
        yield with_figure_limits(result, {"failed requests": 0})


def measure_under_writes(bench: Bench, corpus: str) -> Iterator[Result]:
    index = shutil.copytree(bench.get_index(corpus), bench.scratch / "index", copy_function=os.link)
    queries = inputs.get_queries_file(bench.corpora, corpus, "short")
    result = bench.run_job("search during append and delete", "jobs.serve:measure_under_writes", index, queries)
    limits = {"failed requests": 0, "mappings of deleted files": 0, "× the memory before": 1.1}
    yield with_figure_limits(result.without_usage().unpack_output(), limits)


CASES = [
    Case("rates", ("gcide",), measure_rates),
    Case("stalls", ("gcide",), measure_beside_slow_queries),
    Case("writes", ("linux",), measure_under_writes),
]
