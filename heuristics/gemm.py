"""Rank the GEMM template's configs for a target and a shape."""

from __future__ import annotations

import operator

from inductor_rocm.errors import InvalidValue, suggest
from inductor_rocm.heuristics.config import ITEM_BYTES, LAYOUTS, GemmConfig
from inductor_rocm.heuristics.one_row import rank_one_row
from inductor_rocm.heuristics.targets import Target, find_target
from inductor_rocm.heuristics.tiles import least_clocks, rank_tiles

_LAUNCH_SECONDS = 2e-6


def rank_gemm(
    arch: str | Target,
    *,
    m: int,
    n: int,
    k: int,
    dtype: str = "fp16",
    batch: int = 1,
    layout: str = "rc",
    weights: str | None = None,
    triton: str | None = None,
) -> list[GemmConfig]:
    """Return every legal config for `batch` products of an m x k and a k x n matrix, best first.

    `arch` is a target or a product name. `dtype` is "fp16", "bf16", "fp32", or "tf32" for fp32 that
    may be rounded where the chip has instructions for that. `layout` is the storage of A and then
    B, "r" for row-major and "c" for column-major; a linear layer's is "rc".
    """
    target = arch if isinstance(arch, Target) else find_target(arch)
    if dtype not in ITEM_BYTES:
        raise InvalidValue(f"unknown dtype {dtype!r}: {suggest(dtype, ITEM_BYTES)}")
    if layout not in LAYOUTS:
        raise InvalidValue(f"unknown layout {layout!r}: {suggest(layout, LAYOUTS)}")
    dtype = target.chip.arithmetic(dtype)
    m, n, k, batch = _size("m", m), _size("n", n), _size("k", k), _size("batch", batch)

    tiles = rank_tiles(target, dtype, layout, batch, m, n, k)
    if m > 1:
        return tiles
    # Both kinds are bound by memory, and neither model can tell which comes nearer to its speed.
    # So every short list gets two one-row configs, which usually win, for each ordinary tile.
    rows = rank_one_row(target, dtype, layout, batch, n, k)
    places = [*enumerate(rows), *((2 * place + 1.5, config) for place, config in enumerate(tiles))]
    return [config for _, config in sorted(places, key=operator.itemgetter(0))]


def best_seconds(
    target: Target,
    *,
    m: int,
    n: int,
    k: int,
    dtype: str = "fp16",
    batch: int = 1,
    layout: str = "rc",
    weights: str | None = None,
    triton: str | None = None,
) -> float:
    """Return the model's time for its best config, launches included."""
    m, n, k, batch = _size("m", m), _size("n", n), _size("k", k), _size("batch", batch)
    clocks = least_clocks(target, target.chip.arithmetic(dtype), layout, batch, m, n, k)
    return _LAUNCH_SECONDS + clocks / (target.clock_ghz * 1e9)


def _size(name: str, value: int) -> int:
    """Validate a size. An empty problem launches nothing, so it ranks like the smallest."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 0:
        raise InvalidValue(f"{name} must be a whole number, 0 or more, not {value!r}")
    return max(operator.index(value), 1)
