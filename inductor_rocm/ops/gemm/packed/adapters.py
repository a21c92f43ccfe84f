"""Take `W + scale * B @ A` apart, so that `W` can stay packed and the adapter runs beside it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from inductor_rocm.ops.epilogues import CASTS, RESHAPES
from inductor_rocm.ops.gemm.packed.reading.closed_forms import WIDE_FLOATS
from inductor_rocm.ops.gemm.packed.reading.subgraph import Subgraph

aten = torch.ops.aten

_SUMS = {aten.add.Tensor: 1, aten.sub.Tensor: -1}
_COPIES = (*CASTS, *RESHAPES, aten.clone.default, aten.alias.default, aten.expand.default)
_HIGHEST_RANK = 1 / 4  # of the matrix's shorter side; above that, merging is the cheaper way


class Matrix(NamedTuple):
    node: Node
    is_transposed: bool = False


class Adapter(NamedTuple):
    """`first @ second`, or its transpose, times some numbers and tensors of one element."""

    first: Node
    second: Node
    is_transposed: bool
    factors: Sequence[Any]
    divisors: Sequence[Any] = ()

    @property
    def operands(self) -> list[Any]:
        return [self.first, self.second, *self.factors, *self.divisors]


def split(matrix: Matrix, dtype: torch.dtype) -> tuple[Matrix, list[Adapter]]:
    """Return what is left of a matrix without the adapters that were added to it, and those.

    A sum that is rounded more coarsely than the matmul's `dtype` is left whole.
    """
    node, is_transposed = _before_copies(matrix, dtype)
    if _is_coarser(node, dtype):
        return matrix, []
    args: Any = node.args
    alpha = node.kwargs.get("alpha", 1)
    options: list[tuple[Any, Adapter | None]] = []
    if node.target is aten.addmm.default and node.kwargs.get("beta", 1) == 1:
        options.append((args[0], _product(args[1], args[2], is_transposed, [alpha])))
    elif node.target in _SUMS and all(_is_like(each, node) for each in args):
        factors = [alpha, _SUMS[node.target]]
        options.append((args[0], _adapter(Matrix(args[1], is_transposed), dtype, factors)))
        if alpha == 1 and node.target is aten.add.Tensor:
            options.append((args[1], _adapter(Matrix(args[0], is_transposed), dtype, [])))
    for rest, adapter in options:
        if adapter and _is_like(rest, node) and not isinstance(alpha, Node):
            base, earlier = split(Matrix(rest, is_transposed), dtype)
            return base, [*earlier, adapter]
    return matrix, []


def _adapter(
    matrix: Matrix, dtype: torch.dtype, factors: Sequence[Any], divisors: Sequence[Any] = ()
) -> Adapter | None:
    node, is_transposed = _before_copies(matrix, dtype)
    if _is_coarser(node, dtype):
        return None
    if node.target is aten.mm.default:
        found = _product(node.args[0], node.args[1], is_transposed, factors)
        return found and found._replace(divisors=divisors)
    is_product = node.target is aten.mul.Tensor
    args: Any = node.args
    orders = [args, args[::-1]] if is_product else [args] * (node.target is aten.div.Tensor)
    for term, number in orders:
        if _is_like(term, node) and _is_one_number(number):
            more = ([*factors, number], divisors) if is_product else (factors, [*divisors, number])
            return _adapter(Matrix(term, is_transposed), dtype, *more)
    return None


def _product(
    first: Any, second: Any, is_transposed: bool, factors: Sequence[Any]
) -> Adapter | None:
    (rows, rank), columns = Subgraph.shape(first), Subgraph.shape(second)[1]
    is_thin = 0 < rank <= _HIGHEST_RANK * min(rows, columns)
    return Adapter(first, second, is_transposed, factors) if is_thin else None


def _before_copies(matrix: Matrix, dtype: torch.dtype) -> Matrix:
    node, is_transposed = matrix
    while node.args and isinstance(source := node.args[0], Node) and _is_float_matrix(source):
        if _is_coarser(node, dtype):
            break
        if node.target is aten.permute.default:
            axes: Any = node.args[1]
            is_transposed ^= axes[0] % 2 == 1
        elif node.target not in _COPIES or not _is_like(source, node):
            break
        node = source
    return Matrix(node, is_transposed)


def _is_coarser(node: Node, dtype: torch.dtype) -> bool:
    return torch.finfo(node.meta["val"].dtype).eps > torch.finfo(dtype).eps


def _is_float_matrix(node: Any) -> bool:
    is_tensor = isinstance(node, Node) and Subgraph.is_tensor(node)
    return is_tensor and node.meta["val"].dim() == 2 and node.meta["val"].dtype in WIDE_FLOATS


def _is_like(node: Any, other: Node) -> bool:
    """Dynamic sizes may be spelt in two ways. Comparing them guards that they stay equal."""
    if not _is_float_matrix(node) or 0 in (shape := Subgraph.shape(node)):
        return False
    return shape == Subgraph.shape(other) and node.meta["val"].shape == other.meta["val"].shape


def _is_one_number(value: Any) -> bool:
    if not isinstance(value, Node):
        return isinstance(value, int | float)
    return Subgraph.is_tensor(value) and all(str(size) == "1" for size in value.meta["val"].shape)


def applied(adapter: Adapter, a: Tensor, first: Tensor, second: Tensor, *numbers: Any) -> Tensor:
    """`a` times the adapter, in fp32. `numbers` are its factors, and then its divisors."""
    # Unlike the merged weight, `a @ first` may be too large for fp16.
    dtype = a.dtype if a.dtype == first.dtype == torch.bfloat16 else torch.float32
    first, second = (second.T, first.T) if adapter.is_transposed else (first, second)
    result = (a.to(dtype) @ first.to(dtype) @ second.to(dtype)).float()
    for at, number in enumerate(numbers):
        number = number.float().reshape(()) if torch.is_tensor(number) else number
        result = result * number if at < len(adapter.factors) else result / number
    return result
