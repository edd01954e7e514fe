"""Adaptive spinning for short kernels that several threads call in a loop.

A thread that finds the GIL taken sleeps at once, and waking it takes longer than the Python between two such calls.
So a kernel spins before it returns while another thread is between calls. The flag is a hint and protects no data.
"""

import numpy as np

from streamidx.kernels.intrinsics import exchange_atomically
from streamidx.kernels.jit import inline
from streamidx.kernels.types import I64

# About 50 microseconds, the cost of a sleep. A thread that stays in Python for longer may not call again at all.
_MAX_SPINS = 8192

# 1 from the return of one of these kernels until the start of the next.
gil_flag: I64 = np.zeros(1, np.int64)


@inline
def mark_gil_released(flag: I64) -> None:
    exchange_atomically(flag, 0)


@inline
def spin_for_gil(flag: I64) -> None:
    for _ in range(_MAX_SPINS):
        if exchange_atomically(flag, 1) == 0:
            break
