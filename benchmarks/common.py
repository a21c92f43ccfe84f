"""What the GPU benchmarks share."""

from __future__ import annotations

import contextlib
import functools
import importlib
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Literal, TypeVar

import torch
import triton
import triton.testing

from inductor_rocm.runtime.devices import device_target
from inductor_rocm.runtime.memory import flush_bytes
from inductor_rocm.runtime.stopwatch import Stopwatch

T = TypeVar("T")


def require_gpu() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark times kernels, so it needs a GPU.")


def describe_machine() -> str:
    require_gpu()
    cores = len(os.sched_getaffinity(0))
    versions = f"torch {torch.__version__}, Triton {triton.__version__}"
    return f"{torch.cuda.get_device_name()}, {cores} host cores, {versions}"


def import_before_forking() -> None:
    """Or each child would. torchao is kept out: its import starts the GPU, which spoils a fork."""
    sys.modules["torchao"] = None
    importlib.import_module("transformers.modeling_utils")


def in_child(method: Literal["fork", "spawn"], step: Callable[..., T], *args: object) -> T:
    """A forked child has the imports, and nothing of the GPU or of an earlier compile."""
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as child:
        return child.submit(step, *args).result()


@contextlib.contextmanager
def empty_tuning_cache() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["INDUCTOR_ROCM_CACHE_DIR"] = folder
        yield


def cold_stopwatch() -> Stopwatch:
    target = device_target(torch.device("cuda"))
    assert target is not None
    return Stopwatch(torch.zeros(flush_bytes(target) // 4, device="cuda"))


def gpu_seconds(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median GPU time of each call, with cold caches. They take turns, in a rotating order."""
    stopwatch, names = cold_stopwatch(), list(calls)
    samples = []
    for _ in range(rounds):
        samples.append(stopwatch.round({name: calls[name] for name in names}))
        names.append(names.pop(0))
    return {name: statistics.median(sample[name] for sample in samples) for name in calls}


def copy_bandwidth() -> float:
    """The bytes that a kernel reads and writes in a second, as it copies 512 MiB."""
    source = torch.rand(2**27, device="cuda")
    copy = functools.partial(torch.neg, source, out=torch.empty_like(source))
    return 2 * source.nbytes / (1e-3 * triton.testing.do_bench(copy, return_mode="median"))
