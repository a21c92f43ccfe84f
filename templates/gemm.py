"""The GEMM template's parameters and launch grid."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.heuristics.chips import Chip

NAME = "gemm"
_MAX_GRID_Y = 65535


def constants(
    config: GemmConfig,
    chip: Chip,
    *,
    rows: int,
    batched: bool,
    dtype: str,
    divides: Callable[[int, str], bool],
) -> dict[str, Any]:
    """Return the compile-time constants.

    `rows` is the expected M, and affects only speed. `divides(64, "k")` says if 64 divides K.
    """
    dtype = chip.arithmetic(dtype)
    return {
        "TEMPLATE": repr(NAME),
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "BLOCK_K": config.block_k,
        "GROUP_M": config.group_m,
        "EVEN_M": divides(config.block_m, "m"),
        "EVEN_N": divides(config.block_n, "n"),
        "EVEN_K": divides(config.block_k, "k"),
        "FEW_ROWS": rows < config.block_m,
        "BATCHED": batched,
        "PRECISION": repr("tf32" if dtype == "tf32" else "ieee"),
        "SUM_BY_STEP": dtype == "fp32",
        "PIN_RESULT": chip.matrix_unit == "wmma" and dtype in chip.matrix_dtypes,
    }


def grid(
    output_size: Sequence[Any],
    meta: Mapping[str, Any],
    cdiv: Callable[[Any, Any], Any],
    maximum: Callable[[Any, Any], Any],
) -> tuple[Any, Any, Any]:
    """Return the launch grid. Sizes are integers or symbols, with arithmetic to match."""
    *batch, m, n = output_size
    tiles = cdiv(m, meta["BLOCK_M"]) * cdiv(n, meta["BLOCK_N"])
    if not batch:
        return tiles, 1, 1
    layers = maximum(cdiv(batch[0], _MAX_GRID_Y), 1)
    return tiles, cdiv(batch[0], layers), layers
