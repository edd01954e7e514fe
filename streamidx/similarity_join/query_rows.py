"""Reads a range of rows, of the index or of an external table, as queries."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from streamidx.iteration import group_by_size
from streamidx.kernels.jit import inline, kernel
from streamidx.kernels.sparse import (
    Sparse,
    compute_offsets,
    concatenate_ranges,
    get_entry_range,
    remap_indices,
    transpose,
)
from streamidx.kernels.strings import Strings, strings_from_arrow
from streamidx.kernels.types import I64, int64, uint64
from streamidx.postings.inverted import InvertedRows, select_rows
from streamidx.postings.reader import ShardReader
from streamidx.reader.index_reader import IndexReader
from streamidx.search.queries import QueryBatch, make_query_batch
from streamidx.search.scorer import Scorer
from streamidx.storage.directory import Directory
from streamidx.storage.files import FileRef, Record
from streamidx.storage.manifest import PostingsRef, VocabularyRef
from streamidx.vocabulary.reader import Vocabulary
from streamidx.vocabulary.runs import Run
from streamidx.weighting import BINARY, compute_idfs

# Query terms per batch, and the peak bytes per term while the batch is searched.
_BATCH_TERMS, _BYTES_PER_TERM = 1 << 17, 160
_MULTIPLIER = uint64(0x9E3779B97F4A7C15)


class QueryRows(NamedTuple):
    """Counts of the terms with a nonzero weight. A row's indices are sorted, and point into `term_ids` and `df`."""

    rows: Sparse
    term_ids: I64
    df: I64

    def iter_batches(self, selection: I64, max_rows: int) -> Iterator[I64]:
        """Split `selection` into batches of at most `max_rows` rows and _BATCH_TERMS terms."""
        batches = group_by_size(selection.tolist(), np.diff(self.rows.offsets).item, _BATCH_TERMS, max_rows)
        return map(np.array, batches)

    def make_queries(self, scorer: Scorer, selection: I64) -> QueryBatch:
        starts, stops = self.rows.offsets[selection], self.rows.offsets[selection + 1]
        offsets, entries = compute_offsets(stops - starts), concatenate_ranges(starts, stops)
        indices, is_used = self.rows.indices[entries], np.zeros(len(self.df), bool)
        is_used[indices] = True
        rows = Sparse(offsets, is_used.cumsum(dtype=np.uint32)[indices] - np.uint32(1), self.rows.counts[entries])
        return make_query_batch(scorer, rows, self.term_ids[is_used], self.df[is_used])

    def find_originals(self) -> I64:
        """Return, for each row, the first row with the same counts. An empty row maps to itself."""
        originals = np.arange(self.rows.size)
        _find_originals(self.rows, np.full(2 << self.rows.size.bit_length(), -1, np.int64), originals)
        return originals


class RowRange(Record, frozen=True):
    """Rows `start` up to `stop` of one postings file."""

    postings: PostingsRef
    terms: FileRef | Run  # the weights of a shard of the index, or an external chunk's run in the scratch directory
    row_offset: int  # the global row of the file's row 0
    start: int
    stop: int

    @property
    def first_row(self) -> int:
        return self.row_offset + self.start

    @property
    def is_indexed(self) -> bool:
        return isinstance(self.terms, FileRef)

    @property
    def memory(self) -> int:
        """The peak bytes of reading the rows and searching for them."""
        postings = self.postings
        read_bytes = 20 * postings.posting_count + 64 * postings.term_count
        return read_bytes + _BYTES_PER_TERM * max(
            min(_BATCH_TERMS, postings.posting_count), postings.posting_count // postings.row_count
        )

    def split(self, target_postings: int) -> list["RowRange"]:
        """Split the whole file into equal ranges of about `target_postings` postings."""
        rows = self.postings.row_count
        step = math.ceil(rows / max(1, math.ceil(self.postings.posting_count / target_postings)))
        return [
            RowRange(self.postings, self.terms, self.row_offset, i, min(i + step, rows)) for i in range(0, rows, step)
        ]

    def get_shard(self, reader: IndexReader, directory: Directory) -> ShardReader:
        if self.is_indexed:
            return reader.shards[reader.find_shard(self.row_offset)]
        return ShardReader(directory, self.postings)

    def read(self, reader: IndexReader, directory: Directory, scorer: Scorer) -> QueryRows:
        shard = self.get_shard(reader, directory)
        lists, lengths, term_ids = shard.read_postings()
        if self.stop - self.start < len(lengths):
            is_selected = np.zeros(len(lengths), bool)
            is_selected[self.start : self.stop] = True
            lists, lengths, term_ids = select_rows(InvertedRows(lists, lengths, term_ids), is_selected)
        rows = transpose(lists, len(lengths))
        del lists
        vocabulary = reader.vocabulary
        if isinstance(self.terms, FileRef):
            df = vocabulary.read_df(term_ids)
        else:
            terms = Vocabulary(VocabularyRef(self.terms, None, 0), directory).read_terms(term_ids)
            term_ids, df = _find_terms(vocabulary, strings_from_arrow(terms))
        if not (has_weight := compute_idfs(scorer.scheme, df) > 0).all():
            rows = remap_indices(rows, np.where(has_weight, np.arange(len(df)), -1))
        if scorer.scheme.tf == BINARY:
            rows.counts.fill(1)  # so that documents with the same weights are detected as duplicates
        return QueryRows(rows, term_ids, df)


def _find_terms(vocabulary: Vocabulary, terms: Strings) -> tuple[I64, I64]:
    """Return term ids and df. An unknown term gets the id -1 and a df of 1, so it counts in a query's norm."""
    term_ids, _, df = vocabulary.scan_find(terms)
    df[term_ids < 0] = 1
    return term_ids, df


@kernel
def _find_originals(rows: Sparse, slots: I64, originals: I64) -> None:
    for row in range(len(originals)):
        if rows.offsets[row] == rows.offsets[row + 1]:
            continue
        row_hash = uint64(0)
        for entry in get_entry_range(rows, row):
            row_hash = (row_hash + (uint64(rows.counts[entry]) << uint64(32) | rows.indices[entry])) * _MULTIPLIER
            row_hash ^= row_hash >> uint64(32)
        slot = int64(row_hash >> uint64(32)) & (len(slots) - 1)
        while slots[slot] >= 0 and not _are_equal(rows, slots[slot], row):
            slot = (slot + 1) & (len(slots) - 1)
        if slots[slot] < 0:
            slots[slot] = row
        originals[row] = slots[slot]


@inline
def _are_equal(rows: Sparse, left: int, right: int) -> bool:
    left_start, right_start, size = rows.offsets[left], rows.offsets[right], rows.offsets[left + 1] - rows.offsets[left]
    if rows.offsets[right + 1] - right_start != size:
        return False
    for i in range(size):
        if (
            rows.indices[left_start + i] != rows.indices[right_start + i]
            or rows.counts[left_start + i] != rows.counts[right_start + i]
        ):
            return False
    return True
