"""LoRA for `models.py`, computed as PEFT computes it."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

_RANK, _SCALE = 16, 2.0


class _Adapted(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, _RANK, bias=False)
        self.up = nn.Linear(_RANK, base.out_features, bias=False)
        nn.init.normal_(self.up.weight, std=0.01)  # as after some training, so that both learn

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result = self.base(x)
        return (result + self.up(self.down(x.to(self.down.weight.dtype))) * _SCALE).to(result.dtype)


def with_adapters(model: Any) -> Any:
    """A frozen transformers model, with fp32 adapters in each layer, and gradient checkpointing."""
    model.requires_grad_(False)
    for name, layer in list(model.model.named_modules()):
        if isinstance(layer, nn.Linear):
            model.model.set_submodule(name, _Adapted(layer))
    model.gradient_checkpointing_enable({"use_reentrant": False, "preserve_rng_state": False})
    model.disable_input_require_grads()
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    return model.train()
