"""A head and its loss as one step of autograd's."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from inductor_rocm.ops.loss.custom_ops import checked_labels
from inductor_rocm.ops.loss.plan import Chunks
from inductor_rocm.ops.loss.reading import Criterion, Head
from inductor_rocm.ops.loss.sweep import Stored, Sweep


def chunked_loss(head: Head, chunks: Chunks, stored: Stored | None) -> Tensor:
    """In fp32, and with one axis if it is not reduced."""
    criterion, classes = head.criterion, head.weight.shape[1]
    labels = criterion.labels.long()
    is_counted = torch.ones_like(labels, dtype=torch.bool)
    if criterion.ignore_index is not None:
        is_counted = labels != criterion.ignore_index
    labels = checked_labels(labels.where(is_counted, 0), classes)
    weights = criterion.class_weights
    weights = labels.new_ones(classes, dtype=torch.float32) if weights is None else weights.float()
    own = torch.ops.aten._unsafe_index(weights, [labels]).where(is_counted, 0)
    sweep = Sweep(
        chunks=chunks,
        x=head.rows(head.x),
        weight=head.weight,
        steps=head.steps(),
        labels=labels,
        is_counted=is_counted,
        own=own * (1 - criterion.smoothing),
        spread=weights * (criterion.smoothing / classes) if criterion.smoothing else None,
        stored=stored,
    )
    operands = sweep.x, sweep.weight, *(step.operand for step in sweep.steps)
    is_on = torch.is_grad_enabled()
    wanted = [is_on and torch.is_tensor(each) and each.requires_grad for each in operands]
    return criterion.sign * _Loss.apply(sweep, criterion, own.sum(), wanted, *operands)


class _Loss(torch.autograd.Function):
    """The gradients are computed in the forward pass, and the backward pass only scales them.

    That cannot be done if each row has a factor of its own, and more than its input learns. Then
    the backward pass computes the logits again.
    """

    @staticmethod
    def forward(
        ctx: Any, sweep: Sweep, criterion: Criterion, count: Tensor, wanted: list[bool], *given: Any
    ) -> Tensor:
        ctx.sweep, ctx.reduction, ctx.count, ctx.wanted = sweep, criterion.reduction, count, wanted
        ctx.is_ahead = criterion.reduction != "none" or not any(wanted[1:])
        ctx.save_for_backward(
            *(each for each in given if torch.is_tensor(each) and not ctx.is_ahead)
        )
        losses, ctx.gradients, ctx.unit = sweep.run([each and ctx.is_ahead for each in wanted])
        if criterion.reduction == "none":
            return losses
        return losses.sum() / count if criterion.reduction == "mean" else losses.sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        sweep, gradients, unit = ctx.sweep, ctx.gradients, ctx.unit
        factor: Any = upstream[:, None] if ctx.reduction == "none" else upstream
        if ctx.reduction == "mean":  # of no rows it is NaN, and its gradients are zero
            factor = (upstream / ctx.count).where(sweep.is_counted.any(), 0)
        if ctx.saved_tensors:  # autograd raises an error here if one has been changed
            with torch._C._DisableAutocast():
                again = dataclasses.replace(sweep, stored=None).run(ctx.wanted, upstream)
            factor, (_, gradients, unit) = 1.0, again
        factors = [factor * unit] * 2 + [factor] * len(sweep.steps)
        pairs = zip(gradients, factors, strict=True)
        return None, None, None, None, *(None if x is None else x.float() * by for x, by in pairs)
