"""Inductor traces a value that is not in memory once for each path that leads to it.

A recurrence such as `a, b = b, a + b` then takes exponential time to compile. So a value with many
paths gets a buffer of its own, which the scheduler is free to fuse away again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from unittest import mock

from torch._inductor import ir
from torch._inductor.ops_handler import OpCounterCSE
from torch._inductor.virtualized import V

from inductor_rocm.compat.inductor_fixes.scope import corrects

_MOST_STEPS = 256
_FEWEST_OPS = 8  # fewer distinct ops cannot take so many steps


class _StepCounter(OpCounterCSE):
    steps = 0

    def _update_count(self, value: Any) -> Any:
        self.steps += 1
        return super()._update_count(value)


@corrects(ir.Loops, "has_large_inner_fn")
def _is_large(stock: Callable[..., bool], loops: Any, *args: Any, **kwargs: Any) -> bool:
    is_large = stock(loops, *args, **kwargs)
    if is_large or loops.inner_fn_opcount().num_ops < _FEWEST_OPS:
        return is_large
    counter = _StepCounter(V.MockHandler())
    with V.set_ops_handler(counter), mock.patch.object(ir.FlexibleLayout, "allow_indexing", True):
        loops.inner_fn(*loops.inner_fn_args())
    return counter.steps > _MOST_STEPS
