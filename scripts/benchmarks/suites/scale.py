"""Ten and forty copies of a corpus within 512MB: the build, appending one row, an evicted query and the file count."""

import itertools
import json
import random
import string
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks import inputs
from benchmarks.corpora import SCHEMA, Corpora, remove_path, write_corpus
from benchmarks.harness import Bench, Case
from benchmarks.peers import iter_texts
from benchmarks.results import Check, Result, check_peak_memory, check_time_ratio
from streamidx.indexer.compound_files import MANY_FILES, MAX_COMPOUND_BYTES

_COPY_COUNTS = (10, 40)
_QUERY_COUNT = 5
# Common words change the df of terms in many vocabulary files, and new ones renumber the terms after them.
_APPENDED_ROW = (
    "The kernel must not sleep while it holds a spinlock, so this function returns an error if memory for the new page "
    "table cannot be allocated: see zyzzyvas_alloc and quokkaless_free"
)
_TERABYTE = 10**12
# Linux's default vm.max_map_count, and the mappings of the interpreter, its libraries and its threads, rounded up.
_MAX_MAP_COUNT, _PROCESS_MAP_COUNT = 65_530, 2000


def _get_copy(corpora: Corpora, corpus: str, number: int) -> Path:
    """Each copy but the first has its own permutation of the letters, so that the vocabulary grows with the corpus."""
    letters = "".join(random.Random(number).sample(string.ascii_lowercase, 26)) if number else string.ascii_lowercase
    table = bytes.maketrans(string.ascii_letters.encode(), (letters + letters.upper()).encode())

    def write_copy(path: Path) -> None:
        with pq.ParquetWriter(path, SCHEMA) as writer:
            for batch in pq.ParquetFile(corpora.get_path(corpus)).iter_batches(50_000):
                validity, offsets, data = batch["text"].buffers()
                buffers = [validity, offsets, pa.py_buffer(data.to_pybytes().translate(table))]
                texts = pa.Array.from_buffers(pa.string(), len(batch), buffers)
                writer.write_table(
                    pa.table([pc.binary_join_element_wise(str(number), batch["id"], "-"), texts], SCHEMA)
                )

    return corpora.get_or_create(f"derived/{corpus}-copy{number}.parquet", write_copy)


def _measure_stages(bench: Bench, task: str, operation: str, index: Path, *sources: Path, **settings: Any) -> Result:
    command = ["-m", "benchmarks.jobs.stages", operation, index, *sources]
    result = bench.measure(task, command, output_path=index, is_warm=True, **settings)
    return result if result.error else result.replace(figures=json.loads(result.output))


def _measure_copies(bench: Bench, corpus: str, copy_count: int, repeat: int | None = None) -> list[Result]:
    """Return the results of the build, the evicted query and the append. The index stays in the scratch directory."""
    sources = [_get_copy(bench.corpora, corpus, number) for number in range(copy_count)]
    index, appended, row = (bench.scratch / name for name in ("index", "appended", "row.parquet"))
    build = _measure_stages(bench, f"build {copy_count} copies", "build", index, *sources, repeat=repeat)
    build = build.replace(figures=build.figures | {"files": len(list(index.iterdir()))})
    write_corpus([_APPENDED_ROW], row)
    task = f"append one row to {copy_count} copies"
    append = _measure_stages(bench, task, "append", appended, row, initial_index=index, repeat=repeat)
    remove_path(appended)
    queries = list(itertools.islice(iter_texts(inputs.get_queries_file(bench.corpora, corpus, "short")), _QUERY_COUNT))
    task = f"evicted query, {copy_count} copies"
    search = bench.run_job(task, "jobs.cold:measure_cold_search", "jobs.cold", index, queries)
    return [build, search.unpack_output(), append]


def _estimate_map_count(index: Path, text_bytes: int) -> int:
    """Extrapolate an index without text and positions to the mappings of one with both, for a terabyte of text."""
    file_counts = Counter(path.suffix for path in index.iterdir())
    # Positions are in as many files as postings.
    measured_count = file_counts[".terms"] + file_counts[".weights"] + 2 * file_counts[".postings"]
    # Even if text did not compress: compound files are at least half full on average, and the rest wait to be packed.
    store_count = 2 * _TERABYTE // MAX_COMPOUND_BYTES + MANY_FILES
    return measured_count * _TERABYTE // text_bytes + store_count + _PROCESS_MAP_COUNT


def _count_text_bytes(source: Path) -> int:
    batches = pq.ParquetFile(source).iter_batches(50_000, columns=["text"])
    return sum(pc.sum(pc.binary_length(batch["text"])).as_py() for batch in batches)


def measure_scaling(bench: Bench, corpus: str) -> Iterator[Result]:
    _measure_copies(bench, corpus, 1, repeat=1)  # Compiles the kernels, so that no large build is repeated.
    small_build, small_search, small_append = _measure_copies(bench, corpus, _COPY_COUNTS[0])
    yield from (small_build, small_search, small_append)
    build, search, append = _measure_copies(bench, corpus, _COPY_COUNTS[1])
    text_bytes = _COPY_COUNTS[1] * _count_text_bytes(bench.corpora.get_path(corpus))
    map_count = _estimate_map_count(bench.scratch / "index", text_bytes)
    yield build.with_checks(
        check_time_ratio(build, small_build, "a quarter", 4.2),
        check_peak_memory(build, 512),
        Check("files", build.get_figure("files"), at_most=2000),
        Check("mappings at 1 TB with text and positions, extrapolated", map_count, at_most=_MAX_MAP_COUNT),
    )
    yield search.with_checks(Check("MB read", search.get_figure("MB read"), at_most=130))
    yield append.with_checks(
        check_time_ratio(append, build, "the build", 0.05),
        check_time_ratio(append, small_append, "a quarter", 4.4),
        check_peak_memory(append, 512),
    )


CASES = [Case("copies", ("linux",), measure_scaling)]
