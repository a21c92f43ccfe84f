"""Under gradient checkpointing, torch 2.11 takes PyTorch's attention to draw random numbers.

It then hands each layer a generator, and no graph that has one is cached. So a fine-tuning script
compiles from the start at every run, though without dropout nothing is drawn.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch._functorch import partitioners
from torch.fx import GraphModule, Node

from inductor_rocm.compat.inductor_fixes.scope import corrects


@corrects(partitioners, "has_recomputable_rng_ops")
def _recomputes_draws(stock: Callable[[GraphModule], bool], joint: GraphModule) -> bool:
    recomputed = filter(partitioners.must_recompute, joint.graph.nodes)
    return stock(joint) and any(_draws(node, joint) for node in recomputed)


def _draws(node: Node, joint: GraphModule) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    call = node.normalized_arguments(joint, normalize_to_only_use_kwargs=True)
    chance = call.kwargs.get("dropout_p") if call else None
    return not (isinstance(chance, int | float) and chance == 0)
