"""Every op that is a matmul, read into one form."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from inductor_rocm.compat import ir
from inductor_rocm.ops.gemm import accumulating
from inductor_rocm.ops.gemm.block_scaled import BLOCK, with_block_scales
from inductor_rocm.ops.gemm.matmul import Matmul
from inductor_rocm.ops.gemm.packed import custom_op
from inductor_rocm.ops.gemm.thin import lowering as thin
from inductor_rocm.ops.gemm.thin.rewrite import add_thin

aten = torch.ops.aten

_TENSOR_WISE, _ROW_WISE, _BLOCKS_OF_A_ROW, _SQUARE_BLOCKS = 0, 1, 4, 5  # of `F.ScalingType`
_OTHER_SCALES = "the GEMM template takes fp32 scales, for a tensor, a row or blocks of 128"


# Each reader takes an op's arguments, and returns its matmul or the reason why it has none.


def _mm(a: ir.Node, b: ir.Node, out_dtype: torch.dtype | None = None, **_: object) -> Matmul:
    return Matmul(a, b, out_dtype or a.get_dtype())


def _addmm(
    bias: ir.Node, a: ir.Node, b: ir.Node, *, alpha: Any = 1, beta: Any = 1, **_: object
) -> Matmul:
    # As in BLAS, a term whose factor is 0 is not read, so its NaNs do not spread.
    return Matmul(a, b, a.get_dtype(), bias=None if beta == 0 else bias, alpha=alpha, beta=beta)


def _int_mm(a: ir.Node, b: ir.Node) -> Matmul:
    return Matmul(a, b, torch.int32)


def _scaled_mm(
    a: ir.Node,
    b: ir.Node,
    scale_a: ir.Node,
    scale_b: ir.Node,
    bias: ir.Node | None = None,
    scale_result: ir.Node | None = None,  # applies only to an fp8 output
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Matmul | str:
    matmul = Matmul(a, b, out_dtype or a.get_dtype(), bias=bias, fast_sums=use_fast_accum)
    (m, n), scales = matmul.size, (scale_a, scale_b)
    if all(map(_is_by_tensor_or_row, scales, ([m, 1], [1, n]))):
        return replace(matmul, scale_a=scale_a, scale_b=scale_b)
    return with_block_scales(matmul, *scales) or _OTHER_SCALES


def _is_by_tensor_or_row(scale: ir.Node, rows: Sequence[ir.Expr]) -> bool:
    size = scale.get_size()
    fits = ir.same_size(size, [1] * len(size)) or ir.guard_same_size(size, rows)
    return fits and scale.get_dtype() == torch.float32


def _scaled_mm_v2(
    a: ir.Node,
    b: ir.Node,
    scale_a: Sequence[ir.Node],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scale_b: Sequence[ir.Node],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    bias: ir.Node | None = None,
    out_dtype: torch.dtype | None = None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Matmul | str:
    is_plain = len(scale_a) == len(scale_b) == 1 and not any([*swizzle_a, *swizzle_b])
    recipes = (*recipe_a, *recipe_b)
    is_by_block = {*recipes} <= {_BLOCKS_OF_A_ROW, _SQUARE_BLOCKS}
    if (
        not is_plain
        or contraction_dim
        or not (is_by_block or {*recipes} <= {_TENSOR_WISE, _ROW_WISE})
    ):
        return _OTHER_SCALES
    scales = [scale_a[0], scale_b[0]]
    if is_by_block:  # into the first op's layout. Square blocks come with K first, and padded.
        depth = ir.ceiling_quotient(a.get_size()[1], BLOCK)
        pairs = zip(scales, recipes, strict=True)
        scales = [
            ir.first_rows(x if kind == _SQUARE_BLOCKS else ir.transposed(x), depth)
            for x, kind in pairs
        ]
        scales[0] = ir.transposed(scales[0])
    return _scaled_mm(a, b, scales[0], scales[1], bias, None, out_dtype, use_fast_accum)


READERS: Mapping[Any, Callable[..., Matmul | str]] = {
    aten.mm.default: _mm,
    aten.mm.dtype: _mm,
    aten.bmm.default: _mm,
    aten.bmm.dtype: _mm,
    aten.addmm.default: _addmm,
    aten.baddbmm.default: _addmm,
    aten._int_mm.default: _int_mm,
    aten._scaled_mm.default: _scaled_mm,
    aten._scaled_mm_v2.default: _scaled_mm_v2,
    custom_op.packed_mm: custom_op.read,
    accumulating.add_product: accumulating.read,
    add_thin: thin.read,
}
