"""The few things about a GPU that `torch.cuda` does not offer publicly. It is ROCm's API too."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch._dispatch.python import no_python_dispatcher
from torch.utils._python_dispatch import _disable_current_modes


def spin(ticks: int) -> None:
    """Queue a kernel that keeps the current stream busy and touches no memory."""
    torch.cuda._sleep(ticks)


def says_out_of_memory(message: str) -> bool:
    """The driver and the libraries have no error type for it."""
    words = ("out of memory", "outofmemory", "alloc_failed", "allocfailed", "memory_error")
    return any(word in message.lower() for word in words)


def unpooled_bytes(count: int, device: torch.device) -> torch.Tensor:
    """Allocate from the ordinary pool.

    While a graph warms up for capture, all that its thread allocates comes from the graph's private
    pool, which never gives memory back.
    """
    stream = torch.cuda.current_stream(device)

    def allocate() -> torch.Tensor:
        with torch.cuda.stream(stream):
            return torch.empty(count, dtype=torch.uint8, device=device)

    with ThreadPoolExecutor(1) as other_thread:
        return other_thread.submit(allocate).result()


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Step out of a compile's fake tensors, and out of the user's autocast and grad modes."""
    with (
        _disable_current_modes(),
        no_python_dispatcher(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


def hip_cache_folder() -> Path:
    """Beside Triton's kernels, so that whatever moves or clears those does the same for ours."""
    from torch._inductor.runtime.runtime_utils import cache_dir  # the probe does without Inductor

    return Path(cache_dir(), "hip")


def triton_cache_folder() -> str:
    """The one that Inductor gives Triton, which it does only as it loads its first kernel."""
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

    return triton_cache_dir(torch.cuda.current_device() if torch.cuda.is_initialized() else 0)


# The public functions build objects and check state, which takes as long as a launch.
def current_device() -> int:
    return torch._C._cuda_getDevice()


def current_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)
