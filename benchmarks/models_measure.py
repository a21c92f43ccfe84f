"""Compile and time one of the suite's models, in a process of its own."""

from __future__ import annotations

import contextlib
import functools
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from common import copy_bandwidth
from models_report import FULL
from models_suite import Setup, build
from turns import alone, tune_in_turns

from inductor_rocm.tools.compare.measure import (
    ROUNDS,
    call,
    captured,
    compiled,
    figures,
    latencies,
    use_caches,
)

Run = dict[str, Any]
_LONG_SECONDS, _FEW_ROUNDS = 0.1, 5  # so long a step varies little


@dataclass(frozen=True)
class Method:
    setup: Setup
    compilers: Sequence[str]
    captures: bool
    profiles: bool
    shares_gpu: bool  # with other models
    folder: Path  # for the caches, and for the lock that lets one process at a time use the clock


def measure(name: str, method: Method) -> dict[str, Run]:
    """Return the figures of each compiler, or its failure."""
    if method.shares_gpu:
        tune_in_turns(method.folder)
    torch.backends.cudnn.allow_tf32 = False  # only the reference is in fp32
    work = build(name, replace(method.setup, is_reference=True), "cuda")
    reference = [each.cpu() for each in work.run(work.model)]
    del work
    work = build(name, method.setup, "cuda")
    work.run(work.model)  # which loads the libraries
    use_caches(method.folder / name / "warm-up")
    torch.compile(lambda x: x.sin())(torch.ones(8, device="cuda"))  # and this, the compiler

    runs: dict[str, Run] = {compiler: {} for compiler in method.compilers}
    steps, rounds = {}, ROUNDS
    for compiler, run in runs.items():
        use_caches(method.folder / name / compiler)
        with _noting_failure(run):
            how = ("ours", {"tune": "full"}) if compiler == FULL else (compiler,)
            model = compiled(work.model, *how)
            first, later = call(work, model), call(work, model)
            run |= figures(first, later, reference)
            rounds = _FEW_ROUNDS if later.seconds > _LONG_SECONDS else rounds
            del first, later
            steps[compiler] = functools.partial(work.run, model)
            print(
                f"{name}, {compiler}: first call in {run['first_call_seconds']:.1f} s", flush=True
            )
    workspaces = _workspace_bytes()
    for run in runs.values():
        run["workspace_bytes"] = workspaces
    with alone(method.folder):
        for compiler in reversed(list(steps)) if method.captures else ():
            work.rewind()
            runs[compiler]["is_captured"] = not _waits_for_the_gpu(steps[compiler])
            if runs[compiler]["is_captured"]:
                with _noting_failure(runs[compiler]):
                    steps[compiler] = captured(steps.pop(compiler))
        for compiler, seconds in latencies(work, steps, rounds).items():
            runs[compiler]["seconds"] = seconds
        for compiler, step in steps.items() if method.profiles else ():
            runs[compiler]["kernels"] = _kernels(step)
        least = work.read_bytes and work.read_bytes / copy_bandwidth()
        for compiler in steps if least else ():
            runs[compiler]["share_of_a_copy"] = least / runs[compiler]["seconds"]
    return runs


@contextlib.contextmanager
def _noting_failure(run: Run) -> Iterator[None]:
    """Stock may well run out of memory where the others do not."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        run["failure"] = f"{type(error).__name__}: {error}".splitlines()[0]


def _waits_for_the_gpu(step: Callable[[], object]) -> bool:
    """Then it cannot be captured, as when a loop on the host goes through the experts."""
    # transformers looks at its masks only while nothing is captured.
    as_in_a_capture = mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True)
    with as_in_a_capture, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return any("called a synchronizing" in str(each.message) for each in caught)


def _workspace_bytes() -> int:
    """What PyTorch holds for the BLAS libraries. It is part of each peak."""
    before = torch.cuda.memory_allocated()
    torch._C._cuda_clearCublasWorkspaces()
    return before - torch.cuda.memory_allocated()


def _kernels(step: Callable[[], object]) -> list[dict[str, Any]]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    kernels = [
        {"name": each.key, "count": each.count, "seconds": each.device_time_total / 1e6}
        for each in profile.key_averages()
        if each.device_time_total
    ]
    return sorted(kernels, key=lambda each: -each["seconds"])
