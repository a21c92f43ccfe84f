"""Make a graph for the gradients of a part of Dynamo's graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from inductor_rocm.compat.graphs import is_plain_tensor, requires_grad, traced_value


def gradients(nodes: Sequence[Node], sources: Sequence[Node]) -> GraphModule | None:
    """It takes the last node's gradient and the sources, and gives each source's gradient or None.

    There is none if running the nodes again later could give other results.
    """
    values, result = [*map(traced_value, sources)], traced_value(nodes[-1])
    tensors = [x for x in (*values, *map(traced_value, nodes)) if torch.is_tensor(x)]
    if not all(is_plain_tensor(x) and not x.is_inference() and not x._version for x in tensors):
        return None
    if not all(map(_hides_nothing, nodes)) or any(map(_takes_data, nodes[0].graph.nodes)):
        return None
    are_simple = all(isinstance(x, torch.Tensor | torch.SymInt | int) for x in values)
    if not are_simple or has_free_unbacked_symbols([*tensors, *values]):
        return None

    def backward(upstream: torch.Tensor, *given: Any) -> list[torch.Tensor | None]:
        pairs = zip(sources, given, strict=True)
        known = {
            node: x.detach().requires_grad_() if requires_grad(node) else x for node, x in pairs
        }
        learning = [known[node] for node in sources if requires_grad(node)]
        output = _run(nodes, known)
        found = iter(torch.autograd.grad(output, learning, upstream, allow_unused=True))
        return [next(found) if requires_grad(node) else None for node in sources]

    try:
        with (
            result.fake_mode,
            torch.autocast(result.device.type, enabled=False),
            torch.autograd.set_detect_anomaly(False),
            _disable_saved_tensors_hooks_during_tracing(),
        ):
            fresh = (x.detach() if torch.is_tensor(x) else x for x in values)
            traced = make_fx(backward)(result.detach().new_empty(result.shape), *fresh)
    except RuntimeError:  # an op needed autocast's casts, say
        return None
    ops = (node for node in traced.graph.nodes if node.op == "call_function")
    # A batch norm changes its running statistics, though its schema does not say so.
    if any(node.is_impure() or "batch_norm" in str(node.target) for node in ops):
        return None
    traced.graph.eliminate_dead_code()
    traced.recompile()
    return traced


def _hides_nothing(node: Node) -> bool:
    """A view that was made under `no_grad` claims to need a gradient, and passes none on."""
    value = traced_value(node)
    return not (torch.is_tensor(value) and value.requires_grad and value.grad_fn is None)


def _takes_data(node: Node) -> bool:
    """A write to `tensor.data` does not count up the tensor's version."""
    name = getattr(node.target, "__name__", "")
    return name == "_get_data_attr" or (name == "getattr" and "data" in node.args[1:2])


def _run(nodes: Sequence[Node], known: dict[Node, Any]) -> torch.Tensor:
    """Whether autograd and autocast were on for an op shows in what it gave when it was traced."""
    interpreter = Interpreter(nodes[0].graph.owning_module)  # type: ignore[arg-type]
    for node in nodes:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), known.__getitem__)
        traced = traced_value(node)
        is_narrow = torch.is_tensor(traced) and traced.dtype in (torch.float16, torch.bfloat16)
        device = traced.device.type if is_narrow else "cpu"
        with (
            torch.set_grad_enabled(requires_grad(node)),
            torch.autocast(device, traced.dtype if is_narrow else None, is_narrow, False),
        ):
            known[node] = getattr(interpreter, node.op)(node.target, args, kwargs)
        if torch.is_tensor(traced) and known[node].dtype != traced.dtype:
            raise RuntimeError(f"{node} gives another dtype than it did")
    return known[nodes[-1]]
