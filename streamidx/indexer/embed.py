"""`embed`: encodes the stored text of the rows that have no vector, and adds the vectors to their stores."""

import contextlib
import datetime
import logging
import math
import time
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from threadpoolctl import threadpool_limits

from streamidx.docstore.fields import encode_schema
from streamidx.docstore.reader import DocumentReader
from streamidx.embeddings.encoders import Encoder, FileEncoder, load_encoder, load_recorded_encoder
from streamidx.embeddings.model_files import DEFAULT_MODEL
from streamidx.embeddings.vectors import find_model, has_vectors, quantize_vectors, read_vectors, write_vectors
from streamidx.errors import OptionError
from streamidx.execution.memory import check_budget
from streamidx.execution.progress import ProgressCallback, ProgressUpdate, resolve_progress
from streamidx.indexer.compound_files import pack_files
from streamidx.indexer.writer import IndexWriter, open_writer
from streamidx.iteration import slice_by_size
from streamidx.options import MB, Running
from streamidx.storage.directory import Directory
from streamidx.storage.files import Record
from streamidx.storage.index_directory import read_committed_manifest
from streamidx.storage.manifest import ModelRef, StoreRef, VectorsRef

log = logging.getLogger(__name__)

# The most rows of a task: seconds of work, which is all that an interruption loses.
_TRANSFORMER_TASK_ROWS, _STATIC_TASK_ROWS = 64, 4096
# A small job is split into about this many tasks, each up to that many times smaller, so that workers end together.
# A static model's tasks stay larger, since journaling one takes as long as encoding a few hundred rows.
_BALANCED_TASK_COUNT, _MAX_TRANSFORMER_SPLIT, _MAX_STATIC_SPLIT = 128, 16, 2
_TASK_TEXT_BYTES, _TASK_OVERHEAD_BYTES = 4 * MB, 16 * MB
# Long enough to average over several tasks.
_ESTIMATE_AFTER_SECONDS = 10
_ENCODING_STAGE = "Encoding"

# How a task finds the encoder of its own process. A task in another process loads the model by name.
_active_encoders: weakref.WeakValueDictionary[ModelRef, Encoder] = weakref.WeakValueDictionary()


@dataclass
class EmbeddingReport:
    """What `embed_documents` did."""

    model: str
    dimensions: int
    documents: int
    encoded: int = 0  # rows that had no vector
    truncated: int = 0  # of those, the rows over the model's token limit; 0 for an object, whose limit is unknown


class EncodedRows(Record, frozen=True):
    vectors: VectorsRef
    row_count: int
    truncated_count: int


class EncodeTask(Record, frozen=True):
    store: StoreRef
    start: int
    stop: int
    model: ModelRef
    memory: int

    def run(self, directory: Directory) -> EncodedRows:
        texts = _open_store(directory, self.store).read_texts(np.arange(self.start, self.stop)).to_pylist()
        vectors, truncated_count = _find_encoder(self.model).encode_texts(texts)
        ref = write_vectors(directory, [quantize_vectors(vectors)], self.model)
        return EncodedRows(ref, len(texts), truncated_count)


class ConcatenateVectorsTask(Record, frozen=True):
    parts: tuple[EncodedRows, ...]

    @property
    def memory(self) -> int:
        return sum(part.vectors.file.size for part in self.parts)

    def run(self, directory: Directory) -> VectorsRef:
        parts = [read_vectors(directory, part.vectors, part.row_count) for part in self.parts]
        return write_vectors(directory, parts, self.parts[0].vectors.model)


def embed_documents(
    path: Path, model: Any, running: Running, overwrite: bool = False, progress: ProgressCallback | None = None
) -> EmbeddingReport:
    """Without `model`, use the index's own, or else the default. Only `overwrite` replaces the index's model."""
    progress, stores = _add_time_estimate(resolve_progress(progress)), read_committed_manifest(path).stores
    _require_text(path, stores)
    recorded = find_model(stores)
    if recorded and not (overwrite and model is not None):
        encoder = load_recorded_encoder(recorded, model)
    else:
        encoder = load_encoder(DEFAULT_MODEL if model is None else model)
    _check_budget(running, encoder, encoder.working_bytes + _TASK_OVERHEAD_BYTES)
    _active_encoders[encoder.model] = encoder
    # The tasks already use every core. A user's object runs one call at a time, and keeps its own threads.
    blas_limit = threadpool_limits(1, "blas") if isinstance(encoder, FileEncoder) else contextlib.nullcontext()
    with blas_limit, open_writer(path, running, progress, reserved_bytes=encoder.resident_bytes) as writer:
        manifest = writer.manifest
        _require_text(path, manifest.stores)
        report = EmbeddingReport(encoder.model.name, encoder.model.dimensions, manifest.document_count)
        if stale := [store for store in manifest.stores if overwrite or not has_vectors(store, encoder.model)]:
            report.encoded = sum(store.row_count for store in stale)
            max_rows = _choose_task_rows(encoder, report.encoded)
            tasks = [task for store in stale for task in _plan_tasks(writer.directory, store, encoder, max_rows)]
            _check_budget(running, encoder, max(task.memory for task in tasks))
            writer.begin("embed", encoder.model, {})
            writer.log_resumed_tasks()
            report.truncated = writer.retry_after_corruption(lambda: _encode_and_commit(writer, tasks))
        return report


def _find_encoder(model: ModelRef) -> Encoder:
    if encoder := _active_encoders.get(model):
        return encoder
    if model.weights is None:
        raise OptionError(
            f"Other processes cannot call {model.name}. Pass a hub name or a directory as model=, "
            "or run without scheduler= and executor=."
        )
    return load_recorded_encoder(model)


def _require_text(path: Path, stores: Sequence[StoreRef]) -> None:
    if row_count := sum(store.row_count for store in stores if not store.has_text):
        raise OptionError(
            f"embed reads the stored text, which {row_count:,} rows of {path} lack. "
            "Build the index again without --no-store-text."
        )


def _check_budget(running: Running, encoder: Encoder, task_bytes: int) -> None:
    check_budget(running, encoder.resident_bytes + task_bytes, f"embed with {encoder.model.name}")


def _open_store(directory: Directory, store: StoreRef) -> DocumentReader:
    return DocumentReader([store], encode_schema({}), directory)


def _choose_task_rows(encoder: Encoder, row_count: int) -> int:
    """The result ignores the number of workers, so that a run can resume with another."""
    max_rows = _STATIC_TASK_ROWS if encoder.is_static else _TRANSFORMER_TASK_ROWS
    if not isinstance(encoder, FileEncoder):  # An object has one caller at a time, and gains from large batches.
        return max_rows
    max_split = _MAX_STATIC_SPLIT if encoder.is_static else _MAX_TRANSFORMER_SPLIT
    return min(max_rows, max(row_count // _BALANCED_TASK_COUNT, math.ceil(max_rows / max_split)))


def _plan_tasks(directory: Directory, store: StoreRef, encoder: Encoder, max_rows: int) -> Iterator[EncodeTask]:
    lengths = _open_store(directory, store).read_text_lengths(np.arange(store.row_count))
    for rows in slice_by_size(np.maximum(lengths, _TASK_TEXT_BYTES // max_rows), _TASK_TEXT_BYTES):
        # A text is held as UTF-8 twice and as a string of up to 4 bytes a character; a vector in 4 float32 copies.
        memory = 6 * int(lengths[rows].sum()) + 16 * encoder.model.dimensions * (rows.stop - rows.start)
        memory += encoder.working_bytes + _TASK_OVERHEAD_BYTES
        yield EncodeTask(store, rows.start, rows.stop, encoder.model, memory)


def _encode_and_commit(writer: IndexWriter, tasks: Sequence[EncodeTask]) -> int:
    """Return the number of truncated rows."""
    results = writer.run(_ENCODING_STAGE, tasks)
    parts: dict[StoreRef, list[EncodedRows]] = {}
    for task, result in zip(tasks, results, strict=True):
        parts.setdefault(task.store, []).append(result)
    concatenations = [ConcatenateVectorsTask(tuple(store_parts)) for store_parts in parts.values()]
    refs = dict(zip(parts, writer.run("Writing vectors", concatenations), strict=True))
    stores = tuple(msgspec.structs.replace(s, vectors=refs.get(s, s.vectors)) for s in writer.manifest.stores)
    writer.commit(pack_files(writer, msgspec.structs.replace(writer.manifest, stores=stores)))
    return sum(result.truncated_count for result in results)


def _add_time_estimate(progress: ProgressCallback) -> ProgressCallback:
    """Also log the remaining time once, since a run without a terminal has no progress bar."""
    start: tuple[float, int] | None = None
    is_logged = False

    def report_progress(update: ProgressUpdate) -> None:
        nonlocal start, is_logged
        if update.stage == _ENCODING_STAGE and update.total and not is_logged:
            start = start or (time.monotonic(), update.done)
            elapsed, completed_count = time.monotonic() - start[0], update.done - start[1]
            if elapsed >= _ESTIMATE_AFTER_SECONDS and completed_count and update.done < update.total:
                remaining = datetime.timedelta(seconds=round(elapsed / completed_count * (update.total - update.done)))
                log.info("Encoding will take about %s more. If it is interrupted, the same command resumes.", remaining)
                is_logged = True
        progress(update)

    return report_progress
