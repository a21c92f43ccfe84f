"""Attention on tensor subclasses, which know nothing of our ops."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from inductor_rocm.compat import sdpa

_CHUNK_ROWS = 256


def on_local_shards(call: sdpa.SdpaCall, attend: Callable[[sdpa.SdpaCall], torch.Tensor]) -> Any:
    """Attend on each rank's part of `DTensor`s. Return None if a head needs another rank's part."""
    tensors: list[Any] = [x for x in call[:4] if x is not None]
    module, q = sys.modules.get("torch.distributed.tensor"), tensors[0]
    if module is None or call.dropout_p or any(type(x) is not module.DTensor for x in tensors):
        return None
    if not all(x.device_mesh == q.device_mesh and _has_own_heads(x, q) for x in tensors):
        return None
    local = dict(zip(call._fields, (x.to_local() for x in tensors), strict=False))
    return module.DTensor.from_local(attend(call._replace(**local)), q.device_mesh, q.placements)


def _has_own_heads(x: Any, q: Any) -> bool:
    """Whether each rank's part of `x` is all that its part of the query attends with."""
    from torch.distributed.tensor import Replicate, Shard

    parts: dict[int, int] = {}  # for each axis, counted from the last
    for mesh_axis, (own, wanted) in enumerate(zip(x.placements, q.placements, strict=True)):
        if own == wanted == Replicate():
            continue
        if type(wanted) is not Shard or (axis := wanted.dim - q.dim()) >= -2:
            return False
        is_broadcast = x.dim() < -axis or x.size(axis) == 1
        if type(own) is Shard and own.dim - x.dim() == axis:
            parts[axis] = parts.get(axis, 1) * q.device_mesh.size(mesh_axis)
        elif not (own == Replicate() and is_broadcast and not x.requires_grad):
            return False
    return all(x.size(axis) % count == 0 for axis, count in parts.items())


def slice_by_slice(call: sdpa.SdpaCall) -> torch.Tensor:
    """PyTorch's own attention for a few queries at a time. Autograd still saves every slice."""
    call = call.spelled_out()
    q, mask, length = call.query, call.attn_mask, call.query.size(-2)
    parts = []
    for index in range(int(-(-length // _CHUNK_ROWS))):  # a guard on the count, not on the length
        rows = slice(index * _CHUNK_ROWS, (index + 1) * _CHUNK_ROWS)
        part = call._replace(query=q[..., rows, :])
        if call.is_causal:
            size = part.query.size(-2), call.key.size(-2)
            seen = q.new_ones(size, dtype=torch.bool).tril(rows.start)
            part = part._replace(attn_mask=seen, is_causal=False)
        elif mask is not None and mask.dim() > 1 and mask.size(-2) > 1:
            part = part._replace(attn_mask=mask[..., rows, :])
        parts.append(part.stock())
    return torch.cat(parts, -2)
