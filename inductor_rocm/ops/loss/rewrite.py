"""Put the chunked computation in the place of a loss, while AOTAutograd traces it."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.fx import Node

from inductor_rocm.compat import graphs, joint_graph, settings
from inductor_rocm.compat.joint_graph import Circumstances
from inductor_rocm.compat.tape import Tape, name_of
from inductor_rocm.ops.loss import reading, steps
from inductor_rocm.ops.loss.function import chunked_loss
from inductor_rocm.ops.loss.plan import Chunks, plan
from inductor_rocm.ops.loss.reading import Head
from inductor_rocm.ops.loss.sweep import Stored
from inductor_rocm.runtime.base import RuntimeOf

_CROSS_ENTROPIES = ("cross_entropy", "cross_entropy_loss", "linear_cross_entropy")
_OF_LOG_PROBABILITIES = ("nll_loss", "nll_loss_nd", "gather", "take_along_dim")


def losses_in(nodes: list[Node]) -> list[Node]:
    """Those that may be one."""
    has_softmax = any(name_of(node).endswith("log_softmax") for node in nodes)
    names = _CROSS_ENTROPIES + _OF_LOG_PROBABILITIES * has_softmax
    return [node for node in nodes if node.op.startswith("call") and name_of(node) in names]


class Rewrite:
    """A reader of the tape. `notes` gets a line for each large head."""

    def __init__(
        self, tape: Tape, runtime: RuntimeOf, circumstances: Circumstances, notes: list[str]
    ) -> None:
        self._tape, self._runtime = tape, runtime
        self._circumstances, self._notes = circumstances, notes

    def __call__(self, node: Node, result: Tensor) -> Tensor:
        if name_of(node) not in (*_CROSS_ENTROPIES, *_OF_LOG_PROBABILITIES):
            return result
        runtime = self._runtime(result.device)
        if not (runtime and runtime.has_triton) or settings.leaves_ops_to_aten():
            return result
        with torch._C._DisableAutocast():
            is_whole = name_of(node) in _CROSS_ENTROPIES
            head = reading.read(self._tape.value(result), is_whole)
            loss = self._chunked(head, node, result.requires_grad) if head else None
            return result if loss is None else loss.to(result.dtype).reshape(result.shape)

    def _chunked(self, head: Head, node: Node, trains: bool) -> Tensor | None:
        users = self._tape.other_users([stage.value for stage in head.stages], node)
        if (users and not trains) or not (chunks := self._plan(head, trains, bool(users))):
            return None
        title = "A head of {}x{}".format(*map(joint_graph.example, head.weight.shape))
        if any(map(_leads_to_a_gradient, (user for each in users.values() for user in each))):
            self._notes.append(f"{title} stores its logits, as more than its loss trains on them.")
            return None
        size = f"{chunks.number} chunks of {joint_graph.example(chunks.rows)} rows"
        kept = " The graph needs its logits too, so they are stored once." * bool(users)
        self._notes.append(f"{title} and its loss are computed in {size}.{kept}")
        places = (at for at, stage in enumerate(head.stages) if stage.value in users)
        return chunked_loss(
            head, chunks, next(filter(None, (_stored(head, x) for x in places)), None)
        )

    def _plan(self, head: Head, trains: bool, is_stored: bool) -> Chunks | None:
        hidden, classes = map(joint_graph.example, head.weight.shape)
        if not (hidden and classes):
            return None
        # Training would hold the logits and their gradient.
        row_bytes = (1 + (trains and not is_stored)) * classes * head.weight.itemsize
        sum_bytes = 4 * hidden * classes * (trains and head.weight.requires_grad)
        return plan(head.criterion.labels.shape[0], row_bytes, sum_bytes, self._circumstances)


def _leads_to_a_gradient(node: Node) -> bool:
    pending, seen = [node], {node}
    for each in pending:  # the list grows
        if each.op == "output":
            return True
        if graphs.requires_grad(each):
            pending += each.users.keys() - seen
            seen.update(each.users)
    return False


def _stored(head: Head, at: int) -> Stored | None:
    """Read the logits from that stage, in place of computing them again, if that can be done."""
    stage, done = head.stages[at], head.steps(at + 1)
    tensor, (*shape, _) = stage.value.tensor, stage.value.shape
    is_matrix = stage.axis == len(shape) and joint_graph.is_contiguous(tensor)
    if not (is_matrix and at < head.softmax and stage.value.is_current):
        return None
    if not steps.can_start_after(done):
        return None
    places = torch.arange(math.prod(shape), device=tensor.device).view(*shape, 1)
    return Stored(tensor.detach().flatten(0, -2), head.rows(places, at)[:, 0], len(done))
