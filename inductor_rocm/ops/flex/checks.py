"""What `inductor-rocm selftest` runs of FlexAttention."""

from __future__ import annotations

import torch

from inductor_rocm.compat import triton_build
from inductor_rocm.heuristics.flex import FlexProblem, flex_configs
from inductor_rocm.ops.attention.checks import allowed_error, attend, qkv
from inductor_rocm.ops.check import Case, in_triton, sized
from inductor_rocm.runtime.base import Runtime

_BLOCK = 128


def _flex(runtime: Runtime, kernel: str) -> Case:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    causal = kernel != "decode"
    heads, kv_heads, queries, keys = (
        sized(runtime, (16, 16, 1024, 1024), (2, 2, 256, 256))
        if causal
        else sized(runtime, (8, 2, 1, 16384), (8, 2, 1, 512))
    )
    inputs = qkv(heads, kv_heads, queries, keys, 64, "fp16")
    sees = (lambda b, h, m, n: m >= n) if causal else (lambda b, h, m, n: n >= 0)
    mask = create_block_mask(sees, None, None, queries, keys, "cpu", BLOCK_SIZE=_BLOCK)
    problem = FlexProblem(
        kernel=kernel,
        batch=1,
        heads=heads,
        kv_heads=kv_heads,
        seqlen_q=queries,
        seqlen_k=keys,
        head_dim=64,
        value_dim=64,
        dtype="fp16",
        mask_block=(_BLOCK, _BLOCK),
        pinned={},
    )
    offered = [
        {name.lower(): value for name, value in config.items() if name.isupper()}
        for config in flex_configs(runtime.target, problem, triton_build.version())
    ]

    def fused(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, _: object) -> torch.Tensor:
        return attend(q, k, v, causal=causal)

    return Case(
        lambda q, k, v, mask: flex_attention(q, k, v, block_mask=mask, enable_gqa=True),
        [*inputs, mask],
        allowed_error("fp16", inputs),
        {"has one of our configs": lambda ran: any(c.items() <= ran.items() for c in offered)},
        reference=fused,
        library=fused,
        trains=kernel == "backward",
    )


CHECKS = {
    f"flex/{name}": in_triton(_flex, kernel=name) for name in ("forward", "decode", "backward")
}
