"""What the tuner asks of a projection, and its launch."""

from __future__ import annotations

import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from inductor_rocm import templates
from inductor_rocm.codegen.fuser.dtypes import cpp_type
from inductor_rocm.codegen.template import HipTemplate, Pairing
from inductor_rocm.compat import settings
from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.heuristics.gemm.packed import Lanes
from inductor_rocm.heuristics.gemm.projection import (
    ProjectionConfig,
    projection_clocks,
    rank_projection,
)
from inductor_rocm.ops.gemm import hip_launches, launches
from inductor_rocm.ops.gemm.packed import launches as packed
from inductor_rocm.ops.gemm.packed import sharing
from inductor_rocm.ops.gemm.packed.problem import PackedProblem
from inductor_rocm.ops.gemm.packed.task import PackedTask
from inductor_rocm.ops.gemm.projection.problem import ProjectionProblem
from inductor_rocm.tuning.launch import Arithmetic, GridRule, HipLaunch
from inductor_rocm.tuning.task import Shortlist, Task, serves

_BODY, _HEADER = "gemm/packed/projection.hip.jinja", "gemm/packed/projection.h"
MOST_CONFIGS = 64


class OnlyInHip(Task[Any, Any]):
    """What every task of the projection's kernel has in common."""

    free_settings = ("block_m", "block_n", "block_k", "num_warps", "num_stages", "teams")

    @abstractmethod
    def estimated_seconds(self, config: Any) -> float: ...

    def triton_configs(self) -> Sequence[GemmConfig]:
        return ()

    @functools.cached_property
    def shortlist(self) -> Shortlist:
        is_allowed = self.options.kernels != "triton" and settings.can_launch_hip()
        is_possible = is_allowed and self.runtime.hip_compiler_identity()
        return Shortlist(self.hip_configs() if is_possible else (), ())

    @property
    def has_kernel(self) -> bool:
        return bool(self.configs)

    def scratch_bytes(self, config: GemmConfig) -> int:
        return 0

    def stand_ins(self) -> Iterator[Any]:
        yield self.problem

    def family(self) -> str | None:
        """An epilogue may need any of its configs, so all are timed."""
        return None

    def _launch(self, tiles: Any, weights: PackedProblem, grid: GridRule, **own: Any) -> HipLaunch:
        """`own` has the template's name, its config for the report, and its body."""
        template = HipTemplate(
            threads=tiles.teams * tiles.num_warps * self.target.chip.wave_size,
            headers=[*packed.headers(weights), packed.LANES[Lanes(tiles.lanes)][1], _HEADER],
            max_width=1,
            hands_pairs=True,
            **own,
        )
        return HipLaunch(
            template=template,
            constants={"SPAN": tiles.teams * tiles.block_n},
            grid=grid,
            arguments=[name for name in self.problem.tensors() if name != "out"],
            scalars={},
            output="out",
        )


@serves(ProjectionProblem)
class ProjectionTask(OnlyInHip, PackedTask):
    """Where its kernel cannot serve, the matmuls are launched as usual."""

    problem: ProjectionProblem

    def hip_configs(self) -> Sequence[GemmConfig]:
        problem = self.problem
        granule = math.gcd(problem.granule, *(part.n.value for part in problem.parts()[:-1]))
        ranked = rank_projection(
            self.target, problem.streamed(self.target.chip), problem.staged_bytes
        )
        fitting = (each for each in ranked if granule % each.block_n == 0 and self._serves(each))
        return [*itertools.islice(fitting, MOST_CONFIGS)]

    def estimated_seconds(self, config: Any) -> float:
        problem, target = self.problem, self.target
        streamed = problem.streamed(target.chip)
        clocks = projection_clocks(target, streamed, config, problem.staged_bytes)
        return clocks / (target.clock_ghz * 1e9)

    def sources(self) -> list[str]:
        return [templates.text(_BODY), *shared_sources()]

    def launches(self, config: Any) -> Sequence[HipLaunch]:
        problem = self.problem
        parts: Any = problem.named_parts()
        is_dense = all(len(part.recipe.tensors) == 1 and part.bits >= 16 for part in parts.values())
        launch = self._launch(
            config,
            problem,
            _grid,
            name=launches.NAME if is_dense else packed.NAME,
            config=vars(config) | {"siblings": len(problem.siblings)},
            body=self._body(config),
            staging=problem.staging,
        )
        return [launch]

    def _body(self, config: ProjectionConfig) -> str:
        problem, tensors = self.problem, self.problem.tensors()

        def bias(name: str) -> str:
            if name not in tensors:
                return "0.0f"
            down, across = (stride.value for stride in tensors[name].strides)
            return f"float({name}[m * {down} + n * {across}])"

        def described(each: sharing.Sharing) -> dict[str, object]:
            *starts, columns = itertools.accumulate(each.widths, initial=0)
            return {
                "columns": columns,
                "place": sharing.place("column", starts),
                "first_column": sharing.own(starts),
                "decoder": each.weights,
                "bias": sharing.own(bias(f"bias{number}") for number in each.parts),
            }

        along_k = problem.layout[0] == "r"
        return templates.parsed(templates.text(_BODY)).render(
            T=cpp_type(problem.torch_dtype),
            settings=settings_of(config, problem.columns, problem.pairing),
            lanes=packed.LANES[Lanes(config.lanes)][0],
            staging=problem.staging,
            a_along_k=along_k,
            a_width=hip_launches.load_width(tensors["a"], -1 if along_k else -2),
            a_numbers=[each.value for each in (*tensors["a"].shape, *tensors["a"].strides)],
            parts=[*map(described, packed.shared_code(problem, config, self.target.chip))],
        )


def settings_of(config: ProjectionConfig, columns: int, pairing: Pairing) -> dict[str, int]:
    pairs = {"PERIOD": pairing.period, "DISTANCE": pairing.distance}
    return packed.settings(config) | {"TEAMS": config.teams, "COLUMNS": columns} | pairs


def shared_sources() -> list[str]:
    headers = (*dict(packed.LANES.values()).values(), _HEADER)
    included = templates.with_headers("".join(f'#include "{name}"\n' for name in headers))
    return [included, *packed.decoders()]


def _grid(
    size: Sequence[Any], constants: Mapping[str, Any], cdiv: Arithmetic, _: Arithmetic
) -> tuple[Any, ...]:
    return cdiv(size[-1], constants["SPAN"]), 1, 1
