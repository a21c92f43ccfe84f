"""The arithmetic between a head's matmul and its softmax, such as a bias or soft-capping."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Step(NamedTuple):
    name: str  # "add", "mul", "div" or "tanh"
    operand: Any = None  # a number, or a vector with one element or one for each class

    @property
    def learns(self) -> bool:
        return torch.is_tensor(self.operand) and self.operand.requires_grad

    @property
    def wide(self) -> Any:
        return self.operand.float() if torch.is_tensor(self.operand) else self.operand

    @property
    def can_be_undone(self) -> bool:
        is_number = isinstance(self.operand, int | float) and 0 < abs(self.operand) < math.inf
        return self.name in ("mul", "div") and is_number

    def applied(self, x: Tensor) -> Tensor:
        return x.tanh() if self.name == "tanh" else getattr(x, self.name)(self.wide)

    def undone(self, y: Tensor) -> Tensor:
        return y / self.operand if self.name == "mul" else y * self.operand


def can_start_after(steps: Sequence[Step]) -> bool:
    """Whether the derivative of these steps follows from their last result alone."""
    if any(step.learns and step.name != "add" for step in steps):
        return False
    names = [step.name for step in steps]
    later = steps[names.index("tanh") + 1 :] if "tanh" in names else ()
    return all(step.can_be_undone for step in later)


def values(steps: Sequence[Step], done: int, logits: Tensor) -> list[Any]:
    """The input of each step, and the last result. `logits` have been through `done` of them."""
    found: list[Any] = [logits]
    for step in steps[done:]:
        found.append(step.applied(found[-1]))
    for step in reversed(steps[:done]):
        is_known = step.can_be_undone and found[0] is not None
        found.insert(0, step.undone(found[0]) if is_known else None)
    return found


def gradients(
    steps: Sequence[Step], known: Sequence[Any], upstream: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor, list[Tensor | None]]:
    """Those of the matmul's result, and of each operand that is `wanted`."""
    found: list[Tensor | None] = [None] * len(steps)
    for at, step in reversed([*enumerate(steps)]):
        if step.name == "tanh":
            upstream = upstream * (1 - known[at + 1] * known[at + 1])
            continue
        if wanted[at]:
            terms = upstream if step.name == "add" else upstream * known[at]
            total = terms.sum(0).sum_to_size(step.operand.shape)
            found[at] = -total / step.wide / step.wide if step.name == "div" else total
        upstream = upstream if step.name == "add" else step.applied(upstream)
    return upstream, found


def steepest(steps: Sequence[Step]) -> Any:
    """A bound on the size of their derivative."""
    bound: Any = 1.0
    for step in (each for each in steps if each.name in ("mul", "div")):
        factor = abs(step.wide if step.name == "mul" else 1 / step.wide)
        bound = bound * (factor.amax() if torch.is_tensor(factor) else factor)
    return bound
