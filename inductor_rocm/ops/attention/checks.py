"""What `inductor-rocm selftest` runs of attention."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from inductor_rocm.ops.check import Case, in_triton, randn, sized
from inductor_rocm.runtime.base import Runtime
from inductor_rocm.tuning.verify import tolerance


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any = None, *, causal: bool = False
) -> torch.Tensor:
    grouped = q.size(1) != k.size(1)
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped)


def qkv(heads: int, kv_heads: int, queries: int, keys: int, width: int, dtype: str) -> list[Any]:
    sizes = (heads, queries), (kv_heads, keys), (kv_heads, keys)
    return [randn(1, *size, width, dtype=dtype) for size in sizes]


def allowed_error(dtype: str, inputs: Sequence[torch.Tensor]) -> float:
    return 2 * tolerance(dtype, sum(inputs[1].shape[2:]))  # there are two matmuls in a row


def _causal(runtime: Runtime, trains: bool = False) -> Case:
    inputs = qkv(*sized(runtime, (16, 16, 1024, 1024, 128), (2, 1, 80, 80, 32)), "fp16")
    function = functools.partial(attend, causal=True)
    return Case(function, inputs, allowed_error("fp16", inputs), trains=trains)


def _masked(runtime: Runtime) -> Case:
    heads, queries, keys = sized(runtime, (16, 1000, 1096), (2, 37, 70))
    inputs = qkv(heads, heads, queries, keys, 80, "bf16")
    inputs.append(torch.rand(queries, keys) < 0.7)
    return Case(attend, inputs, allowed_error("bf16", inputs))


def _in_documents(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, numbers: Any) -> torch.Tensor:
    """Packed documents, with a window and a bias by distance."""
    position = torch.arange(q.size(2), device=q.device)
    distance = position[:, None] - position
    is_seen = (numbers[:, None] == numbers) & (distance >= 0) & (distance < q.size(2) // 4)
    return attend(q, k, v, torch.where(is_seen, distance / -64, -torch.inf).to(q.dtype))


def _formula(runtime: Runtime) -> Case:
    heads, length = sized(runtime, (16, 1000), (1, 70))
    inputs = [*qkv(heads, heads, length, length, 32, "fp16"), torch.arange(length) * 3 // length]
    return Case(_in_documents, inputs, allowed_error("fp16", inputs))


def _decode(runtime: Runtime) -> Case:
    inputs = qkv(*sized(runtime, (8, 2, 1, 16384, 128), (4, 1, 1, 2048, 32)), "fp16")
    return Case(attend, inputs, allowed_error("fp16", inputs))


CHECKS = {
    "attention/causal": in_triton(_causal, "attention"),
    "attention/masked": in_triton(_masked, "attention"),
    "attention/formula": in_triton(_formula, "attention_survey", "attention"),
    "attention/decode": in_triton(_decode, "attention", "attention_merge"),
    "attention/backward": in_triton(_causal, "attention_dq", "attention_dkdv", trains=True),
}
