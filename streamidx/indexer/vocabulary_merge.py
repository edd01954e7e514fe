"""Merges the segments' runs into one vocabulary, a bounded number at a time and in parallel by term range."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import msgspec

from streamidx.errors import InputError, LimitError
from streamidx.execution.task_runner import TaskRunner
from streamidx.options import MB, Weighting
from streamidx.storage.directory import Directory
from streamidx.storage.files import FORMAT_VERSION, FileRef, Record
from streamidx.storage.manifest import TermsRef, VocabularyRef
from streamidx.vocabulary.merge import MergedRange, RunSlice, merge_range, update_part
from streamidx.vocabulary.ordinal_map import MapSlice, OrdinalMap, clip_map, compose_maps
from streamidx.vocabulary.partition import MAX_UPDATED_TERMS, RANGE_BYTES, PartSlice, partition_terms
from streamidx.vocabulary.pruning import compute_df_bounds, prune_vocabulary
from streamidx.vocabulary.runs import Run, count_terms

# Columns are 32-bit signed integers in SciPy.
MAX_TERMS = 2**31 - 1
# Runs merged at once. Every range reads a little of each, so the cost of opening them grows with the square of this.
FAN_IN = 96
# A range cannot split a front-coded group, so runs with very long terms are merged fewer at a time.
_MAX_TOTAL_GROUP_BYTES = 32 * MB
# Compressing the run of a single chunk takes one more merge, which would save under 200 kB at this size.
_MAX_UNCOMPRESSED_TERMS = 20_000


class PartitionTermsTask(Record, frozen=True):
    runs: tuple[Run, ...]
    reusable_count: int

    @property
    def memory(self) -> int:
        return RANGE_BYTES

    def run(self, directory: Directory) -> list[list[PartSlice]]:
        parts = [part for run in self.runs for part in run]
        return partition_terms(directory, parts, len(self.runs), self.reusable_count)


class MergeRangeTask(Record, frozen=True):
    run_slices: tuple[RunSlice, ...]
    is_final: bool
    memory: int
    part: TermsRef | None = None  # a whole file of the existing vocabulary, if `run_slices` have few terms to add to it

    def run(self, directory: Directory) -> MergedRange:
        if self.part:
            return update_part(directory, self.part, self.run_slices)
        return merge_range(directory, self.run_slices, self.is_final)


class ComposeMapsTask(Record, frozen=True):
    lower: FileRef
    upper: OrdinalMap

    @property
    def memory(self) -> int:
        return 2 * RANGE_BYTES

    def run(self, directory: Directory) -> FileRef:
        return compose_maps(directory, self.lower, self.upper)


class PruneTask(Record, frozen=True):
    vocabulary: Run
    weighting: Weighting
    document_count: int
    may_be_empty: bool

    @property
    def memory(self) -> int:
        return RANGE_BYTES + count_terms(self.vocabulary) // 2

    def run(self, directory: Directory) -> VocabularyRef:
        pruned = prune_vocabulary(directory, self.vocabulary, self.weighting, self.document_count)
        if not pruned.column_count and not self.may_be_empty:
            raise InputError(self._format_all_pruned_error())
        return pruned

    def _format_all_pruned_error(self) -> str:
        options, term_count = self.weighting, count_terms(self.vocabulary)
        min_df, max_df = compute_df_bounds(options, self.document_count)
        causes = [f"--min-df {options.min_df}"] * (min_df > 1) + [f"--max-df {options.max_df}"] * (
            max_df < self.document_count
        )
        return (
            f"{' with '.join(causes)} prunes all {term_count:,} terms: it keeps those that are in at least "
            f"{min_df:,} and at most {max_df:,} of the {self.document_count:,} documents. Loosen it; "
            "1 is a count of documents, and 1.0 a share."
        )


@dataclass
class _MergeNode:
    """A run in the merge tree."""

    run: Run
    children: Sequence["_MergeNode"] = ()
    map_sizes: dict[FileRef, int] = field(default_factory=dict)  # the map file of each range, and its output's size
    ordinal_map: OrdinalMap = ()  # into the parent's run, and in the end into the vocabulary


def merge_runs(runner: TaskRunner, runs: Sequence[Run], is_first_reusable: bool) -> tuple[Run, list[OrdinalMap]]:
    """Return the merged run, and for each input run the map from its term ordinals to the merged run's.

    If the first run is an existing vocabulary, its files that no other run changes become part of the result.
    """
    leaves = [_MergeNode(run, ordinal_map=(MapSlice(None, 0, count_terms(run), 0),)) for run in runs]
    level = [leaf for leaf in leaves if leaf.run]
    base = leaves[0] if is_first_reusable and _is_current(leaves[0].run) else None
    while len(level) > 1 or (level and _needs_rewrite(level[0], base)):
        groups = [[level[i] for i in group] for group in _plan_merge_level([node.run for node in level])]
        if len(groups) == 1:
            # The existing vocabulary goes first, as `partition_terms` expects.
            inputs = sorted(level, key=lambda node: node is not base)
            level = _merge_groups(runner, [inputs], is_final=True, reused=base if inputs[0] is base else None)
        else:
            merged = _merge_groups(runner, [group for group in groups if len(group) > 1], is_final=False)
            level = [*(group[0] for group in groups if len(group) == 1), *merged]
    run = level[0].run if level else ()
    if (term_count := count_terms(run)) > MAX_TERMS:
        raise LimitError(
            f"The corpus has {term_count:,} distinct terms, and an index holds {MAX_TERMS:,}. Split the corpus."
        )
    _compose_maps(runner, [child for root in level for child in root.children])
    return run, [leaf.ordinal_map for leaf in leaves]


def _needs_rewrite(node: _MergeNode, base: _MergeNode | None) -> bool:
    """Whether the only run is in an earlier format, or is a chunk's that is worth compressing."""
    is_chunk = not node.children and node is not base
    return not _is_current(node.run) or (is_chunk and count_terms(node.run) > _MAX_UNCOMPRESSED_TERMS)


def _is_current(run: Run) -> bool:
    return all(part.file.format_version == FORMAT_VERSION for part in run)


def _compose_maps(runner: TaskRunner, nodes: Sequence[_MergeNode]) -> None:
    """Push the maps down the tree, so that weighing a chunk reads one short map however large the vocabulary is."""
    while nodes := [node for node in nodes if node.children]:
        tasks = [
            ComposeMapsTask(file, clip_map(node.ordinal_map, stop - size, stop))
            for node in nodes
            for (file, size), stop in zip(node.map_sizes.items(), accumulate(node.map_sizes.values()), strict=True)
        ]
        results = runner.run("Mapping terms", tasks, lambda position: [tasks[position].lower])  # noqa: B023
        composed = dict(zip((task.lower for task in tasks), results, strict=True))
        nodes = [child for node in nodes for child in node.children]
        for node in nodes:
            node.ordinal_map = tuple(
                MapSlice(composed[s.file], s.offset, s.size, 0) for s in node.ordinal_map if s.file
            )


def _plan_merge_level(runs: Sequence[Run]) -> list[list[int]]:
    if len(runs) <= 2 or (len(runs) <= FAN_IN and sum(map(_get_max_group_bytes, runs)) <= _MAX_TOTAL_GROUP_BYTES):
        return [list(range(len(runs)))]
    # A run with more than half of all terms, such as an existing vocabulary, is merged only at the last level.
    sizes = [count_terms(run) for run in runs]
    half = sum(sizes) / 2
    even_fan_in = -(-len(runs) // -(-len(runs) // FAN_IN))
    groups: list[list[int]] = [[]]
    group_bytes = 0
    for position, run in enumerate(runs):
        if sizes[position] > half:
            groups.insert(0, [position])
            continue
        group_bytes += _get_max_group_bytes(run)
        if len(groups[-1]) >= 2 and (len(groups[-1]) >= even_fan_in or group_bytes > _MAX_TOTAL_GROUP_BYTES):
            groups.append([])
            group_bytes = _get_max_group_bytes(run)
        groups[-1].append(position)
    return groups


def _get_max_group_bytes(run: Run) -> int:
    return max(part.max_group_bytes for part in run)


def _merge_groups(
    runner: TaskRunner, groups: Sequence[Sequence[_MergeNode]], is_final: bool, reused: _MergeNode | None = None
) -> list[_MergeNode]:
    """Merge each group into a parent node, and set its members' maps."""
    reusable_count = len(reused.run) if reused else 0
    partition_tasks = [PartitionTermsTask(tuple(node.run for node in group), reusable_count) for group in groups]
    partitions = runner.run("Dividing terms", partition_tasks)
    plans = [
        [_plan_range(group, slices, is_final, reusable_count) for slices in partition]
        for group, partition in zip(groups, partitions, strict=True)
    ]
    tasks = [task for plan in plans for task in plan if isinstance(task, MergeRangeTask)]
    results = iter(runner.run("Merging terms", tasks))
    parents = []
    for group, partition, plan in zip(groups, partitions, plans, strict=True):
        outputs = [next(results) if isinstance(step, MergeRangeTask) else step for step in plan]
        parents.append(_make_parent(group, partition, outputs))
        runner.journal.schedule_deletion([part.file for node in group if node.children for part in node.run])
    return parents


def _plan_range(
    group: Sequence[_MergeNode], slices: Sequence[PartSlice], is_final: bool, reusable_count: int
) -> MergeRangeTask | TermsRef:
    """Return the task that merges a range, or the existing file that is the whole range."""
    parts = [part for node in group for part in node.run]
    first, others = parts[slices[0].part], slices[1:]
    is_update = slices[0].part < reusable_count and slices[0] == (slices[0].part, 0, first.term_count)
    is_update &= sum(stop - start for _, start, stop in others) <= MAX_UPDATED_TERMS
    if is_update and not others:
        return first
    memory = 2 * (RANGE_BYTES + sum(parts[part].max_group_bytes for part, _, _ in slices))
    run_slices = tuple(RunSlice(parts[i].file, start, stop) for i, start, stop in (others if is_update else slices))
    return MergeRangeTask(run_slices, is_final, memory, first if is_update else None)


def _make_parent(
    group: Sequence[_MergeNode], partition: Sequence[Sequence[PartSlice]], outputs: Sequence[MergedRange | TermsRef]
) -> _MergeNode:
    owners = [position for position, node in enumerate(group) for _ in node.run]
    maps: list[list[MapSlice]] = [[] for _ in group]
    parent, first_ordinal = _MergeNode((), group), 0
    for slices, output in zip(partition, outputs, strict=True):
        run, map_file = (output.run, output.map) if isinstance(output, MergedRange) else ((output,), None)
        offset = 0
        part_map = output.part_map if isinstance(output, MergedRange) else ()
        maps[0] += (msgspec.structs.replace(item, base=first_ordinal + item.base) for item in part_map)
        for part, start, stop in slices[bool(part_map) :]:
            maps[owners[part]].append(MapSlice(map_file, offset, stop - start, first_ordinal))
            offset += stop - start
        if map_file:
            parent.map_sizes[map_file] = count_terms(run)
        parent.run += run
        first_ordinal += count_terms(run)
    for node, ordinal_map in zip(group, maps, strict=True):
        node.ordinal_map = tuple(ordinal_map)
    return parent
