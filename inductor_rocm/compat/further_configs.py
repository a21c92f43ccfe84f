"""Tell from a generated kernel's source which configs are worth timing beside Inductor's own."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from torch._inductor.runtime.hints import ReductionHint

from inductor_rocm.heuristics.generated import Blocking, for_scaling_columns, for_summing_columns

_COLUMNS = re.compile(r"^\s+x0 = \(?xindex % (\d+)\)?$", re.MULTILINE)
_LOAD_BY_COLUMN = re.compile(r"tl\.load\(\w+ \+ \(x0\),")
# With any of these, Inductor has promised an order of summation, or the code restricts the blocks.
_FIXING = (
    "are_deterministic_algorithms_enabled",
    "deterministic",
    "force_filter_reduction_configs",
    "no_x_dim",
    "strict_sum_rblock",
    "tma_min_block_sizes",
)


def further_blockings(
    heuristic: str, source: str, sizes: Mapping[str, int], meta: Mapping[str, Any], wave_size: int
) -> list[Blocking]:
    """`heuristic` is the name of the kernel's decorator, and `meta` its `inductor_meta`."""
    if not meta.get("autotune_pointwise") or any(map(meta.get, _FIXING)):
        return []
    if heuristic == "pointwise" and [*sizes] == ["x"] and (columns := _COLUMNS.search(source)):
        is_scaling = len(_LOAD_BY_COLUMN.findall(source)) > 1
        return for_scaling_columns(sizes["x"], int(columns[1]), wave_size) if is_scaling else []
    is_outer = heuristic == "reduction" and meta.get("reduction_hint") == ReductionHint.OUTER
    return for_summing_columns(sizes["x"], wave_size) if is_outer and len(sizes) == 2 else []
