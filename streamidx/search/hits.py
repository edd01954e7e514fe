"""What a search returns."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from streamidx.docstore.python_values import to_exact_values, to_python_values
from streamidx.docstore.reader import DocumentReader
from streamidx.kernels.types import I64
from streamidx.search.highlighter import HighlightHits, Highlights, Range
from streamidx.search.snippets import DEFAULT_WIDTH

_ATTRIBUTES = ("id", "score", "row", "text", "fields", "snippet", "highlights")


class Hit:
    """One document that a search found. All but its id, score and row is read when it is asked for."""

    __slots__ = ("_documents", "_highlight", "id", "row", "score")
    # With this, pandas.DataFrame(hits) has a column for each attribute.
    __dataclass_fields__ = dataclasses.make_dataclass("Hit", _ATTRIBUTES).__dataclass_fields__  # type: ignore[attr-defined]

    def __init__(self, id: str, score: float, row: int, documents: DocumentReader, highlight: HighlightHits) -> None:
        self.id, self.score, self.row = id, score, row
        self._documents, self._highlight = documents, highlight

    @property
    def text(self) -> str | None:
        """None where it was not stored."""
        return self._documents.read_texts(np.array([self.row]))[0].as_py()

    @property
    def fields(self) -> dict[str, Any]:
        return read_fields(self._documents, np.array([self.row]), to_python_values)[0]

    @property
    def snippet(self) -> str:
        """One line of the text around its best match, as the command prints it. Empty where no text was stored."""
        return self._highlight_text().snippets[0]

    @property
    def highlights(self) -> list[Range]:
        """The (start, stop) character offsets into `text` of the matching words and phrases, in order."""
        return self._highlight_text().text_ranges.to_lists()[0]

    def _highlight_text(self) -> Highlights:
        rows = np.array([self.row])
        return self._highlight(rows, self._documents.texts.read(rows), DEFAULT_WIDTH)

    def __reduce__(self) -> tuple[Any, ...]:
        return _DetachedHit, tuple(getattr(self, name) for name in _ATTRIBUTES)

    def __repr__(self) -> str:
        snippet = f", snippet={snippet!r}" if (snippet := self.snippet) else ""
        return f"Hit(id={self.id!r}, score={self.score:.6g}, row={self.row}{snippet})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Hit) and (self.id, self.score, self.row) == (other.id, other.score, other.row)

    def __hash__(self) -> int:
        return hash((self.id, self.score, self.row))


class _DetachedHit(Hit):
    """A copy, which has no index to read from."""

    text: str | None = None
    fields: dict[str, Any] = None  # type: ignore[assignment]
    snippet: str = ""
    highlights: list[Range] = None  # type: ignore[assignment]

    def __init__(self, *values: Any) -> None:
        for name, value in zip(_ATTRIBUTES, values, strict=True):
            setattr(self, name, value)


def read_fields(
    documents: DocumentReader, rows: I64, convert: Callable[[Any], list[Any]] = to_exact_values
) -> list[dict[str, Any]]:
    """The kept columns of each row, as Python values."""
    fields = documents.fields if documents.has_fields else ()
    columns = {field.name: convert(documents.read_field(field, rows)) for field in fields}
    return [{name: values[i] for name, values in columns.items()} for i in range(len(rows))]
