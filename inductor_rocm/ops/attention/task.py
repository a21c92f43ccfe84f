"""What the tuner asks of attention."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from inductor_rocm.compat import sdpa
from inductor_rocm.heuristics import AttentionConfig
from inductor_rocm.heuristics.targets import MIB
from inductor_rocm.ops.attention import launches
from inductor_rocm.ops.attention.problem import AttentionProblem
from inductor_rocm.tuning import verify
from inductor_rocm.tuning.launch import Launch
from inductor_rocm.tuning.operands import Operands, randomise, without_broadcast
from inductor_rocm.tuning.plan import Plan, halved
from inductor_rocm.tuning.problem import Tensors
from inductor_rocm.tuning.rivals import Rivals
from inductor_rocm.tuning.task import Task
from inductor_rocm.tuning.tensors import DIVISORS, Dim
from inductor_rocm.tuning.vendor.prober import Prober

_UNIT = math.sqrt(3)  # the bound of uniform numbers whose variance is 1
_BOUNDS = {"q": _UNIT, "k": _UNIT, "v": _UNIT, "result": 0.1, "dout": 4 * _UNIT}
_SEGMENT_BYTES = 20 * MIB  # what the allocator may take for one tensor of a few MiB
_FILLING_ROWS_PER_CU = 2 * 128
_LEAST_LENGTH = 1024  # with less, a tile's start and end would outweigh its loop


class AttentionOperands(Operands[AttentionProblem]):
    """Attention's tensors while it is tuned, and the call of PyTorch's fused kernel."""

    def __init__(self, plan: Plan[AttentionProblem], device: torch.device) -> None:
        super().__init__(plan, device)
        problem, tensors = self.problem, self.tensors
        self.checks_library = not problem.dropout  # it drops other weights
        if problem.mask_kind == "bool":
            bits = without_broadcast(tensors["mask"]).view(torch.uint8)
            bits.bitwise_and_(7).clamp_(max=1)[..., 0] = 1  # every query sees a key
        if problem.is_backward:
            # Any values serve, so no forward pass is run. These keep the weights normal in fp16.
            keys = problem.keys.value
            planes = [math.log2(keys) / 2] if problem.stat_planes == 1 else [0, keys**-0.5]
            for plane, value in zip(tensors["stats"], planes, strict=True):
                plane.fill_(value)
        if problem.kernel == "dq":
            self._run_forward_where_sampled()

    def _run_forward_where_sampled(self) -> None:
        """For those queries, PyTorch's gradients are then the same as ours."""
        problem, tensors = self.problem, self.tensors
        where = verify.sample_places(problem, "result", tensors["result"].shape)
        planes = torch.arange(problem.stat_planes, device="cpu")
        for name, at in (("result", where), ("stats", [planes, *where[:3]])):
            values = problem.reference(tensors, name, at).values
            tensors[name][torch.meshgrid(*at, indexing="ij")] = values.to(tensors[name])

    def fill(self, name: str, memory: torch.Tensor, generator: torch.Generator) -> None:
        bound = _BOUNDS.get(name, 1)
        randomise(memory, -bound, bound, generator)

    def library(self, name: str | None = None) -> Tensors:
        """Against "dq" runs PyTorch's whole backward pass."""
        if not self.problem.is_backward:
            return {"result": self._library_forward()[0].detach()}
        out, inputs = self._graph
        return {"dq": torch.autograd.grad(out, inputs, self.tensors["dout"], retain_graph=True)[0]}

    @functools.cached_property
    def _graph(self) -> tuple[torch.Tensor, list[torch.Tensor]]:
        return self._library_forward()

    def _library_forward(self) -> tuple[torch.Tensor, list[torch.Tensor]]:
        problem = self.problem
        assert problem.rival is not None
        # Unlike `detach`, `data` hides from autograd that the rest of the arena is written to.
        inputs = [self.tensors[name].data.requires_grad_(problem.trains) for name in "qkv"]
        mask = without_broadcast(self.tensors["mask"].data) if problem.mask else None
        if mask is not None and "dmask" in self.tensors:
            inputs.append(mask := mask.detach().requires_grad_())
        q, k, v = inputs[:3]
        call = sdpa.SdpaCall(
            q, k, v, mask, problem.dropout, problem.causal, None, problem.group > 1
        )
        with torch.set_grad_enabled(problem.trains):
            return problem.rival.run(call), inputs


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
