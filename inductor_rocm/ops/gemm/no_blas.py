"""What `blas="none"` does with the matmuls that the GEMM template does not take."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from inductor_rocm.compat import ir
from inductor_rocm.errors import IgnoredOptionWarning
from inductor_rocm.ops.gemm.matmul import Matmul

# ATen ops that multiply matrices inside, by a word in their name.
_CALLS_BLAS = re.compile(
    r"inductor_rocm\.attention_in_chunks|aten(\..*)?"
    r"[._](b?addb?mm|b?mm|mv|v?dot|cdist|trilinear|linalg|cholesky|lu|solve|rnn|lstm|gru"
    r"|multi_head_attention|transformer_encoder_layer)(_|$)"
)


def by_reduction(matmul: Matmul) -> ir.Node | None:
    """Sum the terms in a kernel that Inductor generates. That takes any real dtype, if slowly."""
    if matmul.is_scaled or matmul.a.get_dtype() != matmul.b.get_dtype():
        return None
    sums = ir.summed_products(matmul.a, matmul.b)
    result = ir.scaled(sums, matmul.alpha, matmul.out_dtype)
    return result if matmul.bias is None else ir.added(result, matmul.bias_term())


def addbmm(
    addmm: Callable[..., ir.Node], bias: ir.Node, a: ir.Node, b: ir.Node, **factors: Any
) -> ir.Node:
    """A sum over the batch is one matmul, whose K runs through every matrix in turn."""
    (batch, m, k), n = a.get_size(), b.get_size()[-1]
    wide = ir.reshaped(ir.permuted(a, [1, 0, 2]), [m, batch * k])
    return addmm(bias, wide, ir.reshaped(b, [batch * k, n]), **factors)


def warn_of_remaining_calls(ops: Iterable[str]) -> None:
    """`ops` are all that a compiled graph leaves to ATen."""
    if remaining := sorted({op for op in ops if _CALLS_BLAS.match(op)}):
        warnings.warn(
            f"blas='none' cannot keep {', '.join(remaining)} from calling BLAS, as only ATen "
            "computes this op or its dtype. If BLAS fails on this GPU, run that part on the CPU.",
            IgnoredOptionWarning,
            stacklevel=1,
        )
