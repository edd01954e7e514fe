"""ShardReader: decodes a shard's posting lists. It verifies what it reads, and releases the pages afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from streamidx.concurrency import cached_property
from streamidx.kernels.record_table import RecordTable
from streamidx.kernels.sparse import Sparse, transpose
from streamidx.kernels.types import I64, U32
from streamidx.postings import decoding, format1
from streamidx.postings import term_ids as term_id_coding
from streamidx.postings.encoding import MAX_ROWS, Postings, view_postings
from streamidx.postings.gamma import decode_gamma, verify_blocks
from streamidx.postings.inverted import InvertedRows, take_row
from streamidx.postings.lists import ShardView, look_up_terms, make_shard_view
from streamidx.postings.positions import (
    PositionCounts,
    PositionsView,
    count_positions,
    decode_tokens,
    make_positions_view,
    read_spans,
)
from streamidx.postings.row_lengths import decode_lengths, read_length
from streamidx.postings.tokens import TextSpans, TokenSequence
from streamidx.postings.weights import Weights, view_df, view_weights
from streamidx.storage.directory import Directory
from streamidx.storage.files import FileRef, iter_file_refs
from streamidx.storage.manifest import PositionsRef, PostingsRef


class ForwardRows(NamedTuple):
    """Consecutive rows, document-major."""

    rows: Sparse  # a row's indices are sorted, and point into `term_ids`
    lengths: I64
    term_ids: I64


class ShardReader:
    """Also reads a newly inverted chunk, which has no weights file: there, list i belongs to term i of its run."""

    def __init__(
        self,
        directory: Directory,
        postings: PostingsRef,
        weights: FileRef | None = None,
        first_row: int = 0,
        positions: PositionsRef | None = None,
    ) -> None:
        self._directory, self._weights = directory, weights
        self.postings, self.first_row, self.row_count = postings, first_row, postings.row_count
        self.positions = positions
        self._retained_postings: InvertedRows | None = None
        self._files = [postings.file, *([weights] if weights else [])]
        # Modules with the same functions for each format.
        self._lists = format1 if postings.file.format_version == 1 else decoding
        self._term_ids = format1 if weights and weights.format_version == 1 else term_id_coding

    @property
    def size(self) -> int:
        """The bytes that a search may touch."""
        return sum(file.size for file in self._files)

    def read_lengths(self) -> I64:
        """Return each row's token count, before pruning."""
        with self._directory.scan(self.postings.file) as file:
            return decode_lengths(file)

    def read_length(self, row: int) -> int:
        return read_length(self._directory.open(self.postings.file), row)

    def read_term_ids(self) -> I64:
        """Return the term id of each posting list, ascending."""
        if self._weights is None:
            return np.arange(self.postings.term_count)
        with self._directory.scan(self._weights) as file:
            return self._term_ids.decode_term_ids(file)

    def read_df(self) -> I64 | None:
        """Return the df in the whole index of each list's term, pruned or not, if the shard stores it."""
        if self._weights is None or self._weights.format_version == 1:
            return None
        with self._directory.scan(self._weights) as file:
            codes = view_df(file)
            verify_blocks(file, codes, 0, len(codes.bit_offsets) - 1)
            return decode_gamma(codes)

    def read_spans(self) -> TextSpans:
        assert self.positions is not None
        with self._directory.scan(self.positions.file) as file:
            return read_spans(file, self.positions.column_names)

    def read_tokens(self, term_ids: I64 | None = None) -> TokenSequence:
        """Decode the positions into the shard's token sequence. `term_ids` are as for `read_postings`."""
        assert self.positions is not None
        with self._directory.scan(self.positions.file) as file:
            tokens = decode_tokens(file, self.positions.position_count, self.postings.term_count)
        return TokenSequence(tokens, self.read_spans(), self.read_term_ids() if term_ids is None else term_ids)

    def count_positions(self) -> PositionCounts:
        assert self.positions is not None
        with self._directory.scan(self.positions.file) as file:
            return count_positions(file, self.positions.position_count, self.postings.term_count)

    def read_postings(self, term_ids: I64 | None = None) -> InvertedRows:
        """Decode every posting list. `term_ids`, if given, label the lists in place of the stored ones."""
        if term_ids is None and (retained := self._retained_postings):
            return retained
        with self._directory.scan(self.postings.file) as file:
            lists, lengths = (
                self._lists.decode_postings(file, self.postings, 0, self.postings.term_count),
                decode_lengths(file),
            )
        return InvertedRows(lists, lengths, self.read_term_ids() if term_ids is None else term_ids)

    @contextmanager
    def retain_postings(self) -> Iterator[None]:
        """Decode the posting lists once for the reads within, which must not change them.

        A thread that leaves first only makes the others decode again.
        """
        self._retained_postings = self.read_postings()
        try:
            yield
        finally:
            self._retained_postings = None

    def read_rows(self) -> ForwardRows:
        lists, lengths, term_ids = self.read_postings()
        return ForwardRows(transpose(lists, self.row_count), lengths, term_ids)

    def read_term_range(self, start_id: int, stop_id: int) -> InvertedRows:
        """Decode only the posting lists of the terms from `start_id` up to `stop_id`."""
        assert self._weights is not None
        with self._directory.scan(self._weights) as weights, self._directory.scan(self.postings.file) as file:
            start, stop = (self._term_ids.count_lists_before(weights, bound) for bound in (start_id, stop_id))
            term_ids = self._term_ids.take_term_ids(weights, np.arange(start, stop))
            return InvertedRows(
                self._lists.decode_postings(file, self.postings, start, stop), decode_lengths(file), term_ids
            )

    def read_row_terms(self, row: int) -> tuple[I64, U32]:
        """Return the sorted term ids of one row, pruned ones included, and their counts."""
        assert self._weights is not None
        if retained := self._retained_postings:
            return take_row(retained, row)
        ordinals, counts = self._lists.find_lists_with_row(self._directory.open(self.postings.file), self.postings, row)
        term_ids = self._term_ids.take_term_ids(self._directory.open(self._weights), ordinals)
        return term_ids, self.read_counts(term_ids, np.array([row], np.uint32)).ravel() if counts is None else counts

    def read_counts(self, term_ids: I64, rows: U32) -> U32:
        """Return a matrix of terms by rows with the count of each term in each row."""
        counts = np.zeros((len(term_ids), len(rows)), np.uint32)
        look_up_terms(self.view_table, term_ids, rows, np.empty(MAX_ROWS, np.uint32), counts.ravel())
        return counts

    def read_weights(self) -> Weights:
        assert self._weights is not None
        file = self._directory.open(self._weights)
        file.read_bytes()
        return view_weights(file)

    def view_postings(self) -> Postings:
        """Return the encoded lists of a file of the current format, without verifying them."""
        return view_postings(self._directory.open(self.postings.file))

    def prefetch_footers(self) -> None:
        """Start reading what `view` needs. Call it on every shard first, so that their reads overlap."""
        for file in self._files:
            self._directory.prefetch_footer(file)

    def prefetch_positions_footer(self) -> None:
        """The same for `positions_view`."""
        if self.positions:
            self._directory.prefetch_footer(self.positions.file)

    @cached_property
    def view(self) -> ShardView:
        """A record for a RecordTable, for the kernel functions of `postings.lists`."""
        assert self._weights is not None
        postings, weights = map(self._directory.open, self._files)
        return make_shard_view(postings, weights, self.first_row, self.row_count)

    @cached_property
    def view_table(self) -> I64:
        """`view` as a table of one record."""
        return RecordTable([self.view]).table

    @cached_property
    def positions_view(self) -> PositionsView:
        """The mapped positions, for the kernel functions of `postings.positions`."""
        assert self.positions is not None
        return make_positions_view(self._directory.open(self.positions.file))

    def release(self) -> None:
        """Release the pages that kernels have touched through the views."""
        for file in iter_file_refs([self._files, self.positions]):
            self._directory.open(file).release()
