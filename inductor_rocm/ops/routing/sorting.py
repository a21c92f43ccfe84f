"""Sort tokens by their expert in one launch."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from inductor_rocm.compat import ir, joint_graph, triton_templates
from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.ops.epilogues import CASTS
from inductor_rocm.runtime.base import RuntimeOf
from inductor_rocm.templates import triton_source

aten = torch.ops.aten

# In a node's `meta`: its integers are likely to be below this. The kernel is right for any.
VALUES = "inductor_rocm_values"

_LONGEST_BLOCK, _KEYS_IN_A_LANE = 4096, 8


def note_values(keys: Any, count: int) -> None:
    """If these keys come from a sort, note that its input has `count` values too."""
    while keys.target in (*CASTS, operator.getitem):
        keys = keys.args[0]
    if keys.target in (aten.sort.default, aten.sort.stable):
        keys.args[0].meta[VALUES] = count


def _values(keys: Any) -> int | None:
    while VALUES not in keys.meta and (joint_graph.is_view(keys) or keys.target in CASTS):
        keys = keys.args[0]
    return keys.meta.get(VALUES)


def lower(
    runtime_of: RuntimeOf, stock: Callable[..., Any], keys: ir.Node, *args: Any, **kwargs: Any
) -> Any:
    node: Node = ir.current_fx_node()
    runtime, size = runtime_of(keys.get_device()), keys.get_size()
    is_list = len(size) == 1 and keys.get_dtype() in (torch.int32, torch.int64)
    is_ascending = not (any(args[1:]) or kwargs.get("descending"))
    is_own = node.target in (aten.sort.default, aten.sort.stable)
    values = _values(node.args[0]) if is_own and is_list and is_ascending else None
    if not (values and runtime and runtime.has_triton) or ir.is_zero(size[0]):
        return stock(keys, *args, **kwargs)

    wave = runtime.target.chip.wave_size
    block = min(max(1 << (ir.hint(size[0]) - 1).bit_length(), wave), _LONGEST_BLOCK)
    warps = max(block // (_KEYS_IN_A_LANE * wave), 1)
    ordered = ir.empty(size, keys.get_dtype(), keys.get_device())
    order = triton_templates.template_call(
        triton_templates.register("sort", triton_source("routing/sort"), _grid),
        operands=[ir.contiguous(keys), ordered],
        written=[ordered],
        epilogue_operands=(),
        epilogue=lambda place: place,
        own_epilogues=(),
        size=size,
        dtype=torch.int64,
        config=GemmConfig(block_m=1, block_n=block, block_k=1, num_warps=warps, num_stages=1),
        constants={"TEMPLATE": "'sort'", "BLOCK": block, "VALUES": values},
        takes_epilogue=False,
    )
    return ordered, order


def _grid(size: Any, constants: Any, *_: Any) -> tuple[int, int, int]:
    return constants["VALUES"], 1, 1
