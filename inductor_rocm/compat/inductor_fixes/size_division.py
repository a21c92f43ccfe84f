"""Keep `n // 2 // -7` of a dynamic size from being simplified to `n // -14`."""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch.fx.experimental.sym_node import SymNode
from torch.utils._sympy.functions import FloorDiv

from inductor_rocm.compat.inductor_fixes.scope import is_ours


@functools.cache
def install() -> None:
    stock = SymNode.int_floordiv

    @functools.wraps(stock)
    def divide(dividend: SymNode, divisor: SymNode) -> SymNode:
        return _unmerged(stock, dividend, divisor) if is_ours() else stock(dividend, divisor)

    SymNode.int_floordiv = divide  # type: ignore[method-assign, assignment]


def _unmerged(stock: Callable[..., SymNode], dividend: SymNode, divisor: SymNode) -> SymNode:
    """Two floor divisions make one only if the second divisor is positive. Else make it exact."""
    if dividend.expr.has(FloorDiv) and not divisor.expr.is_nonnegative:
        dividend = dividend.sub(dividend.mod(divisor))
    return stock(dividend, divisor)
