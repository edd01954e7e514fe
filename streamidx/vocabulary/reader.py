"""Looks terms up in a committed vocabulary, without holding it on the heap."""

import bisect
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from streamidx.concurrency import cached_property
from streamidx.kernels.jit import inline, kernel
from streamidx.kernels.record_table import LazyRecordTable, get_record
from streamidx.kernels.sparse import compute_offsets, partition_positions
from streamidx.kernels.strings import (
    Strings,
    allocate_strings,
    strings_from_arrow,
    strings_from_bytes,
)
from streamidx.kernels.types import I64, Bools, int64
from streamidx.lazy import pa
from streamidx.storage.array_file import MappedFile
from streamidx.storage.checksums import BlockVerifier
from streamidx.storage.directory import Directory
from streamidx.storage.files import FileRef, iter_file_refs
from streamidx.storage.manifest import TermsRef, VocabularyRef
from streamidx.vocabulary.levenshtein import ACCEPTED, END, SEEK, Automaton, make_automaton, match_term
from streamidx.vocabulary.pruning import ColumnMap, get_column
from streamidx.vocabulary.runs import iter_run_statistics, read_first_term
from streamidx.vocabulary.statistics import (
    Statistics,
    get_df,
    read_statistics,
    take_df,
    take_statistics,
    view_statistics,
)
from streamidx.vocabulary.term_blocks import BLOCK_SIZE, BlockBuffer, allocate_block_buffer
from streamidx.vocabulary.term_list import (
    TermList,
    advance_term,
    bisect_strings,
    copy_term,
    decode_terms,
    find_positions,
    measure_terms,
    seek_term,
    take_term_lengths,
    take_terms,
    view_terms,
)

# Pages that `scan_find` touches before it releases them.
_MAX_RESIDENT_BYTES = 16 << 20
# A lookup of up to this many terms of a file keeps their pages, since faulting them in again is its main cost.
_MAX_RESIDENT_TERMS = 4096
# A block's offsets and a usual first term. This index ends the file, and one read of it replaces several in turn.
_INDEX_BYTES_PER_BLOCK = 32


class TermInfo(NamedTuple):
    """An entry for each term that was looked up. One that is unknown or pruned has the column -1 and the df 0."""

    term_ids: I64  # -1 only if unknown
    columns: I64
    df: I64


class TermBatch(NamedTuple):
    terms: "pa.Array"
    df: I64
    counts: I64


class _PartView(NamedTuple):
    verifier: BlockVerifier
    terms: TermList
    statistics: Statistics
    first_id: int


class VocabularyView(NamedTuple):
    """A vocabulary for kernels, with the parts that were open when the view was made."""

    parts: I64  # a table of _PartView records
    is_open: Bools
    split_terms: Strings
    columns_verifier: BlockVerifier
    columns: ColumnMap


class Vocabulary:
    """Term ids number all terms in code-point order, and columns the kept ones. Lists of ids must be sorted."""

    def __init__(self, ref: VocabularyRef, directory: Directory) -> None:
        self.ref, self.directory = ref, directory
        self._sizes = [part.term_count for part in ref.parts]
        self.term_count = sum(self._sizes)

    def find(self, terms: Strings) -> TermInfo:
        info = TermInfo(*np.empty((3, terms.size), np.int64))
        self.open_parts(terms)
        try_find_terms(self.get_view(), allocate_block_buffer(), terms, info)
        return info

    def open_parts(self, terms: Strings) -> None:
        """Open only the files in which the terms would be."""
        if not self._parts.is_complete:
            _locate_parts(self._split_strings, terms, positions := np.empty(terms.size, np.int64))
            self._parts.load(positions, functools.partial(_prefetch_part, self.directory))

    def get_view(self) -> VocabularyView:
        return VocabularyView(self._parts.table, self._parts.is_loaded, self._split_strings, *self._pruning)

    def find_prefix(self, prefix: str) -> range:
        """Return the ids of the terms that start with `prefix`, pruned ones included."""
        encoded = prefix.encode(errors="surrogatepass")
        # No UTF-8 text has the byte 0xFF.
        return range(self._count_terms_below(encoded), self._count_terms_below(encoded + b"\xff"))

    def find_similar(self, word: str, max_edits: int) -> I64:
        """Return the sorted ids of all terms within `max_edits` of `word`, pruned ones included."""
        automaton, buffer = make_automaton(word, max_edits), allocate_block_buffer()
        term = allocate_strings(1, max((part.max_group_bytes for part in self.ref.parts), default=0))
        term_ids = np.empty(max(self._sizes, default=0), np.int64)
        matches, position = [term_ids[:0]], 0
        while position < len(self._sizes):
            match_count, has_successor = _intersect(self._parts.get(position), buffer, automaton, term, term_ids)
            matches.append(term_ids[:match_count].copy())
            if not has_successor:
                break
            successor = automaton.successor.data[: automaton.successor.offsets[1]].tobytes()
            position = max(position + 1, bisect.bisect_right(self._split_terms, successor))
        return np.concatenate(matches)

    def find_columns(self, term_ids: I64) -> I64:
        if self.ref.columns is None:
            return term_ids
        columns = np.empty_like(term_ids)
        _find_columns(*self._pruning, term_ids, columns)
        return columns

    def read_df(self, term_ids: I64) -> I64:
        """A pruned term has a df of 0."""
        return self.mask_pruned(term_ids, self.read_unpruned_df(term_ids))

    def read_unpruned_df(self, term_ids: I64) -> I64:
        df = np.zeros_like(term_ids)
        for file, selection, positions in self._iter_parts(term_ids):
            take_df(file.verifier, view_statistics(file), positions, df[selection])
        return df

    def iter_selected_statistics(self, term_ids: I64 | range) -> Iterator[tuple[I64, I64, I64]]:
        """Yield the ids, the df and the total counts of some terms, pruned or not, a file at a time."""
        stop = 0
        for position, stop_id in enumerate(itertools.accumulate(self._sizes)):
            start, stop = stop, bisect.bisect_left(term_ids, stop_id, stop)
            if start < stop:
                selected = term_ids[start:stop]
                ids = np.arange(selected.start, selected.stop) if isinstance(selected, range) else selected
                part, (df, counts) = self._parts.get(position), np.empty((2, len(ids)), np.int64)
                take_statistics(part.verifier, part.statistics, ids - part.first_id, df, counts)
                if len(ids) > _MAX_RESIDENT_TERMS:
                    self.directory.open(self.ref.parts[position].file).release()
                yield ids, df, counts

    def mask_pruned(self, term_ids: I64, df: I64) -> I64:
        return df if self.ref.columns is None else np.where(self.find_columns(term_ids) < 0, 0, df)

    def read_terms(self, term_ids: I64) -> "pa.Array":
        """`term_ids` may be in any order here."""
        is_sorted = np.all(term_ids[1:] > term_ids[:-1])
        sorted_ids, order = (term_ids, None) if is_sorted else np.unique(term_ids, return_inverse=True)
        parts = self._iter_parts(sorted_ids)
        arrays = [take_terms(file.verifier, view_terms(file), local).to_arrow() for file, _, local in parts]
        terms = pa.chunked_array(arrays, pa.large_string()).combine_chunks()
        return terms if order is None else terms.take(order)

    def look_up_terms(self, term_ids: I64) -> Strings:
        """Like `read_terms` for distinct ids, but quicker for a few: their pages stay resident, as after `find`."""
        if len(term_ids) > _MAX_RESIDENT_TERMS:
            return strings_from_arrow(self.read_terms(term_ids))
        order, terms = term_ids.argsort(), []
        for position, _, positions in partition_positions(self._sizes, term_ids[order]):
            part = self._parts.get(position)
            terms += take_terms(part.verifier, part.terms, positions).to_bytes()
        return strings_from_bytes([terms[rank] for rank in order.argsort().tolist()])

    def read_term_lengths(self, term_ids: I64) -> I64:
        """Return each term's size in bytes. `term_ids` may be in any order here."""
        sorted_ids, order = np.unique(term_ids, return_inverse=True)
        lengths = np.empty_like(sorted_ids)
        for file, selection, positions in self._iter_parts(sorted_ids):
            lengths[selection] = take_term_lengths(file, positions)
        return lengths[order]

    def iter_statistics(self) -> Iterator[tuple[I64, I64]]:
        """Yield the df and the total count of all terms, pruned ones included, a file at a time."""
        return iter_run_statistics(self.directory, self.ref.parts)

    def iter_terms(self) -> Iterator[TermBatch]:
        """Yield all terms, pruned ones included, a file at a time."""
        for part in self.ref.parts:
            with self.directory.scan(part.file) as file:
                encoded = view_terms(file)
                terms = allocate_strings(encoded.size, measure_terms(file, encoded, 0, encoded.size))
                decode_terms(file, encoded, 0, terms)
                batch = TermBatch(terms.to_arrow(), *read_statistics(file, encoded.size))
            yield batch

    def iter_columns(self) -> Iterator[TermBatch]:
        """Yield the terms that are not pruned, a file at a time."""
        for batch, first_id in zip(self.iter_terms(), compute_offsets(self._sizes), strict=False):
            if self.ref.columns is not None:
                kept = np.flatnonzero(self.find_columns(np.arange(first_id, first_id + len(batch.df))) >= 0)
                batch = TermBatch(batch.terms.take(kept), batch.df[kept], batch.counts[kept])
            yield batch

    def scan_find(self, terms: Strings) -> TermInfo:
        """Like `find`, for sorted terms in a job with a memory budget: pages are released between batches."""
        files = [self.directory.open(part.file) for part in self.ref.parts]
        step = 1 + terms.size * _MAX_RESIDENT_BYTES // max(1, sum(file.ref.size for file in files))
        result = np.empty((3, terms.size), np.int64)
        for start in range(0, terms.size, step):
            result[:, start : start + step] = self.find(Strings(terms.offsets[start : start + step + 1], terms.data))
            for file in files:
                file.release()
        return TermInfo(*result)

    def read_files(self) -> Iterator[tuple[FileRef, memoryview]]:
        """Yield the verified content of each file, to be copied out of the index."""
        for ref in iter_file_refs(self.ref):
            with self.directory.scan(ref) as file:
                yield ref, file.read_bytes().data

    def _iter_parts(self, term_ids: I64) -> Iterator[tuple[MappedFile, slice, I64]]:
        """Yield each file that has any of the terms, with their slice of `term_ids` and their positions in it."""
        for part, selection, positions in partition_positions(self._sizes, term_ids):
            with self.directory.scan(self.ref.parts[part].file) as file:
                yield file, selection, positions

    def _count_terms_below(self, bound: bytes) -> int:
        if not self._sizes:
            return 0
        part = self._parts.get(bisect.bisect_right(self._split_terms, bound))
        return part.first_id + find_positions(part.verifier, part.terms, strings_from_bytes([bound]))[0]

    @cached_property
    def _parts(self) -> LazyRecordTable:
        sources = list(zip(self.ref.parts, compute_offsets(self._sizes).tolist(), strict=False))
        return LazyRecordTable(_PartView, sources, functools.partial(_open_part, self.directory))

    @cached_property
    def _split_terms(self) -> list[bytes]:
        """The first term of each file but the first."""
        return [read_first_term(self.directory, part) for part in self.ref.parts[1:]]

    @cached_property
    def _split_strings(self) -> Strings:
        return strings_from_bytes(self._split_terms)

    @cached_property
    def _pruning(self) -> tuple[BlockVerifier, ColumnMap]:
        if self.ref.columns is None:
            no_bytes, no_words = np.empty(0, np.uint8), np.empty(0, np.uint64)
            return BlockVerifier(no_bytes, no_words, no_bytes), ColumnMap(no_words, np.empty(0, np.uint32))
        file = self.directory.open(self.ref.columns)
        return file.verifier, file.view_record("columns", ColumnMap)


def _prefetch_part(directory: Directory, source: tuple[TermsRef, int]) -> None:
    part, _ = source
    directory.prefetch_footer(part.file, part.term_count // BLOCK_SIZE * _INDEX_BYTES_PER_BLOCK)


def _open_part(directory: Directory, source: tuple[TermsRef, int]) -> _PartView:
    part, first_id = source
    file = directory.open(part.file)
    return _PartView(file.verifier, view_terms(file), view_statistics(file), first_id)


@inline
def _locate_part(split_terms: Strings, terms: Strings, term: int) -> int:
    position, is_found = bisect_strings(split_terms, terms, term)
    return position + is_found


@kernel
def _locate_parts(split_terms: Strings, terms: Strings, out: I64) -> None:
    for i in range(len(out)):
        out[i] = _locate_part(split_terms, terms, i)


@kernel
def try_find_terms(view: VocabularyView, buffer: BlockBuffer, terms: Strings, info: TermInfo) -> bool:
    """Return False if the view lacks a part that `open_parts` would open."""
    parts, is_open, split_terms, verifier, columns = view
    for i in range(len(terms.offsets) - 1):
        info.term_ids[i], info.columns[i], info.df[i] = -1, -1, 0
        if len(parts) == 0:
            continue
        part_position = _locate_part(split_terms, terms, i)
        if not is_open[part_position]:
            return False
        part = get_record(parts, part_position, _PartView)
        position, is_found = seek_term(part.verifier, part.terms, buffer, terms, i)
        if is_found:
            info.term_ids[i] = part.first_id + position
            info.columns[i] = get_column(verifier, columns, part.first_id + position)
            if info.columns[i] >= 0:
                info.df[i] = get_df(part.verifier, part.statistics, position)
    return True


@kernel
def _find_columns(verifier: BlockVerifier, columns: ColumnMap, term_ids: I64, out: I64) -> None:
    for i in range(len(term_ids)):
        out[i] = get_column(verifier, columns, term_ids[i])


@kernel
def _intersect(part: _PartView, buffer: BlockBuffer, automaton: Automaton, term: Strings, out: I64) -> tuple[int, bool]:
    """Write the ids of the accepted terms from `successor` on. Return their count, and whether more may follow."""
    match_count = 0
    position, _ = seek_term(part.verifier, part.terms, buffer, automaton.successor, int64(0))
    while position < part.terms.size:
        copy_term(part.verifier, part.terms, buffer, position, term, int64(0))
        verdict = match_term(automaton, term.data, term.offsets[1])
        if verdict == END:
            return match_count, False
        if verdict == SEEK:
            position = advance_term(part.verifier, part.terms, buffer, position, automaton.successor)
        else:
            out[match_count] = part.first_id + position
            match_count, position = match_count + (verdict == ACCEPTED), position + 1
    return match_count, True
