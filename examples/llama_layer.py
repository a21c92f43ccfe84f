"""One decoder layer of Llama-3-8B's size, on `meta` tensors, which take no memory.

inductor-rocm explain examples/llama_layer.py:prefill --arch "RX 7800 XT"
"""

import torch
import torch.nn.functional as F
from torch import nn


class DecoderLayer(nn.Module):
    def __init__(self, width=4096, heads=32, kv_heads=8, hidden=14336):
        super().__init__()
        self.head_size = width // heads
        self.attention_norm = nn.RMSNorm(width)
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, kv_heads * self.head_size, bias=False)
        self.value = nn.Linear(width, kv_heads * self.head_size, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.RMSNorm(width)
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x, cos, sin):
        def heads(projected):
            return projected.unflatten(-1, (-1, self.head_size)).transpose(1, 2)

        def rotated(vectors):
            first, second = vectors.chunk(2, dim=-1)
            return vectors * cos + torch.cat([-second, first], dim=-1) * sin

        normed = self.attention_norm(x)
        query, key = rotated(heads(self.query(normed))), rotated(heads(self.key(normed)))
        attended = F.scaled_dot_product_attention(
            query, key, heads(self.value(normed)), is_causal=True, enable_gqa=True
        )
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def prefill(tokens=2048):
    with torch.device("meta"):
        layer = DecoderLayer().bfloat16()
        x = torch.empty(1, tokens, 4096, dtype=torch.bfloat16)
        cos, sin = (torch.empty(tokens, 128, dtype=torch.bfloat16) for _ in range(2))
    return layer, (x, cos, sin)
