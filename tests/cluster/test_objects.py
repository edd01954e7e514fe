import gzip
import itertools
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from werkzeug import Response

import streamidx
from streamidx import StreamidxError
from streamidx.options import Reading
from streamidx.sources import discover_sources, object_store
from tests.cluster.object_servers import ACCESS_KEY, SECRET_KEY
from tests.indexer.test_resume import interrupt_build
from tests.model import contents, random_texts, write_csv
from tests.sources.reading import read
from tests.sources.test_discovery import LAKEHOUSE_MARKERS, make_zip
from tests.sources.test_xlsx import make_workbook


def upload(server, directory):
    for path in filter(Path.is_file, directory.rglob("*")):
        server.put(str(path.relative_to(directory.parent)), path.read_bytes())


@pytest.fixture
def tables(tmp_path):
    directory = tmp_path / "in"
    for year in (2023, 2024):
        (directory / f"year={year}").mkdir(parents=True)
    pq.write_table(
        pa.table({"text": random_texts(1, 60)}), directory / "year=2023" / "a b+é.parquet", row_group_size=25
    )
    write_csv(directory / "year=2023" / "b.csv", random_texts(2, 40))
    lines = "".join(json.dumps({"text": text}) + "\n" for text in random_texts(3, 40))
    (directory / "year=2024" / "c.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    (directory / "year=2024" / "empty.csv").touch()
    (directory / "_SUCCESS").touch()
    write_csv(directory / ".hidden.csv", ["hidden"])
    return directory


def test_a_build_from_s3_equals_the_local_one_through_dropped_connections(s3, tables, tmp_path, shrink):
    shrink(chunk_rows=30, chunk_bytes=600)
    upload(s3, tables)
    faults = itertools.cycle([None, "before", None, None, "midway", None, None])
    s3.fault = lambda request: next(faults)
    streamidx.build("s3://corpus/in/", tmp_path / "remote", keep="year")
    streamidx.build(tables, tmp_path / "local", keep="year")
    assert contents(tmp_path / "remote") == contents(tmp_path / "local")
    assert s3.drops["before"] > 3 and s3.drops["midway"] > 3


def test_ctrl_c_does_not_wait_for_a_stalled_server(s3, tmp_path):
    asked, released = threading.Event(), threading.Event()
    s3.fault = lambda request: asked.set() or (released.wait(60) and None)
    command = [sys.executable, "-m", "streamidx", "build", "s3://corpus/in", "-o", tmp_path / "index"]
    with subprocess.Popen(command) as process:
        try:
            assert asked.wait(600)
            process.send_signal(signal.SIGINT)
            assert process.wait(20) == 130
        finally:
            released.set()


def test_a_slash_chooses_a_prefix_over_its_marker_object(s3, tmp_path):
    s3.put("data", b"")
    s3.put("data/a.csv", b"text\nowl\n")
    assert len(streamidx.build("s3://corpus/data/", tmp_path / "index")) == 1


def test_only_sources_may_be_urls_and_no_other_is_repeated(tmp_path, command):
    index, url = streamidx.build(streamidx.texts(["owl"]), tmp_path / "index").path, "s3://key:hush@corpus/x.npz"
    for arguments in (
        ["search", index, "--queries", url],
        ["delete", index, "--ids", url],
        ["export", index, url],
        ["build", write_csv(tmp_path / "a.csv", ["elk"]), "-o", tmp_path / "other", "--stop-words", url],
    ):
        status, _, stderr = command(*arguments)
        assert status == 2 and "Only sources may be URLs" in stderr and "hush" not in stderr


def test_throttling_is_retried(s3, tables, tmp_path):
    upload(s3, tables)
    slow_down = f"<Error><Code>SlowDown</Code><Message>{'Reduce your request rate. ' * 10}</Message></Error>"
    seen = Counter()

    def every_other(request):
        seen[kind := (request.method, request.full_path, request.headers.get("Range"))] += 1
        return Response(slow_down, 503) if seen[kind] % 2 else None

    s3.fault = every_other
    assert len(streamidx.build("s3://corpus/in/*/*.parquet", tmp_path / "index")) == 60


def test_a_listing_is_followed_past_its_first_thousand_objects(s3, tmp_path):
    (tmp_path / "in").mkdir()
    for number, text in enumerate(random_texts(4, 1100)):
        write_csv(tmp_path / "in" / f"{number:04}.csv", [text])
    upload(s3, tmp_path / "in")
    faults = iter(["midway", "before"])
    s3.fault = lambda request: next(faults, None) if "continuation-token" in request.args else None
    assert len(streamidx.build("s3://corpus/in/*99.csv", tmp_path / "remote")) == 11
    streamidx.build(tmp_path / "in" / "*99.csv", tmp_path / "local")
    assert contents(tmp_path / "remote") == contents(tmp_path / "local")
    assert s3.drops.total() == 2


@pytest.mark.parametrize("pattern", ["in", "in/*.md", "in/**/*.md", "i?/[ab]", "in/*/x.md", "in/**", "in/[a].md"])
def test_prefixes_and_globs_find_what_they_do_on_disk(s3, tmp_path, pattern):
    for name in ("x.md", "[a].md", "a/x.md", "a/b/y.md", "b/.z.md", "b/w.md", ".c/x.md", "../in2/x.md"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_text("words")
    upload(s3, tmp_path / "in")
    upload(s3, tmp_path / "in2")
    s3.put("in/a/", "")  # as consoles mark a directory
    remote, local = (
        [(source.name.removeprefix(root), source.document_id.removeprefix(root)) for source in found]
        for root in ("s3://corpus/", f"{tmp_path}/")
        for found in [discover_sources(root + pattern, Reading())]
    )
    assert remote == local


def test_a_changed_object_is_noticed_on_resume(s3, tmp_path, shrink, caplog):
    shrink(chunk_bytes=200)
    (tmp_path / "in").mkdir()
    write_csv(tmp_path / "in" / "a.csv", random_texts(5, 15))
    changing = write_csv(tmp_path / "in" / "b.csv", random_texts(6, 15))
    upload(s3, tmp_path / "in")
    interrupt_build("s3://corpus/in", tmp_path / "remote", "Merging terms")
    changing.write_bytes(changing.read_bytes().replace(b"w1", b"x1"))
    s3.put("in/b.csv", changing.read_bytes())
    with caplog.at_level(logging.INFO, "streamidx"):
        streamidx.build("s3://corpus/in", tmp_path / "remote")
    streamidx.build(tmp_path / "in", tmp_path / "local")
    assert contents(tmp_path / "remote") == contents(tmp_path / "local")
    assert "kept 15 rows" in caplog.text


def test_an_object_that_is_replaced_during_a_run_is_read_again(s3, tmp_path):
    s3.put("a.csv", "text\nold\n")
    reads = itertools.count(1)
    # The first read hashes it, and the second counts it.
    s3.fault = lambda r: s3.put("a.csv", "text\nnew\n") if "Range" in r.headers and next(reads) == 2 else None
    assert streamidx.build("s3://corpus/a.csv", tmp_path / "index").search("new")
    assert not streamidx.append(tmp_path / "index", "s3://corpus/a.csv").changed


def test_append_knows_objects_by_their_content(s3, tmp_path):
    s3.put("in/a.csv", "text\nfirst\n")
    streamidx.build("s3://corpus/in", tmp_path / "index")
    s3.put("in/b.csv", "text\nsecond\n")
    s3.requests.clear()
    assert streamidx.append(tmp_path / "index", "s3://corpus/in").already_taken == ["s3://corpus/in/a.csv"]
    assert {request.path for request in s3.requests if "Range" in request.headers} == {"/corpus/in/b.csv"}
    s3.put("copy.csv", "text\nfirst\n")
    assert not streamidx.append(tmp_path / "index", "s3://corpus/copy.csv").changed
    s3.put("in/a.csv", "text\nfresh\n")
    with pytest.raises(StreamidxError, match=r"s3://corpus/in/a\.csv has changed.*replace=True"):
        streamidx.append(tmp_path / "index", "s3://corpus/in")


def test_a_build_from_gcs_equals_the_local_one_and_sees_a_change(gcs, tables, tmp_path):
    streamidx.build("gs://corpus/in", tmp_path / "remote", keep="year")
    streamidx.build(tables, tmp_path / "local", keep="year")
    assert contents(tmp_path / "remote") == contents(tmp_path / "local")
    changing = tables / "year=2023" / "b.csv"
    changing.write_bytes(changing.read_bytes().replace(b"w1", b"x1"))
    with pytest.raises(StreamidxError, match=r"b\.csv has changed"):
        streamidx.append(tmp_path / "remote", "gs://corpus/in/*/*.csv")


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.parquet"])
def test_retries_end_in_an_error_that_names_the_object(s3, tmp_path, monkeypatch, name):
    monkeypatch.setattr(object_store, "S3_RETRIES", 2)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "dummy-token")  # so that no earlier connection is reused
    s3.put(name, "not read")
    reads = itertools.count()
    s3.fault = lambda request: "midway" if "Range" in request.headers and next(reads) else None
    with pytest.raises(StreamidxError, match=rf"s3://corpus/{name} cannot be read: AWS.*network"):
        streamidx.build(f"s3://corpus/{name}", tmp_path / "index")
    assert s3.drops["midway"] == 3


@pytest.mark.parametrize("url", ["s3://corpus/missing.csv", "s3://corpus/*.csv", "s3://no-such-bucket/in/"])
def test_a_mistyped_name_leaves_nothing_behind(s3, tmp_path, command, url):
    status, _, message = command("build", url, "-o", tmp_path / "index")
    assert status == 2 and url.rstrip("/") in message and not (tmp_path / "index").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        ["s3://key:hunter2@corpus/a.csv"],
        ["s3://key:hun/ter2@corpus/a.csv"],
        ["s3://corpus/a.csv?X-Amz-Signature=hunter2"],
        ["s3://corpus/a.csv?region=x&secret_key=hun/ter2"],
        ["gs://corpus/a.csv?access_token=hunter2"],
        ["https://key:hunter2@127.0.0.1/a.csv"],
        ["s3://corpus/a.csv", "--scheduler", "tcp://key:hunter2@127.0.0.1:1"],
    ],
)
def test_credentials_in_a_url_are_refused_and_not_repeated(s3, tmp_path, command, arguments):
    s3.put("a.csv", "text\nwords\n")
    status, _, message = command("build", *arguments, "-o", tmp_path / "index")
    assert status == 2 and "ter2" not in message and not (tmp_path / "index").exists()


def test_an_index_cannot_be_a_url(tmp_path, capsys, command):
    with pytest.raises(SystemExit):
        command("build", "a.csv", "-o", "s3://key:hunter2@corpus/index")
    message = capsys.readouterr().err
    assert "Only sources may be URLs" in message and "ter2" not in message


def test_no_key_reaches_the_index_or_an_error(s3, tmp_path):
    s3.put("a.csv", "text\nwords\nbad,row\n")
    streamidx.build("s3://corpus/a.csv", tmp_path / "index", on_error="skip")
    written = b"".join(path.read_bytes() for path in (tmp_path / "index").iterdir())
    assert b"s3://corpus/a.csv, line 3" in written and b"dummy" not in written
    refusal = f"<Error><Code>AccessDenied</Code><Message>{ACCESS_KEY} {SECRET_KEY} may not</Message></Error>"
    s3.fault = lambda request: Response(refusal, 403) if request.method == "GET" else None
    with pytest.raises(StreamidxError, match=r"\*\*\* \*\*\* may not") as raised:
        streamidx.build("s3://corpus/*.csv", tmp_path / "refused")
    assert "dummy" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("keys_in_file", [False, True])
def test_with_an_endpoint_and_keys_nothing_else_is_to_be_asked(monkeypatch, tmp_path, keys_in_file):
    """The SDK is not run: this looks at what it would be started with."""
    from pyarrow import fs

    environment = {k: v for k, v in os.environ.items() if not k.endswith(("REGION", "METADATA_DISABLED"))}
    if keys_in_file:
        (tmp_path / "keys").write_text(f"[default]\naws_access_key_id = {environment.pop('AWS_ACCESS_KEY_ID')}\n")
        environment["AWS_SHARED_CREDENTIALS_FILE"] = str(tmp_path / "keys")
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.delattr(fs, "resolve_s3_region")
    monkeypatch.setattr(fs, "S3FileSystem", lambda **options: options | os.environ)
    started = object_store._connect.__wrapped__(object_store.parse_url("s3://corpus/a.csv", anonymous=False).store)
    expected = {"region": "us-east-1", "endpoint_override": "127.0.0.1:1", "AWS_EC2_METADATA_DISABLED": "true"}
    assert {name: started[name] for name in expected} == expected


def test_workers_read_objects_from_the_server_that_the_driver_named(s3, cluster, tables, tmp_path):
    upload(s3, tables)
    streamidx.build("s3://corpus/in", tmp_path / "remote", executor=cluster.client)
    streamidx.build(tables, tmp_path / "local")
    assert contents(tmp_path / "remote") == contents(tmp_path / "local")


def test_a_local_build_loads_neither_dask_nor_the_object_stores(tables, tmp_path):
    code = "import sys, streamidx; streamidx.build(*sys.argv[1:]); print({'dask', 'pyarrow.fs'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code, tables, tmp_path / "index"], text=True) == "set()\n"


@pytest.mark.parametrize("name", ["transcoded.txt", "transcoded.txt.gz"])
def test_a_gzip_encoded_gcs_object_is_read_whole(gcs, tmp_path, name):
    lines = [f"line number{number}" for number in range(5000)]
    (tmp_path / name).write_bytes(gzip.compress("\n".join(lines).encode()))
    assert read(f"gs://corpus/{name}").texts == lines
    assert len(streamidx.build(f"gs://corpus/{name}", tmp_path / "index")) == 5000


@pytest.mark.parametrize("suffix", ["a.csv", "transcoded.csv", "a.parquet", "a.zip"])
def test_a_gcs_download_that_is_refused_at_any_point_is_an_error_that_names_the_object(gcs, tmp_path, command, suffix):
    pq.write_table(pa.table({"text": ["owl"]}), tmp_path / "a.parquet")
    text = b"text\nowl\n"
    contents_by_suffix = {"a.csv": text, "transcoded.csv": gzip.compress(text), "a.zip": make_zip({"a.csv": text})}
    for allowed_count in range(30):
        name = f"forbidden-{allowed_count}-{suffix}"
        (tmp_path / name).write_bytes(contents_by_suffix.get(suffix) or (tmp_path / suffix).read_bytes())
        status, _, message = command("build", f"gs://corpus/{name}", "-o", tmp_path / f"index{allowed_count}")
        if status == 0:
            break
        assert status == 2 and f"gs://corpus/{name} cannot be read" in message and "credentials" in message
        assert "closed" not in message
    assert status == 0 and allowed_count > 0


@pytest.mark.parametrize("table_format", LAKEHOUSE_MARKERS)
@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_lakehouse_table_in_an_object_store_is_refused(s3, gcs, tmp_path, scheme, table_format):
    for name in (LAKEHOUSE_MARKERS[table_format], "data/a.parquet"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_text("{}")
    upload(s3, tmp_path / "in")
    for pattern in ("in", "in/data/*.parquet"):
        with pytest.raises(StreamidxError, match=f"corpus/in is .*{table_format}"):
            read(f"{scheme}://corpus/{pattern}")


@pytest.mark.parametrize("pattern", ["logs//a.csv", "logs/", "logs//", "logs//*.csv", "logs/**/*.csv", "lo*", ""])
def test_an_s3_key_may_have_an_empty_segment(s3, pattern):
    s3.put("logs//a.csv", "text\nowl\n")
    faults = iter(["midway"])
    s3.fault = lambda request: next(faults, None) if "Range" in request.headers else None
    assert read(f"s3://corpus/{pattern}").texts == ["owl"]


@pytest.mark.parametrize("pattern", ["in/a.csv", "in/", "in/*.csv", ""])
def test_the_region_of_the_bucket_overrides_aws_region(s3, pattern):
    s3.put("in/a.csv", "text\nowl\n")
    redirect = Response("<Error><Code>PermanentRedirect</Code></Error>", 301, {"x-amz-bucket-region": "eu-north-1"})
    s3.fault = lambda request: None if "/eu-north-1/" in request.headers["Authorization"] else redirect
    assert read(f"s3://corpus/{pattern}").texts == ["owl"]


@pytest.mark.parametrize("key", ["a.csv", "in//a.csv"])
def test_anonymous_reads_a_public_bucket_despite_stale_keys(s3, tmp_path, command, key):
    s3.put(key, "text\nowl\n")
    s3.make_public(key)
    refusal = Response("<Error><Code>InvalidAccessKeyId</Code></Error>", 403)
    s3.fault = lambda request: refusal if "Authorization" in request.headers else None
    status, _, message = command("build", f"s3://corpus/{key}", "-o", tmp_path / "index")
    assert status == 2 and "--anonymous" in message
    assert command("build", f"s3://corpus/{key}", "-o", tmp_path / "index", "--anonymous")[0] == 0
    assert streamidx.open(tmp_path / "index").search("owl")


def test_anonymous_sync_removes_a_deleted_object_without_sending_credentials(s3, tmp_path):
    for name in ("fox", "owl"):
        s3.put(f"in/{name}.csv", f"text\n{name}\n")
        s3.make_public(f"in/{name}.csv")
    streamidx.build("s3://corpus/in/", tmp_path, anonymous=True)
    s3.remove("in/fox.csv")
    assert streamidx.append(tmp_path, "s3://corpus/in/", sync=True, anonymous=True).removed == 1
    assert not [request.url for request in s3.requests if "Authorization" in request.headers]


def test_archives_workbooks_and_arrow_files_are_read_from_s3(s3):
    table, sink = pa.table({"text": ["elk"]}), pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    s3.put("in/a.csv.zip", make_zip({"a.csv": "text\nowl\n"}))
    s3.put("in/b.xlsx", make_workbook(Sheet=[["text"], ["fox"]]))
    s3.put("in/c.arrow", sink.getvalue().to_pybytes())
    assert read("s3://corpus/in").texts == ["owl", "fox", "elk"]
