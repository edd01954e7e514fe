"""Coalescing of small batches, so that many small files or row groups do not make many small shards."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa

from streamidx.sources.batch import Batch, ReadLimits, Span, sum_read_counts
from streamidx.sources.records import Records, split_records

SizedBatch = tuple[Batch, int]  # with its bytes


def iter_batches(stream: Iterable[Records], limits: ReadLimits, fill_batches: bool = False) -> Iterator[Batch]:
    """Yield batches within `limits`, each one range of a source or several whole sources. Unless `fill_batches` is set,
    a batch is yielded once it is over half full, which saves a copy."""
    flush_fraction = 1 if fill_batches else 0.5
    contiguous = _coalesce(
        itertools.chain.from_iterable(map(split_records, stream)), limits, flush_fraction, _are_adjacent
    )
    return (batch for batch, _ in _coalesce(contiguous, limits, flush_fraction, _are_whole))


def _are_adjacent(before: Span, after: Span) -> bool:
    return (before.source, before.stop) == (after.source, after.start)


def _are_whole(*spans: Span) -> bool:
    return all(span.start == 0 and span.last for span in spans)


def _coalesce(
    parts: Iterable[SizedBatch], limits: ReadLimits, flush_fraction: float, can_merge: Callable[[Span, Span], bool]
) -> Iterator[SizedBatch]:
    pending: list[Batch] = []
    schemas: set[object] = set()
    row_count = size = 0
    for batch, batch_size in parts:
        span, record_count = batch.spans[0], batch.record_count
        types = tuple(array.type for array in batch.fields.values())
        schema = {(batch.ids is None, types, batch.columns.text, batch.has_whole_files)} if record_count else set()
        fits = row_count + record_count <= limits.batch_rows and size + batch_size <= limits.batch_bytes
        if pending and not (fits and len(schemas | schema) <= 1 and can_merge(pending[-1].spans[0], span)):
            yield _concatenate_batches(pending), size
            schemas, row_count, size = set(), 0, 0
        pending.append(batch)
        schemas, row_count, size = schemas | schema, row_count + record_count, size + batch_size
        if max(row_count / limits.batch_rows, size / limits.batch_bytes) > flush_fraction:
            yield _concatenate_batches(pending), size
            schemas, row_count, size = set(), 0, 0
    if pending:
        yield _concatenate_batches(pending), size


def _concatenate_batches(pending: list[Batch]) -> Batch:
    """Clears `pending`, so that the parts are freed while the result is in use."""
    parts = pending.copy()
    pending.clear()
    if len(parts) == 1:
        return parts[0]
    spans: list[Span] = []
    for span in itertools.chain.from_iterable(part.spans for part in parts):
        if spans and _are_adjacent(spans[-1], span):
            head = spans.pop()
            span = span._replace(start=head.start, records=head.records + span.records, rows=head.rows + span.rows)
        spans.append(span)
    record_offsets = itertools.accumulate((part.record_count for part in parts), initial=0)
    nonempty_parts = [part for part in parts if part.record_count] or parts[:1]
    column_lengths = [part.column_lengths for part in nonempty_parts if part.column_lengths is not None]
    unused = dict.fromkeys(name for part in nonempty_parts for name in part.columns.unused)
    return Batch(
        tuple(spans),
        _concatenate_strings([part.texts for part in nonempty_parts]),
        None if nonempty_parts[0].ids is None else _concatenate_strings([part.ids for part in nonempty_parts]),
        {name: pa.concat_arrays([part.fields[name] for part in nonempty_parts]) for name in nonempty_parts[0].fields},
        np.concatenate([part.record_numbers + first for part, first in zip(parts, record_offsets, strict=False)]),
        tuple(skipped for part in parts for skipped in part.skipped),
        nonempty_parts[0].columns._replace(unused=tuple(unused)),
        sum(part.source_bytes for part in parts),
        np.concatenate(column_lengths) if column_lengths else None,
        sum_read_counts(part.counts for part in parts),
        nonempty_parts[0].has_whole_files,
    )


def _concatenate_strings(strings: list[pa.Array]) -> pa.Array:
    is_mixed = any(array.type != strings[0].type for array in strings)
    return pa.concat_arrays([array.cast(pa.large_string()) for array in strings] if is_mixed else strings)
