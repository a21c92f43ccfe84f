"""Logits that a graph returns beside its loss, as a transformers model's does.

Autograd gives a compiled graph a gradient for each output, and for one that nobody used, zeros of
its size. So the graph returns the logits detached, along with the head's input. A small node of
autograd's then ties them to that input and the weights, and runs only if they do get a gradient.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from inductor_rocm.compat import graphs, joint_graph, replay
from inductor_rocm.compat.graphs import traced_value
from inductor_rocm.compat.tape import name_of
from inductor_rocm.ops.loss import plan

_MATMULS = ("linear", "matmul", "mm", "addmm", "bmm", "einsum")


class Returned(NamedTuple):
    place: int  # among the graph's outputs
    sources: Sequence[Node]  # what the logits are computed from
    gradients: GraphModule  # from the logits' gradient and the sources, to those of the sources


def find(module: GraphModule, losses: Sequence[Node]) -> Returned | None:
    outputs: Any = module.graph.output_node().args[0]
    if not graphs.may_add_outputs(module) or not isinstance(outputs, tuple | list):
        return None
    behind_a_loss = _ancestors(losses, lambda _: True)
    for place, node in enumerate(outputs):
        if _is_large(node) and _is_alone(node, outputs) and (head := _head(node, behind_a_loss)):
            inputs = (source for each in head for source in each.all_input_nodes)
            sources = [each for each in dict.fromkeys(inputs) if each not in head]
            if gradients := replay.gradients(head, sources):
                return Returned(place, sources, gradients)
    return None


def _is_large(node: Any) -> bool:
    value = traced_value(node)
    if not (graphs.is_plain_tensor(value) and value.requires_grad and value.dim() > 1):
        return False
    return math.prod(map(joint_graph.example, value.shape)) * value.itemsize >= plan.LEAST_SAVING


def _is_alone(logits: Node, outputs: Sequence[Any]) -> bool:
    """Whether no other output has their memory and a gradient, which a write would change."""
    memory = traced_value(logits).untyped_storage()
    values = filter(graphs.is_plain_tensor, map(traced_value, outputs))
    return sum(x.requires_grad and x.untyped_storage() is memory for x in values) == 1


def _ancestors(nodes: Sequence[Node], is_wanted: Callable[[Node], bool]) -> set[Node]:
    """With the nodes themselves, and only through those that are wanted."""
    pending = [node for node in nodes if node.op.startswith("call") and is_wanted(node)]
    found = set(pending)
    for node in pending:  # the list grows
        inputs = (x for x in node.all_input_nodes if x.op.startswith("call") and x not in found)
        pending += (new := [*filter(is_wanted, inputs)])
        found.update(new)
    return found


def _head(logits: Node, behind_a_loss: set[Node]) -> list[Node] | None:
    """The ops that have an axis of classes, and those that dequantise the weights, in order."""
    classes = str(traced_value(logits).shape[-1])

    def has_classes(node: Node) -> bool:
        return classes in map(str, getattr(traced_value(node), "shape", ()))

    head = _ancestors([logits], has_classes)
    head |= _ancestors([node for node in head if not graphs.requires_grad(node)], lambda _: True)
    matmuls = [node for node in head if name_of(node) in _MATMULS]
    return sorted(head) if len(matmuls) == 1 and matmuls[0] in behind_a_loss else None


@contextlib.contextmanager
def detached(module: GraphModule, returned: Returned) -> Iterator[None]:
    """The graph is put back afterwards, since DDP runs it again to learn what it returns."""
    output = module.graph.output_node()
    given: Any = output.args[0]
    outputs, logits = [*given], given[returned.place]
    with module.graph.inserting_before(output):
        outputs[returned.place] = module.graph.call_method("detach", (logits,))
    outputs[returned.place].meta["example_value"] = traced_value(logits).detach()
    output.args = ((*outputs, *(each for each in returned.sources if each.op != "placeholder")),)
    module.recompile()
    try:
        yield
    finally:
        outputs = [*output.args[0][: len(outputs)]]
        outputs[returned.place] = outputs[returned.place].args[0]
        output.args = (tuple(outputs),)
        module.recompile()


def reattaching(
    compiled: Callable[..., Any], module: GraphModule, returned: Returned, backend: Any
) -> Callable[..., Any]:
    """Wrap a graph that was compiled while `detached`."""
    inputs = {node: at for at, node in enumerate(module.graph.find_nodes(op="placeholder"))}
    places = [inputs.get(each) for each in returned.sources]
    place, count = returned.place, len(module.graph.output_node().args[0])  # type: ignore[arg-type]
    _, *given = returned.gradients.graph.find_nodes(op="placeholder")
    gradients = _Gradients(
        torch.compile(returned.gradients, backend=backend), [*map(_is_read, given)]
    )

    def run(*args: Any) -> list[Any]:
        outputs = [*compiled(*args)]
        added = iter(outputs[count:])
        sources = (next(added) if at is None else args[at] for at in places)
        with torch.enable_grad():  # the graph may have switched it on, or off at its end
            outputs[place] = _Reattach.apply(gradients, outputs[place].detach, *sources)
        return outputs[:count]

    return functools.wraps(compiled, updated=())(run)


def _is_read(source: Node) -> bool:
    return any(
        _is_read(user) if joint_graph.is_view(user) else "sym_" not in str(user.target)
        for user in source.users
    )


class _Gradients(NamedTuple):
    compute: Callable[..., Any]
    reads: Sequence[bool]  # for each source, whether its elements matter


class _Reattach(torch.autograd.Function):
    """It gets the logits from a function, since an input could not later be changed in place."""

    @staticmethod
    def forward(
        ctx: Any, gradients: _Gradients, logits: Callable[[], Tensor], *sources: Any
    ) -> Tensor:
        pairs = [*zip(sources, gradients.reads, strict=True)]
        ctx.save_for_backward(
            *(x if torch.is_tensor(x) and is_read else None for x, is_read in pairs)
        )
        # The others may change in the meantime, as they may in eager PyTorch.
        ctx.others = [
            x if not torch.is_tensor(x) else None if is_read else torch.empty_like(x, device="meta")
            for x, is_read in pairs
        ]
        ctx.compute = gradients.compute
        ctx.set_materialize_grads(False)
        return logits()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return (None,) * len(ctx.needs_input_grad)
        others = (
            torch.empty_like(x, device=upstream.device) if torch.is_tensor(x) else x
            for x in ctx.others
        )
        pairs = zip(ctx.saved_tensors, others, strict=True)
        sources = (other if saved is None else saved.detach() for saved, other in pairs)
        with torch.autocast(upstream.device.type, enabled=False):
            return None, None, *ctx.compute(upstream.contiguous(), *sources)
