"""Lower a graph's merged embedding bags to our template."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from inductor_rocm.codegen.inductor.calls import Output, Placed, PlacedLaunch, hip_call
from inductor_rocm.compat import ir
from inductor_rocm.ops.embedding import custom_ops, kernel, tables
from inductor_rocm.runtime.base import RuntimeOf


def lower(runtime_of: RuntimeOf, _stock: object, *columns: Sequence[Any]) -> list[ir.Node]:
    bags = list(custom_ops.bags_of(columns))
    inputs = [ir.in_memory(each) for bag in bags for each in bag.tensors if each is not None]
    runtime = runtime_of(inputs[0].get_device())
    assert runtime is not None

    def write(placed: Sequence[Placed], results: Sequence[Placed]) -> list[PlacedLaunch]:
        next_input, next_result, described = iter(placed), iter(results), []
        for bag in bags:
            tensors = [None if each is None else next(next_input) for each in bag.tensors]
            outputs = list(itertools.islice(next_result, 4 if bag.saves else 1))
            in_memory = custom_ops.Bag._make([*tensors, *bag[len(tensors) :]])
            described.append(tables.describe(in_memory, outputs, runtime))
        return kernel.launches(described)

    node = ir.current_fx_node()
    apart = {reader.args[1] for reader in node.users if _needs_its_own_memory(reader)}
    outputs = [
        Output(value, is_contiguous=index in apart or not value.is_floating_point())
        for index, value in enumerate(node.meta["val"])
    ]
    return hip_call(inputs, outputs, write, runtime)


def _needs_its_own_memory(result: Node) -> bool:
    """As a part of a `cat`, it would see any update of the whole, and the whole any of its own."""
    return len(result.users) > 1 and _may_be_updated(result)


def _may_be_updated(node: Node) -> bool:
    """Inductor brings updates in place back into the functional graph before it lowers that."""
    waiting, seen = [node], {node}
    while waiting:
        users = {user for user in waiting.pop().users if user.op == "call_function"} - seen
        if any(map(ir.may_write, users)):
            return True
        seen |= users
        waiting += filter(_may_share_memory, users)
    return False


def _may_share_memory(node: Node) -> bool:
    is_view = getattr(node.target, "is_view", False)
    return is_view or node.target in (torch.ops.aten.cat.default, operator.getitem)
