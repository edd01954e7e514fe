"""Saves the weights beside the output file, so that an interrupted run resumes."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from streamidx import __version__
from streamidx.errors import DamagedIndexError
from streamidx.execution.task_runner import get_scratch_path
from streamidx.kernels.types import F32
from streamidx.storage import disk
from streamidx.storage.directory import Directory
from streamidx.storage.files import FileRef, Record, replace_file
from streamidx.storage.index_directory import delete_unreferenced_files, lock_directory
from streamidx.storage.manifest import compute_digest
from streamidx.storage.scratch import open_scratch, write_scratch
from streamidx.word_vectors.input_matrix import CHUNK_VALUES, InputMatrix

log = logging.getLogger(__name__)

_RECORD_NAME = "checkpoint.json"
# Seconds of training between checkpoints: at least the first, and the second times the duration of the last save.
_MIN_INTERVAL, _INTERVAL_PER_SAVE = 5.0, 30


class _Checkpoint(Record, frozen=True):
    identity_digest: str
    inputs: tuple[FileRef, ...]  # a file for each chunk
    outputs: FileRef  # with the step


class CheckpointStore:
    """Holds one checkpoint. It is restored only by a run with the same `identity`."""

    def __init__(self, directory: Directory, identity: Any) -> None:
        self.directory, self._record_path = directory, directory.path / _RECORD_NAME
        self._identity_digest = compute_digest([__version__, identity])
        self._due_time = time.monotonic() + _MIN_INTERVAL

    def is_due(self) -> bool:
        return time.monotonic() >= self._due_time

    def save(self, inputs: InputMatrix, outputs: F32, step: int) -> None:
        """No thread may be training. The previous checkpoint stays until this one is durable."""
        start_time = time.monotonic()
        input_files = tuple(write_scratch(self.directory, values=chunk) for chunk in inputs.iter_chunks(CHUNK_VALUES))
        output_file = write_scratch(self.directory, values=outputs, step=[b"%d" % step])
        self.directory.sync(files := [*input_files, output_file])
        checkpoint = _Checkpoint(self._identity_digest, input_files, output_file)
        replace_file(self._record_path, msgspec.json.encode(checkpoint))
        delete_unreferenced_files(self.directory.path, {file.name for file in files})
        now = time.monotonic()
        self._due_time = now + max(_MIN_INTERVAL, _INTERVAL_PER_SAVE * (now - start_time))

    def restore(self, inputs: InputMatrix, outputs: F32) -> int:
        """Overwrite the weights, and return the number of steps that they have had. Return 0 without a checkpoint."""
        try:
            checkpoint = msgspec.json.decode(self._record_path.read_bytes(), type=_Checkpoint)
            if checkpoint.identity_digest != self._identity_digest:
                log.info("Ignoring the checkpoint of a run with another index or other options.")
                return 0
            return self._read_weights(checkpoint, inputs, outputs)
        except FileNotFoundError:
            return 0
        except (msgspec.DecodeError, DamagedIndexError):
            log.warning("The checkpoint in %s is damaged, so training restarts.", self.directory.path)
            return 0

    def delete(self) -> None:
        disk.remove(self._record_path)
        delete_unreferenced_files(self.directory.path, ())

    def _read_weights(self, checkpoint: _Checkpoint, inputs: InputMatrix, outputs: F32) -> int:
        """Read a chunk at a time, since mapped pages count as resident until they are released."""
        inputs.write_chunks(self._iter_chunks(checkpoint.inputs))
        for start in range(0, len(outputs), CHUNK_VALUES):
            with open_scratch(self.directory, checkpoint.outputs) as file:
                outputs[start : start + CHUNK_VALUES] = file.read("values", start, start + CHUNK_VALUES)
        with open_scratch(self.directory, checkpoint.outputs) as file:
            return int(file.read("step").tobytes())

    def _iter_chunks(self, refs: Iterable[FileRef]) -> Iterator[F32]:
        for ref in refs:
            with open_scratch(self.directory, ref) as file:
                yield file.read("values")


@contextmanager
def open_checkpoints(output_path: Path, identity: Any) -> Iterator[CheckpointStore]:
    """The directory remains only after a failure, and only if it holds a checkpoint."""
    path = get_scratch_path(output_path)
    try:
        with lock_directory(path):
            yield (store := CheckpointStore(Directory(path.absolute()), identity))
            store.delete()
    finally:
        with suppress(OSError):
            path.rmdir()
