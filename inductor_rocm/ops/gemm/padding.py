"""Pad a matmul whose rows are misaligned, such as one with GPT-2's 50,257 tokens, where that pays.

Such rows are loaded an element at a time, by the libraries and by our template alike.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from inductor_rocm.cache.entry import TIE, Entry
from inductor_rocm.compat import ir
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.ops.epilogues import copying_seconds
from inductor_rocm.ops.gemm.matmul import Matmul
from inductor_rocm.ops.gemm.problem import GemmProblem
from inductor_rocm.tuning.selection import whole_seconds
from inductor_rocm.tuning.tensors import (
    ALIGNMENT_BYTES,
    Dim,
    Operand,
    contiguous_strides,
    operand_strides,
)

aten = torch.ops.aten

_AXES = {"a": ("m", "k"), "b": ("k", "n"), "bias": ("m", "n"), "out": ("m", "n")}
_STEP = 16  # Triton knows of a size or a stride only whether it is a multiple of this
_SHARE_OF_MEMORY = 1 / 4  # the copies stay in the graph, beside activations that are yet to come

# A backward pass multiplies one gradient twice, the second time transposed.
Copies = dict[tuple[Any, ...], tuple[torch.fx.Node, ir.Node]]  # each with the op that made it


@dataclass(frozen=True)
class Padding:
    problem: GemmProblem
    more: Mapping[str, int]  # of m, n and k
    target: Target

    @property
    def cuts_output(self) -> bool:
        return any(self._more("out"))

    @property
    def padded(self) -> GemmProblem:
        sizes = {axis: self._length(axis) for axis in "mnk"}
        operands = {name: self._operand(name) for name in self._copied() if name != "out"}
        return replace(self.problem, **sizes, **operands)  # type: ignore[arg-type]

    @property
    def seconds(self) -> float:
        return copying_seconds(self._copied().values(), self.target)

    def fits(self, available_bytes: int) -> bool:
        return sum(self._copied().values()) <= available_bytes * _SHARE_OF_MEMORY

    def was_faster(
        self, timing: Callable[[GemmProblem], Entry | None], library_allowed: bool
    ) -> bool:
        plain, padded = (
            min(whole_seconds(timing(each))[: 1 + library_allowed])
            for each in (self.problem, self.padded)
        )
        return padded + self.seconds < plain * (1 - TIE) < math.inf

    def apply(self, matmul: Matmul, node: torch.fx.Node, copies: Copies) -> Matmul:
        """Return the padded matmul. `node` is the op, whose last two arguments are the factors."""
        operands = {}
        for name, source in zip("ab", node.args[-2:], strict=True):
            if name in self._copied():
                operands[name] = self._copy(name, getattr(matmul, name), source, copies)
        if self.problem.bias and self.cuts_output:
            axes = zip(matmul.size, self.problem.bias.strides, strict=True)
            own = [1 if stride == Dim(0) else size for size, stride in axes]
            bias, more = ir.corner(matmul.broadcast().bias, own), self._more("bias")
            operands["bias"] = ir.contiguous(ir.padded(bias, more))
        return replace(matmul, **operands)

    def _copy(self, name: str, matrix: ir.Node, source: Any, copies: Copies) -> ir.Node:
        by_column = is_turned = self._is_by_column(name)
        while source.target is aten.permute.default and list(source.args[1]) == [1, 0]:
            source, is_turned = source.args[0], not is_turned
        turned = ir.transposed if by_column else lambda node: node
        more = self._more(name)[:: -1 if by_column else 1]
        key, node = (source, is_turned, more), ir.current_fx_node()
        if key not in copies or ir.is_written_between(copies[key][0], node):
            copies[key] = node, ir.contiguous(ir.padded(turned(matrix), more))
        return ir.in_memory(turned(copies[key][1]))

    def _is_by_column(self, name: str) -> bool:
        return _runs_along(self.problem, name) == _AXES[name][0]

    def _length(self, axis: str) -> Dim:
        length = getattr(self.problem, axis)
        return replace(length, value=length.value + self.more[axis])

    def _more(self, name: str) -> tuple[int, ...]:
        """An axis along which a bias is broadcast stays so."""
        axes = zip(_AXES[name], self.problem.tensors()[name].strides, strict=True)
        return tuple(
            0 if name == "bias" and stride == Dim(0) else self.more[axis] for axis, stride in axes
        )

    def _copied(self) -> dict[str, int]:
        """The bytes of each tensor that changes. The output may have to be cut to size."""
        tensors = self.problem.tensors()
        return {
            name: each.span * each.item_bytes
            for name, each in tensors.items()
            if any(self._more(name))
        }

    def _operand(self, name: str) -> Operand:
        before = self.problem.tensors()[name].strides
        shape = tuple(
            Dim(1) if name == "bias" and stride == Dim(0) else self._length(axis)
            for axis, stride in zip(_AXES[name], before, strict=True)
        )
        order = -1 if self._is_by_column(name) else 1
        return Operand(operand_strides(shape, contiguous_strides(shape[::order])[::order]))


def _runs_along(problem: GemmProblem, name: str) -> str:
    """The axis along which a tensor's elements are neighbours in memory."""
    orders = dict(zip("ab", problem.layout, strict=True))
    down, across = _AXES[name]
    return down if orders.get(name) == "c" else across


def find_padding(node: torch.fx.Node, problem: GemmProblem, target: Target) -> Padding | None:
    """Return a padding that is worth timing: its copies would take less than the matmul itself."""
    if node.target not in (aten.mm.default, aten.addmm.default):
        return None
    tensors = problem.tensors()
    if node.kwargs.get("beta") == 0 or any(Dim(0) in tensors[name].strides for name in "ab"):
        return None
    more = dict.fromkeys("mnk", 0)
    for axis in {_runs_along(problem, name) for name in ("a", "b", "out")}:
        length = getattr(problem, axis)
        if not length.dynamic and length.value * tensors["a"].item_bytes % ALIGNMENT_BYTES:
            more[axis] = -length.value % _STEP
    padding = Padding(problem, more, target)
    is_worth_it = any(more.values()) and padding.seconds < problem.estimated_seconds(target)
    return padding if is_worth_it else None
