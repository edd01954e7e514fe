"""Gives each passage a *lookahead*: the next tokens of its text column, which later passages of its document hold.

With those, an n-gram that no passage holds whole is found in the passage where it starts.
"""

import numpy as np

from streamidx.analysis import GAP
from streamidx.deduplication.ngrams import BYTES_PER_POSITION, SPAN_END, RowTokens, make_row_tokens
from streamidx.docstore.reader import DocumentReader
from streamidx.kernels.sparse import compute_offsets, concatenate_ranges
from streamidx.kernels.types import I64
from streamidx.postings.tokens import TokenSequence, concatenate_tokens, select_token_rows
from streamidx.reader.index_reader import IndexReader

# The overlap of a row that does not continue the row before it.
_NO_PREDECESSOR = -1
# Rows whose ids are compared at once: 8 MB even if each id takes 2 kB.
_ROWS_PER_BATCH = 4096
# The indices that gather and insert one token of a lookahead.
_BYTES_PER_LOOKAHEAD_TOKEN = 48


def estimate_lookahead_bytes(reader: IndexReader, shard_index: int, n: int) -> int:
    """Return what `read_rows_with_lookaheads` needs beyond reading the shard's rows."""
    if not reader.documents.has_passages:
        return 0
    shards = reader.shards[shard_index : shard_index + 2]
    position_count = max(shard.positions.position_count for shard in shards if shard.positions)
    return BYTES_PER_POSITION * position_count + _BYTES_PER_LOOKAHEAD_TOKEN * n * shards[0].row_count


def read_rows_with_lookaheads(reader: IndexReader, shard_index: int, n: int) -> tuple[RowTokens, I64]:
    """Return a shard's rows, and for each the number of entries at its end in which none of its n-grams starts."""
    shard = reader.shards[shard_index]
    sequence = shard.read_tokens()
    if not reader.documents.has_passages:
        return make_row_tokens(sequence), np.zeros(shard.row_count, np.int64)
    # The shard's last document may continue in the next shard.
    shards = reader.shards[shard_index : shard_index + 2]
    overlaps = _read_overlaps(reader.documents, shard.first_row, shards[-1].first_row + shards[-1].row_count)
    is_continuation = np.logical_and.accumulate(overlaps[shard.row_count :] != _NO_PREDECESSOR)
    if is_continuation.any():
        continuation = select_token_rows(shards[-1].read_tokens(), is_continuation)
        sequence = concatenate_tokens([sequence, continuation], np.union1d(sequence.term_ids, continuation.term_ids))
    rows, tail_lengths = _insert_lookaheads(sequence, overlaps[: shard.row_count + is_continuation.sum()], n)
    return rows._replace(offsets=rows.offsets[: shard.row_count + 1]), tail_lengths


def _read_overlaps(documents: DocumentReader, start_row: int, stop_row: int) -> I64:
    """Return how many positions each row repeats, if it is the passage after the row before it."""
    import pyarrow.compute as pc

    numbers, shared_positions = documents.read_passages(start_row, stop_row)
    # `delete` may have removed any passages, so neither consecutive numbers nor equal ids are enough.
    is_continued = numbers[1:] == numbers[:-1] + 1
    for start in range(0, len(is_continued), _ROWS_PER_BATCH):
        ids = documents.read_document_ids(np.arange(start_row + start, stop_row)[: _ROWS_PER_BATCH + 1])
        is_continued[start : start + _ROWS_PER_BATCH] &= np.asarray(pc.equal(ids[:-1], ids[1:]))
    return np.append(_NO_PREDECESSOR, np.where(is_continued, shared_positions[:-1].astype(np.int64), _NO_PREDECESSOR))


def _insert_lookaheads(sequence: TokenSequence, overlaps: I64, n: int) -> tuple[RowTokens, I64]:
    rows, repeated_counts = make_row_tokens(sequence), _count_repeated_tokens(sequence, overlaps)
    stops = np.flatnonzero(rows.tokens == SPAN_END)
    starts = np.append(0, stops[:-1] + 1) + repeated_counts
    # Only the spans with new tokens matter. Together, those tokens are the documents' text.
    starts, stops, repeated_counts, span_rows, columns = (
        values[starts < stops]
        for values in (starts, stops, repeated_counts, sequence.spans.rows, sequence.spans.columns)
    )
    text_offsets, documents = compute_offsets(stops - starts), np.cumsum(overlaps == _NO_PREDECESSOR)[span_rows]
    ends_cell = (np.diff(documents, append=-1) != 0) | (np.diff(columns, append=-1) != 0)
    continued = np.flatnonzero(~ends_cell)
    cell_stops = text_offsets[1:][ends_cell][np.cumsum(ends_cell)[continued]]
    # An n-gram that starts in the repeated tokens is the next passage's.
    text_starts = text_offsets[continued + 1]
    lengths = np.clip(n - 1 - repeated_counts[continued + 1], 0, cell_stops - text_starts)
    text_positions = concatenate_ranges(text_starts, text_starts + lengths)
    sources = text_offsets.searchsorted(text_positions, "right") - 1
    lookaheads = rows.tokens[starts[sources] + text_positions - text_offsets[sources]]

    added_counts, tail_lengths = np.zeros((2, len(overlaps)), np.int64)
    added_counts[span_rows[continued]] = lengths
    tail_lengths[span_rows[continued]] = rows.offsets[span_rows[continued] + 1] - stops[continued] + lengths
    tokens = np.insert(rows.tokens, stops[continued].repeat(lengths), lookaheads)
    return RowTokens(rows.offsets + compute_offsets(added_counts), tokens), tail_lengths


def _count_repeated_tokens(sequence: TokenSequence, overlaps: I64) -> I64:
    """Return, for each span, how many of its first tokens the passage before has too. Stop words do not count."""
    tokens, spans, _ = sequence
    first_new_positions = spans.row_offsets[:-1] + overlaps
    starts, gaps = spans.offsets[:-1], np.flatnonzero(tokens == GAP)
    stops = np.clip(first_new_positions[spans.rows], starts, spans.offsets[1:])
    return stops - starts - (gaps.searchsorted(stops) - gaps.searchsorted(starts))
