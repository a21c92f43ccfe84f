"""The decomposition of `weight_norm` gives fp16 norms for fp16, but its gradient needs fp32."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.decomposition import decompositions, fast_random_decomps

from inductor_rocm.compat.inductor_fixes.scope import corrected


def install() -> None:
    op = torch.ops.aten._weight_norm_interface.default
    for table in (fast_random_decomps(), decompositions):  # the first is a copy
        table[op] = corrected(table[op], _in_fp32)


def _in_fp32(
    stock: Callable[..., Any], direction: torch.Tensor, length: torch.Tensor, dim: int = 0
) -> Any:
    if length.dtype is not torch.float16:
        return stock(direction, length, dim)
    weight, norms = stock(direction.float(), length.float(), dim)
    return weight.to(direction.dtype), norms
