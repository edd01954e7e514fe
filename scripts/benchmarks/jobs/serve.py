"""Concurrent keep-alive clients against `streamidx serve` on a loopback port."""

import asyncio
import collections
import contextlib
import itertools
import re
import statistics
import string
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlencode

import psutil

from benchmarks.launcher import MB
from benchmarks.peers import iter_texts

_CLIENT_COUNT = 32
_QUERY_COUNT = 50_000
_PHASE_SECONDS = 2
# The endpoints take turns, so that a change in the machine's speed affects them alike.
_ROUND_COUNT = 3
_COMMIT_COUNT = 12
# Each thread's buffers, and the caches, take some thousand requests to reach their size.
_WARM_UP_PHASES = 4
_COMMAND = [sys.executable, "-m", "streamidx"]


@contextlib.contextmanager
def _run_server(index: str) -> Iterator[tuple[int, psutil.Process]]:
    command = [*_COMMAND, "serve", index, "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(1) as pool:
        try:
            port = next(int(found[1]) for line in server.stderr if (found := re.search(r"0\.1:(\d+)/", line)))
            pool.submit(server.stderr.read)  # a full pipe would block the server
            yield port, psutil.Process(server.pid)
        finally:
            server.terminate()


def _make_search_paths(queries_file: str, **parameters: str) -> Iterator[str]:
    queries = itertools.islice(iter_texts(Path(queries_file)), _QUERY_COUNT)
    return itertools.cycle([f"/api/search?{urlencode({'q': query, **parameters})}" for query in queries])


def _send_requests(
    port: int, paths: Iterator[str], is_done: Callable[[], bool] | None = None, client_count: int = _CLIENT_COUNT
) -> dict[str, float]:
    """Run for one phase, or until `is_done`. A dropped connection raises. Raw streams keep the client's cost low."""
    statuses, latencies, start_time = collections.Counter[bytes](), [], time.perf_counter()
    is_done = is_done or (lambda: time.perf_counter() > start_time + _PHASE_SECONDS)

    async def run_client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while not is_done():
            send_time = time.perf_counter()
            writer.write(f"GET {next(paths)} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            headers = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(re.search(rb"content-length: (\d+)", headers)[1]))
            statuses[headers.split()[1]] += 1
            latencies.append(time.perf_counter() - send_time)
        writer.close()

    async def run_clients() -> None:
        await asyncio.gather(*(run_client() for _ in range(client_count)))

    asyncio.run(run_clients())
    return {
        "requests/s": statuses[b"200"] / (time.perf_counter() - start_time),
        "median ms": 1000 * statistics.median(latencies),
        "max ms": 1000 * max(latencies),
        "failed requests": statuses.total() - statuses[b"200"],
    }


def measure_rates(index: str, queries_file: str) -> list[dict]:
    """The first result is the constant endpoint."""
    tasks = {
        "a constant": itertools.repeat("/api/health"),
        "top 10 with snippets": _make_search_paths(queries_file, text="false"),
        "top 10 with snippets, text and highlights": _make_search_paths(queries_file),
    }
    with _run_server(index) as (port, _):
        _send_requests(port, tasks["top 10 with snippets"])
        rounds = [{task: _send_requests(port, paths) for task, paths in tasks.items()} for _ in range(_ROUND_COUNT)]
    return [{"task": task, "figures": _summarize_phases([phases[task] for phases in rounds])} for task in tasks]


def _summarize_phases(phases: list[dict[str, float]]) -> dict[str, float]:
    medians = {name: statistics.median(phase[name] for phase in phases) for name in phases[0]}
    return medians | {"failed requests": sum(phase["failed requests"] for phase in phases)}


def measure_beside_slow_queries(index: str, queries_file: str) -> list[dict]:
    """One client searches while all the others send expressions that visit most posting lists."""
    match = " OR ".join(f"{letter}*" for letter in string.ascii_lowercase)
    slow_paths = (f"/api/search?{urlencode({'match': f'{match} OR w{i}'})}" for i in itertools.count())
    paths = _make_search_paths(queries_file, text="false")
    with _run_server(index) as (port, _), ThreadPoolExecutor(1) as pool:
        _send_requests(port, paths)
        results = {"top 10 alone": _send_requests(port, paths, client_count=1)}
        slow = pool.submit(_send_requests, port, slow_paths)
        results["top 10 beside slow queries"] = _send_requests(port, paths, slow.done, client_count=1)
        results["the slow queries"] = slow.result()
    return [{"task": task, "figures": figures} for task, figures in results.items()]


def measure_under_writes(index: str, queries_file: str) -> dict:
    """Append a row and delete it again, repeatedly. Mapped pages are left out of memory: they are the page cache."""
    paths = _make_search_paths(queries_file)

    def commit_changes() -> int:
        commit_count = 0
        while commit_count < _COMMIT_COUNT:
            file = Path(index).with_name(f"row{commit_count}.csv")
            file.write_text(f"id,text\nappended,row {commit_count}\n")
            for arguments in ["append", index, file], ["delete", index, "--where", "id=appended"]:
                subprocess.run([*_COMMAND, *arguments], check=True, capture_output=True)
                commit_count += 1
        return commit_count

    def sample_usage() -> tuple[float, list[str]]:
        failures.append(_send_requests(port, paths)["failed requests"])
        memory = server.memory_info()
        mappings = Path(f"/proc/{server.pid}/maps").read_text().splitlines()
        return (memory.rss - memory.shared) / MB, [line for line in mappings if index in line]

    failures: list[float] = []
    with _run_server(index) as (port, server), ThreadPoolExecutor(1) as pool:
        for _ in range(_WARM_UP_PHASES):
            memory_before, mappings_before = sample_usage()
        writer = pool.submit(commit_changes)
        figures = _send_requests(port, paths, writer.done)
        memory_after, mappings_after = sample_usage()
    return {
        "figures": figures
        | {
            "failed requests": figures["failed requests"] + sum(failures),
            "commits": writer.result(),
            "MB before": memory_before,
            "× the memory before": memory_after / memory_before,
            "mappings before": len(mappings_before),
            "mappings after": len(mappings_after),
            "mappings of deleted files": sum(line.endswith("(deleted)") for line in mappings_after),
        }
    }
