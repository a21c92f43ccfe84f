"""Reductions at their edges: the variance and mean of no elements or of one, and booleans."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch._inductor.lowering import make_pointwise, to_dtype
from torch._inductor.virtualized import V, ops

from inductor_rocm.compat.hooks import stock_lowering
from inductor_rocm.compat.ir import Expr

aten = torch.ops.aten


def _count(x: Any, dim: Any) -> Expr:
    """How many elements go into each result."""
    sizes, dims = x.get_size(), [dim] if isinstance(dim, int) else dim
    return sympy.sympify(math.prod([sizes[d] for d in dims] if dims and sizes else sizes))


def _is_several(count: Expr) -> bool:
    return V.graph.sizevars.statically_known_geq(count, 2)


def _var_mean(stock: Callable[..., Any], x: Any, dim: Any = None, **kwargs: Any) -> Any:
    """Inductor gives 0 for the mean of nothing, and for the variance of one NaN or infinity."""
    variance, mean = stock(x, dim, **kwargs)
    count, dtype = _count(x, dim), mean.get_dtype()
    if _is_several(count):
        return variance, mean

    def has(number: int) -> Any:
        return ops.eq(ops.index_expr(count, torch.int64), ops.constant(number, torch.int64))

    def unless_empty(value: Any) -> Any:
        return ops.where(has(0), ops.constant(math.nan, dtype), value)

    def spread(variance: Any, mean: Any) -> Any:
        return unless_empty(ops.where(has(1), ops.add(variance, ops.sub(mean, mean)), variance))

    return make_pointwise(spread)(variance, mean), make_pointwise(unless_empty)(mean)


def _var(stock: Callable[..., Any], x: Any, dim: Any = None, **kwargs: Any) -> Any:
    if _is_several(_count(x, dim)):
        return stock(x, dim, **kwargs)
    return _var_mean(stock_lowering(aten.var_mean.correction), x, dim, **kwargs)[0]


def _any(stock: Callable[..., Any], x: Any, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Eager gives uint8 for uint8, and takes an empty `dim` to mean no axis and not all of them."""
    if isinstance(dim, list | tuple) and not dim:
        result = to_dtype(x, torch.bool, copy=True)
    else:
        result = stock(x, dim, *args, **kwargs)
    return to_dtype(result, torch.uint8) if x.get_dtype() is torch.uint8 else result


def _sum(stock: Callable[..., Any], x: Any, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Triton's sum of booleans wraps round, where eager's asks whether any is true."""
    if kwargs.get("dtype") is not torch.bool:
        return stock(x, dim, *args, **kwargs)
    counts = stock(to_dtype(x, torch.bool), dim, *args, **kwargs | {"dtype": torch.int64})
    return to_dtype(counts, torch.bool)


LOWERINGS: dict[Any, Callable[..., Any]] = {
    aten.var_mean.correction: _var_mean,
    aten.var.correction: _var,
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList), _sum),
    **dict.fromkeys((aten.any.default, aten.any.dim, aten.any.dims), _any),
}
