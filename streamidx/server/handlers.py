"""Computes each response from one snapshot. These functions block, and know nothing of HTTP."""

import itertools
import re
import weakref
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from streamidx.docstore.lookup import encode_ids, find_row, find_rows
from streamidx.docstore.python_values import to_exact_values
from streamidx.embeddings.vectors import find_model, has_vectors
from streamidx.errors import InputError, LimitError, OptionError
from streamidx.index import Index
from streamidx.indexer.status import summarize_unfinished_update
from streamidx.inspection.summary import summarize_commit
from streamidx.kernels.strings import Strings
from streamidx.kernels.types import I64
from streamidx.options import MB, Filtering
from streamidx.search.facets import count_facets
from streamidx.search.filters import compile_filters, evaluate_conditions, iter_shard_rows
from streamidx.search.highlighter import Highlights, Range, highlight_texts
from streamidx.search.hits import read_fields
from streamidx.search.match_parser import looks_like_expression
from streamidx.search.page_search import SNIPPET_WIDTH, ResultPage
from streamidx.search.searcher import SearchRequest
from streamidx.search.spelling import MAX_CORRECTED_WORDS, suggest_term
from streamidx.server import schemas

# What fits beside a page of hits. A longer value is a text, not a category.
_FACET_COLUMNS, _FACET_VALUES, _MAX_FACET_VALUE_LENGTH = 8, 10, 200
# For one column's counts. Every worker thread may hold this much.
_FACET_BYTES = 64 * MB
# A word that is not a prefix, a fuzzy word or a column scope.
_PLAIN_WORD = re.compile(r"\b(?!(?:AND|OR|NOT)\b)\w+\b(?![*~:])")


_summaries: weakref.WeakKeyDictionary[Index, dict[str, Any]] = weakref.WeakKeyDictionary()


class _Hit(msgspec.Struct, omit_defaults=True, gc=False):
    """Encodes as `schemas.SearchHit`, several times as fast as a model or a dict."""

    rank: int
    id: str
    score: float
    row: int
    snippet: str
    snippet_highlights: list[Range]
    text: str | None = None
    highlights: list[Range] | None = None
    fields: dict[str, Any] | None = None


def search_documents(index: Index, parameters: schemas.SearchParameters) -> dict[str, Any]:
    searcher, (text, filters) = index.searcher, _resolve_query(index, parameters)
    if text is None and not filters:
        raise OptionError("Give q, match or where to search for.")
    scorings = schemas.TERM_SCORINGS if parameters.scoring in schemas.TERM_SCORINGS else _list_scorings(index)
    if parameters.scoring not in scorings:
        raise OptionError(
            f"scoring must be one of {', '.join(scorings)}, not {parameters.scoring!r}. For dense and hybrid, "
            "`streamidx embed` must have encoded every row."
        )
    request = searcher.prepare_request(parameters.k, parameters.scoring, filters, parameters.offset)
    try:
        page, total = searcher.find_text_page(text, request)
    except OptionError as error:  # The request is valid by now, so this is not the client's error.
        raise InputError("The index's embedding model cannot be loaded.") from error
    return {"total": total, "hits": _list_hits(index, page, request, parameters.text)}


def find_similar(index: Index, parameters: schemas.RelatedParameters) -> dict[str, Any]:
    row = find_row(index.reader.documents, parameters.id)
    request = index.searcher.prepare_request(parameters.k, "cosine", {}).bind_row(row)
    page = index.searcher.find_page(index.searcher.make_row_query(row, request.scorer), request)
    return {"hits": _list_hits(index, page, request, include_text=False)}


def find_keywords(index: Index, parameters: schemas.RelatedParameters) -> dict[str, Any]:
    keywords = index.keywords(parameters.id, parameters.k)
    return {"keywords": [{"term": term, "weight": weight} for term, weight in keywords]}


def count_documents(index: Index, parameters: schemas.CountParameters) -> dict[str, Any]:
    filtering = Filtering.from_keywords({"match": parameters.match, "where": parameters.where})
    response: dict[str, Any] = {"count": index.searcher.count_hits(None, filtering)}
    if parameters.by is not None:
        rows = index.searcher.iter_matching_rows(filtering)
        try:
            counts = count_facets(index.reader.documents, parameters.by, rows, _FACET_BYTES)
        except LimitError:  # Its advice is to raise --memory, which a client cannot.
            counts = None
        if counts is None or len(counts) > schemas.MAX_FACET_VALUES:
            raise LimitError(
                f"by={parameters.by!r} has too many values: the limit is {schemas.MAX_FACET_VALUES:,}. Add a filter."
            )
        response["values"] = _to_records(counts)
    return response


def list_facets(index: Index, parameters: schemas.QueryParameters) -> dict[str, Any]:
    """Count the documents of a search's `total` by each kept column that holds categories."""
    reader, searcher, (text, filters) = index.reader, index.searcher, _resolve_query(index, parameters)
    filtering, documents = Filtering.from_keywords(filters), reader.documents
    requires_term = filtering.match is None and parameters.scoring not in schemas.DENSE_SCORINGS
    expression = compile_filters(searcher.compiler, filtering, text if requires_term else None)
    is_accepted = evaluate_conditions(reader, filtering)
    names = [field.name for field in documents.fields if _is_categorical(field.type)]
    names = [name for name in names if not (documents.has_passages and name == "start")][:_FACET_COLUMNS]
    row_arrays = list(iter_shard_rows(reader, searcher.runner, is_accepted, expression)) if names else []
    facets = []
    for name in names:
        try:
            counts = count_facets(documents, name, row_arrays, _FACET_BYTES).drop_null()
        except LimitError:  # too many distinct values to be a category
            continue
        values = [
            record | {"where": condition}
            for record in _to_records(counts[:_FACET_VALUES])
            if (condition := _format_condition(name, str(record["value"])))
        ]
        if values and (len(counts) <= _FACET_VALUES or counts["documents"][0].as_py() > 1):
            facets.append({"column": name, "values": values})
    return {"facets": facets}


def suggest_query(index: Index, parameters: schemas.QueryParameters) -> dict[str, Any]:
    """Replace the first few unknown words of `q` with the nearest terms."""
    query, corrections = parameters.q or "", dict[str, str | None]()
    unknown_terms = set(index.searcher.find_unknown_words([query]))
    for word in dict.fromkeys(_PLAIN_WORD.findall(query)):
        terms = index.analyze(word)
        if len(terms) == 1 and terms[0] in unknown_terms and len(corrections) < MAX_CORRECTED_WORDS:
            corrections[word] = suggest_term(index.reader, terms[0])
    corrected = _PLAIN_WORD.sub(lambda word: corrections.get(word[0]) or word[0], query)
    return {"suggestion": None if corrected == query else corrected}


def read_documents(index: Index, parameters: schemas.IdParameters) -> dict[str, Any]:
    documents = index.reader.documents
    rows, _ = find_rows(documents, encode_ids([parameters.id]))
    if not len(rows):
        rows = np.array([find_row(documents, parameters.id)])  # raises, and suggests a similar id
    if len(rows) > schemas.MAX_DOCUMENTS:
        raise LimitError(f"This id has {len(rows):,} rows, and the limit is {schemas.MAX_DOCUMENTS:,}. Name a passage.")
    _check_text_size(documents.read_text_lengths(rows), "Use `streamidx select`.")
    return {"documents": _to_records(index.documents(rows).read_all())}


def describe_index(index: Index, _: schemas.Parameters) -> dict[str, Any]:
    """A commit is summarized once, because that reads the whole vocabulary."""
    if (summary := _summaries.get(index)) is None:
        summary = _summaries[index] = summarize_commit(index.reader)
    return summary | {
        "unfinished": summarize_unfinished_update(index.path, index.reader.manifest),
        "scorings": _list_scorings(index),
        "limits": {"k": schemas.MAX_K, "offset": schemas.MAX_OFFSET},
    }


def _list_scorings(index: Index) -> list[str]:
    """A model that was a Python object has no weights file, so the server cannot load it."""
    stores = index.reader.manifest.stores
    model = find_model(stores)
    is_embedded = model is not None and model.weights is not None and all(has_vectors(store, model) for store in stores)
    return [*schemas.TERM_SCORINGS, *(schemas.DENSE_SCORINGS if is_embedded else ())]


def _resolve_query(index: Index, parameters: schemas.QueryParameters) -> tuple[str | None, dict[str, Any]]:
    """Return the plain text, unless it is blank, and the keywords of Filtering that are set."""
    text, match = (parameters.q or "").strip() or None, parameters.match
    if parameters.syntax and text and match is None and _has_syntax(index, text):
        if len(text) > schemas.MAX_EXPRESSION_LENGTH:
            raise LimitError(
                f"An expression has at most {schemas.MAX_EXPRESSION_LENGTH:,} characters, not {len(text):,}. "
                "Shorten it, or remove its quotes and operators."
            )
        text, match = None, text
    return text, {name: value for name, value in [("match", match), ("where", parameters.where)] if value}


def _has_syntax(index: Index, text: str) -> bool:
    scopes = (rf"(?<!\w){re.escape(column)}:\S" for column in index.searcher.compiler.columns)
    return looks_like_expression(text) or any(re.search(scope, text) for scope in scopes)


def _list_hits(index: Index, page: ResultPage, request: SearchRequest, include_text: bool) -> list[_Hit]:
    documents, snippets, snippet_ranges = index.reader.documents, list[str](), list[list[Range]]()
    for texts, highlights in [page.highlighted] if page.highlighted else _iter_highlights(index, page, request):
        if include_text and (texts.size < len(page.rows) or texts.offsets.item(-1) > schemas.MAX_TEXT_BYTES):
            _check_text_size(documents.read_text_lengths(page.rows), "Lower k, or pass text=false.")
        snippets += highlights.snippets
        snippet_ranges += highlights.snippet_ranges.to_lists()
    ranks = itertools.count(request.offset + 1)
    hits = list(map(_Hit, ranks, page.ids, page.scores, page.rows.tolist(), snippets, snippet_ranges))
    if include_text and hits:  # The texts are within the limit, so they came in one batch.
        for hit, text, ranges in zip(hits, texts.to_bytes(), highlights.text_ranges.to_lists(), strict=True):
            hit.text, hit.highlights = text.decode() if text or documents.has_row_text(hit.row) else None, ranges
    if documents.fields:
        for hit, fields in zip(hits, read_fields(documents, page.rows), strict=True):
            hit.fields = fields
    return hits


def _iter_highlights(index: Index, page: ResultPage, request: SearchRequest) -> Iterator[tuple[Strings, Highlights]]:
    """Read and highlight up to MAX_TEXT_BYTES of texts at a time."""
    analyzer, phrases, start = index.searcher.analyzer, request.list_phrases(), 0
    while start < len(page.rows):
        texts = index.reader.documents.texts.read(page.rows[start:], schemas.MAX_TEXT_BYTES)
        priorities = page.priorities.slice_rows(start, start + texts.size)
        yield texts, highlight_texts(analyzer, texts, page.terms, priorities, phrases, SNIPPET_WIDTH)
        start += texts.size


def _check_text_size(lengths: I64, advice: str) -> None:
    if (size := int(lengths.sum())) > schemas.MAX_TEXT_BYTES:
        raise LimitError(f"The text is {size:,} bytes, and a response holds {schemas.MAX_TEXT_BYTES:,}. {advice}")


def _is_categorical(data_type: pa.DataType) -> bool:
    types = pa.types
    tests = types.is_string, types.is_large_string, types.is_integer, types.is_boolean, types.is_date
    return any(test(data_type.value_type if types.is_dictionary(data_type) else data_type) for test in tests)


def _format_condition(column: str, value: str) -> str | None:
    """In the `in` form, the column and the value may hold operators. It cannot express a value with both quotes."""
    quote = "'" if '"' in value else '"'
    return None if quote in value or len(value) > _MAX_FACET_VALUE_LENGTH else f'"{column}" in {quote}{value}{quote}'


def _to_records(table: pa.Table) -> list[dict[str, Any]]:
    rows = (row for batch in table.to_batches() for row in zip(*map(to_exact_values, batch.columns), strict=True))
    return [dict(zip(table.schema.names, row, strict=True)) for row in rows]
