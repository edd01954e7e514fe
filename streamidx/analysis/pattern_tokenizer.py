"""Tokenization in Python: the matches of a regular expression, or pre-tokenized lists."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator

import numpy as np

from streamidx.analysis.buffer_pool import BufferPool
from streamidx.analysis.characters import CharacterRules
from streamidx.analysis.normalizer import TextBatch
from streamidx.analysis.term_hash_table import ROW_END, ROW_END_BYTE, TermHashTable, encode_utf8, make_spans
from streamidx.analysis.tokenizer import concatenate_offset_batches
from streamidx.kernels.sparse import compute_offsets
from streamidx.kernels.types import I32, I64, U8, U32

# Tokens held as Python strings at a time.
_BATCH_TOKENS = 4096
# Peak bytes per byte of text: strings of up to 4 bytes a character, decoded, folded, matched and joined.
PYTHON_BYTES_PER_BYTE = 24
_ASCII_BYTES_PER_BYTE = 6
# Peak bytes per byte of text to find the offsets of its matches: the strings, and five arrays of offsets.
OFFSET_BYTES_PER_BYTE = 48
_BATCH_BYTES = 256 * _BATCH_TOKENS
_ROW_END_TOKEN = bytes([ROW_END_BYTE])


def intern_token_lists(rows: Iterable[Iterable[str]], tokens: TermHashTable) -> Iterator[U32]:
    """Yield batches of token ids, with ROW_END after each row."""
    batch: list[bytes] = []
    for row in rows:
        encoded = (token.encode("utf-8", "surrogatepass") for token in row)
        while True:
            batch += itertools.islice(encoded, _BATCH_TOKENS - len(batch))
            if len(batch) < _BATCH_TOKENS:
                break
            yield tokens.intern(make_spans(batch))
            batch.clear()
        batch.append(_ROW_END_TOKEN)
    yield tokens.intern(make_spans(batch))


class PatternTokenizer:
    """Matches against the folded text, as scikit-learn does. A pattern with a group gives that group."""

    def __init__(
        self, pattern: str, rules: CharacterRules, max_tokens: int | None, pool: BufferPool, tokens: TermHashTable
    ) -> None:
        self._pattern, self._rules, self._max_tokens = re.compile(pattern), rules, max_tokens
        self._pool, self._tokens = pool, tokens

    def tokenize(self, texts: TextBatch, ids: U32) -> Iterator[U32]:
        offsets, first = texts.offsets, 0
        while first < len(offsets) - 1:
            # Take rows with about len(ids) bytes in total, or one longer row.
            last = max(first + 1, int(np.searchsorted(offsets, offsets[first] + len(ids))) - 1)
            data = texts.data[offsets[first] : offsets[last]]
            bytes_per_byte = _ASCII_BYTES_PER_BYTE if data.max(initial=0) < 0x80 else PYTHON_BYTES_PER_BYTE
            self._pool.reserve("strings", _BATCH_BYTES + bytes_per_byte * len(data))
            bounds = itertools.pairwise(offsets[first : last + 1])
            rows = (self._find_tokens(str(texts.data[start:end].data, "utf-8")) for start, end in bounds)
            yield from intern_token_lists(rows, self._tokens)
            first = last
        self._pool.reserve("strings", 0)

    def tokenize_with_offsets(self, texts: TextBatch) -> tuple[U32, I32, I32]:
        """Return the token ids and ROW_END, and the byte offsets at which they start and end."""
        bounds = itertools.pairwise(texts.offsets.tolist())
        return concatenate_offset_batches([self._locate_tokens(texts.data[start:end], start) for start, end in bounds])

    def _locate_tokens(self, data: U8, base_offset: int) -> tuple[U32, I32, I32]:
        text, group = str(data.data, "utf-8"), self._pattern.groups
        matches = list(itertools.islice(self._pattern.finditer(self._rules.fold(text)), self._max_tokens))
        ids = self._tokens.intern(make_spans(encode_utf8(match[group] or "") for match in matches))
        starts, ends = np.array([match.span(group) for match in matches], np.int64).reshape(-1, 2).T
        boundaries, folded_boundaries = _find_cluster_boundaries(self._rules, text)
        first, last = np.searchsorted(folded_boundaries, starts, "right") - 1, np.searchsorted(folded_boundaries, ends)
        character_offsets = np.append(np.flatnonzero(data & 0xC0 != 0x80), len(data))
        offsets = (character_offsets[boundaries] + base_offset).astype(np.int32)
        start_offsets, end_offsets = (np.append(offsets.take(i, mode="clip"), offsets[-1]) for i in (first, last))
        return np.append(ids, np.uint32(ROW_END)), start_offsets, end_offsets

    def _find_tokens(self, text: str) -> Iterable[str]:
        text = self._rules.fold(text)
        if len(text) <= _BATCH_TOKENS:
            return self._pattern.findall(text)[: self._max_tokens]
        matches = itertools.islice(self._pattern.finditer(text), self._max_tokens)
        return (match[self._pattern.groups] or "" for match in matches)


def find_match_starts(pattern: str, rules: CharacterRules, text: str) -> I64:
    """Return the character offset in `text` of each match in its folded form."""
    starts = np.fromiter((match.start() for match in re.finditer(pattern, rules.fold(text))), np.int64)
    boundaries, folded_boundaries = _find_cluster_boundaries(rules, text)
    clusters = np.searchsorted(folded_boundaries, starts, "right") - 1
    # "1½" folds to two matches, but a text that starts at "½" has two as well, so that character counts twice.
    continues_match = (starts > folded_boundaries[clusters]) & (np.diff(clusters, prepend=-1) > 0)
    return boundaries[np.repeat(clusters, 1 + continues_match)]


def _find_cluster_boundaries(rules: CharacterRules, text: str) -> tuple[I64, I64]:
    """Return the offset of each cluster and of the end, in `text` and in its folded form."""
    if text.isascii():
        offsets = np.arange(len(text) + 1)
        return offsets, offsets
    attaching, fold = set(filter(rules.is_attaching, set(text))), functools.cache(rules.fold)
    starts = (index for index, character in enumerate(text) if not index or character not in attaching)
    boundaries = np.fromiter(itertools.chain(starts, [len(text)]), np.int64)
    lengths = np.fromiter((len(fold(text[start:end])) for start, end in itertools.pairwise(boundaries)), np.int64)
    return boundaries, compute_offsets(lengths)
