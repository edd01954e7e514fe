"""One query's hits as lines of a table, of JSON or of a TREC run."""

import itertools
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np

from streamidx.display import measure_width, to_single_line
from streamidx.docstore.batches import slice_rows
from streamidx.docstore.reader import DocumentReader
from streamidx.errors import OptionError
from streamidx.iteration import group_by_size
from streamidx.kernels.strings import strings_from_bytes
from streamidx.kernels.types import I64
from streamidx.lazy import compile_lazily
from streamidx.options import MB
from streamidx.search.highlighter import HighlightHits, Range
from streamidx.search.hits import read_fields
from streamidx.search.snippets import DEFAULT_WIDTH

# Bytes of documents that are held at once, and what a row is taken to cost beside its text.
_BATCH_BYTES, _BYTES_PER_ROW = 8 * MB, 512
# In terminal cells, beside long ids.
_MIN_SNIPPET_WIDTH = 40
# Hits that are highlighted at once, and the characters of their texts.
_SNIPPET_BATCH_HITS, _SNIPPET_BATCH_LENGTH = 500, MB
_BOLD_RED, _RESET = "\x1b[1;31m", "\x1b[0m"
_EXPLAINED_TERMS = 12
# Characters that JSON leaves unescaped, though a terminal interprets them or a line reader splits at them.
_UNESCAPED = compile_lazily("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
# Whitespace separates a run's columns, and the others cannot be printed as they are.
_INVALID_IN_TREC = compile_lazily("[\\s\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_JSON = msgspec.json.Encoder(enc_hook=str)

# A document's text, where it was stored, and its kept columns.
StoredDocument: TypeAlias = tuple[str | None, dict[str, Any]]


class HitList(NamedTuple):
    query: str | None  # its id, where there are several
    rows: I64
    ids: list[str]
    scores: list[float]
    stored: Iterable[StoredDocument]
    contributions: Iterable[dict[str, float]] | None = None  # to print
    highlight: HighlightHits | None = None  # for a table
    first_rank: int = 1

    def iter_contributions(self) -> Iterable[dict[str, float] | None]:
        return itertools.repeat(None) if self.contributions is None else self.contributions


def _should_highlight() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def format_trec(hit_list: HitList) -> Iterator[str]:
    """Evaluators reject an id that a query has twice, so only its best hit is listed."""
    query = hit_list.query or "0"
    if not all(hit_list.ids) or _INVALID_IN_TREC.search("".join([query, *hit_list.ids])):
        id = next(id for id in [query, *hit_list.ids] if not id or _INVALID_IN_TREC.search(id))
        raise OptionError(
            f"--output trec cannot hold the id {id!r}: an id there is not empty, and has no whitespace or control "
            "character. Use --output jsonl."
        )
    best_scores: dict[str, float] = {}
    for id, score in zip(hit_list.ids, hit_list.scores, strict=True):
        best_scores.setdefault(id, score)
    hits = enumerate(best_scores.items(), hit_list.first_rank)
    yield "".join([f"{query} Q0 {id} {rank} {score:.9g} streamidx\n" for rank, (id, score) in hits])


def format_jsonl(hit_list: HitList) -> Iterator[str]:
    for i, ((text, fields), contributions) in enumerate(
        zip(hit_list.stored, hit_list.iter_contributions(), strict=False)
    ):
        hit = {
            "rank": hit_list.first_rank + i,
            "id": hit_list.ids[i],
            "score": hit_list.scores[i],
            "row": int(hit_list.rows[i]),
        }
        optional = {"query": hit_list.query, "text": text, "fields": fields or None, "explain": contributions}
        hit |= {key: value for key, value in optional.items() if value is not None}
        yield format_json_line(hit)


def format_json_line(record: dict[str, Any]) -> str:
    return _UNESCAPED.sub(lambda match: f"\\u{ord(match[0]):04x}", _JSON.encode(record).decode()) + "\n"


def format_table(hit_list: HitList) -> Iterator[str]:
    if not hit_list.ids:
        return
    is_terminal = sys.stdout.isatty()
    label = "" if hit_list.query is None else f"{to_single_line(hit_list.query)}  "
    ids, scores = [to_single_line(id) for id in hit_list.ids], [f"{score:.4f}" for score in hit_list.scores]
    rank_width, score_width, id_width = (
        len(str(hit_list.first_rank + len(ids) - 1)),
        len(scores[0]),
        max(map(measure_width, ids)),
    )
    indent = measure_width(label) + rank_width + score_width + 4
    width = shutil.get_terminal_size().columns - indent - id_width - 2 if is_terminal else DEFAULT_WIDTH
    hits = zip(_iter_snippets(hit_list, max(width, _MIN_SNIPPET_WIDTH)), hit_list.iter_contributions(), strict=False)
    for i, (snippet, contributions) in enumerate(hits):
        padded_id = ids[i] + " " * (id_width - measure_width(ids[i]))
        rank = hit_list.first_rank + i
        yield f"{label}{rank:>{rank_width}}  {scores[i]:>{score_width}}  {padded_id}  {snippet}".rstrip() + "\n"
        if contributions is not None:
            yield f"{'':{indent}}= {_format_contributions(contributions)}\n"


def _iter_snippets(hit_list: HitList, width: int) -> Iterator[str]:
    """A hit without stored text shows its kept columns."""
    assert hit_list.highlight is not None
    rows, is_colored = hit_list.rows, _should_highlight()
    documents = itertools.islice(hit_list.stored, len(rows))
    for batch in group_by_size(
        documents, lambda stored: len(stored[0] or ""), _SNIPPET_BATCH_LENGTH, _SNIPPET_BATCH_HITS
    ):
        texts = strings_from_bytes(
            [(_format_fields(fields) if text is None else text).encode() for text, fields in batch]
        )
        snippets, ranges, _ = hit_list.highlight(rows[: len(batch)], texts, width)
        for (text, _), snippet, matches in zip(batch, snippets, ranges.to_lists(), strict=True):
            yield _color_ranges(snippet, matches) if is_colored and text is not None else snippet
        rows = rows[len(batch) :]


def _format_fields(fields: dict[str, Any]) -> str:
    return ", ".join(f"{name}: {value}" for name, value in fields.items() if value is not None)


def _color_ranges(text: str, ranges: Sequence[Range]) -> str:
    for start, stop in reversed(ranges):
        text = f"{text[:start]}{_BOLD_RED}{text[start:stop]}{_RESET}{text[stop:]}"
    return text


def _format_contributions(contributions: dict[str, float]) -> str:
    parts = [f"{contribution:.4f} {to_single_line(term)}" for term, contribution in contributions.items()]
    if len(rest := list(contributions.values())[_EXPLAINED_TERMS:]) > 1:
        parts[_EXPLAINED_TERMS:] = [f"{sum(rest):.4f} ({len(rest):,} more terms)"]
    return " + ".join(parts)


def iter_stored_documents(documents: DocumentReader, rows: I64) -> Iterator[StoredDocument]:
    """Read when first asked for, and many at a time, so that those in one block share its decompression."""
    for batch_rows in slice_rows(documents, rows, _BATCH_BYTES, _BYTES_PER_ROW):
        distinct = sorted(set(batch_rows.tolist()))
        sorted_rows = np.array(distinct, np.int64)
        texts = documents.list_texts(sorted_rows) if documents.has_text else [None] * len(distinct)
        by_row = dict(zip(distinct, zip(texts, read_fields(documents, sorted_rows), strict=True), strict=True))
        yield from map(by_row.__getitem__, batch_rows.tolist())
