"""What a HIP kernel needs of PyTorch at run time."""

from __future__ import annotations

from pathlib import Path

import torch
from torch._inductor.runtime.runtime_utils import cache_dir


def cache_folder() -> Path:
    """Beside Triton's kernels, so that whatever moves or clears those does the same for ours."""
    return Path(cache_dir(), "hip")


# The public functions build objects and check state, which takes as long as a launch.
def current_device() -> int:
    return torch._C._cuda_getDevice()


def current_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)
