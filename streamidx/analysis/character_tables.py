"""CharacterRules as lookup tables for `fold_window`, filled lazily as new characters and clusters occur."""

import functools
import mmap
from typing import Any, NamedTuple

import numpy as np

from streamidx.analysis.buffer_pool import BufferPool
from streamidx.analysis.characters import CharacterRules
from streamidx.analysis.code_points import CODE_POINT_COUNT
from streamidx.analysis.term_hash_table import HashTableArrays, TermHashTable
from streamidx.kernels.strings import PADDING
from streamidx.kernels.types import I64, U8

# A character's entry: bytes 0-3 are its folded UTF-8, byte 4 is that length, and higher bits are these flags.
LENGTH_SHIFT = 32
KNOWN = 1 << 40  # the entry has been computed, and so is not 0
ATTACHES = 1 << 41  # belongs to the cluster of the preceding character
UNSPACED = 1 << 42  # of a script without spaces, indexed as unigrams and bigrams
EXPANDS = 1 << 43  # the folded form does not fit in the entry, and is in the cluster cache
CAPITAL_SIGMA = 1 << 44  # str.lower() picks σ or ς by the next two properties of its neighbours
CASED = 1 << 45
CASE_IGNORABLE = 1 << 46

# Bytes. No language comes near this cluster size, which keeps a fragment's length within one byte.
MAX_CLUSTER_BYTES = 64
MAX_EXPANSION_BYTES = 1024
# The cluster cache is cleared at this size, about 1 MB in total. Decomposed Korean needs the most clusters: 11,172.
_CACHE_CLUSTERS = 16_000
_CACHE_BYTES = 1 << 17
# The common Han ideographs and the Hangul syllables. A text has thousands, and all of a range have the same properties.
_UNIFORM_RANGES = (range(0x4E00, 0x9FA6), range(0xAC00, 0xD7A4))
_TEXT_MASK = (1 << LENGTH_SHIFT) - 1


class FoldTables(NamedTuple):
    characters: I64  # entries, by code point
    clusters: HashTableArrays
    expansion_ends: I64  # by cluster id: its end offset in `expansions`, or 0 until computed
    expansions: U8  # folded clusters; each fragment is an unspaced flag byte, a length byte, and UTF-8
    lowercase: bool
    keep_symbols: bool
    drop_single_characters: bool


class CharacterTables:
    """One thread's tables. Character entries are shared between threads: each is one word, and written once."""

    def __init__(self, rules: CharacterRules) -> None:
        self._rules = rules
        self._clusters = TermHashTable(BufferPool(), "clusters")
        self.arrays = FoldTables(
            _get_character_entries(rules),
            self._clusters.table,
            np.zeros(_CACHE_CLUSTERS + 1, np.int64),
            np.empty(_CACHE_BYTES + MAX_EXPANSION_BYTES + PADDING, np.uint8),
            rules.lowercase,
            rules.keep_symbols,
            rules.sklearn and not rules.keep_symbols,
        )

    def add_characters(self, text: U8) -> None:
        characters = self.arrays.characters
        code_points = np.frombuffer(str(text.data, "utf-8", "ignore").encode("utf-32-le"), np.uint32)
        for code_point in set(code_points[characters.take(code_points) == 0].tolist()):
            if not characters[code_point]:
                _fill_entries(self._rules, code_point, characters)

    def add_cluster(self) -> None:
        """Compute the expansion of the cluster that the kernel just inserted, and ensure capacity for another."""
        ends, cluster_id = self.arrays.expansion_ends, len(self._clusters) - 1
        if cluster_id and not ends[cluster_id]:
            (cluster,) = self._clusters.get_strings(np.array([cluster_id], np.uint32))
            fragments = [(fragment.unspaced, fragment.text.encode()) for fragment in self._rules.fold_cluster(cluster)]
            expansion = b"".join(bytes([unspaced, len(text)]) + text for unspaced, text in fragments)
            start = max(1, ends[cluster_id - 1])
            ends[cluster_id] = start + len(expansion)
            self.arrays.expansions[start : ends[cluster_id]] = np.frombuffer(expansion, np.uint8)
            if cluster_id == _CACHE_CLUSTERS or max(ends[cluster_id], self._clusters.total_bytes) > _CACHE_BYTES:
                self._clusters.clear()
                ends[:] = 0
        self._clusters.ensure_capacity(MAX_CLUSTER_BYTES)
        self.arrays = self.arrays._replace(clusters=self._clusters.table)


@functools.cache
def _get_character_entries(rules: CharacterRules) -> I64:
    # An anonymous mapping: pages of unused code points are never touched, so they take no memory.
    return np.frombuffer(mmap.mmap(-1, 8 * CODE_POINT_COUNT), np.int64)


def _fill_entries(rules: CharacterRules, code_point: int, characters: I64) -> None:
    """Fill in one character's entry, or those of its whole range if they differ only in the character itself."""
    entry = characters[code_point] = _compute_entry(rules, chr(code_point))
    for code_points in _UNIFORM_RANGES:
        if code_point in code_points and entry & _TEXT_MASK == _pack_three_bytes(code_point):
            texts = _pack_three_bytes(np.arange(code_points.start, code_points.stop))
            characters[code_points.start : code_points.stop] = entry & ~_TEXT_MASK | texts


def _pack_three_bytes(code_points: Any) -> Any:
    """Return the UTF-8 of code points from U+0800 to U+FFFF, as an entry holds it."""
    return 0x8080E0 | code_points >> 12 | (code_points >> 6 & 0x3F) << 8 | (code_points & 0x3F) << 16


def _compute_entry(rules: CharacterRules, character: str) -> int:
    entry = KNOWN | ATTACHES * rules.is_attaching(character)
    if rules.sklearn and rules.lowercase:
        is_final_at_end, is_final_before_letter = (f"aΣ{character}{suffix}".lower()[1] == "ς" for suffix in ("", "a"))
        entry |= CASED * (not is_final_at_end) | CASE_IGNORABLE * (is_final_at_end and not is_final_before_letter)
        entry |= CAPITAL_SIGMA * (character == "Σ")
    fragments = rules.fold_cluster(character)
    folded = "".join(fragment.text for fragment in fragments).encode()
    unspaced = any(fragment.unspaced for fragment in fragments)
    if len(folded) > 4 or (unspaced and len(fragments) > 1):
        return entry | EXPANDS
    return entry | UNSPACED * unspaced | len(folded) << LENGTH_SHIFT | int.from_bytes(folded, "little")
