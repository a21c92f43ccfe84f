"""The launches that compute one kernel of attention."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from inductor_rocm.heuristics import AttentionConfig, head_parts
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.ops.attention import skipping
from inductor_rocm.ops.attention.dropout import drop_below, kept_scale
from inductor_rocm.ops.attention.problem import AXES, AttentionProblem
from inductor_rocm.support.quantities import power_of_two
from inductor_rocm.templates import triton_source
from inductor_rocm.tuning.launch import Arithmetic, Measure, Scratch, TritonLaunch, TritonTemplate

_FILES = {"forward": "forward", "decode": "forward", "dq": "dq", "dkdv": "dkdv"}
# Besides the query, key and value: what each kernel reads, and then what `store_output` writes.
_READS = {"dq": ["result", "dout", "stats"], "dkdv": ["dout", "stats", "delta"]}
_OUTPUTS = {"dq": "dq", "dkdv": "dv"}
_MERGE_CONFIG, _MERGE_WIDTH = AttentionConfig(1, 1, num_warps=4, num_stages=1), 64
_MOST_INEXACT_CAP = 128  # up to here, the short form of tanh is off by less than fp16's rounding


def templates(problem: AttentionProblem) -> list[TritonTemplate]:
    """The problem's own, and in decoding the one that joins the ranges of the keys."""
    file, is_plain = _FILES[problem.kernel], problem.formula.is_plain and not problem.survey
    source = triton_source(f"attention/{file}")
    source += "" if is_plain else skipping.formula_functions(problem.formula, problem.position)
    own = TritonTemplate("attention" if file == "forward" else f"attention_{file}", source, _grid)
    merge = TritonTemplate("attention_merge", triton_source("attention/merge"), _merge_grid)
    return [own, merge] if problem.kernel == "decode" else [own]


def attention_launches(
    problem: AttentionProblem, config: AttentionConfig, chip: Chip
) -> list[TritonLaunch]:
    splits, tensors = config.splits, problem.tensors()
    constants = _constants(problem, config, chip, AXES if splits > 1 else problem.axes)
    output = _OUTPUTS.get(problem.kernel, "result")
    reads = ["q", "k", "v", *_READS.get(problem.kernel, [])]
    leaves = [name for name in tensors if name.startswith("leaf")]
    reads += [
        name for name in ("mask", "seed", "sinks", *leaves, "spans", "seen") if name in tensors
    ]
    writes = [name for name in (*problem.outputs, "dmask") if name != output and name in tensors]
    template, *merge = templates(problem)
    common: dict[str, Any] = {"template": template, "config": config, "constants": constants}
    if splits == 1:
        # Inductor cannot apply an epilogue to several stores, and the backward has no room for one.
        common["takes_epilogue"] = not problem.is_backward and len(constants["V_PARTS"]) == 1
        arguments = [*reads, *writes]
        return [
            TritonLaunch(
                **common, arguments=arguments, writes=writes, output=output, axes=problem.axes
            )
        ]

    rows: list[int | Measure] = [splits, *(Measure("q", axis) for axis in range(3))]
    scratch = {"stats": Scratch([2, *rows]), "sums": Scratch([*rows, problem.value_dim])}
    merging = {name: constants[name] for name in ("SPLITS", "LATE_SCALE", "GIVES_NAN")}
    merging |= {"BLOCK_S": power_of_two(splits), "BLOCK_D": _MERGE_WIDTH, "AXES": problem.axes}
    return [
        TritonLaunch(
            **common,
            arguments=[*reads, "stats"],
            writes=["stats"],
            output="sums",
            scratch=scratch,
            takes_epilogue=len(constants["V_PARTS"]) == 1,
        ),
        TritonLaunch(
            template=merge[0],
            config=_MERGE_CONFIG,
            constants=merging,
            arguments=["sums", "stats"],
            output=output,
            axes=problem.axes,
        ),
    ]


def _constants(
    problem: AttentionProblem, config: AttentionConfig, chip: Chip, axes: Sequence[int]
) -> dict[str, Any]:
    """The traced value of a dynamic size affects only speed."""
    dtype, mask, scale = chip.arithmetic(problem.dtype), problem.mask, problem.softmax.scale
    even_m = problem.rows.is_multiple_of(config.block_m)
    even_n = problem.keys.is_multiple_of(config.block_n)
    formula = skipping.formula_constants(problem.formula, problem.position, problem.survey)
    skips, cap = formula["SKIPS"], problem.formula.cap
    has_edge = skips or problem.causal or not (even_m if problem.kernel == "dkdv" else even_n)
    # A range of a cache is a few steps long, and a second loop would wait for memory again.
    peels = has_edge and _peels(chip) and not (skips and problem.kernel == "decode")
    # A ragged end is one step. AMD's pipeline holds its tiles in registers, and a second spills.
    pipelines_edge = not peels or ((problem.causal or skips) and chip.backend != "hip")
    return formula | {
        "LEAF_RANKS": tuple(len(leaf.shape) for leaf in problem.leaves),
        "EXACT_CAP": problem.stored == "fp32" or cap > _MOST_INEXACT_CAP,
        "HAS_SINKS": "sinks" in problem.tensors(),
        "SINK_SCALE": 1 / problem.softmax.peak_scale,
        "LAST_TILES_FIRST": problem.is_triangular,
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "SPLITS": config.splits,
        "XCDS": config.xcds,
        "SLICE": config.slice_width,
        "GROUP": problem.group,
        "DECODING": problem.kernel == "decode",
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
        "EARLY_SCALE": scale / (cap or 1.0) if problem.scales_early else 1.0,
        "LATE_SCALE": math.log2(math.e) * problem.softmax.peak_scale,
        "STAT_PLANES": 2 if config.splits > 1 else problem.stat_planes,
        "MASK_KIND": repr(problem.mask_kind),
        "MASK_BY_QUERY": bool(mask and mask.varies[2]),
        "MASK_GRADIENT": bool(mask and mask.gradient),
        "DROP_BELOW": drop_below(problem.dropout),
        "KEPT_SCALE": kept_scale(problem.dropout),
        "UNMARKED": repr("Q DOUT" if problem.kernel == "dkdv" else "K V"),  # as in the GEMM
        "PRECISION": repr("tf32" if dtype == "tf32" else "ieee"),
        "PIN_RESULT": chip.matrix_unit == "wmma" and dtype in chip.matrix_dtypes,
    }


def _peels(chip: Chip) -> bool:
    """Whether the steps that need no bounds get a loop of their own.

    That saves two instructions for each score, but on RDNA it takes up to 60 more registers.
    """
    return chip.backend != "hip" or chip.matrix_unit == "mfma"


def _parts(size: int, fewest: int = 1) -> tuple[tuple[int, int, int], ...]:
    widths = head_parts(size, fewest)
    starts = itertools.accumulate(widths, initial=0)
    return tuple((at, width, min(width, size - at)) for at, width in zip(starts, widths))  # noqa: B905


def _logical(size: Sequence[Any], meta: Mapping[str, Any]) -> list[Any]:
    """The output's batch, heads, length and width."""
    return [size[meta["AXES"].index(axis) - 4] for axis in AXES]


def _grid(
    size: Sequence[Any], meta: Mapping[str, Any], cdiv: Arithmetic, maximum: Arithmetic
) -> tuple[Any, ...]:
    batch, heads, length, _ = _logical(size, meta)
    packed = meta["GROUP"] if meta["DECODING"] else 1
    block = meta["BLOCK_N" if meta["TEMPLATE"] == repr("attention_dkdv") else "BLOCK_M"]
    return batch * cdiv(heads, packed) * meta["SPLITS"] * cdiv(length * packed, block), 1, 1


def _merge_grid(
    size: Sequence[Any], meta: Mapping[str, Any], cdiv: Arithmetic, maximum: Arithmetic
) -> tuple[Any, ...]:
    *rows, width = _logical(size, meta)
    return math.prod(rows), cdiv(width, meta["BLOCK_D"]), 1
