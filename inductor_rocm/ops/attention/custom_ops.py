"""Our attention ops. They exist between AOTAutograd's trace and Inductor's lowering.

Tensors are [batch, heads, length, width], and a mask broadcasts to [batch, heads, queries, keys].
`axes` orders the output's axes in memory. `rival` names PyTorch's fused kernel for the call, so
that the lowering asks the tuner the same question as the routing did.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from inductor_rocm.compat import sdpa
from inductor_rocm.ops.attention import chunks

_TAGS = (torch.Tag.flexible_layout,)
_define = functools.partial(torch.library.custom_op, mutates_args=(), tags=_TAGS)
_INPUTS = (  # that both ops start with
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? seed, "
    "bool causal, float scale, float dropout, str rival"
)
_FORWARD = f"({_INPUTS}, SymInt stat_planes, SymInt[] axes) -> (Tensor, Tensor)"
_BACKWARD = (
    f"({_INPUTS}, Tensor out, Tensor stats, Tensor dout, bool mask_gradient) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)
_NOT_LOWERED = (
    "inductor_rocm's attention op was called without being compiled. Leave out the Inductor "
    "options that make ops fall back to eager, or use the stock backend."
)


@_define("inductor_rocm::attention", schema=_FORWARD)
def attention(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the output, and what the backward pass needs of each query's softmax.

    This body runs only where Inductor folds a frozen model's constants.
    """
    q, k, v, mask, _, causal, scale, dropout, _, stat_planes, _ = arguments
    if stat_planes or dropout:
        raise NotImplementedError(_NOT_LOWERED)
    out, stats = _outputs(*arguments)
    return out.copy_(sdpa.stock(q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=True)), stats


@_define("inductor_rocm::attention_backward", schema=_BACKWARD)
def attention_backward(*arguments: Any) -> tuple[torch.Tensor, ...]:
    """Return the gradients of `q`, `k`, `v` and `mask`. The last is empty unless asked for.

    This body runs where compiled autograd hands the backward pass to another backend.
    """
    q, k, v, mask, seed, causal, scale, dropout, *_, dout, mask_gradient = arguments
    settings = chunks.Settings(causal, scale, dropout, mask_gradient, "r")
    results = _gradients(*arguments)
    gradients = chunks.in_chunks((q, k, v, mask, seed), settings, dout)
    for result, gradient in zip(results, gradients, strict=False):
        result.copy_(gradient)
    return results


def memory_order(tensor: torch.Tensor) -> list[int]:
    """A 4-D tensor's axes from the outermost in memory, but with the width last. Adds no guard."""
    padded = (0, 0, *tensor.stride())[-4:]  # one of lower rank lacks the leading axes
    strides = [sdpa.hint(stride) or float("inf") for stride in padded]
    return [*sorted(range(3), key=lambda axis: -strides[axis]), 3]


def _empty(like: torch.Tensor, size: Sequence[int], axes: Sequence[int]) -> torch.Tensor:
    return torch.empty_permuted(size, list(axes), dtype=like.dtype, device=like.device)


@attention.register_fake
def _outputs(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    *_, stat_planes, axes = rest
    stats = q.new_empty((stat_planes, *q.shape[:3]), dtype=torch.float32)
    return _empty(q, (*q.shape[:3], v.size(3)), axes), stats


@attention_backward.register_fake
def _gradients(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any, *rest: Any
) -> tuple[torch.Tensor, ...]:
    *_, mask_gradient = rest
    dmask = mask.new_empty(mask.shape) if mask_gradient else q.new_empty(0)
    return *(_empty(x, x.shape, memory_order(x)) for x in (q, k, v)), dmask


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.settings = inputs[5:9]
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, dout: torch.Tensor, _: object) -> tuple[torch.Tensor | None, ...]:
    *inputs, out, stats = ctx.saved_tensors
    causal, scale, dropout, _ = ctx.settings
    trains_mask = ctx.needs_input_grad[3]
    settings = chunks.Settings(causal, scale, dropout, trains_mask, "r")
    if torch.is_grad_enabled():  # our kernels have no second derivative
        gradients = chunks.in_chunks(inputs, settings, dout)
    elif trains_mask and torch.are_deterministic_algorithms_enabled():  # and sum with atomics
        gradients = attention_backward(*inputs, *ctx.settings, out, stats, dout, False)[:3]
        gradients += chunks.in_chunks(inputs, settings, dout)[3:]
    else:
        gradients = attention_backward(*inputs, *ctx.settings, out, stats, dout, trains_mask)
    return *gradients[:3], gradients[3] if trains_mask else None, *[None] * 7


attention.register_autograd(_backward, setup_context=_save)
