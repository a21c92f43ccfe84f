"""The tensors that attention's candidates share, and the check of their answers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from inductor_rocm.autotune import verify
from inductor_rocm.autotune.attention.problem import AttentionProblem
from inductor_rocm.autotune.attention.reference import Patch
from inductor_rocm.autotune.operands import Operands, without_broadcast
from inductor_rocm.autotune.plan import Plan
from inductor_rocm.compat import sdpa
from inductor_rocm.heuristics import AttentionConfig

DROPOUT = 0.125  # stands in for any rate, as all take the same time
_SEED = 0x0123_4567_89AB_CDEF
_SPOTS = 8
_UNIT = math.sqrt(3)  # the bound of uniform numbers whose variance is 1
_BOUNDS = {"q": _UNIT, "k": _UNIT, "v": _UNIT, "result": 0.1, "delta": 1.0, "dout": 4 * _UNIT}
_WRITTEN = {"dq": ("dq", "delta"), "dkdv": ("dk", "dv")}
_LOG2_E = math.log2(math.e)


class _Spot(NamedTuple):
    """Some rows of an output."""

    name: str
    where: tuple[Any, ...]
    expected: torch.Tensor
    size: torch.Tensor  # of each row, if its terms did not cancel


class AttentionOperands(Operands[AttentionProblem]):
    def __init__(self, plan: Plan[AttentionProblem], device: torch.device) -> None:
        super().__init__(plan, device)
        problem, tensors = self.problem, self.tensors
        self._is_backward = problem.kernel in _WRITTEN
        self._of_library: dict[str, torch.Tensor] = {}
        if problem.dropout:
            tensors["seed"].fill_(_SEED)
        if problem.mask_kind == "bool":
            bits = without_broadcast(tensors["mask"]).view(torch.uint8)
            bits.bitwise_and_(7).clamp_(max=1)[..., 0] = 1  # every query sees a key
        if self._is_backward:
            # Any values serve, so no forward pass is run. These keep the weights normal in fp16.
            self._set_stats((...,), torch.tensor(problem.keys.value).double().log() / 2)
        heads = problem.kv_heads if problem.kernel == "dkdv" else problem.heads
        corners = {(0, 0), (problem.batch.value - 1, heads.value - 1)}
        spots = self._key_spots if problem.kernel == "dkdv" else self._query_spots
        self._spots = [spot for corner in corners for spot in spots(*corner)]

    def bounds(self, name: str) -> tuple[float, float] | None:
        bound = 1.0 if name == "mask" else _BOUNDS.get(name)
        return None if bound is None else (-bound, bound)

    def arguments(self, config: AttentionConfig) -> dict[str, torch.Tensor]:
        splits = config.splits
        return self.tensors | (
            self.borrowed(self.problem.partial_sums(splits)) if splits > 1 else {}
        )

    def library(self, name: str | None = None) -> None:
        """Against "dq" runs PyTorch's whole backward pass."""
        self._of_library = {}
        if self._is_backward:
            out, inputs = self._graph
            gradients = torch.autograd.grad(out, inputs, self.tensors["dout"], retain_graph=True)
            self._of_library = {"dq": gradients[0]}
        else:
            self._of_library = {"result": self._library_forward()[0].detach()}

    @functools.cached_property
    def _graph(self) -> tuple[torch.Tensor, list[torch.Tensor]]:
        return self._library_forward()

    def _library_forward(self) -> tuple[torch.Tensor, list[torch.Tensor]]:
        problem = self.problem
        # Unlike `detach`, `data` hides from autograd that the rest of the arena is written to.
        inputs = [self.tensors[name].data.requires_grad_(problem.trains) for name in "qkv"]
        mask = without_broadcast(self.tensors["mask"].data) if problem.mask else None
        if mask is not None and "dmask" in self.tensors:
            inputs.append(mask := mask.detach().requires_grad_())
        q, k, v = inputs[:3]
        dropout, grouped = DROPOUT * problem.dropout, problem.group > 1
        call = sdpa.Call(q, k, v, mask, dropout, problem.causal, enable_gqa=grouped)
        with torch.set_grad_enabled(problem.trains):
            return sdpa.run_rival(call, problem.rival), inputs

    @property
    def checks_library(self) -> bool:
        return not self.problem.dropout  # it drops other weights

    def wrong_answer(
        self, launch: Callable[[], object], references: Sequence[str | None]
    ) -> str | None:
        names = _WRITTEN.get(self.problem.kernel, ("result", "stats"))
        ours = {name: self.tensors[name].fill_(math.nan) for name in names if name in self.tensors}
        self._of_library = {}
        launch()
        outputs, one = self._of_library or ours, torch.ones((), dtype=torch.float64)
        errors = [verify.largest(output).cpu() * 0 * one for output in outputs.values()]
        for name, index, expected, size in self._spots:
            if name in outputs:
                got = outputs[name][index].cpu().double()
                if name == "stats":
                    got = self._logarithm_of_sum(got)
                errors.append(((got - expected).abs() / (size + 1e-30)).amax())
        terms = max(self.problem.queries.value, self.problem.keys.value) + self.problem.head_dim
        allowed = 2 * verify.tolerance(self.problem.dtype, terms)  # there are two products in a row
        return verify.judge(((error, one) for error in errors), allowed)

    def _patch(self, batch: int, head: int, **chosen: torch.Tensor) -> Patch:
        dropout = DROPOUT * self.problem.dropout
        return Patch(
            self.tensors, batch, head, causal=self.problem.causal, dropout=dropout, **chosen
        )

    def _logarithm_of_sum(self, stats: torch.Tensor) -> torch.Tensor:
        late = 1 if self.problem.mask_kind == "additive" else self.problem.head_dim**-0.5
        return stats[0] / _LOG2_E if len(stats) == 1 else stats[0] * late - stats[1].log()

    def _set_stats(self, index: tuple[Any, ...], logarithm_of_sum: torch.Tensor) -> None:
        stats = self.tensors["stats"]
        planes = (
            [torch.zeros(()), (-logarithm_of_sum).exp()]
            if len(stats) > 1
            else [logarithm_of_sum * _LOG2_E]
        )
        for plane, values in zip(stats, planes, strict=True):
            plane[index] = values.to(stats)

    def _query_spots(self, batch: int, head: int) -> Iterator[_Spot]:
        queries = verify.spread(self.tensors["q"], 2, _SPOTS)
        patch, index = self._patch(batch, head, queries=queries), (batch, head, queries)
        weights, logarithms = patch.scores.softmax(1), patch.scores.logsumexp(1)
        out = _weighted("result", index, weights * patch.kept, weights, patch.by_key("v"))
        if not self._is_backward:
            yield out
            yield _Spot("stats", (slice(None), *index), logarithms, 1 + logarithms.abs())
            return
        # For these queries the forward pass's results are true, so PyTorch's gradients are ours.
        self.tensors["result"][index] = out.expected.to(self.tensors["result"])
        self._set_stats(index, logarithms)
        dout = patch.by_query("dout")
        delta = (dout * out.expected).sum(1)
        yield _Spot("delta", index, delta, dout.norm(dim=1) * out.size[:, 0])
        gradients = patch.score_gradients(weights, delta)
        yield _weighted("dq", index, *gradients, patch.by_key("k") * patch.scale)

    def _key_spots(self, batch: int, kv_head: int) -> Iterator[_Spot]:
        keys, group = verify.spread(self.tensors["k"], 2, _SPOTS), self.problem.group
        index, parts = (batch, kv_head, keys), []
        for head in range(kv_head * group, (kv_head + 1) * group):
            patch = self._patch(batch, head, keys=keys)
            weights = patch.scores.exp() / math.sqrt(self.problem.keys.value)
            gradients, sizes = patch.score_gradients(weights, patch.by_query("delta"))
            dk = _weighted("dk", index, gradients.T, sizes.T, patch.by_query("q") * patch.scale)
            dv = _weighted("dv", index, (weights * patch.kept).T, weights.T, patch.by_query("dout"))
            parts.append((dk, dv))
        for spots in zip(*parts, strict=True):
            terms, scales = [spot.expected for spot in spots], [spot.size for spot in spots]
            yield _Spot(
                spots[0].name, index, torch.stack(terms).sum(0), torch.stack(scales).norm(dim=0)
            )


def _weighted(
    name: str,
    index: tuple[Any, ...],
    weights: torch.Tensor,
    sizes: torch.Tensor,
    rows: torch.Tensor,
) -> _Spot:
    return _Spot(name, index, weights @ rows, sizes.norm(dim=1, keepdim=True) * rows.abs().max())
