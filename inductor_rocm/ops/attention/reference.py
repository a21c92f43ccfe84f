"""Some rows of what an attention kernel writes, in plain PyTorch and float64 on the host.

They take memory linear in the length, and no library on the GPU.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from inductor_rocm.ops.attention.dropout import kept_scale, survives
from inductor_rocm.ops.attention.formulas.evaluation import Evaluation, capped
from inductor_rocm.ops.attention.formulas.formula import PLAIN, Formula
from inductor_rocm.tuning.problem import Expected, Tensors, Where

_LOG2_E = math.log2(math.e)
_BLURRED = 2.0**17  # from this peak on, as a mask may cause, fp32 loses the scores' differences
_SHARP = 32  # up to this peak, the rounding of a biased score is within the usual tolerance


class Softmax(NamedTuple):
    causal: bool
    scale: float
    dropout: float
    peak_scale: float  # from a peak, as the statistics hold it, to a score
    formula: Formula = PLAIN


def reference(tensors: Tensors, output: str, where: Where, softmax: Softmax) -> Expected:
    """Each kernel is held to its own inputs, which for the backward pass include the statistics."""
    planes, (batches, heads, rows, *columns) = where[:1], where[output == "stats" :]
    rule = _by_key if output in ("dk", "dv") else _by_query
    parts = [
        rule(tensors, output, b, h, rows, softmax) for b in batches.tolist() for h in heads.tolist()
    ]
    both = [torch.stack(each).unflatten(0, (len(batches), -1)) for each in zip(*parts, strict=True)]
    if output == "stats":
        return Expected(*(each.movedim(2, 0)[planes[0]] for each in both))
    return Expected(*(each[..., columns[0]] if columns else each for each in both))


def _by_query(
    tensors: Tensors, output: str, batch: int, head: int, queries: torch.Tensor, softmax: Softmax
) -> Expected:
    patch = _Patch(tensors, batch, head, softmax, queries=queries)
    if output in ("dq", "delta", "dsinks"):
        out, dout = patch.by_query("result"), patch.by_query("dout")
        delta = (out * dout).sum(1)
        size = dout.norm(dim=1) * out.abs().amax(1)
        if output == "delta":
            return Expected(delta, size)
        if output == "dsinks":
            weights, sizes = patch.saved_weights(patch.by_query("sinks"))
            return Expected(-weights[:, 0] * delta, sizes[:, 0] * size)
        return _weighted(*patch.score_gradients(delta), patch.by_key("k") * softmax.scale)
    scores = torch.cat([patch.scores, *map(patch.by_query, tensors.keys() & {"sinks"})], 1)
    peak = scores.amax(1, keepdim=True).nan_to_num(math.nan, math.inf, 0)
    total = (scores - peak).exp().sum(1, keepdim=True).clamp(min=1)  # 0 if no key is seen
    blur = _blur(peak)
    if output == "result":
        weights = (patch.scores - peak).exp() / total
        return _weighted(weights * patch.kept, weights * blur, patch.by_key("v"))
    one, two = [(peak + total.log()) * _LOG2_E], [peak / softmax.peak_scale, 1 / total]
    stats = torch.cat(one if len(tensors["stats"]) == 1 else two, 1)
    return Expected(stats.T, ((1 + stats.abs()) * blur).T)


def _by_key(
    tensors: Tensors, output: str, batch: int, kv_head: int, keys: torch.Tensor, softmax: Softmax
) -> Expected:
    def terms() -> Iterator[Expected]:
        group = tensors["q"].size(1) // tensors["k"].size(1)
        for head in range(kv_head * group, (kv_head + 1) * group):
            patch = _Patch(tensors, batch, head, softmax, keys=keys)
            if output == "dv":
                weights, sizes = patch.saved_weights(patch.scores)
                yield _weighted((weights * patch.kept).T, sizes.T, patch.by_query("dout"))
            else:
                gradients, sizes = patch.score_gradients(patch.by_query("delta"))
                yield _weighted(gradients.T, sizes.T, patch.by_query("q") * softmax.scale)

    values, magnitudes = map(torch.stack, zip(*terms(), strict=True))
    return Expected(values.sum(0), magnitudes.norm(dim=0))


def _blur(peak: torch.Tensor) -> torch.Tensor:
    return (peak.abs() / _SHARP).clamp(min=1).where(peak.abs() < _BLURRED, math.inf)


def leaves_of(tensors: Tensors) -> list[torch.Tensor]:
    return [tensor for name, tensor in tensors.items() if name.startswith("leaf")]


def _weighted(weights: torch.Tensor, sizes: torch.Tensor, rows: torch.Tensor) -> Expected:
    values = weights @ rows
    return Expected(values, (sizes.norm(dim=1, keepdim=True) * rows.abs().max()).expand_as(values))


class _Patch:
    """Some queries of one head against some of its keys. None stands for all of them."""

    def __init__(
        self,
        tensors: Tensors,
        batch: int,
        head: int,
        softmax: Softmax,
        queries: torch.Tensor | None = None,
        keys: torch.Tensor | None = None,
    ) -> None:
        self._tensors, self._batch, self._head, self._softmax = tensors, batch, head, softmax
        _, heads, length, _ = tensors["q"].shape
        self._kv_head = head // (heads // tensors["k"].size(1))
        self._queries, self._keys = (slice(None) if i is None else i for i in (queries, keys))
        rows = torch.arange(length, device="cpu")[self._queries]
        columns = torch.arange(tensors["k"].size(2), device="cpu")[self._keys]

        at = {name: torch.tensor(n, device="cpu") for name, n in (("b", batch), ("h", head))}
        self._by_key = Evaluation(at | {"n": columns[:, None]}, leaves_of(tensors))
        by_score = Evaluation(at | {"m": rows[:, None], "n": columns}, leaves_of(tensors))

        formula = softmax.formula
        self.scores = capped(self.by_query("q") @ self.by_key("k").T * softmax.scale, formula.cap)
        slopes = 1 - (self.scores / formula.cap).square() if formula.cap else 1.0
        self._slopes = by_score(formula.keep).double() * slopes  # of a score, by its product
        if "mask" in tensors:
            mask = tensors["mask"][batch, head, self._queries, self._keys].cpu()
            self.scores += mask.double().log() if mask.dtype == torch.bool else mask
        self.scores = by_score.scores(formula, self.scores)
        if softmax.causal:
            self.scores.masked_fill_(columns > rows[:, None], -math.inf)
        self.kept = torch.ones_like(self.scores)
        if dropout := softmax.dropout:
            kept = survives(tensors["seed"].cpu(), batch * heads + head, rows, columns, dropout)
            self.kept *= kept.double() * kept_scale(dropout)

    def by_query(self, name: str) -> torch.Tensor:
        return self._tensors[name][self._batch, self._head, self._queries].cpu().double()

    def by_key(self, name: str) -> torch.Tensor:
        stored = self._tensors[name][self._batch, self._kv_head, self._keys].cpu()
        formula = self._softmax.formula
        factor = formula.key_factor if name == "k" else formula.value_factor
        return self._by_key.restored(stored, factor, self._tensors["q"].dtype).double()

    def saved_weights(self, scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The softmax, as the forward pass's statistics give it, and its magnitudes."""
        stats = (
            self._tensors["stats"][:, self._batch, self._head, self._queries, None].cpu().double()
        )
        peak = stats[0] / _LOG2_E if len(stats) == 1 else stats[0] * self._softmax.peak_scale
        weights = (scores - peak).exp() * stats[1:].prod(0)
        return weights, (weights * _blur(peak)).nan_to_num(math.inf, math.inf)

    def score_gradients(self, delta: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return them, and how large they would be if nothing cancelled."""
        weights, sizes = self.saved_weights(self.scores)
        weights, dout, v = weights * self._slopes, self.by_query("dout"), self.by_key("v")
        typical = dout.norm(dim=1, keepdim=True) * v.square().mean().sqrt()
        return weights * (dout @ v.T * self.kept - delta[:, None]), sizes * typical
