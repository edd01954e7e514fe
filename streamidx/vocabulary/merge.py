"""Merges one term range of several runs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamidx.kernels.jit import kernel
from streamidx.kernels.sparse import compute_offsets
from streamidx.kernels.strings import Strings, allocate_strings
from streamidx.kernels.types import I64, U32
from streamidx.storage.directory import Directory
from streamidx.storage.files import FileRef, Record
from streamidx.storage.manifest import TermsRef
from streamidx.vocabulary.loser_tree import (
    EXHAUSTED,
    LoserTree,
    build_tree,
    get_position,
    is_duplicate,
    make_loser_tree,
    pop_minimum,
)
from streamidx.vocabulary.ordinal_map import MapEntries, OrdinalMap, compress_map, write_map
from streamidx.vocabulary.runs import Run, replace_statistics, write_run
from streamidx.vocabulary.statistics import decode_statistics, read_statistics
from streamidx.vocabulary.term_list import decode_terms, find_positions, measure_terms, take_terms, view_terms


class RunSlice(Record, frozen=True):
    """The terms of one file of a run that fall in a range."""

    file: FileRef
    start: int
    stop: int


class MergedRange(Record, frozen=True):
    run: Run
    map: FileRef  # a MapEntries record: for each term of the concatenated slices, its ordinal in `run`
    part_map: OrdinalMap = ()  # that of the part that `update_part` updated, which is not among the slices


class _Input(NamedTuple):
    terms: Strings
    df: I64
    counts: I64


class _Output(NamedTuple):
    selected: U32  # for each distinct term, one of its positions in the input
    df: I64
    counts: I64
    positions: U32  # for each term of the input, its position here


def merge_range(directory: Directory, run_slices: Sequence[RunSlice], is_final: bool) -> MergedRange:
    """The final merge drops the terms that are left in no document. An earlier one cannot know them yet.

    A dropped term maps to the ordinal of the next one. Only deleted rows refer to it.
    """
    inputs, merged = _merge_slices(directory, run_slices, is_final)
    run = write_run(directory, inputs.terms, merged.df, merged.counts, merged.selected, is_final)
    return MergedRange(run, _write_map(directory, merged.positions, merged.df if is_final else None))


def update_part(directory: Directory, part: TermsRef, run_slices: Sequence[RunSlice]) -> MergedRange:
    """Merge a few terms into one file of a vocabulary. Unless terms come or go, only its statistics are encoded."""
    if updated := _try_update_statistics(directory, part, run_slices):
        return updated
    inputs, merged = _merge_slices(directory, [RunSlice(part.file, 0, part.term_count), *run_slices], is_final=True)
    run = write_run(directory, inputs.terms, merged.df, merged.counts, merged.selected, is_final=True)
    part_positions, positions = np.split(merged.positions, [part.term_count])
    part_map = compress_map(part_positions, inputs.df[: part.term_count], _take_df(merged.df, part_positions))
    return MergedRange(run, _write_map(directory, positions, merged.df), part_map)


def _try_update_statistics(directory: Directory, part: TermsRef, run_slices: Sequence[RunSlice]) -> MergedRange | None:
    inputs = _read_slices(directory, run_slices)
    with directory.scan(part.file) as file:
        terms = view_terms(file)
        positions = np.array(find_positions(file.verifier, terms, inputs.terms), np.int64)
        distinct, order = np.unique(np.minimum(positions, part.term_count - 1), return_inverse=True)
        if take_terms(file.verifier, terms, distinct).to_arrow().take(order) != inputs.terms.to_arrow():
            return None
        old_df, counts = read_statistics(file, part.term_count)
    df = old_df.copy()
    np.add.at(df, positions, inputs.df)
    np.add.at(counts, positions, inputs.counts)
    if not df[positions].all():
        return None
    run = (replace_statistics(directory, part, df, counts),)
    part_map = compress_map(np.arange(len(df), dtype=np.uint32), old_df, df)
    return MergedRange(run, _write_map(directory, positions.astype(np.uint32), df), part_map)


def _write_map(directory: Directory, positions: U32, merged_df: I64 | None) -> FileRef:
    df = positions[:0] if merged_df is None else _take_df(merged_df, positions).astype(np.uint32)
    return write_map(directory, MapEntries(positions, df))


def _take_df(merged_df: I64, positions: U32) -> I64:
    """The position of a dropped term may be past the end."""
    return merged_df.take(positions, mode="clip") if len(merged_df) else np.zeros(len(positions), np.int64)


def _merge_slices(directory: Directory, run_slices: Sequence[RunSlice], is_final: bool) -> tuple[_Input, _Output]:
    inputs, offsets = _read_slices(directory, run_slices), _compute_slice_offsets(run_slices)
    merged = _Output(*(np.empty(offsets[-1], dtype) for dtype in (np.uint32, np.int64, np.int64, np.uint32)))
    size = _merge_terms(inputs, make_loser_tree(inputs.terms, offsets), is_final, merged)
    return inputs, _Output(merged.selected[:size], merged.df[:size], merged.counts[:size], merged.positions)


def _compute_slice_offsets(run_slices: Sequence[RunSlice]) -> I64:
    return compute_offsets([run_slice.stop - run_slice.start for run_slice in run_slices])


def _read_slices(directory: Directory, run_slices: Sequence[RunSlice]) -> _Input:
    offsets = _compute_slice_offsets(run_slices)
    files = [directory.open(run_slice.file) for run_slice in run_slices]
    opened = list(zip(files, map(view_terms, files), run_slices, strict=True))
    capacity = 0
    for file, terms, run_slice in opened:
        capacity += measure_terms(file, terms, run_slice.start, run_slice.stop)
        file.release()
    inputs = _Input(
        allocate_strings(offsets[-1], capacity), np.empty(offsets[-1], np.int64), np.empty(offsets[-1], np.int64)
    )
    for (file, terms, run_slice), start, stop in zip(opened, offsets[:-1], offsets[1:], strict=True):
        decode_terms(file, terms, run_slice.start, Strings(inputs.terms.offsets[start : stop + 1], inputs.terms.data))
        decode_statistics(file, run_slice.start, inputs.df[start:stop], inputs.counts[start:stop])
        file.release()
    return inputs


@kernel
def _merge_terms(inputs: _Input, tree: LoserTree, is_final: bool, out: _Output) -> int:
    winner = build_tree(tree)
    size = 0
    while winner < EXHAUSTED:
        first = position = get_position(tree, winner)
        df = count = 0
        while True:
            out.positions[position] = size
            df += inputs.df[position]
            count += inputs.counts[position]
            winner = pop_minimum(tree, winner)
            if not is_duplicate(winner):
                break
            position = get_position(tree, winner)
        out.selected[size], out.df[size], out.counts[size] = first, df, count
        size += df != 0 or not is_final
    return size
