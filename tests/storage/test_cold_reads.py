"""What verifying reads from disk."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

from streamidx.errors import DamagedIndexError
from streamidx.kernels.jit import kernel
from streamidx.kernels.types import I64
from streamidx.storage.checksums import BLOCK_BYTES, BlockVerifier, fetch
from streamidx.storage.directory import Directory


def count_bytes_read():
    return int(re.search(r"^read_bytes: (\d+)", Path("/proc/thread-self/io").read_text(), re.MULTILINE)[1])


@kernel
def fetch_item(verifier: BlockVerifier, values: I64, index: int, may_wait: bool) -> bool:
    return fetch(verifier, values, index, index + 1, may_wait)


@pytest.mark.skipif(not Path("/proc/thread-self/io").exists(), reason="needs Linux's I/O accounting")
def test_a_random_read_of_an_evicted_file_takes_no_read_ahead(tmp_path):
    directory = Directory(tmp_path)
    ref = directory.write_arrays("map", {"values": np.arange(1 << 20)})
    with (tmp_path / ref.name).open("rb") as stream:
        os.fdatasync(stream.fileno())  # The tests replace fsync, and dirty pages are not evicted.
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    file = directory.open(ref)
    values = file.view("values")
    file.verify(values[:1])  # Loads the kernel.
    indices, initial_bytes = range(100_000, 1_000_000, 100_000), count_bytes_read()
    assert [file.verify(values[i : i + 1])[0] for i in indices] == list(indices)
    if (byte_count := count_bytes_read() - initial_bytes) == 0:
        pytest.skip("the temporary directory is not on a disk")
    assert byte_count <= 2 * len(indices) * max(BLOCK_BYTES, os.sysconf("SC_PAGE_SIZE"))


def test_a_requested_block_is_trusted_only_after_it_is_verified(tmp_path):
    ref = Directory(tmp_path).write_arrays("map", {"values": np.arange(100_000)})
    content = bytearray((tmp_path / ref.name).read_bytes())
    content[8 * 50_000] ^= 1
    (tmp_path / ref.name).write_bytes(content)
    file = Directory(tmp_path).open(ref)
    verifier, values = file.verifier, file.view("values")
    actual = [fetch_item(verifier, values, 9, may_wait) for may_wait in (False, False, True, False)]
    assert actual == [False, False, True, True]
    assert not fetch_item(verifier, values, 50_000, False)
    with pytest.raises(DamagedIndexError, match=f"byte {8 * 50_000 // BLOCK_BYTES * BLOCK_BYTES} fails"):
        fetch_item(verifier, values, 50_000, True)


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux's memory accounting")
def test_a_scan_releases_the_pages_that_another_reader_touched(tmp_path):
    directory = Directory(tmp_path)
    ref = directory.write_arrays("scratch", {"values": np.arange(1 << 17)})

    def count_resident_kilobytes():
        return sum(
            map(int, re.findall(rf"{ref.name}\n.*?Rss: +(\d+)", Path("/proc/self/smaps").read_text(), re.DOTALL))
        )

    values = directory.open(ref).read("values")
    assert count_resident_kilobytes() >= 1024
    with directory.scan(ref):
        pass
    assert count_resident_kilobytes() == 0
    assert values[-1] == len(values) - 1
