"""Parsing of the start of a CSV or TSV file: delimiter, title rows and column names."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from streamidx.errors import InputError, OptionError
from streamidx.options import Reading
from streamidx.sources.batch import ColumnSelection
from streamidx.sources.columns import ColumnMapping, fold_name, select_columns
from streamidx.sources.records import ReadJob
from streamidx.sources.text.csv_layout import LETTER, Row, find_layout
from streamidx.sources.text.csv_scanner import LENIENT_QUOTES, NO_QUOTES, QUOTE, STRICT_QUOTES, Dialect
from streamidx.sources.text.window import Window

# Just under the largest cell that the csv module accepts.
HEAD_BYTES = (128 << 10) - 1
# The header is looked for in this many records, which also show what its columns hold.
SAMPLE_RECORDS = 30
DELIMITERS = ",;\t|"
LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
EXCEL_HINT = re.compile(rb'"?sep=(.)"?[,;\t ]*(?:\r\n?|\n)', re.IGNORECASE)


class Header(NamedTuple):
    names: list[str]
    dialect: Dialect
    mapping: ColumnMapping
    lines: int  # before the first record
    json_layout: str | None = None

    def encode_names(self) -> bytes:
        """Return the form in which the scanner detects a repeated header. Lines and JSON have no header."""
        if chr(self.dialect.delimiter) == "\n":
            return b""
        text = chr(self.dialect.delimiter).join(name.replace(" ", "").replace('"', "") for name in self.names)
        return text.encode(errors="replace").lower()


def read_header(job: ReadJob, window: Window) -> Header | None:
    """Parse the header and advance `window` to the first record. Return None for a file without records."""
    source, reading = job.source, job.reading
    line = _skip_lines(window, reading.skip_rows or 0)
    head = window.peek(HEAD_BYTES)
    delimiters = "\t" + DELIMITERS if source.format == "tsv" else DELIMITERS
    if hint := EXCEL_HINT.match(head):
        delimiters, line = hint[1].decode("latin-1"), line + _skip_lines(window, 1)
        head = window.peek(HEAD_BYTES)
    if reading.delimiter is not None:
        delimiters = _parse_delimiter(reading.delimiter)
    rows_by_delimiter = _sample_by_delimiter(head, delimiters, reading)
    if not rows_by_delimiter:
        if len(head) == HEAD_BYTES:
            raise InputError(f"{source.name} has no header in its first {HEAD_BYTES >> 10} kB. Pass --skip-rows.")
        return None
    layout, alternative = find_layout(rows_by_delimiter, reading)
    delimiter, header = layout.delimiter, layout.header
    location = f"{source.name}, line {line + header.line + 1}"
    names_match = list(map(fold_name, header.cells[: header.width])) == list(map(fold_name, reading.column_names))
    if reading.column_names and not names_match:
        names, body = list(reading.column_names), layout.rows
        is_only_row = False
    else:
        _check_header(location, header, alternative, line, reading)
        if header.stop == HEAD_BYTES:
            raise InputError(f"{location}: the header does not end. Close its quotes, or pass --skip-rows.")
        names, body = [cell.strip() for cell in header.cells[: header.width]], layout.body
        window.move_to(window.offset + header.stop)
        line += header.stop_line
        is_only_row = len(head) < HEAD_BYTES and not head[header.stop :].strip(b"\r\n")
        if is_only_row and header.has_text_name(reading):
            return None
    quoting = NO_QUOTES if not reading.quotes else LENIENT_QUOTES if delimiter == "\t" else STRICT_QUOTES
    # Spaces after delimiters are stripped only if the header has them too.
    dialect = Dialect(
        ord(delimiter),
        quoting,
        header.has_spacing,
        reading.keep_blank_rows,
        _parse_escape(reading.escape_char, delimiter),
        has_line_feeds=head[: header.stop].endswith(b"\n"),
        # A quoted header shows that the writer quotes cells.
        checks_multiline_cells=quoting == LENIENT_QUOTES
        and not (reading.multiline_cells or reading.escape_char)
        and bool(reading.column_names or not head[: header.stop].rstrip().endswith(b'"')),
    )
    if is_only_row and not reading.text_column:
        # Only the other files can show whether this row is a header.
        return Header(names, dialect, ColumnMapping(ColumnSelection((), None, tuple(names)), {}), line)
    return Header(names, dialect, _select_header_columns(job, location, names, body), line)


def _skip_lines(window: Window, count: int) -> int:
    for skipped in range(count):
        size = 256
        while (match := LINE.match(window.peek(size))) and match.end() == size:
            size *= 2
        if not match:
            return skipped
        window.move_to(window.offset + match.end())
    return count


def _parse_delimiter(option_value: str) -> str:
    delimiter = "\t" if option_value.lower() in ("\\t", "tab") else option_value
    if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n':
        raise OptionError(f"--delimiter must be one ASCII character, or tab, not {option_value!r}.")
    return delimiter


def _parse_escape(option_value: str | None, delimiter: str) -> int:
    if option_value is None:
        return QUOTE
    if len(option_value) != 1 or not option_value.isascii() or option_value in f"{delimiter} \r\n\0":
        raise OptionError(
            f"--escape-char must be one ASCII character other than a space or the delimiter, not {option_value!r}."
        )
    return ord(option_value)


def _sample_by_delimiter(head: bytes, delimiters: str, reading: Reading) -> dict[str, list[Row]]:
    """The first rows under each delimiter that might be the file's."""
    first_rows = _sample_rows(head, delimiters[0], reading, 2)
    # Fast path, which matters for thousands of small files. A tab beside a name rules it out: the tab would be stripped
    # as whitespace, but may be the delimiter after an unnamed column.
    if (
        first_rows
        and first_rows[0].has_text_name(reading)
        and not reading.column_names
        and "\t" not in "".join(first_rows[0].cells)
    ):
        return {delimiters[0]: first_rows}
    present = [c for c in dict.fromkeys(delimiters) if c == delimiters[0] or c.encode() in head[: HEAD_BYTES // 8]]
    return {
        delimiter: rows for delimiter in present if (rows := _sample_rows(head, delimiter, reading, SAMPLE_RECORDS))
    }


def _sample_rows(head: bytes, delimiter: str, reading: Reading, count: int) -> list[Row]:
    """The first records that are not blank."""
    matches: list[re.Match[bytes]] = []

    def lines() -> Iterator[str]:
        for line in LINE.finditer(head):
            matches.append(line)
            yield line[0].decode(errors="surrogateescape")

    quote = '"' if reading.quotes else None
    escape_code = _parse_escape(reading.escape_char, delimiter)
    escape = None if escape_code == QUOTE else chr(escape_code)
    reader = csv.reader(
        lines(), delimiter=delimiter, quotechar=quote, escapechar=escape, skipinitialspace=delimiter != " "
    )
    rows, line = [], 0
    for cells in reader:
        if "".join(cells).strip():
            has_spacing = (
                delimiter != " " and f"{delimiter} ".encode() in head[matches[line].start() : matches[-1].end()]
            )
            rows.append(Row(cells, line, matches[-1].end(), len(matches), has_spacing))
        if len(rows) == count:
            break
        line = len(matches)
    return rows


def _check_header(location: str, header: Row, alternative: Row | None, line_offset: int, reading: Reading) -> None:
    if re.search("[\0\udc80-\udcff]", "".join(header.cells)):
        raise InputError(
            f"{location}: the header is not valid {reading.encoding.upper()} text. Name the file's encoding, as in "
            "--encoding cp1252, or --encoding utf-16 for Excel's Unicode Text."
        )
    if alternative:
        raise InputError(
            f"{location} may be the header, or line {line_offset + alternative.line + 1} may. "
            f"Pass --skip-rows {line_offset + header.line} or --skip-rows {line_offset + alternative.line}."
        )


def _is_numeric_column(cells: tuple[str, ...]) -> bool:
    """Whether most cells are numbers or dates. A few cells such as NA or #DIV/0! do not make a text column."""
    nonempty_cells = [cell for cell in cells if cell.strip()]
    return 2 * sum(not LETTER.search(cell) for cell in nonempty_cells) > len(nonempty_cells)


def _select_header_columns(job: ReadJob, location: str, names: list[str], body: list[Row]) -> ColumnMapping:
    reading = job.reading
    columns = itertools.zip_longest([""] * len(names), *(row.cells for row in body), fillvalue="")
    candidates = [name for name, cells in zip(names, columns, strict=False) if name and not _is_numeric_column(cells)]
    hint = " If those are not its columns, see --delimiter, --skip-rows and --column-names."
    mapping = select_columns(job.source, names, candidates if len(names) > 1 else names, reading, hint)
    header = Row(names)
    if not (reading.text_column or reading.column_names or header.has_text_name(reading) or header.looks_like_names):
        raise InputError(
            f"{location} looks like data, not like a header: {', '.join(names)!r:.80}. "
            "Name the columns with --column-names, or confirm the header with --text-column."
        )
    return mapping
