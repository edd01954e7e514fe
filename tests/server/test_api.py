import itertools
import json
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import httpx
import pyarrow as pa
import pytest
from fastapi.testclient import TestClient

import streamidx
from streamidx.errors import OptionError
from streamidx.search.searcher import Searcher
from streamidx.server import app, create_app, handlers, schemas, snapshots
from tests.conftest import ROOT
from tests.server.conftest import HOSTILE_COLUMN, HOSTILE_ID, HOSTILE_TEXT

TOKEN = "0123456789abcdef"


def make_client(path, token=None, **options):
    """The client calls the application in this process, and opens no socket."""
    return TestClient(create_app(path, token), base_url="http://localhost", **options)


def get_json(client, endpoint, **parameters):
    response = client.get(f"/api/{endpoint}", params=parameters)
    assert response.status_code == 200, response.text
    return response.json()


@pytest.fixture(scope="module")
def client(index_path):
    with make_client(index_path) as client:
        yield client


@pytest.mark.parametrize(
    ("parameters", "total"),
    [
        ({"q": "mutex payload", "offset": 3, "scoring": "bm25"}, 25),
        ({"q": "mutex", "match": "kernel", "k": 30}, 25),
        ({"q": "mutex", "where": "year=2000"}, 8),
        ({"match": '"page fault" -mutex'}, 1),
        ({"where": "year>2000"}, 16),
        ({"q": "absent"}, 0),
    ],
)
def test_search_agrees_with_the_command_and_the_library(client, index_path, command, parameters, total):
    result = get_json(client, "search", **parameters)
    options = {name: value for name, value in parameters.items() if name != "q"}
    flags = [f"-k{value}" if name == "k" else f"--{name}={value}" for name, value in options.items()]
    _, stdout, _ = command("search", index_path, parameters.get("q", " "), "--output=jsonl", *flags)
    expected = list(map(json.loads, stdout.splitlines()))
    assert result["total"] == total
    assert [{key: hit[key] for key in line} for hit, line in zip(result["hits"], expected, strict=True)] == expected
    hits = streamidx.open(index_path).search(parameters.get("q"), **options)
    assert all(
        hit["snippet_highlights"] == hit["highlights"] for hit in result["hits"] if hit["snippet"] == hit["text"]
    )
    assert [hit.highlights for hit in schemas.SearchResult(**result).hits] == [hit.highlights for hit in hits]


@pytest.mark.parametrize("options", [{}, {"stem": "en", "min_df": 3}, {"ngrams": "1-2"}], ids=str)
def test_totals_and_highlights_agree_with_the_library(tmp_path, shrink, options):
    shrink()
    rng, words = random.Random(0), [f"word{i}s" for i in range(60)]
    texts = [" ".join(rng.choices(words, range(60), k=rng.randrange(9))) for _ in range(50)]
    table = pa.table({"text": texts, "n": range(50)})
    index, client = streamidx.build(table, tmp_path / "index", keep="n", **options), make_client(tmp_path / "index")
    for size, filters in itertools.product([1, 3, 6, 30], [{}, {"where": "n>20"}]):
        query = " ".join(["unknown", *rng.sample(words, size)])
        result, hits = get_json(client, "search", q=query, k=99, **filters), index.search(query, 99, **filters)
        actual = [(hit.id, hit.text, hit.highlights) for hit in schemas.SearchResult(**result).hits]
        assert actual == [(hit.id, hit.text, hit.highlights) for hit in hits] and result["total"] == len(hits)


def test_a_page_is_the_same_from_one_kernel_call_as_from_single_steps(tmp_path):
    words = (f"w{i}" for i in itertools.count())
    texts = ["otter \u1e9e\u2603", "otter cafe\u0301", "otter " + "x" * 200_000, "", "Otter, " * 9000]
    texts += [" ".join(["otter", *itertools.islice(words, 6000)]) for _ in range(4)]
    index, has_highlights = streamidx.build(streamidx.texts(texts), tmp_path / "index"), set()
    for offset in [*range(9)] * 2:
        request = index.searcher.prepare_request(1, "cosine", {}, offset)
        page, total = index.searcher.find_text_page("otter w7", request)
        has_highlights.add(page.highlighted is not None)
        expected = handlers._list_hits(index, page._replace(highlighted=None), request, True)
        assert handlers._list_hits(index, page, request, True) == expected and total == 8
    assert has_highlights == {True, False}


def test_empty_parameters_take_their_defaults(client):
    assert client.get("/api/search?q=mutex&match=&where=&k=&offset=&scoring=").json() == get_json(
        client, "search", q="mutex"
    )


def test_syntax_is_parsed_only_on_request(client):
    assert get_json(client, "search", q="kernel -mutex")["total"] == 26
    assert get_json(client, "search", q="kernel -mutex", syntax=True)["total"] == 1
    assert get_json(client, "search", q="text:payload", syntax=True)["total"] == 1


def test_other_endpoints(client, index_path):
    index = streamidx.open(index_path)
    assert get_json(client, "count", match="mutex", where="year=2000") == {"count": 8}
    assert get_json(client, "count", by="year")["values"] == index.count_facets("year").to_pylist()
    assert get_json(client, "documents", id=HOSTILE_ID)["documents"][0]["text"].startswith(HOSTILE_TEXT)
    assert get_json(client, "info").items() >= json.loads(json.dumps(streamidx.info(index_path))).items()
    assert get_json(client, "suggest", q="Kernal OR mutx*") == {"suggestion": "kernel OR mutx*"}
    assert get_json(client, "keywords", id="d9", k=1)["keywords"][0]["term"] == "mutex"
    assert [hit["id"] for hit in get_json(client, "similar", id="d9")["hits"]] == [
        hit.id for hit in index.similar("d9")
    ]
    described = {
        field["name"]: field
        for field in client.get("/openapi.json").json()["paths"]["/api/search"]["get"]["parameters"]
    }
    assert described.keys() == schemas.SearchParameters.model_fields.keys()
    assert described["k"]["schema"]["maximum"] == schemas.MAX_K


def test_each_facet_condition_selects_its_count(tmp_path):
    values = ["a, b", "x' or 'y", 'say "hi"', "both ' and \"", "", "007", "7", "n=1", "x in y"]
    columns = {"a=b": values, "n": range(9), "flag": [True] * 8 + [None]}
    streamidx.build(
        pa.table({"text": ["word"] * 9, **columns}), tmp_path / "index", text_column="text", keep=list(columns)
    )
    client = make_client(tmp_path / "index")
    facets = get_json(client, "facets", q="word")["facets"]
    assert [len(facet["values"]) for facet in facets] == [8, 9, 1]
    for value in (value for facet in facets for value in facet["values"]):
        assert get_json(client, "count", where=value["where"])["count"] == value["documents"], value


@pytest.mark.parametrize(
    ("url", "status", "cause"),
    [
        ("/api/search", 400, "Give q"),
        ("/api/search?q=a&k=101", 400, "100"),
        ("/api/search?q=a&k=ten", 400, "k: "),
        ("/api/search?q=a&offset=10001", 400, "10000"),
        ("/api/search?q=a&scoring=best", 400, "bm25"),
        ("/api/search?q=a&scoring=dense", 400, "one of cosine, bm25, not"),
        ("/api/search?q=a&were=year=1", 400, "were: there is no such parameter"),
        ("/api/count?match=mutex&match=kernel", 400, "only once"),
        ("/api/search?match=%22open", 400, "not closed"),
        pytest.param("/api/search?match=" + "a" * 1001, 400, "1000", id="long match"),
        pytest.param("/api/search?syntax=1&q=" + "ab*+" * 300, 400, "1,000", id="long expression"),
        pytest.param("/api/count?" + "where=year=1&" * 17, 400, "16", id="many conditions"),
        ("/api/count?where=month=1", 400, "month"),
        ("/api/documents", 400, "id: "),
        ("/api/documents?id=D1", 404, "Did you mean 'd1'"),
        ("/docs", 404, "Not Found"),
    ],
)
def test_user_errors_name_their_cause(client, url, status, cause):
    response = client.get(url)
    assert response.status_code == status and cause in response.json()["error"]


def test_text_size_is_limited(client, monkeypatch):
    expected = get_json(client, "search", q="mutex", text=False)
    monkeypatch.setattr(schemas, "MAX_TEXT_BYTES", 100)
    assert "text=false" in client.get("/api/search?q=mutex").json()["error"]
    assert client.get("/api/documents?id=d24").status_code == 400
    assert get_json(client, "search", q="mutex", text=False) == expected


def test_no_response_shows_a_path_or_a_traceback(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("page fault")
    (tmp_path / "stop").write_text("the")
    streamidx.build(tmp_path / "a.txt", tmp_path / "index", store_text=False, stop_words=tmp_path / "stop")
    streamidx.build(tmp_path / "a.txt", tmp_path / "stored", positions=False)
    client = make_client(tmp_path / "index")
    monkeypatch.setattr(Searcher, "count_hits", lambda *_: (tmp_path / "missing").read_text())
    responses = [client.get(url) for url in ("/api/info", "/api/search?q=page", "/api/count")]
    responses.append(make_client(tmp_path / "stored").get('/api/search?match="page fault"'))
    assert [response.status_code for response in responses] == [200, 200, 500, 400]
    assert not any(tmp_path.name in response.text or "Traceback" in response.text for response in responses)


@pytest.mark.parametrize("name", ["with space", "quote's", "both'\"", "back\\slash", "caf\xe9\u200b"])
def test_no_spelling_of_a_path_is_shown(tmp_path, monkeypatch, name):
    path = tmp_path / name / "private" / "index"
    path.parent.mkdir(parents=True)
    streamidx.build(streamidx.texts(["page fault"]), path, positions=False)
    (link := tmp_path / "link").symlink_to(path)
    for client in make_client(path), make_client(link):
        error = client.get('/api/search?match="page fault"').json()["error"]
        assert "INDEX lacks" in error and "/" not in error
    for spelling in str(path), repr(path), ascii(str(path)), path.as_uri(), f"{path!s:.20}", f"({path.parent}/model)":
        monkeypatch.setattr(Searcher, "count_hits", Mock(side_effect=OptionError(f"Cannot use {spelling}.")))
        response = client.get("/api/count")
        assert response.status_code == 400 and "/" not in response.text and "log" in response.text
    assert "'/usr/a.txt'" in client.get("/api/documents?id=/usr/a.txt").json()["error"]


def test_only_loopback_is_answered_without_a_token(client, index_path):
    for host in "localhost:8000", "127.0.0.1", "[::1]:80":
        assert client.get("/", headers={"host": host}).status_code == 200
    for host in "example.invalid", "localhost.example.invalid", "127.0.0.1.invalid:80", "localhost:80@x.invalid", "":
        assert client.get("/api/info", headers={"host": host}).status_code == 403
    assert make_client(index_path, client=("192.0.2.1", 1)).get("/api/info").status_code == 403
    assert client.post("/api/search").status_code == 405


def test_a_token_guards_everything_but_the_page(index_path):
    client = make_client(index_path, TOKEN, headers={"host": "example.invalid"})
    assert client.get("/").status_code == 200
    for path in ["/openapi.json", *client.app.openapi()["paths"]]:
        assert client.get(path).status_code == 401
        assert client.get(path, headers={"authorization": f"Bearer {TOKEN}0"}).status_code == 401
    assert client.get("/api/info", headers={"authorization": f"Bearer {TOKEN}"}).status_code == 200
    with pytest.raises(streamidx.StreamidxError, match="at least 16"):
        create_app(index_path, "")


def test_slow_requests_neither_stall_light_ones_nor_queue_without_limit(client, monkeypatch):
    started, released = threading.Semaphore(0), threading.Event()

    def block_request(*_):
        started.release()
        return released.wait(600)

    monkeypatch.setattr(Searcher, "count_hits", block_request)
    monkeypatch.setattr(app, "_MAX_PENDING_REQUESTS", app._HEAVY_THREAD_COUNT)
    with ThreadPoolExecutor(app._HEAVY_THREAD_COUNT) as pool:
        futures = []
        for _ in range(app._HEAVY_THREAD_COUNT):
            assert client.get("/api/search?where=year=2000").status_code == 200
            futures.append(pool.submit(get_json, client, "count", match="mu*"))
            assert started.acquire(timeout=600)
        light = "search?q=mutex", 'search?match="page fault"', "documents?id=d1", "info", "health"
        heavy = "search?where=year=2000", "search?q=mu*&syntax=1", "search?q=a&offset=999", "facets", "similar?id=d1"
        statuses = [client.get(f"/api/{url}").status_code for url in light + heavy]
        released.set()
    assert statuses == [200] * len(light) + [503] * len(heavy)
    assert all(future.result() == {"count": True} for future in futures)


def test_commits_are_picked_up_and_old_snapshots_released(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "_REFRESH_INTERVAL", 0)
    path = tmp_path / "index"
    streamidx.build(pa.table({"id": ["a"], "text": ["word"]}), path)
    manager, client = snapshots.SnapshotManager(streamidx.open(path)), make_client(path)
    parameters = schemas.SearchParameters(q="word")
    assert handlers.search_documents(manager.acquire_snapshot(), parameters)["total"] == 1
    old_reader = weakref.ref(manager.acquire_snapshot().reader)
    streamidx.append(path, pa.table({"id": ["b"], "text": ["word"]}))
    assert get_json(client, "search", q="word")["total"] == len(manager.acquire_snapshot()) == 2
    assert old_reader() is None
    shutil.rmtree(path)
    assert get_json(client, "search", q="word")["total"] == 2


def test_the_command_refuses_a_public_address_and_a_used_port(index_path, command, monkeypatch):
    monkeypatch.delenv("STREAMIDX_TOKEN", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        status, _, stderr = command("serve", index_path, "--port", listener.getsockname()[1])
    assert status == 2 and "Choose another" in stderr
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("opened a socket"))
    for host in "0.0.0.0", "::", "":
        status, _, stderr = command("serve", index_path, "--host", host)
        assert status == 2 and "requires a token" in stderr


def test_the_command_serves_until_it_is_terminated(index_path, tmp_path):
    (tmp_path / "token").write_text(f"\ufeff{TOKEN}\r\n", "utf-8")
    arguments = [sys.executable, "-m", "streamidx", "serve", index_path, "--port=0", "--token-file", tmp_path / "token"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://127.0.0.1:\d+", line)))
            headers = {"authorization": f"Bearer {TOKEN}"}
            with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=600) as client:
                assert get_json(client, "count", by=HOSTILE_COLUMN)["count"] == 26
        finally:
            process.terminate()
        assert process.stderr.read().splitlines()[-1] == "Stopped."


def test_an_unloadable_model_does_not_show_its_path(index_path, monkeypatch):
    def fail_to_load(*_):
        raise streamidx.errors.OptionError("/models/private is missing.")

    monkeypatch.setattr(Searcher, "find_text_page", fail_to_load)
    response = make_client(index_path).get("/api/search?q=mutex")
    assert response.status_code == 500 and "private" not in response.text
