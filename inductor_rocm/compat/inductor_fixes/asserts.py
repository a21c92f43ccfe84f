"""Inductor has the lanes past a tensor's end check an assertion too, on whatever they hold."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._inductor.codegen.triton import TritonKernel

from inductor_rocm.compat.inductor_fixes.scope import corrects


@corrects(TritonKernel, "device_assert_async")
def _within_bounds(stock: Callable[..., None], kernel: Any, condition: Any, message: str) -> None:
    masks = [f"{tree.prefix}mask" for tree in kernel.active_range_trees()]
    masks = [kernel.template_mask] if getattr(kernel, "template_mask", None) else masks
    stock(kernel, " | ".join([str(condition), *(f"~({mask})" for mask in masks)]), message)
