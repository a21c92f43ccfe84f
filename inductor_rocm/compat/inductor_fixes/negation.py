"""Triton 3.6 computes `-x` as `0 - x`, which makes 0.0 of 0.0, and so gets `1 / -x` wrong."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._inductor.codegen.triton import TritonOverrides

from inductor_rocm.compat.inductor_fixes.scope import corrects


@corrects(TritonOverrides, "neg", staticmethod)
def _negated(stock: Callable[[Any], str], x: Any) -> str:
    """The compiler makes a negation of this again."""
    is_float = getattr(getattr(x, "dtype", None), "is_floating_point", False)
    return f"{x} * -1.0" if is_float else stock(x)
