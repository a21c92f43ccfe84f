"""Let `torch._grouped_mm` be traced in fp16 and fp32, and with any strides.

Eager PyTorch computes those dtypes, but its rule for the result's shape refuses them.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import _meta_registrations as rules

from inductor_rocm.compat.inductor_fixes.scope import is_ours

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@functools.cache
def install() -> None:
    stock = rules._meta_grouped_mm_common

    @functools.wraps(stock)
    def shape_of(a: torch.Tensor, b: torch.Tensor, *args: Any, **named: Any) -> torch.Tensor:
        is_plain = a.dtype == b.dtype and named.get("out_dtype") in (None, a.dtype)
        if not (is_plain and a.dtype in _FLOATS and min(a.dim(), b.dim()) > 1 and is_ours()):
            return stock(a, b, *args, **named)
        named["out_dtype"] = None
        stock(_acceptable(a), _acceptable(b), *args, **named)  # for its checks
        return rules._create_grouped_mm_output_tensor(a, b, named.get("offs"), a.dtype)

    rules._meta_grouped_mm_common = shape_of  # type: ignore[assignment]


def _acceptable(matrices: torch.Tensor) -> torch.Tensor:
    """In bf16, with each row a multiple of 16 bytes after the last."""
    strides = [0] * (matrices.dim() - 2) + [8 * matrices.shape[-1] + 8, 1]
    return matrices.new_empty_strided(matrices.shape, strides, dtype=torch.bfloat16)
