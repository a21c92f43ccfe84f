"""Attention's tensors while it is tuned, and the call of PyTorch's fused kernel."""

from __future__ import annotations

import functools
import math

import torch

from inductor_rocm.compat import sdpa
from inductor_rocm.ops.attention.problem import AttentionProblem
from inductor_rocm.tuning import verify
from inductor_rocm.tuning.operands import Operands, randomise, without_broadcast
from inductor_rocm.tuning.plan import Plan
from inductor_rocm.tuning.problem import Tensors

_UNIT = math.sqrt(3)  # the bound of uniform numbers whose variance is 1
_BOUNDS = {"q": _UNIT, "k": _UNIT, "v": _UNIT, "result": 0.1, "dout": 4 * _UNIT}


class AttentionOperands(Operands[AttentionProblem]):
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
