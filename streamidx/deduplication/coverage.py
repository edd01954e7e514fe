"""A hash table of a test set's n-grams, and the scan of a shard that finds them and each test row's best document.

A document's coverage of a test row is measured only for the rows that have one of the n-grams found in it. Boilerplate
would make that every row for every document. So the rows of *common* n-grams are measured only for the first document
with each set of those: a later one with the same set can do better only through a rarer n-gram.
"""

from typing import NamedTuple

import numpy as np

from streamidx.deduplication.ngrams import (
    SPAN_END,
    Ngrams,
    RowTokens,
    allocate_ngrams,
    hash_ngrams,
    have_equal_tokens,
    measure_longest_row,
)
from streamidx.kernels.intrinsics import prefetch
from streamidx.kernels.jit import inline, kernel, subroutine
from streamidx.kernels.sparse import compute_offsets
from streamidx.kernels.types import I32, I64, U8, U32, U64, Bools, int64, uint64

# Occurrences in the test set above which an n-gram is common.
_COMMON_OCCURRENCES = 16
# Most n-grams of a document are in no test row. A filter of this many bits per n-gram rejects them within the cache.
_FILTER_BITS_PER_NGRAM = 16
_PREFETCH_DISTANCE = 8
LENGTH_BITS = 8


class NgramTable(NamedTuple):
    """An n-gram's id is the position of its first occurrence in `tokens`."""

    offsets: I64  # with `tokens`, the test rows as RowTokens
    tokens: U32
    ids: I32  # by position: the n-gram that starts there, or -1
    lengths: U8  # by position: that n-gram's length
    slots: U64  # 32 bits of an n-gram's hash above its id plus 1, or 0
    hash_filter: U8
    occurrence_offsets: U32  # by id, into `occurrence_rows`
    occurrence_rows: U32
    distinct_lengths: I64


class ScanResult(NamedTuple):
    last_documents: I32  # by n-gram id: the last row of the shard that has it, or -1
    best_counts: I64  # by test row: the most of its tokens that one document covers
    best_documents: I64
    # The first occurrence of each found n-gram in each document, as `position in the shard << LENGTH_BITS | length`.
    occurrences: I64


class _ScanScratch(NamedTuple):
    ngrams: Ngrams
    found: I64  # the distinct n-grams of the current document
    measured: I64  # by test row: the last document that it was measured for
    hit_counts: I64  # by test row: occurrences of the current document's rare n-grams
    common_counts: I64  # by test row: its occurrences of common n-grams
    seen_sets: U64  # a hash set of the sets of common n-grams, each as the sum of their hashes


def build_table(rows: RowTokens, n: int) -> NgramTable:
    size = len(rows.tokens)
    empty = np.empty(0, np.uint32)
    table = NgramTable(
        *rows,
        ids=np.full(size, -1, np.int32),
        lengths=np.zeros(size, np.uint8),
        slots=np.zeros(2 << size.bit_length(), np.uint64),
        hash_filter=np.zeros(_FILTER_BITS_PER_NGRAM // 8 << size.bit_length(), np.uint8),
        occurrence_offsets=empty,
        occurrence_rows=empty,
        distinct_lengths=np.empty(0, np.int64),
    )
    _insert_rows(table, n, allocate_ngrams(measure_longest_row(rows)))
    positions = np.flatnonzero(table.ids >= 0)
    ids = table.ids[positions]
    return table._replace(
        occurrence_offsets=compute_offsets(np.bincount(ids, minlength=size)).astype(np.uint32),
        occurrence_rows=(rows.offsets.searchsorted(positions, "right") - 1).astype(np.uint32)[
            ids.argsort(kind="stable")
        ],
        distinct_lengths=np.flatnonzero(np.bincount(table.lengths[positions])),
    )


@kernel
def _insert_rows(table: NgramTable, n: int, ngrams: Ngrams) -> None:
    for row in range(len(table.offsets) - 1):
        first, tokens = table.offsets[row], table.tokens[table.offsets[row] : table.offsets[row + 1]]
        # Only a row without a whole n-gram is looked up by its short columns.
        for i in range(hash_ngrams(tokens, n, False, ngrams) or hash_ngrams(tokens, n, True, ngrams)):
            position, bit = first + ngrams.starts[i], _get_filter_bit(table, ngrams.hashes[i])
            table.lengths[position] = ngrams.lengths[i]
            table.hash_filter[bit >> 3] |= 1 << (bit & 7)
            slot = _find_slot(table, tokens, ngrams, i)
            if table.slots[slot] == 0:
                table.slots[slot] = ngrams.hashes[i] >> uint64(32) << uint64(32) | uint64(position + 1)
            table.ids[position] = _get_id(table, slot)


@inline
def _get_filter_bit(table: NgramTable, hash_value: np.uint64) -> int:
    return int64(hash_value >> uint64(24)) & (8 * len(table.hash_filter) - 1)


@inline
def _get_id(table: NgramTable, slot: int) -> int:
    return int64(table.slots[slot] & uint64(0xFFFFFFFF)) - 1


@inline
def _find_slot(table: NgramTable, tokens: U32, ngrams: Ngrams, i: int) -> int:
    """Return the slot of the i-th n-gram of a row, or else an empty slot."""
    tag, length, mask = ngrams.hashes[i] >> uint64(32), ngrams.lengths[i], len(table.slots) - 1
    slot = int64(ngrams.hashes[i] >> uint64(20)) & mask
    while table.slots[slot]:
        id = _get_id(table, slot)
        is_likely = table.slots[slot] >> uint64(32) == tag and table.lengths[id] == length
        if is_likely and have_equal_tokens(table.tokens, id, tokens, ngrams.starts[i], length):
            break
        slot = (slot + 1) & mask
    return slot


def scan_shard(table: NgramTable, documents: RowTokens, tail_lengths: I64, lists_occurrences: bool) -> ScanResult:
    """An n-gram that starts in the last `tail_lengths` entries of a document does not count."""
    test_row_count, capacity = len(table.offsets) - 1, measure_longest_row(documents)
    occurrence_counts = np.diff(table.occurrence_offsets)
    common_rows = table.occurrence_rows[np.repeat(occurrence_counts > _COMMON_OCCURRENCES, occurrence_counts)]
    # Pages of the larger buffers are touched only as they fill.
    scratch = _ScanScratch(
        allocate_ngrams(capacity),
        found=np.empty(len(table.tokens), np.int64),
        measured=np.full(test_row_count, -1),
        hit_counts=np.zeros(test_row_count, np.int64),
        common_counts=np.bincount(common_rows, minlength=test_row_count),
        seen_sets=np.zeros(2 << len(documents.offsets).bit_length(), np.uint64),
    )
    result = ScanResult(
        np.full(len(table.tokens), -1, np.int32),
        np.zeros(test_row_count, np.int64),
        np.zeros(test_row_count, np.int64),
        np.empty(len(documents.tokens) * len(table.distinct_lengths) * lists_occurrences, np.int64),
    )
    occurrence_count = _scan_documents(table, documents, tail_lengths, scratch, result)
    return result._replace(occurrences=result.occurrences[:occurrence_count])


@kernel
def _scan_documents(
    table: NgramTable, documents: RowTokens, tail_lengths: I64, scratch: _ScanScratch, result: ScanResult
) -> int:
    ngrams, occurrence_count = scratch.ngrams, 0
    for document in range(len(documents.offsets) - 1):
        first = documents.offsets[document]
        tokens, found_count, common_set = documents.tokens[first : documents.offsets[document + 1]], 0, uint64(0)
        for length in table.distinct_lengths:
            count = hash_ngrams(tokens, length, False, ngrams)
            while count and ngrams.starts[count - 1] >= len(tokens) - tail_lengths[document]:
                count -= 1
            for i in range(count):
                upcoming = ngrams.hashes[uint64(min(i + _PREFETCH_DISTANCE, count - 1))]
                prefetch(table.hash_filter, _get_filter_bit(table, upcoming) >> 3)
                bit = _get_filter_bit(table, ngrams.hashes[i])
                if not table.hash_filter[uint64(bit >> 3)] >> (bit & 7) & 1:
                    continue
                id = _get_id(table, _find_slot(table, tokens, ngrams, i))
                if id < 0 or result.last_documents[id] == document:
                    continue
                result.last_documents[id], scratch.found[found_count] = document, id
                found_count += 1
                if _is_common(table, id):
                    common_set += ngrams.hashes[i]
                if len(result.occurrences):
                    result.occurrences[occurrence_count] = (first + ngrams.starts[i]) << LENGTH_BITS | length
                    occurrence_count += 1
        includes_common = common_set != 0 and _add_if_absent(scratch.seen_sets, common_set)
        _update_best(table, scratch.found[:found_count], includes_common, document, scratch, result)
    return occurrence_count


@inline
def _is_common(table: NgramTable, id: int) -> bool:
    return table.occurrence_offsets[id + 1] - table.occurrence_offsets[id] > _COMMON_OCCURRENCES


@inline
def _add_if_absent(slots: U64, value: np.uint64) -> bool:
    slot = int64(value >> uint64(32)) & (len(slots) - 1)
    while slots[slot] and slots[slot] != value:
        slot = (slot + 1) & (len(slots) - 1)
    was_absent, slots[slot] = slots[slot] == 0, value
    return was_absent


@subroutine
def _update_best(
    table: NgramTable, found: I64, includes_common: bool, document: int, scratch: _ScanScratch, result: ScanResult
) -> None:
    """Measure the test rows that have a found n-gram, unless their number of hits cannot beat their best document."""
    for is_measuring in (False, True):
        for id in found:
            if _is_common(table, id) and not includes_common:
                continue
            for row in table.occurrence_rows[table.occurrence_offsets[id] : table.occurrence_offsets[id + 1]]:
                if not is_measuring:
                    scratch.hit_counts[row] += 1
                elif scratch.measured[row] != document:
                    hit_count = scratch.hit_counts[row] + (0 if includes_common else scratch.common_counts[row])
                    scratch.measured[row], scratch.hit_counts[row] = document, 0
                    if hit_count * table.distinct_lengths[-1] > result.best_counts[row]:
                        count = _count_covered(table, int64(row), result.last_documents, document)
                        if count > result.best_counts[row]:
                            result.best_counts[row], result.best_documents[row] = count, document


@inline
def _count_covered(table: NgramTable, row: int, last_documents: I32, document: int) -> int:
    count = covered_end = 0
    for position in range(table.offsets[row], table.offsets[row + 1]):
        if table.ids[position] >= 0 and last_documents[table.ids[position]] == document:
            end = position + table.lengths[position]
            count, covered_end = count + end - max(position, covered_end), end
    return count


class Coverage(NamedTuple):
    """By test row. The span is the first longest run of covered tokens, counted in tokens from the row's start."""

    token_counts: I64
    covered_counts: I64
    span_starts: I64
    span_lengths: I64


def measure_coverage(table: NgramTable, is_found: Bools) -> Coverage:
    """`is_found` says, by n-gram id, whether any document has it."""
    coverage = Coverage(*np.zeros((4, len(table.offsets) - 1), np.int64))
    _measure_coverage(table, is_found, coverage)
    return coverage


@kernel
def _measure_coverage(table: NgramTable, is_found: Bools, out: Coverage) -> None:
    for row in range(len(out.token_counts)):
        covered_end = run_length = 0
        for position in range(table.offsets[row], table.offsets[row + 1]):
            if table.ids[position] >= 0 and is_found[table.ids[position]]:
                covered_end = position + table.lengths[position]
            run_length = run_length + 1 if position < covered_end else 0
            out.token_counts[row] += table.tokens[position] != SPAN_END
            out.covered_counts[row] += position < covered_end
            if run_length > out.span_lengths[row]:
                out.span_starts[row], out.span_lengths[row] = out.token_counts[row] - run_length, run_length
