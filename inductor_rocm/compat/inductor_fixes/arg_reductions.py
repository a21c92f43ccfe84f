"""The position that `argmax`, `argmin` and max pooling find."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor.codegen.triton import TritonKernel, triton_compute_type
from torch._inductor.ir import Reduction, View

from inductor_rocm.compat.inductor_fixes.scope import corrects
from inductor_rocm.compat.ir import Expr

_POSITIONS = ("argmax", "argmin")


@corrects(Reduction, "create", classmethod)
def _in_one_loop(stock: Callable[..., Any], kind: type, *args: Any, **kwargs: Any) -> Any:
    """Inductor reorders a reduction's loops to suit the strides, and then counts in that order.

    So `(x.t() + 1).argmax()` would be a position in `x`. One loop has no other order.
    """
    lengths = kwargs.get("reduction_ranges", ())
    if kwargs.get("reduction_type") in _POSITIONS and len(lengths) > 1 and 0 not in lengths:
        inner_fn, count = kwargs["inner_fn"], sympy.prod(lengths)
        unflatten = View.dynamic_reshape_indexer(lengths, [count])

        def element(index: Sequence[Expr], position: Sequence[Expr]) -> Any:
            return inner_fn(index, unflatten(position))

        kwargs |= {"inner_fn": element, "reduction_ranges": [count]}
    return stock(kind, *args, **kwargs)


@corrects(TritonKernel, "reduction")
def _without_cast(
    stock: Callable[..., Any],
    kernel: Any,
    dtype: torch.dtype,
    src_dtype: torch.dtype,
    reduction_type: str,
    value: Any,
) -> Any:
    """torch 2.11 casts the position to the values' dtype, so for int8 it wraps from 128 up."""
    result = stock(kernel, dtype, src_dtype, reduction_type, value)
    if reduction_type in _POSITIONS:
        held = (value[0] if isinstance(value, tuple) else value).dtype
        cast = f"{result} = {result}.to({triton_compute_type(held)})"
        lines = kernel.post_loop_combine._lines
        if held is not torch.int64 and lines and str(lines[-1]).strip() == cast:
            lines.pop()
    return result
