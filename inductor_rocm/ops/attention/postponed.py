"""Trace both our attention and PyTorch's, and drop one later, once our candidates are built.

Only inference can do so. A backward pass would be traced for both.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from inductor_rocm.compat import graphs, hooks, joint_graph


def _either(first: torch.Tensor, second: torch.Tensor, question: int) -> torch.Tensor:
    """This body runs only where Inductor folds a frozen model's constants."""
    return _laid_out_like(first).copy_(first)


def _laid_out_like(tensor: torch.Tensor, *_: object) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


either = hooks.define("either_attention", _either, _laid_out_like)


class Postponed:
    """The choices that one of Dynamo's graphs has left open."""

    def __init__(self) -> None:
        self._questions: list[Callable[[], bool]] = []

    def choose(
        self, ours: torch.Tensor, theirs: torch.Tensor, prefers_ours: Callable[[], bool]
    ) -> torch.Tensor:
        """The choice is made at once if the model could tell the two apart by their strides."""
        axes = zip(ours.shape, ours.stride(), theirs.stride(), strict=True)
        if all(statically_known_true((n == 1) | (one == other)) for n, one, other in axes):
            return self._first_if(prefers_ours, ours, theirs)
        return self._first_if(lambda: True, *((ours, theirs) if prefers_ours() else (theirs, ours)))

    def _first_if(self, question: Callable[[], bool], *tensors: torch.Tensor) -> torch.Tensor:
        self._questions.append(question)
        return either(*tensors, len(self._questions) - 1)

    def settle(self, module: GraphModule) -> None:
        for body in graphs.graph_modules(module) if self._questions else ():
            for node in body.graph.find_nodes(op="call_function", target=either):
                first, second, question = node.args
                node.replace_all_uses_with(first if self._questions[question]() else second)
                _erase_with_its_inputs(node)
            body.recompile()


def _erase_with_its_inputs(node: Node) -> None:
    """Dead code elimination would keep PyTorch's kernel, which is marked as random."""
    pending = {node: None}
    while pending:
        node, _ = pending.popitem()
        is_pure = not (node.is_impure(impure_random=False) or joint_graph.works_in_place(node))
        if is_pure and not node.users:
            pending |= dict.fromkeys(node.all_input_nodes)
            node.graph.erase_node(node)
