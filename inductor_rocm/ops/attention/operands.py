"""Attention's tensors while it is tuned, and the call of PyTorch's fused kernel."""

from __future__ import annotations

import functools
import math

import torch

from inductor_rocm.compat import sdpa
from inductor_rocm.ops.attention.formulas import bounds
from inductor_rocm.ops.attention.formulas.evaluation import Evaluation
from inductor_rocm.ops.attention.formulas.terms import KEY, NO_BIAS
from inductor_rocm.ops.attention.problem import AttentionProblem
from inductor_rocm.ops.attention.reference import leaves_of
from inductor_rocm.ops.attention.skipping import BAND
from inductor_rocm.tuning import verify
from inductor_rocm.tuning.operands import Operands, randomise, without_broadcast
from inductor_rocm.tuning.plan import Plan
from inductor_rocm.tuning.problem import Tensors

_UNIT = math.sqrt(3)  # the bound of uniform numbers whose variance is 1
_BOUNDS = {"q": _UNIT, "k": _UNIT, "v": _UNIT, "result": 0.1, "dout": 4 * _UNIT}
_SLOPE = 2.0**-7


class AttentionOperands(Operands[AttentionProblem]):
    def __init__(self, plan: Plan[AttentionProblem], device: torch.device) -> None:
        super().__init__(plan, device)
        problem, tensors = self.problem, self.tensors
        self.checks_library = not problem.dropout  # it drops other weights
        if problem.mask_kind == "bool":
            bits = without_broadcast(tensors["mask"]).view(torch.uint8)
            bits.bitwise_and_(7).clamp_(max=1)[..., 0] = 1  # every query sees a key
        if "spans" in tensors:
            self._fill_spans()
        if problem.is_backward:
            # Any values serve, so no forward pass is run. These keep the weights normal in fp16.
            keys = problem.keys.value
            planes = [math.log2(keys) / 2] if problem.stat_planes == 1 else [0, keys**-0.5]
            for plane, value in zip(tensors["stats"], planes, strict=True):
                plane.fill_(value)
            if problem.formula.sight.bias != NO_BIAS:
                self._raise_peaks_to_the_bias()
        if problem.kernel == "dq":
            self._run_forward_where_sampled()

    def _at(self, **positions: torch.Tensor) -> Evaluation:
        """For every batch and head. The positions have the last two axes of the scores."""
        batch, heads = (self._numbers(count) for count in self.tensors["q"].shape[:2])
        leading = {"b": batch.view(-1, 1, 1, 1), "h": heads.view(-1, 1, 1)}
        return Evaluation(leading | positions, leaves_of(self.tensors))

    def _numbers(self, count: int) -> torch.Tensor:
        return torch.arange(count, device=self.tensors["q"].device)

    def _fill_spans(self) -> None:
        """Skip what the solved part of the formula hides, and apply the mask everywhere else."""
        problem, spans, survey = self.problem, self.tensors["spans"], self.problem.survey
        assert survey is not None
        length = (problem.queries if problem.kernel == "dkdv" else problem.keys).value
        spans.zero_()[..., 1] = length
        if survey.certain is None:
            first, last, _ = bounds.solve(survey.visible, problem.position)
            top = self._numbers(spans.size(2))[:, None] * BAND
            for field, term, rows in ((0, first, top), (1, last, top + BAND - 1)):
                if term is not None:
                    ends = self._at(m=rows, n=rows)(term).clamp(-field, length - field) + field
                    spans[..., field : field + 1] = ends

    def _raise_peaks_to_the_bias(self) -> None:
        """Or a large bias would overflow. Its largest is looked for among a few keys."""
        problem, peaks = self.problem, self.tensors["stats"][0]
        rows, last_key = self._numbers(problem.queries.value)[:, None], problem.keys.value - 1
        visible, _, bias, _ = problem.formula.sight
        first, last, _ = bounds.solve(visible, KEY)
        by_row = self._at(m=rows)
        for keys in (rows, *(rows.new_full((1, 1), last_key * step // 8) for step in range(9))):
            keys = keys.maximum(by_row(first)) if first else keys
            keys = keys.minimum(by_row(last)) if last else keys
            found = self._at(m=rows, n=keys.clamp(0, last_key))(bias).nan_to_num(0, 0, 0)
            torch.maximum(peaks, found.expand(*peaks.shape, 1)[..., 0], out=peaks)

    def _run_forward_where_sampled(self) -> None:
        """For those queries, PyTorch's gradients are then the same as ours."""
        problem, tensors = self.problem, self.tensors
        where = verify.sample_places(problem, "result", tensors["result"].shape)
        planes = torch.arange(problem.stat_planes, device="cpu")
        for name, at in (("result", where), ("stats", [planes, *where[:3]])):
            values = problem.reference(tensors, name, at).values
            tensors[name][torch.meshgrid(*at, indexing="ij")] = values.to(tensors[name])

    def fill(self, name: str, memory: torch.Tensor, generator: torch.Generator) -> None:
        """A formula gets a full cache, no padding, one document and small slopes."""
        bound = _BOUNDS.get(name, 1)
        if not name.startswith(("leaf", "seen")):
            randomise(memory, -bound, bound, generator)
        elif memory.is_floating_point():
            randomise(memory, _SLOPE, 2 * _SLOPE, generator)
        else:
            is_position = name != "seen" and self.problem.tensors()[name].span == 1
            past = self.problem.keys.value - self.problem.queries.value
            memory.fill_(max(past, 1) if is_position and memory.itemsize >= 4 else 1)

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
