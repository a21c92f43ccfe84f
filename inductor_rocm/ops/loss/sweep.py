"""Go through a head's rows a chunk at a time, for their losses and all the gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from inductor_rocm.ops.gemm.accumulating import add_product
from inductor_rocm.ops.loss import steps
from inductor_rocm.ops.loss.custom_ops import after
from inductor_rocm.ops.loss.plan import Chunks

_FP16_ROOM = 2**14  # for a row's largest gradient, whose terms add up to twice that
_ALIGNED_CLASSES = 16
_LOG2_E = math.log2(math.e)


class Stored(NamedTuple):
    """Logits that the graph stores in any case."""

    matrix: Tensor
    rows: Tensor  # for each row of the loss, its place in `matrix`
    done: int  # how many of the steps they have been through


class Results(NamedTuple):
    losses: Tensor  # of the rows
    gradients: list[Any]  # of `x`, of the weights and of each step's operand, or None
    unit: Any  # that the first two are given in


@dataclass(frozen=True)
class Sweep:
    """A row's loss is `-(own * log_p[label] + (spread * log_p).sum())`, or 0 if it is ignored."""

    chunks: Chunks
    x: Tensor  # rows x hidden
    weight: Tensor  # hidden x classes
    steps: Sequence[steps.Step]
    labels: Tensor
    is_counted: Tensor
    own: Tensor  # for each row
    spread: Tensor | None  # for each class
    stored: Stored | None = None

    def run(self, wanted: Sequence[bool], upstream: Tensor | None = None) -> Results:
        """With the gradients of the losses' sum, or of their dot product with `upstream`."""
        count, classes = self.x.shape[0], self.weight.shape[1]
        # Misaligned rows are loaded an element at a time. A weight that learns is not packed.
        more = -classes % _ALIGNED_CLASSES if wanted[1] and type(classes) is int else 0
        weight = F.pad(self.weight.T, (0, 0, 0, more)).T if more else self.weight
        is_by_class = self.weight.stride(0) == 1 or bool(more)
        unit = self._unit(upstream) if self.x.dtype == torch.float16 else 1.0
        losses, of_x = [], []
        sums: list[Any] = [None] * (len(wanted) - 1)
        earlier = [] if upstream is None else [upstream]
        for number in range(self.chunks.number):
            places = after(self._range(self.chunks.rows), earlier) + number * self.chunks.rows
            rows = places.clamp(max=count - 1)
            x, is_counted = _taken(self.x, rows), _taken(self.is_counted, rows) & (places < count)
            known = self._logits(x, weight, rows)
            factor = is_counted.float() * (1 if upstream is None else _taken(upstream, rows))
            loss, slope = self._cross_entropy(known[-1], rows, factor)
            losses.append(loss := loss.where(is_counted, 0))
            if any(wanted):
                slope, parts = steps.gradients(self.steps, known, slope, wanted[2:])
                slope = F.pad((slope * (1 / unit)).to(x.dtype), (0, more))
                of_x += [slope @ weight.T] if wanted[0] else []
                if wanted[1]:
                    sums[0] = add_product(sums[0], *(slope.T, x) if is_by_class else (x.T, slope))
                sums[1:] = map(_added, sums[1:], parts)
            earlier = [loss, *of_x[-1:], *(each for each in sums if each is not None)]
        if wanted[1] and is_by_class:
            sums[0] = sums[0][:classes].T
        places = self._range(count)
        whole = _taken(torch.cat(of_x), places) if of_x else None
        # Otherwise the partitioner could leave the gradients to the backward pass.
        return Results(after(_taken(torch.cat(losses), places), earlier), [whole, *sums], unit)

    def _range(self, count: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.arange(count, dtype=dtype, device=self.x.device)

    def _logits(self, x: Tensor, weight: Tensor, rows: Tensor) -> list[Any]:
        """Before each step and after the last, as far as they are known."""
        if stored := self.stored:
            logits = _taken(stored.matrix, _taken(stored.rows, rows))
            return steps.values(self.steps, stored.done, logits.float())
        bias = self.steps[0].operand if self.steps and self.steps[0].name == "add" else None
        classes = self.weight.shape[1]
        if torch.is_tensor(bias) and bias.dtype == x.dtype:  # it is added before the rounding
            bias = F.pad(bias.expand(classes), (0, weight.shape[1] - classes))
            return steps.values(self.steps, 1, torch.addmm(bias, x, weight)[:, :classes].float())
        return steps.values(self.steps, 0, (x @ weight)[:, :classes].float())

    def _cross_entropy(self, logits: Tensor, rows: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
        """The rows' losses, and their derivatives by the logits, times each row's `factor`."""
        labels, own = _taken(self.labels, rows), _taken(self.own, rows)
        at_label = torch.ops.aten._unsafe_index(logits, [self._range(rows.shape[0]), labels])
        # Inductor writes the slopes over the logits if they come last, and read few other tensors.
        labels, own, factor = (after(x, [at_label])[:, None] for x in (labels, own, factor))
        is_label = self._range(logits.shape[1], labels.dtype) == labels
        largest = logits.amax(-1, keepdim=True)
        # Given `exp`, Inductor saves a pass but takes three slow exponentials for each logit.
        shares = ((logits - largest) * _LOG2_E).exp2()
        total = shares.sum(-1, keepdim=True)
        log_sum = total.log()
        loss = own * (log_sum - (at_label[:, None] - largest))
        mass, target = own, own.where(is_label, 0)
        if self.spread is not None:
            loss = loss + (self.spread * (log_sum - (logits - largest))).sum(-1, keepdim=True)
            mass, target = mass + self.spread.sum(), target + self.spread
        slope = shares * (mass / total) - target
        return loss[:, 0], slope * factor

    def _unit(self, upstream: Tensor | None) -> Tensor:
        """The loss's scale is not known yet. So fill fp16's range, as far as nothing overflows."""
        mass = self.own.abs().amax() + (0 if self.spread is None else self.spread.abs().sum())
        mass = mass if upstream is None else mass * upstream.nan_to_num(0, 0, 0).abs().amax()
        largest = self.weight.abs().amax().float().clamp(min=1)
        bound = mass * largest * steps.steepest(self.steps) / _FP16_ROOM
        return bound.clamp(min=torch.finfo(bound.dtype).tiny)


def _taken(tensor: Tensor, rows: Tensor) -> Tensor:
    """Unlike a slice, this adds no guard on a dynamic length."""
    return torch.ops.aten._unsafe_index(tensor, [rows])


def _added(total: Tensor | None, part: Any) -> Tensor | None:
    return part if total is None else total + part
