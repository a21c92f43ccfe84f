"""Fold arithmetic on an `arange` into an index expression only where that keeps its value.

Inductor turns ops on indices into sympy expressions, which have no dtype, and whose divisions it
simplifies as if nothing were negative. So `arange(8).bool()` stays 0 to 7, and `i // 2 // -7`
becomes `i // -14`. Such an op is computed here as it would be for a tensor's data. Every other op
is folded as before, and generates the same code.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor.index_propagation import IndexPropagation, IndexPropVar, TypedExpr
from torch._inductor.ir import Pointwise
from torch._inductor.virtualized import ops
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from inductor_rocm.compat.inductor_fixes.index_ranges import fits
from inductor_rocm.compat.inductor_fixes.scope import corrects
from inductor_rocm.compat.ir import Expr

_LEAVES = ("constant", "index_expr", "identity")
_DIVISIONS = ("floordiv", "mod", "remainder")
_HALVES = (torch.float16, torch.bfloat16)
_NARROW_INTEGERS = (torch.int8, torch.uint8, torch.int16)
_WIDE_INTEGERS = (torch.int16, torch.int32, torch.int64)  # the others fit in a 16-bit float


@corrects(IndexPropagation, "__init__")
def _become_exact(stock: Callable[..., None], handler: Any, inner: Any, *ranges: Any) -> None:
    stock(handler, inner, *ranges)
    handler.__class__, handler.extents = _ExactPropagation, ChainMap(*ranges)


class _FromIndices(IndexPropVar):
    """A value that is computed from indices alone, but has no expression."""


class _ExactPropagation(IndexPropagation):
    extents: ChainMap[Expr, Expr]  # of the loops, and of the indices that are read from memory

    def propagate_sympy(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name in _LEAVES:
            return super().propagate_sympy(name, args, kwargs)
        operands = [arg.value for arg in args if isinstance(arg, IndexPropVar)]
        if name in _DIVISIONS and not self._is_natural_division(*(x.expr for x in operands)):
            return self.fallback(name, args, kwargs)
        folded = super().propagate_sympy(name, args, kwargs)
        if not isinstance(folded, IndexPropVar) or not folded.is_symbolic:
            return folded
        result = folded.value
        if name == "to_dtype":
            is_exact = self._is_exact_cast(operands[0], result)
        else:
            is_exact = all(map(self._fits, (*operands, result)))
        if not is_exact:
            return self._computed(name, args, kwargs, result.dtype)
        if name in _DIVISIONS and not self._divides_only_naturals(result.expr):
            return self.fallback(name, args, kwargs)
        if name in ("neg", "mul") and self._may_be_minus_zero(result):
            return self.fallback(name, args, kwargs)
        return folded

    def fallback(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        operands = [arg for arg in args if isinstance(arg, IndexPropVar)]
        if name == "to_dtype" and isinstance(args[0], _FromIndices):
            source, dtype = args[2] if args[2:] else kwargs.get("src_dtype"), args[1]
            if source in _WIDE_INTEGERS and dtype in _HALVES:
                return self._rounded(args[0], source, dtype)
            if source in _WIDE_INTEGERS and dtype in _NARROW_INTEGERS and dtype is not source:
                return self._computed(name, args, kwargs, dtype)
        result = super().fallback(name, args, kwargs)
        is_pure = all(x.is_symbolic or isinstance(x, _FromIndices) for x in operands)
        if operands and is_pure and name != "masked" and isinstance(result, IndexPropVar):
            return _FromIndices(result.value)
        return result

    def materialize_expr(self, expr: Expr, dtype: torch.dtype) -> Any:
        """In `x / n`, eager keeps the size in fp32. torch 2.14 would round it like `x`."""
        if dtype in _HALVES and not self._fits(TypedExpr(expr, dtype)):
            dtype = torch.float32
        return super().materialize_expr(expr, dtype)

    def _is_natural(self, expr: Expr) -> bool:
        expr = sympy.sympify(expr)
        known = expr.is_nonnegative
        return bool(self.statically_true(expr >= 0) if known is None else known)

    def _is_natural_division(self, dividend: Expr, divisor: Expr) -> bool:
        return divisor != 0 and self._is_natural(divisor) and self._is_natural(dividend)

    def _divides_only_naturals(self, expr: Expr) -> bool:
        """Sympy takes whole multiples out of a dividend, and what it leaves may be negative."""
        divisions = sympy.sympify(expr).atoms(FloorDiv, ModularIndexing)
        per_element = (d for d in divisions if not self.extents.keys().isdisjoint(d.free_symbols))
        return all(self._is_natural(arg) for division in per_element for arg in division.args)

    def _may_be_minus_zero(self, x: TypedExpr) -> bool:
        return x.dtype.is_floating_point and not x.is_constant() and not self._is_natural(x.expr)

    def _fits(self, x: TypedExpr) -> bool:
        return x.is_constant() or fits(x.expr, x.dtype, self.extents)

    def _is_exact_cast(self, source: TypedExpr, result: TypedExpr) -> bool:
        if source.is_constant():
            rounds = source.dtype in _WIDE_INTEGERS and result.dtype in _HALVES
            return not rounds or fits(source.expr, result.dtype, {})
        if not result.dtype.is_floating_point:
            return self._fits(source) and self._fits(result)
        if result.dtype.itemsize < 4 and source.dtype is not result.dtype:
            return self._fits(source) and self._fits(result)
        # A kernel rounds to fp32 by itself, and any op on the result asks whether that was exact.
        if source.dtype.is_floating_point:
            return result.dtype is not torch.float64 or self._fits(source)
        return source.dtype.itemsize >= 4 or self._fits(source)

    def _computed(
        self, name: str, args: Sequence[Any], kwargs: dict[str, Any], dtype: torch.dtype
    ) -> IndexPropVar:
        """Emit an op whose result wraps round or is rounded."""
        if name == "to_dtype" and dtype in _HALVES:
            return self._rounded(args[0], args[0].value.dtype, dtype)
        value = getattr(self._inner, name)(*map(self._in_own_dtype, args), **kwargs)
        wraps = not dtype.is_floating_point and dtype is not torch.bool
        return _FromIndices(self._hidden(value, dtype) if wraps else value)

    def _hidden(self, value: Any, dtype: torch.dtype) -> Any:
        """Pass a value that may have wrapped round through identities, which LLVM removes.

        Triton would take it to count on upwards, and loses track at the bitwise ops. Inductor
        would take it to be positive still, and loses track at the bit cast.
        """
        inner = self._inner
        odd = inner.bitwise_and(value, inner.constant(1, dtype))
        value = inner.bitwise_or(inner.bitwise_xor(value, odd), odd)
        return inner.to_dtype_bitcast(inner.to_dtype(value, dtype, src_dtype=dtype), dtype, dtype)

    def _in_own_dtype(self, arg: Any) -> Any:
        """An index expression comes out in the kernel's index type, which may be too narrow."""
        value = self.unwrap(arg)
        is_symbolic = isinstance(arg, IndexPropVar) and arg.is_symbolic
        if is_symbolic and arg.value.dtype in (torch.int32, torch.int64):
            return self._inner.to_dtype(value, arg.value.dtype, src_dtype=arg.value.dtype)
        return value

    def _rounded(self, x: IndexPropVar, source: torch.dtype, half: torch.dtype) -> IndexPropVar:
        """Kernels hold 16-bit floats in fp32, and round them only when asked to."""
        value = self._inner.to_dtype(self.unwrap(x), torch.float32, src_dtype=source)
        value = self._inner.to_dtype(value, half, src_dtype=torch.float32, use_compute_types=False)
        return _FromIndices(self._inner.to_dtype(value, half))


def _iota(
    stock: Callable[..., Any], length: Expr, *, start: Expr, step: Expr, **kwargs: Any
) -> Any:
    """Spell out the arithmetic of an `arange` whose values do not fit in one index expression."""
    dtype, position = kwargs["dtype"], sympy.Symbol("position", integer=True, nonnegative=True)
    is_plain = (start, step) == (0, 1) and dtype.itemsize >= 4
    if is_plain or fits(step * position + start, dtype, {position: length}):
        return stock(length, start=start, step=step, **kwargs)

    def element(index: Sequence[Expr]) -> Any:
        count, stride, first = (ops.index_expr(x, torch.int64) for x in (index[0], step, start))
        return ops.to_dtype(count * stride + first, dtype, src_dtype=torch.int64)

    device = stock(length, start=0, step=1, **kwargs).get_device()
    return Pointwise.create(device=device, dtype=dtype, inner_fn=element, ranges=[length])


LOWERINGS: dict[Any, Callable[..., Any]] = {torch.ops.prims.iota.default: _iota}
