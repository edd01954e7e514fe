"""Removes HTML, terminal escapes and Markdown emphasis, in linear time.

An HTML parser does not suit text that is only partly HTML: it takes `List<String>` and `a<b` for tags. So markup is
found by regular expressions. Each is possessive, and either cannot fail or stops at the start of its next attempt.
"""

import enum
import io
import re
from collections.abc import Callable

from streamidx.lazy import compile_lazily, import_lazily

html = import_lazily("html")  # which imports html.entities


class Markup(enum.IntEnum):
    NONE = 0
    MIXED = 1  # Markdown, or any text with fragments of markup. What is not clearly markup stays
    HTML = 2  # a whole page


# In RE2 syntax: matches every text that `strip_markup` changes as MIXED.
MIXED_PREFILTER = r"[<&*_\x1b]"
# In RE2 syntax: the names of documents whose markup is stripped by default.
DOCUMENT_NAME_PATTERNS = {
    Markup.MIXED: r"(?i)\.(md|markdown)(\.(gz|gzip|bz2|xz|zstd?))?$",
    Markup.HTML: r"(?i)\.(x?html|htm)(\.(gz|gzip|bz2|xz|zstd?))?$",
}

_ELEMENTS_BY_SEPARATOR = {
    "": "a abbr b bdi bdo big cite code data del dfn em font i ins kbd mark nobr q s samp small span strike strong sub "
    "time tt u var wbr",
    " ": "area audio base button canvas col colgroup embed iframe img input label link meta noscript object option "
    "picture script select source style sup svg td template textarea th track video",
    "\n": "br dd dt li tr",
    "\n\n": "address article aside blockquote body caption center details div dl fieldset figcaption figure footer "
    "form h1 h2 h3 h4 h5 h6 head header hr html legend main nav ol p pre section summary table tbody tfoot "
    "thead title ul",
}
# What each element's tags are replaced with.
_SEPARATORS = {name: separator for separator, names in _ELEMENTS_BY_SEPARATOR.items() for name in names.split()}

# ECMA-48: control sequences, such as colors; operating system commands, such as links; and character set changes.
_TERMINAL_ESCAPE = compile_lazily(r"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|\][^\x07\x1b]*+(?:\x07|\x1b\\)|\([0-B])")
_NAME = r"[a-z][a-z0-9:-]*+"
_ENTITY = r"(?P<entity>&(?:\#[0-9]{1,7}+|\#x[0-9a-f]{1,6}+|[a-z][a-z0-9]{1,31}+)(?:;|(?![=\w])))"
_CLOSING_TAG = compile_lazily(rf"</({_NAME})\s*+>", re.IGNORECASE)
# As in a browser, whatever is not closed runs to the end of the page.
_PAGE_MARKUP = compile_lazily(
    rf"""(?=[<&])(?:
      <!--(?:-?>|.*?(?:--!?>|\Z))
    | <(?P<raw>script|style)(?=[\s>])(?![^<>]*+(?<=/)>).*?(?:</(?P=raw)(?=[\s/>])[^>]*+>?|\Z)
    | <!\[CDATA\[ | <[!?][^>]*+>?
    | <(?P<slash>/?)(?P<name>{_NAME})(?:[^>=]++|=\s*+(?:"[^"]*+"?|'[^']*+'?|))*+>?
    | {_ENTITY})""",
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)
_CODE_SPAN = r"(?<!\w)`++[^`\n]++`++|`++"
# Markdown shows code literally, so `__init__` and `<stdio.h>` in it are no markup.
_CODE = rf"(?P<code>^[ \t]*+(?P<fence>`{{3,}}+(?![^`\n]*+`)|~{{3,}}+).*?(?:^[ \t]*+(?P=fence)|\Z)|{_CODE_SPAN})"
_FRAGMENT_MARKUP = compile_lazily(
    rf"""(?=[<&`~]|^)(?:{_CODE}
    | <!--(?:(?!<!--|-->).)*+-->
    | <(?P<raw>script|style)(?=[\s>])[^<>]*+>(?:[^<]++|<(?!/?(?P=raw)[\s>]))*+</(?P=raw)\s*+>
    | <(?:!doctype|\?xml)\s[^<>]*+>
    | <(?P<slash>/?)(?P<name>{_NAME})(?P<attributes>/|\s(?:[^<>=]++|=\s*+(?:"[^"<]*+"|'[^'<]*+'|))*+|)>
    | {_ENTITY})""",
    re.IGNORECASE | re.DOTALL | re.MULTILINE | re.VERBOSE,
)
_LINE_BREAK = r"\n(?![ \t\r]*+\n)"  # within a paragraph
_EMPHASIS = compile_lazily(
    rf"""(?=[*_`~]|^)(?:{_CODE}
    | (?<![\w\\])(?P<underscores>_{{1,3}}+)(?=\S)
      (?P<underscored>(?:[^_`\n]++|{_CODE_SPAN}|{_LINE_BREAK}|(?<=[^\W_])_++(?=[^\W_]))++)
      (?<=\S)(?P=underscores)(?!\w)
    | (?:(?<![\w*\\/])|(?<=[^\W\d])(?=\*\*[^\W\d]))(?P<asterisks>\*{{1,3}}+)(?=[^\s./])
      (?P<starred>(?:[^*`\n]++|{_CODE_SPAN}|{_LINE_BREAK})++)
      (?<=\S)(?P=asterisks)(?!\*))""",
    re.DOTALL | re.MULTILINE | re.VERBOSE,
)
# Each pass removes the innermost level. Bold within italics within a quoted title is as deep as writing goes.
_MAX_EMPHASIS_DEPTH = 3
_WHITESPACE = compile_lazily(r"\s{2,}")


def strip_markup(text: str, markup: Markup = Markup.MIXED) -> str:
    if markup is Markup.NONE:
        return text
    text = _substitute(_TERMINAL_ESCAPE, lambda _: "", text)
    if markup is Markup.HTML:
        return _substitute(_WHITESPACE, _collapse_whitespace, _substitute(_PAGE_MARKUP, _replace_html, text)).strip()
    for _ in range(_MAX_EMPHASIS_DEPTH if "_" in text or "*" in text else 0):
        previous_length, text = len(text), _substitute(_EMPHASIS, _replace_emphasis, text)
        if len(text) == previous_length:
            break
    return _strip_fragments(text) if "<" in text or "&" in text else text


def _strip_fragments(text: str) -> str:
    closed_names = {match[1].lower() for match in _CLOSING_TAG.finditer(text)}

    def is_tag(name: str, attributes: str) -> bool:
        if name in closed_names or attributes.endswith("/") or '="' in attributes:
            return True
        # "a<b and c>d" is a comparison.
        return name in _SEPARATORS and (len(name) > 1 or "=" in attributes or not attributes.strip())

    def replace(match: re.Match[str]) -> str:
        is_literal = match["code"] or (match["name"] and not is_tag(match["name"].lower(), match["attributes"]))
        return match[0] if is_literal else _replace_html(match)

    return _substitute(_FRAGMENT_MARKUP, replace, text)


def _replace_html(match: re.Match[str]) -> str:
    if entity := match["entity"]:
        # `unescape` alone would also replace the prefix of an unknown name, as in "&notes".
        return html.unescape(entity) if entity[1] == "#" or entity[1:] in html.entities.html5 else entity
    if not (name := match["name"]):
        return "" if match[0].startswith("<!--") else " "
    # The links of a menu are separated by style alone.
    is_between_links = match["slash"] and name == "a" and match.string.startswith("<a ", match.end())
    separator = " " if is_between_links else _SEPARATORS.get(name.lower(), " ")
    return " " if match["slash"] and separator == "\n" and name.lower() != "br" else separator


def _replace_emphasis(match: re.Match[str]) -> str:
    return match["code"] or match["underscored"] or match["starred"]


def _collapse_whitespace(match: re.Match[str]) -> str:
    return "\n" * min(2, match[0].count("\n")) or " "


def _substitute(pattern: re.Pattern[str], replace: Callable[[re.Match[str]], str], text: str) -> str:
    """Like `pattern.sub`, which holds two objects for each match, many times the size of dense markup."""
    output, position = io.StringIO(), 0
    for match in pattern.finditer(text):
        output.write(text[position : match.start()] + replace(match))
        position = match.end()
    if not position:
        return text
    output.write(text[position:])
    return output.getvalue()
