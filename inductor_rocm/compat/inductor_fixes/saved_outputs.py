"""The backward pass may recompute a value from an output, which the caller is free to change.

So `loss, logits = model(x); logits /= 2; loss.backward()` gives the gradient of other logits.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import compile_fx
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from inductor_rocm.compat import joint_graph
from inductor_rocm.compat.inductor_fixes.scope import corrects


@corrects(compile_fx, "partition_fn")
def _partition(
    stock: Callable[..., Any], joint: GraphModule, *args: Any, num_fwd_outputs: int, **kwargs: Any
) -> Any:
    """Save a copy of such an output. What eager saves too, nobody may change."""
    saved_by_eager = {
        _base(each)
        for node in filter(_reads_saved_tensors, joint.graph.nodes)
        for each in filter(_is_tensor, node.all_input_nodes)
    }
    # Inductor's passes drop copies, after which a saved copy of an output looks like the output.
    may_change = [
        _is_tensor(each) and _base(each) not in saved_by_eager
        for each in tree_leaves(joint.graph.output_node().args)
    ]
    forward, backward = stock(joint, *args, num_fwd_outputs=num_fwd_outputs, **kwargs)
    output = forward.graph.output_node()
    returned, saved = output.args[0][:num_fwd_outputs], output.args[0][num_fwd_outputs:]
    bases = map(_base, filter(_is_tensor, itertools.compress(returned, may_change)))
    exposed = {each for each in bases if each.op != "placeholder"}
    if copied := [each for each in saved if _is_tensor(each) and _base(each) in exposed]:
        with forward.graph.inserting_before(output):
            copies = {each: _copy(each) for each in copied}
        output.args = (type(output.args[0])([*returned, *(copies.get(x, x) for x in saved)]),)
        forward.recompile()
    return forward, backward


def _reads_saved_tensors(node: Node) -> bool:
    is_checkpointed = "ac_graph_id" in node.meta
    return (joint_graph.is_backward(node) or is_checkpointed) and "sym_" not in str(node.target)


def _is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), torch.Tensor)


def _base(node: Node) -> Node:
    while joint_graph.is_view(node):
        source = node.all_input_nodes[0]
        if not (
            _is_tensor(source) or joint_graph.is_view(source)
        ):  # one of an op's several results
            break
        node = source
    return node


def _copy(node: Node) -> Node:
    copy = node.graph.call_function(torch.ops.aten.clone.default, (node,))
    with (value := node.meta["val"]).fake_mode:
        copy.meta["val"] = value.clone()
    return copy
