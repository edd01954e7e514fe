"""Formats by file name, and the choice of the data files among those of a directory, a glob or an archive."""

import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath

from streamidx.errors import EmptyDirectoryError, InputError
from streamidx.lazy import compile_lazily
from streamidx.messages import get_logger
from streamidx.options import Reading
from streamidx.sources.source import File, ListedFile, describe_file, list_members, open_raw, translate_read_errors

log = get_logger(__name__)

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".xz": "xz"}
TABLE_FORMATS = {".parquet": "parquet", ".parq": "parquet", ".pq": "parquet"}
TABLE_FORMATS |= {".csv": "csv", ".tsv": "tsv", ".tab": "tsv"}
TABLE_FORMATS |= {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}
TABLE_FORMATS |= {".arrow": "arrow", ".arrows": "arrow", ".feather": "arrow", ".ipc": "arrow"}
TABLE_FORMATS |= {".xlsx": "xlsx", ".xlsm": "xlsx"}
HTML_SUFFIXES = {".html", ".htm", ".xhtml"}
DOCUMENT_SUFFIXES = {".txt", ".text", ".md", ".markdown", ".rst", *HTML_SUFFIXES}
# Formats that no reader parses, so that --format would not help.
UNREAD_FORMATS = {".xml": "XML", ".trec": "TREC's SGML", ".sgml": "SGML", ".pdf": "PDF", ".orc": "ORC", ".avro": "Avro"}
UNREAD_FORMATS |= {".xls": "Excel 97", ".ods": "OpenDocument", ".docx": "Word", ".tar": "tar", ".tgz": "tar"}
FORMAT_ADVICE = "Pass --format parquet, csv, tsv, jsonl, arrow, xlsx, lines or files."
MARKER_FILE_NAME = compile_lazily(
    r"_SUCCESS|_(common_)?metadata|_(started|committed)_.*|.*\.crc|Thumbs\.db|desktop\.ini|~\$.*\.xls[xm]"
)
_UNDERSCORE_NAME = compile_lazily("(?<![^/])_[^=/]*(?![^/])")
DOCUMENTATION_FILE_NAME = compile_lazily(r"(readme|licen[cs]e|changelog|notice|citation)\b", re.IGNORECASE)


def parse_suffixes(path: PurePath | File) -> tuple[str, str | None]:
    """Return the format suffix and the compression codec."""
    stem, suffix = os.path.splitext(path.name.lower())  # noqa: PTH122
    return (PurePath(stem).suffix, COMPRESSIONS[suffix]) if suffix in COMPRESSIONS else (suffix, None)


def get_table_format(name: str) -> str | None:
    """Return the table format that the suffix of `name` implies, or None."""
    return TABLE_FORMATS.get(parse_suffixes(PurePath(name))[0])


def infer_format(path: PurePath | File, name: str) -> str:
    suffix, _ = parse_suffixes(path)
    if suffix in UNREAD_FORMATS:
        raise InputError(f"{name}: {_describe_unread_format(suffix)}")
    if suffix not in TABLE_FORMATS and suffix not in DOCUMENT_SUFFIXES:
        raise InputError(f"The format of {name} cannot be told from its name. {FORMAT_ADVICE}")
    return TABLE_FORMATS.get(suffix, "files")


def _describe_unread_format(suffix: str) -> str:
    remedy = "Extract it" if UNREAD_FORMATS[suffix] == "tar" else "Convert it to JSON Lines, CSV or Parquet"
    return f"{UNREAD_FORMATS[suffix]} is a format that is not read. {remedy} first."


def is_archive(path: File) -> bool:
    return path.name.lower().endswith(".zip")


def select_files(name: str, relative_paths: Mapping[File, str], reading: Reading) -> Iterator[tuple[File, str]]:
    """Return the data files in order, each with the relative path that its id and partitions are derived from."""
    relative_paths = _expand_archives(relative_paths, reading)
    excluded = set(_iter_dataset_side_files(relative_paths)) if reading.format in (None, "arrow") else set()
    paths = [path for path in relative_paths if not MARKER_FILE_NAME.fullmatch(path.name) and path not in excluded]
    paths.sort(key=str)
    files = [path for path in paths if not isinstance(path, ListedFile) or path.is_regular or Path(str(path)).is_file()]
    if reading.format in ("files", "lines"):
        selected = files
    else:
        # Spark and Hive keep logs and unfinished output under names that start with an underscore.
        pattern = set(PurePath(name).parts)
        visible = [path for path in files if pattern.issuperset(_UNDERSCORE_NAME.findall(relative_paths[path]))]
        if reading.format:
            selected = [path for path in visible if TABLE_FORMATS.get(parse_suffixes(path)[0]) == reading.format] or [
                path for path in visible if not DOCUMENTATION_FILE_NAME.match(path.name)
            ]
        else:
            selected = _select_tables_or_documents(name, files, visible)
    if not files:
        raise EmptyDirectoryError(f"{name} has no files to index. Check the path.")
    if not selected:
        suffix = parse_suffixes(files[0])[0]
        advice = _describe_unread_format(suffix) if suffix in UNREAD_FORMATS else FORMAT_ADVICE
        raise InputError(f"{name} has no files to index. It holds files such as {files[0]}. {advice}")
    if len(selected) < len(paths):
        ignored = list(itertools.filterfalse(set(selected).__contains__, paths))
        shown = ", ".join(map(str, ignored[:3])) + (f" and {len(ignored) - 3:,} more" if len(ignored) > 3 else "")
        log.warning("Not reading %s. To index such files, name them or pass --format.", shown)
    return ((path, relative_paths[path]) for path in selected)


def _expand_archives(relative_paths: Mapping[File, str], reading: Reading) -> Mapping[File, str]:
    """Replace archives with their members. Beside other data, backup.zip stays closed and a.csv.zip does not."""
    if not (archives := [path for path in relative_paths if is_archive(path)]):
        return relative_paths
    if reading.format not in ("files", "lines") and any(_is_data_name(path.name) for path in relative_paths):
        archives = [path for path in archives if _is_data_name(path.name.rpartition(".")[0])]
    expanded = dict(relative_paths)
    for archive in archives:
        prefix = expanded.pop(archive)
        expanded |= {member: f"{prefix}/{member.path}" for member in list_members(archive)}
    return expanded


def _is_data_name(name: str) -> bool:
    suffix, _ = parse_suffixes(PurePath(name))
    is_known = suffix in TABLE_FORMATS or suffix in DOCUMENT_SUFFIXES
    return is_known and not DOCUMENTATION_FILE_NAME.match(name)


def _iter_dataset_side_files(paths: Mapping[File, str]) -> Iterator[File]:
    """Yield the files of Hugging Face save_to_disk directories that hold no rows, such as the caches of `map`."""
    data_names = {
        str(path).removesuffix(path.name): _read_data_names(path) for path in paths if path.name == "state.json"
    }
    for path in paths if any(data_names.values()) else ():
        names = data_names.get(str(path).removesuffix(path.name))
        is_metadata = path.name in ("state.json", "dataset_info.json")
        if path.name == "dataset_dict.json" or (
            names and path.name not in names and (is_metadata or path.name.endswith(".arrow"))
        ):
            yield path


def _read_data_names(state_path: File) -> set[str]:
    """Return no names for a state.json that is not a dataset's."""
    source = describe_file(state_path, str(state_path), "jsonl")
    with translate_read_errors(source), open_raw(source) as file:
        try:
            # Enough to list 200,000 shards.
            return {entry["filename"] for entry in json.loads(file.read(16 << 20))["_data_files"]}
        except (ValueError, LookupError, TypeError, RecursionError):
            return set()


def _select_tables_or_documents(name: str, files: list[File], visible: list[File]) -> list[File]:
    documents = _drop_alternates(
        [path for path in files if parse_suffixes(path)[0] in DOCUMENT_SUFFIXES], HTML_SUFFIXES
    )
    tables = [path for path in visible if parse_suffixes(path)[0] in TABLE_FORMATS]
    # Beside other data, a .json file is metadata more often than it holds rows, and an HTML file is a report.
    definite_tables = _drop_alternates(
        [path for path in tables if parse_suffixes(path)[0] != ".json"], {".xlsx", ".xlsm"}
    )
    content_documents = [
        path
        for path in documents
        if not DOCUMENTATION_FILE_NAME.match(path.name)
        and not (definite_tables and parse_suffixes(path)[0] in HTML_SUFFIXES)
    ]
    if definite_tables and content_documents:
        raise InputError(
            f"{name} holds both tables, such as {definite_tables[0]}, and documents, such as {content_documents[0]}. "
            f"Choose with a glob, or with --format {infer_format(definite_tables[0], name)} or --format files."
        )
    return documents if content_documents else definite_tables or tables or documents


def _drop_alternates(paths: list[File], suffixes: set[str]) -> list[File]:
    """Drop each file with one of `suffixes` that has a counterpart, as a.html has in a.md and a.xlsx in a.csv."""
    if not (stems := {path: str(path).rpartition(".")[0] for path in paths if parse_suffixes(path)[0] in suffixes}):
        return paths
    other_stems = {str(path).rpartition(".")[0] for path in paths if path not in stems}
    return [path for path in paths if stems.get(path) not in other_stems]
