"""What the public functions that write an index return."""

import reprlib
from dataclasses import dataclass, fields
from typing import Self

from streamidx.indexer.report import Report


@dataclass(repr=False)
class ShortReport:
    """Its repr has the first field, and those others that are not zero or empty."""

    def __repr__(self) -> str:
        values = [(field.name, getattr(self, field.name)) for field in fields(self) if field.repr]
        parts = [f"{name}={reprlib.repr(value)}" for i, (name, value) in enumerate(values) if value or i == 0]
        return f"{type(self).__name__}({', '.join(parts)})"


@dataclass(repr=False)
class UpdateReport(ShortReport):
    """The state of an index after a write."""

    changed: bool  # False where there was nothing to do
    documents: int
    terms: int
    renumbered: bool  # whether the matrix's columns may have moved

    @classmethod
    def from_report(cls, report: Report) -> Self:
        return cls(**{field.name: getattr(report, field.name) for field in fields(cls)})


@dataclass(repr=False)
class AppendReport(UpdateReport):
    added: int
    removed: int
    empty: int  # of the rows added
    skipped: int  # bad records left out
    resumed: int  # rows that an interrupted run had already read
    repeated_ids: int  # rows of the index whose id an earlier row has too
    already_taken: list[str]  # sources that were already indexed
    missing_sources: list[str]  # indexed files that are gone


@dataclass(repr=False)
class DeleteReport(UpdateReport):
    removed: int
    missing_id_count: int
    missing_ids: list[str]  # ids that were not found
