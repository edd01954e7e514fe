"""The term id of each posting list of a shard: gamma-coded gaps, with the running sum before each block."""

from typing import NamedTuple

import numpy as np

from streamidx.kernels.jit import inline
from streamidx.kernels.sparse import lower_bound
from streamidx.kernels.types import I64, U32, int64
from streamidx.postings.format1 import Format1TermIds, find_format1_ordinal, view_format1_term_ids
from streamidx.postings.gamma import (
    BLOCK_SIZE,
    GammaCodes,
    decode_gamma,
    encode_gamma,
    find_prefix_sum,
    replace_blocks,
    verify_blocks,
)
from streamidx.storage.array_file import MappedFile, make_empty_record
from streamidx.storage.checksums import BlockVerifier, fetch

# The dependent reads that finding an ordinal takes, and the result while one of them is in progress.
TERM_ID_WAITS, PENDING_ORDINAL = 3, -2


class TermIds(NamedTuple):
    block_bases: U32  # the lowest id that each block can have: 1 more than the last of the block before
    gaps: GammaCodes  # the first is from -1
    format1: Format1TermIds  # Either this or the other fields are empty.


def encode_term_ids(term_ids: I64) -> TermIds:
    block_bases = np.append(0, term_ids[BLOCK_SIZE - 1 : -1 : BLOCK_SIZE] + 1)[: len(term_ids)].astype(np.uint32)
    return TermIds(block_bases, encode_gamma(np.diff(term_ids, prepend=-1)), make_empty_record(Format1TermIds))


def view_term_ids(file: MappedFile) -> TermIds:
    if file.ref.format_version == 1:
        return TermIds(np.empty(0, np.uint32), make_empty_record(GammaCodes), view_format1_term_ids(file))
    gaps = file.view_record("term_ids.gaps", GammaCodes)
    return TermIds(file.view("term_ids.block_bases"), gaps, make_empty_record(Format1TermIds))


def locate_term_ids(file: MappedFile) -> TermIds:
    """Like `view_term_ids`, for a RecordTable."""
    gaps, format1 = (
        file.locate_record("term_ids.gaps", GammaCodes),
        file.locate_record("weights.term_ids", Format1TermIds),
    )
    return TermIds(file.locate("term_ids.block_bases"), gaps, format1)


def find_blocks(term_ids: TermIds, starts: I64, stops: I64) -> I64:
    """Return the sorted blocks that cover any id of some ranges, whether or not the shard has that term."""
    bases = term_ids.block_bases.astype(np.int64)
    range_starts = np.bincount(bases[1:].searchsorted(starts, "right"), minlength=len(bases) + 1)
    range_stops = np.bincount(bases[1:].searchsorted(stops) + 1, minlength=len(bases) + 1)
    return np.flatnonzero((range_starts[: len(bases)] - range_stops[: len(bases)]).cumsum())


def take_blocks(term_ids: TermIds, blocks: I64 | None = None) -> I64:
    """Return the ids in some sorted blocks, by default all. They must be verified."""
    blocks = np.arange(len(term_ids.block_bases)) if blocks is None else blocks
    gaps = decode_gamma(term_ids.gaps, blocks)
    # A block's first gap becomes that from the last id of the previous block taken.
    previous_stops: I64 = np.append(np.int64(1), term_ids.block_bases[blocks[:-1] + 1])
    gaps[::BLOCK_SIZE] += term_ids.block_bases[blocks] - previous_stops
    return gaps.cumsum(out=gaps)


def renumber_blocks(term_ids: TermIds, blocks: I64, new_ids: I64) -> TermIds:
    """Give some sorted blocks `new_ids`. The ids of any other block move as far as the id before them does."""
    bases = term_ids.block_bases.astype(np.int64)
    following = blocks[blocks + 1 < len(bases)] + 1
    shifts = np.append(0, new_ids[BLOCK_SIZE - 1 :: BLOCK_SIZE][: len(following)] + 1 - bases[following])
    bases += shifts[following.searchsorted(np.arange(len(bases)), "right")]
    gaps = np.diff(new_ids, prepend=-1)
    gaps[::BLOCK_SIZE] = new_ids[::BLOCK_SIZE] + 1 - bases[blocks]
    return term_ids._replace(block_bases=bases.astype(np.uint32), gaps=replace_blocks(term_ids.gaps, blocks, gaps))


def _are_ordinals(file: MappedFile, term_ids: TermIds) -> bool:
    """Return whether every gap is 1, as in an index of one shard."""
    return file.verify(term_ids.gaps.bit_offsets[-1:])[0] == term_ids.gaps.size


def _decode_blocks(file: MappedFile, start_block: int, stop_block: int) -> I64:
    term_ids = view_term_ids(file)
    if _are_ordinals(file, term_ids):
        return np.arange(start_block * BLOCK_SIZE, min(stop_block * BLOCK_SIZE, term_ids.gaps.size))
    file.verify(term_ids.block_bases[start_block:stop_block])
    verify_blocks(file, term_ids.gaps, start_block, stop_block)
    return take_blocks(term_ids, np.arange(start_block, stop_block))


def decode_term_ids(file: MappedFile) -> I64:
    return _decode_blocks(file, 0, len(view_term_ids(file).block_bases))


def take_term_ids(file: MappedFile, ordinals: I64) -> I64:
    """Return the term ids of the lists with some sorted ordinals."""
    if len(ordinals) == 0 or _are_ordinals(file, view_term_ids(file)):
        return ordinals
    start_block = int(ordinals[0]) // BLOCK_SIZE
    return _decode_blocks(file, start_block, int(ordinals[-1]) // BLOCK_SIZE + 1)[ordinals - start_block * BLOCK_SIZE]


def count_lists_before(file: MappedFile, term_id: int) -> int:
    block = int(file.verify(view_term_ids(file).block_bases).searchsorted(term_id, "right")) - 1
    return block * BLOCK_SIZE + int(_decode_blocks(file, block, block + 1).searchsorted(term_id)) if block >= 0 else 0


@inline
def try_find_ordinal(verifier: BlockVerifier, term_ids: TermIds, term_id: int, max_waits: int) -> int:
    """See `weights.find_ordinal`, and `lists.try_open_posting_list` for `max_waits`."""
    block_bases, gaps, format1 = term_ids
    if len(format1.lows):
        return find_format1_ordinal(verifier, format1, term_id)
    if term_id < 0 or gaps.size == 0:
        return -1
    if not fetch(verifier, block_bases, int64(0), len(block_bases), max_waits > 0):
        return PENDING_ORDINAL
    block = lower_bound(block_bases, int64(0), len(block_bases), term_id + 1) - 1
    if not fetch(verifier, gaps.bit_offsets, block, block + 2, max_waits > 1):
        return PENDING_ORDINAL
    start, stop = int64(gaps.bit_offsets[block]) >> 3, (int64(gaps.bit_offsets[block + 1]) + 7) >> 3
    if not fetch(verifier, gaps.data, start, stop, max_waits > 2):
        return PENDING_ORDINAL
    return find_prefix_sum(gaps, block, term_id + 1 - int64(block_bases[block]))
