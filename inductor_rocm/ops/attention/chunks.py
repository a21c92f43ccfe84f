"""Attention and its derivatives in plain PyTorch, a chunk of queries at a time.

This serves the calls that no fused kernel can take, with memory linear in the length. The loop is
inside one op, so the graph does not grow with the length. Each derivative of that op is the same op
again: a `derivation` such as "rf" says to differentiate in reverse mode, and then in forward mode.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inductor_rocm.compat import sdpa
from inductor_rocm.ops.attention.dropout import kept_scale, survives
from inductor_rocm.ops.attention.formulas.evaluation import Evaluation, capped
from inductor_rocm.ops.attention.formulas.formula import Formula

_CHUNK_SCORES = 2**22
_LEAST_ROWS = 64  # with fewer, reading the keys again for each chunk would take most of the time
# Each tensor has the shape of one of these: q, k, v, a trained mask, the sinks, or the output.
_MASK, _SINKS, _OUTPUT = "m", "s", "o"


class Settings(NamedTuple):
    causal: bool
    scale: float
    dropout: float
    trains_mask: bool  # then the mask is the fourth of the tensors, and not a constant
    formula: str = ""
    derivation: str = ""
    has_sinks: bool = False  # then they follow those tensors
    leaves: int = 0  # how many of the formula's come before all the tensors

    def derived(self, mode: str) -> Settings:
        return self._replace(derivation=self.derivation + mode)

    def roles(self) -> tuple[str, str]:
        """What each input and each output is shaped like."""
        inputs, outputs = "qkv" + _MASK * self.trains_mask + _SINKS * self.has_sinks, _OUTPUT
        for mode in self.derivation:
            inputs, outputs = (inputs + outputs, inputs) if mode == "r" else (inputs * 2, outputs)
        return inputs, outputs


def in_chunks(inputs: Sequence[Any], settings: Settings, *more: Tensor) -> tuple[Tensor, ...]:
    """`inputs` are the tensors of our attention op. `more` has the derivation's own."""
    q, k, v, mask, seed, sinks, leaves = inputs
    settings = settings._replace(has_sinks=sinks is not None, leaves=len(leaves))
    tensors = *leaves, q, k, v, *[mask] * settings.trains_mask, *[sinks] * settings.has_sinks
    seed = None if seed is None else seed.view(1, 1, 1, 1)
    return _Chunked.apply(settings, None if settings.trains_mask else mask, seed, *tensors, *more)


class _Chunked(torch.autograd.Function):
    """The op's rules. A custom op's own would not reach forward mode or `torch.func`."""

    @staticmethod
    def forward(settings: Settings, mask: Any, seed: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(_attention_in_chunks(tensors, mask, seed, *settings))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.settings = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        derived = _Chunked.apply(ctx.settings.derived("r"), *ctx.saved_tensors, *gradients)
        return *[None] * (3 + ctx.settings.leaves), *derived

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> tuple[Tensor, ...]:
        tangents = tangents[3 + ctx.settings.leaves :]
        return _Chunked.apply(ctx.settings.derived("f"), *ctx.saved_tensors, *tangents)

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], settings: Settings, *tensors: Any) -> tuple[Any, Any]:
        def in_front(x: Tensor, axis: int | None) -> Tensor:
            return x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)

        pairs = zip(tensors, axes[1:], strict=True)
        outputs = _Chunked.apply(settings, *(x if x is None else in_front(x, a) for x, a in pairs))
        return outputs, (0,) * len(outputs)


@torch.library.custom_op("inductor_rocm::attention_in_chunks", mutates_args=())
def _attention_in_chunks(
    tensors: Sequence[Tensor],
    mask: Tensor | None,
    seed: Tensor | None,
    causal: bool,
    scale: float,
    dropout: float,
    trains_mask: bool,
    formula: str,
    derivation: str,
    has_sinks: bool,
    leaf_count: int,
) -> list[Tensor]:
    """An output with a row for each query is filled chunk by chunk. The others are summed."""
    settings = Settings(causal, scale, dropout, trains_mask, formula, derivation, has_sinks)
    leaves, tensors = tensors[:leaf_count], tensors[leaf_count:]
    (inputs, outputs), (q, k, *_) = settings.roles(), tensors
    wide, length = torch.promote_types(q.dtype, torch.float32), q.size(-2)
    by_query = "qso" + _MASK * (trains_mask and tensors[3].size(-2) > 1)
    shared = [
        x if role in by_query else x.to(wide) for role, x in zip(inputs, tensors, strict=True)
    ]
    results = _empty_outputs(tensors, mask, seed, *settings)
    totals = [
        x if role in by_query else torch.zeros_like(x, dtype=wide)
        for role, x in zip(outputs, results, strict=True)
    ]
    step = max(_CHUNK_SCORES // max(math.prod(q.shape[:-2]) * k.size(-2), 1), _LEAST_ROWS)
    for start in range(0, length, step):
        rows = slice(start, min(start + step, length))
        pairs = zip(inputs, shared, strict=True)
        chunk = [x[..., rows, :].to(wide) if role in by_query else x for role, x in pairs]
        function: Callable[..., tuple[Tensor, ...]] = functools.partial(
            _attend, settings, rows, mask, seed, leaves
        )
        for done, mode in enumerate(derivation):
            count = len(settings._replace(derivation=derivation[:done]).roles()[0])
            function = functools.partial(_differentiate, function, mode, count)
        with sdpa.differentiating():
            parts = function(*(x.clone() if derivation else x for x in chunk))
        for role, total, part in zip(outputs, totals, parts, strict=True):
            if role in by_query:
                total[..., rows, :] = part
            else:
                total += part
    return [total.to(result.dtype) for total, result in zip(totals, results, strict=True)]


@_attention_in_chunks.register_fake
def _empty_outputs(tensors: Sequence[Tensor], mask: Any, seed: Any, *settings: Any) -> list[Tensor]:
    tensors, (inputs, outputs) = tensors[settings[-1] :], Settings(*settings).roles()
    q, _, v, *_ = tensors
    like = dict(reversed([*zip(inputs, tensors, strict=True)])) | {_OUTPUT: q}
    shapes = {role: x.shape for role, x in like.items()} | {_OUTPUT: (*q.shape[:-1], v.size(-1))}
    return [like[role].new_empty(shapes[role]) for role in outputs]


def _differentiate(
    function: Callable[..., tuple[Tensor, ...]], mode: str, count: int, *tensors: Tensor
) -> tuple[Tensor, ...]:
    """`function` takes `count` of the tensors. The rest are gradients, or tangents."""
    if mode == "r":
        return torch.func.vjp(function, *tensors[:count])[1](tensors[count:])
    return torch.func.jvp(function, tensors[:count], tensors[count:])[1]


def _attend(
    settings: Settings,
    rows: slice,
    mask: Any,
    seed: Any,
    leaves: Sequence[Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *more: Any,
) -> tuple[Tensor]:
    """`q`, the sinks and a trained mask hold only the `rows`."""
    if settings.trains_mask:
        mask = more[0]
    elif mask is not None and mask.size(-2) > 1:
        mask = mask[..., rows, :]
    seen = slice(rows.stop if settings.causal else None)
    k, v = k[..., seen, :], v[..., seen, :]
    queries = torch.arange(rows.start, rows.stop, device=q.device)
    keys = torch.arange(k.size(-2), device=q.device)
    formula, (batch, heads) = Formula.named(settings.formula), q.shape[-4:-2]
    numbers = torch.arange(batch * heads, device=q.device).view(batch, heads, 1, 1)
    at = {"b": numbers[:, :1] // heads, "h": numbers[:1], "m": queries[:, None], "n": keys}
    by_key = Evaluation(at | {"h": at["h"][:, :: heads // k.size(-3)], "n": keys[:, None]}, leaves)
    k = by_key.restored(k, formula.key_factor, q.dtype)
    v = by_key.restored(v, formula.value_factor, q.dtype)

    scores = capped(_grouped_product(q * settings.scale, k.mT), formula.cap)
    if mask is not None:
        mask = mask[..., seen]
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    scores = Evaluation(at, leaves).scores(formula, scores)
    if settings.causal:
        scores = scores.where(keys <= queries[:, None], -math.inf)
    scores = torch.cat([scores, more[-1]], -1) if settings.has_sinks else scores
    sees_a_key = (scores != -math.inf).any(-1, keepdim=True) | formula.gives_nan
    weights = (scores.where(sees_a_key, 0).softmax(-1) * sees_a_key)[..., : len(keys)]
    if seed is not None:
        kept = survives(seed, numbers, queries, keys, settings.dropout)
        weights = weights * kept * kept_scale(settings.dropout)
    return (_grouped_product(weights, v),)


def _grouped_product(by_head: Tensor, shared: Tensor) -> Tensor:
    """The heads that share a matrix become rows of one product, so that it is not repeated."""
    rows = by_head.unflatten(-3, (shared.size(-3), -1)).flatten(-3, -2)
    return (rows @ shared).reshape(*by_head.shape[:-1], shared.size(-1))
