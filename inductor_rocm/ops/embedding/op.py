"""The embedding bags' part in a compile."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule

from inductor_rocm.compat import graphs, ir
from inductor_rocm.compat.hooks import Lowering
from inductor_rocm.ops.check import Case, Check, in_hip, randn, sized
from inductor_rocm.ops.embedding import custom_ops, lowering, sparse
from inductor_rocm.ops.embedding.calls import take_embedding_bags
from inductor_rocm.ops.embedding.groups import merge_bags
from inductor_rocm.ops.op import Op
from inductor_rocm.runtime.base import Runtime
from inductor_rocm.tuning.selection import Selector
from inductor_rocm.tuning.verify import tolerance

_BACKWARD = custom_ops.dense_gradient, custom_ops.scales_gradient, sparse.sparse_gradient


class EmbeddingBag(Op):
    left_to_aten = {"embedding_bag": "only F.embedding_bag and nn.EmbeddingBag are batched"}  # noqa: RUF012

    def tracing(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        selector: Selector,
        inductor_options: Mapping[str, Any],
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
        forward = functools.partial(lowering.lower, selector.runtime)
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
