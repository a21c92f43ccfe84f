"""Autograd may not learn that two outputs of a graph share their memory.

AOTAutograd makes a returned view again by replaying its steps. One of a linear layer's steps is
`_unsafe_view`, which hides its source. A write to one output then misses the other's gradient.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from torch._functorch._aot_autograd import runtime_wrappers

from inductor_rocm.compat.inductor_fixes.scope import corrects


@corrects(runtime_wrappers, "make_output_handler")
def _handler(stock: Callable[..., Any], output: Any, *args: Any, **kwargs: Any) -> Any:
    """Without its steps, the view is made from its strides."""
    steps = output.view_meta_sequence.sequence if output.view_meta_sequence else ()
    if any("_unsafe_view" in type(step).__name__ for step in steps):
        output = dataclasses.replace(output, view_meta_sequence=None)
    return stock(output, *args, **kwargs)
