"""Rank the attention templates' configs for a target and a shape."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from inductor_rocm.heuristics.attention.cost import estimate, step_for
from inductor_rocm.heuristics.attention.problem import (
    AttentionShape,
    Extent,
    describe_extent,
    describe_kernel,
)
from inductor_rocm.heuristics.attention.space import Shape, config_for, shapes
from inductor_rocm.heuristics.config import AttentionConfig
from inductor_rocm.heuristics.gemm.cost import Estimate
from inductor_rocm.heuristics.gemm.footprint import MATRIX_SIDE
from inductor_rocm.heuristics.stages import triton_release
from inductor_rocm.heuristics.targets import Target, find_target
from inductor_rocm.support.quantities import power_of_two

_MAX_SPLITS = 128  # the merge holds them all at once
_FILLS = (1, 2, 4)  # workgroups on each processor
_VARIANT_PENALTY = 1.15  # for each better config of the same tile


class RankedAttention(NamedTuple):
    config: AttentionConfig
    shape: Shape
    estimate: Estimate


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
    sizes = batch, heads, seqlen_q, seqlen_k, head_dim
    call = AttentionShape(*sizes, dtype, causal, kv_heads, value_dim, mask, dropout, kernel)
    return [each.config for each in attention_ranking(target, call, triton)]


def attention_ranking(
    target: Target, call: AttentionShape, triton: str | None = None, takes_slices: bool = True
) -> list[RankedAttention]:
    """`rank_attention`'s list, with what the model expects of each config."""
    code, extent = describe_kernel(target.chip, call, takes_slices), describe_extent(call)
    candidates = []
    for shape in shapes(target.chip, code, triton_release(triton)):
        step = step_for(target, code, shape)
        for splits in _splits(target, extent, shape) if call.kernel == "decode" else (1,):
            config = config_for(target, code, shape, splits)
            candidates.append(
                RankedAttention(config, shape, estimate(target, code, extent, shape, step, splits))
            )
    return _in_order(candidates, extent)


def _splits(target: Target, extent: Extent, shape: Shape) -> list[int]:
    """Counts that give every processor the same number of workgroups, and no empty range."""
    tiles = extent.heads * -(-extent.rows // shape.tile.rows)
    steps = -(-extent.length // shape.tile.step)
    wanted = (min(fill * target.processors // tiles, _MAX_SPLITS) for fill in _FILLS)
    return sorted({1, *(-(-steps // -(-steps // count)) for count in wanted if count)})


def _in_order(candidates: list[RankedAttention], extent: Extent) -> list[RankedAttention]:
    """Sort by time, but mark each config down for the better ones of its tile.

    The model is surer of a tile's best variant than of the best tile, so a short list should hold
    several. Tiles larger than the problem come last.
    """
    tallest, longest = (max(power_of_two(n), MATRIX_SIDE) for n in (extent.rows, extent.length))
    better: Counter[tuple[int, int]] = Counter()
    marks = {}
    for each in sorted(candidates, key=lambda each: each.estimate.clocks):
        rows, step = sides = each.shape.tile[:2]
        oversized = rows > tallest or step > longest
        marks[each.config] = oversized, each.estimate.clocks * _VARIANT_PENALTY ** better[sides]
        better[sides] += 1
    return sorted(candidates, key=lambda each: marks[each.config])
