"""The summary that `info` reports."""

from collections import Counter
from pathlib import Path
from typing import Any

from streamidx.indexer.status import summarize_unfinished_build, summarize_unfinished_update
from streamidx.inspection.distributions import find_most_frequent_terms
from streamidx.reader.index_reader import IndexReader
from streamidx.storage.files import iter_file_refs
from streamidx.storage.manifest import MANIFEST

_FREQUENT_TERM_COUNT = 10


def summarize(path: Path) -> dict[str, Any]:
    if summary := summarize_unfinished_build(path):
        return summary
    reader = IndexReader.open(path)
    return summarize_commit(reader) | {"unfinished": summarize_unfinished_update(path, reader.manifest)}


def summarize_commit(reader: IndexReader) -> dict[str, Any]:
    manifest = reader.manifest
    bytes_by_kind: Counter[str] = Counter({"manifest": (reader.path / MANIFEST).stat().st_size})
    for file in iter_file_refs(manifest):
        bytes_by_kind[file.kind.partition(".")[0]] += file.size
    return {
        "complete": True,
        "format_version": manifest.format_version,
        "documents": manifest.document_count,
        "empty": sum(shard.postings.empty_row_count for shard in manifest.shards),
        "skipped": manifest.skipped_row_count,
        "skipped_file": manifest.skipped and manifest.skipped.name,
        "terms": manifest.vocabulary.column_count,
        "pruned_terms": reader.vocabulary.term_count - manifest.vocabulary.column_count,
        "commonest_terms": find_most_frequent_terms(reader, _FREQUENT_TERM_COUNT),
        "nonzeros": sum(shard.nonzero_count for shard in manifest.shards),
        "shards": len(manifest.shards),
        "bytes": bytes_by_kind.total(),
        "bytes_by_kind": dict(bytes_by_kind.most_common()),
        "fields": {field.name: str(field.type) for field in reader.documents.fields},
        "options": manifest.options,
        "versions": manifest.versions,
    }
