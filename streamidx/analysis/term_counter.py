"""Counts batches of term ids into a sparse document-term matrix."""

from typing import NamedTuple

import numpy as np

from streamidx.analysis.buffer_pool import BufferPool
from streamidx.analysis.string_sort import compute_scratch_size, make_sort_buffers, sort_strings
from streamidx.analysis.term_hash_table import ROW_END, HashTableArrays, TermHashTable
from streamidx.kernels.intrinsics import prefetch, select
from streamidx.kernels.jit import kernel
from streamidx.kernels.sparse import Sparse
from streamidx.kernels.strings import Strings, allocate_strings, copy_bytes
from streamidx.kernels.types import I64, U32, U64, int64, uint64
from streamidx.lazy import pa

_ROWS, _ENTRIES, _TERMS = range(3)
# Terms between a prefetch and its use.
_PREFETCH_DISTANCE = 16


class TermCounts(NamedTuple):
    """A sparse count matrix of consecutive documents, row by row."""

    terms: Strings  # distinct, in code-point order, each in at least one row
    row_starts: I64  # row r has the entries from row_starts[r] up to row_starts[r + 1]
    entry_terms: U32  # positions in `terms`: distinct within a row, in any order
    entry_counts: U32
    # On request, for each position its term's position in `terms`, or GAP; and each row's first position, with the end.
    tokens: U32 | None = None
    token_offsets: I64 | None = None
    stems: "tuple[pa.Array, pa.Array] | None" = None  # from `Analyzer.count`: the stemmer's inputs and its outputs

    @property
    def rows(self) -> Sparse:
        return Sparse(self.row_starts, self.entry_terms, self.entry_counts)


class _CountBuffers(NamedTuple):
    row_starts: I64
    entries: U32  # interleaved pairs of term id and count
    last_entries: U32  # by term id: the 1-based index of its last entry, or 0


@kernel
def _count_batch(buffers: _CountBuffers, totals: I64, ids: U32, terms: int) -> int:
    """Add `ids` to the counts, and return the number of complete rows."""
    row_starts, entries, last_entries = buffers
    rows, size = totals[_ROWS], totals[_ENTRIES]
    for term in range(totals[_TERMS], terms):
        last_entries[uint64(term)] = 0
    row_starts[0] = 0
    row_start = row_starts[rows]
    for i in range(len(ids)):
        term_id = ids[i]
        prefetch(last_entries, ids[uint64(min(i + _PREFETCH_DISTANCE, len(ids) - 1))])
        if term_id == ROW_END:
            rows += 1
            row_starts[uint64(rows)] = row_start = size
            continue
        last_entry = int64(last_entries[term_id])
        is_new = last_entry <= row_start
        entries[uint64(2 * size)], entries[uint64(2 * size + 1)] = term_id, 0
        size += is_new
        entry = select(is_new, size, last_entry)
        last_entries[term_id] = entry
        entries[uint64(2 * entry - 1)] += 1
    totals[_ROWS], totals[_ENTRIES], totals[_TERMS] = rows, size, terms
    return rows


@kernel
def _write_counts(
    buffers: _CountBuffers,
    has_all_entries: bool,
    table: HashTableArrays,
    scratch: U64,
    scratch32: U32,
    output: Strings,
    entries: U32,
) -> int:
    """Write the used terms, sorted, to `output`, and term ranks then counts to `entries`. Return the term count."""
    offsets, data = output
    terms = len(offsets) - 1
    size, ranks = len(entries) // 2, buffers.last_entries
    if not has_all_entries:
        for term in range(terms):
            ranks[term] = 0
        for entry in range(size):
            ranks[buffers.entries[2 * entry]] = 1
    sorter, used_count = make_sort_buffers(scratch, scratch32, terms), int64(0)
    for term in range(terms):
        sorter.order[uint64(used_count)] = term
        used_count += ranks[term] != 0
    sort_strings(table.offsets, table.data, sorter, used_count)
    offsets[0] = filled = 0
    for rank in range(used_count):
        term = int64(sorter.order[rank])
        prefetch(table.offsets, sorter.order[min(rank + 2 * _PREFETCH_DISTANCE, used_count - 1)])
        prefetch(table.data, table.offsets[sorter.order[min(rank + _PREFETCH_DISTANCE, used_count - 1)]])
        start, end = table.offsets[uint64(term)], table.offsets[uint64(term + 1)]
        copy_bytes(table.data, start, end - start, data, filled)
        filled += end - start
        offsets[rank + 1], ranks[uint64(term)] = filled, rank
    for entry in range(size):
        term_rank, count = ranks[buffers.entries[2 * entry]], buffers.entries[2 * entry + 1]
        entries[entry], entries[uint64(size + entry)] = term_rank, count
    return used_count


class TermCounter:
    """Reserves memory as it counts, so that `finish` can return the first `rows` rows even when the pool is full."""

    def __init__(self, pool: BufferPool, terms: TermHashTable) -> None:
        self._pool, self._terms = pool, terms
        self._totals = np.zeros(3, np.int64)
        self._buffers = _CountBuffers(np.zeros(1, np.int64), np.empty(0, np.uint32), np.empty(0, np.uint32))
        self._scratch = pool.get_array("sorting", np.uint64, compute_scratch_size(0))
        self._scratch32 = self._scratch.view(np.uint32)
        self.clear()

    def clear(self) -> None:
        self._totals.fill(0)
        self.rows = self.entries = self.result_bytes = self._term_count = self._term_bytes = 0

    def add(self, ids: U32) -> None:
        pool, terms = self._pool, len(self._terms)
        row_starts, entries, last_entries = self._buffers
        if len(row_starts) <= self.rows + len(ids):
            row_starts = pool.get_array("row starts", np.int64, self.rows + len(ids) + 1, self.rows + 1)
            self._buffers = self._buffers._replace(row_starts=row_starts)
        if len(entries) < 2 * (self.entries + len(ids)):
            entries = pool.get_array("entries", np.uint32, 2 * (self.entries + len(ids)), 2 * self.entries)
            self._buffers = self._buffers._replace(entries=entries)
        if len(last_entries) < terms:
            last_entries = pool.get_array("last entries", np.uint32, terms, len(last_entries))
            self._buffers = self._buffers._replace(last_entries=last_entries)
        rows = _count_batch(self._buffers, self._totals, ids, terms)
        self.entries = self._totals.item(_ENTRIES)
        if rows > self.rows:
            if len(self._scratch) < compute_scratch_size(terms):
                self._scratch = pool.get_array("sorting", np.uint64, compute_scratch_size(terms))
                self._scratch32 = self._scratch.view(np.uint32)
            term_bytes = self._terms.total_bytes
            result_bytes = 8 * (rows + self.entries + terms) + term_bytes
            pool.reserve("counts", result_bytes)
            self.rows, self.result_bytes, self._term_count, self._term_bytes = rows, result_bytes, terms, term_bytes

    @property
    def ranks(self) -> U32:
        """After `finish`, each term id's position among the sorted terms."""
        return self._buffers.last_entries

    def count_rows_within(self, entries: int) -> int:
        return int(np.searchsorted(self._buffers.row_starts[: self.rows + 1], entries, "right")) - 1

    def finish(self, rows: int) -> TermCounts:
        row_starts = self._buffers.row_starts[: rows + 1].copy()
        size, terms = row_starts.item(rows), allocate_strings(self._term_count, self._term_bytes)
        entries = np.empty(2 * size, np.uint32)
        has_all_entries = size == self.entries
        used_count = _write_counts(
            self._buffers, has_all_entries, self._terms.table, self._scratch, self._scratch32, terms, entries
        )
        self._pool.reserve("counts", 0)
        return TermCounts(
            Strings(terms.offsets[: used_count + 1], terms.data), row_starts, entries[:size], entries[size:]
        )
