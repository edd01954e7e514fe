"""faiss's exact IndexFlatIP, over the model's float32 vectors before quantization."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import faiss

from benchmarks.jobs.embeddings import STATIC_MODEL
from benchmarks.jobs.timer import measure_call
from benchmarks.peers import THREADS, iter_texts
from streamidx.embeddings.encoders import load_encoder
from streamidx.iteration import group_by_size, map_in_order
from streamidx.options import MB

_INDEX_NAME = "flat.faiss"


def prepare(source: str, directory: str) -> None:
    encoder = load_encoder(STATIC_MODEL)
    flat_index, batches = faiss.IndexFlatIP(encoder.model.dimensions), group_by_size(iter_texts(source), len, 4 * MB)
    with ThreadPoolExecutor(THREADS) as pool:
        for vectors, _ in map_in_order(pool, encoder.encode_texts, batches, 2 * THREADS):
            flat_index.add(vectors)
    faiss.write_index(flat_index, str(Path(directory, _INDEX_NAME)))


def measure_query(directory: str, queries: list[str]) -> dict:
    """The time excludes encoding the query. The output is each query's top ten rows."""
    flat_index = faiss.read_index(str(Path(directory, _INDEX_NAME)))
    query_vectors = load_encoder(STATIC_MODEL).encode_texts(queries, is_query=True)[0]
    rows = [flat_index.search(vector[None], 10)[1][0].tolist() for vector in query_vectors]
    cycle = itertools.cycle(query_vectors)
    return {**measure_call(lambda: flat_index.search(next(cycle)[None], 10), 2), "output": rows}
