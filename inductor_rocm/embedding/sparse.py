"""Sparse gradients of tables.

Neither AOTAutograd nor Inductor can add two sparse tensors, as a table with two uses needs. So each
gradient is traced as a dense one. Where a sum of them leaves the backward graph, it is made sparse.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from inductor_rocm.embedding import ops

aten = torch.ops.aten


@torch.library.custom_op(
    "inductor_rocm::embedding_bag_sparse_backward",
    mutates_args=(),
    tags=[torch.Tag.cudagraph_unsafe],
)
def _sparse_gradient(
    gradient: Tensor,
    indices: Tensor,
    owners: Tensor,
    sizes: Tensor,
    rows: int,
    scale_grad_by_freq: bool,
    mode: int,
    scales: Tensor | None,
    padding: int,
    earlier: Tensor | None,
) -> Tensor:
    # The result keeps the indices, whose memory the graph may use again. No offsets are read.
    tensors = gradient, indices.clone(), sizes, owners, sizes
    settings = rows, scale_grad_by_freq, mode, scales, padding
    result = aten._embedding_bag_sparse_backward(*tensors, *settings)
    return result if earlier is None else earlier + result


@_sparse_gradient.register_fake
def _trace(
    gradient: Tensor, indices: Tensor, owners: Tensor, sizes: Tensor, rows: int, *_: Any
) -> Tensor:
    size = [rows, gradient.size(1)]
    entries = indices.new_empty(1, 0, dtype=torch.int64), gradient.new_empty(0, size[1])
    where = {"dtype": gradient.dtype, "layout": torch.sparse_coo, "device": gradient.device}
    return aten._sparse_coo_tensor_with_dims_and_tensors(1, 1, size, *entries, **where)


sparse_gradient = torch.ops.inductor_rocm.embedding_bag_sparse_backward.default


def make_gradients_sparse(graph: Graph) -> None:
    """One that is added to a dense gradient, or that goes on into other ops, stays dense."""
    if not graph.find_nodes(op="call_function", target=ops.gradient_to_be_sparse):
        return
    output = graph.output_node()
    for result in output.all_input_nodes:
        total = None
        for term in _terms(result):
            arguments = *term.args[:4], *term.args[5:], total
            with graph.inserting_before(result):
                total = graph.call_function(sparse_gradient, arguments)
            with result.meta["val"].fake_mode:
                values = torch.fx.map_arg(arguments, lambda node: node.meta["val"])
                total.meta["val"] = sparse_gradient(*values)
        if total is not None:
            output.replace_input_with(result, total)
    graph.eliminate_dead_code()
    for node in graph.find_nodes(op="call_function", target=ops.gradient_to_be_sparse):
        with graph.inserting_before(node):
            dense = graph.call_function(ops.dense_gradient, node.args)
        node.replace_all_uses_with(dense, propagate_meta=True)
        graph.erase_node(node)


def _terms(node: Any) -> list[Node]:
    """The gradients that `node` adds up, if it does nothing else."""
    if not isinstance(node, Node) or node.kwargs:
        return []
    if node.target is ops.gradient_to_be_sparse:
        return [node]
    if node.target is aten.add.Tensor and all(parts := [_terms(each) for each in node.args]):
        return [term for part in parts for term in part]
    return []
