"""Divide negative integers rightly in Triton kernels.

Triton sees that `i - 16` counts up from a multiple of 8, concludes that each run of 8 shares one
quotient by 8, and computes it once. But its division truncates, and -16 / 8 is not -15 / 8.
Remainders go wrong likewise. So a dividend that may be negative is passed through an identity that
hides how it counts, and that LLVM removes again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._inductor.codegen.triton import TritonOverrides
from torch._inductor.virtualized import ops

from inductor_rocm.compat.hooks import holding
from inductor_rocm.compat.inductor_fixes.scope import corrects, in_force


def _may_be_negative(x: Any) -> bool:
    dtype = getattr(x, "dtype", None)
    is_signed = dtype is not None and dtype.is_signed and not dtype.is_floating_point
    return is_signed and bool(x.bounds.is_bool or x.bounds.lower < 0)


@corrects(TritonOverrides, "truncdiv", staticmethod)
@corrects(TritonOverrides, "mod", staticmethod)
def _truncating(stock: Callable[..., Any], dividend: Any, divisor: Any) -> Any:
    if _may_be_negative(dividend):
        dividend = f"(({dividend} & -2) | ({dividend} & 1))"
    return stock(dividend, divisor)


@corrects(TritonOverrides, "floordiv", staticmethod)
def _flooring(stock: Callable[..., Any], dividend: Any, divisor: Any) -> Any:
    """torch 2.11 writes one line with Triton's division. Later ones emit ops that avoid signs."""
    if _may_be_negative(divisor):
        return _floor_by_any_sign(dividend, divisor)
    with holding(in_force, False):
        quotient = stock(dividend, divisor)
    return _truncating(stock, dividend, divisor) if isinstance(quotient, str) else quotient


def _floor_by_any_sign(a: Any, b: Any) -> Any:
    """torch 2.14 negates both operands, which overflows for the smallest integer."""
    zero, one, minus_one = (ops.constant(number, b.dtype) for number in (0, 1, -1))
    is_trivial = ops.or_(ops.eq(b, zero), ops.eq(b, minus_one))  # LLVM leaves these undefined
    divisor = ops.where(is_trivial, one, b)
    quotient, rest = ops.truncdiv(a, divisor), ops.mod(a, divisor)
    rounded_up = ops.and_(ops.ne(rest, zero), ops.ne(ops.lt(rest, zero), ops.lt(divisor, zero)))
    floor = ops.where(rounded_up, ops.sub(quotient, one), quotient)
    return ops.where(is_trivial, ops.mul(a, b), floor)
