"""Stop word removal, stemming and lemmatization. A word is a filtered token. Python sees each distinct token once."""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from streamidx.analysis.buffer_pool import BufferPool
from streamidx.analysis.characters import CharacterRules
from streamidx.analysis.term_hash_table import ROW_END, HashTableArrays, TermHashTable, encode_utf8, make_spans
from streamidx.concurrency import create_fork_safe_lock
from streamidx.kernels.jit import inline, kernel
from streamidx.kernels.strings import Strings
from streamidx.kernels.types import U8, U32, Bools, uint64
from streamidx.lazy import pa
from streamidx.options import Analysis

# Sentinels in the map from token id to word id.
DROPPED, _UNSEEN = 0xFFFFFFFF, 0xFFFFFFFE
# A longer token is not a word of any language, and is not stemmed.
MAX_WORD_BYTES = 1024
# Longer tokens, such as hashes, are left out of `get_stems`. This is 32 letters of Cyrillic or Greek.
_MAX_REPORTED_BYTES = 64
# Tokens with a digit or an underscore in one result of `get_stems`. Source code has millions, which end as words do.
_MAX_REPORTED_IDENTIFIERS = 4096
# Tokens passed to Python at a time, and the bytes reserved for each token and for each of its bytes.
_BATCH_TOKENS = 4096
_BYTES_PER_TOKEN, _BYTES_PER_BYTE = 192, 8
# The last two letters of every suffix and exception that the English stemmer knows; a dot stands for any byte.
_ENGLISH_ENDINGS = b".s .e .y .i ed ng al ul ll er or on sm nt st ic"
_UNDERSCORE, _ZERO = b"_0"
# Threads that start together would each load the dictionary.
_lemmatizer_lock = create_fork_safe_lock()


class WordStemmer(NamedTuple):
    stem_words: Callable[[list[bytes]], list[bytes]]
    endings: Bools  # by a token's last two bytes: whether it may change


def create_stemmer(options: Analysis, rules: CharacterRules) -> WordStemmer | None:
    """Return a new stemmer or lemmatizer, if `options` has one. PyStemmer's objects are not thread-safe."""
    endings = np.ones((256, 256), np.bool_)
    if options.stem:
        import Stemmer

        # Apostrophes and capitals have rules of their own.
        if options.stem == "english" and options.lowercase and not (options.token_pattern or options.char_ngrams):
            endings[:] = False
            for before, last in _ENGLISH_ENDINGS.split():
                endings[slice(None) if before == ord(".") else before, last] = True
        return WordStemmer(Stemmer.Stemmer(options.stem, 0).stemWords, endings.ravel())
    if options.lemmatize:
        return WordStemmer(functools.partial(_lemmatize_tokens, options.lemmatize, rules), endings.ravel())
    return None


def _lemmatize_tokens(language: str, rules: CharacterRules, tokens: list[bytes]) -> list[bytes]:
    import simplemma

    # The English dictionary is small. Others take hundreds of megabytes unless they stay packed, which is slower.
    lemmatize = functools.partial(simplemma.lemmatize, lang=language, low_memory=language != "en")
    # Case folding replaced the final sigma, which the dictionary uses.
    words = [re.sub("σ$", "ς", token.decode()) for token in tokens]
    with _lemmatizer_lock:
        if language == "de" and rules.lowercase and not rules.sklearn:
            words = [_restore_sharp_s(word) if "ss" in word else word for word in words]
        return [rules.fold(lemmatize(word)).encode() for word in words]


def _restore_sharp_s(word: str) -> str:
    """Case folding spelt ß as ss. A word that the dictionary knows with ss keeps it: "Russen" is not "rußen"."""
    import simplemma

    spellings = (word, word.replace("ss", "ß", 1), word.replace("ss", "ß"))
    return next((spelling for spelling in spellings if simplemma.is_known(spelling, "de", low_memory=True)), word)


@kernel
def _select_unseen(tokens: HashTableArrays, batch: U32, endings: Bools, words: U32, selected: U32) -> tuple[int, int]:
    """Map unseen tokens to themselves, and select those that may change. Return the counts read and selected."""
    count = 0
    for i in range(len(batch)):
        token = batch[i]
        if words[token] == _UNSEEN:
            if count == len(selected):
                return i, count
            words[token] = selected[count] = token
            count += _may_change(tokens, token, endings, MAX_WORD_BYTES)
    return len(batch), count


@kernel
def _select_reported(tokens: HashTableArrays, is_used: Bools, endings: Bools, words: U32, selected: U32) -> int:
    count = identifier_count = 0
    for token in range(ROW_END + 1, len(is_used)):
        if is_used[token] and words[token] != DROPPED and _may_change(tokens, token, endings, _MAX_REPORTED_BYTES):
            is_identifier = _is_identifier(tokens.data[tokens.offsets[token] : tokens.offsets[token + 1]])
            identifier_count += is_identifier
            selected[count] = token
            count += not is_identifier or identifier_count <= _MAX_REPORTED_IDENTIFIERS
    return count


@inline
def _may_change(tokens: HashTableArrays, token: int, endings: Bools, max_bytes: int) -> bool:
    start, end = tokens.offsets[token], tokens.offsets[token + 1]
    return 0 < end - start <= max_bytes and endings[256 * tokens.data[max(start, end - 2)] + tokens.data[end - 1]]


@inline
def _is_identifier(token: U8) -> bool:
    for byte in token:  # noqa: SIM110  (a kernel cannot call `any`)
        if byte == _UNDERSCORE or _ZERO <= byte <= _ZERO + 9:
            return True
    return False


@kernel
def _map_tokens(batch: U32, words: U32, is_used: Bools) -> int:
    kept_count = 0
    for token in batch:
        is_used[token] = True
        word = batch[uint64(kept_count)] = words[token]
        kept_count += word != DROPPED
    return kept_count


class TokenFilter:
    """Caches each token's word id in `words`. Words are interned in the token table, since most are tokens too."""

    def __init__(
        self, stop_words: Collection[str], stemmer: WordStemmer | None, pool: BufferPool, tokens: TermHashTable
    ) -> None:
        self._stop_words, self._stemmer = make_spans(map(encode_utf8, stop_words)), stemmer
        self._pool, self._tokens = pool, tokens
        self._selected = pool.get_array("selected", np.uint32, _BATCH_TOKENS)
        self.clear()

    def clear(self) -> None:
        """Reset the cache. Call it after clearing the token table, which invalidates token ids."""
        self._tokens.intern(self._stop_words)
        self._mapped_count = len(self._tokens)
        self.words = self._pool.get_array("words", np.uint32, self._mapped_count)
        self.words[: self._mapped_count] = DROPPED
        self.words[ROW_END] = ROW_END
        self._is_used = self._pool.get_array("used tokens", np.bool_, self._mapped_count)
        self.clear_usage()

    def clear_usage(self) -> None:
        self._is_used[: self._mapped_count] = False

    def get_stems(self) -> "tuple[pa.Array, pa.Array] | None":
        """Return the tokens that were stemmed since `clear_usage`, or found in the cache, and their stems."""
        if self._stemmer is None:
            return None
        table, ids = self._tokens.table, np.empty(self._mapped_count, np.uint32)
        ids = ids[: _select_reported(table, self._is_used[: len(ids)], self._stemmer.endings, self.words, ids)]
        strings = Strings(table.offsets[: len(self._tokens) + 1], table.data).to_arrow()
        return strings.take(ids), strings.take(self.words[ids])

    def apply(self, batches: Iterable[U32]) -> Iterator[U32]:
        for batch in batches:
            self.update_cache(batch)
            yield batch[: _map_tokens(batch, self.words, self._is_used)]

    def update_cache(self, batch: U32) -> None:
        """Extend `words` to cover every token in `batch`."""
        tokens, stemmer = self._tokens, self._stemmer
        if self._mapped_count < (size := len(tokens)):
            self.words = self._pool.get_array("words", np.uint32, size, self._mapped_count)
            self._is_used = self._pool.get_array("used tokens", np.bool_, size, self._mapped_count)
            self._is_used[self._mapped_count : size] = False
            self.words[self._mapped_count : size] = (
                _UNSEEN if stemmer else np.arange(self._mapped_count, size, dtype=np.uint32)
            )
            self._mapped_count = size
        while stemmer and len(batch):
            read_count, count = _select_unseen(tokens.table, batch, stemmer.endings, self.words, self._selected)
            batch, selected = batch[read_count:], self._selected[:count]
            if count:
                self._pool.reserve("stems", _BYTES_PER_TOKEN * count + _BYTES_PER_BYTE * tokens.measure_bytes(selected))
                self.words[selected] = tokens.intern(make_spans(stemmer.stem_words(tokens.get_bytes(selected))))
                self._pool.reserve("stems", 0)
