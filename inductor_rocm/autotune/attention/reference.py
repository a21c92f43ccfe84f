"""A few rows or columns of one head's attention, in float64 on the host.

They take memory linear in the length, and no library on the GPU.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch

from inductor_rocm.templates.attention import DRAW_BITS, drop_below, kept_scale

_WORD = 2**32 - 1
_FIRST, _SECOND = 0x21F0AAAD, 0x735A2D97


def survives(
    seed: torch.Tensor,
    head: torch.Tensor | int,
    queries: torch.Tensor,
    keys: torch.Tensor,
    dropout: float,
) -> torch.Tensor:
    """Which weights the templates keep. `head` counts through the whole batch."""
    of_query = _scrambled(_scrambled((seed & _WORD) + head) + queries[:, None])
    of_key = _scrambled(_scrambled((seed >> 32) + head) + keys * _SECOND)
    bits = (of_query ^ of_key) * _FIRST & _WORD
    bits = (bits ^ bits >> 15) * _SECOND & _WORD
    return bits >> 32 - DRAW_BITS >= drop_below(dropout)


def _scrambled(x: torch.Tensor) -> torch.Tensor:
    x = x & _WORD
    x = (x ^ x >> 16) * _FIRST & _WORD
    x = (x ^ x >> 15) * _SECOND & _WORD
    return x ^ x >> 15


class Patch:
    """Some queries of one head against some of its keys. None stands for all of them."""

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        batch: int,
        head: int,
        *,
        queries: torch.Tensor | None = None,
        keys: torch.Tensor | None = None,
        causal: bool,
        dropout: float,
    ) -> None:
        self._tensors, self._batch, self._head = tensors, batch, head
        _, heads, length, head_dim = tensors["q"].shape
        self._kv_head = head // (heads // tensors["k"].size(1))
        self._queries, self._keys = (slice(None) if i is None else i for i in (queries, keys))
        rows = torch.arange(length) if queries is None else queries.cpu()
        columns = torch.arange(tensors["k"].size(2)) if keys is None else keys.cpu()

        self.scale = head_dim**-0.5
        self.scores = self.by_query("q") @ self.by_key("k").T * self.scale
        if "mask" in tensors:
            mask = tensors["mask"][batch, head, self._queries, self._keys].cpu()
            self.scores += mask.double().log() if mask.dtype == torch.bool else mask
        if causal:
            self.scores.masked_fill_(columns > rows[:, None], -math.inf)
        self.kept = torch.ones_like(self.scores)
        if dropout:
            kept = survives(tensors["seed"].cpu(), batch * heads + head, rows, columns, dropout)
            self.kept *= kept.double() * kept_scale(dropout)

    def by_query(self, name: str) -> torch.Tensor:
        return self._tensors[name][self._batch, self._head, self._queries].cpu().double()

    def by_key(self, name: str) -> torch.Tensor:
        return self._tensors[name][self._batch, self._kv_head, self._keys].cpu().double()

    def score_gradients(
        self, weights: torch.Tensor, delta: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return them, and how large they would be if nothing cancelled."""
        dout, v = self.by_query("dout"), self.by_key("v")
        typical = dout.norm(dim=1, keepdim=True) * v.square().mean().sqrt()
        return weights * (dout @ v.T * self.kept - delta[:, None]), weights * typical
