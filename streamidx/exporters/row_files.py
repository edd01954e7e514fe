"""Writes rows as Parquet or as JSON Lines, one batch at a time. The file's name gives the format."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from streamidx.docstore.python_values import to_exact_values
from streamidx.errors import OptionError
from streamidx.storage.outputs import parse_output_path
from streamidx.storage.parquet_output import write_parquet

_CODECS = {".parquet": None, ".jsonl": None, ".jsonl.gz": "gzip", ".jsonl.zst": "zstd"}
# Cells that are Python objects at once.
_CELLS_PER_SLICE = 1 << 14
_ENCODER = msgspec.json.Encoder(enc_hook=str)


def parse_row_file_path(location: Any) -> Path:
    path = parse_output_path(location)
    if not path.name.lower().endswith(tuple(_CODECS)):
        raise OptionError(f"The name of {path} must end in {', '.join(_CODECS)}.")
    return path


def parse_row_file_paths(*locations: Any) -> list[Path | None]:
    """Parse the outputs of one command, each of which may be None."""
    paths = [None if location is None else parse_row_file_path(location) for location in locations]
    resolved_paths = [path.resolve() for path in paths if path]
    if len(set(resolved_paths)) < len(resolved_paths):
        raise OptionError(f"Both outputs are {resolved_paths[0]}. Give each its own file.")
    return paths


def write_rows(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    suffix = next(suffix for suffix in _CODECS if path.name.lower().endswith(suffix))
    if suffix == ".parquet":
        _check_parquet_types(schema)
        write_parquet(path, schema, batches)
        return
    with pa.output_stream(pa.OSFile(bytes(path), "wb"), _CODECS[suffix]) as file:
        for lines in iter_json_lines(batches):
            file.write(lines)


def _check_parquet_types(schema: pa.Schema) -> None:
    import pyarrow.parquet as pq

    for field in schema:
        try:
            pq.ParquetWriter(pa.MockOutputStream(), pa.schema([field])).close()
        except pa.ArrowNotImplementedError:
            raise OptionError(
                f"Parquet cannot store the column {field.name!r}, of type {field.type}. Write a .jsonl file instead."
            ) from None


def iter_json_lines(batches: Iterable[pa.RecordBatch]) -> Iterable[bytes]:
    """Yield an object for each row, many lines at a time. Bytes become Base64, and times ISO 8601."""
    for batch in batches:
        step = max(1, _CELLS_PER_SLICE // batch.num_columns)
        for start in range(0, len(batch), step):
            rows = zip(*(to_exact_values(column[start : start + step]) for column in batch.columns), strict=True)
            names = batch.schema.names
            yield _ENCODER.encode_lines([dict(zip(names, row, strict=True)) for row in rows])
        del batch
