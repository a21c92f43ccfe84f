"""Our attention ops. They exist between AOTAutograd's trace and Inductor's lowering.

Tensors are [batch, heads, length, width], and a mask broadcasts to [batch, heads, queries, keys].
`sinks` has one column. `formula` is the text of a `Formula`, and `leaves` are the tensors it reads.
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
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? seed, Tensor? sinks, Tensor[] leaves, "
    "bool causal, float scale, float dropout, str formula, str rival"
)
SHARED_ARGUMENTS = _INPUTS.count(",") + 1
_FORWARD = f"({_INPUTS}, SymInt stat_planes, SymInt[] axes) -> (Tensor, Tensor)"
_BACKWARD = (
    f"({_INPUTS}, Tensor out, Tensor stats, Tensor dout, bool mask_gradient) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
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
    *inputs, causal, scale, dropout, formula, _, stat_planes, _ = arguments
    if stat_planes or dropout:
        raise NotImplementedError(_NOT_LOWERED)
    out, stats = _outputs(*arguments)
    settings = chunks.Settings(causal, scale, dropout, False, formula)
    return out.copy_(chunks.in_chunks(inputs, settings)[0]), stats


@_define("inductor_rocm::attention_backward", schema=_BACKWARD)
def attention_backward(*arguments: Any) -> tuple[torch.Tensor, ...]:
    """Return the gradients of `q`, `k`, `v`, `mask` and `sinks`. Those not wanted are empty.

    This body runs where compiled autograd hands the backward pass to another backend.
    """
    *inputs, causal, scale, dropout, formula, _, _, _, dout, mask_gradient = arguments
    settings = chunks.Settings(causal, scale, dropout, mask_gradient, formula, "r")
    results = _gradients(*arguments)
    wanted = [*results[: 3 + mask_gradient], results[4]]
    for result, gradient in zip(wanted, chunks.in_chunks(inputs, settings, dout), strict=False):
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
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any, _: Any, sinks: Any, *rest: Any
) -> tuple[torch.Tensor, ...]:
    dmask = mask.new_empty(mask.shape) if rest[-1] else q.new_empty(0)
    dsinks = q.new_empty(0 if sinks is None else sinks.shape, dtype=torch.float32)
    return *(_empty(x, x.shape, memory_order(x)) for x in (q, k, v)), dmask, dsinks


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:6], *inputs[6])
    ctx.settings = inputs[7:SHARED_ARGUMENTS]
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, dout: torch.Tensor, _: object) -> tuple[Any, ...]:
    out, stats, *tensors = ctx.saved_tensors
    inputs, (causal, scale, dropout, formula, _) = [*tensors[:6], tensors[6:]], ctx.settings
    trains_mask, trains_sinks = ctx.needs_input_grad[3], ctx.needs_input_grad[5]
    settings = chunks.Settings(causal, scale, dropout, trains_mask, formula, "r")
    if torch.is_grad_enabled():  # our kernels have no second derivative
        gradients = list(chunks.in_chunks(inputs, settings, dout))
    elif trains_mask and torch.are_deterministic_algorithms_enabled():  # and sum with atomics
        gradients = list(attention_backward(*inputs, *ctx.settings, out, stats, dout, False))
        gradients[3] = chunks.in_chunks(inputs, settings, dout)[3]
    else:
        gradients = attention_backward(*inputs, *ctx.settings, out, stats, dout, trains_mask)
    dmask, dsinks = gradients[3] if trains_mask else None, gradients[-1] if trains_sinks else None
    return *gradients[:3], dmask, None, dsinks, [None] * len(inputs[6]), *[None] * 7


attention.register_autograd(_backward, setup_context=_save)
