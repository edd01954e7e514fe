"""What happens to a batch between reading and analysis: markup is stripped, then documents become passages."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streamidx.analysis import Analyzer, DocumentTooLargeError
from streamidx.analysis.markup import DOCUMENT_NAME_PATTERNS, MIXED_PREFILTER, Markup, strip_markup
from streamidx.analysis.passages import PassageSplitter
from streamidx.docstore.ids import DOCUMENT_ID_FIELD
from streamidx.docstore.passages import PassageArrays
from streamidx.errors import OptionError
from streamidx.kernels.types import I32, I64, U8, U32
from streamidx.options import MB, Analysis, Reading
from streamidx.postings.encoding import MAX_ROWS
from streamidx.sources import Batch, split_columns
from streamidx.sources.arrays import compute_row_sizes, join_columns
from streamidx.sources.text_columns import measure_columns

_START_FIELD = "start"
# Empty columns, which give the types of the fields that passages add.
PASSAGE_FIELDS = {DOCUMENT_ID_FIELD: pa.nulls(0, pa.large_string()), _START_FIELD: pa.nulls(0, pa.int64())}
# Peak bytes per byte while a text is stripped: input, output and their copies, at up to 4 bytes a character.
_STRIP_BYTES_PER_BYTE, _STRIP_BYTES_PER_ASCII_BYTE = 20, 8
# A batch's passages are written in groups as large as the batch, but of at least this size.
_MIN_GROUP_BYTES = 4 * MB


class TransformedBatch(NamedTuple):
    batch: Batch  # a passage has its document's id and record number
    document_rows: I64  # for each row, its row in the original batch
    passages: PassageArrays | None


def transform_batch(batch: Batch, reading: Reading, analysis: Analysis, memory: int) -> Iterator[TransformedBatch]:
    """Yield the rows to index, in groups that are not empty. `memory` limits the work on any one document."""
    if not len(batch.texts):
        return
    batch = _strip_batch(batch, reading, analysis, memory)
    if reading.passage_tokens:
        yield from _split_batch(batch, reading.passage_tokens, reading.passage_overlap, analysis, memory)
    else:
        yield TransformedBatch(batch, np.arange(len(batch.texts)), None)


def check_passage_options(reading: Reading, analysis: Analysis) -> None:
    if reading.passage_tokens is None:
        if reading.passage_overlap:
            raise OptionError("--passage-overlap needs --passage-tokens.")
        return
    if reading.passage_overlap >= reading.passage_tokens:
        raise OptionError(
            f"--passage-overlap {reading.passage_overlap} must be less than --passage-tokens {reading.passage_tokens}."
        )
    if analysis.max_doc_tokens:
        raise OptionError("--passage-tokens and --max-doc-tokens both limit a row's tokens. Pass one of them.")
    for name in PASSAGE_FIELDS.keys() & reading.keep:
        raise OptionError(
            f"Passages have a field {name!r} of their own. Leave out --keep {name}, or rename the column."
        )


def _strip_batch(batch: Batch, reading: Reading, analysis: Analysis, memory: int) -> Batch:
    """Each text column is stripped on its own, so that no tag spans two."""
    markups = _choose_markups(batch, reading, analysis)
    if not markups.any():
        return batch
    columns = [_strip_column(column, markups, memory) for column in split_columns(batch.texts, batch.column_lengths)]
    filled = [column.fill_null("") for column in columns]
    return batch._replace(texts=join_columns(filled), column_lengths=measure_columns(filled, columns))


def _choose_markups(batch: Batch, reading: Reading, analysis: Analysis) -> U8:
    markups = np.full(len(batch.texts), Markup.MIXED if reading.strip_markup else Markup.NONE, np.uint8)
    is_enabled = analysis.analysis_version > 1 if reading.strip_markup is None else reading.strip_markup
    if is_enabled and batch.has_whole_files:
        import pyarrow.compute as pc

        for markup, pattern in DOCUMENT_NAME_PATTERNS.items():
            markups[np.asarray(pc.match_substring_regex(batch.ids, pattern))] = markup
    return markups


def _strip_column(column: pa.Array, markups: U8, memory: int) -> pa.Array:
    import pyarrow.compute as pc

    may_have_markup = np.asarray(pc.match_substring_regex(column, MIXED_PREFILTER).fill_null(False))
    is_selected = (markups == Markup.HTML) | (may_have_markup & (markups == Markup.MIXED))
    if not is_selected.any():
        return column
    bytes_per_byte = np.where(
        pc.string_is_ascii(column).fill_null(True), _STRIP_BYTES_PER_ASCII_BYTE, _STRIP_BYTES_PER_BYTE
    )
    required_bytes = compute_row_sizes(column.fill_null("")) * bytes_per_byte * is_selected
    if required_bytes[largest := int(required_bytes.argmax())] > memory:
        raise DocumentTooLargeError(largest, int(required_bytes[largest]))
    rows = np.flatnonzero(is_selected).tolist()
    stripped = pa.array(
        (strip_markup(column[row].as_py(), Markup(markups[row])) for row in rows), column.type, size=len(rows)
    )
    return pc.replace_with_mask(column, is_selected, stripped)


def _split_batch(
    batch: Batch, max_tokens: int, overlap: int, analysis: Analysis, memory: int
) -> Iterator[TransformedBatch]:
    """Yield the passages in groups of at most MAX_ROWS, which take about as many bytes as the batch."""
    splitter = PassageSplitter(batch.texts, analysis, max_tokens, overlap, memory)
    repeated = [*batch.fields.values(), *([] if batch.ids is None else [batch.ids])]
    repeated_bytes = sum(map(compute_row_sizes, repeated), np.zeros(len(batch.texts), np.int64))
    # The margin is for the repeated values, so that they seldom leave a small last group.
    max_bytes = max(_MIN_GROUP_BYTES, (len(splitter.texts.data) + int(repeated_bytes.sum())) * 9 // 8)
    for passages in splitter.iter_passages(MAX_ROWS, max_bytes, repeated_bytes):
        rows, column_lengths = passages.rows, batch.column_lengths
        if column_lengths is not None:
            row_starts = splitter.texts.offsets[rows]
            column_lengths = _clip_cells(
                column_lengths[rows], passages.starts - row_starts, passages.stops - row_starts
            )
        shared_counts = np.zeros(len(rows), np.uint32)
        if overlap and analysis.supports_positions:
            shared_texts = splitter.extract_texts(passages._replace(starts=passages.shared_starts))
            try:
                shared_counts = _count_positions(shared_texts, analysis, memory)
            except DocumentTooLargeError as error:
                raise DocumentTooLargeError(int(rows[error.row]), error.memory) from None
        fields = {name: values.take(rows) for name, values in batch.fields.items()}
        yield TransformedBatch(
            batch._replace(
                texts=splitter.extract_texts(passages),
                ids=None if batch.ids is None else batch.ids.take(rows),
                fields=fields | {_START_FIELD: pa.array(passages.character_offsets)},
                record_numbers=batch.record_numbers[rows],
                column_lengths=column_lengths,
            ),
            rows,
            PassageArrays(passages.numbers.astype(np.uint32), shared_counts),
        )


def _count_positions(texts: pa.Array, analysis: Analysis, memory: int) -> U32:
    """This is not the splitter's token count, which includes pairs of Han characters and what sklearn's rule drops."""
    tokenizer = Analyzer(dataclasses.replace(analysis, stop_words=None, stem=None, lemmatize=None, ngrams=(1, 1)))
    offsets = (part.token_offsets for part in tokenizer.count(texts, memory, with_tokens=True))
    return np.concatenate([np.diff(part) for part in offsets if part is not None]).astype(np.uint32)


def _clip_cells(column_lengths: I32, starts: I64, stops: I64) -> I32:
    """Return the bytes of each cell that lie within a range of its row's joined text. A null cell stays null."""
    sizes = np.maximum(column_lengths, 0).astype(np.int64)
    strides = sizes + (sizes > 0)
    cell_starts = strides.cumsum(axis=1) - strides
    clipped = np.minimum(cell_starts + sizes, stops[:, None]) - np.maximum(cell_starts, starts[:, None])
    return np.where(column_lengths < 0, -1, np.maximum(clipped, 0)).astype(np.int32)
