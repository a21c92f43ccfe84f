"""What the tuner asks of a matmul of experts, and its launch."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.heuristics.gemm.experts import SHARES, for_short_loops, in_turns
from inductor_rocm.heuristics.gemm.footprint import MATRIX_SIDE
from inductor_rocm.ops.gemm import launches
from inductor_rocm.ops.gemm.experts import library
from inductor_rocm.ops.gemm.experts.custom_op import Kind
from inductor_rocm.ops.gemm.experts.problem import ExpertsProblem
from inductor_rocm.ops.gemm.packed import launches as packed
from inductor_rocm.ops.gemm.packed import sampling
from inductor_rocm.ops.gemm.packed.problem import PackedProblem
from inductor_rocm.ops.gemm.task import GemmTask
from inductor_rocm.templates import triton_source
from inductor_rocm.tuning.launch import Arithmetic, Launch, TritonLaunch, TritonTemplate
from inductor_rocm.tuning.operands import Operands, randomise
from inductor_rocm.tuning.plan import Plan
from inductor_rocm.tuning.problem import Tensors
from inductor_rocm.tuning.rivals import Rivals
from inductor_rocm.tuning.task import Task, serves
from inductor_rocm.tuning.vendor.prober import Prober

NAME = "experts_gemm"
_UNEVENNESS = 0.6  # the deviation of the logarithm of an expert's load
_FEWEST_EXPERTS = 4  # in a smaller problem
_SAMPLED_COLUMNS = 4


class ExpertsOperands(Operands[ExpertsProblem]):
    checks_library = False  # it computes only the matmul

    def __init__(self, plan: Plan[ExpertsProblem], device: torch.device) -> None:
        super().__init__(plan, device)
        problem = self.problem
        if packing := problem.form.packing:  # the outputs get about unit variance
            stored = [self.tensors[name] for name in problem.weight_names]
            columns = torch.arange(min(problem.n.value, _SAMPLED_COLUMNS))
            size = packing.weights(stored, 0, columns).float().std().item() * problem.k.value**0.5
            a = self.tensors["a"].as_strided([problem.tensors()["a"].span], [1])
            a.mul_(min(max(1 / size, 2**-10), 2**10) if 0 < size < math.inf else 1)

    def fill(self, name: str, memory: torch.Tensor, generator: torch.Generator) -> None:
        problem, form, host = self.problem, self.problem.form, torch.Generator().manual_seed(0)
        if form.packing and name in problem.weight_names:
            at = problem.weight_names.index(name)
            step, length = form.packing.steps[at], form.packing.recipe.tensors[at].length
            for expert in range(form.experts if step else 1):
                own = memory[(not problem.aligned[at]) + expert * step :][:length]
                sampling.fill(form.packing.recipe, at, own, generator)
        elif name == "groups" and form.kind is not Kind.PICKED:
            loads = (torch.randn(form.experts, generator=host, device="cpu") * _UNEVENNESS).exp()
            total = (problem.k if form.kind is Kind.DEPTH else problem.m).value
            memory[: form.experts] = (loads.cumsum(0) / loads.sum() * total).round()
        elif name.endswith(("groups", "_rows")):
            count = problem.tensors()[name].shape[0].value
            bound = {"a_rows": problem.gathered, "out_rows": problem.m}.get(name)
            most = bound.value if bound else form.experts
            memory[:count] = (
                torch.randperm(max(count, most), generator=host, device="cpu")[:count] % most
            )
        else:
            small = math.sqrt(3 / problem.k.value)
            bounds = {"b": (-small, small), "scale_a": (0.25, 0.75), "scale_b": (0.25, 0.75)}
            randomise(memory, *bounds.get(name, (-1, 1)), generator)

    def library(self, name: str | None = None) -> Tensors:
        return {"out": torch._grouped_mm(self._rows, self.tensors["b"], self.tensors["groups"])}

    @functools.cached_property
    def _rows(self) -> torch.Tensor:
        a = self.tensors["a"]
        return a[self.tensors["a_rows"]] if self.problem.gathered else a


@serves(ExpertsProblem)
class ExpertsTask(Task[ExpertsProblem, GemmConfig]):
    operands_type = ExpertsOperands
    free_settings = GemmTask.free_settings

    def triton_configs(self) -> Sequence[GemmConfig]:
        problem, is_grouped = self.problem, self.problem.form.kind is Kind.ROWS
        ranked = in_turns(problem.typical(x).ranked(self.target) for x in SHARES[: 1 + is_grouped])
        if problem.form.kind is Kind.DEPTH:
            ranked = for_short_loops(ranked, problem.typical().k.value)
        # A tile of one row would be very slow if the rows grew.
        least = MATRIX_SIDE if is_grouped and problem.m.dynamic else 1
        usable = [config for config in ranked if config.block_m >= least]
        if not usable or usable[0].block_m > 1:
            return usable
        return in_turns(
            [x for x in usable if (x.block_m == 1) is is_one] for is_one in (True, False)
        )

    def breadth(self, configs: Sequence[GemmConfig]) -> int:
        """Tiles of one row build quickly, and the ranking hardly tells them apart."""
        return 2 if configs and configs[0].block_m == 1 else 1

    def rivals(self, prober: Prober) -> Rivals:
        return Rivals.own(library.TITLE) if self.library_allowed else Rivals()

    @property
    def library_allowed(self) -> bool:
        return self.options.library_allowed and library.takes(self.problem, self.target)

    def switches(self) -> dict[str, str]:
        return {"grouped_library": "own"} if self.library_allowed else {}

    def temporary_bytes(self) -> int:
        return sum(library.whole_bytes(self.problem)) * self.library_allowed

    def arithmetic(self) -> str:
        return self.problem.typical().arithmetic(self.target.chip)

    def stand_ins(self) -> Iterator[ExpertsProblem]:
        """A gated pair's first output could not be checked, so it has none."""
        yield (problem := self.problem)
        while not problem.halves and problem.form.experts >= 2 * _FEWEST_EXPERTS:
            yield (problem := problem.with_half_the_experts())

    def family(self) -> str | None:
        problem = self.problem
        gathered = problem.gathered and problem.gathered.rounded_up
        return str(replace(problem, m=problem.m.rounded_up, gathered=gathered))

    def sources(self) -> list[str]:
        return [self._source(), *(packed.decoders() if self.problem.form.packing else ())]

    def _source(self) -> str:
        problem = self.problem
        is_gathered = problem.gathered or problem.form.repeats > 1
        return triton_source(
            "gemm/gemm",
            tile_map="gemm/tiles/experts",
            a=f"gemm/rows/{'gathered' if is_gathered else 'plain'}",
            b=f"gemm/weights/{'packed' if problem.form.packing else 'dense'}",
            finish="gemm/finish/experts",
        )

    def launches(self, config: GemmConfig) -> Sequence[Launch]:
        problem, form, chip = self.problem, self.problem.form, self.target.chip
        typical, halves = problem.typical(), problem.halves or [range(0)]
        source = self._source()
        if isinstance(typical, PackedProblem):
            source = packed.with_decoders(source, typical, config, chip)
        constants = launches.constants(typical, launches.for_each_matmul(typical, config), chip)
        constants |= {
            "KIND": repr(form.kind.value),
            "BATCHED": form.kind is Kind.DEPTH,
            "MASKED_STEPS": form.kind is Kind.DEPTH,
            "EXPERTS": form.experts,
            "EXPERT_LANES": 1 << (form.experts - 1).bit_length(),
            "EXPERT_STEPS": form.packing.steps if form.packing else (),
            "ROWS_EACH": form.rows_each,
            "TILES_EACH": -(-form.rows_each // config.block_m),
            "REPEATS": form.repeats,
            "GATHERS": bool(problem.gathered),
            "SCALED": bool(problem.scales),
            "BIASED": bool(problem.bias),
            "SCATTERS": problem.scatters,
            "STARTS": tuple(each.start for each in halves),
            "STEP": halves[0].step,
            "GATED": len(halves) - 1,
            "UNMARKED": repr(""),
        }
        constants["EVEN_M"] &= form.kind is Kind.DEPTH
        tensors = problem.tensors()
        later = (x for x in ("scale_a", "scale_b", "bias", "bias_rows", "out_rows") if x in tensors)
        first = (x for x in ("a", "groups", "a_rows") if x in tensors)
        launch = TritonLaunch(
            template=TritonTemplate(NAME, source, _grid),
            config=config,
            constants=constants,
            arguments=[*first, *problem.weight_names * len(halves), *later],
            output="out",
        )
        return [launch]


def _grid(
    size: Sequence[Any], meta: Mapping[str, Any], cdiv: Arithmetic, maximum: Arithmetic
) -> tuple[Any, ...]:
    *batch, m, n = size
    tiles_m = cdiv(m, meta["BLOCK_M"])
    if meta["KIND"] == repr(Kind.PICKED.value):
        tiles_m = cdiv(m, meta["ROWS_EACH"]) * meta["TILES_EACH"]
    elif not batch:
        tiles_m += m + meta["EXPERTS"] - maximum(m, meta["EXPERTS"])
    return tiles_m * cdiv(n, meta["BLOCK_N"]), *(batch or [1]), 1
