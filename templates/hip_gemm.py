"""The body of a HIP GEMM kernel: one problem's sizes and config, handed to the code in hip/."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.heuristics.hip import HipGemmConfig
from inductor_rocm.templates import hip_source, parsed

if TYPE_CHECKING:
    from inductor_rocm.autotune.gemm.problem import GemmProblem
    from inductor_rocm.autotune.tensors import Dim, Tensor

Number = TypeVar("Number")

SOURCES = ("gemm.hip.jinja", "gemm.h", "few_rows.h", "matrix.h", "operand.h", "reduce.h", "core.h")
_TYPES = {"fp16": "half", "bf16": "bfloat16"}
_WIDTHS = (8, 4, 2, 1)  # of an access, in elements
_AXES = {"a": "mk", "b": "kn", "bias": "mn"}


def takes(problem: GemmProblem) -> bool:
    is_plain = problem.routable and not problem.has_int8_weights and not problem.siblings
    return problem.dtype in _TYPES and is_plain and not (problem.bias and problem.bias.dtype)


def header(config: HipGemmConfig) -> str:
    return "gemm.h" if config.uses_matrix_unit else "few_rows.h"


def numbers(
    a_size: Sequence[Number], n: Number, strides: Mapping[str, Sequence[Number]]
) -> dict[str, Number]:
    """Name the sizes and strides as the kernel does."""
    *batch, m, k = a_size
    named = {"m": m, "n": n, "k": k, **dict(zip(["batches"], batch, strict=False))}
    for tensor, steps in strides.items():
        axes = ["batch"] * len(batch) + list(_AXES[tensor])
        named |= {f"{tensor}_{axis}": step for axis, step in zip(axes, steps, strict=True)}
    return named


def dimensions(problem: GemmProblem) -> dict[str, Dim]:
    """The problem's numbers. Those that are dynamic are the kernel's scalar parameters."""
    tensors = problem.tensors()
    strides = {name: tensors[name].strides for name in _AXES if name in tensors}
    return numbers(tensors["a"].shape, problem.n, strides)


def output_width(problem: GemmProblem, config: HipGemmConfig, chip: Chip) -> int:
    """The most neighbours in a row of the output that one thread can finish at once."""
    held = 16 * 16 // chip.wave_size if config.uses_matrix_unit else config.block_n
    return next(width for width in _WIDTHS if width <= held and problem.n.is_multiple_of(width))


def body(problem: GemmProblem, config: HipGemmConfig, alpha: float = 1, beta: float = 1) -> str:
    tensors, waves_m = problem.tensors(), config.waves_m
    along_k = problem.layout[0] == "r", problem.layout[1] == "c"
    settings: dict[str, Any] = {"BLOCK_M": config.block_m, "BLOCK_N": config.block_n}
    if config.uses_matrix_unit:
        settings |= {"BLOCK_K": config.block_k, "BUFFERS": config.num_stages}
        settings |= {"WAVES_M": waves_m, "WAVES_N": config.num_warps // waves_m}
        settings |= {"GROUP_M": config.group_m, "XCDS": config.xcds}
    else:
        settings |= {"WAVES": config.num_warps, "STAGES": config.num_stages}
    return parsed(hip_source(SOURCES[0])).render(
        T=_TYPES[problem.dtype],
        constants={name: d.value for name, d in dimensions(problem).items() if not d.dynamic},
        settings=settings,
        product="tiled_product" if config.uses_matrix_unit else "few_row_product",
        a_along_k=along_k[0],
        b_along_k=along_k[1],
        a_width=_load_width(tensors["a"], -1 if along_k[0] else -2),
        b_width=_load_width(tensors["b"], -2 if along_k[1] else -1),
        batched=problem.batch is not None,
        biased=problem.bias is not None,
        alpha=_factor(alpha),
        beta=_factor(beta),
    )


def _load_width(tensor: Tensor, axis: int) -> int:
    """How many neighbours along `axis` are sure to be contiguous, aligned and all in bounds."""
    others = list(tensor.strides)
    step = others.pop(axis)
    if not tensor.aligned or step.dynamic or step.value != 1:
        return 1
    lengths = [tensor.shape[axis], *others]
    return next(width for width in _WIDTHS if all(dim.is_multiple_of(width) for dim in lengths))


def _factor(value: float) -> str:
    """C++ that multiplies what follows it by `value`."""
    if value == 1:
        return ""
    if math.isfinite(value):
        return f"float({float(value)!r}) * "
    return "not_a_number() * " if math.isnan(value) else f"{'-' * (value < 0)}infinity() * "
