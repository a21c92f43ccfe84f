"""Make a graph of `torch.export` look to our passes as one of Dynamo's does."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_mutation
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from inductor_rocm.compat.graphs import all_nodes, traced_value
from inductor_rocm.compat.settings import is_packaging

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
_LITERALS = ("_tensor_constant", "lifted_tensor")  # the names of tensors that the code spells out


@contextlib.contextmanager
def state_as_parameters(graph: Graph) -> Iterator[None]:
    """Keep a pass from taking a buffer for a constant, and building its values into a kernel.

    AOTInductor's graph has the model's state as attributes, which a package's user may replace.
    """
    with contextlib.ExitStack() as stack:
        for node in graph.find_nodes(op="get_attr") if is_packaging() else ():
            path, _, name = str(node.target).rpartition(".")
            assert graph.owning_module is not None
            owner = graph.owning_module.get_submodule(path)
            value = getattr(owner, name)
            if type(value) is torch.Tensor and not name.startswith(_LITERALS):
                with unset_fake_temporarily():
                    frozen = torch.nn.Parameter(value, requires_grad=False)
                stack.enter_context(mock.patch.dict(vars(owner), {name: frozen}))
        yield


def spell_as_dynamo(module: GraphModule) -> None:
    """Respell its attention calls in place, from ATen's ops to those that a model would call.

    Its traced values may have been saved and loaded, and then no longer show which of them share
    memory. So a call keeps its spelling wherever a write could matter.
    """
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
