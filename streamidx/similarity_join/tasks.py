"""The tasks of `neighbors`. Each searches the shards for one range of rows, and writes files of pairs."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Annotated, NamedTuple

import numpy as np

from streamidx.kernels.sparse import compute_offsets
from streamidx.kernels.types import F32, I64, U8
from streamidx.options import Ranking
from streamidx.postings.encoding import MAX_ROWS
from streamidx.postings.reader import ShardReader
from streamidx.reader.index_reader import IndexReader, SnapshotRef
from streamidx.search.exhaustive import has_few_rows
from streamidx.search.row_filter import ALL_ROWS, exclude_row_ranges
from streamidx.search.scorer import Scorer, make_scorer
from streamidx.search.top_k import Matches, ShardSet, TopKSearch, iter_matches_above
from streamidx.similarity_join.query_rows import QueryRows, RowRange
from streamidx.similarity_join.templates import NO_TEMPLATE, Templates, find_templates, search_candidates
from streamidx.similarity_join.union_find import UnionFind
from streamidx.storage.directory import Directory
from streamidx.storage.files import FileRef, Record

# Pairs that a task buffers before writing a file, and the peak bytes per pair, including the search's buffers.
MAX_BUFFERED_PAIRS, _BYTES_PER_PAIR = 1 << 17, 200


class Pairs(NamedTuple):
    rows: Annotated[I64, "rows"]
    neighbors: Annotated[I64, "neighbors"]
    scores: Annotated[F32, "scores"]

    def take(self, selection: np.ndarray | slice) -> "Pairs":
        return Pairs(self.rows[selection], self.neighbors[selection], self.scores[selection])


def read_pairs(directory: Directory, ref: FileRef) -> Pairs:
    file = directory.open(ref)
    return Pairs(file.read("pairs.rows"), file.read("pairs.neighbors"), file.read("pairs.scores"))


def rebatch_pairs(parts: Iterable[Pairs]) -> Iterator[Pairs]:
    """Yield the same pairs in batches of exactly MAX_BUFFERED_PAIRS, except the last."""
    buffered: list[Pairs] = []
    capacity = MAX_BUFFERED_PAIRS
    for part in parts:
        while len(part.rows) >= capacity:
            yield _concatenate_pairs([*buffered, part.take(slice(capacity))])
            buffered, part, capacity = [], part.take(slice(capacity, None)), MAX_BUFFERED_PAIRS
        if len(part.rows):
            buffered.append(part)
            capacity -= len(part.rows)
    if buffered:
        yield _concatenate_pairs(buffered)


def _concatenate_pairs(parts: Sequence[Pairs]) -> Pairs:
    return Pairs(*map(np.concatenate, zip(*parts, strict=True)))


class _TaskContext(NamedTuple):
    """The open state of a running task."""

    directory: Directory
    reader: IndexReader
    scorer: Scorer
    query_rows: QueryRows

    def iter_shards(self, positions: Iterable[int]) -> Iterator[tuple[int, ShardReader]]:
        """Yield shards, and release the pages of each before the next."""
        for position in positions:
            shard = self.reader.shards[position]
            try:
                yield position, shard
            finally:
                shard.release()


class JoinTask(Record, frozen=True):
    snapshot_ref: SnapshotRef
    shard_bytes: int  # the most that searching one shard takes
    row_range: RowRange

    @property
    def memory(self) -> int:
        return self.row_range.memory + self.shard_bytes + MAX_BUFFERED_PAIRS * _BYTES_PER_PAIR

    def run(self, directory: Directory) -> tuple[FileRef, ...]:
        reader = self.snapshot_ref.open()
        scorer = make_scorer(reader, Ranking())
        shard = self.row_range.get_shard(reader, directory)
        # Such a shard is read for the queries, and again for their exhaustive search.
        with shard.retain_postings() if self.row_range.is_indexed and has_few_rows(shard) else nullcontext():
            context = _TaskContext(directory, reader, scorer, self.row_range.read(reader, directory, scorer))
            batches = rebatch_pairs(self._iter_pairs(context))
            return tuple(directory.write_arrays("pairs", {"pairs": pairs}) for pairs in batches)

    def _iter_pairs(self, context: _TaskContext) -> Iterator[Pairs]:
        raise NotImplementedError


class TopKTask(JoinTask, frozen=True):
    """Each document's top k neighbors, ordered by row and then by descending score."""

    k: int
    min_score: float

    @property
    def memory(self) -> int:
        return super().memory + max(0, self.k - MAX_BUFFERED_PAIRS) * _BYTES_PER_PAIR // 2

    def _iter_pairs(self, context: _TaskContext) -> Iterator[Pairs]:
        # Duplicates share one query. An indexed document matches itself, so its query needs one extra hit.
        originals, hit_count = context.query_rows.find_originals(), self.k + self.row_range.is_indexed
        templates = find_templates(context.query_rows, originals, hit_count)
        for batch in context.query_rows.iter_batches(
            np.arange(len(originals)), max(1, MAX_BUFFERED_PAIRS // hit_count)
        ):
            # The queries without a template sort first.
            has_template = templates.first_rows[batch] != NO_TEMPLATE
            keys, query_indices = np.unique(originals[batch] + has_template * len(originals), return_inverse=True)
            direct_rows, templated_rows = np.split(keys % len(originals), [keys.searchsorted(len(originals))])
            parts = (
                [self._search_top_k(context, context.query_rows, direct_rows, hit_count)] if len(direct_rows) else []
            )
            if len(templated_rows):
                parts.append(self._search_by_template(context, templates, templated_rows, hit_count))
            matches = Matches(*map(np.concatenate, zip(*parts, strict=True)))
            sizes = matches.sizes[query_indices]
            starts = compute_offsets(sizes)
            ranks = np.arange(starts[-1]) - np.repeat(starts[:-1], sizes)
            hits = np.repeat(compute_offsets(matches.sizes)[query_indices], sizes) + ranks
            pairs = Pairs(np.repeat(batch + self.row_range.first_row, sizes), matches.rows[hits], matches.scores[hits])
            if self.row_range.is_indexed:
                is_self_match = pairs.rows == pairs.neighbors
                is_kept = ~is_self_match & ((ranks < self.k) | np.isin(pairs.rows, pairs.rows[is_self_match]))
                pairs = pairs.take(is_kept)
            yield pairs

    def _search_by_template(self, context: _TaskContext, templates: Templates, rows: I64, k: int) -> Matches:
        template_rows, template_indices = np.unique(templates.first_rows[rows], return_inverse=True)
        # Rare terms lengthen a query, so a document without them scores no higher for a row than for its template.
        template_hits = self._search_top_k(context, templates.common_rows, template_rows, k)
        queries = context.query_rows.make_queries(context.scorer, rows)
        shards = (shard for _, shard in context.iter_shards(range(len(context.reader.shards))))
        return search_candidates(
            context.scorer, queries, templates, template_hits, template_indices, shards, k, self.min_score
        )

    def _search_top_k(self, context: _TaskContext, query_rows: QueryRows, rows: I64, k: int) -> Matches:
        # Similar documents tend to be adjacent, so visiting nearby shards first raises the threshold early.
        own_shard = context.reader.find_shard(self.row_range.first_row) if self.row_range.is_indexed else 0
        search = TopKSearch(context.scorer, query_rows.make_queries(context.scorer, rows), k, self.min_score)
        for _, shard in context.iter_shards(
            sorted(range(len(context.reader.shards)), key=lambda position: abs(position - own_shard))
        ):
            search.search_shards(ShardSet([shard]))
        return search.get_matches()


class _ThresholdTask(JoinTask, frozen=True):
    min_score: float

    def _iter_shard_pairs(self, context: _TaskContext, batch: I64) -> Iterator[tuple[int, Iterator[Pairs]]]:
        """Yield each shard's pairs that reach `min_score`. In a self-join, a row is paired only with later rows."""
        queries, rows = context.query_rows.make_queries(context.scorer, batch), batch + self.row_range.first_row
        first_later = rows + 1 if self.row_range.is_indexed else np.zeros_like(rows)
        for position, shard in context.iter_shards(
            range(context.reader.find_shard(first_later[0]), len(context.reader.shards))
        ):
            # Rows are numbered from the shard's first, so that `accept_bitset` covers only this shard.
            shard_set, first_row = ShardSet([shard], 0), shard.first_row
            row_filter = exclude_row_ranges(np.zeros_like(rows), np.maximum(first_later - first_row, 0))
            row_filter = row_filter._replace(accept_bitset=self._get_accept_bitset(context, position))
            matches = iter_matches_above(context.scorer, queries, shard_set, self.min_score, row_filter)
            yield position, _convert_matches(rows, matches, first_row)

    def _get_accept_bitset(self, context: _TaskContext, shard: int) -> U8:
        return ALL_ROWS


def _convert_matches(rows: I64, matches: Iterable[Matches], first_row: int) -> Iterator[Pairs]:
    return (Pairs(np.repeat(rows, batch.sizes), batch.rows + first_row, batch.scores) for batch in matches)


class AllPairsTask(_ThresholdTask, frozen=True):
    """Every pair that reaches `min_score`, ordered by row and then by neighbor."""

    def _iter_pairs(self, context: _TaskContext) -> Iterator[Pairs]:
        for batch in context.query_rows.iter_batches(np.arange(context.query_rows.rows.size), MAX_ROWS):
            yield from self._iter_sorted_pairs(context, batch)

    def _iter_sorted_pairs(self, context: _TaskContext, batch: I64) -> Iterator[Pairs]:
        """Halve a batch whose pairs overflow the buffer. A single row's pairs are sorted one shard at a time."""
        parts = (part for _, shard_pairs in self._iter_shard_pairs(context, batch) for part in shard_pairs)
        if len(batch) == 1:
            yield from (part.take(part.neighbors.argsort()) for part in parts)
            return
        pairs = next(rebatch_pairs(parts), None)
        parts.close()
        if pairs is not None and len(pairs.rows) == MAX_BUFFERED_PAIRS:
            del pairs
            for half in np.array_split(batch, 2):
                yield from self._iter_sorted_pairs(context, half)
        elif pairs is not None:
            yield pairs.take(np.lexsort([pairs.neighbors, pairs.rows]))


class DuplicatesTask(JoinTask, frozen=True):
    """Pairs each row of a whole shard with the first row that has the same weights."""

    def _iter_pairs(self, context: _TaskContext) -> Iterator[Pairs]:
        first_row, originals = self.row_range.first_row, context.query_rows.find_originals()
        duplicates = np.flatnonzero(originals != np.arange(len(originals)))
        yield Pairs(duplicates + first_row, originals[duplicates] + first_row, np.ones(len(duplicates), np.float32))


class SpanningForestTask(_ThresholdTask, frozen=True):
    """A spanning forest, per shard, of the pairs that reach `min_score`. Duplicates are skipped."""

    duplicates: tuple[tuple[FileRef, ...], ...]  # for each shard

    def _iter_pairs(self, context: _TaskContext) -> Iterator[Pairs]:
        row_range = self.row_range
        is_original = self._read_original_mask(context, context.reader.find_shard(row_range.first_row))[
            row_range.start : row_range.stop
        ]
        for batch in context.query_rows.iter_batches(np.flatnonzero(is_original), MAX_ROWS):
            for position, shard_pairs in self._iter_shard_pairs(context, batch):
                union_find = UnionFind(2 * MAX_ROWS)  # the range's rows, then the shard's
                shift = MAX_ROWS - context.reader.shard_offsets[position]
                for pairs in shard_pairs:
                    yield pairs.take(union_find.union(pairs.rows - row_range.first_row, pairs.neighbors + shift))

    def _get_accept_bitset(self, context: _TaskContext, shard: int) -> U8:
        return (
            np.packbits(self._read_original_mask(context, shard), bitorder="little")
            if self.duplicates[shard]
            else ALL_ROWS
        )

    def _read_original_mask(self, context: _TaskContext, shard: int) -> np.ndarray:
        first_row, stop = context.reader.shard_offsets[shard : shard + 2]
        is_original = np.ones(stop - first_row, bool)
        for file in self.duplicates[shard]:
            is_original[read_pairs(context.directory, file).rows - first_row] = False
        return is_original
