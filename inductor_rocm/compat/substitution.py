"""Replace an op of the functional graph with the ops of a Python function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.pattern_matcher import fwd_only
from torch.fx import Node


def substitute(node: Node, function: Callable[..., Any], operands: list[Node]) -> None:
    """`node` has several results. `function` gives each that is used, from the `operands`."""
    values = [operand.meta["val"] for operand in operands]
    with values[0].fake_mode, torch._C._DisableAutocast():
        fresh = [value.detach() for value in values]  # one tensor may be given twice
        traced = fwd_only(function, fresh, run_functional_passes=False).graph
    traced.eliminate_dead_code()
    graph = node.graph
    inputs = dict(zip(traced.find_nodes(op="placeholder"), operands, strict=True))
    with graph.inserting_before(node):
        results: Any = graph.graph_copy(traced, inputs)
    for item in list(node.users):
        if item.users:
            item.replace_all_uses_with(results[item.args[1]])
        graph.erase_node(item)
    graph.erase_node(node)
