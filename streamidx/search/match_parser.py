"""The grammar of `--match`, and its recursive-descent parser. It knows nothing of an index but its text columns.

or       = and {"OR" and}
and      = unary {["AND"] unary}
unary    = ("NOT" | "-" | COLUMN ":") unary | "(" or ")" | leaf
leaf     = WORD | WORD "*" | WORD "~" [EDITS] | '"' TEXT '"' ["~" SLOP]
"""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple, NoReturn, TypeAlias

from streamidx.errors import LimitError, OptionError
from streamidx.lazy import compile_lazily
from streamidx.vocabulary.levenshtein import MAX_EDITS

# Characters: several thousand alternatives, and within what a command line takes as one argument.
MAX_LENGTH = 100_000
# Nested parentheses, negations and column scopes. The matcher holds a few bitsets for each level.
MAX_DEPTH = 32
# Tokens. It keeps a position plus the slop within 32 bits.
MAX_SLOP = 1_000_000
ANY_COLUMN = -1

# The kinds of leaf. The last two have no syntax: they test for all or any of a text's terms, in any order.
WORD, PHRASE, PREFIX, FUZZY, ALL_TERMS, ANY_TERM = range(6)
AND, OR, NOT = "AND", "OR", "NOT"

# Word processors and phones replace straight quotes by curly ones.
_QUOTES = '"“”'
_QUOTED = compile_lazily(f"[{_QUOTES}]([^{_QUOTES}]*)[{_QUOTES}](.*)", re.DOTALL)
_FUZZY_SUFFIX = compile_lazily(r"~([0-9.]*)\Z")
_is_single_phrase = re.compile(f'"[^{_QUOTES}]*"').fullmatch
_find_syntax = re.compile(f"[{_QUOTES}()*~:-]|AND|OR|NOT").search
_find_likely_syntax = re.compile(
    rf"[{_QUOTES}]\w[^{_QUOTES}]*[{_QUOTES}]|(?<!\S)(?:(?:AND|OR|NOT)\s+\S|-[^\W\d])|\w(?:\*|~[12]?)(?!\S)"
).search
# Characters of an expression that an error shows on each side of its position.
_CONTEXT_LENGTH = 40


class Leaf(NamedTuple):
    kind: int
    text: str
    column: int = ANY_COLUMN  # an index into the parser's `columns`
    distance: int = 0  # a phrase's slop, or a fuzzy word's edits


class Branch(NamedTuple):
    operator: str
    children: "list[Node]"


# An integer is an index into the parser's `leaves`.
Node: TypeAlias = Branch | int


class MatchParser:
    """Parses any number of expressions over one table of distinct leaves, so that those can be analyzed in a batch."""

    def __init__(self, columns: Sequence[str] = ()) -> None:
        self.columns = tuple(columns)
        self.leaves: list[Leaf] = []
        self._leaf_indices: dict[Leaf, int] = {}
        self._word_indices: dict[str, int] = {}
        self._scopes = {f"{name}:": column for column, name in enumerate(columns)}
        self._lexer = _compile_lexer(self.columns)
        self._expression, self._tokens, self._cursor = "", [""], 0

    def add_leaf(self, leaf: Leaf) -> int:
        if (index := self._leaf_indices.setdefault(leaf, len(self.leaves))) == len(self.leaves):
            self.leaves.append(leaf)
        return index

    def parse(self, expression: str) -> Node:
        if len(expression) > MAX_LENGTH:
            raise LimitError(
                f"The --match expression has {len(expression):,} characters, and the limit is {MAX_LENGTH:,}. "
                "Split it, or count long phrases with `streamidx count --phrases`."
            )
        # The two commonest forms skip the descent, which would take longer than matching them.
        if not _find_syntax(expression):
            return Branch(AND, list(map(self._add_word, expression.split())))
        if _is_single_phrase(expression):
            return self.add_leaf(Leaf(PHRASE, expression[1:-1]))
        self._expression, self._tokens, self._cursor = expression, [*self._lexer.findall(expression), ""], 0
        tree = self._parse_or(ANY_COLUMN, 0)
        if self._tokens[self._cursor]:
            self._raise_error(self._cursor, "this ) has no opening parenthesis")
        return tree

    def _add_word(self, word: str) -> int:
        if (index := self._word_indices.get(word)) is None:
            index = self._word_indices[word] = self.add_leaf(Leaf(WORD, word))
        return index

    def _accept_token(self, token: str) -> bool:
        is_next = self._tokens[self._cursor] == token
        self._cursor += is_next
        return is_next

    def _parse_or(self, column: int, depth: int) -> Node:
        children = [self._parse_and(column, depth)]
        while self._accept_token(OR):
            children.append(self._parse_and(column, depth))
        return Branch(OR, children) if len(children) > 1 else children[0]

    def _parse_and(self, column: int, depth: int) -> Node:
        children = [self._parse_unary(column, depth)]
        while self._accept_token(AND) or self._tokens[self._cursor] not in (OR, ")", ""):
            children.append(self._parse_unary(column, depth))
        return Branch(AND, children) if len(children) > 1 else children[0]

    def _parse_unary(self, column: int, depth: int) -> Node:
        index, token = self._cursor, self._tokens[self._cursor]
        if depth > MAX_DEPTH:
            self._raise_error(index - 1, f"nesting is limited to {MAX_DEPTH} levels", error_class=LimitError)
        if token in (AND, OR, ")", ""):
            self._raise_error(index, f"expected a word, a phrase or (, but found {token or 'the end'}")
        self._cursor += 1
        if token[-1].isspace() and token[0] not in _QUOTES:
            self._raise_error(
                index, f"{token[:-1]} must directly precede a word, a phrase or (. To take it as text, quote it"
            )
        if token in (NOT, "-"):
            return Branch(NOT, [self._parse_unary(column, depth + 1)])
        if token in self._scopes:
            return self._parse_unary(self._scopes[token], depth + 1)
        if token == "(":
            tree = self._parse_or(column, depth + 1)
            if not self._accept_token(")"):
                self._raise_error(index, "this ( is not closed")
            return tree
        parse_leaf = self._parse_phrase if token[0] in _QUOTES else self._parse_word
        return self.add_leaf(parse_leaf(index, token, column))

    def _parse_phrase(self, index: int, token: str, column: int) -> Leaf:
        if not (match := _QUOTED.fullmatch(token)):
            self._raise_error(index, "this quote is not closed")
        text, suffix = match.groups()
        if suffix and not (re.fullmatch("~[0-9]{1,9}", suffix) and int(suffix[1:]) <= MAX_SLOP):
            problem = f'only ~ and a token count up to {MAX_SLOP:,} may follow a phrase, as in "page handler"~2'
            self._raise_error(index, problem, match.start(2))
        return Leaf(PHRASE, text, column, int(suffix[1:] or 0))

    def _parse_word(self, index: int, token: str, column: int) -> Leaf:
        if (star := token.find("*")) >= 0:
            if not 0 < star == len(token) - 1:
                self._raise_error(index, "* may only end a word, as in alloc*. To take it as text, quote it", star)
            return Leaf(PREFIX, token[:-1], column)
        if not (match := _FUZZY_SUFFIX.search(token)):
            return Leaf(WORD, token, column)
        if not match.start() or match[1] not in ("", *map(str, range(MAX_EDITS + 1))):
            problem = f"~ must follow a word and allows up to {MAX_EDITS} edits, as in recieve~{MAX_EDITS}"
            self._raise_error(index, problem, match.start())
        return Leaf(FUZZY, token[: match.start()], column, int(match[1] or 1))

    def _raise_error(
        self, index: int, problem: str, offset: int = 0, error_class: type[Exception] = OptionError
    ) -> NoReturn:
        """Point at the character `offset` of token `index`."""
        expression = self._expression
        position = [*(match.start() for match in self._lexer.finditer(expression)), len(expression)][index] + offset
        start = max(0, position - _CONTEXT_LENGTH)
        excerpt = re.sub(r"\s", " ", expression[start : position + _CONTEXT_LENGTH])
        raise error_class(
            f"--match, character {position + 1}: {problem}.\n  {excerpt}\n  {'^':>{position - start + 1}}"
        )


def looks_like_expression(query: str) -> bool:
    """Whether a plain-text query has quotes, an operator, -word, word* or word~."""
    return _find_likely_syntax(query[:MAX_LENGTH]) is not None


@functools.lru_cache(16)
def _compile_lexer(columns: tuple[str, ...]) -> re.Pattern[str]:
    """A minus sign or a column scope keeps a following space, for the parser to reject. `--force` is a word."""
    word_character = rf"[^\s(){_QUOTES}]"
    scopes = [rf"{re.escape(name)}:(?!:)\s?" for name in sorted(columns, key=len, reverse=True)]
    phrase = f"[{_QUOTES}][^{_QUOTES}]*(?:[{_QUOTES}](?:[~*]{word_character}*)?)?"
    return re.compile("|".join([*scopes, r"[()]|-(?!-)\s?", phrase, f"{word_character}+"]))
