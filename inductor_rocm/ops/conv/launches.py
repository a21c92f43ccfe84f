"""The launches that compute a convolution."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.heuristics.conv import ConvConfig
from inductor_rocm.ops.conv.problem import ConvProblem
from inductor_rocm.ops.conv.reference import Axis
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

_MAX_UNROLLED_TAPS = 7
_MAX_UNROLLED_STRIPS = 3


def template(has_strips: bool) -> TritonTemplate:
    return TritonTemplate(
        "conv", triton_source("conv/strips" if has_strips else "conv/conv"), _grid
    )


def conv_launches(problem: ConvProblem, config: ConvConfig, chip: Chip) -> list[Launch]:
    axes, finish = problem.memory_orders()["out"], Finish(bias="bias" if problem.bias else None)
    constants = _constants(problem, config, chip)
    constants |= _of_strips(problem, config) if config.strip else {}
    return with_sum(template(config.strip > 0), config, constants, ["x", "w"], axes, finish)


def with_sum(
    template: TritonTemplate,
    config: ConvConfig,
    constants: Mapping[str, Any],
    arguments: Sequence[str],
    axes: Sequence[int],
    finish: Finish,
) -> list[Launch]:
    """The template's launch, and if it splits K, the one that adds up the parts."""
    common: dict[str, Any] = {"template": template, "config": config, "constants": constants}
    common["arguments"] = arguments
    if config.split_k == 1:
        return [TritonLaunch(**common, output="out", axes=axes, finish=finish)]
    planes = Scratch([config.split_k, *(Measure("out", axis) for axis in axes)])
    return [
        TritonLaunch(**common, output="sums", scratch={"sums": planes}),
        SumOfPlanes(planes="sums", output="out", axes=axes, finish=finish),
    ]


def geometry_constants(axes: Sequence[Axis]) -> dict[str, Any]:
    names = ("kernel", "stride", "padding", "dilation")
    return {name.upper(): tuple(getattr(axis, name) for axis in axes) for name in names}


def matrix_constants(dtype: str, chip: Chip) -> dict[str, Any]:
    dtype = chip.arithmetic(dtype)
    return {
        "PRECISION": repr("tf32" if dtype == "tf32" else "ieee"),
        "SUM_BY_STEP": dtype == "fp32",
        "PIN_RESULT": bool(chip.matrix_unit) and dtype in chip.matrix_dtypes,
    }


def places(axis: Axis, strip: int) -> tuple[tuple[int, tuple[tuple[int, int], ...]], ...]:
    """Each input pixel that a strip reads, with the outputs and the taps that read it."""
    found = collections.defaultdict(list)
    for output, tap in itertools.product(range(strip), range(axis.kernel)):
        found[output * axis.stride + tap * axis.dilation].append((output, tap))
    return tuple((place, tuple(found[place])) for place in sorted(found))


def _constants(problem: ConvProblem, config: ConvConfig, chip: Chip) -> dict[str, Any]:
    """They hold for any batch and any size of image."""
    axes, is_direct, groups = problem.axes, config.block_k == 1, problem.groups // config.merged
    apart = 1 if is_direct else groups  # the groups that have tiles of their own
    tiles_n = -(-problem.out_channels // (apart * config.block_n))
    unrolls = not problem.transposed and axes[-1].kernel <= _MAX_UNROLLED_TAPS
    constants = tile_constants(config) | geometry_constants(axes)
    constants |= matrix_constants(problem.dtype, chip) | (
        {"PIN_RESULT": False} if is_direct else {}
    )
    return constants | {
        "TILES_N": tiles_n,
        "COLUMNS": tiles_n * apart * problem.phases,
        "MERGED": config.merged,
        "STRIP": config.strip,
        "GROUPS": groups,
        "GROUP_IN": problem.in_channels // groups,
        "GROUP_OUT": problem.out_channels // groups,
        "TRANSPOSED": problem.transposed,
        "TAP_PERIOD": tuple(axis.tap_period for axis in axes),
        # A remainder's first tap solves `tap * dilation = remainder + padding`, modulo the stride.
        "TAP_INVERSE": tuple(
            pow(axis.dilation * axis.tap_period // axis.stride, -1, axis.tap_period)
            for axis in axes
        ),
        "CHANNELS_LAST": problem.channels_last,
        "BOUND_ROWS": chip.backend == "hip",
        "UNROLL": axes[-1].kernel if unrolls else 1,
    }


def _of_strips(problem: ConvProblem, config: ConvConfig) -> dict[str, Any]:
    """A transposed convolution with no stride is a plain one with its taps in reverse."""
    axes, steps = problem.axes, problem.terms // problem.axes[0].kernel
    padding = (
        a.dilation * (a.kernel - 1) - a.padding if problem.transposed else a.padding for a in axes
    )
    return {
        "FLIPPED": problem.transposed,
        "PADDING": tuple(padding),
        "PLACES": places(axes[0], config.strip),
        "STEPS": steps,
        "UNROLL": steps if steps <= _MAX_UNROLLED_STRIPS else 1,
    }


def _grid(
    size: Sequence[Any], meta: Mapping[str, Any], cdiv: Arithmetic, maximum: Arithmetic
) -> tuple[Any, ...]:
    batch, *rest = size[meta["SPLIT_K"] > 1 :]
    image = rest[:-1] if meta["CHANNELS_LAST"] else rest[1:]
    if meta["STRIP"]:
        image[0] = cdiv(image[0], meta["STRIP"])
    elif meta["TRANSPOSED"]:
        image = [*map(cdiv, image, meta["STRIDE"])]
    return cdiv(batch * math.prod(image), meta["BLOCK_M"]) * meta["COLUMNS"] * meta["SPLIT_K"], 1, 1
