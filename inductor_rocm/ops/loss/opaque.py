"""Given `options`, `F.linear_cross_entropy` is an op that runs eagerly. We make it plain again."""

from __future__ import annotations

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule

from inductor_rocm.compat import graphs, joint_graph, settings, tape
from inductor_rocm.compat.joint_graph import Circumstances
from inductor_rocm.ops.loss.plan import plan
from inductor_rocm.runtime.base import RuntimeOf

_REDUCED = "torch_nn._linear_cross_entropy_batch_chunked.default"
_BY_ROW = "torch_nn._linear_cross_entropy_batch_chunked_no_reduction.default"


def spell_out(module: GraphModule, runtime_of: RuntimeOf, circumstances: Circumstances) -> None:
    """Only where we will compute it in chunks too, since the user has asked for less memory."""
    calls = [node for node in module.graph.nodes if str(node.target) in (_REDUCED, _BY_ROW)]
    if not calls or settings.leaves_ops_to_aten() or not tape.may_record(graphs.all_nodes(module)):
        return
    for node in calls:
        args: Any = node.args
        is_reduced = str(node.target) == _REDUCED
        results = [user for user in node.users if user.users] if is_reduced else [node]
        is_loss = all(x is node or (x.target, x.args[1]) == (operator.getitem, 0) for x in results)
        if is_loss and _will_be_chunked(args, runtime_of, circumstances):
            for each in results:
                graphs.retarget(each, linear_cross_entropy)
                each.args = (*args[:5], *(args[5:7] if is_reduced else ("none", args[5])))
            for each in [*node.users, node] if is_reduced else ():
                module.graph.erase_node(each)
    module.recompile()


def _will_be_chunked(args: Any, runtime_of: RuntimeOf, circumstances: Circumstances) -> bool:
    x, weight, labels, *others = map(graphs.traced_value, args[:5])
    tensors = [x, weight, labels, *(each for each in others if each is not None)]
    runtime = runtime_of(x.device)
    if not (runtime and runtime.has_triton and all(map(graphs.is_plain_tensor, tensors))):
        return False
    classes, hidden = map(joint_graph.example, weight.shape)
    if labels.is_floating_point() or x.dtype == torch.float64 or not (classes and hidden):
        return False
    sum_bytes = 4 * classes * hidden * weight.requires_grad
    return plan(x.shape[0], classes * x.itemsize, sum_bytes, circumstances) is not None


def linear_cross_entropy(
    x: torch.Tensor,
    weight: torch.Tensor,
    labels: torch.Tensor,
    bias: torch.Tensor | None,
    class_weights: torch.Tensor | None,
    reduction: str,
    ignore_index: int,
) -> torch.Tensor:
    with torch._C._DisableAutocast():
        logits = F.linear(x, weight, bias)
        named: Any = {"reduction": reduction, "ignore_index": ignore_index}
        return F.cross_entropy(logits, labels, class_weights, **named)
