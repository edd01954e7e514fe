"""Python objects as sources: Arrow streams, pandas and Polars frames, and iterables of strings or of dicts."""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from streamidx.errors import InputError
from streamidx.iteration import group_by_size
from streamidx.sources import arrays
from streamidx.sources.columns import TEXT_NAMES, TITLE, ColumnMapping, fold_name, select_columns, select_schema_columns
from streamidx.sources.range_index import add_range_columns, add_range_fields, read_range_indexes
from streamidx.sources.records import EndOfSource, ReadJob, Records, make_records
from streamidx.sources.source import Dicts, Texts

log = logging.getLogger(__name__)

# Enough to tell the type of a pandas column of objects, and the fields of dicts.
SAMPLE_ROWS = 100
# Polars sizes its chunks in rows. This many documents of 10 kB take 10 MB.
LAZY_FRAME_ROWS = 1024


def iter_in_memory_records(job: ReadJob) -> Iterator[Records]:
    data = job.source.data
    read: Callable[[ReadJob, Any], Iterator[tuple[ColumnMapping, pa.RecordBatch]]]
    if isinstance(data, Texts | Dicts):
        read = _read_strings if isinstance(data, Texts) else _read_dicts
    else:
        read = _read_frame if hasattr(data, "iloc") else _read_lazy_frame if is_lazy_frame(data) else _read_arrow_stream
    start = 0
    for mapping, table in read(job, data):
        yield make_records(job, mapping, table, start, last=False, source_bytes=0)
        start += len(table)
    yield from EndOfSource(job, start).iter_records()


def is_lazy_frame(data: Any) -> bool:
    return type(data).__name__ == "LazyFrame" and hasattr(data, "collect_schema")


def _read_lazy_frame(job: ReadJob, frame: Any) -> Iterator[tuple[ColumnMapping, pa.RecordBatch]]:
    """Run a Polars query on the streaming engine, for the required columns only."""
    if not hasattr(frame, "collect_batches"):
        raise InputError("This version of Polars cannot stream a LazyFrame. Upgrade it, or pass frame.collect().")
    schema = pa.table(frame.clear().collect()).schema
    mapping = select_schema_columns(job.source, schema, job.reading)
    unused = [name for name in schema.names if not mapping.requires_column(name)]
    for chunk in frame.drop(unused).collect_batches(chunk_size=LAZY_FRAME_ROWS):
        yield from ((mapping, table) for table in pa.table(chunk).to_batches(job.limits.batch_rows))


def _read_arrow_stream(job: ReadJob, data: Any) -> Iterator[tuple[ColumnMapping, pa.RecordBatch]]:
    try:
        reader = data if isinstance(data, pa.RecordBatchReader) else pa.RecordBatchReader.from_stream(data)
        # A reader has no length, so a range index cannot be validated against it.
        ranges = read_range_indexes(reader.schema, len(data)) if isinstance(data, pa.Table | pa.RecordBatch) else {}
        mapping = select_schema_columns(job.source, add_range_fields(ranges, reader.schema), job.reading)
        rows = 0
        for table in reader:
            for start in range(0, len(table), job.limits.batch_rows):
                yield (
                    mapping,
                    add_range_columns(ranges, mapping, table.slice(start, job.limits.batch_rows), rows + start),
                )
            rows += len(table)
    except pa.ArrowException as error:
        advice = "Pass a table, or streamidx.texts(strings) for a single column."
        raise InputError(f"{job.source.name.capitalize()} cannot be read as a table: {error}. {advice}") from error


def _read_frame(job: ReadJob, frame: Any) -> Iterator[tuple[ColumnMapping, pa.RecordBatch]]:
    """Convert in chunks: pandas' Arrow stream copies every column at once, and fails on a column of mixed types."""
    if frame.ndim == 1:
        frame = frame.to_frame("text" if frame.name is None else frame.name)
    columns = [(str(name), frame.iloc[:, number]) for number, name in enumerate(frame.columns)]
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    columns += [(str(name), frame.index.get_level_values(name).to_series()) for name in levels]
    schema = pa.schema([(name, _convert_series(_sample_values(series)).type) for name, series in columns])
    mapping = select_schema_columns(job.source, schema, job.reading)
    if mapping.columns.id is None:
        _warn_about_unused_index(frame.index)
    required = {name: series for name, series in columns if mapping.requires_column(name)}
    for first in range(0, len(frame), job.limits.batch_rows):
        chunk = {name: series.iloc[first : first + job.limits.batch_rows] for name, series in required.items()}
        sizes = sum(map(_estimate_sizes, chunk.values()), np.zeros(min(job.limits.batch_rows, len(frame) - first), int))
        stops = np.flatnonzero(np.diff(sizes.cumsum() // job.limits.batch_bytes, append=-1)) + 1
        for start, stop in zip([0, *stops], stops, strict=False):
            yield (
                mapping,
                pa.record_batch({name: _convert_series(part.iloc[start:stop]) for name, part in chunk.items()}),
            )


def _warn_about_unused_index(index: Any) -> None:
    """After a shuffle or a filter, `frame.loc[int(hit.id)]` would be another row."""
    if not (index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))):
        log.warning(
            "The ids are positions from 0, not the labels of the pandas index, so find a hit with .iloc[int(hit.id)]. "
            "To use the labels as ids, pass frame.rename_axis('id') as the source."
        )


def _sample_values(series: Any) -> Any:
    return series.iloc[np.flatnonzero(series.notna())[:SAMPLE_ROWS]]


def _estimate_sizes(series: Any) -> Any:
    if series.dtype.name in ("str", "string"):
        return series.str.len().to_numpy(np.int64, na_value=0)
    if series.dtype != object:
        return 0
    return np.array([len(value) if isinstance(value, str | bytes) else 0 for value in series])


def _convert_series(series: Any) -> pa.Array:
    if series.dtype == object:
        return arrays.from_python(series.where(series.notna(), None).tolist())
    array = pa.array(series, from_pandas=True)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _read_strings(job: ReadJob, data: Texts) -> Iterator[tuple[ColumnMapping, pa.RecordBatch]]:
    mapping = select_columns(job.source, ["text"], ["text"], job.reading)
    if hasattr(data.iterable, "iloc"):
        _warn_about_unused_index(data.iterable.index)  # type: ignore[attr-defined]
    values: list[bytes] = []
    size = 0
    for number, value in enumerate(data.iterable, 1):
        text = value.as_py() if isinstance(value, pa.Scalar) else value
        if not isinstance(text, str | bytes):
            # pandas marks a missing string with NaN or NA.
            if str(text) not in ("None", "nan", "<NA>"):
                raise InputError(f"Item {number} of texts() is a {type(text).__name__}. Pass strings, or None.")
            text = ""
        values.append(arrays.encode_value(text) or b"")
        size += len(values[-1])
        if len(values) == job.limits.batch_rows or 2 * size > job.limits.batch_bytes:
            table, values, size = pa.record_batch({"text": arrays.from_bytes(values)}), [], 0
            yield mapping, table
    yield mapping, pa.record_batch({"text": arrays.from_bytes(values)})


def _read_dicts(job: ReadJob, data: Dicts) -> Iterator[tuple[ColumnMapping, pa.RecordBatch]]:
    """As in JSON Lines, the first records give the default columns, and a named field may first appear in any."""
    reading, limits = job.reading, job.limits
    records, sample_bytes = itertools.starmap(_copy_dict, enumerate(data.iterable, 1)), 0
    sample: list[dict[str, Any]] = []
    while (
        len(sample) < SAMPLE_ROWS and sample_bytes < limits.batch_bytes and (record := next(records, None)) is not None
    ):
        sample.append(record)
        sample_bytes += arrays.estimate_python_bytes(record)
    fields = dict.fromkeys(field for record in sample for field in _iter_fields(record))
    names = list({fold_name(name): name for name, _ in fields}.values())
    candidates = [name for name in names if (name, True) in fields]
    requested = filter(None, (*reading.text_column, reading.id_column, *reading.keep))
    unseen = [name for name in dict.fromkeys(requested) if fold_name(name) not in map(fold_name, names)]
    mapping = select_columns(job.source, names + unseen, candidates, reading)
    *titles, body = mapping.columns.text
    has_default_body = not reading.text_column and fold_name(body) in TEXT_NAMES
    optional_titles = [TITLE] if has_default_body and not titles else []
    required = list(dict.fromkeys([*optional_titles, *mapping.required]))

    def extract_row(record: dict[str, Any]) -> dict[str, Any]:
        row = {name: _get_field(record, name) for name in required}
        if has_default_body and row[body] is None:
            row[body] = next((text for name in TEXT_NAMES if (text := _get_field(record, name)) is not None), None)
        return row

    rows = map(extract_row, itertools.chain(sample, records))
    for group in group_by_size(rows, arrays.estimate_python_bytes, limits.batch_bytes, limits.batch_rows):
        table = pa.record_batch({name: arrays.from_python([row[name] for row in group]) for name in required})
        unseen = [name for name in unseen if table[name].null_count == len(table)]
        text = (*(name for name in optional_titles if table[name].null_count < len(table)), *mapping.columns.text)
        yield mapping._replace(columns=mapping.columns._replace(text=text)), table
    if unseen:
        # Raises the error for a missing column.
        select_columns(job.source, names, candidates, reading)


def _copy_dict(number: int, record: Any) -> dict[str, Any]:
    """A generator may yield the same dict each time, with other values."""
    if not isinstance(record, Mapping):
        raise InputError(f"Item {number} of the iterable is a {type(record).__name__}, but item 1 is a dict.")
    return {str(key): value for key, value in record.items()}


def _iter_fields(value: Any, name: str = "") -> Iterator[tuple[str, bool]]:
    """Yield the dotted name of each field within `value`, and whether it holds text."""
    if name:
        yield name, isinstance(value, str)
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _iter_fields(item, f"{name}.{key}" if name else str(key))
    elif isinstance(value, list | tuple) and value:
        yield from _iter_fields(value[0], name)


def _get_field(value: Any, name: str) -> Any:
    """Return the field with the dotted `name`, also through lists, or None."""
    if isinstance(value, list | tuple):
        return [_get_field(item, name) for item in value]
    if not isinstance(value, Mapping):
        return None
    if name in value:
        return value[name]
    by_folded_key = {fold_name(str(key)): item for key, item in value.items()}
    outer, _, inner = (name := fold_name(name)).partition(".")
    return by_folded_key[name] if name in by_folded_key else _get_field(by_folded_key.get(outer), inner)
