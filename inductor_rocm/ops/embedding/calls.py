"""Make a model's `F.embedding_bag` calls ours, in Dynamo's graph, before autograd sees them.

Each is replaced where it stands, so in-place ops and changes of grad mode keep their meaning.
"""

from __future__ import annotations

import functools
import inspect
import logging
import operator
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from inductor_rocm.compat import graphs
from inductor_rocm.compat.graphs import traced_value
from inductor_rocm.errors import BuildFailed, HipFallbackWarning, MissingDependency
from inductor_rocm.ops.embedding import custom_ops
from inductor_rocm.ops.embedding.tables import ELEMENT_TYPES, INDEX_TYPES, build_a_sample
from inductor_rocm.tuning.selection import Selector

log = logging.getLogger(__name__)

_SIGNATURE = inspect.signature(F.embedding_bag)
_TENSORS = ("weight", "input", "offsets", "per_sample_weights")


def take_embedding_bags(
    module: GraphModule, selector: Selector, patches: Mapping[str, Any]
) -> None:
    """Change `module` in place. A call that is left to ATen is marked with the reason."""
    why_no_kernel = functools.cache(functools.partial(_why_no_kernel, selector, patches))
    taken = []
    for body in graphs.graph_modules(module):
        nodes = body.graph.find_nodes(op="call_function", target=F.embedding_bag)
        for node in nodes:
            bound = _SIGNATURE.bind(*node.args, **node.kwargs)
            bound.apply_defaults()
            call = {name: traced_value(value) for name, value in bound.arguments.items()}
            unusual = _why_not_our_op(call, traced_value(node))
            reason = unusual or why_no_kernel(call["weight"].device, call["weight"].dtype)
            if reason:
                log.info("an embedding bag is left to ATen: %s", reason)
                graphs.leave_reason(node, reason)
            else:
                taken.append(bound.arguments)
            # Inductor cannot compile all of ATen's sparse gradients, so those are ours in any case.
            if not reason or (not unusual and call["sparse"] and traced_value(node).requires_grad):
                _replace(node, bound.arguments, call)
        if nodes:
            body.recompile()
    graphs.make_lengths_dynamic([each for call in taken for each in _ragged_inputs(call)])


def _why_not_our_op(call: Mapping[str, Any], result: torch.Tensor) -> str | None:
    tensors = [call[name] for name in _TENSORS if call[name] is not None]
    weight, indices, offsets, scales = (call[name] for name in _TENSORS)
    if call["max_norm"] is not None:
        return "max_norm rewrites the rows that it reads"
    if not all(map(graphs.is_plain_tensor, tensors)):
        return "an argument is nested, a tensor subclass, or inside a torch.func transform"
    if any(tensor.device != weight.device for tensor in tensors):
        return "the arguments are on different devices"
    if any(each.dtype not in INDEX_TYPES for each in (indices, offsets) if each is not None):
        return "the indices and offsets are not all int32 or int64"
    if scales is not None and scales.dtype != weight.dtype:
        return "the per-sample weights are not of the table's type"
    if any(isinstance(size, int) and size == 0 for size in result.shape):
        return "the result is empty"
    return None


def _why_no_kernel(
    selector: Selector, patches: Mapping[str, Any], device: torch.device, dtype: torch.dtype
) -> str | None:
    if (runtime := selector.runtime(device)) is None:
        return f"the table is on {device}"
    if dtype not in ELEMENT_TYPES:
        return f"the embedding bag template does not take {dtype}"
    if selector.options.kernels == "triton":
        return "kernels='triton', and the embedding bag template is written in HIP"
    if not graphs.launches_hip(patches):
        return "Inductor's options rule out HIP kernels"
    try:
        build_a_sample(runtime)
    except (BuildFailed, MissingDependency) as error:
        message = f"embedding bags are left to ATen, because {error}"
        warnings.warn(message, HipFallbackWarning, stacklevel=1)
        return str(error).partition(":\n")[0]
    return None


def _replace(node: Node, arguments: Mapping[str, Any], call: Mapping[str, Any]) -> None:
    settings = (
        int(custom_ops.Mode[call["mode"].upper()]),
        _padding(node, arguments),
        bool(call["include_last_offset"]) and call["offsets"] is not None,
        bool(call["scale_grad_by_freq"]),
        bool(call["sparse"]),
    )
    with node.graph.inserting_before(node):
        tensors = (arguments[name] for name in _TENSORS)
        ours = node.graph.call_function(custom_ops.embedding_bag, (*tensors, *settings))
    ours.meta = {**node.meta, "example_value": (traced_value(node), None, None, None)}
    node.target, node.args, node.kwargs = operator.getitem, (ours, 0), {}


def _padding(node: Node, arguments: Mapping[str, Any]) -> Node | int:
    """The graph counts the rows, because a traced value shows later changes of shape in place."""
    if arguments["padding_idx"] is None:
        return custom_ops.NO_PADDING
    graph = node.graph
    with graph.inserting_before(node):
        rows = graph.call_method("size", (arguments["weight"], 0))
        row = graph.call_function(operator.mod, (arguments["padding_idx"], rows))
        return graph.call_function(operator.index, (row,))  # a constant, even if `rows` is not


def _ragged_inputs(arguments: Mapping[str, Any]) -> Iterator[Node]:
    """The graph's inputs whose last axis is the number of indices, which offsets cut into bags."""
    if arguments["offsets"] is None:
        return
    length = str(traced_value(arguments["input"]).size(0))  # comparing symbols would add a guard
    waiting = [arguments[name] for name in ("input", "per_sample_weights") if arguments[name]]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        value = traced_value(node)
        if graphs.is_plain_tensor(value) and value.dim() and str(value.size(-1)) == length:
            if node.op == "placeholder":
                yield node
        elif not isinstance(value, tuple | list):  # as from `unbind`
            continue
        waiting += [source for source in node.all_input_nodes if source not in seen]
        seen.update(node.all_input_nodes)
