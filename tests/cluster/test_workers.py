import dataclasses
import itertools
import logging
import multiprocessing
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamidx
from streamidx import StreamidxError
from streamidx.analysis import Analyzer
from streamidx.execution import executors, remote, scheduler
from streamidx.execution.memory import plan_memory
from streamidx.options import Analysis, Reading, Running
from streamidx.sources import discover_sources, iter_splits
from streamidx.storage.directory import Directory
from streamidx.storage.index_directory import LOCK
from tests.analysis.library_versions import install_stemmer
from tests.cluster.dask_processes import kill
from tests.indexer.test_resume import interrupt_build
from tests.model import contents, random_texts, write_csv
from tests.sources.reading import make_limits, read

TEXTS = random_texts(0, 240)


@pytest.fixture
def corpus(tmp_path, shrink):
    shrink(chunk_rows=20, shard_rows=70, fan_in=4)
    pq.write_table(pa.table({"text": TEXTS}), tmp_path / "corpus.parquet", row_group_size=20)
    return tmp_path / "corpus.parquet"


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    path = tmp_path_factory.mktemp("local")
    streamidx.build(streamidx.texts(TEXTS), path)
    return contents(path)


def make_inversion_callback(action):
    """A progress callback that acts when the second result has come back."""
    updates = itertools.count()
    return lambda update: action() if update.stage == "Counting" and next(updates) == 2 else None


class ForwardingExecutor(Executor):
    """Sends each task to the cluster as often as asked, and gives back the outcome of the last."""

    def __init__(self, client, times=1, alter=lambda argument: argument):
        self.inner, self.times, self.alter, self.futures = client.get_executor(pure=False), times, alter, []

    def submit(self, function, *arguments):
        self.futures += [self.inner.submit(function, *map(self.alter, arguments)) for _ in range(self.times)]
        return self.futures[-1]


@dataclasses.dataclass
class SquareTask:
    number: int
    memory: int = 0

    def run(self, directory):
        return self.number**2


def test_short_tasks_are_batched_and_keep_their_own_results(tmp_path):
    (tmp_path / LOCK).touch()
    with ThreadPoolExecutor(2) as pool:
        sent = mock.Mock(wraps=pool)
        runner = scheduler.Scheduler(executors.ProcessWorkers(sent, plan_memory(Running(workers=1)), 2))
        results = [
            (task.number, result)
            for task, result in runner.run(Directory(tmp_path), list(map(SquareTask, range(1000))))
        ]
    assert sorted(results) == [(number, number**2) for number in range(1000)]
    assert sent.submit.call_count < 250


def test_every_operation_gives_the_local_result(cluster, corpus, tmp_path, command):
    more = write_csv(tmp_path / "more.csv", random_texts(1, 30))
    for name, where in (("here", []), ("there", ["--scheduler", cluster.address, "--memory", "512MB"])):
        index, merged = tmp_path / name, tmp_path / f"{name}-merged"
        for arguments in (
            ["build", corpus, "-o", index, "--stem", "en"],
            ["append", index, more],
            ["delete", index, "3", "250"],
            ["reweigh", index, "--min-df", "3"],
            ["merge", index, index, "-o", merged],
        ):
            assert command(*arguments, *where)[0] == 0
    assert contents(tmp_path / "there-merged") == contents(tmp_path / "here-merged")
    assert streamidx.check(tmp_path / "there-merged") == []


def test_a_run_begun_locally_finishes_on_the_cluster(cluster, corpus, local, tmp_path, caplog):
    interrupt_build(corpus, tmp_path / "index", "Counting")
    with caplog.at_level(logging.INFO, "streamidx"):
        streamidx.build(corpus, tmp_path / "index", executor=cluster.client)
    assert contents(tmp_path / "index") == local and "Resuming" in caplog.text
    assert cluster.client.status == "running"


def test_every_task_may_run_twice_at_once(cluster, corpus, local, tmp_path):
    streamidx.build(corpus, tmp_path / "index", executor=ForwardingExecutor(cluster.client, times=2), workers=1)
    assert contents(tmp_path / "index") == local and streamidx.check(tmp_path / "index") == []


def test_pools_give_the_local_result_and_stay_open(corpus, local, tmp_path):
    for pool in (ThreadPoolExecutor(2), ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))):
        with pool:
            streamidx.build(pa.table({"text": TEXTS}), tmp_path / "index", executor=pool, overwrite=True)
            assert contents(tmp_path / "index") == local and pool.submit(abs, -1).result() == 1


def test_forked_workers_keep_no_lock(corpus, tmp_path):
    program = """
import concurrent.futures, multiprocessing, sys, streamidx
with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
    streamidx.build(sys.argv[1], "index", executor=pool)
    print(streamidx.delete("index", "0", executor=pool).removed)
"""
    run = subprocess.run([sys.executable, "-c", program, corpus], cwd=tmp_path, capture_output=True, text=True)
    assert run.stdout == "1\n", run.stderr


def test_a_workers_errors_and_warnings_reach_the_user(cluster, tmp_path, command):
    (tmp_path / "a.json").write_text('[{"id": 1, "text": "one"}, {"id": 2, "text": "two"}')
    (tmp_path / "b.tsv").write_text("id\ttext\n3\tthree\n4\n")
    arguments = ["-o", tmp_path / "index", "--scheduler", cluster.address]
    status, _, message = command("build", tmp_path / "b.tsv", *arguments)
    assert status == 2 and "b.tsv, line 3: the row has 1 cell" in message
    status, _, message = command("build", tmp_path / "a.json", "--on-error", "skip", *arguments)
    assert status == 0 and "a.json ends before its JSON array is closed" in message


def test_a_worker_of_another_version_is_refused_at_the_start(cluster, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(executors, "__version__", "0.0.0")
    with pytest.raises(StreamidxError, match=rf"runs streamidx {streamidx.__version__}, not 0\.0\.0"):
        streamidx.build(corpus, tmp_path / "index", executor=cluster.client)
    assert not (tmp_path / "index").exists()


def test_a_worker_with_another_stemmer_is_refused_only_if_its_terms_differ(cluster, tmp_path, monkeypatch):
    install_stemmer(monkeypatch, "99.0", {b"otters": b"ott"})
    streamidx.build(streamidx.texts(["rivers"]), tmp_path / "alike", stem="en", executor=cluster.client)
    with pytest.raises(StreamidxError, match=r"A worker has PyStemmer [\d.]+, but this machine has PyStemmer 99\.0"):
        streamidx.build(streamidx.texts(["otters"]), tmp_path / "index", stem="en", executor=cluster.client)


def test_a_worker_with_another_directory_at_the_same_path_is_refused_at_the_start(cluster, corpus, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "streamidx.lock").touch()
    executor = ForwardingExecutor(cluster.client, alter=lambda argument: argument.replace("/index/", "/other/"))
    with pytest.raises(StreamidxError, match=r"cannot see.*every worker mounts"):
        streamidx.build(corpus, tmp_path / "index", executor=executor, workers=1)
    assert len(executor.futures) == 1 and not (tmp_path / "index").exists()


def test_a_source_that_workers_cannot_see_is_not_taken_for_a_changing_one(cluster, corpus, tmp_path):
    def replace_source_path(argument):
        return argument.replace(b"corpus.parquet", b"absent.parquet") if isinstance(argument, bytes) else argument

    with pytest.raises(StreamidxError, match=r"worker does not see the same .*\.parquet"):
        streamidx.build(
            corpus, tmp_path / "index", executor=ForwardingExecutor(cluster.client, alter=replace_source_path)
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheduler": "tcp://127.0.0.1:1"}, "No Dask scheduler answers at tcp://127.0.0.1:1"),
        ({"scheduler": "threads"}, "scheduler= must be the address"),
        ({"executor": "tcp://127.0.0.1:1"}, "executor= must be a Dask client"),
        ({"executor": ThreadPoolExecutor(), "scheduler": "127.0.0.1:1"}, "Pass one of them"),
    ],
)
def test_an_invalid_scheduler_or_executor_is_refused(corpus, tmp_path, monkeypatch, options, message):
    monkeypatch.setattr(executors, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with pytest.raises(StreamidxError, match=message):
        streamidx.build(corpus, tmp_path / "index", **options)
    assert not (tmp_path / "index").exists()


@pytest.mark.parametrize("names", [["one.parquet"], ["a.csv", "b.csv"]])
def test_no_text_passes_through_the_driver_for_parquet_or_many_files(tmp_path, names):
    texts = [f"secret {text}" for text in random_texts(2, 2000)]
    pq.write_table(pa.table({"text": texts}), tmp_path / "one.parquet")
    write_csv(tmp_path / "a.csv", texts[:1000])
    write_csv(tmp_path / "b.csv", texts[1000:])
    paths, limits = [tmp_path / name for name in names], make_limits(batch_bytes=1000, remote_thread_count=2)
    splits = list(iter_splits(discover_sources(paths, Reading()), {}, Reading(), limits))
    assert len(splits) == 2 and b"secret" not in pickle.dumps(splits)
    whole = read(paths, limits)
    assert whole.texts == texts
    resumed = read(paths, limits, done=whole.spans[::2])
    assert resumed.texts == [text for batch in whole.batches[1::2] for text in batch.texts.to_pylist()]


def test_a_split_of_a_table_is_sent_without_the_rest():
    table = pa.table({name: [f"{row:0100}" for row in range(10_000)] for name in ("id", "text", "kept")})
    reading = Reading(keep="kept")
    splits = iter_splits(discover_sources(table, reading), {}, reading, make_limits(batch_rows=100))
    assert sum(len(pickle.dumps(split)) for split in splits) < 1.1 * table.nbytes


def test_a_worker_keeps_one_analyzer_for_all_its_tasks():
    first, second = (executors._reduce_analyzer(Analyzer(Analysis(stem="en"))) for _ in range(2))
    assert first[0](*first[1]) is second[0](*second[1])


@pytest.mark.parametrize(("threads", "budget"), [(2, 100), (8, 25)])
def test_a_worker_runs_no_more_at_once_than_its_threads_and_budget_allow(threads, budget):
    admission_control, barrier, running, concurrency = (
        remote._AdmissionControl(),
        threading.Barrier(2, timeout=600),
        [],
        [],
    )

    def task(number):
        with admission_control.admit(10, threads, budget):
            running.append(number)
            barrier.wait()
            time.sleep(0.01)
            concurrency.append(len(running))
            running.remove(number)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(task, range(6)))
    assert max(concurrency) == 2


def test_a_killed_driver_is_resumed_by_the_command(cluster, corpus, local, tmp_path):
    code = """if True:
        import os, sys, streamidx, streamidx.execution.memory as memory
        memory.MAX_ROWS = 20
        def progress(update):
            if update.stage == "Counting" and update.done > 0.7 * update.total:
                os.kill(os.getpid(), 9)
        streamidx.build(sys.argv[1], sys.argv[2], scheduler=sys.argv[3], progress=progress)
    """
    index = tmp_path / "index"
    assert subprocess.run([sys.executable, "-c", code, corpus, index, cluster.address]).returncode == -signal.SIGKILL
    again = [sys.executable, "-m", "streamidx", "build", corpus, "-o", index, "--scheduler", cluster.address]
    assert "Resuming" in subprocess.run(again, capture_output=True, text=True, check=True).stderr
    assert contents(index) == local


def test_a_killed_worker_needs_no_rerun_and_a_killed_scheduler_needs_one(cluster, corpus, local, tmp_path, monkeypatch):
    """In one test, since each loss costs a restart."""

    def build(name, *victims):
        progress = make_inversion_callback(lambda: list(map(kill, victims)))
        streamidx.build(corpus, tmp_path / name, scheduler=cluster.address, progress=progress)
        assert all(victim.poll() == -signal.SIGKILL for victim in victims)
        return contents(tmp_path / name)

    assert build("one worker less", cluster.workers[0]) == local

    with pytest.raises(StreamidxError, match="run the same command again"):
        build("no scheduler", cluster.scheduler)
    assert streamidx.info(tmp_path / "no scheduler")["documents"] > 0
    cluster.start()
    assert build("no scheduler") == local

    monkeypatch.setattr(executors, "NO_WORKERS_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(scheduler, "_POLL_INTERVAL_SECONDS", 0.1)
    with pytest.raises(StreamidxError, match=r"no workers.*run the same command again"):
        build("no workers", *cluster.workers)


def test_an_executor_keeps_its_worker_restriction(cluster, corpus, local, tmp_path):
    from distributed import get_task_stream

    allowed = min(cluster.client.nthreads())
    with get_task_stream(cluster.client) as stream:
        streamidx.build(corpus, tmp_path / "index", executor=cluster.client.get_executor(workers=[allowed]))
    assert {task["worker"] for task in stream.data} == {allowed}
    assert contents(tmp_path / "index") == local


def test_an_adaptive_cluster_scales_up_from_zero(corpus, local, tmp_path):
    from distributed import Client, LocalCluster

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=0, threads_per_worker=1, processes=False, protocol="tcp://", **loopback) as adaptive,
        Client(adaptive, set_as_default=False) as client,
    ):
        adaptive.adapt(minimum=0, maximum=1, interval="100ms", wait_count=100)
        streamidx.build(corpus, tmp_path / "index", executor=client)
    assert contents(tmp_path / "index") == local
