"""The ASGI application: routes, admission control and error responses."""

import logging
import os
from collections.abc import Awaitable, Callable
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from streamidx import __version__, api
from streamidx.errors import LimitError, OptionError, UnknownIdError
from streamidx.index import Index
from streamidx.server import handlers, schemas
from streamidx.server.security import SecurityMiddleware, check_token, make_error_response, redact_paths
from streamidx.server.snapshots import SnapshotManager
from streamidx.server.thread_pool import ThreadPool

log = logging.getLogger(__name__)

# Light requests spend much of their time under the GIL, so more threads would only contend for it. Heavy ones have
# threads of their own, so that no number of them delays a light one: enough that a few slow ones leave some free.
_LIGHT_THREAD_COUNT, _HEAVY_THREAD_COUNT = 4, 8
# Running or queued, of each kind. Beyond this, a client is better served by a quick 503.
_MAX_PENDING_REQUESTS = 256
_STATIC_FILES = {
    "/": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
_JSON = msgspec.json.Encoder(enc_hook=str)


class _Endpoint(NamedTuple):
    handler: Callable[[Index, Any], dict[str, Any]]
    parameters: type[schemas.Parameters]
    response: Any
    description: str


_ENDPOINTS = {
    "/api/search": _Endpoint(
        handlers.search_documents,
        schemas.SearchParameters,
        schemas.SearchResult,
        "`total` counts the documents that pass the filters and, for cosine or bm25 without `match`, have a query "
        "term.",
    ),
    "/api/count": _Endpoint(
        handlers.count_documents,
        schemas.CountParameters,
        schemas.Count,
        "The number of documents that pass the filters.",
    ),
    "/api/facets": _Endpoint(
        handlers.list_facets,
        schemas.QueryParameters,
        schemas.Facets,
        "The most frequent values of the kept columns, among the documents that a search finds.",
    ),
    "/api/suggest": _Endpoint(
        handlers.suggest_query,
        schemas.QueryParameters,
        schemas.Suggestion,
        "`q` with its misspelled words corrected, or null.",
    ),
    "/api/documents": _Endpoint(
        handlers.read_documents,
        schemas.IdParameters,
        schemas.Documents,
        "The rows with an id, with their text columns joined in `text`. A document's id gives all its passages.",
    ),
    "/api/keywords": _Endpoint(
        handlers.find_keywords,
        schemas.RelatedParameters,
        schemas.Keywords,
        "A document's terms with the highest weights.",
    ),
    "/api/similar": _Endpoint(
        handlers.find_similar,
        schemas.RelatedParameters,
        schemas.Hits,
        "The documents with the highest cosine similarity to one.",
    ),
    "/api/info": _Endpoint(
        handlers.describe_index,
        schemas.Parameters,
        dict[str, Any],
        "The index's summary, as the info command gives it, with the supported scorings and the paging limits.",
    ),
}


class _DirectRoute(APIRoute):
    """For an endpoint that parses its request and encodes its response, where FastAPI only describes them."""

    def get_route_handler(self) -> Callable[[Request], Any]:
        return self.endpoint


class _Dispatcher:
    """Runs handlers off the event loop, each on the newest snapshot."""

    def __init__(self, index: Index) -> None:
        self._snapshots, self._index_path = SnapshotManager(index), index.path
        self._light_pool, self._heavy_pool = ThreadPool(_LIGHT_THREAD_COUNT), ThreadPool(_HEAVY_THREAD_COUNT)

    def make_route(self, endpoint: _Endpoint) -> Callable[[Request], Awaitable[Response]]:
        async def answer_request(request: Request) -> Response:
            try:
                parameters = _parse_parameters(request.scope["query_string"], endpoint.parameters)
            except ValidationError as error:
                first = error.errors()[0]
                problem = "there is no such parameter" if first["type"] == "extra_forbidden" else first["msg"]
                return make_error_response(400, f"{first['loc'][0]:.60}: {problem}.")
            except OptionError as error:
                return make_error_response(400, str(error))
            pool = self._light_pool if parameters.is_light else self._heavy_pool
            if pool.pending_count >= _MAX_PENDING_REQUESTS:
                return make_error_response(503, "The server is busy. Try again in a moment.", {"Retry-After": "1"})
            return await pool.run_task(self._run_handler, endpoint, parameters)

        return answer_request

    def _run_handler(self, endpoint: _Endpoint, parameters: schemas.Parameters) -> Response:
        try:
            body = _JSON.encode(endpoint.handler(self._snapshots.acquire_snapshot(), parameters))
        except (OptionError, LimitError, UnknownIdError) as error:
            status = 404 if isinstance(error, UnknownIdError) else 400
            return make_error_response(status, redact_paths(error, self._index_path, repr(parameters)))
        except Exception:
            log.exception("%s failed.", endpoint.handler.__name__)
            return make_error_response(500, "The server failed to answer. Its log has the cause.")
        return Response(body, media_type="application/json")


def _parse_parameters(query_string: bytes, model: type[schemas.Parameters]) -> schemas.Parameters:
    """FastAPI's own parsing takes longer than a search. A form submits its unfilled fields as empty strings."""
    values: dict[str, Any] = {}
    for name, value in parse_qsl(query_string.decode(errors="replace"), keep_blank_values=True):
        if value or name == "id":
            if name == "match" and name in values:  # Replacing the earlier one would select too much.
                raise OptionError("match may be given only once. Join the expressions with AND or OR.")
            values[name] = [*values.get(name, ()), value] if name == "where" else value
    return model.model_validate(values)


def _describe_parameters(model: type[schemas.Parameters]) -> list[dict[str, Any]]:
    """Return them as OpenAPI lists them."""
    schema = model.model_json_schema()
    return [
        {"name": name, "in": "query", "required": name in schema.get("required", ()), "schema": field}
        | ({"description": field["description"]} if "description" in field else {})
        for name, field in schema["properties"].items()
    ]


def create_app(path: str | os.PathLike[str], token: str | None = None) -> FastAPI:
    """Serve the index at `path`: to loopback clients, or with `token` to any client that sends it as a bearer token."""
    if token is not None:
        check_token(token)
    dispatcher = _Dispatcher(api.open(Path(path).expanduser().absolute()))
    # FastAPI's documentation pages load scripts from other hosts.
    app = FastAPI(
        title="streamidx",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        responses={"4XX": {"model": schemas.Error}, "5XX": {"model": schemas.Error}},
        exception_handlers={HTTPException: _report_http_error},
    )
    app.add_middleware(SecurityMiddleware, token=token, public_paths=frozenset(_STATIC_FILES))

    @app.get("/api/health")
    async def get_health() -> Response:
        """A constant, which shows that the server is running."""
        return Response(b'{"status":"ok"}', media_type="application/json")

    for route, endpoint in _ENDPOINTS.items():
        app.router.add_api_route(
            route,
            dispatcher.make_route(endpoint),
            name=endpoint.handler.__name__,
            description=endpoint.description,
            response_model=endpoint.response,
            route_class_override=_DirectRoute,
            openapi_extra={"parameters": _describe_parameters(endpoint.parameters)},
        )
    for route, (name, media_type) in _STATIC_FILES.items():
        app.add_route(route, _make_static_endpoint(name, media_type), include_in_schema=False)
    return app


def _make_static_endpoint(name: str, media_type: str) -> Callable[[Request], Awaitable[Response]]:
    content = (resources.files("streamidx.server") / "static" / name).read_bytes()

    async def get_file(_: Request) -> Response:
        return Response(content, media_type=media_type)

    return get_file


async def _report_http_error(_: Request, error: HTTPException) -> Response:
    message = f"{error.detail}. /openapi.json lists the endpoints, which take only GET."
    return make_error_response(error.status_code, message, dict(error.headers or {}))
