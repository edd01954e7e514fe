"""The terms that distinguish each group of documents from the others.

A term's score in a group is ln((count + 1) / (expected + 1)), where `expected` is its count if the group used it at the
rate of all the other documents. That is the ratio of the two rates, smoothed towards 1 for small counts. A
significance test would favor "the" and "you" instead, whose slight differences rest on huge counts.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamidx.docstore.fields import get_hashable_type, to_group_keys
from streamidx.errors import LimitError, OptionError
from streamidx.execution.memory import format_memory_flag
from streamidx.execution.progress import ProgressUpdate
from streamidx.kernels.jit import kernel
from streamidx.kernels.sparse import Sparse, compute_offsets, get_entry_range
from streamidx.kernels.types import F32, I64, U32, int64
from streamidx.option_parsers import format_value, is_collection
from streamidx.options import MB
from streamidx.postings.inverted import concatenate_rows
from streamidx.reader.shard_stream import ShardStream
from streamidx.search.collector import Collector, insert_top_k, make_key, split_keys
from streamidx.search.conditions import find_kept_column
from streamidx.vocabulary.reader import Vocabulary

# Postings per term range, over all shards, and the peak bytes per posting, reached when every list is short.
_RANGE_POSTINGS, _BYTES_PER_POSTING = 1 << 19, 80
# Working memory per group, and per keyword until the result table is built.
_BYTES_PER_GROUP, _BYTES_PER_KEYWORD = 128, 100
_READING_BYTES = 32 * MB


class _Groups(NamedTuple):
    row_groups: U32
    lengths: I64  # each group's token count, before pruning
    total_length: int
    # Scratch space for one term:
    counts: I64  # by group; all 0 between terms
    touched: U32  # the groups whose count is not 0


class GroupKeywords(NamedTuple):
    """The result, with the values of variable length not yet looked up."""

    vocabulary: Vocabulary
    values: pa.Array  # by group
    sizes: I64  # by group
    # By keyword:
    groups: I64
    ranks: I64
    term_ids: I64
    scores: F32

    @property
    def nbytes(self) -> int:
        """The bytes held, with those of `measure_rows`."""
        return self.values.nbytes + self.sizes.nbytes + 8 * self.groups.nbytes

    def measure_rows(self) -> I64:
        """Return the bytes of each keyword's term and group."""
        data_type, lengths = self.values.type, self.vocabulary.read_term_lengths(self.term_ids)
        if data_type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
            return lengths + pc.binary_length(self.values).fill_null(0).to_numpy()[self.groups]
        return lengths + self.values.nbytes // len(self.values)

    def read_batch(self, rows: slice) -> pa.RecordBatch:
        groups = self.groups[rows]
        return pa.record_batch(
            {
                "group": self.values.take(groups),
                "documents": self.sizes[groups],
                "rank": self.ranks[rows],
                "term": self.vocabulary.read_terms(self.term_ids[rows]),
                "score": self.scores[rows],
            }
        )

    def to_table(self, stream: ShardStream) -> pa.Table:
        # Terms are read in term order, concatenated, and then reordered.
        stream.check_available(self.nbytes + 3 * int(self.measure_rows().sum()))
        return pa.table(self.read_batch(slice(None)))


def parse_labels(labels: Any, row_count: int) -> pa.Array:
    """Convert a list, an array or a series with a label for each row. NaN is null."""
    expected = f"--by takes the name of one kept column, or a label for each of the {row_count:,} rows"
    if not is_collection(labels) or isinstance(labels, Mapping | Set) or getattr(labels, "ndim", 1) != 1:
        raise OptionError(f"{expected}, not {format_value(labels)}.")
    try:
        labels = labels.to_arrow() if hasattr(labels, "to_arrow") else labels
        array = labels if isinstance(labels, pa.Array | pa.ChunkedArray) else pa.array(labels, from_pandas=True)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise OptionError(f"{expected}, all of one type: {error}.") from None
    if len(array) != row_count:
        raise OptionError(f"{expected}, and got {len(array):,} labels.")
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def compute_group_keywords(stream: ShardStream, by: str | pa.Array, k: int) -> GroupKeywords:
    """Return the top `k` terms for each value of a kept column, or each label. The largest group is first."""
    reader, vocabulary = stream.reader, stream.reader.vocabulary
    k = max(1, min(k, stream.shape[1]))
    # Each range has every document's length, and a single term's list may hold every document.
    range_bytes = _BYTES_PER_POSTING * _RANGE_POSTINGS + 32 * reader.document_count
    available_bytes = stream.available_bytes - _READING_BYTES - 4 * reader.document_count - range_bytes
    if isinstance(by, str):
        field = find_kept_column(by, reader.documents.fields, "--by")
        read_cells = functools.partial(reader.documents.read_field, field)
    else:
        field, read_cells = pa.field("labels", by.type), by.take
    values, row_groups, available_bytes = _read_groups(stream, field, read_cells, k, available_bytes)
    sizes, lengths = _measure_groups(stream, row_groups, len(values))
    groups = _Groups(row_groups, lengths, int(lengths.sum()), np.zeros_like(lengths), np.empty(len(values), np.uint32))
    collector = Collector(k, 0.0, np.zeros(len(values) * k, np.uint64), np.zeros(len(values), np.int64))

    def read_range(bounds: tuple[int, int]) -> tuple[Sparse, I64, I64]:
        lists, _, term_ids = concatenate_rows([shard.read_term_range(*bounds) for shard in stream.shards])
        return lists, term_ids, vocabulary.find_columns(term_ids)

    posting_count = sum(shard.postings.posting_count for shard in stream.shards)
    done, max_in_flight = 0, min(1 + available_bytes // range_bytes, stream.workers + 1)
    for lists, term_ids, columns in stream.map_in_order(read_range, _iter_term_ranges(vocabulary), max_in_flight):
        _score_terms(lists, term_ids, columns, groups, collector)
        done += len(lists.counts)
        stream.progress(ProgressUpdate("Comparing groups", done, posting_count, "postings"))
        del lists

    order = np.argsort(-sizes, kind="stable")
    keys = np.sort(collector.keys.reshape(-1, k)[order])[:, ::-1]
    group_ids, ranks = keys.nonzero()
    term_ids, scores = split_keys(keys[group_ids, ranks])
    return GroupKeywords(vocabulary, values, sizes, order[group_ids], ranks + 1, term_ids, scores)


def _read_groups(
    stream: ShardStream, field: pa.Field, read_cells: Callable[[I64], pa.Array], k: int, available_bytes: int
) -> tuple[pa.Array, U32, int]:
    """Return a column's distinct values in order of appearance, each row's group, and the bytes still available."""
    data_type = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if pa.types.is_nested(hashable_type := get_hashable_type(data_type)):
        raise OptionError(f"--by needs one plain value for each document, and {field.name!r} holds {data_type}.")
    values, row_groups, used_bytes = pa.nulls(0, hashable_type), np.empty(stream.shape[0], np.uint32), 0
    # Each store's distinct values wait until they match `values` in size, so that merging takes amortized linear time.
    pending: list[pa.Array] = []
    pending_count = pending_bytes = first_pending_row = 0
    for rows in stream.reader.documents.iter_store_rows():
        cells = to_group_keys(read_cells(rows), hashable_type)
        pending.append(distinct := cells.unique())
        row_groups[rows] = pc.index_in(cells, distinct).to_numpy() + pending_count
        pending_count, pending_bytes = pending_count + len(distinct), pending_bytes + distinct.nbytes
        stop = int(rows[-1]) + 1
        if pending_count < len(values) and pending_bytes < values.nbytes and stop < stream.shape[0]:
            continue
        pending_values = pa.concat_arrays(pending)
        values = pa.concat_arrays([values, pending_values]).unique()
        pending_rows = row_groups[first_pending_row:stop]
        pending_rows[:] = pc.index_in(pending_values, values).to_numpy()[pending_rows]
        pending, pending_count, pending_bytes, first_pending_row = [], 0, 0, stop
        used_bytes = (3 + k) * values.nbytes + len(values) * (_BYTES_PER_GROUP + k * _BYTES_PER_KEYWORD)
        if used_bytes > available_bytes:
            required_bytes = stream.available_bytes - available_bytes + used_bytes * stream.shape[0] // stop
            raise LimitError(
                f"--by {field.name!r} makes {len(values):,} groups or more. "
                f"Lower -k, or pass {format_memory_flag(required_bytes)}."
            )
    if len(values) < 2:
        raise OptionError(f"--by {field.name!r} makes fewer than two groups, so there is nothing to compare.")
    return values.cast(data_type), row_groups, available_bytes - used_bytes


def _measure_groups(stream: ShardStream, row_groups: U32, group_count: int) -> tuple[I64, I64]:
    """Return each group's document count and token count."""
    sizes, lengths = np.zeros((2, group_count), np.int64)
    for shard in stream.shards:
        group_ids = row_groups[shard.first_row : shard.first_row + shard.row_count]
        np.add.at(sizes, group_ids, 1)
        np.add.at(lengths, group_ids, shard.read_lengths())
    return sizes, lengths


def _iter_term_ranges(vocabulary: Vocabulary) -> Iterator[tuple[int, int]]:
    first_id = 0
    for df, _ in vocabulary.iter_statistics():
        offsets = compute_offsets(df)[:-1]
        range_starts = (np.flatnonzero(np.diff(offsets // _RANGE_POSTINGS, prepend=-1)) + first_id).tolist()
        del offsets
        first_id += len(df)
        yield from zip(range_starts, [*range_starts[1:], first_id], strict=True)


@kernel
def _score_terms(lists: Sparse, term_ids: I64, columns: I64, groups: _Groups, collector: Collector) -> None:
    for term in range(len(term_ids)):
        if columns[term] < 0:
            continue
        total = touched_count = 0
        for posting in get_entry_range(lists, term):
            group = groups.row_groups[lists.indices[posting]]
            if groups.counts[group] == 0:
                groups.touched[touched_count] = group
                touched_count += 1
            groups.counts[group] += lists.counts[posting]
            total += lists.counts[posting]
        for group in groups.touched[:touched_count]:
            count, length = groups.counts[group], groups.lengths[group]
            groups.counts[group] = 0
            expected = float(total - count) * length / max(groups.total_length - length, 1)
            if count > expected:
                score = np.float32(math.log((count + 1) / (expected + 1)))
                insert_top_k(collector, int64(group), make_key(score, term_ids[term]))
