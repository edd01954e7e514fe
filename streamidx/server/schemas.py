"""The parameters, limits and responses of the API, from which its OpenAPI description derives."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from streamidx.options import MB

TERM_SCORINGS, DENSE_SCORINGS = ("cosine", "bm25"), ("dense", "hybrid")
# A request collects k + offset hits, and makes a snippet for k of them.
MAX_K, MAX_OFFSET = 100, 10_000
# In characters. The time to expand prefixes and fuzzy words grows with an expression's length.
MAX_QUERY_LENGTH, MAX_EXPRESSION_LENGTH = 4000, 1000
# Each condition scans a column.
MAX_CONDITIONS = 16
# A response is built in memory.
MAX_TEXT_BYTES, MAX_DOCUMENTS, MAX_FACET_VALUES = 16 * MB, 10_000, 10_000

# A light request has at most this many hits with the skipped ones, and characters in `q` and in `match`.
MAX_LIGHT_HITS, MAX_LIGHT_LENGTH = 200, 200

# A prefix or a fuzzy word may stand for much of the vocabulary.
_find_expansion = re.compile(r"[*~]").search
_Condition = Annotated[str, StringConstraints(strip_whitespace=True, max_length=MAX_EXPRESSION_LENGTH)]


class Parameters(BaseModel):
    # A misspelled filter must not return unfiltered results.
    model_config = ConfigDict(extra="forbid")

    @property
    def is_light(self) -> bool:
        """Whether the request does no more than look up a few terms, ids or documents."""
        return True


class FilterParameters(Parameters):
    match: str | None = Field(None, max_length=MAX_EXPRESSION_LENGTH, description="An expression, as in --match")
    where: list[_Condition] = Field([], max_length=MAX_CONDITIONS, description="Conditions, as in --where")

    @property
    def is_light(self) -> bool:
        return not self.where and (self.match is None or _is_light_expression(self.match))


def _is_light_expression(text: str) -> bool:
    return len(text) <= MAX_LIGHT_LENGTH and not _find_expansion(text)


class CountParameters(FilterParameters):
    by: str | None = Field(None, max_length=MAX_EXPRESSION_LENGTH, description="A kept column to count by")

    @property
    def is_light(self) -> bool:
        return self.by is None and super().is_light


class QueryParameters(FilterParameters):
    q: str | None = Field(None, max_length=MAX_QUERY_LENGTH, description="Plain text")
    scoring: str = Field("cosine", max_length=20, description="One of the scorings in /api/info")
    syntax: bool = Field(False, description="Take q as the match expression if it has quotes or operators")

    @property
    def is_light(self) -> bool:
        """Facets scan columns, and suggestions the vocabulary."""
        return False


class SearchParameters(QueryParameters):
    k: int = Field(10, ge=1, le=MAX_K)
    offset: int = Field(0, ge=0, le=MAX_OFFSET)
    text: bool = Field(True, description="Include each hit's text, and the highlights in it")

    @property
    def is_light(self) -> bool:
        is_light_query = _is_light_expression(self.q or "") and self.scoring in TERM_SCORINGS
        return is_light_query and self.k + self.offset <= MAX_LIGHT_HITS and super(QueryParameters, self).is_light


class IdParameters(Parameters):
    id: str = Field(max_length=MAX_QUERY_LENGTH)


class RelatedParameters(IdParameters):
    k: int = Field(10, ge=1, le=MAX_K)

    @property
    def is_light(self) -> bool:
        """These look up every term of a document."""
        return False


class SearchHit(BaseModel):
    rank: int
    id: str
    score: float
    row: int
    text: str | None = None
    fields: dict[str, Any] | None = None
    snippet: str
    highlights: list[tuple[int, int]] | None = Field(None, description="Ranges of code points in text")
    snippet_highlights: list[tuple[int, int]] = Field(description="Ranges of code points in snippet")


class Hits(BaseModel):
    hits: list[SearchHit]


class SearchResult(Hits):
    total: int


class ValueCount(BaseModel):
    value: Any
    documents: int


class Count(BaseModel):
    count: int
    values: list[ValueCount] | None = Field(None, description="With by, the largest first")


class FacetValue(ValueCount):
    where: str = Field(description="The condition that selects this value")


class Facet(BaseModel):
    column: str
    values: list[FacetValue]


class Facets(BaseModel):
    facets: list[Facet]


class Suggestion(BaseModel):
    suggestion: str | None


class Documents(BaseModel):
    documents: list[dict[str, Any]]


class Keyword(BaseModel):
    term: str
    weight: float


class Keywords(BaseModel):
    keywords: list[Keyword]


class Error(BaseModel):
    error: str
