"""PendingIndex: the segments, stores and sources of the next commit, before they are merged."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec

from streamidx.errors import InputError
from streamidx.indexer.chunks import Chunk
from streamidx.indexer.segments import Segment, SegmentPart
from streamidx.indexer.source_registry import SourceEntry, read_registry
from streamidx.kernels.sparse import compute_offsets, concatenate_ranges
from streamidx.kernels.types import I64
from streamidx.options import Analysis, Reading, Weighting
from streamidx.storage.directory import Directory
from streamidx.storage.files import FileRef
from streamidx.storage.manifest import Manifest, StoreRef
from streamidx.storage.spill import SpillList


@dataclass
class PendingIndex:
    reading: Reading
    analysis: Analysis
    weighting: Weighting
    versions: dict[str, str]
    origin: str | None = None
    segments: list[Segment] = field(default_factory=list)
    stores: list[StoreRef] = field(default_factory=list)
    schemas: list[bytes] = field(default_factory=list)
    registry: SpillList[SourceEntry] = field(default_factory=SpillList)
    skipped: list[FileRef] = field(default_factory=list)
    superseded: set[int] = field(default_factory=set)  # positions in `registry`
    next_id: int = 0
    probes: list[FileRef] | None = field(default_factory=list)  # None if those of any rows are unknown
    repeated_id_count: int | None = None  # among the rows of the manifest that this started from, if known

    @classmethod
    def from_manifest_options(cls, manifest: Manifest) -> Self:
        """Return an empty pending index with the manifest's options."""
        return cls(
            Reading(**manifest.reading),
            Analysis.from_stored(manifest.analysis),
            Weighting(**manifest.weighting),
            manifest.versions,
        )

    @classmethod
    def from_manifest(cls, directory: Directory, manifest: Manifest) -> Self:
        pending = cls.from_manifest_options(manifest)
        pending.add_index(directory, manifest, str(directory.path))
        pending.repeated_id_count = manifest.repeated_id_count
        return pending

    @property
    def options(self) -> dict[str, Any]:
        return self.reading.to_json() | self.analysis.to_json() | self.weighting.to_json()

    def add_index(self, directory: Directory, manifest: Manifest, name: str) -> None:
        parts = tuple(SegmentPart.from_shard(shard) for shard in manifest.shards)
        self.segments.append(Segment(manifest.vocabulary.parts, parts))
        self._add_stores(manifest.stores, name)
        self._add_records(manifest.next_id, manifest.fields, manifest.skipped)
        self.registry += read_registry(directory, manifest.sources)
        self._add_probes(manifest.probes)

    def add_chunks(self, chunks: Sequence[Chunk], sources: Sequence[SourceEntry]) -> None:
        rows, skipped = [0] * len(sources), [0] * len(sources)
        for chunk in chunks:
            self.segments += chunk.segments
            self._add_stores(chunk.stores, sources[chunk.spans.first.source].name)
            self._add_records(chunk.record_count, chunk.fields, chunk.skipped)
            for span, row_count in zip(chunk.spans, chunk.span_row_counts, strict=True):
                rows[span.source] += row_count
                skipped[span.source] += span.records - span.rows
        self.registry += (msgspec.structs.replace(s, rows=rows[i], skipped=skipped[i]) for i, s in enumerate(sources))
        self._add_probes([file for chunk in chunks for file in chunk.probes])

    def supersede(self, positions: I64) -> I64:
        """Mark registry entries for removal, and return their rows, which the caller deletes."""
        self.superseded.update(positions.tolist())
        first_rows = compute_offsets([source.rows for source in self.registry])
        return concatenate_ranges(first_rows[positions], first_rows[positions + 1])

    def _add_stores(self, stores: Sequence[StoreRef], name: str) -> None:
        for store in stores:
            if self.stores and (store.first_id is None) != (self.stores[0].first_id is None):
                raise make_mixed_ids_error(name, store)
            first_id = None if store.first_id is None else store.first_id + self.next_id
            self.stores.append(msgspec.structs.replace(store, first_id=first_id))

    def _add_records(self, record_count: int, schema: bytes, skipped: FileRef | None) -> None:
        self.next_id += record_count
        self.schemas.append(schema)
        self.skipped += [skipped] if skipped else []

    def _add_probes(self, probes: Sequence[FileRef] | None) -> None:
        self.probes = None if probes is None or self.probes is None else [*self.probes, *probes]


def make_mixed_ids_error(name: str, store: StoreRef) -> InputError:
    has, had = ("ids of its own", "none") if store.first_id is None else ("no ids", "their own")
    return InputError(
        f"{name} has {has}, but the rows before it have {had}, and given and automatic ids do not mix. "
        "Give every source an id column (see --id-column), or index them apart."
    )
