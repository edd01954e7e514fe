"""Dense queries and encoding, without the time to load the model."""

import itertools
import json
from pathlib import Path

import pyarrow as pa

import streamidx
from benchmarks.jobs.timer import measure_call, time_call

STATIC_MODEL = "minishlab/potion-base-8M"


def measure_query(directory: str, queries: list[str]) -> dict:
    """The time includes encoding the query. The output is each query's top ten rows."""
    index, cycle = streamidx.open(directory), itertools.cycle(queries)
    rows = [[hit.row for hit in index.search(query, scoring="dense")] for query in queries]
    return {**measure_call(lambda: index.search(next(cycle), scoring="dense"), 2), "output": rows}


def measure_encoding(source: str, row_count: int, directory: str) -> dict:
    with Path(source).open(encoding="utf-8") as file:
        texts = [f"{record['title']} {record['text']}" for record in map(json.loads, itertools.islice(file, row_count))]
    for rows in texts[:2], texts:  # The first round loads the model and the kernels.
        streamidx.build(pa.table({"text": rows}), directory, overwrite=True)
        seconds = time_call(streamidx.embed_documents, directory)
    return {"seconds": seconds}
