"""The types that sources exchange with the indexer."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import pyarrow as pa

from streamidx.kernels.types import I32, I64


class Span(NamedTuple):
    """A range of one source. A source's spans cover it from 0 without overlap; an empty source has one span."""

    source: int  # position in the list of sources
    start: int  # in the source's own unit, such as rows or bytes
    stop: int
    last: bool
    records: int  # skipped ones included
    rows: int
    stop_line: int = 0  # lines of a text file before `stop`, so that a resumed run can name lines without counting


class SkippedRecord(NamedTuple):
    """A record left out under `--on-error skip`."""

    location: str  # such as "reviews.csv, line 4012"
    reason: str


class ColumnSelection(NamedTuple):
    """The selected and the unused columns, as the source spells them."""

    text: tuple[str, ...]
    id: str | None
    unused: tuple[str, ...]


class ReadCounts(NamedTuple):
    """What a reader left out, repaired or found ambiguous, for the summary."""

    blank_rows: int = 0
    repeated_headers: int = 0
    replaced_surrogates: int = 0
    possible_headers: int = 0  # values of a one-column file that equal its header; they are kept


def sum_read_counts(counts: Iterable[ReadCounts]) -> ReadCounts:
    return ReadCounts(*map(sum, zip(*counts, strict=True)))


class Batch(NamedTuple):
    """Consecutive records: part of one source, or several small sources whole. It may have no rows."""

    spans: tuple[Span, ...]
    texts: pa.Array  # string or large_string, valid UTF-8, no nulls
    ids: pa.Array | None  # like texts; None where the source gives none
    fields: dict[str, pa.Array]  # kept columns, by the names that the user gave
    record_numbers: I64  # of each row, from 0 within the batch; skipped records leave gaps
    skipped: tuple[SkippedRecord, ...]
    columns: ColumnSelection
    source_bytes: int  # this batch's share of the sources' sizes, for progress
    column_lengths: I32 | None = None  # with several text columns, each cell's bytes or -1 for null, as rows by columns
    counts: ReadCounts = ReadCounts()
    has_whole_files: bool = False  # each row is a file, and its id is the file's path

    @property
    def record_count(self) -> int:
        return len(self.texts) + len(self.skipped)


class ReadLimits(NamedTuple):
    batch_rows: int  # never exceeded
    batch_bytes: int  # of text, ids and kept columns; exceeded only by a batch of one row
    record_bytes: int  # a larger record raises a LimitError with its location
    split_memory: int  # a split that needs more raises a LimitError that suggests a --memory value
    other_memory: int = 320 << 20  # the rest of --memory, to compute that suggestion
    remote_thread_count: int = 0  # threads in other processes, to which whatever the driver reads has to be sent

    def format_memory_flag(self, size: int) -> str:
        """Return the --memory flag that leaves a split `size` bytes beside its batches and their term counts."""
        step = 64 << 20
        return f"--memory {((self.other_memory + size) // step + 3) * step >> 20}MB"


class InputSplit(Protocol):
    """The input of one worker task. It is picklable, and every read gives the same batches."""

    @property
    def memory(self) -> int:
        """Peak bytes from creation to the end of `read`, including the current batch."""

    @property
    def largest_record(self) -> int:
        """In bytes, as far as it is known before reading."""

    def read(self) -> Iterator[Batch]: ...
