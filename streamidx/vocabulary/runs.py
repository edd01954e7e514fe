"""A run is a sorted list of distinct terms with their statistics, in one or more files.

A chunk's terms are a run, and so is a whole vocabulary. A run of deleted rows has negative statistics.
"""

from collections.abc import Iterator
from typing import TypeAlias

import msgspec
import numpy as np

from streamidx.kernels.strings import Strings
from streamidx.kernels.types import I64, U32
from streamidx.storage.directory import Directory
from streamidx.storage.manifest import TermsRef
from streamidx.vocabulary.statistics import encode_statistics, read_statistics
from streamidx.vocabulary.term_list import encode_terms, get_groups, get_stored_terms, take_terms, view_terms

Run: TypeAlias = tuple[TermsRef, ...]

# A longer first term is read from its file, which keeps the manifest small.
_MAX_FIRST_TERM_BYTES = 256


def count_terms(run: Run) -> int:
    return sum(part.term_count for part in run)


def write_run(
    directory: Directory, terms: Strings, df: I64, counts: I64, selected: U32 | None = None, is_final: bool = False
) -> Run:
    """A run in one file, or in none if it is empty. The statistics are those of the `selected` terms.

    Only a final run is compressed, since the others are read once.
    """
    if not len(df):
        return ()
    selected = np.arange(terms.size, dtype=np.uint32) if selected is None else selected
    encoded = encode_terms(terms, selected, is_final)
    file = directory.write_arrays("terms", encode_statistics(df, counts, is_final) | get_stored_terms(encoded))
    max_group_bytes = int(np.diff(get_groups(encoded)[1]).max())
    first_term = terms.data[terms.offsets[selected[0]] : terms.offsets[selected[0] + 1]].tobytes()
    return (TermsRef(file, len(df), max_group_bytes, first_term if len(first_term) <= _MAX_FIRST_TERM_BYTES else None),)


def read_first_term(directory: Directory, part: TermsRef) -> bytes:
    if part.first_term is not None:
        return part.first_term
    file = directory.open(part.file)
    return take_terms(file.verifier, view_terms(file), np.zeros(1, np.int64)).to_bytes()[0]


def replace_statistics(directory: Directory, part: TermsRef, df: I64, counts: I64) -> TermsRef:
    """Write a copy of a vocabulary's file with other statistics."""
    with directory.scan(part.file) as file:
        file.read_bytes()
        arrays = encode_statistics(df, counts, should_pack=True) | get_stored_terms(view_terms(file))
        return msgspec.structs.replace(part, file=directory.write_arrays("terms", arrays))


def iter_run_statistics(directory: Directory, run: Run) -> Iterator[tuple[I64, I64]]:
    """Yield the df and the total count of every term, a file at a time."""
    for part in run:
        with directory.scan(part.file) as file:
            statistics = read_statistics(file, view_terms(file).size)
        yield statistics
