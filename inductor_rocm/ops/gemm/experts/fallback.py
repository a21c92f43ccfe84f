"""Train transformers' `grouped_mm_fallback` where its own backward pass cannot be traced."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from inductor_rocm.compat import graphs

_FALLBACK, _ITS_BACKWARD = "transformers.grouped_mm_fallback", "grouped_mm_fallback_backward"


def make_differentiable(module: GraphModule) -> None:
    """Older releases read the offsets on the host in that pass. Newer ones have an op for it."""
    for body in graphs.graph_modules(module):
        calls = [x for x in body.graph.nodes if str(x.target).removesuffix(".default") == _FALLBACK]
        trained = [*filter(graphs.requires_grad, calls)]
        if trained and not hasattr(torch.ops.transformers, _ITS_BACKWARD):
            for node in trained:
                graphs.retarget(node, _grouped_mm)
            body.recompile()


def _grouped_mm(input: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    return _GroupedMm.apply(input, weight, offs)


class _GroupedMm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        context.save_for_backward(x, weight, ends)
        return torch.ops.transformers.grouped_mm_fallback(x, weight, ends)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, ends = context.saved_tensors
        if x.numel() == 0 or upstream.numel() == 0:
            return torch.zeros_like(x), torch.zeros_like(weight), None
        if weight.stride(-1) == 1:
            of_weight = torch._grouped_mm(x.T, upstream, ends.int())
        else:
            of_weight = torch._grouped_mm(upstream.T, x, ends.int()).mT
        of_x = torch.ops.transformers.grouped_mm_fallback(upstream, weight.mT, ends)
        return of_x, torch.empty_like(weight).copy_(of_weight), None
