"""What the tuner asks of a convolution."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

from inductor_rocm.compat import conv as compat
from inductor_rocm.compat import triton_build
from inductor_rocm.heuristics.conv import ConvConfig, rank_conv
from inductor_rocm.ops.conv import launches, library
from inductor_rocm.ops.conv.operands import ConvOperands
from inductor_rocm.ops.conv.problem import ConvProblem
from inductor_rocm.tuning.launch import MAX_GRID_THREADS, Launch, as_inductor_builds
from inductor_rocm.tuning.rivals import Rivals
from inductor_rocm.tuning.task import Task, serves
from inductor_rocm.tuning.tensors import Dim
from inductor_rocm.tuning.vendor.prober import Prober

_FILLING_PIXELS = 2**15  # from here on any GPU is full, and the best config hardly changes
_MOST_PIXELS = 2**32
_NEARBY_FACTOR = 4
_SAMPLED_WINDOWS = 64  # of the input and of the weights, which the reference copies to the host


@serves(ConvProblem)
class ConvTask(Task[ConvProblem, ConvConfig]):
    operands_type = ConvOperands
    free_settings = ("block_m", "block_n", "block_k", "num_warps", "num_stages", "split_k")
    is_backward: ClassVar[bool] = False  # the library's backward pass has a probe of its own

    def triton_configs(self) -> Sequence[ConvConfig]:
        ranked = rank_conv(self.target, self.problem.shape(), triton_build.version())
        return list(filter(self._can_launch, as_inductor_builds(ranked)))

    def _can_launch(self, config: ConvConfig) -> bool:
        problem = self.problem
        if config.split_k > 1 and problem.dynamic:  # the partial sums might grow without limit
            return False
        width = problem.out_channels if problem.is_direct else problem.group_out
        tiles = problem.pixels / config.block_m * problem.out_channels / min(config.block_n, width)
        return tiles * config.num_warps * self.target.chip.wave_size <= MAX_GRID_THREADS

    def launches(self, config: ConvConfig) -> Sequence[Launch]:
        return launches.conv_launches(self.problem, config, self.target.chip)

    def sources(self) -> list[str]:
        kinds = (False, True)[: 1 + self.problem.is_direct]
        return [launches.template(has_strips).source for has_strips in kinds]

    def arithmetic(self) -> str:
        return self.target.chip.arithmetic(self.problem.dtype)

    def rivals(self, prober: Prober) -> Rivals:
        if self.has_kernel and (why := library.why_ruled_out(self.options)):
            return Rivals(note=why)
        return library.conv_rivals(self.problem.dtype, prober, backward=self.is_backward)

    def switches(self) -> dict[str, str]:
        return compat.library_switches() if self.library_allowed else {"conv_library": "none"}

    @property
    def library_allowed(self) -> bool:
        return library.why_ruled_out(self.options) is None

    def nearby(self) -> Iterator[tuple[str, float]]:
        own = self.problem.bucket
        for distance in range(1, _MOST_PIXELS.bit_length()):
            for bucket in (own >> distance, own << distance):
                is_near = 2**distance <= _NEARBY_FACTOR or min(bucket, own) >= _FILLING_PIXELS
                if is_near and 1 <= bucket <= _MOST_PIXELS:
                    yield self.problem.name(bucket), bucket / own

    def stand_ins(self) -> Iterator[ConvProblem]:
        """The batch is halved, and then the image's first axis, while the GPU stays full."""
        problem = self.problem
        while True:
            yield problem
            first, *rest = problem.image
            if problem.batch.value > 1:
                problem = replace(problem, batch=_halved(problem.batch))
            elif problem.out_image[0].value > 2 * problem.axes[0].kernel * problem.axes[0].dilation:
                problem = replace(problem, image=(_halved(first), *rest))
            else:
                return
            is_alike = problem.packs == self.problem.packs and problem.image[0].value > 1
            if problem.pixels < _FILLING_PIXELS or not is_alike:
                return

    def temporary_bytes(self) -> int:
        """The library's output and operands, its own copies in another format, and its workspace.

        No library says how large that is. We allow for one image, unfolded for a GEMM.
        """
        timed = self.problem
        sample = (
            _SAMPLED_WINDOWS * min(timed.groups, 16) * timed.terms * timed.tensors()["x"].item_bytes
        )
        if not self.library_allowed:
            return sample
        x, weight, out = (timed.tensors()[name].dense_bytes for name in ("x", "w", "out"))
        unfolded = out if timed.transposed else out * timed.in_channels // timed.out_channels
        workspace = unfolded * timed.taps // (timed.phases * timed.batch.value)
        return sample + (x + weight) * timed.packs + out + max(x + weight + out, workspace)


def _halved(size: Dim) -> Dim:
    half = -(-size.value // 2)
    return Dim(half, size.divisor and math.gcd(size.divisor, half))
