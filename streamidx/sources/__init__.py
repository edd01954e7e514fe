"""Input sources: discovery, fingerprints, and splits that read as batches of texts, ids and kept columns."""

from streamidx.sources.batch import (
    Batch,
    ColumnSelection,
    InputSplit,
    ReadCounts,
    ReadLimits,
    SkippedRecord,
    Span,
    sum_read_counts,
)
from streamidx.sources.discovery import check_table_options, discover_sources
from streamidx.sources.fingerprints import compute_fingerprints
from streamidx.sources.selection import COMPRESSIONS, get_table_format
from streamidx.sources.source import Source, check_all_unchanged, get_trusted_signature, is_missing, texts
from streamidx.sources.splits import has_columns, iter_splits
from streamidx.sources.text_columns import split_columns

__all__ = [
    "COMPRESSIONS",
    "Batch",
    "ColumnSelection",
    "InputSplit",
    "ReadCounts",
    "ReadLimits",
    "SkippedRecord",
    "Source",
    "Span",
    "check_all_unchanged",
    "check_table_options",
    "compute_fingerprints",
    "discover_sources",
    "get_table_format",
    "get_trusted_signature",
    "has_columns",
    "is_missing",
    "iter_splits",
    "split_columns",
    "sum_read_counts",
    "texts",
]
