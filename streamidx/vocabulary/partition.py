"""Partitions the merge of several runs into term ranges that are independent and each fit in memory."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamidx.kernels.strings import Strings, strings_from_bytes
from streamidx.kernels.types import I64
from streamidx.storage.array_file import MappedFile
from streamidx.storage.directory import Directory
from streamidx.storage.manifest import TermsRef
from streamidx.vocabulary.runs import read_first_term
from streamidx.vocabulary.term_list import find_positions, get_groups, take_terms, view_terms

# What merging one range may hold. Fixed, so that a change of budget between two runs loses no finished range.
RANGE_BYTES = 40 << 20
# What merging holds for each term of the input, beside its text.
TERM_BYTES = 48
# Terms of other runs up to which a file of a vocabulary is updated alone. Its map then has two slices for each at most.
MAX_UPDATED_TERMS = 64

# Samples of each run for each range, which keeps a range within a quarter of its intended size.
_SAMPLES_PER_RANGE = 4
# A prefix of a term splits the terms as well as the whole one does.
_SAMPLE_BYTES = 1024
_MIN_PART_FRACTION = 8
_MAX_RANGE_RATIO = 1 + 1 / _SAMPLES_PER_RANGE


class PartSlice(NamedTuple):
    part: int
    start: int
    stop: int


def partition_terms(
    directory: Directory, parts: Sequence[TermsRef], run_count: int, reusable_count: int
) -> list[list[PartSlice]]:
    """Return the non-empty slices of each term range.

    The first `reusable_count` parts are an existing vocabulary. One that few other terms fall in is a whole range.
    """
    retained, boundaries = _find_retained_parts(directory, parts, reusable_count)
    changed = [part for i, part in enumerate(parts) if i not in retained]
    split_points = set(boundaries)
    if sum(_compute_cumulative_costs(directory.open(part.file))[-1] for part in changed) > RANGE_BYTES:
        step = max(1, RANGE_BYTES // (_SAMPLES_PER_RANGE * run_count))
        samples = [sample for part in changed for sample in _sample_terms(directory.open(part.file), step)]
        range_bytes = 0
        for term, cost in sorted([*samples, *((term, 0) for term in boundaries)]):
            if term in split_points or (range_bytes and range_bytes + cost > RANGE_BYTES):
                split_points.add(term)
                range_bytes = 0
            range_bytes += cost
    targets = strings_from_bytes(sorted(split_points))
    ranges: list[list[PartSlice]] = [[] for _ in range(targets.size + 1)]
    for i, part in enumerate(parts):
        bounds = np.array([0, *_find_positions(directory.open(part.file), targets), part.term_count])
        for term_range in np.flatnonzero(np.diff(bounds)).tolist():
            ranges[term_range].append(PartSlice(i, *bounds[term_range : term_range + 2].tolist()))
    return [slices for slices in ranges if slices]


def _find_retained_parts(directory: Directory, parts: Sequence[TermsRef], count: int) -> tuple[set[int], list[bytes]]:
    """Return which of the first `count` parts keep their bounds, and the terms at which those start and end."""
    if count < 2:
        return set(), []
    first_terms = [read_first_term(directory, part) for part in parts[:count]]
    costs = np.array([_compute_cumulative_costs(directory.open(part.file))[-1] for part in parts[:count]])
    targets, added_counts = strings_from_bytes(first_terms[1:]), np.zeros(count, np.int64)
    added_costs = np.zeros(count, np.int64)
    for part in parts[count:]:
        counts = np.diff([0, *_find_positions(directory.open(part.file), targets), part.term_count])
        added_counts += counts
        added_costs += counts * part.max_group_bytes
    # Small parts are merged again, so that they do not accumulate, and one that has outgrown a range is split.
    is_retained = (costs >= RANGE_BYTES // _MIN_PART_FRACTION) & (added_counts <= MAX_UPDATED_TERMS)
    is_retained &= (added_counts == 0) | (costs + added_costs <= RANGE_BYTES * _MAX_RANGE_RATIO)
    boundaries = [first_terms[i] for i in range(1, count) if is_retained[i - 1] or is_retained[i]]
    return set(np.flatnonzero(is_retained).tolist()), boundaries


def _compute_cumulative_costs(file: MappedFile) -> I64:
    """The bytes that it takes to merge a part up to each group of its terms, and to its end."""
    bits, text_starts = get_groups(view_terms(file))
    return file.verify(text_starts) + np.arange(len(text_starts)) * (TERM_BYTES << bits)


def _sample_terms(file: MappedFile, step: int) -> list[tuple[bytes, int]]:
    """Terms about `step` bytes of merging apart, each with the cost of the interval that it starts."""
    costs, terms = _compute_cumulative_costs(file), view_terms(file)
    group_bits, _ = get_groups(terms)
    groups = np.flatnonzero(np.diff(costs[:-1] // step, prepend=-1))
    heads = [term[:_SAMPLE_BYTES] for term in take_terms(file.verifier, terms, groups << group_bits).to_bytes()]
    return list(zip(heads, np.diff(costs[groups], append=costs[-1]).tolist(), strict=True))


def _find_positions(file: MappedFile, targets: Strings) -> list[int]:
    return find_positions(file.verifier, view_terms(file), targets)
