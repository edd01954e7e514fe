"""--help, the first run's compilation, a build of one row and one search command."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import inputs
from benchmarks.corpora import SAMPLE
from benchmarks.harness import Bench, Case
from benchmarks.results import (
    Result,
    check_peak_memory,
    check_speedup,
    check_time_ratio,
    select_median,
    with_time_limit,
)

# Runs of a command that takes a fraction of a second.
_REPEAT = 15


def measure_help(bench: Bench, corpus: str) -> Iterator[Result]:
    yield bench.measure("start and exit", ["-c", ""], repeat=_REPEAT).replace(engine="Python")
    yield with_time_limit(bench.run_command("--help", "--help", repeat=_REPEAT), 0.15)


def _measure_beside_imports(bench: Bench, task: str, *arguments: object, **settings: Path) -> tuple[Result, Result]:
    """Return the medians of the imports and of a command. They alternate, since a machine's speed drifts."""
    imports, runs = [], []
    for _ in range(_REPEAT):
        imports.append(bench.measure("import numpy, pyarrow", ["-c", "import numpy, pyarrow"], repeat=1))
        runs.append(bench.run_command(task, *arguments, repeat=1, **settings))
    failure = next((run for run in runs if run.error), None)
    return select_median(imports).replace(engine="Python"), failure or select_median(runs)


def _run_demo(bench: Bench) -> Result:
    """The commands of scripts/demo, with an empty kernel cache."""
    index, kernel_cache = bench.scratch / "index", bench.scratch / "kernels"
    commands = [
        ("build", SAMPLE, "-o", index, "--keep", "topic", "--keep", "date"),
        ("search", index, "ice on the moon", "-k", 3),
        ("search", index, "fresh bread", "-k", 3, "--scoring", "bm25", "--where", "topic=cooking"),
        ("search", index, "桜", "-k", 3),
    ]
    task = "scripts/demo, with no kernel cached"
    runs = [bench.launch(task, ["-m", "streamidx", *arguments], kernel_cache=kernel_cache) for arguments in commands]
    total = Result(task, seconds=sum(run.seconds for run in runs), peak_mb=max(run.peak_mb for run in runs))
    return next((run for run in runs if run.error), total.replace(figures={"s to build": runs[0].seconds}))


def measure_first_run(bench: Bench, corpus: str) -> Iterator[Result]:
    result = _run_demo(bench)
    if bench.baseline:
        yield (baseline := _run_demo(bench.baseline).replace(engine="baseline"))
        result = result.with_checks(check_time_ratio(result, baseline, "the baseline", 1))
    yield result


def measure_compile(bench: Bench, corpus: str) -> Iterator[Result]:
    result = bench.launch("compile", ["-m", "streamidx", "compile"], kernel_cache=bench.scratch / "kernels")
    yield result.with_checks(check_peak_memory(result))


def measure_one_row_build(bench: Bench, corpus: str) -> Iterator[Result]:
    source, index = bench.corpora.get_path(f"{corpus}:1"), bench.scratch / "index"
    imports, result = _measure_beside_imports(
        bench, "build of one row", "build", source, "-o", index, output_path=index
    )
    yield imports
    yield result.with_checks(check_time_ratio(result, imports, "the imports", 2))


def measure_single_search(bench: Bench, corpus: str) -> Iterator[Result]:
    query, task = inputs.make_query(bench.corpora, corpus), "one search, whole process"
    peers = []
    if bench.with_peers:
        directory = bench.get_peer_index("tantivy", corpus)
        peers.append(bench.run_job(task, "peers.tantivy:search_once", directory, query, time_process=True))
    yield from peers
    imports, result = _measure_beside_imports(bench, task, "search", bench.get_index(corpus), query)
    yield imports
    yield result.with_checks(check_time_ratio(result, imports, "the imports", 1.5), check_speedup(result, peers))


CASES = [
    Case("help", ("tiny",), measure_help),
    Case("first run", ("tiny",), measure_first_run),
    Case("compile", ("tiny",), measure_compile),
    Case("one row", ("gcide",), measure_one_row_build),
    Case("one search", ("linux",), measure_single_search),
]
