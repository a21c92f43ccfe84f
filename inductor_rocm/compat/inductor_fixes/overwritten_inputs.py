"""The backward pass may recompute a value from an input that the forward pass has since changed.

So `y = x * (steps + 1); steps += 1` gives `x` the gradient of the next step.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import compile_fx
from torch.fx import GraphModule

from inductor_rocm.compat import joint_graph
from inductor_rocm.compat.inductor_fixes.scope import corrects


@corrects(compile_fx, "min_cut_rematerialization_partition")
def _partition(stock: Callable[..., Any], module: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Save what is computed from such an input, wherever the backward pass needs it."""
    nodes = module.graph.nodes
    overwritten = set(filter(joint_graph.is_written, module.graph.find_nodes(op="placeholder")))
    needed = set()
    for node in reversed(nodes) if overwritten else ():
        if joint_graph.is_backward(node) or node in needed:
            needed.update(node.all_input_nodes)
    for node in nodes if overwritten else ():
        if overwritten.isdisjoint(node.all_input_nodes) or joint_graph.is_backward(node):
            continue
        if joint_graph.is_view(node):
            overwritten.add(node)
        elif node in needed and not isinstance(node.meta.get("val"), torch.SymInt):
            joint_graph.never_recompute(node)
    return stock(module, *args, **kwargs)
