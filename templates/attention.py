"""The attention templates' parameters and launch grids."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from inductor_rocm.heuristics import AttentionConfig, head_parts
from inductor_rocm.heuristics.attention_problem import power_of_two
from inductor_rocm.heuristics.chips import Chip

if TYPE_CHECKING:
    from inductor_rocm.autotune.attention.problem import AttentionProblem

FORWARD, MERGE = "attention", "attention_merge"
NAMES = {"forward": FORWARD, "decode": FORWARD, "dq": "attention_dq", "dkdv": "attention_dkdv"}
AXES = (0, 1, 2, 3)  # batch, head, position and width, from the outermost in memory
DRAW_BITS = 24  # of the number that decides whether a weight is dropped
MERGE_LAUNCH = AttentionConfig(1, 1, num_warps=4, num_stages=1)
_MERGE_WIDTH = 64

Arithmetic = Callable[[Any, Any], Any]


def constants(
    problem: AttentionProblem,
    config: AttentionConfig,
    chip: Chip,
    *,
    scale: float,
    dropout: float,
    axes: Sequence[int] = AXES,
) -> dict[str, Any]:
    """Return the compile-time constants. The traced value of a dynamic size affects only speed."""
    dtype, mask = chip.arithmetic(problem.dtype), problem.mask
    decoding = problem.kernel == "decode"
    # Scores stay unscaled until the exponent, unless that would change their order.
    early = problem.mask_kind == "additive" or scale <= 0
    even_m = problem.rows.is_multiple_of(config.block_m)
    even_n = problem.keys.is_multiple_of(config.block_n)
    has_edge = problem.causal or not (even_m if problem.kernel == "dkdv" else even_n)
    peels = has_edge and _peels(chip)
    # A ragged end is one step. AMD's pipeline holds its tiles in registers, and a second spills.
    pipelines_edge = not peels or (problem.causal and chip.backend != "hip")
    return {
        "TEMPLATE": repr(NAMES[problem.kernel]),
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "SPLITS": config.splits,
        "XCDS": config.xcds,
        "GROUP": problem.group,
        "DECODING": decoding,
        "CAUSAL": problem.causal,
        "EVEN_M": even_m,
        "EVEN_N": even_n,
        "INNER_LOOP": peels or not has_edge,
        "EDGE_LOOP": has_edge,
        "EDGE_STAGES": config.num_stages if pipelines_edge else 1,
        "QK_PARTS": _parts(problem.head_dim, config.key_parts),
        "V_PARTS": _parts(problem.value_dim),
        "AXES": tuple(axes),
        "SCALE": float(scale),
        "EARLY_SCALE": float(scale) if early else 1.0,
        "LATE_SCALE": math.log2(math.e) * (1.0 if early else scale),
        "STAT_PLANES": 2 if config.splits > 1 else problem.stat_planes,
        "MASK_KIND": repr(problem.mask_kind),
        "MASK_BY_QUERY": bool(mask and mask.varies[2]),
        "MASK_GRADIENT": bool(mask and mask.gradient),
        "DROP_BELOW": drop_below(dropout),
        "KEPT_SCALE": kept_scale(dropout),
        "UNMARKED": repr("Q DOUT" if problem.kernel == "dkdv" else "K V"),  # as in the GEMM
        "PRECISION": repr("tf32" if dtype == "tf32" else "ieee"),
        "PIN_RESULT": chip.matrix_unit == "wmma" and dtype in chip.matrix_dtypes,
    }


def _peels(chip: Chip) -> bool:
    """Whether the steps that need no bounds get a loop of their own.

    That saves two instructions for each score, but on RDNA it takes up to 60 more registers.
    """
    return chip.backend != "hip" or chip.matrix_unit == "mfma"


def merge_constants(forward: Mapping[str, Any], axes: Sequence[int] = AXES) -> dict[str, Any]:
    return {
        "TEMPLATE": repr(MERGE),
        "BLOCK_S": power_of_two(forward["SPLITS"]),
        "BLOCK_D": _MERGE_WIDTH,
        "SPLITS": forward["SPLITS"],
        "LATE_SCALE": forward["LATE_SCALE"],
        "AXES": tuple(axes),
    }


def drop_below(dropout: float) -> int:
    return math.ceil(dropout * 2**DRAW_BITS)


def kept_scale(dropout: float) -> float:
    return 1 / (1 - dropout) if dropout < 1 else 0.0


def _parts(size: int, fewest: int = 1) -> tuple[tuple[int, int, int], ...]:
    widths = head_parts(size, fewest)
    starts = itertools.accumulate(widths, initial=0)
    return tuple((at, width, min(width, size - at)) for at, width in zip(starts, widths))  # noqa: B905


def grid(
    output_size: Sequence[Any], meta: Mapping[str, Any], cdiv: Arithmetic, maximum: Arithmetic
) -> tuple[Any, Any, Any]:
    """Return any of the templates' launch grid. Sizes are integers or symbols."""
    batch, heads, length, width = (output_size[meta["AXES"].index(axis) - 4] for axis in AXES)
    if meta["TEMPLATE"] == repr(MERGE):
        return batch * heads * length, cdiv(width, meta["BLOCK_D"]), 1
    packed = meta["GROUP"] if meta["DECODING"] else 1
    block = meta["BLOCK_N" if meta["TEMPLATE"] == repr(NAMES["dkdv"]) else "BLOCK_M"]
    return batch * cdiv(heads, packed) * meta["SPLITS"] * cdiv(length * packed, block), 1, 1
