"""Samples a streamidx command with py-spy, to find how much of its time it holds the GIL."""

import subprocess
import sys
import sysconfig
import time
from pathlib import Path

_SAMPLES_PER_SECOND = 250
# A stack that has one of these frames is importing a module or loading a kernel.
_START_UP_FRAMES = ("importlib._bootstrap", "kernels/loader.py", "get_object_files")


def measure_gil_share(scratch_directory: str, *arguments: str) -> dict:
    samples_path = Path(scratch_directory, "samples.txt")
    options = ["--gil", "--nonblocking", "--format", "raw", "--rate", str(_SAMPLES_PER_SECOND), "-o", samples_path]
    command = [sys.executable, "-P", "-m", "streamidx", *arguments]
    start_time = time.perf_counter()
    # py-spy's own status does not tell the command's, and is sometimes 1 after a complete recording.
    run = subprocess.run(
        [Path(sysconfig.get_path("scripts"), "py-spy"), "record", *options, "--", *command],
        capture_output=True,
        text=True,
    )
    sample_count = (time.perf_counter() - start_time) * _SAMPLES_PER_SECOND
    if "Built in" not in run.stderr:
        raise RuntimeError(f"the build under py-spy failed: {run.stderr.strip()}")
    gil_count = start_up_count = 0
    for line in samples_path.read_text().splitlines():
        stack, _, count = line.rpartition(" ")
        if any(frame in stack for frame in _START_UP_FRAMES):
            start_up_count += int(count)
        else:
            gil_count += int(count)
    return {"percent": 100 * gil_count / (sample_count - start_up_count)}
