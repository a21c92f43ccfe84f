"""Assertions on the device.

Inductor has the lanes past a tensor's end check one too, on whatever they hold. And on AMD's chips
it drops them all if Triton is older than 3.7.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.runtime import triton_heuristics

from inductor_rocm.compat.inductor_fixes.scope import corrects

# As `abort()` does, and so as an assertion of eager PyTorch's on ROCm.
_TRAP = 'tl.inline_asm_elementwise("s_trap 2", "=v", [], dtype=tl.int32, is_pure=False, pack=1)'


def have_messages() -> bool:
    """Whether Triton's own assertions are built for AMD's chips."""
    ask = getattr(triton_heuristics, "_should_enable_triton_debug_asserts", lambda _: False)
    return ask({"is_hip": True})


def trap_unless(holds: str) -> list[str]:
    """The statements that an assertion needs beside it, to be checked on an AMD chip."""
    return [] if have_messages() else [f"if tl.min(({holds}).to(tl.int32)) == 0: {_TRAP}"]


@corrects(TritonKernel, "device_assert_async")
def _within_bounds(stock: Callable[..., None], kernel: Any, condition: Any, message: str) -> None:
    masks = [f"{tree.prefix}mask" for tree in kernel.active_range_trees()]
    masks = [kernel.template_mask] if getattr(kernel, "template_mask", None) else masks
    holds = " | ".join([str(condition), *(f"~({mask})" for mask in masks)])
    stock(kernel, holds, message)
    if torch.version.hip and config.assert_indirect_indexing:
        kernel.compute.writelines(trap_unless(holds))
