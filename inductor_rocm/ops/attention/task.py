"""What the tuner asks of attention."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from inductor_rocm.heuristics import AttentionConfig
from inductor_rocm.heuristics.targets import MIB
from inductor_rocm.ops.attention import launches
from inductor_rocm.ops.attention.operands import AttentionOperands
from inductor_rocm.ops.attention.problem import AttentionProblem
from inductor_rocm.tuning.launch import Launch
from inductor_rocm.tuning.plan import halved
from inductor_rocm.tuning.rivals import Rivals
from inductor_rocm.tuning.task import Task, serves
from inductor_rocm.tuning.tensors import DIVISORS, Dim
from inductor_rocm.tuning.vendor.prober import Prober

_SEGMENT_BYTES = 20 * MIB  # what the allocator may take for one tensor of a few MiB
_FILLING_ROWS_PER_CU = 2 * 128
_LEAST_LENGTH = 1024  # with less, a tile's start and end would outweigh its loop


@serves(AttentionProblem)
class AttentionTask(Task[AttentionProblem, AttentionConfig]):
    operands_type = AttentionOperands
    free_settings = ("block_m", "block_n", "num_warps", "num_stages", "splits")

    def triton_configs(self) -> Sequence[AttentionConfig]:
        return self.problem.ranked(self.target)

    def launches(self, config: AttentionConfig) -> Sequence[Launch]:
        return launches.attention_launches(self.problem, config, self.target.chip)

    def sources(self) -> list[str]:
        return [template.source for template in launches.templates(self.problem)]

    def arithmetic(self) -> str:
        return self.target.chip.arithmetic(self.problem.dtype)

    def rivals(self, prober: Prober) -> Rivals:
        rival = self.problem.rival
        return Rivals.own(f"PyTorch's {rival} attention") if rival else Rivals()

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

    def family(self) -> str:
        sizes = {name: getattr(self.problem, name) for name in ("batch", "queries", "keys")}
        return str(replace(self.problem, **{name: x.rounded_up for name, x in sizes.items()}))

    def temporary_bytes(self) -> int:
        """PyTorch allocates its results, sums some in fp32, and widens and pads the mask."""
        timed, rival = self.problem, self.problem.rival
        if rival is None:
            return 0
        tensors = timed.tensors()
        dense = {name: tensors[name].dense_bytes for name in ("q", "k", "v", "result")}
        count = 3 * dense["result"] + dense["q"]
        if timed.head_dim % 8:
            count += sum(dense.values())
        if timed.kernel == "dq":
            count += 4 * (dense["q"] + timed.group * (dense["k"] + dense["v"]))
        if rival.repeats_heads:
            count += timed.group * (dense["k"] + dense["v"])
        if mask := tensors.get("mask"):
            rows = timed.queries.value if rival.has_triangle and not mask.strides[2].value else 1
            count += 2 * rows * mask.span * (tensors["q"].item_bytes + rival.has_triangle)
            count += 2 * mask.dense_bytes * ("dmask" in tensors)
        return count + 2 * _SEGMENT_BYTES


def _rows(problem: AttentionProblem) -> int:
    length = problem.queries if problem.kernel in ("forward", "dq") else problem.keys
    return problem.batch.value * problem.heads.value * length.value


def _halved(size: Dim, period: int) -> Dim:
    return halved(size, period * (size.divisor or 1))


def _shorter(length: Dim) -> Dim:
    """Halve the length, keeping its remainder modulo the largest tile."""
    half = halved(length, DIVISORS[0])
    return half if half.value >= _LEAST_LENGTH else length
