import logging
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# No deadline: the first example may have to compile kernels.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Before anything imports pyarrow: its S3 client would otherwise ask the instance metadata service.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

# Whether a test compiles depends on the cache and on the order of the tests, so its output must not show that.
logging.getLogger("streamidx.kernels.jit").disabled = True

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="session")
def shared_data():
    path = ROOT.parent / "shared" / "data"
    if not path.is_dir():
        pytest.skip("the public test data is not beside the checkout")
    return path


@pytest.fixture
def shrink(monkeypatch):
    """Makes chunks, merges and shards so small that a few rows take every path that a huge corpus does."""
    from streamidx.execution import memory
    from streamidx.indexer import chunks, shards, vocabulary_merge
    from streamidx.vocabulary import partition

    def apply(chunk_rows=5, shard_rows=12, fan_in=3, range_bytes=2500, chunk_bytes=1 << 20, store_bytes=1 << 20):
        monkeypatch.setattr(memory, "_MAX_BATCH_BYTES", chunk_bytes)
        monkeypatch.setattr(memory, "MAX_ROWS", chunk_rows)
        monkeypatch.setattr(shards, "MAX_ROWS", shard_rows)
        monkeypatch.setattr(chunks, "MAX_ROWS", shard_rows)
        monkeypatch.setattr(chunks, "_MAX_STORE_BYTES", store_bytes)
        monkeypatch.setattr(shards, "_TERMS_READ_PER_TERM", 0.25)
        monkeypatch.setattr(shards, "_MAX_TASK_SHARDS", 2)
        monkeypatch.setattr(vocabulary_merge, "FAN_IN", fan_in)
        monkeypatch.setattr(partition, "RANGE_BYTES", range_bytes)

    return apply


@pytest.fixture(autouse=True)
def _disable_fsync(monkeypatch):
    """What a sync protects against is simulated in tests/indexer/test_faults.py."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def command(capsys):
    """Runs `streamidx` in this process, and returns its exit status, output and error output."""
    from streamidx.cli import main

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
