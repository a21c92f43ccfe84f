"""How a model's step is measured. `compare` and the project's own benchmark both do it so."""

from __future__ import annotations

import collections
import gc
import os
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from inductor_rocm.backend import compile_graph
from inductor_rocm.compat.compile import forget_cached_code

ROUNDS, STEPS = 15, 5

Model = Callable[..., Any]
Step = Callable[[], object]


class Workload(Protocol):
    @property
    def run(self) -> Callable[[Model], list[torch.Tensor]]:
        """Does one step with the model or a compiled copy, and returns what is checked."""

    @property
    def rewind(self) -> Callable[[], None]:
        """Undoes what steps have changed."""


class Call(NamedTuple):
    seconds: float
    peak_bytes: int | None  # None without a GPU
    results: list[torch.Tensor]  # on the host


def compiled(model: Model, compiler: str, options: Mapping[str, Any] | None = None) -> Model:
    """`options` are for our backend."""
    arguments: dict[str, dict[str, Any]] = {
        "stock": {},
        "max-autotune": {"mode": "max-autotune-no-cudagraphs"},
        "ours": {"backend": compile_graph, "options": options},
    }
    if compiler == "eager":
        return model
    return torch.compile(model, dynamic=False, **arguments[compiler])


def use_caches(folder: Path) -> None:
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "INDUCTOR_ROCM_CACHE_DIR"):
        os.environ[variable] = str(folder / variable.removesuffix("_CACHE_DIR").lower())
    forget_cached_code()


def call(work: Workload, model: Model) -> Call:
    """Do one step from a clean start, by the host's clock."""
    work.rewind()
    gc.collect()
    if on_gpu := torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    results = work.run(model)
    if on_gpu:
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    peak = torch.cuda.max_memory_allocated() if on_gpu else None
    return Call(seconds, peak, [each.detach().to("cpu", copy=True) for each in results])


def figures(first: Call, later: Call, reference: Sequence[torch.Tensor]) -> dict[str, Any]:
    return {
        "first_call_seconds": first.seconds,
        "first_call_peak_bytes": first.peak_bytes,
        "peak_bytes": later.peak_bytes,
        "error": error(later.results, reference) if reference else None,
    }


def error(results: Sequence[torch.Tensor], reference: Sequence[torch.Tensor]) -> float:
    """The norm of the difference over the norm of the reference. Equal infinities are no error."""
    if [each.shape for each in results] != [each.shape for each in reference]:
        raise ValueError("its outputs have other shapes than the reference's")
    wrong = whole = 0.0
    for result, exact in zip(results, reference, strict=True):
        result, exact = result.float(), exact.float()
        is_same = (result == exact) | (result.isnan() & exact.isnan())
        wrong += _sum_of_squares((result - exact).masked_fill_(is_same, 0))
        whole += _sum_of_squares(exact.nan_to_num(0, 0, 0))
    return (wrong / (whole or 1)) ** 0.5


def _sum_of_squares(tensor: torch.Tensor) -> float:
    return torch.linalg.vector_norm(tensor, dtype=torch.float64).item() ** 2


def captured(step: Step) -> Step:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # the libraries set themselves up for each stream
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def latencies(work: Workload, steps: Mapping[str, Step], rounds: int = ROUNDS) -> dict[str, float]:
    """The median time of a step among several in a row. The compilers take turns.

    Their order is shuffled, since at its power limit a card's clock depends on what ran before.
    """
    samples, order = collections.defaultdict(list), random.Random(0)
    for _ in range(rounds):
        for compiler in order.sample([*steps], len(steps)):
            work.rewind()
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            steps[compiler]()
            start.record()
            for _ in range(STEPS):
                steps[compiler]()
            end.record()
            end.synchronize()
            samples[compiler].append(start.elapsed_time(end) / 1e3 / STEPS)
    return {compiler: statistics.median(times) for compiler, times in samples.items()}
