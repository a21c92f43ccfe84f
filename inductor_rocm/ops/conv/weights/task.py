"""What the tuner asks of the gradient of a convolution's weights, and its launches."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from inductor_rocm.compat import triton_build
from inductor_rocm.heuristics.conv import ConvConfig
from inductor_rocm.heuristics.conv_weights import held_taps, rank_weights
from inductor_rocm.ops.conv import launches
from inductor_rocm.ops.conv.operands import ConvOperands, in_format
from inductor_rocm.ops.conv.task import ConvTask
from inductor_rocm.ops.conv.weights.problem import WeightsProblem
from inductor_rocm.support.quantities import power_of_two
from inductor_rocm.templates import triton_source
from inductor_rocm.tuning.launch import (
    Finish,
    Launch,
    TritonTemplate,
    as_inductor_builds,
    ceiling_quotient,
    tile_constants,
)
from inductor_rocm.tuning.operands import randomise
from inductor_rocm.tuning.problem import Tensors
from inductor_rocm.tuning.task import serves

NAME = "conv_weights"
_SAMPLED_CHANNELS = 5


class WeightsOperands(ConvOperands):
    def fill(self, name: str, memory: torch.Tensor, generator: torch.Generator) -> None:
        """The output gets about unit variance."""
        bound = math.sqrt(3) / self.problem.terms**0.25
        randomise(memory, -bound, bound, generator)

    def library(self, name: str | None = None) -> Tensors:
        problem, wanted = self.problem, [False, True, False]
        operands = (*self._library_operands, [0], *problem.geometry, wanted)
        return {"out": torch.ops.aten.convolution_backward(*operands)[1]}

    @functools.cached_property
    def _library_operands(self) -> list[torch.Tensor]:
        """Of the weights, it reads only the shape."""
        names = ("fine", "coarse") if self.problem.transposed else ("coarse", "fine")
        return [in_format(self.tensors[name], self.problem) for name in (*names, "out")]


@serves(WeightsProblem)
class WeightsTask(ConvTask):
    problem: WeightsProblem
    operands_type = WeightsOperands
    is_backward = True

    def triton_configs(self) -> Sequence[ConvConfig]:
        shape = self.problem.weights_shape()
        return as_inductor_builds(rank_weights(self.target, shape, triton_build.version()))

    def sources(self) -> list[str]:
        return [self._template().source]

    def _template(self) -> TritonTemplate:
        name = "weight_strips" if self.problem.is_direct else "weights"
        return TritonTemplate(NAME, triton_source(f"conv/{name}"), _grid)

    def launches(self, config: ConvConfig) -> Sequence[Launch]:
        problem = self.problem
        constants = tile_constants(config) | launches.geometry_constants(problem.axes)
        constants |= self._of_strips(config) if problem.is_direct else self._of_tiles(config)
        named = self._template(), config, constants, ["coarse", "fine"]
        return launches.with_sum(*named, problem.memory_orders()["out"], Finish())

    def _of_tiles(self, config: ConvConfig) -> dict[str, Any]:
        problem = self.problem
        coarse, fine = problem.group_coarse * config.merged, problem.group_fine * config.merged
        down = ceiling_quotient(coarse, config.block_m)
        across = ceiling_quotient(fine * problem.taps, config.block_n)
        return launches.matrix_constants(problem.dtype, self.target.chip) | {
            "MERGED": config.merged,
            "GROUP_COARSE": coarse,
            "GROUP_FINE": fine,
            "TAPS": problem.taps,
            "HIDES_RANGE": self.target.chip.backend == "cuda",
            "TILES_M": down,
            "TILES_N": across,
            "TILES": down * across * problem.groups // config.merged,
        }

    def _of_strips(self, config: ConvConfig) -> dict[str, Any]:
        problem, first = self.problem, self.problem.axes[0]
        held = held_taps(first.kernel)
        columns = ceiling_quotient(problem.groups * problem.group_coarse, config.block_n)
        return {
            "GROUPS": problem.groups,
            "GROUP_COARSE": problem.group_coarse,
            "GROUP_FINE": problem.group_fine,
            "STRIP": config.strip,
            "RAGGED": not problem.coarse_image[0].is_multiple_of(config.strip),
            "HELD": held,
            "HELD_LANES": power_of_two(held),
            "PLACES": launches.places(first._replace(kernel=held), config.strip),
            "TILES": columns * problem.group_fine * problem.taps // held,
        }

    def temporary_bytes(self) -> int:
        """As for the convolution, but the check copies a few whole channels."""
        fine, coarse, weights = (each.dense_bytes for each in self.problem.tensors().values())
        channels = self.problem.groups * self.problem.group_fine
        sample = _SAMPLED_CHANNELS * -(-fine // channels)
        if not self.library_allowed:
            return sample
        workspace = fine * self.problem.taps // self.problem.batch.value
        copies = (fine + coarse) * self.problem.packs + 2 * weights
        return sample + copies + max(fine + coarse + weights, workspace)


def _grid(size: Sequence[Any], meta: Mapping[str, Any], *_: Any) -> tuple[Any, ...]:
    return meta["TILES"] * meta["SPLIT_K"], 1, 1
