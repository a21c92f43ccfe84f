"""Keep the bounds of an integer whole in Inductor's range analysis.

It bounds a truncating division, and any op that it does not know, by floats. A later floor division
of that value, or its use as an index, then stops the compile.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._inductor.bounds import ValueRangeAnalysis
from torch.utils._sympy.value_ranges import ValueRanges

from inductor_rocm.compat.inductor_fixes.scope import corrects


@corrects(ValueRangeAnalysis, "truncdiv", staticmethod)
def _quotient(stock: Callable[..., Any], a: Any, b: Any) -> ValueRanges[Any]:
    """Truncating gives the floor, or one more for a negative quotient."""
    a, b = ValueRanges.wrap(a), ValueRanges.wrap(b)
    if not (a.is_int and b.is_int):
        return ValueRanges.unknown_int()
    floor = ValueRangeAnalysis.floordiv(a, b)
    return ValueRanges(floor.lower, floor.upper + 1 if floor.upper < 0 else floor.upper)


@corrects(ValueRangeAnalysis, "_default")
def _unknown(stock: Callable[..., Any], analysis: Any, name: str, args: Any, kwargs: Any) -> Any:
    if name == "remainder":
        is_integer = all(ValueRanges.wrap(arg).is_int for arg in args)
    else:
        is_integer = name == "to_dtype_bitcast" and not args[1].is_floating_point
    return ValueRanges.unknown_int() if is_integer else stock(analysis, name, args, kwargs)
