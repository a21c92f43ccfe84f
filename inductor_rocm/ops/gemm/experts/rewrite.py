"""Put our op in the place of each matmul of experts, and of the gathers around it."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from inductor_rocm.compat import graphs, joint_graph, settings
from inductor_rocm.compat.joint_graph import Circumstances
from inductor_rocm.ops.gemm.experts import packing
from inductor_rocm.ops.gemm.experts.custom_op import Kind, experts_mm
from inductor_rocm.ops.gemm.experts.reading import Found, are_equal, find, picking, traced
from inductor_rocm.ops.gemm.experts.sentinels import drop_empty_masks
from inductor_rocm.ops.gemm.packed import labels
from inductor_rocm.ops.gemm.packed.reading.closed_forms import WIDE_FLOATS
from inductor_rocm.ops.gemm.packed.reading.reader import Reader, Reading
from inductor_rocm.ops.gemm.packed.reading.subgraph import Subgraph
from inductor_rocm.ops.gemm.packed.rewrite import as_argument, why_unusable
from inductor_rocm.runtime.base import RuntimeOf
from inductor_rocm.tuning.dtypes import NAMES, STORAGE

aten = torch.ops.aten


class ExpertsRewrite:
    """`notes` gets a line for each kind of packed experts."""

    def __init__(self, runtime: RuntimeOf, circumstances: Circumstances, notes: list[str]) -> None:
        self._runtime, self._circumstances, self._notes = runtime, circumstances, notes
        self._reader, self._trains = Reader(), False
        self._flat: dict[Node, Node] = {}

    def __call__(self, graph: Graph) -> None:
        count, self._trains = len(graph.nodes), any(map(joint_graph.is_backward, graph.nodes))
        drop_empty_masks(graph)
        for node in [] if settings.leaves_ops_to_aten() else [*graph.nodes]:
            first = next(iter(node.all_input_nodes), node).meta.get("val")
            runtime = graphs.is_plain_tensor(first) and self._runtime(first.device)
            for found in find(node) if runtime and runtime.has_triton else ():
                if self._has_kernel(found, runtime.target.chip):  # type: ignore[union-attr]
                    packed = self._packed(found)
                    if packed or not found.picks:
                        self._replace(self._with_sequel(self._with_gather(packed or found)))
        if len(graph.nodes) != count:
            graph.eliminate_dead_code()
            graph.owning_module.recompile()  # type: ignore[union-attr]

    def _may_read_later(self, *tensors: Node) -> bool:
        """Whether they can stand in for what was made of them, in a backward pass too."""
        can_save = self._circumstances.can_save_inputs or not self._trains
        return can_save and not any(map(joint_graph.is_written, tensors))

    def _has_kernel(self, found: Found, chip: Any) -> bool:
        given = found.operands
        a, b = traced(given.a), traced(given.weights[0])
        sizes = (*a.shape, *b.shape)
        if any(are_equal(size, 0) for size in sizes) or a.device != traced(given.groups).device:
            return False
        if found.form.kind is Kind.PICKED and not self._may_read_later(
            *given.weights, given.groups
        ):
            return False
        if given.scale_a is None:
            return a.dtype in WIDE_FLOATS and a.dtype == b.dtype == found.form.out_dtype
        family = STORAGE[NAMES[a.dtype]].fp8_family
        return a.dtype == b.dtype and (chip.backend == "hip" or family == chip.fp8_family)

    def _flattened(self, before: Node, indices: Node) -> Node:
        """Matmuls that share the result share its check too."""
        if traced(indices).dim() == 1:
            return indices
        if indices not in self._flat or self._flat[indices] > before:
            self._flat[indices] = joint_graph.inline(before, torch.flatten, indices)
        return self._flat[indices]

    def _packed(self, found: Found) -> Found | None:
        """With the weights as they are stored, if they are packed and can be read."""
        (weights,), form = found.operands.weights, found.form
        is_open = form.kind is not Kind.DEPTH and found.operands.scale_a is None
        if not is_open or not (subgraph := Subgraph(weights)).looks_packed:
            return None
        batch, k, n = Subgraph.shape(weights)
        count = batch * form.repeats if found.picks else batch
        title = f"Experts of {batch * n // count}x{k}"
        reading = self._read(found, subgraph)
        split = None if isinstance(reading, str) else packing.split(reading.recipe, count)
        if split and found.picks:
            reading, split = packing.before_picking(reading, split, found.picks, count)  # type: ignore[arg-type]
        if isinstance(reading, str) or split is None:
            why = reading if isinstance(reading, str) else "they are not all stored alike"
            self._notes.append(f"{title} are not read as they are stored, because {why}.")
            return None
        self._notes.append(f"{title} are read as they are stored, in {labels.label(split.recipe)}.")
        stored = [as_argument(found.node, each) for each in reading.tensors]
        form = form._replace(packing=split, sources=reading.sources)
        return found._replace(form=form, operands=found.operands._replace(weights=stored))

    def _read(self, found: Found, subgraph: Subgraph) -> Reading | str:
        """Read the columns of all the experts as those of one matrix."""
        if not joint_graph.may_fix(subgraph.symbols, self._circumstances):
            return "their sizes change between calls"
        joint_graph.fix(subgraph.symbols)
        rows = joint_graph.inline(found.node, lambda x: x.mT.flatten(0, 1), subgraph.result)
        reading = self._reader.read(Subgraph(rows, found.picks), is_transposed=True)
        if isinstance(reading, str):
            return reading
        if not self._may_read_later(*reading.tensors, *(x.args[0] for x in found.picks)):  # type: ignore[arg-type]
            return "the graph changes them, or could not save them for the backward pass"
        return why_unusable(reading, traced(rows).device) or reading

    def _with_gather(self, found: Found) -> Found:
        """Read the tokens where they lie, if nothing else needs their copy."""
        node, form, given = found.node, found.form, found.operands
        source = given.a
        while _keeps_order(source):
            source = source.args[0]
        is_only_use = _real_users(source) <= {node} and source.op == "call_function"
        if form.kind is Kind.DEPTH or not is_only_use or not _keeps_columns(source, given.a):
            return found
        if (pair := picking(source)) and traced(pair[0]).dim() == 2 and self._may_read_later(*pair):
            rows = self._flattened(node, pair[1])
            return found._replace(operands=given._replace(a=pair[0], a_rows=rows))
        copied: Any = source.args[0] if source.target is aten.clone.default else None
        if copied is None or copied.target is not aten.expand.default:
            return found
        narrow, wide = traced(copied.args[0]), traced(copied)
        times = wide.shape[-2] if wide.dim() == narrow.dim() == 3 else None
        is_repeated = type(times) is int and are_equal(narrow.numel() * times, wide.numel())
        if not (is_repeated and are_equal(narrow.shape[1], 1) and self._may_read_later(copied)):
            return found
        a = joint_graph.call(node, aten.select.int, copied.args[0], 1, 0)
        form = form._replace(repeats=form.repeats * times)  # type: ignore[operator]
        return found._replace(form=form, operands=given._replace(a=a))

    def _with_sequel(self, found: Found) -> Found:
        """Take on a bias for each expert, and the permutation that restores the tokens' order."""
        form, given = found.form, found.operands
        if form.kind is Kind.DEPTH or (
            found.is_turned and (form.kind, form.rows_each) != (Kind.PICKED, 1)
        ):
            return found
        columns = form.packing.recipe.n if form.packing else traced(given.weights[0]).shape[-1]
        result, user = _only_use(found.node, columns)
        if user and user.target is aten.add.Tensor and not user.kwargs:
            other: Any = user.args[user.args[0] is result]
            pair = isinstance(other, Node) and other is not result and picking(other)
            is_alike = pair and all(_are_alike(each, result) for each in (other, user))
            if pair and is_alike and traced(pair[0]).dim() == 2 and self._may_read_later(*pair):
                given = given._replace(bias=pair[0], bias_rows=self._flattened(user, pair[1]))
                found = Found(user, form, given)
                result, user = _only_use(user, columns)
        if user and _is_unsorting(user, result):
            return Found(user, form, given._replace(out_rows=user.args[1][0]))  # type: ignore[index]
        return found

    def _replace(self, found: Found) -> None:
        node, given = found.node, found.operands
        given = given._replace(groups=self._flattened(node, given.groups))
        result = joint_graph.call(node, experts_mm, found.form.encoded(), *given)
        node.replace_all_uses_with(joint_graph.laid_out_as(node, result, found.is_turned))


def _keeps_order(node: Node) -> bool:
    """Whether it is a view that has the same elements in the same order."""
    if not joint_graph.is_view(node) or node.target is operator.getitem:
        return False
    view, source = node.meta.get("val"), traced(node.args[0])
    if not (torch.is_tensor(view) and view.dtype == source.dtype):
        return False
    is_whole = (
        are_equal(view.numel(), source.numel()) and node.target is not aten.as_strided.default
    )
    return is_whole and all(map(joint_graph.is_contiguous, (view, source)))


def _keeps_columns(source: Node, matrix: Node) -> bool:
    return traced(source).dim() > 1 and are_equal(traced(source).shape[-1], traced(matrix).shape[1])


def _real_users(node: Node) -> set[Node]:
    return {
        real
        for user in node.users
        for real in (_real_users(user) if joint_graph.is_view(user) else [user])
    }


def _only_use(node: Node, columns: Any) -> tuple[Node, Node | None]:
    """The last view of a result, and the one op that reads it as rows of so many columns."""
    while len(node.users) == 1 and _keeps_order(user := next(iter(node.users))):
        node = user
    has_rows = traced(node).dim() > 1 and are_equal(traced(node).shape[-1], columns)
    return node, next(iter(node.users)) if len(node.users) == 1 and has_rows else None


def _are_alike(one: Node, other: Node) -> bool:
    first, second = traced(one), traced(other)
    is_same_kind = (first.dtype, first.dim()) == (second.dtype, second.dim())
    return is_same_kind and all(map(are_equal, first.shape, second.shape))


def _is_unsorting(node: Node, rows: Node) -> bool:
    """Whether it is `tensor[order] = rows`, where `order` comes from a sort of as many keys."""
    args: Any = node.args
    if (
        node.target is not aten.index_put.default
        or args[2] is not rows
        or any(args[3:])
        or node.kwargs
    ):
        return False
    if len(args[1]) != 1 or traced(rows).dim() != 2 or not _are_alike(node, rows):
        return False
    (order,) = args[1]
    is_order = order.target is operator.getitem and order.args[1] == 1 and traced(order).dim() == 1
    is_sorted = is_order and order.args[0].target in (aten.sort.default, aten.sort.stable)
    return is_sorted and are_equal(traced(order).shape[0], traced(rows).shape[0])
