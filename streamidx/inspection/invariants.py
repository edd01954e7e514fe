"""Consistency checks between the files of an index. They assume that the checksums are valid."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

import numpy as np

from streamidx.docstore.validation import check_equal, check_store
from streamidx.embeddings.vectors import check_vectors
from streamidx.indexer.source_registry import read_registry
from streamidx.kernels.jit import kernel
from streamidx.kernels.sparse import Sparse, get_entry_range
from streamidx.kernels.types import I64, U64, int64, uint64
from streamidx.options import MB
from streamidx.postings.encoding import encode_postings
from streamidx.postings.norms import compute_norms
from streamidx.postings.reader import ShardReader
from streamidx.reader.index_reader import IndexReader
from streamidx.reader.shard_stream import estimate_block_memory
from streamidx.storage.files import iter_file_refs
from streamidx.storage.manifest import MANIFEST, ShardRef
from streamidx.vocabulary.pruning import iter_kept_masks
from streamidx.weighting import compute_idfs

Check: TypeAlias = Callable[[], None]

# Enough for one decoded vocabulary file, or one block of long texts.
_MIN_CHECK_BYTES = 96 * MB
# Relative. Logarithms may differ in their last bit from one machine to another.
_WEIGHT_TOLERANCE = 1e-6


class InvariantChecker:
    """The checks of `iter_checks` may run in any order, on any thread. Call `check_totals` after all of them."""

    def __init__(self, reader: IndexReader) -> None:
        self._reader = reader
        file_sizes = (file.size for file in iter_file_refs(reader.manifest))
        self.bytes_per_check = max([_MIN_CHECK_BYTES, *file_sizes, *map(estimate_block_memory, reader.shards)])
        self._vocabulary_checksums: list[np.ndarray] = []
        self._shard_checksums: list[np.ndarray] = []

    def iter_checks(self) -> Iterator[Check]:
        reader, manifest = self._reader, self._reader.manifest
        yield self._check_vocabulary
        for shard, ref in zip(reader.shards, manifest.shards, strict=True):
            yield partial(self._check_shard, shard, ref)
        next_ids = [*(store.first_id for store in manifest.stores[1:]), manifest.next_id]
        for store, next_id in zip(manifest.stores, next_ids, strict=False):
            yield partial(check_store, reader.directory, store, reader.documents.fields, next_id)
            if store.vectors:
                yield partial(check_vectors, reader.directory, store.vectors, store.row_count)

    def check_totals(self) -> None:
        reader, check = self._reader, partial(check_equal, self._reader.path / MANIFEST)
        sources = read_registry(reader.directory, reader.manifest.sources)
        check("its stores and shards differ in rows", reader.documents.store_offsets[-1], reader.document_count)
        check("its sources and shards differ in rows", sum(source.rows for source in sources), reader.document_count)
        actual, expected = (
            sum(checksums, np.zeros(2, np.uint64)) for checksums in (self._vocabulary_checksums, self._shard_checksums)
        )
        check("the checksum of the vocabulary's statistics differs from that of the shards", actual, expected)

    def _check_vocabulary(self) -> None:
        import pyarrow.compute as pc

        reader, vocabulary, ref = self._reader, self._reader.vocabulary, self._reader.vocabulary.ref
        columns_path = reader.path / (ref.columns.name if ref.columns else MANIFEST)
        masks = iter_kept_masks(vocabulary.iter_statistics, reader.weighting, reader.document_count)
        last_term, first_id, column_count = None, 0, 0
        for part, (terms, df, counts), is_kept in zip(ref.parts, vocabulary.iter_terms(), masks, strict=False):
            check = partial(check_equal, reader.path / part.file.name)
            check("wrong term count", len(terms), part.term_count)
            check("wrong first term", part.first_term not in (None, terms[0].as_buffer().to_pybytes()), False)
            unsorted_count = pc.greater_equal(terms[:-1], terms[1:]).true_count
            check("terms out of order", unsorted_count + (last_term is not None and last_term >= terms[0].as_py()), 0)
            term_ids = np.arange(first_id, first_id + part.term_count)
            self._vocabulary_checksums.append(_compute_checksums(term_ids, df, counts))
            expected, kept_count = np.full(len(is_kept), -1), int(np.count_nonzero(is_kept))
            expected[is_kept] = np.arange(column_count, column_count + kept_count)
            check_equal(columns_path, "wrong column, or -1 if pruned", vocabulary.find_columns(term_ids), expected)
            last_term, first_id, column_count = terms[-1].as_py(), first_id + len(df), column_count + kept_count
        check_equal(reader.path / MANIFEST, "wrong column count", ref.column_count, column_count)

    def _check_shard(self, shard: ShardReader, ref: ShardRef) -> None:
        reader, postings = self._reader, ref.postings
        lists, lengths, term_ids = shard.read_postings()
        check, df = partial(check_equal, reader.path / postings.file.name), np.diff(lists.offsets)
        check("wrong row count", len(lengths), postings.row_count)
        check("wrong term count", lists.size, postings.term_count)
        check("wrong posting count", len(lists.counts), postings.posting_count)
        check("wrong total length", lengths.sum(), postings.total_length)
        check("wrong empty row count", np.sum(lengths == 0), postings.empty_row_count)
        totals, row_totals = np.empty(lists.size, np.int64), np.zeros(len(lengths) + 1, np.int64)
        descent_count, zero_count = _sum_postings(lists, totals, row_totals)
        check("postings out of order", descent_count, 0)
        check("postings with a count of 0", zero_count, 0)
        check("counts of rows that are out of range", row_totals[-1], 0)
        check("its counts do not add up to its row lengths", row_totals[:-1], lengths)

        check = partial(check_equal, reader.path / ref.weights.name)
        check("wrong term id count", len(term_ids), lists.size)
        check("term ids out of order", np.count_nonzero(term_ids[1:] <= term_ids[:-1]), 0)
        check("term ids out of range", np.count_nonzero(term_ids >= reader.vocabulary.term_count), 0)
        self._shard_checksums.append(_compute_checksums(term_ids, df, totals))
        # `check_totals` compares a single shard's df with the vocabulary's.
        index_df = df if len(reader.shards) == 1 else reader.vocabulary.read_unpruned_df(term_ids)
        idfs = compute_idfs(reader.scheme, reader.vocabulary.mask_pruned(term_ids, index_df))
        is_format1 = postings.file.format_version == 1
        encoded = encode_postings(lists, len(lengths)) if is_format1 else shard.view_postings()
        actual, (expected, nonzero_count) = shard.read_weights(), compute_norms(reader.scheme, encoded, lengths, idfs)
        check("wrong inverse norm", actual.inverse_norms, expected.inverse_norms, _WEIGHT_TOLERANCE)
        for actual_bounds, expected_bounds in zip(actual.bounds, expected.bounds, strict=True):
            check("wrong score bound", actual_bounds, expected_bounds, _WEIGHT_TOLERANCE)
        shard.release()
        check("wrong nonzero count", nonzero_count, ref.nonzero_count)
        if (stored_df := shard.read_df()) is not None:
            check("wrong df", stored_df, index_df)
        if ref.positions:
            del lists
            _check_positions(partial(check_equal, reader.path / ref.positions.file.name), shard, totals)


def _check_positions(check: Callable[..., None], shard: ShardReader, totals: I64) -> None:
    """`totals` are the sums of the posting lists' counts. Boosts, n-grams and bigrams are counted without positions."""
    assert shard.positions is not None
    spans, (lengths, invalid_block_count) = shard.read_spans(), shard.count_positions()
    check("wrong position count", spans.offsets[-1], shard.positions.position_count)
    check("spans out of order", np.count_nonzero(np.diff(spans.offsets) < 0), 0)
    check("wrong rows of spans", np.flatnonzero(np.bincount(spans.rows)), np.arange(shard.row_count))
    check("blocks of positions out of order or range", invalid_block_count, 0)
    check("terms with more positions than occurrences", np.count_nonzero(lengths > totals), 0)


@kernel
def _sum_postings(lists: Sparse, totals: I64, row_totals: I64) -> tuple[int, int]:
    """Sum the counts by list and by row, where the last item takes all rows that are out of range.

    Return the numbers of postings that do not follow the one before, and that have a count of 0.
    """
    descent_count = zero_count = 0
    for ordinal in range(len(totals)):
        total, previous_row = 0, -1
        for entry in get_entry_range(lists, ordinal):
            row, count = int64(lists.indices[entry]), int64(lists.counts[entry])
            row_totals[uint64(min(row, len(row_totals) - 1))] += count
            descent_count += row <= previous_row
            zero_count += count == 0
            total, previous_row = total + count, row
        totals[ordinal] = total
    return descent_count, zero_count


def _compute_checksums(term_ids: I64, df: I64, counts: I64) -> U64:
    """Return each statistic's dot product with hashed term ids, modulo 2**64. These add up across files."""
    return np.array(_sum_hashed(term_ids, df, counts), np.uint64)


@kernel
def _sum_hashed(term_ids: I64, df: I64, counts: I64) -> tuple[np.uint64, np.uint64]:
    df_sum = count_sum = uint64(0)
    for i in range(len(term_ids)):
        term_hash = uint64(term_ids[i] + 1) * uint64(0x9E3779B97F4A7C15)
        term_hash ^= term_hash >> uint64(32)
        df_sum, count_sum = df_sum + term_hash * uint64(df[i]), count_sum + term_hash * uint64(counts[i])
    return df_sum, count_sum
