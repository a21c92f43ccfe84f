"""Two small ops that the chunks need, and that Inductor must not see through."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from inductor_rocm.compat import indices, ir
from inductor_rocm.compat.hooks import Lowering, define

_BAD_LABEL = "a label of the cross entropy is neither a class nor ignore_index"


def _after(x: Tensor, earlier: Sequence[Tensor]) -> Tensor:
    """`x`, but not before `earlier` have been computed. So one chunk at a time is in memory."""
    return x.clone()


def _checked_labels(labels: Tensor, classes: int) -> Tensor:
    torch._assert_async(((labels >= 0) & (labels < classes)).all(), _BAD_LABEL)
    return labels.int()


def _check(_: Any, labels: ir.Node, classes: ir.Expr) -> ir.Node:
    return indices.within(labels, classes, _BAD_LABEL, wraps=False)


after = define("after", _after, lambda x, _: x.clone())
checked_labels = define("checked_labels", _checked_labels, lambda labels, _: labels.int())

LOWERINGS: dict[Any, Lowering] = {
    after: lambda _, x, earlier: ir.after(x, earlier),
    checked_labels: _check,
}
