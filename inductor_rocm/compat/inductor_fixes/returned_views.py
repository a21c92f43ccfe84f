"""Autograd may not learn that two outputs of a graph share their memory.

AOTAutograd makes a returned view again by replaying its steps. One of a linear layer's steps is
`_unsafe_view`, which hides its source. A write to one output then misses the other's gradient.
torch 2.11 also reads freed memory when it caches that step or a `resize_`, and may crash.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._functorch._aot_autograd import collect_metadata_analysis

from inductor_rocm.compat.inductor_fixes.scope import corrects

_UNSAFE = ("_unsafe_view_ViewMeta", "resize__ViewMeta")


@corrects(collect_metadata_analysis, "ViewMetaSequence")
def _steps(stock: Callable[..., Any], view: Any) -> Any:
    """Without its steps, the view is made from its strides."""
    steps = stock(view)
    return None if any(type(step).__name__ in _UNSAFE for step in steps.sequence) else steps
