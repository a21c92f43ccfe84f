"""Launches a kernel, a batch of workgroups at a time."""

from __future__ import annotations

import time
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from inductor_rocm.errors import SlowLaunchWarning

from .abi import Argument, Dim3, Dispatch
from .program import Block, Program
from .scheduler import Scheduler

# Enough threads to hide numpy's cost per call, and few enough that their registers stay in cache.
_THREADS_PER_BATCH = 32768


@dataclass(frozen=True)
class Stats:
    """What a launch executed. An instruction counts once for each wave that ran it."""

    wave_instructions: int
    matrix_instructions: int
    opcodes: Counter[str]


def launch(
    program: Program,
    grid: Dim3,
    block: Dim3,
    args: Sequence[Argument],
    lds_bytes: int = 0,
    check_barriers: bool = False,
    slow_seconds: float = 60.0,
) -> Stats:
    """Runs `program` to completion, changing the buffers in `args` in place.

    Args:
        program: The kernel.
        grid: How many workgroups to run along x, y and z.
        block: How many threads each has along x, y and z.
        args: One for each explicit parameter: a `Pointer`, `None` for a null pointer, an `int`, or
            the raw value as `bytes` or a numpy scalar. A tuple is a struct of 8-byte fields.
        lds_bytes: Dynamic LDS, on top of what the kernel declares.
        check_barriers: Whether to raise `MissingBarrier` for races in LDS, at a cost in speed.
        slow_seconds: A launch that looks like taking longer gives a `SlowLaunchWarning`.

    Raises:
        EmulationError: The kernel did something wrong, or something that we cannot emulate.
    """
    dispatch = Dispatch(program, grid, block, args, lds_bytes)
    most = max(1, _THREADS_PER_BATCH // (dispatch.waves_per_group * program.wave_size))
    batches = -(-dispatch.workgroups // most)
    watch = _Stopwatch(program.name, batches, slow_seconds)
    executed: Counter[Block] = Counter()
    # Overflow and NaN are ordinary results on a GPU, and disabled lanes compute on poison.
    with np.errstate(all="ignore"):
        for batch in range(batches):
            first, end = (dispatch.workgroups * each // batches for each in (batch, batch + 1))
            Scheduler(dispatch, range(first, end), check_barriers, executed, watch.check).run()
            watch.finish_batch()
    return _summarize(executed)


def _summarize(executed: Counter[Block]) -> Stats:
    opcodes: Counter[str] = Counter()
    for block, waves in executed.items():
        for opcode, count in block.opcodes.items():
            opcodes[opcode] += count * waves
    matrix = sum(n for opcode, n in opcodes.items() if opcode.startswith(("v_wmma", "v_mfma")))
    return Stats(opcodes.total(), matrix, opcodes)


class _Stopwatch:
    """Warns, once and early, about a launch that will be slow."""

    def __init__(self, kernel: str, batches: int, limit: float) -> None:
        self._kernel = kernel
        self._batches = batches
        self._limit = limit
        self._finished = 0
        self._warned = False
        self._start = time.process_time()

    def finish_batch(self) -> None:
        self._finished += 1
        if self._finished < self._batches:
            self.check()

    def check(self) -> None:
        elapsed = time.process_time() - self._start
        # The first moments go to decoding and to page faults, and would make a poor estimate.
        if self._warned or elapsed < self._limit / 60:
            return
        estimate = elapsed * self._batches / (self._finished + 1)
        if estimate > self._limit:
            outlook = f"will take at least {estimate:.0f} s"
        elif not self._finished and elapsed > self._limit / 4:
            outlook = (
                f"has taken {elapsed:.0f} s so far, and its first workgroups are still running"
            )
        else:
            return
        self._warned = True
        warnings.warn(
            f"emulating kernel {self._kernel} {outlook}: use smaller tensors, or `explain`, which "
            "builds kernels without running them",
            SlowLaunchWarning,
            stacklevel=2,
        )
