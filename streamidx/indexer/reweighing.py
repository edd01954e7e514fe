"""Updates the weights of shards whose postings stay as they are. Every write does this to nearly all shards."""

from typing import NamedTuple

from streamidx.indexer.compound_files import write_items
from streamidx.indexer.segments import SegmentPart
from streamidx.kernels.types import I64
from streamidx.postings.encoding import view_postings
from streamidx.postings.gamma import GammaCodes, decode_gamma, replace_blocks
from streamidx.postings.norms import compute_norms
from streamidx.postings.row_lengths import decode_lengths
from streamidx.postings.term_ids import find_blocks, renumber_blocks, take_blocks
from streamidx.postings.weights import Weights, view_df, view_weights, write_weights
from streamidx.storage.directory import Directory
from streamidx.storage.files import Record
from streamidx.storage.manifest import ShardRef, VocabularyRef
from streamidx.vocabulary.ordinal_map import DF_BITS, DF_MASK, OrdinalMap, find_changed_ranges, remap_keys
from streamidx.vocabulary.reader import Vocabulary
from streamidx.weighting import WeightingScheme, compute_idfs


class WrittenShard(Record, frozen=True):
    shard: ShardRef
    inputs: tuple[tuple[str, int], ...] = ()  # the name and row count of each postings file merged into it


class _PreviousWeights(NamedTuple):
    weights: Weights
    df: GammaCodes
    changed_blocks: I64  # of the term ids and the df
    keys: I64  # the term keys in those blocks


class ReweighShardsTask(Record, frozen=True):
    """Only the blocks of term ids and df that the map changes are encoded again. Norms take a pass over the lists."""

    parts: tuple[SegmentPart, ...]
    ordinal_map: OrdinalMap
    vocabulary: VocabularyRef
    scheme: WeightingScheme
    is_compound: bool

    @property
    def memory(self) -> int:
        max_shard_bytes = max(part.postings.file.size + 64 * part.postings.term_count for part in self.parts)
        return 24 * sum(part.postings.term_count for part in self.parts) + max_shard_bytes

    def run(self, directory: Directory) -> tuple[WrittenShard, ...]:
        vocabulary, changed_ranges = Vocabulary(self.vocabulary, directory), find_changed_ranges(self.ordinal_map)
        inputs = [_read_weights(directory, part, *changed_ranges) for part in self.parts]
        remap_keys(directory, [self.ordinal_map] * len(inputs), [previous.keys for previous in inputs])

        def reweigh_shard(output: Directory, part: SegmentPart) -> WrittenShard:
            return self._reweigh_shard(output, vocabulary, part, inputs.pop(0))

        return write_items(directory, self.parts, reweigh_shard, self.is_compound)

    def _reweigh_shard(
        self, directory: Directory, vocabulary: Vocabulary, part: SegmentPart, previous: _PreviousWeights
    ) -> WrittenShard:
        term_ids = renumber_blocks(previous.weights.term_ids, previous.changed_blocks, previous.keys >> DF_BITS)
        df_codes = replace_blocks(previous.df, previous.changed_blocks, previous.keys & DF_MASK)
        df = decode_gamma(df_codes)
        if self.vocabulary.columns:
            df = vocabulary.mask_pruned(take_blocks(term_ids), df)
        idfs = compute_idfs(self.scheme, df, overwrite_df=True)
        with directory.scan(part.postings.file) as file:
            file.read_bytes()
            postings, lengths = view_postings(file), decode_lengths(file)
            norms, nonzero_count = compute_norms(self.scheme, postings, lengths, idfs, previous.weights.bounds)
        weights = write_weights(directory, Weights(term_ids, *norms), df_codes)
        return WrittenShard(ShardRef(part.postings, weights, nonzero_count, part.positions))


def _read_weights(directory: Directory, part: SegmentPart, starts: I64, stops: I64) -> _PreviousWeights:
    """`starts` and `stops` are the ranges of term ids that change."""
    assert part.weights is not None
    with directory.scan(part.weights) as file:
        file.read_bytes()
        weights, df = view_weights(file), view_df(file)
        blocks = find_blocks(weights.term_ids, starts, stops)
        keys = take_blocks(weights.term_ids, blocks) << DF_BITS | decode_gamma(df, blocks)
    return _PreviousWeights(weights, df, blocks, keys)
