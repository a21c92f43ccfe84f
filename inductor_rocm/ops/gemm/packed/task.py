"""What the tuner asks of a matmul with packed weights."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from inductor_rocm import templates
from inductor_rocm.compat import settings
from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.heuristics.gemm.footprint import MATRIX_SIDE
from inductor_rocm.heuristics.gemm.hip import HipGemmConfig, rank_tiled_hip_gemm
from inductor_rocm.heuristics.gemm.packed import MOST_ROWS, StreamConfig, rank_streamed
from inductor_rocm.ops.gemm import launches as dense_launches
from inductor_rocm.ops.gemm.operands import GemmOperands
from inductor_rocm.ops.gemm.packed import launches, reference, sampling
from inductor_rocm.ops.gemm.packed.problem import PackedProblem
from inductor_rocm.ops.gemm.packed.widening import WideningProblem, WideningTask
from inductor_rocm.ops.gemm.task import GemmTask
from inductor_rocm.tuning import standalone
from inductor_rocm.tuning.launch import Launch
from inductor_rocm.tuning.plan import Plan, total_bytes
from inductor_rocm.tuning.rivals import Rivals
from inductor_rocm.tuning.task import Shortlist, serves
from inductor_rocm.tuning.tensors import Tensor
from inductor_rocm.tuning.vendor.prober import Prober

_FEW_ROWS = 32  # for so few, writing the weights out takes several times as long as our kernel
_SAMPLED_COLUMNS = 4
_MOST_CONFIGS = 64  # of each HIP kernel


class PackedOperands(GemmOperands):
    problem: PackedProblem

    def __init__(self, plan: Plan[Any], device: torch.device) -> None:
        super().__init__(plan, device)
        largest = 0.0
        for number, part in self.problem.named_parts().items():
            assert isinstance(part, PackedProblem)
            columns = torch.arange(min(part.recipe.n, _SAMPLED_COLUMNS))
            largest = max(
                largest,
                part.sampled_weights(self.tensors, number, [columns]).std(correction=0).item(),
            )
            if (wide := self.tensors.get(f"b{number}")) is not None:
                stored = [self.tensors[name] for name in part.weight_names(number)]
                reference.widen(part.recipe, stored, wide, plan.spare_bytes)
        # The outputs get about unit variance, unless A would then be subnormal in fp16.
        if 0 < largest < math.inf:
            factor = min(max(1 / (largest * math.sqrt(self.problem.k.value)), 2**-10), 2**10)
            a = self.tensors["a"]
            a.as_strided([self.problem.tensors()["a"].span], [1]).mul_(factor)

    def fill(self, name: str, memory: torch.Tensor, generator: torch.Generator) -> None:
        for number, part in self.problem.named_parts().items():
            assert isinstance(part, PackedProblem)
            if name in (names := part.weight_names(number)):
                place = names.index(name)
                sampling.fill(part.recipe, place, memory[not part.aligned[place] :], generator)
                return
        super().fill(name, memory, generator)


@serves(PackedProblem)
class PackedTask(GemmTask):
    problem: PackedProblem
    operands_type = PackedOperands

    @property
    def streams(self) -> bool:
        return self.problem.m.value <= MOST_ROWS

    @property
    def takes_siblings(self) -> bool:
        """In HIP, only the kernel for a few rows does."""
        if self.options.kernels == "hip" and self.problem.siblings:
            return bool(self.hip_configs())
        return self.runtime.has_triton or self.streams

    @property
    def takes_gates(self) -> bool:
        """With a few rows, HIP's siblings are faster than Triton's gated pair."""
        return super().takes_gates and not (self.streams and self.shortlist.others)

    def may_gain_apart(self, config: GemmConfig) -> bool:
        """With a few rows no library competes, and one kernel streams one matrix or several."""
        is_streamed = isinstance(config, StreamConfig) and self.problem.m.value <= MATRIX_SIDE
        return self.options.tune == "full" or not is_streamed

    @functools.cached_property
    def shortlist(self) -> Shortlist:
        """HIP's kernels come first, as they take far fewer instructions to decode a weight."""
        triton, hip = found = super().shortlist
        is_first = hip and (self.problem.m.value <= _FEW_ROWS or self.target.chip.matrix_unit)
        return Shortlist(hip, triton) if is_first else found

    def hip_configs(self) -> Sequence[GemmConfig]:
        problem, chip = self.problem, self.target.chip
        if not problem.is_plain or not settings.can_launch_hip():
            return ()
        m, n, k, dtype = problem.m.value, problem.columns, problem.k.value, problem.arithmetic(chip)
        streamed, tiled = list[Any](), list[Any]()
        if chip.matrix_unit and problem.torch_dtype.itemsize == 2 and not problem.siblings:
            tiled = rank_tiled_hip_gemm(
                self.target, m=m, n=n, k=k, dtype=dtype, layout=problem.layout[0] + "c"
            )
        if self.streams or (chip.backend == "hip" and not tiled and not problem.siblings):
            streamed = rank_streamed(self.target, problem.streamed(chip))
        streamed, tiled = (
            [*itertools.islice(filter(self._serves, each), _MOST_CONFIGS)]
            for each in (streamed, tiled)
        )
        if m <= MATRIX_SIDE:
            return streamed + tiled
        return [
            config for pair in itertools.zip_longest(tiled, streamed) for config in pair if config
        ]

    def breadth(self, configs: Sequence[GemmConfig]) -> int:
        """The streaming kernel builds quickly, and its ranking knows little of each format."""
        return 2 if configs and isinstance(configs[0], StreamConfig) else 1

    def _serves(self, config: StreamConfig | HipGemmConfig) -> bool:
        parts: Any = self.problem.parts()
        chip = self.target.chip
        return self.problem.can_launch(config, chip) and all(
            launches.unit_for(each, config, chip) for each in parts
        )

    def launches(self, config: GemmConfig) -> Sequence[Launch]:
        if isinstance(config, StreamConfig | HipGemmConfig):
            return launches.hip_launches_for(self.problem, config, self.target.chip)
        return launches.triton_launches(self.problem, config, self.target.chip)

    @functools.cached_property
    def widenings(self) -> list[WideningTask]:
        """What writes each matmul's weights out for a library. With a few rows none competes."""
        competes = self.problem.m.value > _FEW_ROWS and self.problem.is_plain
        parts: Any = self.problem.parts() if competes else ()
        tasks = [WideningTask(WideningProblem(part), self.runtime, self.options) for part in parts]
        return tasks if all(task.has_kernel for task in tasks) else []

    def sources(self) -> list[str]:
        """The recipe is part of the problem's name. These turn it into a kernel."""
        headers = "".join(
            f'#include "{name}"\n'
            for name in (*dict(launches.LANES.values()).values(), launches.TILED)
        )
        hip = templates.text(launches.HIP_BODY), templates.with_headers(headers)
        return [dense_launches.source(self.problem, "packed"), *hip, *launches.decoders()]

    def scratch_bytes(self, config: GemmConfig) -> int:
        """Without writing a kernel, which takes a while."""
        planes = dense_launches.outputs(self.problem, config).planes
        return total_bytes(
            standalone.scratch([Launch(output="", scratch=planes)], self.problem.tensors()).values()
        )

    def rivals(self, prober: Prober) -> Rivals:
        return super().rivals(prober) if self.widenings else Rivals()

    @property
    def library_allowed(self) -> bool:
        return super().library_allowed and bool(self.widenings)

    def arena_tensors(self) -> dict[str, Tensor]:
        """With the weights again as a library needs them."""
        tensors = self.problem.tensors()
        for number, part in self.problem.named_parts().items() if self.widenings else ():
            tensors[f"b{number}"] = Tensor((part.k, part.n), part.b.strides, tensors["a"].dtype)
        return tensors

    def check_bytes(self) -> tuple[int, int]:
        return super().check_bytes() if self.widenings else (0, 0)

    def temporary_bytes(self) -> int:
        chunk = min(reference.CHUNK_WEIGHTS, self.problem.k.value * self.problem.columns)
        return super().temporary_bytes() + chunk * reference.BYTES_FOR_A_WEIGHT

    @property
    def workspace_bytes(self) -> int:
        return super().workspace_bytes if self.widenings else 0
