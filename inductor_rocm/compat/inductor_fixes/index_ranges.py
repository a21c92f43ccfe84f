"""Decide whether an index expression stays within the whole numbers that a dtype holds exactly."""

from __future__ import annotations

from collections.abc import Mapping

import sympy
import torch
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv, ModularIndexing
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from inductor_rocm.compat.ir import Expr

# A Triton kernel computes its index expressions in 32 bits, whatever their dtype.
_KERNEL_LIMIT = 2**31 - 1
_HEADROOM = 4  # one guard with room to spare also settles the next few steps of arithmetic


def fits(expr: Expr, dtype: torch.dtype, extents: Mapping[Expr, Expr]) -> bool:
    """`extents` has each loop variable's length. With dynamic sizes, this may add a guard."""
    expr = sympy.sympify(expr)
    if not isinstance(expr, sympy.Expr) or not expr.is_integer:
        return True  # a condition or a float, which is not folded any further
    low, high = _exact_range(dtype)
    if dtype.itemsize < 4:  # sizes pass these limits so often that a guard would cost recompiles
        bounds = _bounds(expr, extents)
        return bool(low <= bounds.lower and bounds.upper <= high)
    if dtype is torch.int64 and extents.keys().isdisjoint(expr.free_symbols):
        return True  # sizes reach a kernel in 64 bits
    if low == 0 and _bounds(expr, extents).lower < 0:
        return False
    largest, limit = _magnitude(expr, extents), min(high, _KERNEL_LIMIT)
    if largest.is_number:
        return bool(largest <= limit)
    sizevars = V.graph.sizevars
    if sizevars.statically_known_leq(largest, limit):
        return True
    if sizevars.guard_or_false(sympy.Le(largest, limit // _HEADROOM)):
        return True
    # No guard can ask about a size that depends on data, but its kernel has 64-bit indices.
    guard = sizevars.guard_or_true if dtype is torch.int64 else sizevars.guard_or_false
    return bool(guard(sympy.Le(largest, limit)))


def _exact_range(dtype: torch.dtype) -> tuple[int, int]:
    if dtype is torch.bool:
        return 0, 1
    if dtype.is_floating_point:
        largest = int(2 / torch.finfo(dtype).eps)
        return -largest, largest
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def _bounds(expr: Expr, extents: Mapping[Expr, Expr]) -> ValueRanges[Expr]:
    ranges = dict(V.graph.sizevars.shape_env.var_to_range)
    for variable in extents.keys() & expr.free_symbols:
        longest = bound_sympy(sympy.sympify(extents[variable]), ranges).upper
        ranges[variable] = ValueRanges(0, max(longest - 1, 0))
    return bound_sympy(expr, ranges)


def _magnitude(expr: Expr, extents: Mapping[Expr, Expr]) -> Expr:
    """An upper bound on the absolute value, in terms of the sizes alone."""
    if expr in extents:
        return sympy.sympify(extents[expr]) - 1
    if extents.keys().isdisjoint(expr.free_symbols) and not isinstance(expr, sympy.Add | sympy.Mul):
        return expr if expr.is_nonnegative else abs(expr)
    parts = [_magnitude(arg, extents) for arg in expr.args if isinstance(arg, sympy.Expr)]
    if isinstance(expr, sympy.Mul | sympy.Pow):
        return expr.func(*parts)
    if isinstance(expr, ModularIndexing):
        return parts[2]
    if isinstance(expr, FloorDiv):
        is_static = parts[0].is_Integer and expr.args[1].is_Integer
        return parts[0] // parts[1] + 1 if is_static else parts[0]
    return sympy.Add(*parts)
