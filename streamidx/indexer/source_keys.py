"""What identifies sources across runs, as arrays of a few bytes for each source."""

import itertools
import os
from collections.abc import Iterable, Sequence

import numpy as np
import numpy.typing as npt
import xxhash

from streamidx.indexer.source_registry import SourceEntry
from streamidx.storage.manifest import compute_digest

Hashes = npt.NDArray[np.uint64]

_CACHED_FINGERPRINT = np.dtype([("signature", np.uint64), ("fingerprint", "V16")])


def hash_text(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="backslashreplace"))


def rank_occurrences(keys: Hashes) -> Hashes:
    """Return, for each key, the number of equal keys before it."""
    order = keys.argsort(kind="stable")
    sorted_keys, ranks = keys[order], np.empty(len(keys), np.uint64)
    ranks[order] = np.arange(len(keys)) - sorted_keys.searchsorted(sorted_keys)
    return ranks


def compute_keys(entries: Sequence[SourceEntry]) -> Hashes:
    """Return a distinct key for each source, which is equal across runs only if the content is."""
    contents = _hash_contents(entries)
    return contents + rank_occurrences(contents)


def compute_origin(entries: Sequence[SourceEntry]) -> str:
    """Return the `origin` that a manifest stores: the digest of a JSON list of "CONTENT-OCCURRENCE" strings."""
    state = xxhash.xxh3_128(b"[")
    for position, (entry, rank) in enumerate(zip(entries, rank_occurrences(_hash_contents(entries)), strict=True)):
        state.update(f'{"," if position else ""}"{_compute_content_digest(entry)}-{int(rank) + 1}"'.encode())
    state.update(b"]")
    return state.hexdigest()


def _compute_content_digest(entry: SourceEntry) -> str:
    return compute_digest([entry.fingerprint or os.urandom(32).hex(), entry.context])


def _hash_contents(entries: Sequence[SourceEntry]) -> Hashes:
    return np.fromiter((int(_compute_content_digest(entry)[:16], 16) for entry in entries), np.uint64, len(entries))


def pack_fingerprints(entries: Iterable[SourceEntry]) -> bytes:
    """Return the fingerprints with the hashes of their stat signatures, for a FingerprintCache."""
    records = (
        (hash_text(entry.stat_signature), bytes.fromhex(entry.fingerprint))
        for entry in entries
        if entry.stat_signature and entry.fingerprint
    )
    return np.fromiter(records, _CACHED_FINGERPRINT).tobytes()


class FingerprintCache:
    def __init__(self, packed: bytes) -> None:
        records = np.frombuffer(packed, _CACHED_FINGERPRINT)
        order = records["signature"].argsort()
        self._signatures, self._fingerprints = records["signature"][order], records["fingerprint"][order]

    def find_fingerprints(self, stat_signatures: Sequence[str]) -> dict[str, str]:
        """Return the fingerprint of each stat signature that is cached."""
        if not len(self._signatures):
            return {}
        hashes = np.fromiter(map(hash_text, stat_signatures), np.uint64)
        positions = self._signatures.searchsorted(hashes).clip(max=len(self._signatures) - 1)
        pairs = zip(stat_signatures, map(bytes.hex, self._fingerprints[positions].tolist()), strict=True)
        return dict(itertools.compress(pairs, self._signatures[positions] == hashes))
