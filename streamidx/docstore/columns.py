"""Reads the text and kept columns that a `columns=` argument names, to add them to a table of results."""

from collections.abc import Iterable, Sequence

import pyarrow as pa

from streamidx.docstore.batches import estimate_field_bytes
from streamidx.docstore.reader import DocumentReader
from streamidx.errors import OptionError
from streamidx.kernels.types import I64
from streamidx.option_parsers import format_value


class ColumnReader:
    """Columns have the names of `DocumentReader.schema`. Without `names`, all but the id are read."""

    def __init__(self, documents: DocumentReader, names: Iterable[str] | None = None) -> None:
        self._documents, available = documents, {field.name: field for field in list(documents.schema)[1:]}
        self._kept_fields = dict(zip(list(available)[documents.has_text :], documents.fields, strict=True))
        self.fields: list[pa.Field] = []
        for name in available if names is None else dict.fromkeys(names):
            if name not in available:
                listed = ", ".join(map(repr, available)) or "none"
                raise OptionError(f"--columns names {format_value(name)}, but the index's columns are: {listed}.")
            self.fields.append(available[name])

    def measure_rows(self, rows: I64) -> I64 | int:
        """Return an estimate of the bytes that `read` gives for each row."""
        kept_count = sum(field.name in self._kept_fields for field in self.fields)
        text_bytes = self._documents.read_text_lengths(rows) if kept_count < len(self.fields) else 0
        return text_bytes + (estimate_field_bytes(self._documents) if kept_count else 0)

    def read(self, rows: I64) -> list[pa.Array]:
        kept_fields = (self._kept_fields.get(field.name) for field in self.fields)
        return [
            self._documents.read_texts(rows) if field is None else self._documents.read_field(field, rows)
            for field in kept_fields
        ]


def extend_schema(schema: pa.Schema, fields: Sequence[pa.Field], prefix: str = "") -> pa.Schema:
    """Append `fields`, with `_` added to a name that is in use."""
    for field in fields:
        name = prefix + field.name
        while name in schema.names:
            name += "_"
        schema = schema.append(field.with_name(name))
    return schema
