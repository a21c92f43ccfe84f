"""The gradient of average pooling.

With `ceil_mode`, the last window may reach past the padding. Eager divides it by the part that is
inside, and Inductor's gradient by the whole window. Such a gradient is left to ATen.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor.lowering import fallback_handler
from torch._inductor.virtualized import V

aten = torch.ops.aten


def _gradient(
    op: Any,
    rank: int,
    stock: Callable[..., Any],
    gradient: Any,
    x: Any,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None = None,
) -> Any:
    # One number stands for every axis, which Inductor's lowering does not accept.
    kernel, stride, padding = (
        list(each) * (rank // len(each)) for each in (kernel, stride or kernel, padding or [0])
    )
    lower = stock
    if ceil_mode and count_include_pad and divisor_override is None:
        sizes = gradient.get_size()[-rank:], x.get_size()[-rank:]
        if not all(map(_ends_inside, *sizes, kernel, stride, padding)):
            lower = fallback_handler(op, add_to_fallback_set=False)
    return lower(
        gradient, x, kernel, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


def _ends_inside(windows: Any, size: Any, kernel: int, stride: int, padding: int) -> bool:
    end = (windows - 1) * stride + kernel
    return V.graph.sizevars.statically_known_leq(end, size + 2 * padding)


LOWERINGS: dict[Any, Callable[..., Any]] = {
    op: functools.partial(_gradient, op, rank)
    for op, rank in ((aten.avg_pool2d_backward.default, 2), (aten.avg_pool3d_backward.default, 3))
}
