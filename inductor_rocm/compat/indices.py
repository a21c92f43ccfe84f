"""Check indices in an elementwise kernel, so that a template can trust them.

Each function returns them as int32 in memory, and within bounds even if asserts are turned off.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import ir as inductor_ir
from torch._inductor import lowering
from torch._inductor.virtualized import ops
from torch.utils._sympy.functions import Max

from inductor_rocm.compat.ir import Expr, Node, contiguous
from inductor_rocm.compat.sorted_places import places_from_a_sort


def within(indices: Node, size: Expr, message: str, *, wraps: bool = True) -> Node:
    """For an axis of that size. If it `wraps`, negative ones count from its end."""

    def check(load: Callable[[Expr], Any], at: Expr, limit: Any, zero: Any) -> tuple[Any, Any]:
        index = load(at)
        index = ops.where(ops.lt(index, zero), ops.add(index, limit), index) if wraps else index
        return index, ops.logical_and(ops.ge(index, zero), ops.lt(index, limit))

    return _checked(indices, size, message, check)


def picked(indices: Node, size: Expr, message: str) -> Node:
    """As `within`, but those of a sort stay as they are, in whatever integer type."""
    known = places_from_a_sort(indices, size)
    return within(indices, size, message) if known is None else known


def rising(ends: Node, size: Expr, message: str) -> Node:
    """For the ends of the parts that an axis of that size is cut into."""

    def check(load: Callable[[Expr], Any], at: Expr, limit: Any, zero: Any) -> tuple[Any, Any]:
        end, start = load(at), ops.maximum(load(Max(at - 1, 0)), zero)
        return end, ops.logical_and(ops.ge(end, start), ops.le(end, limit))

    return _checked(ends, size, message, check)


def rows(matrix: Node, indices: Node) -> Node:
    """`matrix[indices]`, once they have been checked."""
    return lowering.index_impl(matrix, [lowering.to_dtype(indices, torch.int32)], check=False)


def zeros_from(matrix: Node, ends: Node) -> Node:
    """With zeros in the rows from the last of `ends` on."""
    load, load_end, (count,) = matrix.make_loader(), ends.make_loader(), ends.get_size()
    device, dtype = matrix.get_device(), matrix.get_dtype()

    def element(index: Sequence[Expr]) -> Any:
        is_inside = ops.lt(ops.index_expr(index[0], torch.int32), load_end([count - 1]))
        return ops.where(is_inside, load(index), ops.constant(0, dtype))

    return inductor_ir.Pointwise.create(
        device=device, dtype=dtype, inner_fn=element, ranges=matrix.get_size()
    )


def _checked(indices: Node, size: Expr, message: str, check: Callable[..., Any]) -> Node:
    load = indices.make_loader()

    def element(index: Sequence[Expr]) -> Any:
        limit, zero = ops.index_expr(size, torch.int64), ops.constant(0, torch.int64)
        value, holds = check(lambda at: ops.to_dtype(load([at]), torch.int64), *index, limit, zero)
        ops.device_assert_async(holds, message)
        return ops.to_dtype(ops.where(holds, value, zero), torch.int32)

    result = inductor_ir.Pointwise.create(
        device=indices.get_device(), dtype=torch.int32, inner_fn=element, ranges=indices.get_size()
    )
    return contiguous(result)
