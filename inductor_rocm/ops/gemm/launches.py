"""The launches that compute a GEMM in Triton."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.ops.gemm.problem import GemmProblem
from inductor_rocm.templates import triton_source
from inductor_rocm.tuning.launch import (
    Arithmetic,
    Finish,
    Launch,
    Measure,
    Scratch,
    SumOfPlanes,
    TritonLaunch,
    TritonTemplate,
    tile_constants,
)

NAME = "gemm"
_MAX_GRID_Y = 65535
_FEW_ROWS = 16


def source(problem: GemmProblem, weights: str) -> str:
    """Fill the template's four slots."""
    several = "gated" if problem.gated else "siblings" if problem.siblings else None
    return triton_source(
        "gemm/gemm",
        tile_map=f"gemm/tiles/{several or 'dense'}",
        a="gemm/rows/plain",
        b=f"gemm/weights/{weights}",
        finish=f"gemm/finish/{several or 'one'}",
    )


def dense_template(problem: GemmProblem) -> TritonTemplate:
    return TritonTemplate(NAME, source(problem, "dense"), grid)


class Outputs(NamedTuple):
    """With K split, the first kernel stores bare sums, and a second one finishes each output."""

    stored: list[str]  # by the first kernel, for each matmul
    planes: dict[str, Scratch]
    sums: list[Launch]


def outputs(problem: GemmProblem, config: GemmConfig) -> Outputs:
    parts = problem.named_parts()
    if config.split_k == 1:
        return Outputs([*problem.outputs], {}, [])
    rank, dtype = 2 + bool(problem.batch), "int32" if problem.dtype == "int8" else "fp32"
    planes = {
        f"sums{n}": Scratch([config.split_k, *(Measure(f"out{n}", a) for a in range(rank))], dtype)
        for n in parts
    }
    sums: list[Launch] = [
        SumOfPlanes(planes=f"sums{number}", output=f"out{number}", finish=part.finish(number))
        for number, part in parts.items()
    ]
    return Outputs([*planes], planes, sums)


def triton_launches(
    problem: GemmProblem, config: GemmConfig, chip: Chip, template: TritonTemplate
) -> list[Launch]:
    if problem.gated:
        return [_gated_launch(problem, config, chip, template)]
    (first, *further), planes, sums = outputs(problem, config)
    arguments = ["a", *problem.weight_names()]
    for (number, part), output in zip([*problem.named_parts().items()][1:], further, strict=True):
        finish = [] if sums else part.finish(number).operands
        arguments += [*part.weight_names(number), *finish, output]
    arguments += ["thin_a", "thin_b"] * bool(problem.thin)
    matmul = TritonLaunch(
        template=template,
        config=config,
        constants=constants(problem, config, chip),
        arguments=arguments,
        writes=further,
        output=first,
        finish=Finish() if sums else problem.finish(),
        scratch=planes,
    )
    return [matmul, *sums]


def for_each_matmul(problem: GemmProblem, config: GemmConfig) -> GemmConfig:
    """A gated pair shares the columns of a tile."""
    return replace(config, block_n=config.block_n // 2) if problem.gated else config


def _gated_launch(
    problem: GemmProblem, config: GemmConfig, chip: Chip, template: TritonTemplate
) -> Launch:
    parts = problem.named_parts()
    weights = [name for number, part in parts.items() for name in part.weight_names(number)]
    return TritonLaunch(
        template=template,
        config=config,
        constants=constants(problem, for_each_matmul(problem, config), chip)
        | {"SIBLING_TILES_N": 0, "GATED": 1},
        arguments=["a", *weights, *(f"bias{number}" for number in parts if problem.bias)],
        output="out",
    )


def constants(problem: GemmProblem, config: GemmConfig, chip: Chip) -> dict[str, Any]:
    """The traced value of a dynamic size affects only speed."""
    dtype, rows = problem.arithmetic(chip), problem.m.value
    sums_coarsely = dtype == "fp8" and chip.backend == "cuda" and not problem.fast_sums
    finishes_siblings = bool(problem.siblings) and config.split_k == 1
    return {
        **tile_constants(config),
        "EVEN_M": problem.m.is_multiple_of(config.block_m),
        "EVEN_N": all(part.n.is_multiple_of(config.block_n) for part in problem.parts()),
        "EVEN_K": problem.k.is_multiple_of(config.block_k),
        "EVEN_SPLIT": problem.k.is_multiple_of(config.block_k * config.split_k),
        "MASKED_STEPS": False,
        "FEW_ROWS": rows < config.block_m,
        # B is read once, so caching it would only push out A.
        "STREAM_B": rows <= min(config.block_m, _FEW_ROWS) and not problem.m.dynamic,
        "BATCHED": problem.batch is not None,
        "SIBLINGS": len(problem.siblings),
        "SIBLING_TILES_N": sum(-(-part.n.value // config.block_n) for part in problem.siblings),
        "SIBLING_BIASES": finishes_siblings and problem.bias is not None,
        "WITH_EPILOGUE": problem.siblings_with_epilogue,
        "THIN_RANK": problem.thin.k.value if problem.thin else 0,
        "THIN_FACTOR": float(problem.thin.alpha) if problem.thin else 1.0,
        "UNMARKED": repr(" ".join(_unmarked_operands(problem))),
        "ACC_TYPE": "tl.int32" if problem.dtype == "int8" else "tl.float32",
        "WIDEN_FP8": problem.dtype == "fp8" and dtype != "fp8",
        "PRECISION": repr("tf32" if dtype == "tf32" else "ieee"),
        "SUM_BY_STEP": dtype == "fp32" or sums_coarsely,
        "PIN_RESULT": bool(chip.matrix_unit) and dtype in chip.matrix_dtypes,
    }


def _unmarked_operands(problem: GemmProblem) -> list[str]:
    """The operands that the compiler must not be told are under 2 GiB.

    With constant strides it proves their offsets small by itself, and moves their addresses with
    scalar instructions. Told that a whole tensor is small, it moves every lane's offset instead.
    """
    operands = {"A": problem.a} | {
        f"B{n}": part.b for n, part in problem.named_parts().items() if "b" in part.weight_names()
    }
    return [name for name, x in operands.items() if not any(s.dynamic for s in x.strides[-2:])]


def grid(
    size: Sequence[Any], meta: Mapping[str, Any], cdiv: Arithmetic, maximum: Arithmetic
) -> tuple[Any, ...]:
    *outer, m, n = size
    tiles_n = cdiv(n, meta["BLOCK_N"]) + meta.get("SIBLING_TILES_N", 0)
    workgroups = cdiv(m, meta["BLOCK_M"]) * tiles_n * meta["SPLIT_K"]
    if not meta["BATCHED"]:
        return workgroups, 1, 1
    layers = maximum(cdiv(outer[-1], _MAX_GRID_Y), 1)
    return workgroups, cdiv(outer[-1], layers), layers
