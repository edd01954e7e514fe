"""Exports the TF-IDF matrix. Each format's module has `write_matrix(stream, path)`."""

from pathlib import Path

from streamidx.execution.progress import ProgressCallback
from streamidx.exporters import mtx, npz, parquet
from streamidx.exporters.labels import IDS, LABELS_BYTES, VOCABULARY, write_labels
from streamidx.index import Index
from streamidx.options import Running
from streamidx.reader.shard_stream import ShardStream
from streamidx.storage import disk
from streamidx.storage.outputs import stage_output_file

WRITERS = {".npz": npz.write_matrix, ".mtx": mtx.write_matrix, ".parquet": parquet.write_matrix}


def export(
    index: Index, path: Path, running: Running, overwrite: bool, progress: ProgressCallback | None
) -> list[Path]:
    """Return the paths of the matrix, the vocabulary and the ids."""
    vocabulary_name, ids_name = f"{path.name}.{VOCABULARY}", f"{path.name}.{IDS}"
    with (
        stage_output_file(path, overwrite, [vocabulary_name, ids_name]) as staged_path,
        ShardStream(index.reader, running, progress) as stream,
    ):

        def write_label_files(report_progress: ProgressCallback) -> None:
            ids_path, vocabulary_path = map(staged_path.with_name, (ids_name, vocabulary_name))
            write_labels(index, ids_path, vocabulary_path, report_progress)
            disk.sync(ids_path)
            disk.sync(vocabulary_path)

        # Each thread syncs its own files, so that the waits overlap with the other's work.
        finish_labels = stream.run_in_background(write_label_files, LABELS_BYTES)
        WRITERS[path.suffix.lower()](stream, staged_path)
        disk.sync(staged_path)
        finish_labels()
    return [path, path.with_name(vocabulary_name), path.with_name(ids_name)]
