"""Files whose tables can only be decoded in order. A resumed run decodes the finished rows and drops them."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from streamidx.errors import LimitError
from streamidx.sources.batch import ReadCounts
from streamidx.sources.records import EndOfSource, Gap, ReadJob, Records
from streamidx.sources.source import check_unchanged, translate_read_errors


class TableFile(NamedTuple):
    """A fragment: the records of one file that are within `gaps`. Offsets count records."""

    job: ReadJob
    gaps: Sequence[Gap]
    read_file: Callable[[ReadJob], Iterator[Records]]  # all of the file's, none of them marked as last
    size: int
    overhead: int
    rows: int = 1
    largest_record: int = 0

    def iter_records(self) -> Iterator[Records]:
        source, stop, unreported_bytes = self.job.source, 0, self.job.source.size or 0
        with translate_read_errors(source):
            for records in self.read_file(self.job):
                check_unchanged(source)
                start, stop = int(records.offsets[0]), int(records.offsets[-1])
                unreported_bytes -= records.source_bytes
                for gap in self.gaps:
                    low, high = max(gap.start, start), stop if gap.stop is None else min(gap.stop, stop)
                    if low < high:
                        yield _slice_records(records, low - start, high - start)
        if self.gaps[-1].stop is None:
            yield from (
                end._replace(source_bytes=unreported_bytes) for end in EndOfSource(self.job, stop).iter_records()
            )


def _slice_records(records: Records, start: int, stop: int) -> Records:
    return records._replace(
        values={name: array[start:stop] for name, array in records.values.items()},
        offsets=np.array(records.offsets[start : stop + 1]),
        lines=None if records.lines is None else records.lines[start : stop + 1],
        source_bytes=records.source_bytes * (stop - start) // records.size,
        counts=ReadCounts() if start else records.counts,
    )


def fits_budget(job: ReadJob, overhead: int) -> bool:
    """Whether a reader may hold `overhead` bytes beside its batches."""
    return overhead <= max(job.limits.split_memory - 2 * job.limits.batch_bytes, 3 * job.limits.batch_bytes)


def make_budget_error(job: ReadJob, overhead: int, problem: str, alternative: str) -> LimitError:
    return LimitError(f"{problem}. Pass {job.limits.format_memory_flag(overhead)}, or {alternative}.")
