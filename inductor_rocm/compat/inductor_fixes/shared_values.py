"""Inductor traces a value that is not in memory once for each path that leads to it.

A recurrence such as `a, b = b, a + b` then takes exponential time to compile. So a value with many
paths gets a buffer of its own, which the scheduler is free to fuse away again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._inductor import ir
from torch._inductor.ops_handler import OpCounterCSE, OpCountResult

from inductor_rocm.compat.inductor_fixes.scope import corrects

_MOST_STEPS = 256


class _Counts(OpCountResult):
    steps: int  # the ops that were traced, with those that were traced again


@corrects(OpCounterCSE, "_update_count")
def _count_step(stock: Callable[..., Any], counter: Any, value: Any) -> Any:
    vars(counter)["steps"] = vars(counter).get("steps", 0) + 1
    return stock(counter, value)


@corrects(OpCounterCSE, "getvalue")
def _with_steps(stock: Callable[..., Any], counter: Any) -> _Counts:
    counts = _Counts(*stock(counter))
    counts.steps = vars(counter).get("steps", 0)
    return counts


@corrects(ir.Loops, "has_large_inner_fn")
def _is_large(stock: Callable[..., bool], loops: Any, *args: Any, **kwargs: Any) -> bool:
    return stock(loops, *args, **kwargs) or loops.inner_fn_opcount().steps > _MOST_STEPS
