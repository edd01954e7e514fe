"""Messages are written once, with the command's flags. This module rewrites them with keywords for Python callers.

`pass --on-error skip` becomes `pass on_error='skip'`. Users' text stays as typed: whatever is quoted, an indented
excerpt, a file name, the arguments of the failed call and the arguments of a log record.
"""

import itertools
import logging
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from streamidx.lazy import compile_lazily


class Flag(NamedTuple):
    keyword: str
    constant: bool | None = None  # the value that a switch sets
    choices: Sequence[str] = ()


# options.py adds the declared options to these parameters of single functions.
FLAGS = {
    "-k": Flag("k"),
    "-o": Flag("file"),
    **{f"--{name}": Flag(name, True) for name in ("overwrite", "replace", "sync")},
    **{
        f"--{name}": Flag(name)
        for name in ("against", "by", "color", "documents", "duplicates", "ids", "offset", "plot")
    },
}
# The commands whose function is not `streamidx.COMMAND`.
_FUNCTIONS = {
    "count --phrases": "index.count_phrases",
    "dedupe": "streamidx.remove_duplicates",
    "embed": "streamidx.embed_documents",
    "overlap": "streamidx.measure_overlap",
    "select": "streamidx.export_documents",
    "upgrade": "streamidx.upgrade_index",
    "word2vec": "streamidx.train_word2vec",
}

# A shell's quoted backslash, or a repr, which may have lost its closing quote to a length limit.
_QUOTED = r"""(?<!\w)(?:'\\'(?=[. ])|'(?:[^'\\\n]|\\.)*(?:'|$)|"(?:[^"\\\n]|\\.)*")"""
_EXCERPT = r"\n .*"
# From a slash to an extension, within one clause.
_FILE_NAME = r"/(?:(?![.,:;] )[^/\n]){0,255}?\.[A-Za-z]\w{1,6}\b"
_WORD_END = r"(?=[.,:;?)]*(?:\s|$))"
_COMMAND = r"`streamidx (?P<command>count --phrases|\w+)(?P<arguments>[^`]*)`"
_FLAG = rf"(?<![^\s(])(?P<flag>--[a-z][a-z0-9-]*|-[ko]){_WORD_END}"
_REPEATED_FLAG = r"Repeat (?P<repeated>--[a-z-]+)"
_NUMBER = compile_lazily(rf" (\d+(?:\.\d+)?){_WORD_END}")
_STRING = compile_lazily(rf" ({_QUOTED})")
_WORD = compile_lazily(rf" (\S+?){_WORD_END}")
# After these words, advice gives a flag with its value, unless the sentence goes on with one of `_CONJUNCTIONS`.
_ADVICE = compile_lazily(r"\b(?:[Pp]ass|Add|as in|Leave out|mean|build|or|Text:) $")
_CONJUNCTIONS = frozenset(["and", "or", "if", "to", "for", "with", "is", "in"])


def translate_flags(message: str, user_texts: Iterable[str] = ()) -> str:
    """Return `message` with a keyword for each flag, and a function for each command in backticks."""
    # A text that is only a flag cannot be told from the flag itself, except by its quotes.
    verbatim = [re.escape(text) for text in sorted(user_texts, key=len, reverse=True) if text not in FLAGS]
    pattern = re.compile("|".join([_COMMAND, *verbatim, _QUOTED, _EXCERPT, _FILE_NAME, _REPEATED_FLAG, _FLAG]))
    parts, position = [], 0
    while match := pattern.search(message, position):
        text, stop = match[0], match.end()
        if match["command"]:
            text = _translate_command(match["command"], match["arguments"], verbatim)
        elif flag := FLAGS.get(match["flag"]):
            value, stop = _read_value(flag, message, match.start(), stop)
            text = f"{flag.keyword}={value}"
        elif match["repeated"] in FLAGS:
            text = f"Pass a list to {FLAGS[match['repeated']].keyword}="
        parts += [message[position : match.start()], text]
        position = stop
    return "".join(parts) + message[position:]


def _read_value(flag: Flag, message: str, start: int, stop: int) -> tuple[str, int]:
    """Return the Python literal for the value of the flag at `start:stop`, if it has one, and where the value ends."""
    if flag.constant is not None:
        is_name = message.startswith(" must ", stop) or message.endswith("another ", 0, start)
        return "" if is_name else str(flag.constant), stop
    if literal := _NUMBER.match(message, stop) or _STRING.match(message, stop):
        return repr("\\") if literal[1] == "'\\'" else literal[1], literal.end()
    if flag.choices:
        choice = rf"(?:{'|'.join(flag.choices)})\b"
        if listed := re.compile(rf" ({choice}(?:(?:, | or ){choice})*)").match(message, stop):
            return re.sub(rf"\b{choice}", r"'\g<0>'", listed[1]), listed.end()
    elif word := _WORD.match(message, stop):
        if word[1] == "none":
            return "None", word.end()
        is_advice = _ADVICE.search(message, 0, start) and word[1] not in _CONJUNCTIONS
        if is_advice or not word[1].isalpha() or message.startswith(" is n", word.end()):
            return repr(word[1]), word.end()
    return "", stop


def _translate_command(command: str, arguments: str, verbatim: Sequence[str]) -> str:
    """`arguments` are an optional path, and then flags."""
    tokens = re.finditer("|".join([*verbatim, _FLAG]), arguments)
    starts = [token.start() for token in tokens if token["flag"] in FLAGS] + [len(arguments)]
    path = arguments[: starts[0]].strip()
    values = [_format_path(path)] if path else []
    for start, stop in itertools.pairwise(starts):
        text = arguments[start:stop].strip()
        values.append(_format_path(text[3:]) if text.startswith("-o ") else translate_flags(text))
    return f"`{_FUNCTIONS.get(command, f'streamidx.{command}')}({', '.join(values)})`"


def _format_path(text: str) -> str:
    """A placeholder such as INDEX gets no quotes."""
    return text if re.fullmatch(f"[A-Z]+|{_QUOTED}", text) else repr(text)


def find_user_texts(values: Iterable[Any]) -> tuple[str, ...]:
    """Return the strings and paths that could be taken for flags, among a call's arguments and the lists in them."""
    items = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
    paths = (getattr(item, "path", item) if type(item).__name__ == "Index" else item for item in items)
    texts = (os.fsdecode(item) for item in paths if isinstance(item, str | os.PathLike))
    return tuple(text for text in texts if re.search(_FLAG, text))


def get_logger(name: str) -> logging.Logger:
    """Return the logger for a module whose notices name flags. Its records keep the original as `flag_message`."""
    logger = logging.getLogger(name)
    logger.addFilter(_translate_record)
    return logger


def get_flag_message(record: logging.LogRecord) -> str:
    return getattr(record, "flag_message", None) or record.getMessage()


def _translate_record(record: logging.LogRecord) -> bool:
    record.flag_message, record.msg = record.getMessage(), translate_flags(record.msg)
    return True
