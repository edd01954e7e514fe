"""Maps a term's ordinal in an input run of a merge to its term id and its df in the merged vocabulary."""

import itertools
import operator
from collections.abc import Sequence
from typing import Annotated, NamedTuple, TypeAlias

import numpy as np

from streamidx.kernels.jit import kernel
from streamidx.kernels.sparse import compute_offsets
from streamidx.kernels.types import I64, U32
from streamidx.storage.directory import Directory
from streamidx.storage.files import FileRef, Record

# A term key is `term_id << DF_BITS | df`. Keys sort as ids do, so the df follows its term through any rearrangement.
DF_BITS = 32
DF_MASK = (1 << DF_BITS) - 1


class MapSlice(Record, frozen=True, array_like=True):
    """The next `size` terms of a run. Their ids are `base` plus the ordinals from `offset` on in a map file.

    Without a file, their ids count from `base`, and they keep their df. Only the first may have a new one, `first_df`.
    """

    file: FileRef | None
    offset: int
    size: int
    base: int
    first_df: int = 0


OrdinalMap: TypeAlias = tuple[MapSlice, ...]


class MapEntries(NamedTuple):
    ordinals: Annotated[U32, "ordinals"]
    df: Annotated[U32, "df"]  # empty if another merge follows


def write_map(directory: Directory, entries: MapEntries) -> FileRef:
    return directory.write_arrays("map", {"map": entries})


class _SliceTable(NamedTuple):
    """The slices of a map as arrays."""

    offsets: I64  # the first ordinal of each, and the end
    shifts: I64  # what one without a file adds to its ordinals
    first_df: I64
    has_file: I64


def _make_slice_table(ordinal_map: OrdinalMap) -> _SliceTable:
    fields = [(item.size, item.base, item.first_df, item.file is not None) for item in ordinal_map]
    sizes, bases, first_df, has_file = np.array(fields, np.int64).reshape(-1, 4).T.copy()
    offsets = compute_offsets(sizes)
    return _SliceTable(offsets, bases - offsets[:-1], first_df, has_file)


def compress_map(ordinals: U32, old_df: I64, new_df: I64) -> OrdinalMap:
    """Return a map without files, which has a slice for each change in `ordinals` or in df."""
    is_start = old_df != new_df
    is_start[1:] |= np.diff(ordinals) != 1
    is_start[0] = True
    starts = np.flatnonzero(is_start)
    columns = np.diff(starts, append=len(ordinals)), ordinals[starts], new_df[starts]
    return tuple(MapSlice(None, 0, *fields) for fields in zip(*(column.tolist() for column in columns), strict=True))


def find_changed_ranges(ordinal_map: OrdinalMap) -> tuple[I64, I64]:
    """Return the starts and stops of ranges of ordinals. Any other term keeps its df, and moves as the one before."""
    offsets, shifts, first_df, has_file = _make_slice_table(ordinal_map)
    follows_file = np.append(0, has_file)[:-1]
    changed = np.flatnonzero(has_file | follows_file | first_df | np.diff(shifts, prepend=0))
    return offsets[changed], np.where(has_file[changed], offsets[changed + 1], offsets[changed] + 1)


def remap_keys(directory: Directory, maps: Sequence[OrdinalMap], keys: Sequence[I64]) -> None:
    """Apply each map to its sorted term keys, in place. A map file is opened once for all the arrays."""
    reads_by_file: dict[FileRef, list[tuple[MapSlice, I64, I64]]] = {}
    for ordinal_map, pairs in itertools.groupby(zip(maps, keys, strict=True), operator.itemgetter(0)):
        table = _make_slice_table(ordinal_map)
        for _, run_keys in pairs:
            bounds = run_keys.searchsorted(table.offsets << DF_BITS)
            for i in np.flatnonzero(table.has_file * np.diff(bounds)).tolist():
                map_slice, out = ordinal_map[i], run_keys[bounds[i] : bounds[i + 1]]
                local_ordinals = (out >> DF_BITS) - table.offsets[i]
                reads_by_file.setdefault(map_slice.file, []).append((map_slice, local_ordinals, out))
            _shift_keys(table, bounds, run_keys)
    for ref, reads in reads_by_file.items():
        with directory.scan(ref) as map_file:
            entries = map_file.view_record("map", MapEntries)
            for map_slice, local_ordinals, out in reads:
                selection = slice(map_slice.offset, map_slice.offset + map_slice.size)
                ordinals, df = (map_file.verify(array[selection]).take(local_ordinals) for array in entries)
                np.add(ordinals, np.int64(map_slice.base), out=out)
                out <<= DF_BITS
                out |= df


@kernel
def _shift_keys(table: _SliceTable, bounds: I64, keys: I64) -> None:
    """Apply the slices that have no file. Slice i has the keys from `bounds[i]` up to `bounds[i + 1]`."""
    for i in range(len(table.shifts)):
        slice_keys = keys[bounds[i] : bounds[i + 1]]
        if len(slice_keys) and not table.has_file[i]:
            if table.first_df[i] and slice_keys[0] >> DF_BITS == table.offsets[i]:
                slice_keys[0] = table.offsets[i] << DF_BITS | table.first_df[i]
            for j in range(len(slice_keys)):
                slice_keys[j] += table.shifts[i] << DF_BITS


def clip_map(ordinal_map: OrdinalMap, start: int, stop: int) -> OrdinalMap:
    """Return the map of the ordinals from `start` up to `stop`, counted from `start`. Every slice must have a file."""
    offsets = compute_offsets([map_slice.size for map_slice in ordinal_map]).tolist()
    return tuple(
        MapSlice(map_slice.file, map_slice.offset + max(start - first, 0), size, map_slice.base)
        for map_slice, first in zip(ordinal_map, offsets, strict=False)
        if (size := min(stop, first + map_slice.size) - max(start, first)) > 0
    )


def compose_maps(directory: Directory, lower: FileRef, upper: OrdinalMap) -> FileRef:
    """Write a map that leads from the inputs of `lower`, through its output and `upper`, straight to the vocabulary."""
    keys = np.arange(sum(map_slice.size for map_slice in upper)) << DF_BITS
    remap_keys(directory, [upper], [keys])
    with directory.scan(lower) as file:
        keys = keys.take(file.verify(file.view_record("map", MapEntries).ordinals))
    return write_map(directory, MapEntries((keys >> DF_BITS).astype(np.uint32), keys.astype(np.uint32)))
