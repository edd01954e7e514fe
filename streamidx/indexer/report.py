"""What a write operation counts."""

from dataclasses import dataclass, field

from streamidx.sources import ColumnSelection, ReadCounts


@dataclass
class Report:
    """Everything that the indexer counts. A public function returns only its operation's part."""

    changed: bool = False  # False where there was nothing to do
    documents: int = 0
    terms: int = 0
    added: int = 0
    removed: int = 0
    empty: int = 0  # of the rows added
    skipped: int = 0  # bad records left out
    read_counts: ReadCounts = field(default_factory=ReadCounts)  # of the sources added
    resumed: int = 0  # rows that an interrupted run had already read
    columns: ColumnSelection | None = None
    renumbered: bool = False  # whether the matrix's columns may have moved
    already_taken: list[str] = field(default_factory=list)  # sources that `append` found already indexed
    missing_sources: list[str] = field(default_factory=list)  # indexed files that `append` found gone
    repeated_ids: int = 0  # rows of the index whose id an earlier row has too
    missing_id_count: int = 0
    missing_ids: list[str] = field(default_factory=list)  # ids that `delete` did not find
    id_shifts: list[int] = field(default_factory=list)  # what `merge` added to each index's automatic ids
