"""Results as Markdown on standard output, and as JSON lines in a file. A MB is 2^20 bytes."""

import contextlib
import dataclasses
import datetime
import math
import platform
import re
import subprocess
import time
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import msgspec

from benchmarks.peers import THREADS
from benchmarks.results import STREAMIDX, Check, Result

_COLUMNS = "Corpus", "Task", "Engine", "Time", "Peak MB", "Disk MB", "Other figures", "Ratios and targets"
_PACKAGES = "streamidx", "tantivy", "scikit-learn", "bm25s", "pyterrier-pisa", "sparse-dot-topn", "distributed"
_SPEED_OF, _TIME_OF = "× the speed of ", "× the time of "


class Report:
    def __init__(self, file: Path) -> None:
        self._file, self._run = file, _describe_run()
        self._suite = ""
        self._reported: list[tuple[str, Result]] = []
        self._missed: list[str] = []
        self._failed: list[str] = []
        print("; ".join(f"{name}: {value}" for name, value in self._run.items()))

    @contextlib.contextmanager
    def open_table(self, suite: str) -> Iterator[None]:
        self._suite, self._reported, started = suite, [], time.perf_counter()
        print(f"\n## {suite}\n\n{_format_row(*_COLUMNS)}\n|---|---|---|--:|--:|--:|---|---|", flush=True)
        yield
        print(f"\nThe suite took {time.perf_counter() - started:.0f} s.", flush=True)

    def add(self, corpus: str, result: Result) -> None:
        if (corpus, result) in self._reported:
            return
        self._reported.append((corpus, result))
        label = f"{self._suite}, {corpus}, {result.task}, {result.engine}"
        if result.error:
            self._failed.append(f"{label}: {result.error}")
            verdict = f"**failed:** {result.error}"
        else:
            self._missed += [f"{label}: {_format_check(check)}" for check in result.checks if check.met is False]
            verdict = "; ".join(map(_format_check, result.checks))
        other_figures = filter(
            None, [*(f"{_format_number(value)} {name}" for name, value in result.figures.items()), result.note]
        )
        usage = _format_duration(result.seconds), _format_number(result.peak_mb), _format_number(result.disk_mb)
        print(_format_row(corpus, result.task, result.engine, *usage, "; ".join(other_figures), verdict), flush=True)

        line = {
            "suite": self._suite,
            "corpus": corpus,
            **dataclasses.asdict(result.replace(output=None)),
            "run": self._run,
        }
        del line["output"]
        line["checks"] = [dataclasses.asdict(check) | {"met": check.met} for check in result.checks]
        with self._file.open("ab") as file:
            file.write(msgspec.json.encode(line) + b"\n")

    def print_ratio_tables(self) -> None:
        """Print the last suite's ratios again, with a row for each task and a column for each corpus."""
        corpora = list(dict.fromkeys(corpus.partition(":")[0] for corpus, _ in self._reported))
        for heading, prefix in (
            ("Speed as a multiple of the other's", _SPEED_OF),
            ("Time as a multiple of the other's", _TIME_OF),
        ):
            rows: dict[tuple[str, int], dict[str, Check]] = {}
            for corpus, result in self._reported:
                task = result.task + result.engine.removeprefix(STREAMIDX).replace(" ", ", ")
                for position, check in enumerate(check for check in result.checks if check.name.startswith(prefix)):
                    rows.setdefault((task, position), {})[corpus.partition(":")[0]] = check
            if not rows:
                continue
            print(f"\n### {heading}\n\n{_format_row('', 'Against', *corpora)}\n|---|---|{'--:|' * len(corpora)}")
            for (task, _), checks in rows.items():
                peers = dict.fromkeys(check.name.removeprefix(prefix) for check in checks.values())
                print(_format_row(task, " or ".join(peers), *(_format_ratio(checks.get(name)) for name in corpora)))

    def print_summary(self) -> bool:
        for heading, lines in ("Targets not met", self._missed), ("Failures", self._failed):
            if lines:
                print(f"\n## {heading}\n", *(f"- {line}" for line in lines), sep="\n")
        return not self._failed


def _describe_run() -> dict[str, object]:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    commit = subprocess.getoutput(f"git -C '{Path(__file__).parent}' describe --always --dirty 2>/dev/null")
    run = {
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "commit": commit or "unknown",
        "processor": processor[1] if processor else platform.machine(),
        "cores": THREADS,
        "python": platform.python_version(),
    }
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            run[package] = metadata.version(package)
    return run


def _format_row(*cells: str) -> str:
    return "| " + " | ".join(" ".join(cell.replace("|", r"\|").split()) for cell in cells) + " |"


def _format_number(value: float, digits: int = 3) -> str:
    if math.isnan(value):
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.{digits}g}"


def _format_duration(seconds: float) -> str:
    for unit, size in ("s", 1), ("ms", 1e-3), ("µs", 1e-6):
        if seconds >= size / 10:
            return f"{_format_number(seconds / size)} {unit}"
    return ""


def _format_ratio(check: Check | None) -> str:
    text = "" if check is None else _format_number(check.value, 3 if check.value >= 99 else 2)
    return f"**{text}**" if text and check.met is False else text


def _format_check(check: Check) -> str:
    # Ratios are noisy past three digits, but a score can be that close to its target.
    value = _format_number(check.value, 3 if check.name.startswith("×") else 4) or "?"
    text = f"{value}{'' if check.name.startswith('×') else ' '}{check.name}"
    if check.met is None:
        return text
    target = f"≤ {check.at_most:g}" if check.at_least is None else f"≥ {check.at_least:g}"
    verdict = "met" if check.met else "**not measured**" if math.isnan(check.value) else "**missed**"
    return f"{text} ({target}: {verdict})"
