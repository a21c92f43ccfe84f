"""Attention's gradients in plain PyTorch, for where no kernel of ours can be put in."""

from __future__ import annotations

import math
import warnings

import torch

from inductor_rocm.autotune.attention.reference import survives
from inductor_rocm.errors import QuadraticAttentionWarning
from inductor_rocm.templates.attention import kept_scale


def gradients(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    seed: torch.Tensor | None,
    causal: bool,
    scale: float,
    dropout: float,
    *,
    dout: torch.Tensor,
    because: str,
) -> list[torch.Tensor]:
    """Those of `q`, `k`, `v` and the scores. They are in fp32, and can be differentiated again."""
    message = f"Attention's backward pass stores its whole score matrix, because {because}."
    warnings.warn(message, QuadraticAttentionWarning, stacklevel=1)
    (batch, heads, length, _), kv_heads = q.shape, k.size(1)
    q, dout = q.float(), dout.float()
    k, v = (x.float().repeat_interleave(heads // kv_heads, 1) for x in (k, v))
    queries, keys = (torch.arange(count, device=q.device) for count in (length, k.size(2)))

    scores = q @ k.mT * scale
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if causal:
        scores = scores.where(keys <= queries[:, None], -math.inf)
    sees_a_key = (scores != -math.inf).any(-1, keepdim=True)
    weights = scores.where(sees_a_key, 0).softmax(-1) * sees_a_key
    kept: torch.Tensor | float = 1.0
    if seed is not None:
        numbers = torch.arange(batch * heads, device=q.device).view(batch, heads, 1, 1)
        kept = survives(seed, numbers, queries, keys, dropout).float() * kept_scale(dropout)

    dweights = dout @ v.mT * kept
    dscores = weights * (dweights - (weights * dweights).sum(-1, keepdim=True))
    by_key = dscores.mT @ q * scale, (weights * kept).mT @ dout
    return [dscores @ k * scale, *(x.unflatten(1, (kv_heads, -1)).sum(2) for x in by_key), dscores]
