"""Packed experts with a row or two each, as in decoding, on the projection's HIP kernel."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from inductor_rocm import templates
from inductor_rocm.codegen.fuser.dtypes import cpp_type
from inductor_rocm.codegen.template import Pairing
from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.heuristics.gemm.packed import Lanes, Streamed
from inductor_rocm.heuristics.gemm.projection import (
    ProjectionConfig,
    projection_clocks,
    rank_projection,
)
from inductor_rocm.ops.gemm import hip_launches
from inductor_rocm.ops.gemm.experts.custom_op import Kind
from inductor_rocm.ops.gemm.experts.problem import ExpertsProblem
from inductor_rocm.ops.gemm.experts.task import NAME, ExpertsTask
from inductor_rocm.ops.gemm.packed import hip_decoder
from inductor_rocm.ops.gemm.packed import launches as packed
from inductor_rocm.ops.gemm.packed.problem import PackedProblem
from inductor_rocm.ops.gemm.projection import task as projection
from inductor_rocm.tuning.launch import Arithmetic, HipLaunch
from inductor_rocm.tuning.task import serves
from inductor_rocm.tuning.tensors import Dim

_BODY = "gemm/packed/experts.hip.jinja"
_MOST_ROWS_EACH = 2  # every row decodes its expert's weights, where a tile's rows would share that
_MOST_ROWS = 512


@dataclass(frozen=True, kw_only=True)
class StreamedProblem(ExpertsProblem):
    """It has no `halves`: a gate is an epilogue, which gets each element with its partner."""

    pairing: Pairing = field(default_factory=Pairing)  # hardly changes the time

    @classmethod
    def of(cls, problem: ExpertsProblem) -> StreamedProblem | None:
        most_rows = min(_MOST_ROWS_EACH * problem.busy_experts, _MOST_ROWS)
        if not problem.form.packing or problem.m.value > most_rows:
            return None
        if any(dim.dynamic for x in problem.tensors().values() for dim in (*x.shape, *x.strides)):
            return None
        return cls(**vars(replace(problem, halves=())))

    @property
    def one_row(self) -> PackedProblem:
        typical = self.typical()
        assert isinstance(typical, PackedProblem)
        return replace(typical, m=Dim(1))

    def __str__(self) -> str:
        return f"streamed {super().__str__()}"


@serves(StreamedProblem)
class StreamedTask(projection.OnlyInHip, ExpertsTask):
    """Where its kernel cannot serve, the Triton template does."""

    problem: StreamedProblem

    @functools.cached_property
    def _all_rows(self) -> Streamed:
        """To the cost model, the rows' experts lie side by side."""
        one = self.problem.one_row.streamed(self.target.chip)
        return one._replace(n=one.n * self.problem.m.value)

    def hip_configs(self) -> Sequence[GemmConfig]:
        one, chip = self.problem.one_row, self.target.chip
        # A gate's partner may be half a row away.
        granule = one.n.value // 2 if one.n.value % 2 == 0 else 0
        ranked = sorted(
            rank_projection(self.target, self._all_rows, 0), key=lambda x: granule % x.block_n > 0
        )
        usable = (each for each in ranked if packed.unit_for(one, each, chip))
        return [*itertools.islice(usable, projection.MOST_CONFIGS)]

    def breadth(self, configs: Sequence[GemmConfig]) -> int:
        return 2  # as for every streaming kernel

    def estimated_seconds(self, config: Any) -> float:
        clocks = projection_clocks(self.target, self._all_rows, config, 0)
        return clocks / (self.target.clock_ghz * 1e9)

    def sources(self) -> list[str]:
        return [templates.text(_BODY), *projection.shared_sources()]

    def launches(self, config: Any) -> Sequence[HipLaunch]:
        own = {"name": NAME, "config": vars(config), "body": self._body(config)}
        return [self._launch(config, self.problem.one_row, _grid, **own)]

    def _body(self, config: ProjectionConfig) -> str:
        problem, form, one = self.problem, self.problem.form, self.problem.one_row
        tensors, unit = problem.tensors(), packed.unit_for(one, config, self.target.chip)
        assert form.packing is not None
        assert unit is not None
        steps = zip(problem.weight_names, form.packing.steps, strict=True)
        pointers = (f"({name} + expert * {step})" for name, step in steps)
        decoder = hip_decoder.decoder(one.recipe, unit, one.torch_dtype, one.aligned)
        return templates.parsed(templates.text(_BODY)).render(
            T=cpp_type(one.torch_dtype),
            settings=projection.settings_of(config, problem.n.value, problem.pairing),
            lanes=packed.LANES[Lanes(config.lanes)][0],
            decoder=decoder.text(one.recipe.n, pointers),
            is_picked=form.kind is Kind.PICKED,
            experts=form.experts,
            run=math.isqrt(form.experts),
            rows_each=form.rows_each,
            repeats=form.repeats,
            gathers=bool(problem.gathered),
            scatters=problem.scatters,
            k=problem.k.value,
            a_width=hip_launches.load_width(tensors["a"], -1),
            a_strides=[each.value for each in tensors["a"].strides],
            bias_strides=problem.bias and [each.value for each in problem.bias.strides],
        )


def _grid(
    size: Sequence[Any], constants: Mapping[str, Any], cdiv: Arithmetic, _: Arithmetic
) -> tuple[Any, ...]:
    return cdiv(size[1], constants["SPAN"]), size[0], 1
