"""One matmul whose columns are a gate and an up projection, as in Phi-3's `gate_up_proj`."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch.fx import Node

from inductor_rocm.compat import ir, joint_graph
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.ops.gemm.matmul import Matmul
from inductor_rocm.ops.gemm.sibling_epilogues import Followers, find_followers
from inductor_rocm.ops.gemm.siblings import Group, gating_seconds


def find_halves(node: Node, matmul: Matmul, target: Target) -> Group | None:
    """The gated pair, if the graph only combines the result's two halves, element by element."""
    whole = matmul.problem()
    if type(matmul) is not Matmul or whole.out_dtype or not (found := read_halves(node)):
        return None
    columns, followers = found
    small = matmul.broadcast().bias
    gate, up = (
        replace(
            matmul,
            b=ir.columns(matmul.b, each),
            bias=None if small is None else ir.columns(small, each),
        )
        for each in columns
    )
    problem = replace(gate.problem(), siblings=(up.problem(),), gated=True)
    seconds = gating_seconds(problem, target)
    return Group([node], [gate, up], problem, [followers], seconds, whole)


def read_halves(node: Node) -> tuple[list[range], Followers] | None:
    """The columns of each half of a matrix, and the ops that combine them."""
    views = _last_views(node)
    columns = [*filter(None, (_columns(view.meta["val"], node.meta["val"]) for view in views))]
    is_pair = len(columns) == len(views) == 2
    followers = find_followers(*views, launched_at=node) if is_pair else None
    return (columns, followers) if followers else None


def _last_views(node: Node) -> list[Node]:
    """The views of a result that other ops read, and the result too if they read that."""
    views = [node]
    for view in views:
        views += filter(joint_graph.is_view, view.users)
    return sorted(view for view in views if not all(map(joint_graph.is_view, view.users)))


def _columns(view: object, matrix: torch.Tensor) -> range | None:
    """Which half of a contiguous matrix's columns a view has, if it has them for every row."""
    if not (torch.is_tensor(view) and view.dim() and view.dtype == matrix.dtype):
        return None
    (rows, width), (*outer, length) = matrix.shape, view.shape
    start, step = view.storage_offset() - matrix.storage_offset(), view.stride(-1)
    if any(type(number) is not int for number in (width, length, start, step)):
        return None
    strides = (width * math.prod(outer[axis + 1 :]) for axis in range(len(outer)))
    has_rows = str(math.prod(outer)) == str(rows) and all(
        str(size) == "1" or str(actual) == str(expected)
        for size, actual, expected in zip(outer, view.stride(), strides, strict=False)
    )
    is_half = 2 * length == width and step > 0 and 0 <= start < width - (length - 1) * step
    is_view = view.untyped_storage() is matrix.untyped_storage()
    return range(start, start + length * step, step) if is_view and has_rows and is_half else None
