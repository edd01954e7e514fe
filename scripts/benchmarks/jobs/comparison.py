"""Times pairs of calls within one process: one of streamidx, and its equivalent in another library."""

import functools
import itertools
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

import pyarrow.parquet as pq

import streamidx
from benchmarks.jobs.timer import measure_call
from benchmarks.peers import iter_texts
from benchmarks.results import STREAMIDX

Call = Callable[[], object]
# (task, streamidx call, peer name, peer call)
Comparison = tuple[str, Call, str, Call]


class Workspace:
    """A corpus with its queries and its index, and new paths for what the calls write."""

    def __init__(self, source: str, queries_file: str, directory: str) -> None:
        self.source, self.table = source, pq.read_table(source)
        self.documents = self.table["text"].to_pylist()
        self.queries = list(itertools.islice(iter_texts(queries_file), 1000))
        self._new_paths = (Path(directory, str(number)) for number in itertools.count())
        self.index = streamidx.build(source, self.make_path())

    def make_path(self, suffix: str = "") -> Path:
        return next(self._new_paths).with_suffix(suffix)

    def copy_index(self, index: streamidx.Index | None = None) -> Path:
        return shutil.copytree((index or self.index).path, self.make_path(), copy_function=os.link)


@functools.cache
def measure_once(call: Call) -> dict:
    try:
        return measure_call(call)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}


def measure_comparisons(*comparisons: Iterable[Comparison]) -> list[dict]:
    return [
        {"task": f"Python: {task}", "engine": engine, **measure_once(call)}
        for task, streamidx_call, name, baseline in itertools.chain(*comparisons)
        for engine, call in [(name, baseline), (STREAMIDX, streamidx_call)]
    ]
