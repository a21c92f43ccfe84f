"""Rank the GEMM template's configs for a target and a shape."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

from inductor_rocm.errors import InvalidValue, suggest
from inductor_rocm.heuristics.config import ITEM_BYTES, LAYOUTS, WEIGHT_BITS, GemmConfig
from inductor_rocm.heuristics.gemm.cost import Size
from inductor_rocm.heuristics.gemm.experts import ExpertsRanking
from inductor_rocm.heuristics.gemm.footprint import WIDEST_LOAD, Inputs, Loads
from inductor_rocm.heuristics.gemm.tiles import Ranking
from inductor_rocm.heuristics.stages import triton_release
from inductor_rocm.heuristics.targets import Target, find_target


def rank_gemm(
    arch: str | Target,
    *,
    m: int,
    n: int,
    k: int,
    dtype: str = "fp16",
    batch: int = 1,
    experts: int | None = None,
    layout: str = "rc",
    weights: str | float | None = None,
    triton: str | None = None,
) -> list[GemmConfig]:
    """Return every legal config for `batch` products of an m x k and a k x n matrix, best first.

    `arch` is a target or a product name. `dtype` is "fp16", "bf16", "fp32", "int8", "fp8", or
    "tf32" for fp32 that may be rounded where the chip has instructions for that. `layout` is the
    storage of A and then B, "r" for row-major and "c" for column-major; a linear layer's is "rc".
    With `weights="int8"`, B is stored as int8 and widened to `dtype` in the kernel. `triton` is the
    version that will build the kernel, such as "3.6.0"; the default is the newest that we know.
    With `experts`, it is a grouped matmul: that many matrices B share the m rows unevenly.
    """
    target = arch if isinstance(arch, Target) else find_target(arch)
    ranked = ranking(
        target,
        m=m,
        n=n,
        k=k,
        dtype=dtype,
        batch=batch,
        experts=experts,
        layout=layout,
        weights=weights,
        triton=triton,
    )
    return [each.config for each in ranked.candidates]


@functools.lru_cache(1024)  # a model's layers repeat
def best_seconds(target: Target, **problem: Any) -> float:
    """The model's time for its best config, launches included. The arguments are `rank_gemm`'s."""
    ranked = ranking(target, **problem)
    return ranked.estimate(ranked.candidates[0]).clocks / (target.clock_ghz * 1e9)


def ranking(
    target: Target,
    *,
    m: int,
    n: int,
    k: int,
    dtype: str = "fp16",
    batch: int = 1,
    experts: int | None = None,
    layout: str = "rc",
    weights: str | float | None = None,
    triton: str | None = None,
) -> Ranking:
    """`rank_gemm`'s list, with what the model expects of each config."""
    if experts is not None and batch != 1:
        raise InvalidValue("a grouped matmul has no batch. Give the rows of all its experts as m.")
    size = Size(
        checked_size("batch", batch) if experts is None else checked_size("experts", experts),
        checked_size("m", m),
        checked_size("n", n),
        checked_size("k", k),
    )
    inputs = describe_inputs(target, size, dtype, layout, weights)
    return (Ranking if experts is None else ExpertsRanking)(
        target, inputs, size, triton_release(triton)
    )


def describe_inputs(
    target: Target, size: Size, dtype: str, layout: str, weights: str | float | None
) -> Inputs:
    """The operands are taken to be dense, so a row's length decides how the next is aligned."""
    if not isinstance(dtype, str) or dtype not in ITEM_BYTES:
        raise InvalidValue(f"unknown dtype {dtype!r}: {suggest(str(dtype), ITEM_BYTES)}")
    if layout not in LAYOUTS:
        raise InvalidValue(f"unknown layout {layout!r}: {suggest(str(layout), LAYOUTS)}")
    if weights is not None and ITEM_BYTES[dtype] == 1:
        raise InvalidValue(f"{weights} weights cannot be widened to {dtype}. Leave `weights` out.")

    def loads(item_bytes: float, width: int, along_k: bool) -> Loads:
        along_k = along_k or width == 1
        row_bytes = math.ceil((size.k if along_k else width) * item_bytes)
        return Loads(item_bytes, along_k, math.gcd(row_bytes, WIDEST_LOAD))

    own = ITEM_BYTES[dtype]
    stored = own if weights is None else 1 if _bits(weights) > 6 else 0.5
    a, b = loads(own, size.m, layout[0] == "r"), loads(stored, size.n, layout[1] == "c")
    return Inputs(target.chip.arithmetic(dtype), a, b)


def _bits(weights: str | float) -> float:
    if not isinstance(weights, str):
        return weights
    if weights not in WEIGHT_BITS:
        raise InvalidValue(f"weights must be one of {', '.join(WEIGHT_BITS)}, not {weights!r}.")
    return WEIGHT_BITS[weights]


def checked_size(name: str, value: int) -> int:
    """Validate a size. An empty problem launches nothing, so it ranks like the smallest."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or not 0 <= value < 2**63:
        raise InvalidValue(f"{name} must be a whole number from 0 to 2**63 - 1, not {value!r}")
    return max(operator.index(value), 1)
