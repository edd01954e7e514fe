import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from streamidx.concurrency import cached_property
from streamidx.kernels.record_table import LazyRecordTable
from streamidx.kernels.types import I64

FORK_PROGRAM = """
import os, threading
from streamidx.concurrency import create_fork_safe_lock

lock = create_fork_safe_lock()
lock.acquire()
threading.Timer(0.05, lock.release).start()
if not (pid := os.fork()):
    os._exit(lock.locked())
print(os.waitpid(pid, 0)[1], lock.locked())
"""


class Record(NamedTuple):
    values: I64


def make_racing_factory():
    """Return a function that returns a new record once two threads have called it."""
    barrier = threading.Barrier(2, timeout=60)
    return lambda _: Record(np.array([barrier.wait()]))


def test_threads_that_compute_a_property_at_once_get_one_value():
    class Owner:
        value = cached_property(make_racing_factory())

    owner = Owner()
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: owner.value, range(2))
    assert first is second is owner.value


def test_threads_that_open_a_record_at_once_get_the_one_in_the_table():
    records = LazyRecordTable(Record, ["source"], make_racing_factory())
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(records.get, [0, 0])
    assert first is second and records.is_complete
    assert records.table.tolist() == [first.values.ctypes.data, 1]


def test_a_forked_child_does_not_inherit_a_held_lock():
    assert subprocess.check_output([sys.executable, "-c", FORK_PROGRAM], text=True) == "0 False\n"
