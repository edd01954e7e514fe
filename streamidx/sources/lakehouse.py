"""Refusal of Delta Lake, Iceberg and Hudi tables. Their data files also hold deleted and superseded rows."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from streamidx.errors import InputError
from streamidx.lazy import compile_lazily
from streamidx.sources.object_store import RemoteObject, map_concurrently
from streamidx.sources.source import Source, get_stored_file

_ICEBERG_METADATA_NAME = compile_lazily(r"(v\d+|\d+-.*)(\.gz)?\.metadata\.json(\.gz)?")
# By table format: a Python expression for the live rows, which is a source.
_LIVE_ROWS = {
    "a Delta Lake": "deltalake.DeltaTable(path).to_pyarrow_dataset().scanner().to_reader()",
    "an Apache Iceberg": "pyiceberg's table.scan().to_arrow_batch_reader()",
    "an Apache Hudi": "the record batches of a snapshot that the hudi package reads",
}


def check_outside_lakehouse_tables(sources: Iterable[Source]) -> None:
    """Raise InputError if a source is a data file or a metadata file of a table, at any depth below its root."""
    files = (get_stored_file(s) for s in sources if s.format == "parquet" or _is_iceberg_metadata(s.name))
    directories: dict[Path | RemoteObject, None] = {}
    for source in files:
        path = source.remote or Path(source.location or "")
        while (parent := path.parent) != path and parent not in directories:
            directories[path := parent] = None
    # A partition's directory is no table's root, and on an object store each check takes requests.
    roots = [directory for directory in directories if "=" not in directory.name]
    mapper = map_concurrently if any(isinstance(root, RemoteObject) for root in roots) else map
    for root, table_format in zip(roots, mapper(_detect_table_format, roots), strict=True):
        if table_format:
            raise InputError(
                f"{root} is {table_format} table, whose files also hold deleted and outdated rows. Export its live "
                f"rows to Parquet, or in Python pass {_LIVE_ROWS[table_format]} as the source."
            )


def _is_iceberg_metadata(path: str) -> bool:
    return ".metadata.json" in path and bool(_ICEBERG_METADATA_NAME.fullmatch(path.rpartition("/")[2]))


def _detect_table_format(root: Path | RemoteObject) -> str | None:
    # Permission to read a file need not include permission to list the directories above it.
    with contextlib.suppress(OSError, InputError):
        if (root / "_delta_log").is_dir():
            return "a Delta Lake"
        if (root / ".hoodie").is_dir():
            return "an Apache Hudi"
        if (metadata := root / "metadata").is_dir() and any(map(_is_iceberg_metadata, map(str, metadata.iterdir()))):
            return "an Apache Iceberg"
    return None
