"""The matcher: a stack machine over bitsets of one shard's rows.

Every instruction narrows the bitset on top of the stack, so a conjunction is a sequence of instructions, and later
ones test only the rows that are left. An instruction is a leaf's index, PUSH, or SUBTRACT: NOT x is `PUSH x SUBTRACT`.

A conjunction that starts with a rare term runs on a list of rows instead, since each pass over a bitset would take
longer than its lookups.
"""

from typing import Any, NamedTuple

import numpy as np

from streamidx.kernels.intrinsics import allocate_on_stack, count_ones, match_byte, reinterpret, trailing_zeros
from streamidx.kernels.jit import inline, kernel, subroutine
from streamidx.kernels.record_table import get_record
from streamidx.kernels.types import I64, U8, U32, U64, int64, uint64
from streamidx.postings.encoding import MAX_ROWS
from streamidx.postings.lists import (
    ListData,
    PostingList,
    ShardView,
    get_list_data,
    look_up_counts,
    open_posting_list,
    read_block,
    read_dense_block,
)
from streamidx.search.match_parser import MAX_DEPTH
from streamidx.search.phrases import (
    PhraseScratch,
    ShardPositions,
    allocate_phrase_scratch,
    find_phrase,
    mark_occurrences,
)

# PUSH copies the top bitset. SUBTRACT pops it, and clears its rows in the next one.
PUSH, SUBTRACT = -1, -2
# The operators of a leaf: all its terms, any of them, or all at their offsets.
INTERSECTION, UNION, SEQUENCE = range(3)

_WORDS = MAX_ROWS // 64
_BITSET_BYTES, _BLOCK_BUFFER_BYTES = 8 * _WORDS, MAX_ROWS + 64
# An OR takes two bitsets at each level of nesting, and --exclude one more.
_STACK_SIZE = 2 * (MAX_DEPTH + 1) + 2
# Looking one row up in a posting list takes about as long as reading this many postings.
_POSTINGS_PER_LOOKUP = 8
# The expressions of a batch share their common terms, so a shard's lists of at least this many postings are kept as
# bitsets once decoded: up to 3 MB, in a hash table that is at most 3/8 full.
_MIN_CACHED_POSTINGS, _MAX_CACHED_TERMS, _CACHE_SLOTS = 256, 384, 1024


class Leaves(NamedTuple):
    operators: I64
    column_ids: I64  # negative for any column
    slops: I64
    offsets: I64  # leaf i has the entries from offsets[i] up to offsets[i + 1] of the next two
    term_ids: I64  # -1 for an unknown term
    operands: I64  # in a SEQUENCE, the term's offset; in a UNION, the end of a range of ids that the term starts


class Programs(NamedTuple):
    offsets: I64  # expression i has the instructions from offsets[i] up to offsets[i + 1]
    instructions: I64
    leaves: Leaves


class MatchShards(NamedTuple):
    """Tables of records for consecutive shards."""

    count: int  # type: ignore[assignment]
    views: I64  # of ShardView
    positions: I64  # of ShardPositions; empty if no leaf needs them


class _TermCache(NamedTuple):
    term_ids: I64  # by slot; -1 if it is free
    starts: I64  # by slot, the offset into `bitsets`; the last item is the first unused offset
    bitsets: U64


class MatchScratch(NamedTuple):
    stack: U64  # `match_rows` leaves its result at the bottom
    row_counts: I64  # of each bitset on the stack
    accepted: U64
    marked: U64
    rows: U32
    counts: U32
    lookup_buffer: U32
    block_buffer: U8
    zero_offset: I64
    term_id: I64
    phrase: PhraseScratch
    cache: _TermCache


def allocate_match_scratch(position_count: int) -> MatchScratch:
    cache_bitsets = np.empty(_MAX_CACHED_TERMS * _WORDS, np.uint64)
    return MatchScratch(
        stack=np.empty(_STACK_SIZE * _WORDS, np.uint64),
        row_counts=np.empty(_STACK_SIZE, np.int64),
        accepted=np.empty(_WORDS, np.uint64),
        marked=np.empty(_WORDS, np.uint64),
        rows=np.empty(MAX_ROWS, np.uint32),
        counts=np.empty(MAX_ROWS, np.uint32),
        lookup_buffer=np.zeros(MAX_ROWS, np.uint32),
        block_buffer=np.empty(_BLOCK_BUFFER_BYTES, np.uint8),
        zero_offset=np.zeros(1, np.int64),
        term_id=np.zeros(1, np.int64),
        phrase=allocate_phrase_scratch(position_count),
        cache=_TermCache(np.empty(_CACHE_SLOTS, np.int64), np.empty(_CACHE_SLOTS + 1, np.int64), cache_bitsets),
    )


@kernel
def count_rows(shards: MatchShards, programs: Programs, accept_bitset: U8, scratch: MatchScratch, out: I64) -> None:
    """Add each expression's number of matching rows to `out`."""
    for shard_index in range(shards.count):
        accepted_count = begin_shard(shards, shard_index, accept_bitset, scratch)
        for expression in range(len(out)):
            out[expression] += match_rows(shards, shard_index, programs, expression, accepted_count, scratch)


@kernel
def count_occurrences(
    shards: MatchShards, leaves: Leaves, scratch: MatchScratch, row_counts: I64, occurrence_counts: I64
) -> None:
    """Add the rows and the occurrences of each leaf, taken as a SEQUENCE."""
    for shard_index in range(shards.count):
        for leaf in range(len(row_counts)):
            entries = slice(leaves.offsets[leaf], leaves.offsets[leaf + 1])
            term_ids, offsets = leaves.term_ids[entries], leaves.operands[entries]
            row_count, occurrence_count = _mark_sequence(shards, shard_index, leaves, leaf, term_ids, offsets, scratch)
            row_counts[leaf] += row_count
            occurrence_counts[leaf] += occurrence_count


@subroutine
def count_union(shard_table: I64, shard_count: int, term_ids: I64, accept_bitset: U8) -> int:
    """Return the number of accepted rows that have any of the terms. This needs neither a program nor scratch."""
    accepted, marked = (
        reinterpret(allocate_on_stack(_BITSET_BYTES), np.uint64),
        reinterpret(allocate_on_stack(_BITSET_BYTES), np.uint64),
    )
    block_buffer, total = allocate_on_stack(_BLOCK_BUFFER_BYTES), int64(0)
    for shard_index in range(shard_count):
        shard = get_record(shard_table, shard_index, ShardView)
        word_count = (shard.row_count + 63) >> 6
        if _copy_accepted(shard, accept_bitset, accepted):
            _clear_words(marked[:word_count])
            for term_id in term_ids:
                posting_list, _ = open_posting_list(shard, term_id)
                if posting_list.length:
                    _mark_postings(get_list_data(shard), posting_list, shard.row_count, block_buffer, marked)
            total += _intersect_marked(accepted[:word_count], marked)
    return total


@inline
def begin_shard(shards: MatchShards, shard_index: int, accept_bitset: U8, scratch: MatchScratch) -> int:
    """Empty the cache, and copy the shard's part of `accept_bitset`. Return the number of accepted rows."""
    for slot in range(_CACHE_SLOTS):
        scratch.cache.term_ids[slot] = -1
    scratch.cache.starts[_CACHE_SLOTS] = 0
    return _copy_accepted(get_record(shards.views, shard_index, ShardView), accept_bitset, scratch.accepted)


@inline
def _copy_accepted(shard: ShardView, accept_bitset: U8, out: U64) -> int:
    accepted, shift, total = out[: (shard.row_count + 63) >> 6], shard.first_row & 7, int64(0)
    for i in range(len(accepted)):
        word, first_byte = ~uint64(0), (shard.first_row >> 3) + 8 * i
        if len(accept_bitset):
            word = uint64(accept_bitset[first_byte] >> shift)
            for byte in range(1, min(8 + (shift > 0), len(accept_bitset) - first_byte)):
                word |= uint64(accept_bitset[first_byte + byte]) << uint64(8 * byte - shift)
        accepted[i] = word & (~uint64(0) >> uint64(max(0, 64 * (i + 1) - shard.row_count)))
        total += count_ones(accepted[i])
    return total


@subroutine
def match_rows(
    shards: MatchShards,
    shard_index: int,
    programs: Programs,
    expression: int,
    accepted_count: int,
    scratch: MatchScratch,
) -> int:
    """Run one expression on the accepted rows, and return the number that match."""
    shard = get_record(shards.views, shard_index, ShardView)
    instructions = programs.instructions[programs.offsets[expression] : programs.offsets[expression + 1]]
    stack, row_counts, level, word_count = scratch.stack, scratch.row_counts, 0, (shard.row_count + 63) >> 6
    done_count, row_counts[0] = _run_rare_conjunction(shard, programs.leaves, instructions, scratch)
    if done_count:
        _clear_words(stack[:word_count])
        for row in scratch.rows[: row_counts[0]]:
            _set_bit(stack, int64(row), np.bool_(True))  # type: ignore[arg-type]
    else:
        _copy_words(scratch.accepted[:word_count], stack)
        row_counts[0] = accepted_count
    for instruction in instructions[done_count:]:
        top = stack[level * _WORDS : level * _WORDS + word_count]
        if instruction == PUSH:
            _copy_words(top, stack[(level + 1) * _WORDS :])
            row_counts[level + 1] = row_counts[level]
            level += 1
        elif instruction == SUBTRACT:
            level -= 1
            below = stack[level * _WORDS :]
            for i in range(len(top)):
                below[i] &= ~top[i]
            row_counts[level] -= row_counts[level + 1]
        elif row_counts[level] > 0:
            leaves = programs.leaves
            row_counts[level] = _apply_leaf(shards, shard_index, leaves, instruction, top, row_counts[level], scratch)
    return row_counts[0]


@inline
def _run_rare_conjunction(
    shard: ShardView, leaves: Leaves, instructions: I64, scratch: MatchScratch
) -> tuple[int, int]:
    """Run the leading instructions that require plain terms, unless the first term is common in this shard.

    Return how many were run, and the number of accepted rows that they leave in `scratch.rows`.
    """
    done_count, size = int64(0), int64(-1)
    for leaf in instructions:
        if leaf < 0 or leaves.operators[leaf] != INTERSECTION or leaves.column_ids[leaf] >= 0:
            break
        for term_id in leaves.term_ids[leaves.offsets[leaf] : leaves.offsets[leaf + 1]]:
            size = _narrow_row_list(shard, term_id, size, scratch) if size else 0
            if size < 0:
                break
        if size < 0:
            break
        done_count += 1
    return done_count, size


@inline
def _narrow_row_list(shard: ShardView, term_id: int, size: int, scratch: MatchScratch) -> int:
    """Keep those of `scratch.rows[:size]` that have a term, and return their count.

    A size of -1 stands for all accepted rows, and stays so if the term is common.
    """
    cache, rows, slot = scratch.cache, scratch.rows, _find_cache_slot(scratch.cache, term_id)
    if cache.term_ids[slot] >= 0:
        return size if size < 0 else _keep_set_rows(rows[:size], cache.bitsets[cache.starts[slot] :], rows)
    data, (posting_list, _) = get_list_data(shard), open_posting_list(shard, term_id)
    if posting_list.length == 0:
        return int64(0)
    if size < 0:
        if posting_list.is_dense or posting_list.length >= _MIN_CACHED_POSTINGS:
            return size
        posting_rows, _counts = read_block(data, posting_list, int64(0), posting_list.length, scratch.block_buffer)
        return _keep_set_rows(posting_rows, scratch.accepted, rows)
    look_up_counts(data, posting_list, rows[:size], scratch.lookup_buffer, scratch.counts)
    kept_count = uint64(0)
    for i in range(size):
        rows[kept_count] = rows[i]
        kept_count += uint64(scratch.counts[i] > 0)
    return int64(kept_count)


@inline
def _keep_set_rows(rows: Any, bitset: U64, out: U32) -> int:
    size = uint64(0)
    for row in rows:
        out[size] = row
        size += bitset[uint64(row >> 6)] >> uint64(row & 63) & uint64(1)
    return int64(size)


@inline
def _find_cache_slot(cache: _TermCache, term_id: int) -> int:
    """Return the term's slot, or else the free one where it would be."""
    slot = term_id & (_CACHE_SLOTS - 1)
    while cache.term_ids[slot] >= 0 and cache.term_ids[slot] != term_id:
        slot = (slot + 1) & (_CACHE_SLOTS - 1)
    return slot


@inline
def _apply_leaf(
    shards: MatchShards, shard_index: int, leaves: Leaves, leaf: int, bitset: U64, row_count: int, scratch: MatchScratch
) -> int:
    """Narrow `bitset`, which has `row_count` rows, and return its new row count."""
    entries, marked = slice(leaves.offsets[leaf], leaves.offsets[leaf + 1]), scratch.marked[: len(bitset)]
    term_ids, operands, operator = leaves.term_ids[entries], leaves.operands[entries], leaves.operators[leaf]
    _clear_words(marked)
    if operator == SEQUENCE:
        if _mark_sequence(shards, shard_index, leaves, leaf, term_ids, operands, scratch)[0]:
            return _intersect_marked(bitset, marked)
        _clear_words(bitset)
        return int64(0)
    shard = get_record(shards.views, shard_index, ShardView)
    for i in range(len(term_ids)):
        for term_id in range(term_ids[i], operands[i] if operator == UNION else term_ids[i] + 1):
            if leaves.column_ids[leaf] >= 0:
                scratch.term_id[0] = term_id
                _mark_sequence(shards, shard_index, leaves, leaf, scratch.term_id, scratch.zero_offset, scratch)
            elif term_id >= 0:
                _mark_term(shard, term_id, bitset, row_count, scratch)
        if operator == INTERSECTION:
            row_count = _intersect_marked(bitset, marked)
            if row_count == 0 or i + 1 == len(term_ids):
                return row_count
            _clear_words(marked)
    return _intersect_marked(bitset, marked)


@subroutine
def _mark_sequence(
    shards: MatchShards, shard_index: int, leaves: Leaves, leaf: int, term_ids: I64, offsets: I64, scratch: MatchScratch
) -> tuple[int, int]:
    shard = get_record(shards.views, shard_index, ShardView)
    positions, slop = get_record(shards.positions, shard_index, ShardPositions), leaves.slops[leaf]
    size = find_phrase(shard, positions.arrays, term_ids, offsets, slop, scratch.phrase)
    if size == 0:
        return int64(0), int64(0)
    extent = int64(0)
    for offset in offsets:
        extent = max(extent, offset)
    return mark_occurrences(positions, extent, slop, leaves.column_ids[leaf], scratch.phrase, size, scratch.marked)


@inline
def _mark_term(shard: ShardView, term_id: int, candidates: U64, candidate_count: int, scratch: MatchScratch) -> None:
    """Mark at least those of the term's rows that are candidates."""
    cache, marked, slot = scratch.cache, scratch.marked[: len(candidates)], _find_cache_slot(scratch.cache, term_id)
    if cache.term_ids[slot] < 0:
        posting_list, _ = open_posting_list(shard, term_id)
        if posting_list.length == 0:
            return
        if candidate_count * _POSTINGS_PER_LOOKUP < posting_list.length:
            rows = scratch.rows[: list_rows(candidates, scratch.rows)]
            look_up_counts(get_list_data(shard), posting_list, rows, scratch.lookup_buffer, scratch.counts)
            for i in range(len(rows)):
                _set_bit(marked, int64(rows[i]), scratch.counts[i] > 0)
            return
        start, target = cache.starts[_CACHE_SLOTS], marked
        is_cached = posting_list.length >= _MIN_CACHED_POSTINGS and start < len(cache.bitsets)
        if is_cached:
            cache.term_ids[slot], cache.starts[slot], cache.starts[_CACHE_SLOTS] = term_id, start, start + _WORDS
            target = cache.bitsets[start : start + len(marked)]
            _clear_words(target)
        _mark_postings(get_list_data(shard), posting_list, shard.row_count, scratch.block_buffer, target)
        if not is_cached:
            return
    cached = cache.bitsets[cache.starts[slot] :]
    for i in range(len(marked)):
        marked[i] |= cached[i]


@subroutine
def _mark_postings(data: ListData, posting_list: PostingList, row_count: int, buffer: U8, out: U64) -> None:
    if posting_list.is_dense:
        _, counts = read_dense_block(data, posting_list, int64(0), row_count)
        for i in range(row_count >> 6):
            out[i] |= ~match_byte(counts, i << 6, np.uint8(0))
        for row in range(row_count & -64, row_count):
            _set_bit(out, row, counts[row] > 0)
    else:
        rows, _counts = read_block(data, posting_list, int64(0), posting_list.length, buffer)
        for i in range(len(rows)):
            _set_bit(out, int64(rows[i]), np.bool_(True))  # type: ignore[arg-type]


@inline
def list_rows(bitset: U64, out: U32) -> int:
    """Write the rows of a bitset in order, and return their count."""
    size = uint64(0)
    for i in range(len(bitset)):
        word = bitset[i]
        while word:
            out[size] = (i << 6) + trailing_zeros(word)
            size += uint64(1)
            word &= word - uint64(1)
    return int64(size)


@inline
def _set_bit(bitset: U64, row: int, value: bool) -> None:
    bitset[uint64(row >> 6)] |= uint64(value) << uint64(row & 63)


@inline
def _intersect_marked(bitset: U64, marked: U64) -> int:
    total = int64(0)
    for i in range(len(bitset)):
        bitset[i] &= marked[i]
        total += count_ones(bitset[i])
    return total


@inline
def _copy_words(source: U64, target: U64) -> None:
    for i in range(len(source)):
        target[i] = source[i]


@inline
def _clear_words(bitset: U64) -> None:
    for i in range(len(bitset)):
        bitset[i] = 0
