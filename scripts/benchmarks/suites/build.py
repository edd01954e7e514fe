"""Time, memory and size of a build, against tantivy and scikit-learn."""

import math
from collections.abc import Iterator

from benchmarks import baseline
from benchmarks.harness import Bench, Case
from benchmarks.results import Check, Result, check_peak_memory, check_speedup, check_time_ratio


def measure_without_text(bench: Bench, corpus: str) -> Iterator[Result]:
    yield (tantivy := bench.measure_peer_build("tantivy", corpus))
    result = bench.measure_build(corpus, "--no-store-text")
    yield result.with_checks(
        check_speedup(result, [tantivy], at_least=3.3 if corpus == "linux" else None), check_peak_memory(result)
    )


def compare_with_scikit_learn(bench: Bench, corpus: str) -> Iterator[Result]:
    yield (scikit_learn := bench.measure_peer_build("scikit_learn", corpus))
    result = bench.measure_build(corpus, "--no-store-text")
    yield result.with_checks(
        check_speedup(result, [scikit_learn], at_least=5 if corpus == "gcide" else None),
        Check("× the size of scikit-learn's", result.disk_mb / scikit_learn.disk_mb, at_most=0.5),
    )


def measure_with_text(bench: Bench, corpus: str) -> Iterator[Result]:
    yield (tantivy := bench.measure_peer_build("tantivy", corpus, store_text=True))
    result, textless_build = bench.measure_build(corpus), bench.measure_build(corpus, "--no-store-text")
    yield result.with_checks(
        check_speedup(result, [tantivy], at_least=3 if corpus == "linux" else None),
        check_time_ratio(result, textless_build, "--no-store-text"),
        check_peak_memory(result),
    )


def measure_passages(bench: Bench, corpus: str) -> Iterator[Result]:
    yield (default_build := bench.measure_build(corpus))
    result = bench.measure_build(corpus, "--passage-tokens", "100")
    yield result.with_checks(check_time_ratio(result, default_build, "a default build", 1.5), check_peak_memory(result))


def measure_gil_share(bench: Bench, corpus: str) -> Iterator[Result]:
    """The share bounds the gain from more cores. With one worker, no thread waits for the GIL."""
    source, index = bench.corpora.get_path(corpus), bench.scratch / "index"
    for flags in ["--no-store-text"], []:
        command = ["build", source, "-o", index, "--workers", "1", *flags]
        task = " ".join(["build --workers 1", *flags])
        result = bench.run_job(task, "jobs.gil:measure_gil_share", bench.scratch, *command, output_path=index)
        share = math.nan if result.error else result.output["percent"]
        yield result.without_usage().with_checks(Check("% of the time with the GIL, start-up aside", share, at_most=5))


def compare_with_baseline(bench: Bench, corpus: str) -> Iterator[Result]:
    def measure_builds(version: Bench) -> Iterator[Result]:
        source, index = version.corpora.get_path(corpus), version.scratch / "index"
        for command in ["build", "--no-store-text"], ["build"]:
            result = version.run_command(" ".join(command), *command, source, "-o", index, output_path=index, repeat=1)
            yield result.replace(figures={"CPU s": result.cpu_seconds})

    return baseline.compare_versions(bench, measure_builds)


CASES = [
    Case("without text", ("gcide", "linux"), measure_without_text),
    Case("with text", ("gcide", "linux"), measure_with_text),
    Case("scikit-learn", ("gcide", "linux"), compare_with_scikit_learn),
    Case("passages", ("linux",), measure_passages),
    Case("GIL", ("linux",), measure_gil_share),
    Case(baseline.NAME, ("gcide", "linux"), compare_with_baseline),
]
