"""Hold Inductor's run-time tuning of generated kernels to the memory budget.

At a pointwise or reduction kernel's first launch, Inductor times its configs on the live tensors,
with a copy of each one that the kernel overwrites. That is when memory is fullest.
"""

from __future__ import annotations

import functools
import logging
import statistics

import torch

from inductor_rocm.compat import first_launch, gpu
from inductor_rocm.runtime import memory
from inductor_rocm.runtime.gpu import GpuRuntime
from inductor_rocm.runtime.stopwatch import Stopwatch
from inductor_rocm.tuning.plan import SLACK_BYTES, padded

log = logging.getLogger(__name__)

_ROUNDS = 7

within_budget = first_launch.marking  # for the kernels that are generated in its block


def _time(trial: first_launch.FirstLaunch) -> float | None:
    """Return the seconds that one config takes, or None if there is no room to find out."""
    runtime = GpuRuntime.of(trial.device)
    spare = (runtime.available_bytes(trial.memory_budget) if runtime else 0) - SLACK_BYTES
    spare -= sum(padded(span.nbytes) for span in _distinct_memory(trial).values())
    if runtime is None or spare < 0 or runtime.obstacle():
        log.info("%s: not timed, for want of memory or during graph capture", trial.name)
        return None
    with runtime.session():
        try:
            return _time_on_copies(trial, min(spare, memory.flush_bytes(runtime.target)))
        except (RuntimeError, MemoryError) as error:
            if not memory.is_out_of_memory(error):
                raise
    log.info("%s: not timed, as memory ran out", trial.name)
    return None


def _time_on_copies(trial: first_launch.FirstLaunch, flush_bytes: int) -> float:
    # One allocation, so that the allocator's rounding is paid once.
    originals = _distinct_memory(trial)
    sizes = [*(padded(span.nbytes) for span in originals.values()), flush_bytes // 4 * 4]
    *parts, flush = gpu.unpooled_bytes(sum(sizes), trial.device).split(sizes)
    copies = {
        address: part[: span.nbytes]
        for (address, span), part in zip(originals.items(), parts, strict=True)
    }

    def restore() -> None:  # a kernel's own results might be bad indices for its next run
        for address, copy in copies.items():
            copy.copy_(originals[address])
        trial.reset()

    stopwatch = Stopwatch(flush.view(torch.int32) if flush.numel() else None, prepare=restore)
    stand_ins = {index: copies[tensor.data_ptr()] for index, tensor in trial.overwritten.items()}
    launch = functools.partial(trial.launch, stand_ins)
    restore()
    launch()  # the first launch also loads the kernel
    return statistics.median(stopwatch.round(dict.fromkeys(range(_ROUNDS), launch)).values())


def _distinct_memory(trial: first_launch.FirstLaunch) -> dict[int, torch.Tensor]:
    """What has to be copied, by address. An in-place kernel is passed one tensor twice."""
    spans = sorted(map(_bytes_of, trial.overwritten.values()), key=len)
    return {span.data_ptr(): span for span in spans}


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """All the memory from a tensor's first element to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    return tensor.detach().as_strided((span,), (1,)).view(torch.uint8)


first_launch.TimedKernel.timer = _time  # also for the graphs that Inductor has cached
