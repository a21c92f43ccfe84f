"""Run nodes of Dynamo's graph again on their fake tensors, to see which of ATen's ops they are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_mutation
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from inductor_rocm.compat.graphs import all_nodes, is_plain_tensor, traced_value


def expression(number: int | torch.SymInt) -> sympy.Expr:
    return number.node.expr if isinstance(number, torch.SymInt) else sympy.Integer(int(number))


class Written:
    """The traced values whose memory a graph of Dynamo's may write in place, at any point."""

    def __init__(self, module: GraphModule) -> None:
        self._storages: set[StorageWeakRef] = set()
        for node in all_nodes(module):
            for value in _tensors([node]):
                if value.is_inference() or value._version:
                    self._storages.add(_storage(value))
            if _may_write_unseen(node):
                self._storages.update(map(_storage, _tensors(node.all_input_nodes)))

    def __contains__(self, value: torch.Tensor) -> bool:
        return _storage(value) in self._storages


def share_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    return _storage(one) == _storage(other)


def reshapes_in_place(module: GraphModule) -> bool:
    """After an op such as `t_`, a traced value no longer shows what its earlier users saw."""
    return any(torch.Tag.inplace_view in op.tags for node in all_nodes(module) for op in _ops(node))


def _may_write_unseen(node: Node) -> bool:
    """A method counts up the version of what it writes. Some functions, and kernels, do not."""
    if node.target is triton_kernel_wrapper_mutation:
        return True
    arguments = (each for op in _ops(node) for each in op._schema.arguments)
    return node.op == "call_function" and any(
        each.is_write and (not each.kwarg_only or each.name in node.kwargs) for each in arguments
    )


def _ops(node: Node) -> list[OpOverload]:
    """The ops that a node may stand for."""
    op: Any = node.target
    if isinstance(op, OpOverload):
        return [op]
    if node.op in ("call_function", "call_method") and not isinstance(op, OpOverloadPacket):
        op = getattr(torch.ops.aten, getattr(op, "__name__", str(op)), None)
    return (
        [getattr(op, name) for name in op.overloads()] if isinstance(op, OpOverloadPacket) else []
    )


def _tensors(nodes: Sequence[Node]) -> list[torch.Tensor]:
    return [*filter(is_plain_tensor, tree_leaves([traced_value(node) for node in nodes]))]


def _storage(value: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(value.untyped_storage())


def is_repeatable(node: Node) -> bool:
    """Whether running a node again would only repeat some of ATen's ops."""
    is_call = node.op in ("call_function", "call_method")
    value = traced_value(node)
    makes_symbols = node.meta.get("unbacked_bindings") or has_free_unbacked_symbols(value)
    return is_call and not makes_symbols and not isinstance(node.target, HigherOrderOperator)


def run(node: Node, value: Callable[[Node], Any]) -> tuple[Any, list[tuple[Any, ...]]]:
    """Return a node's result, and the op, arguments, keywords and result of each call that made it.

    If it fails or writes in place, the result is the traced one, and there are no calls.
    """
    traced, target = traced_value(node), node.target
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value)
    try:
        function = getattr(torch.Tensor, target) if isinstance(target, str) else target
        with (
            torch.inference_mode(False),
            traced.fake_mode,
            enable_python_dispatcher(),
            Recording() as recording,
        ):
            result = function(*args, **kwargs)
    except Exception:  # such as for want of a value that Dynamo did not record
        return traced, []
    is_pure = all(
        isinstance(op, OpOverload) and not op._schema.is_mutable for op, *_ in recording.calls
    )
    return (result, recording.calls) if is_pure else (traced, [])


class Recording(TorchDispatchMode):
    """Notes the op, the arguments, the keywords and the result of each call."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, ...]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.calls.append((func, args, kwargs or {}, result))
        return result
