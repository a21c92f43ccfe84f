"""Let several processes compile at once, and use the GPU's clock one at a time."""

from __future__ import annotations

import contextlib
import fcntl
import os
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from common import cold_stopwatch
from torch._inductor.runtime.benchmarking import benchmarker

from inductor_rocm.runtime.stopwatch import Stopwatch


def share_cores(jobs: int) -> None:
    """For the processes that start after this."""
    if jobs > 1:
        share = 2 * len(os.sched_getaffinity(0)) // jobs
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(max(share, 2)))


@contextlib.contextmanager
def alone(folder: Path) -> Iterator[None]:
    """No other process of the benchmark times anything meanwhile."""
    with open(folder / "gpu.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def tune_in_turns(folder: Path) -> None:
    """Keep other processes' compiles from disturbing either tuner.

    Inductor's timer would count the time that a busy host takes to launch, and so choose badly.
    Ours does not, so stock borrows it.
    """
    one_round = Stopwatch.round

    def in_turn(*args: Any) -> Any:
        with alone(folder):
            return one_round(*args)

    def benchmark_gpu(launch: Callable[[], object], **_: object) -> float:
        launch()  # which may compile
        times = cold_stopwatch().round(dict.fromkeys(range(10), launch))
        return 1e3 * statistics.median(times.values())

    Stopwatch.round, benchmarker.benchmark_gpu = in_turn, benchmark_gpu
