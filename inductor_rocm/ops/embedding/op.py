"""The embedding bags' part in a compile, and their lowering."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from inductor_rocm.codegen.inductor.calls import Output, Placed, PlacedLaunch, hip_call
from inductor_rocm.compat import graphs, ir
from inductor_rocm.compat.hooks import Lowering
from inductor_rocm.ops.check import Case, Check, in_hip, randn, sized
from inductor_rocm.ops.embedding import custom_ops, kernel, sparse, tables
from inductor_rocm.ops.embedding.calls import take_embedding_bags
from inductor_rocm.ops.embedding.groups import merge_bags
from inductor_rocm.ops.op import Op
from inductor_rocm.runtime.base import Runtime, RuntimeOf
from inductor_rocm.tuning.selection import Selector
from inductor_rocm.tuning.verify import tolerance

_BACKWARD = custom_ops.dense_gradient, custom_ops.scales_gradient, sparse.sparse_gradient


class EmbeddingBag(Op):
    left_to_aten = {"embedding_bag": "only F.embedding_bag and nn.EmbeddingBag are batched"}  # noqa: RUF012

    def tracing(
        self, module: GraphModule, selector: Selector, inductor_options: Mapping[str, Any]
    ) -> contextlib.AbstractContextManager[object]:
        take_embedding_bags(module, selector, inductor_options)
        return contextlib.nullcontext()

    def prepare(self, module: GraphModule, selector: Selector) -> None:
        for body in graphs.graph_modules(module):
            targets = {node.target for node in body.graph.nodes}
            if targets & {custom_ops.embedding_bag, custom_ops.gradient_to_be_sparse}:
                merge_bags(body.graph)
                if body is module and custom_ops.gradient_to_be_sparse in targets:
                    sparse.make_gradients_sparse(body.graph)
                sparse.leave_gradients_dense(body.graph)
                body.recompile()

    def lowerings(self, selector: Selector) -> Mapping[Any, Lowering]:
        forward = functools.partial(_lower, selector.runtime)
        return {custom_ops.embedding_bags: forward, **dict.fromkeys(_BACKWARD, _backward_by_aten)}

    @staticmethod
    def checks() -> Mapping[str, Check]:
        return {"embedding-bags": in_hip(_three_tables, "embedding_bag.hip.jinja")}


def _backward_by_aten(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    reason = "the embedding bag template covers only the forward pass"
    return ir.library_call(lambda: stock(*args, **kwargs), reason)


def _three_tables(runtime: Runtime) -> Case:
    rows, bags, count = sized(runtime, (50_000, 2048, 40_960), (50, 9, 40))
    tables = randn(rows, 128), randn(rows, 64), randn(rows, 20)
    offsets = torch.randint(count, (bags,)).sort().values
    offsets[0] = 0

    def pool(indices: torch.Tensor, offsets: torch.Tensor, *tables: torch.Tensor) -> list[Any]:
        pairs = zip(tables, ("sum", "mean", "max"), strict=True)
        return [F.embedding_bag(indices, table, offsets, mode=mode) for table, mode in pairs]

    inputs = [torch.randint(rows, (count,)), offsets, *tables]
    return Case(pool, inputs, tolerance("fp16", count // bags))


def _lower(runtime_of: RuntimeOf, _stock: object, *columns: Sequence[Any]) -> list[ir.Node]:
    """Lower a graph's merged embedding bags to our template."""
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
