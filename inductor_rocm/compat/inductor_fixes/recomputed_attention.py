"""Under gradient checkpointing, torch 2.11 takes PyTorch's attention to draw random numbers.

It then hands each layer a generator, and no graph that has one is cached. So a fine-tuning script
compiles from the start at every run, though without dropout nothing is drawn.

Later releases know that. But they take any op with a `dropout_p` of 0 to draw nothing, and so
recompute a model's own op of that kind with other numbers.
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
    if not _is_seeded(node):
        return False
    if _is_custom(node):
        return True
    call = node.normalized_arguments(joint, normalize_to_only_use_kwargs=True)
    chance = call.kwargs.get("dropout_p") if call else None
    return not (isinstance(chance, int | float) and chance == 0)


def _is_seeded(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _is_custom(node: Node) -> bool:
    return getattr(node.target, "namespace", None) != "aten"


if hasattr(partitioners, "is_rng_op"):

    @corrects(partitioners, "is_rng_op")
    def _may_draw(stock: Callable[[Node], bool], node: Node) -> bool:
        return stock(node) or (_is_seeded(node) and _is_custom(node))
