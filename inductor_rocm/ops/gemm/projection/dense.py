"""Plain weights as the simplest recipe, so that the kernel for packed ones streams them too."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from inductor_rocm.compat import ir
from inductor_rocm.ops.gemm.matmul import Matmul
from inductor_rocm.ops.gemm.packed.custom_op import PackedMatmul
from inductor_rocm.ops.gemm.packed.layouts import Digit
from inductor_rocm.ops.gemm.packed.reading.reader import Source
from inductor_rocm.ops.gemm.packed.recipe import Apply, Code, Field, Position, Recipe, Stored

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def plain_recipe(
    k: int, n: int, strides: Sequence[int], stored: torch.dtype, dtype: torch.dtype
) -> Recipe:
    bits = 8 * stored.itemsize
    down, across = ((Digit(1, None, bits * stride),) for stride in strides)
    weight = Apply("view", (Code((Field(0, bits, Position(0, down, across)),)),), stored)
    weight = weight if stored == dtype else Apply("cast", (weight,), dtype)
    length = (k - 1) * strides[0] + (n - 1) * strides[1] + 1
    return Recipe(k, n, weight, (Stored(stored, length),))


def as_packed(matmul: Matmul, weights: ir.Node) -> PackedMatmul | None:
    """`weights` are in memory. They are the matmul's `b`, or what that is cast from."""
    numbers = [*weights.get_size(), *weights.get_stride()]
    dtype, stored = matmul.a.get_dtype(), weights.get_dtype()
    if not all(map(ir.is_constant, numbers)) or not {dtype, stored} <= {*_FLOATS}:
        return None
    k, n, *strides = map(ir.hint, numbers)
    if min(strides) != 1 or min(k, n) == 1:
        return None
    return PackedMatmul(
        matmul.a,
        ir.described("weights", weights.get_device(), dtype, (k, n), strides),
        matmul.out_dtype,
        bias=matmul.bias,
        recipe=plain_recipe(k, n, strides, stored, dtype),
        sources=[Source(0, tuple(strides))],
        stored=[weights],
    )
