"""What `inductor-rocm selftest` runs of the GEMM: each form that changes its code."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from inductor_rocm.ops.check import Case, Check, Skip, in_hip, in_triton, randn, sized
from inductor_rocm.ops.gemm.packed.formats import FORMATS
from inductor_rocm.ops.gemm.packed.widening import WideningProblem, WideningTask
from inductor_rocm.ops.gemm.shapes import packed_problem
from inductor_rocm.options import Options
from inductor_rocm.runtime.base import Runtime
from inductor_rocm.tuning.verify import tolerance

_SQUARE, _TILED = (2048, 2048, 2048), ("gemm.hip.jinja", "gemm/tiled.h")
# One format of each kind of decoding, with the rows that bring out each way to multiply.
PACKED_ROWS = {
    "int8": 4,
    "int4": 1,
    "gptq": 1,
    "fp8-rows": 16,
    "mxfp4": 2,
    "nf4": 1,
    "q4_k": 100,
    "q6_k": 1,
}


def _int8(*size: int) -> torch.Tensor:
    return torch.randint(-128, 128, size, dtype=torch.int8)


def _layer(m: int, n: int, k: int, dtype: str = "fp16", **settings: Any) -> Case:
    inputs = randn(m, k, dtype=dtype), randn(n, k, dtype=dtype), randn(n, dtype=dtype)
    allowed = tolerance("tf32" if settings.get("tf32") else dtype, k)
    return Case(lambda x, w, bias: F.linear(x, w, bias).relu(), inputs, allowed, **settings)


def _dense(runtime: Runtime, dtype: str = "fp16", tf32: bool = False) -> Case:
    if tf32 and "tf32" not in runtime.target.chip.matrix_dtypes:
        raise Skip("the chip has no tf32 instructions")
    return _layer(*sized(runtime, _SQUARE, (70, 72, 104)), dtype, tf32=tf32)


def _ragged(runtime: Runtime) -> Case:
    return _layer(*sized(runtime, (1001, 2008, 1032), (37, 65, 77)), "bf16")


def _batched(runtime: Runtime) -> Case:
    batch, m, n, k = sized(runtime, (32, 512, 512, 256), (3, 40, 48, 72))
    inputs = randn(batch, k, m, dtype="bf16").mT, randn(batch, k, n, dtype="bf16")
    return Case(torch.bmm, inputs, tolerance("bf16", k))


def _few_rows(runtime: Runtime, rows: int) -> Case:
    return _layer(rows, *sized(runtime, (4096, 4096), (72, 264)))


def _split(runtime: Runtime) -> Case:
    demands = {"splits K": lambda config: config.get("split_k", 1) > 1}
    return _layer(16, 32, sized(runtime, 65536, 8192), demands=demands)


def _siblings(runtime: Runtime) -> Case:
    k, widths = sized(runtime, (1024, (1024, 256, 256)), (128, (64, 32, 32)))
    return Case(
        lambda x, *weights: [F.linear(x, weight).relu() for weight in weights],
        [randn(16, k), *(randn(n, k) for n in widths)],
        tolerance("fp16", k),
        {"computes three matmuls": lambda config: config.get("siblings") == 2},
    )


def _gated(runtime: Runtime) -> Case:
    m, n, k = sized(runtime, (2048, 4096, 1024), (40, 72, 136))
    return Case(
        lambda x, gate, up: F.silu(F.linear(x, gate)) * F.linear(x, up),
        [randn(m, k) / k**0.5, randn(n, k), randn(n, k)],
        2 * tolerance("fp16", k),
        {"computes a gated pair": lambda config: config.get("gated") == 1},
    )


def _adapted(runtime: Runtime) -> Case:
    m, n, k = sized(runtime, _SQUARE, (72, 40, 136))
    return Case(
        lambda x, weight, low, up: F.linear(x, weight) + F.linear(low, up) * 3,
        [randn(m, k), randn(n, k), randn(m, 16), randn(n, 16)],
        tolerance("fp16", k),
        {"adds a thin matmul": lambda config: config.get("thin_rank") == 16},
    )


def _projection(runtime: Runtime) -> Case:
    def rotated(x: torch.Tensor, angles: torch.Tensor, *weights: torch.Tensor) -> Any:
        normal = F.rms_norm(x, x.shape[-1:], eps=1e-6)
        halves = (F.linear(normal, each).unflatten(1, (-1, 2, 32)).unbind(2) for each in weights)
        return [torch.cat([a * angles - b, b * angles + a], -1) for a, b in halves]

    k, widths = sized(runtime, (2048, (2048, 512)), (128, (128, 64)))
    return Case(
        rotated,
        [randn(1, k), randn(32), *(randn(n, k) / k**0.5 for n in widths)],
        2 * tolerance("fp16", k),
        {"has several teams": lambda config: config.get("teams", 1) > 1},
    )


def _integers(runtime: Runtime) -> Case:
    m, n, k = sized(runtime, _SQUARE, (40, 72, 136))
    inputs = _int8(m, k), _int8(n, k).T
    return Case(torch._int_mm, inputs, 0.0, reference=lambda a, b: a.double() @ b.double())


def _fp8(runtime: Runtime) -> Case:
    chip = runtime.target.chip
    if chip.backend == "cuda" and not chip.fp8_family:
        raise Skip("Triton has no fp8 for this chip")
    dtype = "e4m3fnuz" if chip.fp8_family == "fnuz" else "e4m3"
    m, n, k = sized(runtime, _SQUARE, (48, 80, 144))
    scales = torch.tensor(0.5), torch.tensor(0.375)
    return Case(
        functools.partial(torch._scaled_mm, out_dtype=torch.bfloat16),
        [randn(m, k, dtype=dtype), randn(n, k, dtype=dtype).T, *scales],
        tolerance("fp8", k),
        reference=lambda a, b, scale_a, scale_b: a @ b * scale_a * scale_b,
    )


def _fp8_blocks(runtime: Runtime) -> Case:
    case = _fp8(runtime)
    (m, k), n = case.inputs[0].shape, case.inputs[1].shape[1]
    scales = torch.rand(-(-k // 128), m).T + 0.5, torch.rand(-(-n // 128), -(-k // 128)).T + 0.5

    def reference(a: Any, b: Any, scale_a: Any, scale_b: Any) -> torch.Tensor:
        scale_b = scale_b.repeat_interleave(128, 0)[:k].repeat_interleave(128, 1)[:, :n]
        return (a * scale_a.repeat_interleave(128, 1)[:, :k]) @ (b * scale_b)

    return replace(case, inputs=[*case.inputs[:2], *scales], reference=reference, library=_in_bf16)


def _in_bf16(a: torch.Tensor, b: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
    """To be timed against, since ROCm's PyTorch has no op for such scales."""
    return a.bfloat16() @ b.bfloat16()


def _packed(runtime: Runtime, weights: str, rows: int, kernels: str = "triton") -> Case:
    (n, k), row = sized(runtime, (4096, 4096), (72, 512)), FORMATS[weights]
    problem = packed_problem((rows, n, k), "fp16", weights)
    stored = row.sample(n, k, torch.half, "cpu")
    weight = row.weight(stored, n, torch.half).double()
    x = randn(rows, k) / (weight.std().item() * k**0.5)
    return Case(
        lambda x, *stored: F.linear(x, row.weight(stored, n, x.dtype)),
        [x, *stored],
        tolerance("fp16", k),
        reference=lambda x, *_: x @ weight.T.to(x.device),
        tasks=[WideningTask(WideningProblem(problem), runtime, Options(kernels=kernels))],
    )


def _packed_in_hip(weights: str) -> Check:
    rows = PACKED_ROWS[weights]
    return in_hip(_packed, "packed_gemm.hip.jinja", weights=weights, rows=rows, kernels="hip")


def _on_matrix_unit(runtime: Runtime, case: Callable[[Runtime], Case]) -> Case:
    chip = runtime.target.chip
    if chip.backend != "hip" or not chip.matrix_unit:
        raise Skip("it needs AMD's matrix instructions")
    return case(runtime)


def _on_vector_unit(runtime: Runtime) -> Case:
    if "fp32" in runtime.target.chip.matrix_dtypes:
        raise Skip("the chip's matrix instructions take fp32")
    return _dense(runtime, "fp32")


CHECKS = {
    "gemm/fp16": in_triton(_dense, "gemm"),
    "gemm/bf16-ragged": in_triton(_ragged, "gemm"),
    "gemm/fp32": in_triton(_dense, "gemm", dtype="fp32"),
    "gemm/tf32": in_triton(_dense, "gemm", dtype="fp32", tf32=True),
    "gemm/batched": in_triton(_batched, "gemm"),
    "gemm/one-row": in_triton(_few_rows, "gemm", rows=1),
    "gemm/split-k": in_triton(_split, "gemm"),
    "gemm/siblings": in_triton(_siblings, "gemm"),
    "gemm/gated": in_triton(_gated, "gemm"),
    "gemm/adapter": in_triton(_adapted, "gemm"),
    "gemm/int8": in_triton(_integers, "gemm"),
    "gemm/fp8": in_triton(_fp8, "gemm"),
    "gemm/fp8-blocks": in_triton(_fp8_blocks, "gemm"),
    "gemm/int8-weights": in_triton(_packed, "packed_gemm", weights="int8", rows=16),
    "gemm/q4_k-weights": in_triton(_packed, "packed_gemm", weights="q4_k", rows=100),
    "gemm/int4-weights": in_triton(_packed, "packed_gemm", weights="int4", rows=1),
    "hip-gemm/fp16": in_hip(_on_matrix_unit, *_TILED, case=_dense),
    "hip-gemm/bf16-batched": in_hip(_on_matrix_unit, *_TILED, case=_batched),
    "hip-gemm/fp32": in_hip(_on_vector_unit, "gemm.hip.jinja", "gemm/vector.h"),
    "hip-gemm/few-rows": in_hip(_few_rows, "gemm.hip.jinja", "gemm/few_rows.h", rows=4),
    "hip-gemm/projection": in_hip(_projection, "gemm/packed/projection.h"),
    **{f"hip-gemm/{name}-weights": _packed_in_hip(name) for name in PACKED_ROWS},
}
