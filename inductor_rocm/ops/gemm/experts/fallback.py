"""Train transformers' `grouped_mm_fallback` where its own backward pass cannot be traced."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import GraphModule

from inductor_rocm.compat import graphs

_FALLBACK = "transformers.grouped_mm_fallback"


def make_differentiable(module: GraphModule) -> None:
    """Older releases read the offsets on the host in that pass. Newer ones have an op for it."""
    for body in graphs.graph_modules(module):
        calls = [x for x in body.graph.nodes if str(x.target).removesuffix(".default") == _FALLBACK]
        trained = [*filter(graphs.requires_grad, calls)]
        if trained and not hasattr(torch.ops.transformers, "grouped_mm_fallback_backward"):
            for node in trained:
                graphs.retarget(node, _grouped_mm)
            body.recompile()


def _grouped_mm(input: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    return torch._grouped_mm(input, weight, offs.int()).contiguous()
