"""Spell the attention calls of an exported graph as Dynamo would, so that our passes know them.

`torch.export` records ATen's ops where Dynamo records the model's own calls. Its traced values may
also have been saved and loaded, and then no longer show which of them share memory. So a call keeps
its spelling wherever a write could matter.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_mutation
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from inductor_rocm.compat.graphs import all_nodes, traced_value

aten = torch.ops.aten

# The steps by which a model repeats its KV heads. Each op takes its method's arguments.
_METHODS = {
    aten.contiguous.default: "contiguous",
    aten.expand.default: "expand",
    aten.flatten.using_ints: "flatten",
    aten.repeat_interleave.self_int: "repeat_interleave",
    aten.reshape.default: "reshape",
    aten.transpose.int: "transpose",
}


def spell_as_dynamo(module: GraphModule) -> None:
    """Change `module` in place."""
    graph = module.graph
    calls = graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default)
    writes = [node for node in all_nodes(module) if _writes(node)]
    if not calls or any(node.graph is not graph or _may_write_a_mask(node) for node in writes):
        return
    for call in calls:
        call.target = F.scaled_dot_product_attention
        earlier = [node for node in writes if node < call]
        step: Any
        for step in call.args[1:3]:
            while step.target in _METHODS and all(node < step for node in earlier):
                step.op, step.target = "call_method", _METHODS[step.target]
                step = step.args[0]
    module.graph = copy.deepcopy(graph)  # which files each node under its new target


def _writes(node: Node) -> bool:
    is_mutable = isinstance(node.target, OpOverload) and node.target._schema.is_mutable
    return is_mutable or node.target is triton_kernel_wrapper_mutation


def _may_write_a_mask(node: Node) -> bool:
    """A KV cache is written through an op's first argument, and holds floats."""
    if not isinstance(node.target, OpOverload):
        return True
    written = [each.name for each in node.target._schema.arguments if each.is_write]
    values = tree_leaves(traced_value(node.args[0])) if written == ["self"] else [None]
    return not all(torch.is_tensor(each) and each.is_floating_point() for each in values)
