"""Every op that is a matmul, read into one form."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from inductor_rocm.compat import ir
from inductor_rocm.ops.gemm.matmul import Matmul
from inductor_rocm.ops.gemm.packed import custom_op

aten = torch.ops.aten

_TENSOR_WISE, _ROW_WISE = 0, 1  # of `torch.nn.functional.ScalingType`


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
    m, n = a.get_size()[0], b.get_size()[1]
    for scale, rows in ((scale_a, [m, 1]), (scale_b, [1, n])):
        by_tensor = ir.same_size(scale.get_size(), [1] * len(scale.get_size()))
        if scale.get_dtype() != torch.float32 or not (
            by_tensor or ir.same_size(scale.get_size(), rows)
        ):
            return "the GEMM template takes one fp32 scale for a tensor or for a row, not a block"
    out_dtype = out_dtype or a.get_dtype()
    return Matmul(a, b, out_dtype, scale_a, scale_b, bias, fast_sums=use_fast_accum)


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
    if not is_plain or contraction_dim or not {*recipe_a, *recipe_b} <= {_TENSOR_WISE, _ROW_WISE}:
        return "the GEMM template takes one scale for a tensor or for a row, not this recipe"
    return _scaled_mm(a, b, scale_a[0], scale_b[0], bias, None, out_dtype, use_fast_accum)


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
}
