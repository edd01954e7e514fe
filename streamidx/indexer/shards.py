"""The weighing stage: concatenates consecutive segment parts into shards, and computes their weights."""

import itertools
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from streamidx.execution.task_runner import TaskRunner
from streamidx.indexer.compound_files import write_items
from streamidx.indexer.reweighing import ReweighShardsTask, WrittenShard
from streamidx.indexer.segments import Segment, SegmentPart
from streamidx.iteration import group_by_size
from streamidx.kernels.types import I64
from streamidx.postings.encoding import MAX_ROWS, Postings, encode_postings, store_postings, view_postings
from streamidx.postings.gamma import encode_gamma
from streamidx.postings.inverted import concatenate_rows
from streamidx.postings.norms import compute_norms
from streamidx.postings.positions import is_inverted, write_positions
from streamidx.postings.row_lengths import decode_lengths
from streamidx.postings.term_ids import encode_term_ids
from streamidx.postings.tokens import concatenate_tokens
from streamidx.postings.weights import Weights, write_weights
from streamidx.storage.directory import Directory
from streamidx.storage.files import FORMAT_VERSION, Record, iter_file_refs
from streamidx.storage.manifest import PostingsRef, ShardRef, VocabularyRef
from streamidx.vocabulary.ordinal_map import DF_BITS, DF_MASK, OrdinalMap, remap_keys
from streamidx.vocabulary.reader import Vocabulary
from streamidx.vocabulary.runs import Run, count_terms
from streamidx.weighting import WeightingScheme, compute_idfs

# Peak memory for rewriting a shard. Fixed, so that any budget can update an index that another one built.
SHARD_BYTES = 104 << 20
# An existing shard's terms are spread over its whole ordinal map, so several shards share one scan of that.
# A task takes shards until it has one term per this many vocabulary terms, within the two limits below.
_TERMS_READ_PER_TERM = 16
_MAX_TASK_TERMS, _MAX_TASK_SHARDS = 2_000_000, 8
# Shards from which each task writes compound files, so that the commit has no need to copy them into such files.
_MIN_COMPOUND_SHARDS = 32


class WriteShardsTask(Record, frozen=True):
    """Writes one shard for each group of parts."""

    groups: tuple[tuple[SegmentPart, ...], ...]
    ordinal_maps: tuple[OrdinalMap, ...]  # one for each part of each group
    vocabulary: VocabularyRef
    scheme: WeightingScheme
    is_compound: bool

    @property
    def memory(self) -> int:
        term_count = sum(part.postings.term_count for group in self.groups for part in group)
        max_shard_bytes = max(sum(part.memory for part in group) for group in self.groups)
        return max(32 * term_count, 8 * term_count + max_shard_bytes)

    def run(self, directory: Directory) -> tuple[WrittenShard, ...]:
        vocabulary = Vocabulary(self.vocabulary, directory)
        keys = deque(self._compute_term_keys(directory, vocabulary))

        def write_shard(output: Directory, group: Sequence[SegmentPart]) -> WrittenShard:
            return self._write_shard(output, vocabulary, group, [keys.popleft() for _ in group])

        return write_items(directory, self.groups, write_shard, self.is_compound)

    def _compute_term_keys(self, directory: Directory, vocabulary: Vocabulary) -> list[I64]:
        """Return the term key, with the new term id and df, of each posting list of each part."""
        readers = [part.open(directory) for group in self.groups for part in group]
        keys, without_df = [], []
        for reader, ordinal_map in zip(readers, self.ordinal_maps, strict=True):
            keys.append(reader.read_term_ids() << DF_BITS)
            # Terms that the merge did not change keep their df. A single chunk and a format 1 shard store none.
            if not all(map_slice.file for map_slice in ordinal_map):
                if (df := reader.read_df()) is None:
                    without_df.append(keys[-1])
                else:
                    keys[-1] |= df
        remap_keys(directory, self.ordinal_maps, keys)
        for part_keys in without_df:
            part_keys |= vocabulary.read_unpruned_df(part_keys >> DF_BITS)
        return keys

    def _write_shard(
        self, directory: Directory, vocabulary: Vocabulary, parts: Sequence[SegmentPart], part_keys: list[I64]
    ) -> WrittenShard:
        postings, encoded, lengths, keys = _merge_postings(directory, parts, part_keys)
        term_ids, df = keys >> DF_BITS, keys & DF_MASK
        idfs = compute_idfs(self.scheme, vocabulary.mask_pruned(term_ids, df))
        norms, nonzero_count = compute_norms(self.scheme, encoded, lengths, idfs)
        weights = write_weights(directory, Weights(encode_term_ids(term_ids), *norms), encode_gamma(df))
        del encoded, term_ids, df, idfs

        positions = parts[0].positions
        if positions and not (_is_whole_file(parts) and is_inverted(directory.open(positions.file))):
            sequences = [part.read_tokens(directory, k) for part, k in zip(parts, part_keys, strict=True)]
            positions = write_positions(directory, concatenate_tokens(sequences, keys))
        inputs = tuple((part.postings.file.name, part.row_count) for part in parts)
        return WrittenShard(ShardRef(postings, weights, nonzero_count, positions), inputs)


def _merge_postings(
    directory: Directory, parts: Sequence[SegmentPart], part_keys: list[I64]
) -> tuple[PostingsRef, Postings, I64, I64]:
    """Return the shard's postings file and its content, the rows' lengths, and the lists' term keys."""
    if _is_whole_file(parts):
        file = directory.open(parts[0].postings.file)
        file.read_bytes()
        return parts[0].postings, view_postings(file), decode_lengths(file), part_keys[0]
    lists, lengths, keys = concatenate_rows([p.read(directory, k) for p, k in zip(parts, part_keys, strict=True)])
    encoded = encode_postings(lists, len(lengths))
    return store_postings(directory, encoded, lists.size, lengths), encoded, lengths, keys


def _is_whole_file(parts: Sequence[SegmentPart]) -> bool:
    return len(parts) == 1 and parts[0].mask is None and parts[0].postings.file.format_version == FORMAT_VERSION


class _ShardInput(NamedTuple):
    part: SegmentPart
    ordinal_map: OrdinalMap
    consumed_run: Run


def _count_posting_lists(group: Sequence[_ShardInput]) -> int:
    return sum(item.part.postings.term_count for item in group)


def write_shards(
    runner: TaskRunner,
    segments: Sequence[Segment],
    ordinal_maps: Sequence[OrdinalMap],
    vocabulary: VocabularyRef,
    scheme: WeightingScheme,
) -> tuple[ShardRef, ...]:
    # A chunk's run is deleted only together with its postings, so that it stays reusable if another source changes.
    reused = set(vocabulary.parts)
    inputs = [
        _ShardInput(part, ordinal_map, tuple(set(segment.run) - reused) if len(segment.parts) == 1 else ())
        for segment, ordinal_map in zip(segments, ordinal_maps, strict=True)
        for part in segment.parts
        if part.row_count
    ]
    groups = [
        group
        for _, items in itertools.groupby(inputs, lambda item: item.part.positions is None)
        for group in group_by_size(items, lambda i: i.part.memory, SHARD_BYTES, MAX_ROWS, lambda i: i.part.row_count)
    ]
    max_terms = min(count_terms(vocabulary.parts) // _TERMS_READ_PER_TERM, _MAX_TASK_TERMS)
    batches = [
        batch
        for _, similar_groups in itertools.groupby(groups, _get_retained_shard_map)
        for batch in group_by_size(similar_groups, _count_posting_lists, max_terms, _MAX_TASK_SHARDS)
    ]
    results = runner.run(
        "Weighing",
        [_make_task(batch, vocabulary, scheme, len(groups) >= _MIN_COMPOUND_SHARDS) for batch in batches],
        lambda i: iter_file_refs([(item.part, item.consumed_run) for group in batches[i] for item in group]),
    )
    return tuple(written.shard for result in results for written in result)


def _get_retained_shard_map(group: Sequence[_ShardInput]) -> OrdinalMap | None:
    """Return the ordinal map of a group that is an existing shard whose postings stay as they are, and else None."""
    return group[0].ordinal_map if group[0].part.weights and _is_whole_file([item.part for item in group]) else None


def _make_task(
    batch: Sequence[Sequence[_ShardInput]], vocabulary: VocabularyRef, scheme: WeightingScheme, is_compound: bool
) -> WriteShardsTask | ReweighShardsTask:
    if (ordinal_map := _get_retained_shard_map(batch[0])) is not None:
        return ReweighShardsTask(tuple(group[0].part for group in batch), ordinal_map, vocabulary, scheme, is_compound)
    groups = tuple(tuple(item.part for item in group) for group in batch)
    return WriteShardsTask(
        groups, tuple(item.ordinal_map for group in batch for item in group), vocabulary, scheme, is_compound
    )
