"""The three stages of `dedupe`: sign each shard, bucket each range of keys, and verify each shard's candidates."""

from collections.abc import Iterator

import numpy as np

from streamidx.deduplication.jaccard import BYTES_PER_TOKEN, Matches, verify_candidates
from streamidx.deduplication.lsh import MAX_LISTED_ROWS, Banding, add_to_buckets, allocate_buckets, compute_band_keys
from streamidx.deduplication.ngrams import RowTokens, make_row_tokens, measure_longest_row
from streamidx.kernels.sparse import compute_offsets, sort_unique
from streamidx.kernels.types import I64, U32
from streamidx.options import MB
from streamidx.reader.index_reader import SnapshotRef
from streamidx.storage.directory import Directory
from streamidx.storage.files import FileRef, Record
from streamidx.storage.scratch import open_scratch, write_scratch

# Keys that are added to the buckets at once, and candidate pairs that a task holds.
_KEYS_PER_CALL, _MAX_PAIRS = 1 << 15, 1 << 20
_BYTES_PER_KEY, _BYTES_PER_PAIR = 28, 64
_ROW_MASK = 0xFFFFFFFF


class SignedShard(Record, frozen=True):
    tokens: FileRef  # RowTokens, and each row's number of distinct n-grams
    band_keys: FileRef
    first_row: int
    row_count: int
    longest_row: int


class CandidateFile(Record, frozen=True):
    """Candidate pairs for the rows of consecutive shards."""

    file: FileRef
    first_shard: int
    stop_shard: int


class SignTask(Record, frozen=True):
    index: SnapshotRef
    shard: int
    n: int
    banding: Banding
    cell_bits: int
    memory: int

    def run(self, directory: Directory) -> SignedShard:
        shard = self.index.open().shards[self.shard]
        rows = make_row_tokens(shard.read_tokens())
        band_keys, set_sizes = compute_band_keys(rows, self.n, self.banding, self.cell_bits)
        tokens_file = write_scratch(directory, offsets=rows.offsets, tokens=rows.tokens, set_sizes=set_sizes)
        keys_file = write_scratch(directory, **band_keys._asdict())
        return SignedShard(tokens_file, keys_file, shard.first_row, shard.row_count, measure_longest_row(rows))


class BucketTask(Record, frozen=True):
    """Streams one range of cells from every shard, in row order, through a table of its buckets."""

    shards: tuple[SignedShard, ...]
    start_cell: int
    stop_cell: int
    expected_keys: int

    @property
    def memory(self) -> int:
        return _BYTES_PER_KEY * self.expected_keys + 24 * _MAX_PAIRS + 8 * MB

    def run(self, directory: Directory) -> list[CandidateFile]:
        buckets, buffer = allocate_buckets(self.expected_keys), np.empty(_KEYS_PER_CALL * MAX_LISTED_ROWS, np.int64)
        files: list[CandidateFile] = []
        pending: list[tuple[int, I64]] = []
        pending_count = 0
        for position, shard in enumerate(self.shards):
            with open_scratch(directory, shard.band_keys) as file:
                first, last = file.read("cell_offsets", self.start_cell, self.stop_cell + 1)[[0, -1]].tolist()
                for start in range(first, last, _KEYS_PER_CALL):
                    keys, rows = (
                        file.read(name, start, min(start + _KEYS_PER_CALL, last)) for name in ("keys", "rows")
                    )
                    if count := add_to_buckets(buckets, keys, rows, shard.first_row, buffer):
                        pending.append((position, buffer[:count].copy()))
                        pending_count += count
                    if pending_count >= _MAX_PAIRS:
                        files.append(_write_candidates(directory, pending))
                        pending, pending_count = [], 0
        return [*files, _write_candidates(directory, pending)] if pending else files


def _write_candidates(directory: Directory, pending: list[tuple[int, I64]]) -> CandidateFile:
    positions, arrays = zip(*pending, strict=True)
    sizes = np.bincount(np.array(positions) - positions[0], list(map(len, arrays))).astype(np.int64)
    file = write_scratch(directory, shard_offsets=compute_offsets(sizes), pairs=np.concatenate(arrays))
    return CandidateFile(file, positions[0], positions[-1] + 1)


class VerifyTask(Record, frozen=True):
    """Compares the last shard's rows with their candidates, earliest first, and writes each one's first match."""

    shards: tuple[SignedShard, ...]  # up to the one to verify
    candidates: tuple[CandidateFile, ...]
    n: int
    threshold: float

    @property
    def memory(self) -> int:
        longest_row = max(shard.longest_row for shard in self.shards)
        token_bytes = 3 * max(shard.tokens.size for shard in self.shards)
        return token_bytes + BYTES_PER_TOKEN * longest_row + _BYTES_PER_PAIR * _MAX_PAIRS

    def run(self, directory: Directory) -> FileRef:
        shard = self.shards[-1]
        matches = Matches(np.full(shard.row_count, -1), np.zeros(shard.row_count))
        first_rows = np.array([earlier.first_row for earlier in self.shards])
        with open_scratch(directory, shard.tokens) as file:
            rows, set_sizes = RowTokens(file.read("offsets"), file.read("tokens")), file.read("set_sizes")
            for pairs in self._iter_pairs(directory):
                owners = (first_rows.searchsorted(pairs & _ROW_MASK, "right") - 1).astype(np.uint32)
                sizes = np.bincount(owners)
                groups = np.split(pairs[owners.argsort(kind="stable")], sizes.cumsum()[:-1])
                for earlier, group in zip(self.shards, groups, strict=False):
                    if len(group := group[matches.rows[group >> 32] < 0]):
                        self._verify_group(directory, rows, set_sizes, earlier, group, matches)
        duplicates = np.flatnonzero(matches.rows >= 0)
        return write_scratch(
            directory,
            rows=duplicates + shard.first_row,
            originals=matches.rows[duplicates],
            similarities=matches.similarities[duplicates],
        )

    def _iter_pairs(self, directory: Directory) -> Iterator[I64]:
        """Yield the sorted, distinct pairs of consecutive ranges of rows. A range is halved while it has too many."""
        position, ranges = len(self.shards) - 1, [(0, self.shards[-1].row_count)]
        while ranges:
            (start, stop), pairs, pending, pending_count = ranges.pop(), np.empty(0, np.int64), [], 0
            for candidates in self.candidates:
                with open_scratch(directory, candidates.file) as file:
                    shard = position - candidates.first_shard
                    added = file.read("pairs", *file.read("shard_offsets", shard, shard + 2).tolist())
                    pending.append(added[(added >= start << 32) & (added < stop << 32)])
                pending_count += len(pending[-1])
                if pending_count >= _MAX_PAIRS or candidates is self.candidates[-1]:
                    pairs, pending, pending_count = sort_unique(np.concatenate([pairs, *pending])), [], 0
                    while len(pairs) > _MAX_PAIRS:
                        ranges.append((middle := (start + stop) // 2, stop))
                        pairs, stop = pairs[: pairs.searchsorted(middle << 32)], middle
            yield pairs

    def _verify_group(
        self, directory: Directory, rows: RowTokens, set_sizes: U32, earlier: SignedShard, pairs: I64, matches: Matches
    ) -> None:
        candidates, is_needed = (pairs & _ROW_MASK) - earlier.first_row, np.zeros(earlier.row_count, bool)
        is_needed[candidates] = True
        needed = np.flatnonzero(is_needed)
        with open_scratch(directory, earlier.tokens) as file:
            tokens = RowTokens(*file.gather("tokens", file.take("offsets", needed), file.take("offsets", needed + 1)))
            sizes = file.take("set_sizes", needed)
        indices = pairs >> 32, np.cumsum(is_needed)[candidates] - 1
        earlier_rows = needed + earlier.first_row
        verify_candidates(rows, set_sizes, tokens, sizes, earlier_rows, indices, self.n, self.threshold, matches)
