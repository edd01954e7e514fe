"""Matching, counting, snippets, the server and the retrievers, compared with tantivy or pyarrow.

A single call takes the next query each time. tantivy's queries are built from words, which spares it its parser.
"""

import asyncio
import functools
import itertools
from collections.abc import Callable, Iterator
from urllib.parse import urlencode

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import tantivy

import streamidx
from benchmarks.jobs import match
from benchmarks.jobs.comparison import Call, Comparison, Workspace, measure_comparisons
from benchmarks.peers import tantivy as tantivy_peer

_FACET_COUNT = 50


class Fixture(Workspace):
    def __init__(self, source: str, queries_file: str, directory: str, tantivy_directory: str) -> None:
        super().__init__(source, queries_file, directory)
        # In lower case, no word is an operator.
        self.queries = [query.lower() for query in self.queries]
        self.tantivy_directory, self.peer = tantivy_directory, tantivy_peer.TextSearcher(tantivy_directory)

    def compare(self, task: str, answer: Callable[[str], object], peer_answer: Callable[[str], object]) -> Comparison:
        def bind(function: Callable[[str], object]) -> Call:
            queries = itertools.cycle(self.queries)
            return lambda: function(next(queries))

        return task, bind(answer), "tantivy", bind(peer_answer)


def _iter_match_calls(fixture: Fixture) -> Iterator[Comparison]:
    index, peer, searcher = fixture.index, fixture.peer, fixture.peer.searcher
    yield fixture.compare(
        "search, a phrase",
        lambda query: index.search(match=f'"{query}"', scoring="bm25"),
        lambda query: searcher.search(tantivy_peer.make_phrase(peer.schema, query), 10, count=False),
    )
    yield fixture.compare(
        "count_matches",
        index.count_matches,
        lambda query: searcher.search(tantivy_peer.make_conjunction(peer.schema, query), 1, count=True),
    )
    actual, expected = match.make_matchers(str(index.path)), tantivy_peer.make_matchers(fixture.tantivy_directory)
    for name, task in zip(["search_many, phrases", "count_phrases", "count_many"], match.TASKS, strict=True):
        call, peer_call = (functools.partial(matchers[task], fixture.queries) for matchers in (actual, expected))
        yield name, call, "tantivy", peer_call
    yield fixture.compare(
        "find_terms, one edit",
        lambda query: index.find_terms(f"{index.analyze(query)[0]}~"),
        lambda query: searcher.search(tantivy.Query.fuzzy_term_query(peer.schema, "text", query.split()[0]), 1),
    )
    yield fixture.compare(
        "search with snippets",
        lambda query: [hit.snippet for hit in index.search(query, scoring="bm25")],
        peer.find_snippets,
    )
    yield "reopen", index.reopen, "tantivy", peer.index.reload


def _iter_table_calls(fixture: Fixture) -> Iterator[Comparison]:
    index, make_path, labelled_file = fixture.index, fixture.make_path, fixture.make_path(".parquet")
    labels = pa.array([f"label {row % _FACET_COUNT}" for row in range(len(index))])
    pq.write_table(fixture.table.append_column("label", labels), labelled_file)
    labelled = streamidx.build(labelled_file, make_path(), keep="label", store_text=False)
    terms = index.vocabulary().read_all()
    prefix = index.analyze(fixture.queries[0])[0][:3]
    yield (
        "count_facets",
        lambda: labelled.count_facets("label"),
        "counting a Parquet column",
        lambda: pc.value_counts(pq.read_table(labelled_file, columns=["label"])["label"]),
    )
    yield (
        "find_terms, a prefix",
        lambda: index.find_terms(f"{prefix}*"),
        "filtering an Arrow table",
        lambda: terms.filter(pc.starts_with(terms["term"], prefix)).sort_by([("df", "descending")]),
    )
    yield (
        "export_documents",
        lambda: streamidx.export_documents(index, make_path(".parquet")),
        "copying Parquet",
        lambda: pq.write_table(pq.read_table(fixture.source), make_path(".parquet")),
    )


def _compare_servers(fixture: Fixture) -> Comparison:
    """Each request is a call of the ASGI application, without a socket."""
    from fastapi import FastAPI

    from streamidx.server import create_app

    peer_app, loop = FastAPI(), asyncio.new_event_loop()

    @peer_app.get("/api/search")
    def search(q: str) -> list[str]:
        return fixture.peer.find_snippets(q)

    async def receive() -> dict:
        return {"type": "http.request"}

    async def send(message: dict) -> None:
        if message.get("status", 200) != 200:
            raise RuntimeError(f"the status is {message['status']}, not 200")

    def send_request(app: FastAPI, query: str) -> None:
        scope = {
            "type": "http",
            "method": "GET",
            "path": "/api/search",
            "query_string": urlencode({"q": query, "text": "false"}).encode(),
            "headers": [(b"host", b"localhost")],
            "client": ("127.0.0.1", 1),
            "server": ("127.0.0.1", 8000),
        }
        loop.run_until_complete(app(scope, receive, send))

    apps = create_app(fixture.index.path), peer_app
    return fixture.compare("create_app, one request", *(functools.partial(send_request, app) for app in apps))


def _iter_retriever_calls(fixture: Fixture) -> Iterator[Comparison]:
    from langchain_core.documents import Document
    from langchain_core.retrievers import BaseRetriever
    from llama_index.core import retrievers, schema

    from streamidx import langchain, llama_index

    class LangChainPeer(BaseRetriever):
        def _get_relevant_documents(self, query: str) -> list[Document]:
            return [Document(text, metadata={"score": score}) for score, text in fixture.peer.find_texts(query, 4)]

    class LlamaIndexPeer(retrievers.BaseRetriever):
        def _retrieve(self, query_bundle: schema.QueryBundle) -> list[schema.NodeWithScore]:
            hits = fixture.peer.find_texts(query_bundle.query_str, 4)
            return [schema.NodeWithScore(node=schema.TextNode(text=text), score=score) for score, text in hits]

    index = fixture.index
    yield fixture.compare(
        "LangChain retriever", langchain.StreamidxRetriever(index=index).invoke, LangChainPeer().invoke
    )
    yield fixture.compare(
        "LlamaIndex retriever", llama_index.StreamidxRetriever(index).retrieve, LlamaIndexPeer().retrieve
    )


def compare_entry_points(source: str, queries_file: str, directory: str, tantivy_directory: str) -> list[dict]:
    fixture = Fixture(source, queries_file, directory, tantivy_directory)
    return measure_comparisons(
        _iter_match_calls(fixture),
        _iter_table_calls(fixture),
        [_compare_servers(fixture)],
        _iter_retriever_calls(fixture),
    )
