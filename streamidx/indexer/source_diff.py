"""The diff of the registry against the sources given to `append`. It joins columns of 64-bit hashes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from msgspec.structs import replace

from streamidx.indexer.source_keys import Hashes, hash_text, rank_occurrences
from streamidx.indexer.source_registry import SourceEntry
from streamidx.kernels.types import I64, Bools
from streamidx.sources import COMPRESSIONS, is_missing

_NO_SOURCE = -1
_KEYS = np.dtype(
    [(name, np.uint64) for name in ("location", "stem", "fingerprint", "context", "metadata")] + [("is_document", bool)]
)


class Pairs(NamedTuple):
    entries: I64  # positions in the registry
    sources: I64  # positions in the requested sources


class SourceDiff:
    """Matches sources to entries by location and content, then by content alone, then by location alone."""

    def __init__(self, registry: Sequence[SourceEntry], requested: Sequence[SourceEntry], anonymous: bool) -> None:
        self._registry, self._requested, self._anonymous = registry, requested, anonymous
        self._old, self._new = old, new = _hash_entries(registry), _hash_entries(requested)
        self.is_unclaimed: Bools = old["fingerprint"] != 0  # for each entry
        self.is_unmatched: Bools = new["fingerprint"] != 0  # for each source
        self.is_requested = find_keys(old["location"], new["location"]) != _NO_SOURCE  # for each entry
        self.successors = np.full(len(old), _NO_SOURCE)  # for each entry whose file has changed, its source

        same = self._match_keys(("location", "fingerprint"), self.is_unclaimed)
        is_duplicate = (
            find_keys(*(_combine_fields(keys, ("location", "fingerprint")) for keys in (old, new))) != _NO_SOURCE
        )
        moved = self._match_keys(
            ("fingerprint", "context"),
            ~is_duplicate,
            lambda position: self.is_requested[position] or self._is_missing(position),
        )
        # A document's name is its id, so a rename is a change, but it is applied only under --replace.
        self.renamed = self._match_keys(("fingerprint", "is_document"), old["is_document"], self._is_missing)
        self._recognized = Pairs(*map(np.concatenate, zip(same, moved, strict=True)))
        self.is_requested[moved.entries] = True
        self.has_moved_files = len(moved.entries) > 0

        changed = np.flatnonzero(self.is_unclaimed & self.is_requested)
        self.add_outdated(Pairs(changed, find_keys(old["location"][changed], new["location"])))
        self.add_outdated(self._match_keys(("stem",), self.is_unclaimed, self._is_missing))

    def add_outdated(self, pairs: Pairs) -> None:
        self.successors[pairs.entries] = pairs.sources
        self.is_unclaimed[pairs.entries] = self.is_unmatched[pairs.sources] = False

    @property
    def outdated(self) -> I64:
        return np.flatnonzero(self.successors != _NO_SOURCE)

    def find_unchanged(self, with_copies: bool) -> Bools:
        """Return, for each source, whether the index has its content."""
        is_unchanged = np.zeros(len(self._new), bool)
        is_unchanged[self._recognized.sources] = is_unchanged[self.renamed.sources] = True
        if with_copies:
            old_keys, new_keys = (_combine_fields(keys, ("fingerprint", "context")) for keys in (self._old, self._new))
            has_original = find_keys(new_keys, old_keys[self.successors == _NO_SOURCE]) != _NO_SOURCE
            is_unchanged |= self.is_unmatched & has_original
        is_unchanged[self.successors[self.outdated]] &= np.isin(
            self.successors[self.outdated], self._recognized.sources
        )
        return is_unchanged

    def find_new_locations(self) -> Bools:
        """Return, for each source, whether no entry has its location."""
        return find_keys(self._new["location"], self._old["location"]) == _NO_SOURCE

    def iter_updated_entries(self) -> Iterator[SourceEntry]:
        """Yield the registry, with the current names and stat signatures of the recognized files."""
        entries, sources = self._recognized
        updates = np.full(len(self._old), _NO_SOURCE)
        updates[entries] = np.where(
            self._old["metadata"][entries] != self._new["metadata"][sources], sources, _NO_SOURCE
        )
        for entry, position in zip(self._registry, updates, strict=True):
            if position == _NO_SOURCE:
                yield entry
            elif entry.is_redacted:
                yield replace(entry, stat_signature=self._requested[position].stat_signature)
            else:
                yield replace(
                    self._requested[position],
                    context=entry.context,
                    document_id=entry.document_id,
                    rows=entry.rows,
                    skipped=entry.skipped,
                    columns=entry.columns,
                )

    def _is_missing(self, position: int) -> bool:
        entry = self._registry[position]
        if self.is_requested[position] or entry.is_redacted:
            return False
        return is_missing(entry.location or "", self._anonymous)

    def _match_keys(
        self, fields: tuple[str, ...], is_eligible: Bools, accepts: Callable[[int], Any] | None = None
    ) -> Pairs:
        """Pair the n-th unclaimed entry of each key with its n-th unmatched source. `accepts` may be slow."""
        entries, sources = np.flatnonzero(self.is_unclaimed & is_eligible), np.flatnonzero(self.is_unmatched)
        old_keys, new_keys = _combine_fields(self._old, fields), _combine_fields(self._new, fields)[sources]
        if accepts:
            entries = entries[find_keys(old_keys[entries], new_keys) != _NO_SOURCE]
            entries = entries[np.fromiter(map(accepts, entries), bool, len(entries))]
        old_keys = old_keys[entries]
        matches = find_keys(old_keys + rank_occurrences(old_keys), new_keys + rank_occurrences(new_keys))
        pairs = Pairs(entries[matches != _NO_SOURCE], sources[matches[matches != _NO_SOURCE]])
        self.is_unclaimed[pairs.entries] = self.is_unmatched[pairs.sources] = False
        return pairs


def _hash_entries(entries: Sequence[SourceEntry]) -> npt.NDArray[np.void]:
    return np.fromiter(map(_hash_entry, entries), _KEYS, len(entries))


def _hash_entry(entry: SourceEntry) -> tuple[int, ...]:
    if not entry.fingerprint or not entry.location:
        return 0, 0, 0, 0, 0, False
    stem, dot, suffix = entry.location.rpartition(".")
    return (
        int(entry.location_digest[:16], 16),
        hash_text(stem if dot + suffix.lower() in COMPRESSIONS else entry.location),
        hash_text(entry.fingerprint),
        hash_text(entry.context),
        hash_text(f"{entry.name}\0{entry.location}\0{entry.stat_signature}\0{entry.linked_path}\0{entry.size}"),
        entry.document_id is not None,
    )


def _combine_fields(keys: npt.NDArray[np.void], fields: Iterable[str]) -> Hashes:
    combined = np.zeros(len(keys), np.uint64)
    for field in fields:
        combined *= np.uint64(31)
        combined += keys[field]
    return combined


def find_keys(targets: Hashes, keys: Hashes) -> I64:
    """Return the first position of each target in `keys`, or _NO_SOURCE."""
    if not len(keys):
        return np.full(len(targets), _NO_SOURCE)
    order = keys.argsort(kind="stable")
    positions = order.take(keys[order].searchsorted(targets), mode="clip")
    positions[keys[positions] != targets] = _NO_SOURCE
    return positions
