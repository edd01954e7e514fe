"""Reads queries from plain text, from JSON Lines as in BEIR, or from TREC topics."""

import contextlib
import io
import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from streamidx.errors import InputError
from streamidx.lazy import compile_lazily
from streamidx.options import expand_user_path

STANDARD_INPUT = "-"
_LAYOUT = "one query a line, or an id, a tab and a query"
_OTHER_FORMATS = ".csv", ".parquet", ".xlsx", ".gz", ".bz2", ".xz", ".zst", ".zip"
_JSON_SUFFIXES = ".json", ".jsonl", ".ndjson"
_ID_KEYS, _TEXT_KEYS = ("_id", "id", "query_id", "qid"), ("text", "query", "question", "title")
_TOPICS_START = compile_lazily(r"\s*<(?:top>|topics?[ >]|\?xml|webtrack)", re.IGNORECASE)
_TOPIC_START, _TOPIC_END = (compile_lazily(rf"(?={tag}top(?:ic)?[ >])", re.IGNORECASE) for tag in ("<", "</"))
# In classic topics a field ends at the next tag, and may start with a label.
_TOPIC_ID = compile_lazily(r"""(?:<num>\s*(?:Number:\s*)?|<topic [^>]*?\bnumber=["'])([^\s<"']+)""", re.IGNORECASE)
_TOPIC_TEXT = compile_lazily(r"<(?:title|query)>\s*(?:Topic:)?(.*?)(?:</?[a-z]+[^<>]*>|\Z)", re.IGNORECASE | re.DOTALL)

NumberedLines = Iterable[tuple[int, str]]  # the lines that are not blank, each with its index from 0


def _read_lines(name: str) -> Iterator[str]:
    """Each line as soon as it has arrived, without its end."""
    with (
        contextlib.nullcontext(sys.stdin.buffer)
        if name == STANDARD_INPUT
        else expand_user_path(name).open("rb") as file
    ):
        lines = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape")
        for number, line in enumerate(lines, 1):
            try:
                line.encode()
            except UnicodeEncodeError:
                raise InputError(
                    f"{_format_location(name, number)}: this is not UTF-8 text. Save it as UTF-8."
                ) from None
            yield line.removesuffix("\n")


def read_text_lines(name: str, flag: str) -> Iterator[str]:
    """The lines that are not blank."""
    if expand_user_path(name).suffix.lower() in (*_OTHER_FORMATS, *_JSON_SUFFIXES):
        raise InputError(f"{flag} takes plain text, which {name} is not. Save it with one item a line.")
    return filter(str.strip, _read_lines(name))


def read_ids(name: str) -> Iterator[str]:
    """One id a line, exactly as it stands."""
    try:
        file = sys.stdin.buffer if name == STANDARD_INPUT else expand_user_path(name).open("rb")
        with io.TextIOWrapper(file, "utf-8") as lines:
            # Each of several concatenated files may start with a byte order mark.
            ids = (line.removeprefix("\ufeff").removesuffix("\n") for line in lines)
            yield from filter(str.strip, ids)
    except UnicodeDecodeError:
        raise InputError(f"{name} is not UTF-8 text. Save it as UTF-8, with one id a line.") from None


def read_queries(name: str) -> Iterator[tuple[str, str]]:
    """Yield ids and texts. The first line determines the format. A query without an id has its line's index."""
    suffix = expand_user_path(name).suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise InputError(
            f"--queries takes plain text, JSON Lines or TREC topics, which {name} is not. Save it with {_LAYOUT}."
        )
    lines = ((position, line) for position, line in enumerate(_read_lines(name)) if line.strip())
    if (first := next(lines, None)) is None:
        return
    if suffix in _JSON_SUFFIXES or _get_first_value(_parse_object(first[1]), _TEXT_KEYS) is not None:
        parse = _parse_json_lines
    else:
        parse = _parse_topics if _TOPICS_START.match(first[1]) else _parse_plain_lines
    yield from parse(name, itertools.chain([first], lines))


def _parse_object(line: str) -> dict[str, Any]:
    """Return an empty dict if `line` is not a JSON object."""
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _get_first_value(record: dict[str, Any], keys: Iterable[str]) -> Any:
    return next((record[key] for key in keys if record.get(key) is not None), None)


def _parse_json_lines(name: str, lines: NumberedLines) -> Iterator[tuple[str, str]]:
    has_ids = None
    for position, line in lines:
        record = _parse_object(line)
        id, text = _get_first_value(record, _ID_KEYS), _get_first_value(record, _TEXT_KEYS)
        has_ids = id is not None if has_ids is None else has_ids
        if not isinstance(text, str) or (has_ids and (type(id) not in (str, int) or id == "")):
            raise InputError(
                f'{_format_location(name, position + 1)}: this is not a query like {{"_id": "q1", "text": "red fox"}}. '
                "Write one such object on each line."
            )
        yield _replace_surrogates(str(id if has_ids else position)), _replace_surrogates(text)


def _replace_surrogates(text: str) -> str:
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


def _parse_topics(name: str, lines: NumberedLines) -> Iterator[tuple[str, str]]:
    """Yield each topic's number, without leading zeros as in relevance judgments, and its title."""
    import html

    topic_count = 0
    for position, topic in _iter_topics(lines):
        id, text = _TOPIC_ID.search(topic), _TOPIC_TEXT.search(topic)
        if not id or not text:
            raise InputError(
                f"{_format_location(name, position + 1)}: this topic has no {'<title>' if id else '<num>'}. Add one."
            )
        topic_count += 1
        yield re.sub(r"^0+(?=\d+$)", "", id[1]), html.unescape(" ".join(text[1].split()))
    if not topic_count:
        raise InputError(f"{name} is XML without a <top> or <topic> element. Save it with {_LAYOUT}.")


def _iter_topics(lines: NumberedLines) -> Iterator[tuple[int, str]]:
    """Yield the index of each topic's first line and its markup. A topic ends at its end tag or at the next one."""
    start, parts = 0, list[str]()
    for position, line in lines:
        for part in _TOPIC_START.split(line):
            if _TOPIC_START.match(part):
                if parts:
                    yield start, "\n".join(parts)
                start, parts = position, [part]
            elif parts:
                parts.append(part)
            if parts and _TOPIC_END.search(part):
                yield start, "\n".join(parts)
                parts = []
    if parts:
        yield start, "\n".join(parts)


def _parse_plain_lines(name: str, lines: NumberedLines) -> Iterator[tuple[str, str]]:
    """The first query determines whether lines have ids."""
    has_ids = None
    for position, line in lines:
        id, tab, text = line.partition("\t")
        is_named = bool(tab and id.strip())
        has_ids = is_named if has_ids is None else has_ids
        if has_ids and not is_named:
            problem = "there is no id and tab here, though the first query has them"
            raise InputError(
                f"{_format_location(name, position + 1)}: {problem}. Give every line an id, or remove the tabs."
            )
        yield (id.strip(), text) if has_ids else (str(position), line)


def _format_location(name: str, line: int) -> str:
    return f"{'Standard input' if name == STANDARD_INPUT else name}, line {line}"
