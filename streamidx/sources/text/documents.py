"""Reads files that are one document each. Small ones share their Records, which cost more than reading a file."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from streamidx.kernels.sparse import compute_offsets
from streamidx.kernels.types import U8
from streamidx.options import MB
from streamidx.sources import arrays
from streamidx.sources.columns import select_columns
from streamidx.sources.object_store import map_concurrently
from streamidx.sources.records import ReadJob, Records
from streamidx.sources.text.window import open_window

# Files that are joined, and the bytes from which no more are added. Joining copies them, so a group stays small.
_GROUP_FILES, _GROUP_BYTES = 128, MB // 4


def iter_document_records(jobs: Iterable[ReadJob], is_concurrent: bool = False) -> Iterator[Records]:
    """Unlike `group_by_size`, this yields a full group before it reads the next file, which may be of any size."""
    documents = (map_concurrently if is_concurrent else map)(_read_document, jobs)
    for _, run in itertools.groupby(documents, lambda document: document[0].source.partitions):
        group: list[tuple[ReadJob, U8]] = []
        size = 0
        for job, text in run:
            group.append((job, text))
            size += len(text)
            if len(group) == _GROUP_FILES or size >= _GROUP_BYTES:
                yield _join_documents(group)
                group, size = [], 0
        if group:
            yield _join_documents(group)


def _read_document(job: ReadJob) -> tuple[ReadJob, U8]:
    source, limit = job.source, job.limits.record_bytes
    with open_window(job) as window:
        while not window.at_end and window.size <= limit:
            window.fill(min(max(2 * window.size, source.size or 0) + 1, limit + 1))
        if window.size > limit:
            raise job.make_size_error(
                source.name, f"over {limit / MB:.1f}", " For a document a line, pass --format lines."
            )
    return job, window.data[: window.size]


def _join_documents(documents: list[tuple[ReadJob, U8]]) -> Records:
    jobs, texts = zip(*documents, strict=True)
    offsets, data = compute_offsets(list(map(len, texts))), np.concatenate(texts) if len(texts) > 1 else texts[0]
    values = {
        "id": arrays.from_bytes([(job.source.document_id or "").encode() for job in jobs]),
        "text": pa.LargeStringArray.from_buffers(len(jobs), pa.py_buffer(offsets), pa.py_buffer(data)),
    }
    mapping = select_columns(jobs[0].source, list(values), [], jobs[0].reading)
    source_bytes = sum(job.source.size or 0 for job in jobs)
    return Records(jobs[0], mapping, values, np.arange(len(jobs) + 1), True, source_bytes, file_jobs=jobs)
