"""The GEMM template's parameters and launch grid."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.heuristics.chips import Chip

if TYPE_CHECKING:
    from inductor_rocm.autotune.gemm.problem import GemmProblem

NAME = "gemm"
_MAX_GRID_Y = 65535
_FEW_ROWS = 16
_WIDE_TYPES = {
    "fp16": "tl.float16",
    "bf16": "tl.bfloat16",
    "tf32": "tl.float32",
    "fp32": "tl.float32",
}


def constants(problem: GemmProblem, config: GemmConfig, chip: Chip) -> dict[str, Any]:
    """Return the compile-time constants. The traced value of a dynamic size affects only speed."""
    dtype = problem.arithmetic(chip)
    widens = problem.has_int8_weights or (problem.dtype == "fp8" and dtype != "fp8")
    sums_coarsely = dtype == "fp8" and chip.backend == "cuda" and not problem.fast_sums
    finishes_siblings = bool(problem.siblings) and config.split_k == 1
    rows = problem.m.value
    return {
        "TEMPLATE": repr(NAME),
        **tile_constants(config),
        "EVEN_M": problem.m.is_multiple_of(config.block_m),
        "EVEN_N": all(part.n.is_multiple_of(config.block_n) for part in problem.parts()),
        "EVEN_K": problem.k.is_multiple_of(config.block_k),
        "EVEN_SPLIT": problem.k.is_multiple_of(config.block_k * config.split_k),
        "FEW_ROWS": rows < config.block_m,
        # B is read once, so caching it would only push out A.
        "STREAM_B": rows <= min(config.block_m, _FEW_ROWS) and not problem.m.dynamic,
        "BATCHED": problem.batch is not None,
        "SIBLINGS": len(problem.siblings),
        "SIBLING_TILES_N": sum(-(-part.n.value // config.block_n) for part in problem.siblings),
        "SIBLING_SCALES": finishes_siblings and problem.scale_b is not None,
        "SIBLING_BIASES": finishes_siblings and problem.bias is not None,
        "UNMARKED": repr(" ".join(unmarked_operands(problem))),
        "ACC_TYPE": "tl.int32" if problem.dtype == "int8" else "tl.float32",
        "WIDEN_TO": _WIDE_TYPES[dtype] if widens else None,
        "FNUZ": problem.fp8_family == "fnuz",
        "PRECISION": repr("tf32" if dtype == "tf32" else "ieee"),
        "SUM_BY_STEP": dtype == "fp32" or sums_coarsely,
        "PIN_RESULT": bool(chip.matrix_unit) and dtype in chip.matrix_dtypes,
    }


def tile_constants(config: GemmConfig) -> dict[str, int]:
    return {
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "BLOCK_K": config.block_k,
        "GROUP_M": config.group_m,
        "SPLIT_K": config.split_k,
        "XCDS": config.xcds,
    }


def unmarked_operands(problem: GemmProblem) -> list[str]:
    """The operands that the compiler must not be told are small.

    With constant strides it proves their offsets small by itself, and moves their addresses with
    scalar instructions. Told that a whole tensor is small, it moves every lane's offset instead.
    """
    weights = {f"B{number or ''}": part.b for number, part in enumerate(problem.parts())}
    operands = {"A": problem.a, **weights}.items()
    return [name for name, each in operands if not any(s.dynamic for s in each.strides[-2:])]


def grid(
    output_size: Sequence[Any],
    meta: Mapping[str, Any],
    cdiv: Callable[[Any, Any], Any],
    maximum: Callable[[Any, Any], Any],
) -> tuple[Any, Any, Any]:
    """Return the launch grid. Sizes are integers or symbols, with arithmetic to match."""
    *outer, m, n = output_size
    tiles_n = cdiv(n, meta["BLOCK_N"]) + meta["SIBLING_TILES_N"]
    workgroups = cdiv(m, meta["BLOCK_M"]) * tiles_n * meta["SPLIT_K"]
    return workgroups, *batch_grid(outer[-1] if meta["BATCHED"] else None, cdiv, maximum)


def batch_grid(
    batch: Any, cdiv: Callable[[Any, Any], Any], maximum: Callable[[Any, Any], Any]
) -> tuple[Any, Any]:
    if batch is None:
        return 1, 1
    layers = maximum(cdiv(batch, _MAX_GRID_Y), 1)
    return cdiv(batch, layers), layers
