"""Parquet reader: one row group at a time, with batch sizes planned from its page sizes."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import _parquet

from streamidx.errors import InputError, LimitError
from streamidx.options import MB
from streamidx.sources.columns import ColumnMapping, select_schema_columns
from streamidx.sources.object_store import REQUEST_BYTES, map_concurrently
from streamidx.sources.parquet.assembly import STEP_BYTES, can_concatenate, concatenate_tables
from streamidx.sources.parquet.batch_sizes import estimate_reader_memory, plan_batch_sizes
from streamidx.sources.parquet.pages import Page, iter_pages
from streamidx.sources.range_index import add_range_columns, add_range_fields, read_range_indexes
from streamidx.sources.records import EndOfSource, Gap, ReadJob, Records, make_records
from streamidx.sources.source import (
    Source,
    check_unchanged,
    estimate_buffer_bytes,
    open_random_access,
    translate_read_errors,
)
from streamidx.sources.table_file import fits_budget, make_budget_error

# Without a buffer size, pyarrow reads a whole column chunk at once.
BUFFER_BYTES = MB
# The page size that writers aim for.
DEFAULT_PAGE_BYTES = MB


class RowGroup(NamedTuple):
    job: ReadJob
    mapping: ColumnMapping
    number: int
    first_row: int
    rows: int
    row_ranges: list[tuple[int, int]]  # ranges of the file's rows
    last: bool  # whether the file ends with it
    leaves: dict[int, list[Page]]  # the needed columns, by their number in the file
    source_bytes: int
    ranges: dict[str, range]
    flat_schema: pa.Schema | None  # of the needed columns, if `concatenate_tables` can join them

    @property
    def size(self) -> int:
        return sum(page.size for column in self.leaves.values() for page in column)

    @property
    def largest_record(self) -> int:
        """A lower bound in bytes, from the mean value size of each page."""
        return sum(max((p.size // max(p.values, 1) for p in column), default=0) for column in self.leaves.values())

    @property
    def overhead(self) -> int:
        """Bytes that the reader holds beside the batch."""
        stored = (sum(page.stored_size for page in column) for column in self.leaves.values())
        requests = sum(min(2 * size, estimate_buffer_bytes(self.job.source)) for size in stored)
        # pyarrow grows a batch by doubling. Read in steps, it is allocated once unless its size was underestimated.
        batch_bytes = self.job.limits.batch_bytes
        is_stepwise = self.flat_schema is not None and 2 * STEP_BYTES < batch_bytes < 2 * self.size
        growth_bytes = batch_bytes // 3 if is_stepwise else batch_bytes
        return growth_bytes + sum(map(estimate_reader_memory, self.leaves.values())) + requests

    def divide_rows(self, parts: int) -> Iterator["RowGroup"]:
        """Divide the rows among `parts` workers. Each decodes and discards the rows before its range."""
        boundaries = [self.first_row + self.rows * part // parts for part in range(parts + 1)]
        for start, stop in itertools.pairwise(boundaries):
            overlaps = [(max(start, low), min(stop, high)) for low, high in self.row_ranges]
            if row_ranges := [(low, high) for low, high in overlaps if low < high]:
                yield self._replace(row_ranges=row_ranges)

    def iter_records(self) -> Iterator[Records]:
        source, start = self.job.source, self.first_row
        with translate_read_errors(source), open_random_access(source) as file:
            reader = _open_reader(source, file)
            batch_sizes = plan_batch_sizes(
                self.rows, self.leaves, self.job.limits, functools.partial(self._read_dictionary_encoded, file)
            )
            tables = self._read_tables(reader, batch_sizes)
            while start < self.row_ranges[-1][1]:
                table = next(tables)
                check_unchanged(source)
                table = add_range_columns(self.ranges, self.mapping, _check_dictionary_indices(table), start)
                for low, high in self.row_ranges:
                    low, high = max(low, start), min(high, start + len(table))
                    if low < high:
                        last = self.last and high == self.first_row + self.rows
                        byte_count = self._bytes_before(high) - self._bytes_before(low)
                        yield make_records(
                            self.job, self.mapping, table[low - start : high - start], low, last, byte_count
                        )
                start += len(table)
                del table

    def _read_tables(self, reader: Any, batch_sizes: list[int]) -> Iterator[pa.RecordBatch]:
        """Yield the row group in tables of at most the planned sizes."""
        batch_bytes = min(self.size // len(batch_sizes), self.job.limits.batch_bytes)
        sizes = [batch_bytes * sum(page.size for page in pages) // max(self.size, 1) for pages in self.leaves.values()]
        step_count = batch_bytes // STEP_BYTES + 1 if self.flat_schema else 1
        first_rows = -(-batch_sizes[0] // step_count)
        tables = reader.iter_batches(first_rows, [self.number], list(self.leaves), use_threads=False)

        def iter_steps(row_count: int) -> Iterator[pa.RecordBatch]:
            step_rows = -(-row_count // step_count)
            while row_count > 0:
                reader.set_batch_size(min(row_count, step_rows))
                if (table := next(tables, None)) is None:
                    raise OSError(f"row group {self.number} has fewer rows than it claims")
                row_count -= len(table)
                yield table

        for steps in map(iter_steps, batch_sizes):
            yield from steps if step_count == 1 else [concatenate_tables(steps, self.flat_schema, sizes)]

    def _bytes_before(self, row: int) -> int:
        return self.source_bytes * (row - self.first_row) // self.rows

    def _read_dictionary_encoded(self, file: Any, leaf: int, rows: int) -> Iterator[pa.Array]:
        """Read the first `rows` of a column as dictionary arrays, which stay small whatever their decoded size."""
        reader = _open_reader(self.job.source, file, read_dictionary=[leaf])
        batch_size = min(rows, 4 * self.job.limits.batch_rows)
        tables = reader.iter_batches(max(batch_size, 1), [self.number], [leaf], use_threads=False)
        while rows > 0 and (table := next(tables, None)) is not None:
            yield _check_dictionary_indices(table).column(0)
            rows -= len(table)
            reader.set_batch_size(max(min(batch_size, rows), 1))


def read_column_mapping(job: ReadJob) -> ColumnMapping:
    with translate_read_errors(job.source), open_random_access(job.source) as file:
        reader = _open_reader(job.source, file)
        ranges = read_range_indexes(reader.schema_arrow, reader.metadata.num_rows)
        return select_schema_columns(job.source, add_range_fields(ranges, reader.schema_arrow), job.reading)


def iter_row_groups(job: ReadJob, gaps: Sequence[Gap]) -> Iterator[RowGroup | EndOfSource]:
    """The row groups that overlap the gaps."""
    groups = _plan_row_groups(job, gaps)
    for group in groups:
        if not fits_budget(job, group.overhead):
            raise _make_page_size_error(max(itertools.chain([group], groups), key=lambda rest: rest.overhead))
        yield group


def _plan_row_groups(job: ReadJob, gaps: Sequence[Gap]) -> Iterator[Any]:
    source = job.source
    with translate_read_errors(source), open_random_access(source) as file:
        reader = _open_reader(source, file)
        metadata = reader.metadata
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        # The file's own count of rows is wrong in some old files.
        total = sum(group.num_rows for group in groups)
        if not total:
            yield EndOfSource(job)
            return
        schema = reader.schema_arrow
        ranges = read_range_indexes(schema, total)
        mapping = select_schema_columns(source, add_range_fields(ranges, schema), job.reading)
        names = [name for field in schema for name in _iter_leaf_names(field.name, field.type)]
        leaves = [n for n, name in enumerate(names) if any(f"{name}.".startswith(f"{c}.") for c in mapping.required)]
        starts = list(itertools.accumulate((group.num_rows for group in groups), initial=0))
        _check_column_chunks(source, reader, {leaf: names[leaf] for leaf in leaves or [0]})
        owners = [field for field in schema for _ in _iter_leaf_names(field.name, field.type)]
        fields = [owners[leaf] for leaf in leaves or [0]]
        flat_schema = pa.schema(fields) if all(can_concatenate(field.type) for field in fields) else None

        def plan_row_group(number: int) -> RowGroup | None:
            start, stop = starts[number : number + 2]
            overlaps = [(max(start, gap.start), min(stop, total if gap.stop is None else gap.stop)) for gap in gaps]
            if not (row_ranges := [(low, high) for low, high in overlaps if low < high]):
                return None
            columns = {leaf: _list_pages(file, groups[number].column(leaf)) for leaf in leaves or [0]}
            byte_count = (source.size or 0) * stop // total - (source.size or 0) * start // total
            is_last = stop == total
            return RowGroup(
                job, mapping, number, start, stop - start, row_ranges, is_last, columns, byte_count, ranges, flat_schema
            )

        # In an object, each page header is a request.
        yield from filter(None, (map_concurrently if source.remote else map)(plan_row_group, range(len(groups))))


def _check_column_chunks(source: Source, reader: Any, leaf_names: dict[int, str]) -> None:
    """Read no rows of each chunk. That raises an error where RowGroupMetaData.column would abort the process."""
    for number, leaf in itertools.product(range(reader.num_row_groups), leaf_names):
        try:
            next(reader.iter_batches(0, [number], [leaf], use_threads=False), None)
        except OSError as error:
            if "decrypt" not in str(error).lower():
                raise
            raise InputError(
                f"{source.name}: column {leaf_names[leaf]!r} is encrypted. Decrypt the file, or use other columns."
            ) from None


def _check_dictionary_indices(table: pa.RecordBatch) -> pa.RecordBatch:
    """pyarrow does not bounds-check the dictionary indices of a corrupt page."""
    for column in table.columns:
        if pa.types.is_dictionary(column.type):
            pa.DictionaryArray.from_arrays(column.indices, column.dictionary, safe=True)
    return table


def _open_reader(source: Source, file: Any, **options: Any) -> Any:
    # pyarrow.parquet would import every cloud file system, and its ParquetFile adds nothing that is needed here.
    reader = _parquet.ParquetReader()
    if "metadata" not in options and file.size() > BUFFER_BYTES:
        options["metadata"] = _read_metadata(source)
    reader.open(
        file,
        buffer_size=REQUEST_BYTES if source.remote else BUFFER_BYTES,
        pre_buffer=False,
        page_checksum_verification=True,
        arrow_extensions_enabled=True,
        # The default, nanoseconds, overflows outside the years 1677 to 2262.
        coerce_int96_timestamp_unit="us",
        **options,
    )
    return reader


@functools.lru_cache(maxsize=2)
def _read_metadata(source: Source) -> Any:
    """Cached, since parsing the footer for each row group would take quadratic time."""
    with open_random_access(source) as file:
        return _open_reader(source, file, metadata=None).metadata


def _iter_leaf_names(name: str, data_type: pa.DataType) -> Iterator[str]:
    """For each column in the file, the dotted name that selects it."""
    data_type = getattr(data_type, "storage_type", data_type)
    if not data_type.num_fields:
        yield name
    for field in map(data_type.field, range(data_type.num_fields)):
        yield from _iter_leaf_names(f"{name}.{field.name}" if pa.types.is_struct(data_type) else name, field.type)


def _list_pages(file: Any, chunk: Any) -> list[Page]:
    size, stored_size = chunk.total_uncompressed_size, chunk.total_compressed_size
    if chunk.physical_type != "BYTE_ARRAY":
        # Fixed-width values have a known size, so the page headers need not be read.
        count = size // DEFAULT_PAGE_BYTES + 1
        return [Page(size // count, stored_size // count, max(chunk.num_values // count, 1))] * count
    return list(iter_pages(file, chunk))


def _make_page_size_error(group: RowGroup) -> LimitError:
    largest = max(page.size for column in group.leaves.values() for page in column)
    problem = (
        f"{group.job.source.name}, row group {group.number}: a page of {largest / MB:,.0f} MB has to be read whole"
    )
    return make_budget_error(group.job, group.overhead, problem, "write the file with smaller pages")
