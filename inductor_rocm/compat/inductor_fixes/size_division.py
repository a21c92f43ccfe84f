"""Keep `n // 2 // -7` of a dynamic size from being simplified to `n // -14`."""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch._dynamo import symbolic_convert
from torch.fx.experimental.sym_node import SymNode
from torch.utils._sympy.functions import FloorDiv

from inductor_rocm.compat.inductor_fixes.scope import in_force

_claims: list[Callable[[str | None], bool]] = []


def claim(is_ours: Callable[[str | None], bool]) -> None:
    """Dynamo decides branches by such sizes before it calls a backend, so this must come first.

    `is_ours` is given the backend's name.
    """
    _install()
    _claims.append(is_ours)


@functools.cache
def _install() -> None:
    stock = SymNode.int_floordiv

    @functools.wraps(stock)
    def divide(dividend: SymNode, divisor: SymNode) -> SymNode:
        is_ours = in_force.get() or any(each(_traced_for()) for each in _claims)
        return _unmerged(stock, dividend, divisor) if is_ours else stock(dividend, divisor)

    SymNode.int_floordiv = divide  # type: ignore[method-assign, assignment]


def _traced_for() -> str | None:
    """The name of the backend that Dynamo is tracing a function for, on this thread."""
    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    return tracer and getattr(tracer.output.compiler_fn, "_compiler_name", None)


def _unmerged(stock: Callable[..., SymNode], dividend: SymNode, divisor: SymNode) -> SymNode:
    """Two floor divisions make one only if the second divisor is positive. Else make it exact."""
    if dividend.expr.has(FloorDiv) and not divisor.expr.is_nonnegative:
        dividend = dividend.sub(dividend.mod(divisor))
    return stock(dividend, divisor)
