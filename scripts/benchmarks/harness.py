"""Runs commands and jobs under the same conditions: a fresh process, bytecode and kernels compiled, inputs cached."""

import compileall
import functools
import importlib.util
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import launcher
from benchmarks.corpora import Corpora, remove_path
from benchmarks.results import STREAMIDX, Result, select_median

# A measurement is not repeated once its runs total this many seconds.
_MAX_REPEAT_SECONDS = 12
PEERS = {
    "tantivy": "tantivy",
    "scikit_learn": "scikit-learn",
    "bm25s": "bm25s",
    "gensim": "gensim",
    "pisa": "PISA",
    "faiss": "faiss",
    "sentence_transformers": "sentence-transformers",
    "topn": "sparse_dot_topn",
    "rensa": "rensa",
}


@dataclass(frozen=True)
class Case:
    name: str
    corpora: tuple[str, ...]
    run: Callable[["Bench", str], Iterable[Result]]


class Bench:
    def __init__(
        self,
        corpora: Corpora,
        work_directory: Path,
        repeat: int,
        with_peers: bool,
        beir: Path | None,
        checkout: Path | None = None,
    ) -> None:
        """Measure the streamidx in `checkout`, with a separate kernel cache, or else the importable one."""
        self.baseline: Bench | None = None
        self.corpora, self.repeat, self.with_peers, self.beir = corpora, repeat, with_peers, beir
        self._work_directory, self._kernel_cache = (
            work_directory,
            corpora.directory / ("baseline-kernels" if checkout else "kernels"),
        )
        self._memoized: dict[object, Any] = {}
        self.scratch = work_directory / "scratch"
        self.scratch.mkdir(parents=True)
        self._kernel_cache.mkdir(exist_ok=True)
        scripts = Path(__file__).resolve().parents[1]
        self.environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        import_paths = scripts, checkout, os.environ.get("PYTHONPATH")
        self.environment["PYTHONPATH"] = os.pathsep.join(str(path) for path in import_paths if path)
        self.environment["STREAMIDX_CACHE_DIR"] = str(self._kernel_cache)
        product = checkout / "streamidx" if checkout else Path(importlib.util.find_spec("streamidx").origin).parent
        for package in scripts, product:
            compileall.compile_dir(package, quiet=2)

    def clear_scratch(self) -> None:
        """Empty the `scratch` directory. Called after each case."""
        remove_path(self.scratch)
        self.scratch.mkdir()
        if self.baseline:
            self.baseline.clear_scratch()

    def memoize(self, key: object, compute: Callable[[], Any]) -> Any:
        """Call `compute` once per `key`, so that cases share a measurement."""
        if key not in self._memoized:
            self._memoized[key] = compute()
        return self._memoized[key]

    def launch(self, task: str, command: Sequence[object], kernel_cache: Path | None = None, **settings: Any) -> Result:
        """Run `python *command` once, without warm-up. `settings` are keywords of `launcher.launch`."""
        environment = self.environment | ({"STREAMIDX_CACHE_DIR": str(kernel_cache)} if kernel_cache else {})
        with tempfile.NamedTemporaryFile(dir=self._work_directory) as report:
            prefix = [sys.executable, "-I", "-S", launcher.__file__, json.dumps(settings, default=str), report.name]
            run = subprocess.run(
                [*prefix, sys.executable, "-P", *map(str, command)],
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
            )
            usage = json.loads(report.read() or f'{{"status": {run.returncode}}}')
        if usage["status"] and not settings.get("kill_after"):
            last_line = run.stderr.strip().rpartition("\n")[2][:300]
            return Result(task, status=usage["status"], error=f"exit {usage['status']}: {last_line}")
        return Result(task, output=run.stdout, **usage)

    def measure(
        self,
        task: str,
        command: Sequence[object],
        output_path: Path | None = None,
        initial_index: Path | None = None,
        repeat: int | None = None,
        is_warm: bool = False,
        **settings: Any,
    ) -> Result:
        """Return the run with the median time, with the maximum peak memory of all runs.

        Before each run, `output_path` is deleted, then copied from `initial_index` if that is given.
        """
        for argument in command:
            if isinstance(argument, Path) and argument != output_path and argument.is_file():
                _warm_page_cache(argument)
        runs: list[Result] = []
        while len(runs) < (repeat or self.repeat) and sum(run.seconds for run in runs) < _MAX_REPEAT_SECONDS:
            if output_path:
                remove_path(output_path)
            if initial_index:
                # Index files are immutable, so hard links are equivalent to copies.
                shutil.copytree(initial_index, output_path, copy_function=os.link)
            os.sync()
            cached_kernels = set(self._kernel_cache.iterdir())
            if (run := self.launch(task, command, **settings)).error:
                return run
            # A first run that had to compile kernels does not count.
            if is_warm or set(self._kernel_cache.iterdir()) == cached_kernels:
                runs.append(run)
            is_warm = True
        disk_mb = launcher.measure_disk_mb(output_path) if output_path else math.nan
        return select_median(runs).replace(disk_mb=disk_mb)

    def run_command(self, task: str, *arguments: object, **settings: Any) -> Result:
        return self.measure(task, ["-m", "streamidx", *arguments], **settings)

    def run_job(
        self,
        task: str,
        function: str,
        *arguments: object,
        time_process: bool = False,
        output_path: Path | None = None,
        **keywords: Any,
    ) -> Result:
        """Call `module:function` in a new process. Repeated only with `time_process`; other jobs time themselves."""
        module = function.partition(":")[0]
        engine = PEERS.get(module.removeprefix("peers."), STREAMIDX)
        if engine != STREAMIDX and not self.with_peers:
            return Result(task, engine, output={}, note="left out")
        if time_process:
            self.memoize(module, lambda: self.launch("compile bytecode", ["-c", f"import benchmarks.{module}"]))
        command = ["-m", "benchmarks.jobs", function, json.dumps([arguments, keywords], default=str)]
        result = self.measure(
            task, command, output_path, repeat=None if time_process else 1, is_warm=engine != STREAMIDX
        ).replace(engine=engine)
        return result if result.error else result.replace(output=json.loads(result.output))

    def measure_build(self, corpus: str, *flags: str, **settings: Any) -> Result:
        """Build from the corpus's Parquet file, once per run. The result's `output` is the index path."""

        def measure() -> Result:
            index = self.get_index_path(corpus, *flags)
            task = " ".join(["build", *flags])
            source = self.corpora.get_path(corpus)
            return self.run_command(task, "build", source, "-o", index, *flags, output_path=index, **settings).replace(
                output=index
            )

        return self.memoize((corpus, flags), measure)

    def get_index_path(self, corpus: str, *flags: str) -> Path:
        return self._work_directory / "_".join([corpus, *flags])

    def get_index(self, corpus: str, *flags: str) -> Path:
        if (build_result := self.measure_build(corpus, *flags)).error:
            raise RuntimeError(f"the build failed, {build_result.error}")
        return build_result.output

    def measure_peer_build(self, peer: str, corpus: str, **keywords: Any) -> Result:
        task = "build with text and positions" if keywords.get("store_text") else "build"
        directory, source = self.scratch / peer, self.corpora.get_path(corpus)
        _warm_page_cache(source)
        measure = functools.partial(
            self.run_job, task, f"peers.{peer}:build", source, directory, time_process=True, output_path=directory
        )
        return self.memoize((peer, corpus, *keywords.items()), lambda: measure(**keywords).unpack_output())

    def get_peer_index(self, peer: str, corpus: str) -> Path:
        """A peer's index for searching, kept between runs."""

        def prepare(directory: Path) -> None:
            directory.mkdir()
            if error := self.run_job(
                "prepare", f"peers.{peer}:prepare", self.corpora.get_path(corpus), directory
            ).error:
                raise RuntimeError(error)

        return self.corpora.get_or_create(f"peers/{corpus}-{peer}", prepare)


def _warm_page_cache(path: Path) -> None:
    """Bring a file into the page cache."""
    with path.open("rb", buffering=0) as file:
        while file.read(launcher.MB):
            pass
