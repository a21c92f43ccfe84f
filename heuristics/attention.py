"""Rank the attention templates' configs for a target and a shape."""

from __future__ import annotations

import itertools

from inductor_rocm.heuristics.attention_problem import (
    Extent,
    Kernel,
    describe_extent,
    describe_kernel,
    power_of_two,
)
from inductor_rocm.heuristics.config import AttentionConfig
from inductor_rocm.heuristics.footprint import MATRIX_SIDE
from inductor_rocm.heuristics.space import vgpr_limit
from inductor_rocm.heuristics.stages import pipeline, triton_release
from inductor_rocm.heuristics.targets import Target, find_target

_SIDES = (16, 32, 64, 128)
_BASE_VGPRS = 48


def rank_attention(
    arch: str | Target,
    *,
    batch: int,
    heads: int,
    seqlen_q: int,
    seqlen_k: int,
    head_dim: int,
    dtype: str,
    causal: bool = False,
    kv_heads: int | None = None,
    value_dim: int | None = None,
    mask: str | None = None,
    dropout: bool = False,
    kernel: str = "forward",
    triton: str | None = None,
) -> list[AttentionConfig]:
    """Return every legal config of one attention kernel, best first.

    `kernel` is "forward", "decode", or one of the backward pass's "dq" and "dkdv". `dtype` is
    "fp16", "bf16", "fp32" or "tf32", and `mask` is None, "bool" or "additive". `kv_heads` and
    `value_dim` default to `heads` and `head_dim`. `arch` and `triton` are as for `rank_gemm`.
    """
    target = arch if isinstance(arch, Target) else find_target(arch)
    chip = target.chip
    code = describe_kernel(chip, kernel, dtype, head_dim, value_dim, mask, dropout)
    extent = describe_extent(kernel, batch, heads, kv_heads, seqlen_q, seqlen_k, causal)
    limit = pipeline(chip, "gemm", triton_release(triton))
    stages = range(1, 4 if limit.direct else 2)
    marks = {}
    for rows, step, warps, depth in itertools.product(_SIDES, _SIDES, (4, 8), stages):
        config = AttentionConfig(
            *((step, rows) if kernel == "dkdv" else (rows, step)),
            warps,
            depth,
            splits=_splits(target, extent, rows, step) if kernel == "decode" else 1,
            matrix_instr_nonkdim=chip.matrix_tile,
            xcds=target.dies,
        )
        excess = _excess(target, code, rows, step, warps, depth)
        if excess == 1 or (rows, step, depth) == (MATRIX_SIDE, MATRIX_SIDE, 1):
            oversized = rows > max(power_of_two(extent.rows), MATRIX_SIDE)
            marks[config] = (excess, oversized, 2 / rows + 1 / step, warps, -depth)
    return sorted(marks, key=marks.__getitem__)


def _excess(target: Target, code: Kernel, rows: int, step: int, warps: int, stages: int) -> float:
    """How many times over a tile fills the registers or LDS; 1 if it fits."""
    chip = target.chip
    operands = code.held * code.item_bytes / 4 * chip.matrix_operand_copies
    lds = step * code.streamed * code.item_bytes * stages
    if chip.backend == "cuda":
        operands, lds = 0, lds + rows * code.held * code.item_bytes
    row = code.sums + operands + (2 + code.is_backward) * step
    vgprs = _BASE_VGPRS + row * max(rows / warps, MATRIX_SIDE / 2) / chip.wave_size
    return max(vgprs / min(vgpr_limit(chip, warps), 256), lds / chip.lds_per_workgroup, 1)


def _splits(target: Target, extent: Extent, rows: int, step: int) -> int:
    tiles = extent.heads * -(-extent.rows // rows)
    return power_of_two(max(min(2 * target.cus // tiles, extent.length // (2 * step), 64), 1))
