"""Every command and Python entry point, on text that nothing was tuned to.

A command without a peer is compared with a rebuild. For a Python call, a peak is what the call adds.
"""

import copy
import functools
import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks import inputs
from benchmarks.harness import Bench, Case
from benchmarks.jobs.embeddings import STATIC_MODEL
from benchmarks.peers import iter_texts
from benchmarks.results import STREAMIDX, Result, check_peak_memory, check_speedup, check_time_ratio
from benchmarks.suites import build, search, startup, updates

CORPORA = "tiny", "tweets", "books", "translations"
# Some baselines are quadratic, or make dense vectors.
_TRUNCATED_CORPORA = "tiny", "tweets:20000", "books", "translations:3000"
# About 3 MB each, for baselines that take a second for each MB.
_SMALL_CORPORA = "tiny", "tweets:20000", "books:3", "translations:1000"
HAS_RATIO_TABLES = True

# Twice each ratio that was below 0.5 in version 0.1.0.
_TARGETS = {
    "similar": {"books": 0.2},
    "neighbors": {"books": 0.16},
    "keywords": {"tweets": 0.14, "books": 0.12, "translations": 0.16},
    "matrix": {"tweets": 0.26, "books": 0.52, "translations": 0.3},
    "matrices": {"tweets": 0.26, "books": 0.52, "translations": 0.3},
    "export": {"tweets": 0.6, "books": 0.62, "translations": 0.68},
    "check": {"tweets": 0.18, "books": 0.12, "translations": 0.22},
    "lsa": {"books": 0.52},
}


def _adapt_case(case: Case, max_repeat: int = 1) -> Case:
    """Drop the other suites' targets for speed and size, which are for their own corpora, and limit the repeats."""

    def run(bench: Bench, corpus: str) -> Iterator[Result]:
        bench = copy.copy(bench)
        bench.repeat = min(bench.repeat, max_repeat)
        for result in case.run(bench, corpus):
            checks = [check.without_target() if check.name.startswith("×") else check for check in result.checks]
            yield result.replace(checks=tuple(checks))

    return Case(case.name, case.corpora, run)


def _compare_with_rebuild(bench: Bench, corpus: str, task: str, *arguments: object, **settings: Path) -> Result:
    result = bench.run_command(task, task.split()[0].rstrip(","), *arguments, **settings)
    rebuild = bench.measure_build(corpus)
    return result.with_checks(check_time_ratio(result, rebuild, "a rebuild"), check_peak_memory(result))


def measure_reading_commands(bench: Bench, corpus: str) -> Iterator[Result]:
    queries, query = bench.scratch / "queries.txt", inputs.make_query(bench.corpora, corpus).lower()
    lines = itertools.islice(iter_texts(inputs.get_queries_file(bench.corpora, corpus, "short")), 1000)
    queries.write_text("\n".join(lines), encoding="utf-8")
    # With a suffix, the last argument is a path in a directory that is emptied before each run.
    for task, arguments, suffix in [
        ("info", [], None),
        ("check", [], None),
        ("search --like", ["--like", "d7"], None),
        ("search --match", ["--match", f'"{query}"'], None),
        ("search --queries, 1,000 of them", ["--queries", queries, "--output", "trec"], None),
        ("count --match", ["--match", query], None),
        ("count --phrases, 1,000 of them", ["--phrases", queries], None),
        ("terms", [f"{query[:2].strip()}*"], None),
        ("keywords of one document", ["d7"], None),
        ("keywords of all", ["-o"], ".parquet"),
        ("select", ["-o"], ".parquet"),
        ("export .npz", [], ".npz"),
        ("dedupe", ["--duplicates"], ".parquet"),
        ("overlap, 1,000 rows", ["--against", queries, "-o"], ".parquet"),
    ]:
        settings = {"output_path": bench.scratch / "output"} if suffix else {}
        files = [directory / f"file{suffix}" for directory in settings.values()]
        yield _compare_with_rebuild(bench, corpus, task, bench.get_index(corpus), *arguments, *files, **settings)


def measure_upgrade_and_sync(bench: Bench, corpus: str) -> Iterator[Result]:
    """`upgrade` adds positions, and `append --sync` removes the rows of one of two files."""
    index, original, sources = (bench.scratch / name for name in ("index", "original", "sources"))
    shutil.copytree(inputs.get_layout(bench.corpora, corpus, "halves"), sources)
    bench.run_command("build", "build", sources, "-o", original, "--no-positions", output_path=original)
    max(sources.iterdir()).unlink()
    for task, arguments in ("upgrade", []), ("append --sync", [sources, "--sync"]):
        yield _compare_with_rebuild(bench, corpus, task, index, *arguments, output_path=index, initial_index=original)


def measure_model_commands(bench: Bench, corpus: str) -> Iterator[Result]:
    index, embedded, output = bench.get_index(corpus), bench.scratch / "embedded", bench.scratch / "output"
    compare = functools.partial(_compare_with_rebuild, bench, corpus)
    yield compare("neighbors", index, "-o", output / "pairs.parquet", output_path=output)
    yield compare("lsa --components 20", index, "--components", 20, "-o", output, output_path=output)
    yield compare("word2vec --epochs 1", index, "--epochs", 1, "-o", output / "vectors.bin", output_path=output)
    yield compare(
        "embed with a static model", embedded, "--model", STATIC_MODEL, output_path=embedded, initial_index=index
    )
    yield compare("search --scoring hybrid", embedded, inputs.make_query(bench.corpora, corpus), "--scoring", "hybrid")


def _get_tantivy_index(bench: Bench, corpus: str) -> Path:
    def prepare(directory: Path) -> None:
        directory.mkdir()
        arguments = "peers.tantivy:prepare_positions", bench.corpora.get_path(corpus), directory
        if error := bench.run_job("prepare", *arguments, store_text=True).error:
            raise RuntimeError(error)

    return bench.corpora.get_or_create(f"peers/{corpus}-tantivy-text", prepare)


def measure_python_calls(module: str, needs_tantivy: bool, bench: Bench, corpus: str) -> Iterator[Result]:
    if not bench.with_peers:
        yield Result(module, note="left out")
        return
    queries, directory = inputs.get_queries_file(bench.corpora, corpus, "short"), bench.scratch / "python"
    arguments = [bench.corpora.get_path(corpus), queries, directory]
    arguments += [_get_tantivy_index(bench, corpus)] if needs_tantivy else []
    job_result = bench.run_job("Python", f"jobs.{module}:compare_entry_points", *arguments, output_path=directory)
    results = job_result.without_usage().unpack_results()
    for result in results:
        baselines = [other for other in results if other.task == result.task and other.engine != STREAMIDX]
        target = _TARGETS.get(result.task.removeprefix("Python: "), {}).get(corpus.partition(":")[0])
        if result.engine == STREAMIDX:
            yield result.with_checks(*(check_speedup(result, [baseline], target) for baseline in baselines))
        elif result.error:
            yield result


_measure_search = functools.partial(search.measure_search, kinds=["short"], k_values=[10], seconds=0.3)

CASES = [
    _adapt_case(Case("build", CORPORA, build.measure_without_text)),
    _adapt_case(Case("scikit-learn", CORPORA, build.compare_with_scikit_learn)),
    _adapt_case(Case("search", CORPORA, _measure_search)),
    _adapt_case(Case("one search", CORPORA, startup.measure_single_search), max_repeat=3),
    _adapt_case(Case("edits", CORPORA, updates.measure_edits)),
    _adapt_case(Case("merge", CORPORA, updates.measure_merge)),
    _adapt_case(Case("upgrade and sync", CORPORA, measure_upgrade_and_sync)),
    _adapt_case(Case("reading commands", CORPORA, measure_reading_commands)),
    _adapt_case(Case("model commands", _SMALL_CORPORA, measure_model_commands)),
    Case("Python: matrix", _TRUNCATED_CORPORA, functools.partial(measure_python_calls, "entry_points", False)),
    Case("Python: retrieval", _TRUNCATED_CORPORA, functools.partial(measure_python_calls, "retrieval", True)),
    Case("Python: corpus tools", _SMALL_CORPORA, functools.partial(measure_python_calls, "corpus_tools", True)),
]
