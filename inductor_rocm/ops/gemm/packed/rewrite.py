"""Give each matmul whose weights are dequantised in the graph the packed tensors instead.

This runs before the graph is cut into a forward and a backward one. So the input's gradient reads
the packed tensors too, and no widened copy is left to be saved.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from inductor_rocm.compat import graphs, joint_graph
from inductor_rocm.compat.joint_graph import Circumstances
from inductor_rocm.ops.gemm.packed import adapters, labels, opaque, unread
from inductor_rocm.ops.gemm.packed.adapters import Adapter, Matrix
from inductor_rocm.ops.gemm.packed.custom_op import encoded, packed_mm
from inductor_rocm.ops.gemm.packed.reading.closed_forms import WIDE_FLOATS
from inductor_rocm.ops.gemm.packed.reading.reader import Reader, Reading
from inductor_rocm.ops.gemm.packed.reading.subgraph import Subgraph
from inductor_rocm.runtime.base import RuntimeOf
from inductor_rocm.tuning.dtypes import NAMES

aten = torch.ops.aten

_MATMULS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
_BROADCASTS = (aten.expand.default, aten.view.default, aten.unsqueeze.default)
_MOST_TENSORS = 8


class Rewrite:
    """`notes` gets a line for each kind of weight that is read as stored, or is not."""

    def __init__(self, runtime: RuntimeOf, circumstances: Circumstances, notes: list[str]) -> None:
        self._runtime, self._circumstances, self._notes = runtime, circumstances, notes
        self._reader, self._trains = Reader(), False

    def __call__(self, graph: Graph) -> None:
        changes, self._trains = 0, any(map(joint_graph.is_backward, graph.nodes))
        for node in [*graph.nodes]:
            value = node.meta.get("val")
            if graphs.is_plain_tensor(value) and (runtime := self._runtime(value.device)):
                changes += opaque.spell_out(node, runtime.target.chip)
        for node in [node for node in graph.nodes if node.target in _MATMULS]:
            value = node.meta["val"]
            dtypes = {each.meta["val"].dtype for each in (node, *node.args[-2:])}
            if len(dtypes) == 1 and value.dtype in WIDE_FLOATS and self._runtime(value.device):
                changes += self._rewrite(node, is_left=False) or self._rewrite(node, is_left=True)
        if changes:
            graph.eliminate_dead_code()
            graph.owning_module.recompile()  # type: ignore[union-attr]

    def _rewrite(self, node: Node, is_left: bool) -> bool:
        """With the weights on the left, it computes the transpose of the result."""
        a, weights = node.args[-2:][:: -1 if is_left else 1]
        assert isinstance(weights, Node)
        if node.target is not aten.bmm.default:
            matrix, added = adapters.split(Matrix(weights, is_left), node.meta["val"].dtype)
        elif shared := _one_for_the_batch(weights):
            matrix, added = Matrix(shared, is_left), []
        else:
            return False
        *batch, rows, columns = Subgraph.shape(matrix.node)
        if min(*batch, rows, columns) < 1 or 1 in (rows, columns):
            return False
        subgraph = Subgraph(matrix.node)
        if not subgraph.looks_packed or (is_left and subgraph.symbols):  # then an input, likely
            return False
        reading = self._read(node, subgraph, matrix.is_transposed)
        if not isinstance(reading, str):
            operands = (x for each in added for x in each.operands if isinstance(x, Node))
            reading = self._unsavable([*reading.tensors, *operands]) or reading
        size = f"{columns}x{rows}" if not matrix.is_transposed else f"{rows}x{columns}"
        if isinstance(reading, str):
            if not is_left:
                self._notes.append(
                    f"A weight of {size} is not read as it is stored, because {reading}."
                )
                unread.mark(node)
                if not self._unsavable(subgraph.sources):
                    unread.never_save(subgraph)
            return False
        self._notes.append(
            f"A weight of {size} is read as it is stored, in {labels.label(reading.recipe)}."
        )
        joint_graph.fix(subgraph.symbols)
        node.replace_all_uses_with(_replacement(node, a, reading, added, is_left))  # type: ignore[arg-type]
        node.graph.erase_node(node)
        return True

    def _unsavable(self, tensors: Sequence[Node]) -> str | None:
        """Why the backward pass, if there is one, could not read them in place of the weights."""
        if self._trains and not self._circumstances.can_save_inputs:
            return "autograd cannot save a tensor that was made under inference_mode"
        if self._trains and any(map(joint_graph.is_written, tensors)):
            return "the forward pass changes it before the backward pass reads it"
        return None

    def _read(self, node: Node, subgraph: Subgraph, is_transposed: bool) -> Reading | str:
        if not joint_graph.may_fix(subgraph.symbols, self._circumstances):
            return "its sizes change between calls"
        if not all(isinstance(factor, int | float) for factor in node.kwargs.values()):
            return "alpha or beta is not a constant"
        reading = self._reader.read(subgraph, is_transposed)
        if isinstance(reading, str):
            return reading
        return why_unusable(reading, node.meta["val"].device) or reading


def why_unusable(reading: Reading, device: torch.device) -> str | None:
    if any(each.meta["val"].device != device for each in reading.tensors):
        return "a part of it is on another device"
    if len(reading.recipe.tensors) > _MOST_TENSORS:
        return f"it is made of more than {_MOST_TENSORS} tensors"
    unknown = {each.dtype for each in reading.recipe.tensors} - NAMES.keys()
    return f"a part of it is stored as {unknown.pop()}" if unknown else None


def _one_for_the_batch(weights: Node) -> Node | None:
    """The matrix that all of a batch share, if they do. The batch's size is no part of it."""

    def shape(node: Node) -> list[str]:
        return [*map(str, node.meta["val"].shape)]

    if shape(weights)[0] != "1" and str(weights.meta["val"].stride(0)) != "0":
        return None
    while weights.target in _BROADCASTS:
        source = weights.all_input_nodes[0]
        if shape(source)[-2:] != shape(weights)[-2:]:
            break
        weights = source
    return weights


def _replacement(
    node: Node, a: Node, reading: Reading, added: Sequence[Adapter], is_left: bool
) -> Node:
    stored = [as_argument(node, each) for each in reading.tensors]
    bias = (
        node.args[0] if node.target is aten.addmm.default and node.kwargs.get("beta") != 0 else None
    )
    factors: Any = node.kwargs
    alpha, beta = factors.get("alpha", 1), factors.get("beta", 1)
    text = encoded(reading.recipe, reading.sources)
    if node.target is not aten.bmm.default and not added and not is_left:
        return joint_graph.call(node, packed_mm, a, stored, text, bias, alpha, beta)
    turned = functools.partial(torch.transpose, dim0=-2, dim1=-1) if is_left else lambda x: x

    def compute(a: Any, stored: Any, bias: Any, operands: Any) -> torch.Tensor:
        a = turned(a)
        bias = None if bias is None else turned(torch.atleast_2d(bias))
        result = packed_mm(a.flatten(0, -2), stored, text, bias, alpha, beta)
        for adapter, own in zip(added, operands, strict=True):
            result = result.float() + alpha * adapters.applied(adapter, a, *own)
        return turned(result.to(a.dtype).unflatten(0, a.shape[:-1])).contiguous()

    return joint_graph.inline(node, compute, a, stored, bias, [each.operands for each in added])


def as_argument(node: Node, tensor: Node) -> Node:
    # Inductor lowers no op that takes some of the 8-bit floats.
    is_small_float = tensor.meta["val"].is_floating_point() and tensor.meta["val"].itemsize == 1
    return (
        joint_graph.call(node, aten.view.dtype, tensor, torch.uint8) if is_small_float else tensor
    )
