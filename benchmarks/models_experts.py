"""Mixtures of experts for `models.py`: two layers of each, with random weights."""

from __future__ import annotations

from typing import Any

import torch
import transformers
from torch import nn
from transformers.integrations import moe

from inductor_rocm.ops.gemm.packed.formats import FORMATS

IMPLEMENTATIONS = ("grouped_mm", "batched_mm")


def qwen3_moe(layers: int, implementation: str) -> nn.Module:
    """Qwen3-30B-A3B, with no head."""
    config = transformers.Qwen3MoeConfig(
        vocab_size=1024,
        hidden_size=2048,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
    )
    return transformers.AutoModel.from_config(config, experts_implementation=implementation)


def gpt_oss(layers: int, implementation: str) -> nn.Module:
    """gpt-oss-20b, with no head, and its experts in MXFP4."""
    config = transformers.GptOssConfig(
        vocab_size=1024, num_hidden_layers=layers, num_local_experts=32, pad_token_id=0
    )
    model = transformers.AutoModel.from_config(config, experts_implementation=implementation)
    for layer in model.layers:
        layer.mlp.experts = _Mxfp4Experts(layer.mlp.experts)
    return model


class _Mxfp4Experts(nn.Module):
    """transformers' own forward pass, on weights that are dequantised at each call."""

    def __init__(self, wide: Any) -> None:
        super().__init__()
        for name in ("gate_up_proj", "down_proj"):
            experts, k, n = getattr(wide, name).shape
            codes = torch.randint(256, (experts, n, k // 2), dtype=torch.uint8)
            self.register_buffer(f"{name}_codes", codes)
            self.register_buffer(f"{name}_scales", codes.new_full((experts, n, k // 32), 120))
            delattr(wide, name)
        self.rest = wide

    def _widened(self, name: str) -> torch.Tensor:
        codes, scales = (getattr(self, f"{name}_{part}") for part in ("codes", "scales"))
        stored = [codes.flatten(0, 1), scales.flatten(0, 1)]
        weights = FORMATS["mxfp4"].weight(stored, len(stored[0]), self.down_proj_bias.dtype)
        return weights.unflatten(0, codes.shape[:2]).mT

    def __getattr__(self, name: str) -> Any:
        if name in ("gate_up_proj", "down_proj"):
            return self._widened(name)
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("rest"), name)

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        forward = getattr(moe, f"{self.config._experts_implementation}_experts_forward")
        return forward(self, *args, **kwargs)
