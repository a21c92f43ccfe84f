"""Compile and time one of the suite's models, in a process of its own."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import os
import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from common import copy_bandwidth
from models_suite import Setup, Workload, build
from torch._inductor.utils import clear_caches
from turns import alone, tune_in_turns

from inductor_rocm.backend import compile_graph

COMPILERS: dict[str, dict[str, Any] | None] = {
    "eager": None,
    "stock": {},
    "max-autotune": {"mode": "max-autotune-no-cudagraphs"},
    "ours": {"backend": compile_graph},
}
_ROUNDS, _STEPS = 15, 5
Run = dict[str, Any]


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
    _use_caches(method.folder / name / "warm-up")
    torch.compile(lambda x: x.sin())(torch.ones(8, device="cuda"))  # and this, the compiler

    runs: dict[str, Run] = {compiler: {} for compiler in method.compilers}
    steps = {}
    for compiler, run in runs.items():
        _use_caches(method.folder / name / compiler)
        with _noting_failure(run):
            options = COMPILERS[compiler]
            model = (
                work.model
                if options is None
                else torch.compile(work.model, dynamic=False, **options)
            )
            run |= _first_calls(work, model, reference)
            steps[compiler] = functools.partial(work.run, model)
            print(
                f"{name}, {compiler}: first call in {run['first_call_seconds']:.1f} s", flush=True
            )
    with alone(method.folder):
        for compiler in reversed(list(steps)) if method.captures else ():
            if compiler == "eager" and not work.captures_in_eager:
                continue
            with _noting_failure(runs[compiler]):
                steps[compiler] = _captured(steps.pop(compiler))
        for compiler, seconds in _latencies(work, steps).items():
            runs[compiler]["seconds"] = seconds
        for compiler, step in steps.items() if method.profiles else ():
            runs[compiler]["kernels"] = _kernels(step)
        least = work.read_bytes and work.read_bytes / copy_bandwidth()
        for compiler in steps if least else ():
            runs[compiler]["share_of_a_copy"] = least / runs[compiler]["seconds"]
    return runs


def _use_caches(folder: Path) -> None:
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "INDUCTOR_ROCM_CACHE_DIR"):
        os.environ[variable] = str(folder / variable.removesuffix("_CACHE_DIR").lower())
    clear_caches()


@contextlib.contextmanager
def _noting_failure(run: Run) -> Iterator[None]:
    """Stock may well run out of memory where the others do not."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        run["failure"] = f"{type(error).__name__}: {error}".splitlines()[0]


def _first_calls(work: Workload, model: Callable[..., Any], reference: list[torch.Tensor]) -> Run:
    def call() -> tuple[float, int, list[torch.Tensor]]:
        work.rewind()
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        results = work.run(model)
        torch.cuda.synchronize()
        seconds, peak = time.perf_counter() - start, torch.cuda.max_memory_allocated()
        return seconds, peak, [each.cpu().float() for each in results]

    (seconds, first_peak, _), (_, peak, results) = call(), call()
    errors = [(result - exact).norm() for result, exact in zip(results, reference, strict=True)]
    error = torch.stack(errors).norm() / torch.stack([exact.norm() for exact in reference]).norm()
    return {
        "first_call_seconds": seconds,
        "first_call_peak_bytes": first_peak,
        "peak_bytes": peak,
        "error": error.item(),
    }


def _captured(step: Callable[[], object]) -> Callable[[], object]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):  # the libraries set themselves up for each stream
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def _latencies(work: Workload, steps: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The median time of a step among several in a row. The compilers take turns."""
    samples = collections.defaultdict(list)
    turns = collections.deque(steps)
    for _ in range(_ROUNDS):
        turns.rotate()
        for compiler in turns:
            work.rewind()
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            steps[compiler]()
            start.record()
            for _ in range(_STEPS):
                steps[compiler]()
            end.record()
            end.synchronize()
            samples[compiler].append(start.elapsed_time(end) / 1e3 / _STEPS)
    return {compiler: statistics.median(times) for compiler, times in samples.items()}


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
