"""What `inductor-rocm selftest` runs of the matmuls of experts."""

from __future__ import annotations

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from inductor_rocm.ops.check import Case, in_hip, in_triton, randn, sized
from inductor_rocm.ops.gemm.experts.task import NAME
from inductor_rocm.ops.gemm.packed.formats import FORMATS
from inductor_rocm.runtime.base import Runtime
from inductor_rocm.tuning.verify import tolerance


def _parts(ends: Tensor) -> list[slice]:
    return [slice(*pair) for pair in itertools.pairwise([0, *ends.tolist()])]


def _uneven(rows: int, experts: int) -> Tensor:
    """The first expert gets no row, and each later one more than the last."""
    return (torch.linspace(0, 1, experts) ** 2 * rows).round().int()


def _swiglu(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return F.silu(gate) * up


def _grouped(runtime: Runtime) -> Case:
    experts, m, n, k = sized(runtime, (16, 4096, 1536, 2048), (4, 72, 48, 104))

    def in_a_loop(x: Tensor, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        pairs = zip(_parts(ends), weights, strict=True)
        return _swiglu(torch.cat([x[rows[part]] @ each.T for part, each in pairs]))

    x, weights = randn(m // 2, k, dtype="bf16") / k**0.5, randn(experts, n, k, dtype="bf16")
    return Case(
        lambda x, rows, weights, ends: _swiglu(torch._grouped_mm(x[rows], weights.mT, ends)),
        [x, torch.randperm(m) // 2, weights, _uneven(m, experts)],
        2 * tolerance("bf16", k),
        reference=in_a_loop,
        library=in_a_loop,
    )


def _gradient(runtime: Runtime) -> Case:
    experts, m, n, k = sized(runtime, (16, 1536, 2048, 4096), (4, 48, 40, 104))

    def in_a_loop(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
        return torch.stack([a[:, part] @ b[part] for part in _parts(ends)])

    inputs = [randn(k, m, dtype="bf16").T, randn(k, n, dtype="bf16"), _uneven(k, experts)]
    return Case(
        torch._grouped_mm, inputs, tolerance("bf16", k), reference=in_a_loop, library=in_a_loop
    )


def _picked(runtime: Runtime) -> Case:
    experts, n, k = sized(runtime, (16, 1536, 2048), (4, 48, 104))
    inputs = [randn(experts, n, k), torch.tensor([3, 0, 2]), randn(3, k, 1)]
    return Case(lambda weights, ids, x: weights[ids] @ x, inputs, tolerance("fp16", k))


def _streamed(runtime: Runtime) -> Case:
    (experts, n, k), row = sized(runtime, (8, 1024, 2048), (4, 64, 256)), FORMATS["mxfp4"]
    stored = row.sample(experts * n, k, torch.half, "cpu")
    wide = row.weight(stored, experts * n, torch.half).view(experts, n, k).double()

    def layer(x: Tensor, ids: Tensor, *stored: Tensor) -> Tensor:
        weights = row.weight(stored, experts * n, x.dtype).view(experts, n, k)
        return _swiglu((weights[ids] @ x)[..., 0])

    return Case(
        layer,
        [randn(3, k, 1) / (wide.std().item() * k**0.5), torch.tensor([3, 0, 2]), *stored],
        2 * tolerance("fp16", k),
        reference=lambda x, ids, *_: _swiglu((wide.to(x.device)[ids] @ x)[..., 0]),
    )


CHECKS = {
    "experts/grouped": in_triton(_grouped, NAME),
    "experts/gradient": in_triton(_gradient, NAME),
    "experts/picked": in_triton(_picked, NAME),
    "hip-gemm/experts": in_hip(_streamed, f"{NAME}.hip.jinja"),
}
