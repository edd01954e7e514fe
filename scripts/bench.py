#!/usr/bin/env python3
"""Times streamidx beside its peers, on text from Debian packages. Needs Linux and `pip install -e ".[bench]"`.

Prints a Markdown table for each suite, and appends the same results to a file of JSON lines.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

import platformdirs
from benchmarks import baseline, chart, suites
from benchmarks.corpora import Corpora
from benchmarks.harness import Bench, Case
from benchmarks.report import Report
from benchmarks.results import Result


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {name:10} {suite.__doc__.splitlines()[0]}" for name, suite in suites.ALL.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"suites:\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("suites", metavar="SUITE", nargs="*", help="the suites to run, or all")
    add("--corpus", metavar="NAME", action="append", help="only the cases on this corpus")
    add("--case", metavar="REGEX", default="", help="only the cases whose name matches")
    add("--instead", metavar="NAME", help="run each case on this corpus; gcide:5000 is the first 5,000 rows of gcide")
    add("--repeat", metavar="N", type=int, default=3, help="runs of a command, fewer if it is slow (default: 3)")
    add("--no-peers", action="store_true", help="leave out the other engines")
    add("--baseline", metavar="DIR", type=Path, help="a checkout of another version, for build and search to compare")
    add("--beir", metavar="DIR", type=Path, help="holds a directory for each test collection of the ranking suite")
    cache = platformdirs.user_cache_path("streamidx-bench")
    add("--corpora", metavar="DIR", type=Path, default=cache, help="keeps the inputs and the peers' search indexes")
    add("--results", metavar="FILE", type=Path, default=Path("results.jsonl"), help="(default: results.jsonl)")
    add("--list", action="store_true", help="name the chosen cases, and run none")
    add("--chart", metavar="FILE", type=Path, help="draw the latest build and search results, as .png or .svg")
    arguments = parser.parse_intermixed_args()
    if "all" in arguments.suites:
        arguments.suites = list(suites.ALL)
    if set(arguments.suites) - set(suites.ALL) or not (arguments.suites or arguments.chart):
        parser.error(f"choose suites from: all, {', '.join(suites.ALL)}")
    if arguments.repeat < 1:
        parser.error("--repeat must be at least 1")
    if arguments.baseline and not (arguments.baseline / "streamidx" / "__init__.py").is_file():
        parser.error(f"--baseline must be the root of a checkout, but {arguments.baseline} has no streamidx package")
    return arguments


def select_cases(suite: str, arguments: argparse.Namespace) -> list[tuple[str, Case]]:
    cases = [
        (arguments.instead or corpus, case)
        for case in suites.ALL[suite].CASES
        for corpus in case.corpora
        if re.search(arguments.case, case.name)
        and (arguments.baseline or case.name != baseline.NAME)
        and corpus.partition(":")[0] in (arguments.corpus or [corpus.partition(":")[0]])
    ]
    corpora = [corpus for corpus, _ in cases]
    return sorted(dict.fromkeys(cases), key=lambda pair: corpora.index(pair[0]))


def run_suites(arguments: argparse.Namespace) -> bool:
    """Return whether every case ran without error. A missed target is a result, not a failure."""
    corpora, report = Corpora(arguments.corpora), Report(arguments.results)
    # Indexes are written beside the corpora, because the system's temporary directory may be a tmpfs.
    with tempfile.TemporaryDirectory(prefix="work-", dir=corpora.directory) as work_directory:
        bench = Bench(corpora, Path(work_directory), arguments.repeat, not arguments.no_peers, arguments.beir)
        if arguments.baseline:
            checkout = arguments.baseline.resolve()
            bench.baseline = Bench(
                corpora,
                Path(work_directory, "baseline"),
                arguments.repeat,
                with_peers=False,
                beir=None,
                checkout=checkout,
            )
        for suite in arguments.suites:
            with report.open_table(suite):
                for corpus, case in select_cases(suite, arguments):
                    try:
                        for result in case.run(bench, corpus):
                            report.add(corpus, result)
                    except Exception as error:
                        report.add(corpus, Result(case.name, error=f"{type(error).__name__}: {error}"))
                    bench.clear_scratch()
            if getattr(suites.ALL[suite], "HAS_RATIO_TABLES", False):
                report.print_ratio_tables()
    return report.print_summary()


def main() -> int:
    arguments = parse_arguments()
    if arguments.list:
        for suite in arguments.suites:
            for corpus, case in select_cases(suite, arguments):
                print(f"{suite:10} {corpus:14} {case.name}")
        return 0
    succeeded = not arguments.suites or run_suites(arguments)
    if arguments.chart:
        chart.draw_chart(arguments.results, arguments.chart)
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
