"""Builds or appends within 512MB, and prints the seconds of each stage: stages.py build|append INDEX SOURCE..."""

import itertools
import json
import sys
import time
from collections import Counter

import streamidx
from streamidx.execution.progress import ProgressUpdate


def measure_stages(operation: str, index: str, sources: list[str]) -> dict[str, float]:
    """A stage lasts from its first progress update to the next stage's, so the last includes the commit."""
    starts = [("Starting", time.perf_counter())]

    def record_stage(update: ProgressUpdate) -> None:
        if update.stage != starts[-1][0]:
            starts.append((update.stage, time.perf_counter()))

    if operation == "build":
        streamidx.build(sources, index, store_text=False, memory="512MB", progress=record_stage)
    else:
        streamidx.append(index, sources, memory="512MB", progress=record_stage)
    seconds: Counter[str] = Counter()
    for (stage, start), (_, stop) in itertools.pairwise([*starts, ("", time.perf_counter())]):
        seconds[f"s {stage.lower()}"] += stop - start
    return seconds


if __name__ == "__main__":
    print(json.dumps(measure_stages(sys.argv[1], sys.argv[2], sys.argv[3:])))
