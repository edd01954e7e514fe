"""Planning of how many rows of a row group to read per call: pyarrow limits rows, but the budget is in bytes."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import pyarrow as pa

from streamidx.kernels.sparse import sort_unique
from streamidx.kernels.types import F64
from streamidx.options import MB
from streamidx.sources.arrays import compute_row_sizes
from streamidx.sources.batch import ReadLimits
from streamidx.sources.parquet.pages import Page

# Reads aim below `batch_bytes`, since row sizes vary within a page.
BATCH_FILL_FRACTION = 0.9
# The assumed maximum prefix shared with the previous value, in DELTA_BYTE_ARRAY pages.
PREFIX_BYTES = 32 << 10
# A larger page takes many reads, in case a few adjacent rows make up most of it. Writers add up to 1,024 values before
# they check the page size, so that many reads take one row each.
HUGE_PAGE_BYTES = 32 * MB
HUGE_PAGE_READS = 1024

SizeCurve = tuple[F64, F64]  # row offsets, and the cumulative decoded bytes at each
DictionaryReader = Callable[[int, int], Iterator[pa.Array]]  # the first rows of a column, as dictionary arrays


def estimate_reader_memory(column: list[Page]) -> int:
    """Bytes that reading a column takes beside the batch."""
    largest = max((page.size for page in column), default=0)
    # A page is held as stored and uncompressed, in buffers that are copied when they grow.
    buffers = 3 * (largest + max((page.stored_size for page in column), default=0)) // 2
    # A dictionary is decoded as well, and copied twice more where it is measured.
    dictionary = _get_dictionary_page(column).size * (3 if _count_repeats(column) else 1)
    return buffers + dictionary + 2 * min(largest, HUGE_PAGE_BYTES)


def plan_batch_sizes(
    row_count: int, columns: Mapping[int, list[Page]], limits: ReadLimits, read_encoded: DictionaryReader
) -> list[int]:
    """Return row counts for successive reads that each decode to about the same size, at most one batch."""
    curves = [_estimate_curve(row_count, leaf, column, limits, read_encoded) for leaf, column in columns.items()]
    boundaries = sort_unique(np.concatenate([[0, row_count], *(boundaries for boundaries, _ in curves)]))
    sizes = np.diff(np.sum([np.interp(boundaries, *curve) for curve in curves], axis=0))
    if sizes.sum() <= limits.batch_bytes and row_count <= limits.batch_rows:
        return [row_count]
    batches = np.maximum(sizes / (BATCH_FILL_FRACTION * limits.batch_bytes), np.diff(boundaries) / limits.batch_rows)
    # Cap the number of reads, since a read takes at least one row.
    ends = np.append(0, np.minimum(batches, 2 * np.diff(boundaries)).cumsum())
    stops = np.interp(np.linspace(0, ends[-1], int(np.ceil(ends[-1])) + 1), ends, boundaries)
    return np.diff(sort_unique(stops.round().astype(np.int64))).tolist()


def _get_dictionary_page(column: list[Page]) -> Page:
    return next((page for page in column if page.is_dictionary), Page(0, 0, 0))


def _count_repeats(column: list[Page]) -> int:
    """Values that refer to a dictionary entry which another value has used."""
    return max(sum(page.values for page in column if page.uses_dictionary) - _get_dictionary_page(column).values, 0)


def _estimate_curve(
    row_count: int, leaf: int, column: list[Page], limits: ReadLimits, read_encoded: DictionaryReader
) -> SizeCurve:
    data = [page for page in column if not page.is_dictionary]
    # Only lists have more values than rows.
    rows_per_value = row_count / max(sum(page.values for page in data), 1)
    # Pages that use the dictionary come first. Writers fall back to plain encoding once it is too large.
    encoded_rows = round(sum(page.values for page in data if page.uses_dictionary) * rows_per_value)
    dictionary = _get_dictionary_page(column)
    max_bytes = dictionary.size * (_count_repeats(column) + 1)
    runs: list[tuple[float, int]] = [(encoded_rows, _estimate_bytes(dictionary._replace(size=max_bytes), limits))]
    if max_bytes - dictionary.size > limits.batch_bytes // 8:
        runs = [run for array in read_encoded(leaf, encoded_rows) for run in _measure_runs(array, limits)]
    runs += [(page.values * rows_per_value, _estimate_bytes(page, limits)) for page in data if not page.uses_dictionary]
    boundaries, sizes = np.cumsum([(0, 0), *runs], axis=0, dtype=np.float64).T
    return boundaries, sizes


def _estimate_bytes(page: Page, limits: ReadLimits) -> int:
    size = page.size + page.shares_prefixes * page.values * min(page.size, PREFIX_BYTES)
    return max(size, min(page.values, HUGE_PAGE_READS) * limits.batch_bytes) if page.size > HUGE_PAGE_BYTES else size


def _measure_runs(array: pa.Array, limits: ReadLimits) -> Iterator[tuple[int, int]]:
    """Return (row count, bytes) for runs of rows that are at most 1/16 of a batch, or a single row."""
    ends = np.append(0, compute_row_sizes(array).cumsum())
    crossings = np.flatnonzero(np.diff(ends * 16 // limits.batch_bytes))
    boundaries = sort_unique(np.concatenate([[0, len(array)], crossings, crossings + 1]))
    return zip(np.diff(boundaries).tolist(), np.diff(ends[boundaries]).tolist(), strict=True)
