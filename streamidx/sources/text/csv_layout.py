"""Detection of a CSV file's delimiter and header row from a sample of its first rows.

Skipping the real header would silently lose rows, so a row counts as a title only on evidence, and an ambiguous layout
is an error.
"""

import functools
from typing import NamedTuple

from streamidx.lazy import compile_lazily
from streamidx.options import Reading
from streamidx.sources.columns import ID_NAMES, TEXT_NAMES, fold_name

LETTER = compile_lazily(r"[^\W\d_]")
_COMMENT_PATTERN = compile_lazily(r"^#|: |\d{4}")
# A header cell with more words than this, or without a letter, is more likely data.
MAX_NAME_WORDS = 3
# More rows than this above a header are more likely data than a title and its notes.
MAX_TITLE_ROWS = 10


class Row(NamedTuple):
    cells: list[str]
    line: int = 0  # lines before it
    stop: int = 0  # byte offset of its end
    stop_line: int = 0
    has_spacing: bool = False  # suggests that the delimiter is punctuation

    @property
    def nonempty_count(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def width(self) -> int:
        """The number of cells, not counting trailing empty ones."""
        return max((index for index, cell in enumerate(self.cells, 1) if cell.strip()), default=0)

    @property
    def has_empty_cells(self) -> bool:
        return self.nonempty_count < self.width

    @property
    def looks_like_names(self) -> bool:
        return all(LETTER.search(cell) and len(cell.split()) <= MAX_NAME_WORDS for cell in self.cells if cell.strip())

    @property
    def has_id_name(self) -> bool:
        return any(fold_name(cell) in ID_NAMES for cell in self.cells)

    def has_text_name(self, reading: Reading) -> bool:
        cells, requested = set(map(fold_name, self.cells)), set(map(fold_name, reading.text_column))
        return cells >= requested if requested else not cells.isdisjoint(TEXT_NAMES)

    def has_id_and_text_names(self, reading: Reading) -> bool:
        return self.has_id_name and self.has_text_name(reading) and self.looks_like_names


class Layout(NamedTuple):
    """A candidate interpretation of the sample: a delimiter and a header row."""

    delimiter: str
    rows: list[Row]  # without blank rows
    header_index: int  # in `rows`; the rows before it are titles

    @property
    def header(self) -> Row:
        return self.rows[self.header_index]

    @property
    def body(self) -> list[Row]:
        return self.rows[self.header_index + 1 :]

    @property
    def consistency(self) -> float:
        """The fraction of body rows whose cell count is compatible with the header."""
        width = self.header.width
        return sum(row.width <= width <= len(row.cells) for row in self.body) / max(len(self.body), 1)

    @property
    def follows_blank_line(self) -> bool:
        """Whether more blank lines precede the header than follow it."""
        above, header = self.rows[self.header_index - 1], self.header
        return header.line - above.stop_line > (self.body[0].line - header.stop_line if self.body else 0)


def find_layout(rows_by_delimiter: dict[str, list[Row]], reading: Reading) -> tuple[Layout, Row | None]:
    """Return the best layout and, if the header is ambiguous, the later row that could also be the header."""
    score = functools.partial(_score_layout, reading=reading)
    candidates = [Layout(delimiter, rows, 0) for delimiter, rows in rows_by_delimiter.items()]
    if reading.skip_rows is not None or reading.column_names:
        return max(candidates, key=score), None
    best, *others = sorted((_skip_title_rows(layout, reading) for layout in candidates), key=score, reverse=True)
    alternative = None
    for other in others:
        if other.header.line < best.header.line and _could_contain_header(other, best, reading):
            is_table = other.header.width > 1 and not other.header.has_spacing
            is_unambiguous = is_table or other.header.has_text_name(reading) or _is_prose(best.header, reading)
            best, alternative = other, None if is_unambiguous else best.header
    if sum(not row.cells[0].startswith("#") for row in best.rows[: best.header_index]) > MAX_TITLE_ROWS:
        best, alternative = max(candidates, key=score), None if _is_prose(best.header, reading) else best.header
    alternatives = (row for row in best.body if row.has_text_name(reading) and row.looks_like_names)
    return best, None if best.header.has_text_name(reading) else alternative or next(alternatives, None)


def _skip_title_rows(untitled: Layout, reading: Reading) -> Layout:
    """Move the header past title rows: to the first row that names a text column, or else to the first row of several
    cells that is not a comment."""
    rows = untitled.rows
    if (
        header_index := next((index for index, row in enumerate(rows) if row.has_text_name(reading)), None)
    ) is not None:
        named = untitled._replace(header_index=header_index)
        is_plausible = named.consistency >= 0.5 or named.header.has_id_name or not named.body
        if not header_index or (is_plausible and all(_is_title(row, named, reading) for row in rows[:header_index])):
            return named
    multicolumn = untitled._replace(
        header_index=next((n for n, row in enumerate(rows) if row.width > 1 and not _is_comment(row, rows)), 0)
    )
    is_header = multicolumn.header.looks_like_names and multicolumn.consistency > 0.5
    return multicolumn if is_header and not _could_be_one_column(multicolumn) else untitled


def _could_be_one_column(layout: Layout) -> bool:
    """Whether the title could name a single column, whose first value is the header and contains the delimiter."""
    title, header = layout.rows[0], layout.header
    if not layout.header_index or len(title.cells) > 1 or title.cells[0].startswith("#"):
        return False
    if header.has_id_name or layout.follows_blank_line:
        return False
    # Column names differ in form from values: they have no digits, and some column below them has no letters.
    has_numbers = any(cell.strip() and not LETTER.search(cell) for row in layout.body for cell in row.cells)
    has_digits = any(map(str.isdigit, "".join(header.cells)))
    return header.has_spacing or (title.looks_like_names and (has_digits or not has_numbers))


def _is_comment(row: Row, rows: list[Row]) -> bool:
    """Whether `row` is a comment or date line that contains the delimiter only as punctuation."""
    return row.has_spacing and not rows[-1].has_spacing and bool(_COMMENT_PATTERN.search(row.cells[0]))


def _is_title(row: Row, layout: Layout, reading: Reading) -> bool:
    header = layout.header
    if row.width < header.width:
        return header.looks_like_names or row.nonempty_count == 1 or not row.looks_like_names
    if row.width == layout.header_index == 1 and layout.follows_blank_line:
        return True
    if (
        header.has_id_and_text_names(reading)
        and not row.has_id_name
        and (layout.follows_blank_line or (row.cells[0] and row.has_empty_cells))
    ):
        return True
    # A row as wide as the header needs two signals to be a title, at least one of them from its content.
    content_hints = [not row.looks_like_names, row.has_spacing and not header.has_spacing]
    layout_hints = [
        header.has_id_name or bool(reading.text_column),
        row.nonempty_count < header.nonempty_count,
        layout.follows_blank_line,
    ]
    return (
        header.looks_like_names and not row.has_id_name and any(content_hints) and sum(content_hints + layout_hints) > 1
    )


def _could_contain_header(first: Layout, later: Layout, reading: Reading) -> bool:
    """Whether the header of `later` could be a data row of `first`, which starts earlier with another delimiter."""
    title, header = first.header, later.header
    is_definite = header.has_id_and_text_names(reading)
    if title.width > 1:
        return first.consistency > 0.5 and not (title.has_spacing and (is_definite or not title.looks_like_names))
    is_padded = len(later.rows[0].cells) > 1
    if first.consistency < later.consistency or is_definite or is_padded or later.follows_blank_line:
        return False
    if not title.looks_like_names:
        return _is_prose(header, reading)
    return header.has_spacing or later.consistency < 1 or (later.header_index > 1 and not header.has_id_name)


def _is_prose(row: Row, reading: Reading) -> bool:
    return row.has_spacing and not row.has_text_name(reading)


def _score_layout(layout: Layout, reading: Reading) -> tuple[bool, bool, float, bool]:
    """Return a sort key: names a text column, has several columns, consistency, splits no name. Higher is better;
    callers break ties by delimiter order."""
    if reading.column_names:
        width = len(reading.column_names)
        return True, True, sum(row.width <= width <= len(row.cells) for row in layout.rows), True
    is_split = layout.header.width > 1
    # As in "Price, EUR" above decimal commas.
    splits_a_name = layout.header.has_spacing and not any(row.has_spacing for row in layout.body)
    return layout.header.has_text_name(reading), is_split, layout.consistency if is_split else 0, not splits_a_name
