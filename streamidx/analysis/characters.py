"""The Unicode rules of tokenization. Kernels only look up results that were computed here.

The unit is the cluster: a base character and those that attach to it. Normalization never crosses clusters.
"""

import functools
import re
import unicodedata
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from streamidx.kernels.types import Bools
from streamidx.lazy import compile_lazily
from streamidx.options import Analysis

# Besides the format characters: the grapheme joiner, Hangul fillers, silent Khmer vowels and variation selectors.
_INVISIBLE = compile_lazily(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)
_HANGUL_VOWEL_OR_FINAL = compile_lazily("[\u1161-\u11ff\ud7b0-\ud7ff]")
_UNSPACED = compile_lazily(
    "[\u0e00-\u0eff"  # Thai, Lao
    "\u1000-\u109f\ua9e0-\ua9ff\uaa60-\uaa7f"  # Myanmar
    "\u1780-\u17ff"  # Khmer
    "\u1100-\u11ff\ua960-\ua97f\uac00-\ud7ff"  # Hangul
    "\u3040-\u30ff\u31f0-\u31ff\U0001aff0-\U0001b16f"  # kana
    "\u3005-\u303c\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"  # Han
)
# In South and East Asian scripts a combining mark denotes a sound, so strip_accents keeps it.
_PHONETIC_MARK = compile_lazily(
    "[\u0900-\u109f\u1700-\u1aaf\u1b00-\u1c4f\u3099\u309a\ua800-\uabff\U00011000-\U00011fff]"
)
_UNSPACED_STOP = 0x40000
_ZERO_WIDTH_SPACE = "\u200b"
_SUPERSCRIPT_DIGITS = "⁰¹²³⁴⁵⁶⁷⁸⁹"
_WORD_CHARACTER = compile_lazily(r"\w")


class Fragment(NamedTuple):
    """Folded text, in which a space separates tokens."""

    text: str
    unspaced: bool = False  # one character, with its marks, of a script that is indexed as unigrams and bigrams


class CharacterRules(NamedTuple):
    sklearn: bool
    lowercase: bool
    strip_accents: bool
    keep_symbols: bool  # only white space separates tokens
    version: int  # `Analysis.analysis_version`

    @classmethod
    def from_options(cls, options: Analysis) -> Self:
        is_sklearn, keep_symbols = options.tokenizer == "sklearn", options.char_ngrams is not None
        return cls(is_sklearn, options.lowercase, options.strip_accents, keep_symbols, options.analysis_version)

    def is_attaching(self, char: str) -> bool:
        if self.sklearn or self._substitute(char) != char:
            return False
        first = unicodedata.normalize("NFKD", char)[0]
        return _is_invisible(char) or _is_mark(first) or bool(_HANGUL_VOWEL_OR_FINAL.match(first))

    def fold(self, text: str) -> str:
        return self._fold_as_sklearn(text) if self.sklearn else self._fold_as_words(text)

    def fold_cluster(self, cluster: str) -> list[Fragment]:
        if self.keep_symbols:
            return [Fragment(" " if char.isspace() else char) for char in self.fold(cluster)]
        if self.sklearn:
            return [Fragment(char if _WORD_CHARACTER.match(char) else " ") for char in self.fold(cluster)]
        # Remove symbols before folding, which would turn ™ into letters, and after it, which turns ⑴ into (1).
        fragments: list[Fragment] = []
        cluster = self._substitute(cluster)
        for char in self.fold("".join(c if _is_token_char(c) or _is_invisible(c) else " " for c in cluster)):
            if not _is_mark(char):
                fragments.append(Fragment(char, is_unspaced(char)) if _is_token_char(char) else Fragment(" "))
            elif fragments and fragments[-1].text != " ":
                fragments[-1] = Fragment(fragments[-1].text + char, fragments[-1].unspaced)
        return fragments

    def _substitute(self, text: str) -> str:
        if self.version == 1:
            return text
        return text.translate({ord(char): find_substitute(char) for char in set(text)})

    def _fold_as_sklearn(self, text: str) -> str:
        text = text.lower() if self.lowercase else text
        if self.strip_accents:
            text = _remove_characters(unicodedata.combining, unicodedata.normalize("NFKD", text))
        return text

    def _fold_as_words(self, text: str) -> str:
        if text.isascii():
            return text.lower() if self.lowercase else text
        text = unicodedata.normalize("NFKD", _remove_characters(_is_invisible, self._substitute(text)))
        if self.lowercase:
            text = unicodedata.normalize("NFKD", text.casefold()).replace("i\u0307", "i")
        return unicodedata.normalize("NFC", _remove_characters(_is_accent, text) if self.strip_accents else text)


def is_unspaced(char: str) -> bool:
    # The comparison spares most European text the pattern's compilation.
    return char >= "\u0e00" and bool(_UNSPACED.match(char)) and not char.isdecimal()


@functools.cache
def make_unspaced_base_table() -> Bools:
    """Return, by code point, whether it is unspaced and not a mark. A bigram has two such, and a unigram one."""
    table = np.zeros(_UNSPACED_STOP, np.bool_)
    characters = np.arange(_UNSPACED_STOP, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    for match in re.finditer(f"{_UNSPACED.pattern}+", characters):
        table[match.start() : match.end()] = True
    # Marks and digits among them occur only before Han, and in the Myanmar extensions.
    for start, stop in ((0, 0x3400), (0xA000, 0xAC00)):
        for code_point in (start + np.flatnonzero(table[start:stop])).tolist():
            table[code_point] = is_unspaced(chr(code_point)) and not _is_mark(chr(code_point))
    return table


def find_substitute(char: str) -> str:
    """Return what `char` stands for, where its category or plain NFKC would give wrong tokens."""
    if char == _ZERO_WIDTH_SPACE:
        return " "
    normalized = unicodedata.normalize("NFKC", char)
    if char in _SUPERSCRIPT_DIGITS:  # An exponent or a footnote mark is no part of the preceding token.
        return f" {normalized} "
    is_letter_symbol = len(normalized) == 1 and normalized.isalpha() and not _is_token_char(char)
    return normalized if is_letter_symbol else char


def _remove_characters(should_remove: Callable[[str], object], text: str) -> str:
    removals = {ord(char): None for char in set(text) if should_remove(char)}
    return text.translate(removals) if removals else text


def _is_token_char(char: str) -> bool:
    category = unicodedata.category(char)
    if category == "No":
        return unicodedata.numeric(char).is_integer() and "FRACTION" not in unicodedata.name(char)
    return category[0] in "LMN" or char == "_"


def _is_mark(char: str) -> bool:
    return unicodedata.category(char)[0] == "M"


def _is_accent(char: str) -> bool:
    return unicodedata.combining(char) > 0 and not _PHONETIC_MARK.match(char)


def _is_invisible(char: str) -> bool:
    return unicodedata.category(char) == "Cf" or bool(_INVISIBLE.match(char))
