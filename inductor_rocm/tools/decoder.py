"""A layer like Llama's, for the commands that need a model and have no download."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from inductor_rocm.tools.packed_layers import pack

KV_GROUP = 4  # the query heads that share a KV head


class DecoderLayer(nn.Module):
    """Causal attention with grouped heads and a gated MLP. It has no rotary embedding."""

    def __init__(self, width: int, hidden: int, head_size: int) -> None:
        super().__init__()
        self.head_size = head_size
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.q, self.k, self.v, self.out, self.gate, self.up = (
            nn.Linear(width, outputs, bias=False)
            for outputs in (width, width // KV_GROUP, width // KV_GROUP, width, hidden, hidden)
        )
        self.down = nn.Linear(hidden, width, bias=False)

    def pack(self, format_name: str, *names: str) -> None:
        """Store these linear layers, or all of them, in a format."""
        for name, layer in self.named_children():
            if isinstance(layer, nn.Linear) and (name in names or not names):
                pack(layer, "weight", format_name)
        # Random codes give larger weights than a new layer has, which would overflow fp16.
        with torch.no_grad():
            for norm, layer in ((self.attention_norm, self.q), (self.mlp_norm, self.gate)):
                norm.weight.div_(layer.weight.float().norm(dim=1).mean())

    def forward(self, x: Tensor, cache: Tensor | None = None) -> Tensor:
        """With a `cache` of keys and values, `x` is one token, which takes its last place."""
        normed = self.attention_norm(x)
        q, k, v = (
            each(normed).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for each in (self.q, self.k, self.v)
        )
        if cache is not None:
            cache[0, :, :, -1:], cache[1, :, :, -1:] = k, v
            k, v = cache[0], cache[1]
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=cache is None, enable_gqa=True)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))
