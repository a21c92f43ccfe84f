"""The ops that compute one operand of a matmul, with their sizes as plain numbers."""

from __future__ import annotations

import math
import operator
from collections.abc import Container, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from inductor_rocm.compat import joint_graph
from inductor_rocm.ops.gemm.packed.reading.values import raw

aten = torch.ops.aten

_MOST_OPS = 400
_MOST_CONSTANTS = 2**18  # elements; more than the longest axis of any weight
_HEAVY = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution, aten._scaled_mm)
_UNSET = (aten.empty, aten.empty_strided, aten.empty_permuted)


class Subgraph:
    """It ends at the graph's inputs, and at ops that no dequantisation is made of."""

    def __init__(self, result: Node, ends: Container[Node] = ()) -> None:
        """It also ends at `ends`, which then count as stored tensors."""
        self.result = result
        self.nodes, self.ops = [result], set[Node]()
        seen = {result}
        for node in self.nodes:  # the list grows, in an order that equal layers share
            if len(self.ops) < _MOST_OPS and node not in ends and _is_light(node):
                self.ops.add(node)
                self.nodes += (new := [x for x in node.all_input_nodes if x not in seen])
                seen.update(new)
        self._constants: dict[Node, Any] = {}

    @property
    def sources(self) -> list[Node]:
        return [node for node in self.nodes if node not in self.ops and self.is_tensor(node)]

    @property
    def reads_only_inputs(self) -> bool:
        return all(node.op != "call_function" for node in self.sources)

    @property
    def looks_packed(self) -> bool:
        """Whether it makes a large matrix of floats out of integers or fp8.

        One int64 for each row or column is an index, such as a token's.
        """
        shape = self.shape(self.result)
        count = math.prod(shape)
        kinds = ((node.meta["val"].dtype, math.prod(self.shape(node))) for node in self.sources)
        return any(
            (dtype.itemsize == 1 or not dtype.is_floating_point) and 8 * n * dtype.itemsize >= count
            for dtype, n in kinds
            if dtype != torch.bool and not (dtype == torch.int64 and n in shape[-2:])
        ) or any(node.target is aten.view.dtype for node in self.ops)

    @property
    def symbols(self) -> list[torch.SymInt]:
        """The sizes, strides and numbers in it that may change between calls."""
        found: list[Any] = []
        for traced in tree_leaves([node.meta.get("val") for node in self.nodes]):
            found += [*traced.shape, *traced.stride()] if torch.is_tensor(traced) else [traced]
        return [each for each in found if joint_graph.is_symbol(each)]

    @staticmethod
    def is_tensor(node: Node) -> bool:
        return torch.is_tensor(node.meta.get("val"))

    @staticmethod
    def shape(node: Node) -> list[int]:
        return [*map(joint_graph.example, node.meta["val"].shape)]

    @classmethod
    def strides(cls, node: Node) -> list[int]:
        """Those that the kernel will see. A tensor that is computed for it is made contiguous."""
        if node.op == "placeholder":
            return [*map(joint_graph.example, node.meta["val"].stride())]
        shape = cls.shape(node)
        return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]

    @staticmethod
    def arguments(node: Node) -> tuple[Sequence[Any], dict[str, Any]]:
        """With each size as a number."""

        def argument(source: Node) -> Any:
            traced = source.meta.get("val")
            return joint_graph.example(traced) if isinstance(traced, int | torch.SymInt) else source

        return torch.fx.map_arg((node.args, node.kwargs), argument)

    def constant(self, node: Node) -> Any:
        """Compute a node on the CPU, if it is small and depends on no input. Otherwise None."""
        if node not in self._constants:
            self._constants[node] = self._computed(node)
        return self._constants[node]

    def _computed(self, node: Node) -> Any:
        if node.op == "get_attr":
            value = operator.attrgetter(str(node.target))(node.graph.owning_module)
            is_known = type(value) is Tensor and not (value.is_meta or value.is_complex())
            return value.cpu() if is_known and value.numel() <= _MOST_CONSTANTS else None
        is_large = self.is_tensor(node) and math.prod(self.shape(node)) > _MOST_CONSTANTS
        if node not in self.ops or is_large or getattr(node.target, "overloadpacket", 0) in _UNSET:
            return None
        args, kwargs = self.arguments(node)
        if any(
            isinstance(x, Node) and self.constant(x) is None for x in tree_leaves((args, kwargs))
        ):
            return None
        args, kwargs = map_aggregate((args, kwargs), self._on_the_cpu)
        try:
            return node.target(*args, **kwargs)  # type: ignore[operator]
        except (RuntimeError, IndexError):  # the compiled graph will report it, if it is a fault
            return None

    def _on_the_cpu(self, argument: Any) -> Any:
        if isinstance(argument, torch.device):
            return torch.device("cpu")
        return self.constant(argument) if isinstance(argument, Node) else argument

    def fingerprint(self) -> Hashable:
        """Equal for two layers that differ only in which inputs they read."""
        numbers = {node: f"%{number}" for number, node in enumerate(self.nodes)}

        def describe(node: Node) -> Hashable:
            traced = node.meta.get("val")
            what: Hashable
            if node in self.ops:
                what = (
                    node.target,
                    repr(torch.fx.map_arg(self.arguments(node), numbers.__getitem__)),
                )
            else:
                known = self.constant(node)
                what = node.op, known is not None and raw(known).numpy().tobytes()
            if not torch.is_tensor(traced):
                return what
            return what, traced.dtype, traced.device, *self.shape(node), *self.strides(node)

        return tuple(map(describe, self.nodes))


def _is_light(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_light(node.args[0])  # type: ignore[arg-type]
    target: Any = node.target
    if getattr(target, "namespace", None) not in ("aten", "prims") or joint_graph.works_in_place(
        node
    ):
        return False
    is_random = torch.Tag.nondeterministic_seeded in target.tags
    results = [each for each in tree_leaves(node.meta.get("val")) if torch.is_tensor(each)]
    is_real = results and not any(each.is_complex() for each in results)
    return bool(is_real) and not (is_random or target.overloadpacket in _HEAVY)
