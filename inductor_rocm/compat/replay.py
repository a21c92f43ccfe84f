"""Run nodes of Dynamo's graph again on their fake tensors, to see which of ATen's ops they are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_mutation
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from inductor_rocm.compat.graphs import graph_modules, is_plain_tensor, traced_value


def expression(number: int | torch.SymInt) -> sympy.Expr:
    return number.node.expr if isinstance(number, torch.SymInt) else sympy.Integer(int(number))


class Written:
    """The traced values whose memory a graph of Dynamo's may write in place, at any point."""

    def __init__(self, module: GraphModule) -> None:
        self._storages = set()
        for node in (node for body in graph_modules(module) for node in body.graph.nodes):
            # Running a user's Triton kernel does not count up its arguments' versions.
            is_kernel = node.target is triton_kernel_wrapper_mutation
            values = [
                traced_value(each) for each in (node.all_input_nodes if is_kernel else [node])
            ]
            for value in filter(is_plain_tensor, tree_leaves(values)):
                if is_kernel or value.is_inference() or value._version:
                    self._storages.add(StorageWeakRef(value.untyped_storage()))

    def __contains__(self, value: torch.Tensor) -> bool:
        return StorageWeakRef(value.untyped_storage()) in self._storages


def is_repeatable(node: Node) -> bool:
    """Whether running a node again would only repeat some of ATen's ops."""
    is_call = node.op in ("call_function", "call_method")
    makes_symbols = node.meta.get("unbacked_bindings") or has_free_unbacked_symbols(
        traced_value(node)
    )
    return is_call and not makes_symbols and not isinstance(node.target, HigherOrderOperator)


def run(node: Node, value: Callable[[Node], Any]) -> tuple[Any, list[tuple[Any, ...]]]:
    """Return a node's result, and the op, arguments, keywords and result of each call that made it.

    If it fails or writes in place, the result is the traced one, and there are no calls.
    """
    traced = traced_value(node)
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value)
    try:
        function = (
            getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
        )
        with (
            torch.inference_mode(False),
            traced.fake_mode,
            enable_python_dispatcher(),
            _Recording() as recording,
        ):
            result = function(*args, **kwargs)
    except Exception:  # such as for want of a value that Dynamo did not record
        return traced, []
    is_pure = all(
        isinstance(op, OpOverload) and not op._schema.is_mutable for op, *_ in recording.calls
    )
    return (result, recording.calls) if is_pure else (traced, [])


class _Recording(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, ...]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.calls.append((func, args, kwargs or {}, result))
        return result
