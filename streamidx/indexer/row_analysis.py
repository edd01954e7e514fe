"""Analyzes rows of one or more text columns into term counts, with boosts, and token sequences."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streamidx.analysis import Analyzer, DocumentTooLargeError, TermCounts
from streamidx.errors import OptionError
from streamidx.kernels.jit import kernel
from streamidx.kernels.sparse import Sparse, get_entry_range
from streamidx.kernels.types import I32, I64, U32
from streamidx.options import Analysis, Reading
from streamidx.postings.tokens import TokenSequence, make_uniform_spans
from streamidx.sources import split_columns
from streamidx.sources.columns import fold_name


class RowTexts(NamedTuple):
    texts: pa.Array  # the joined columns
    column_names: tuple[str, ...]
    column_lengths: I32 | None  # as in `Batch`


def should_store_positions(reading: Reading, analysis: Analysis) -> bool:
    """Positions reveal the text, so by default they are stored only where the text is."""
    if reading.positions and not analysis.supports_positions:
        raise OptionError("--positions needs single words as terms. Leave out --char-ngrams, and start --ngrams at 1.")
    return analysis.supports_positions and (reading.store_text if reading.positions is None else reading.positions)


def analyze_rows(
    analyzer: Analyzer, rows: RowTexts, boosts: Mapping[str, int], with_positions: bool, memory: int
) -> Iterator[tuple[TermCounts, TokenSequence | None]]:
    """Yield consecutive parts, each within `memory` bytes. A sequence's term ids are ordinals in its part's terms."""
    factors, start = _match_boosts(boosts, rows.column_names), 0
    for counts in analyzer.count(rows.texts, memory, with_positions):
        stop = start + len(counts.row_starts) - 1
        span_offsets = counts.token_offsets
        if rows.column_lengths is None:
            if factors[0] > 1:
                np.multiply(counts.entry_counts, factors[0], out=counts.entry_counts)
        elif with_positions or max(factors) > 1:
            columns = split_columns(rows.texts[start:stop], rows.column_lengths[start:stop])
            try:
                span_offsets = _analyze_columns(analyzer, counts, columns, factors, memory)
            except DocumentTooLargeError as error:
                raise DocumentTooLargeError(start + error.row, error.memory) from None
        sequence = None
        if counts.tokens is not None and span_offsets is not None:
            spans = make_uniform_spans(span_offsets, rows.column_names)
            sequence = TokenSequence(counts.tokens, spans, np.arange(counts.terms.size))
        yield counts, sequence
        start = stop
        del counts, sequence


def _match_boosts(boosts: Mapping[str, int], column_names: tuple[str, ...]) -> list[int]:
    factors = {_find_column(name, column_names): factor for name, factor in boosts.items()}
    return [factors.get(column, 1) for column in range(len(column_names))]


def _find_column(name: str, column_names: tuple[str, ...]) -> int | None:
    if name in column_names:
        return column_names.index(name)
    return next((i for i, other in enumerate(column_names) if fold_name(other) == fold_name(name)), None)


def _analyze_columns(
    analyzer: Analyzer, counts: TermCounts, columns: list[pa.Array], factors: list[int], memory: int
) -> I64 | None:
    """Apply the boosts to `counts` in place, and return the first position of each cell and the end."""
    row_offsets = counts.token_offsets
    position_counts = np.zeros((len(columns[0]), len(columns)), np.int64)
    unboosted = counts.entry_counts.copy() if max(factors) > 1 else counts.entry_counts
    for i, (column, factor) in enumerate(zip(columns, factors, strict=True)):
        # The last column has whatever positions the others leave.
        is_measured, start = row_offsets is not None and i < len(columns) - 1, 0
        for part in analyzer.count(column.fill_null(""), memory, is_measured) if is_measured or factor > 1 else ():
            stop = start + len(part.row_starts) - 1
            if part.token_offsets is not None:
                position_counts[start:stop, i] = np.diff(part.token_offsets)
            if factor > 1:
                _boost_column(counts, unboosted, start, part, factor)
            start = stop
    if row_offsets is None:
        return None
    starts = row_offsets[:-1, None] + position_counts.cumsum(axis=1) - position_counts
    # --max-doc-tokens may end a row within any column.
    return np.append(np.minimum(starts, row_offsets[1:, None]), row_offsets[-1])


def _boost_column(counts: TermCounts, unboosted: U32, first_row: int, column: TermCounts, factor: int) -> None:
    import pyarrow.compute as pc

    term_count = counts.terms.size
    ordinals = pc.index_in(column.terms.to_arrow(), counts.terms.to_arrow()).fill_null(term_count).to_numpy()
    cells = Sparse(column.row_starts, ordinals.astype(np.uint32)[column.entry_terms], column.entry_counts)
    rows = Sparse(counts.row_starts[first_row:], counts.entry_terms, unboosted)
    _add_counts(cells, factor - 1, rows, np.zeros(term_count + 1, np.uint32), counts.entry_counts)


@kernel
def _add_counts(cells: Sparse, factor: int, rows: Sparse, cell_counts: U32, out: U32) -> None:
    """Add `factor` times each cell's counts to its row's. A token that the row was truncated before adds nothing."""
    for row in range(len(cells.offsets) - 1):
        for entry in get_entry_range(cells, row):
            cell_counts[cells.indices[entry]] = cells.counts[entry]
        for entry in get_entry_range(rows, row):
            out[entry] += factor * min(cell_counts[rows.indices[entry]], rows.counts[entry])
        for entry in get_entry_range(cells, row):
            cell_counts[cells.indices[entry]] = 0
