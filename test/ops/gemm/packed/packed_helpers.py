"""Compile a layer with packed weights, and prove that one of our kernels read them as stored."""

import torch
import torch.nn.functional as F
from harness import DEVICE, assert_accurate, ours, randn
from hip_helpers import recording

from inductor_rocm.ops.gemm.packed.formats import FORMATS

CHIPS = ("gfx1030", "gfx1100", "gfx1201", "gfx942", "gfx950")
LANGUAGES = ("triton", "hip")


def packed_launches(launched):
    """The config of each launch of the kernel for packed weights, with its language."""
    hip = [
        k.source.config | {"language": "hip"}
        for k in launched.hip
        if k.source.template == "packed_gemm"
    ]
    triton = [each.constants for each in launched.triton if each.template == "packed_gemm"]
    return hip + [
        {n.lower(): v for n, v in each.items()} | {"language": "triton"} for each in triton
    ]


def run(function, arch, kernels, *args, **options):
    """Return the result, and what was launched for it."""
    torch.compiler.reset()
    with recording() as launched:
        return ours(function, arch, kernels=kernels, blas="none", **options)(*args), launched


def assert_like_a_matmul(result, x, weights, bias=None):
    """`weights` are N x K, as the model's own code gives them."""
    x, weights = x.detach().cpu(), weights.detach().cpu()
    exact = F.linear(x.double(), weights.double(), bias if bias is None else bias.cpu().double())
    assert_accurate(result.cpu(), exact.to(result.dtype), exact)


def check_layer(dequantise, tensors, arch, kernels, rows, dtype=torch.half):
    weights = dequantise(*tensors)
    x = randn(rows, weights.shape[1], dtype=dtype) / 8
    result, launched = run(lambda x, *t: F.linear(x, dequantise(*t)), arch, kernels, x, *tensors)
    assert_like_a_matmul(result, x, weights)
    assert [each["language"] for each in packed_launches(launched)] == [kernels]
    return launched


def sampled(name, n, k, dtype=torch.half):
    """A format's dequantisation, and tensors for it."""
    row = FORMATS[name]
    return (lambda *stored, dtype=dtype: row.weight(stored, n, dtype)), row.sample(
        n, k, dtype, DEVICE
    )
