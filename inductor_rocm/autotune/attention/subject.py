"""What the tuner asks of attention."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from inductor_rocm.autotune import budget, verify
from inductor_rocm.autotune.attention.operands import DROPOUT, AttentionOperands
from inductor_rocm.autotune.attention.problem import OUTPUTS, AttentionProblem
from inductor_rocm.autotune.bench import Bench
from inductor_rocm.autotune.candidate import Candidate, Kernel, render
from inductor_rocm.autotune.offer import Offer
from inductor_rocm.autotune.plan import Plan, share_out, tensor_bytes
from inductor_rocm.autotune.routes import Routes
from inductor_rocm.autotune.subject import Subject
from inductor_rocm.autotune.tensors import Dim
from inductor_rocm.cache.store import Store
from inductor_rocm.compat import sdpa
from inductor_rocm.heuristics import AttentionConfig
from inductor_rocm.heuristics.targets import MIB
from inductor_rocm.templates import attention, triton_source

_SEGMENT_BYTES = 20 * MIB  # what the allocator may take for one tensor of a few MiB
_FILLING_ROWS_PER_CU = 2 * 128
_LEAST_LENGTH = 1024  # with less, a tile's start and end would outweigh its loop


class AttentionSubject(Subject[AttentionProblem, AttentionConfig]):
    free_settings = ("block_m", "block_n", "num_warps", "num_stages", "splits")

    def offer(self) -> Offer[AttentionConfig]:
        return Offer(self.problem.ranked(self.target))

    def candidate(
        self, config: AttentionConfig, timed: AttentionProblem | None = None
    ) -> Candidate:
        problem, chip = timed or self.problem, self.target.chip
        scale, dropout = problem.head_dim**-0.5, DROPOUT * problem.dropout
        constants = attention.constants(problem, config, chip, scale=scale, dropout=dropout)
        tensors, real_tensors = (
            each.tensors() | (each.partial_sums(config.splits) if config.splits > 1 else {})
            for each in (problem, self.problem)
        )

        def kernel(name: str, meta: Mapping[str, Any], output: str, launch: Any) -> Kernel:
            size = [dim.value for dim in tensors[output].shape]
            grid = attention.grid(size, meta, lambda a, b: -(-a // b), max)
            places = {"output": output, "grid": grid, "real_tensors": real_tensors}
            return render(name, meta, tensors, config=launch, chip=chip, **places)  # type: ignore[arg-type]

        name, output = attention.NAMES[problem.kernel], OUTPUTS[problem.kernel]
        if config.splits == 1:
            return Candidate(config, (kernel(name, constants, output, config),))
        merging = attention.merge_constants(constants)
        merge = kernel(attention.MERGE, merging, output, attention.MERGE_LAUNCH)
        return Candidate(config, (kernel(name, constants, "sums", config), merge))

    def operands(self, plan: Plan[AttentionProblem], device: torch.device) -> AttentionOperands:
        return AttentionOperands(plan, device)

    def least_seconds(self, timed: AttentionProblem) -> float:
        return verify.least_seconds(
            self.target,
            flops=timed.flops,
            dtype=self.target.chip.arithmetic(timed.dtype),
            output_bytes=timed.tensors()[OUTPUTS[timed.kernel]].dense_bytes,
        )

    def routes(self, bench: Bench, store: Store, deadline: float) -> Routes:
        rival = self.problem.rival
        return Routes.own(f"PyTorch's {rival} attention") if rival else Routes()

    def sources(self) -> list[str]:
        return [triton_source(attention.NAMES[self.problem.kernel]), triton_source(attention.MERGE)]

    def stand_ins(self) -> Iterator[AttentionProblem]:
        """Fewer heads while they still fill the chip, and then shorter sequences."""
        problem = self.problem
        enough = min(_rows(problem), _FILLING_ROWS_PER_CU * self.target.cus)
        while True:
            yield problem
            halves = [
                replace(problem, batch=_halved(problem.batch, 1)),
                replace(problem, heads=_halved(problem.heads, problem.group)),
                replace(problem, queries=_shorter(problem.queries), keys=_shorter(problem.keys)),
            ]
            smaller = [half for half in halves if half != problem]
            if not smaller:
                return
            # One that leaves the chip partly idle still tells a good config from a bad one.
            problem = next((half for half in smaller if _rows(half) >= enough), smaller[0])

    def temporary_bytes(self, timed: AttentionProblem) -> int:
        """PyTorch allocates its results, sums some in fp32, and widens and pads the mask."""
        if not timed.rival:
            return 0
        tensors = timed.tensors()
        dense = {name: tensors[name].dense_bytes for name in ("q", "k", "v", "result")}
        count = 3 * dense["result"] + dense["q"]
        if timed.head_dim % 8:
            count += sum(dense.values())
        if timed.kernel == "dq":
            count += 4 * (dense["q"] + timed.group * (dense["k"] + dense["v"]))
        if sdpa.REPEAT in timed.rival:
            count += timed.group * (dense["k"] + dense["v"])
        if mask := tensors.get("mask"):
            rows = (
                timed.queries.value
                if sdpa.TRIANGLE in timed.rival and not mask.strides[2].value
                else 1
            )
            count += (
                2 * rows * mask.span * (tensors["q"].item_bytes + (sdpa.TRIANGLE in timed.rival))
            )
            count += 2 * mask.dense_bytes * ("dmask" in tensors)
        return count + 2 * _SEGMENT_BYTES

    def plan(self, room: int) -> Plan[AttentionProblem] | None:
        splits = max(config.splits for config in self.offer().configs)
        for timed in self.stand_ins():
            sums = sum(map(tensor_bytes, timed.partial_sums(splits).values()))
            least, spare = sums * (splits > 1), room - self._needed_bytes(timed)
            if shares := share_out(spare, least, least, budget.flush_bytes(self.target)):
                return Plan(timed, *shares)
        return None


def _rows(problem: AttentionProblem) -> int:
    length = problem.queries if problem.kernel in ("forward", "dq") else problem.keys
    return problem.batch.value * problem.heads.value * length.value


def _halved(size: Dim, period: int) -> Dim:
    period *= size.divisor or 1
    periods, rest = divmod(size.value, period)
    return replace(size, value=(periods + 1) // 2 * period + rest)


def _shorter(length: Dim) -> Dim:
    """It stays as ragged as it was."""
    half = _halved(length, 256 // (length.divisor or 1))
    return half if half.value >= _LEAST_LENGTH else length
