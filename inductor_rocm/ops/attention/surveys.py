"""Add the surveys of masks to the graph. Layers that have one mask share its survey."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from inductor_rocm.compat import ir, triton_templates
from inductor_rocm.heuristics import AttentionConfig
from inductor_rocm.ops.attention import skipping
from inductor_rocm.ops.attention.formulas.terms import KEY
from inductor_rocm.ops.attention.skipping import BAND, SPAN_FIELDS, STRETCH, Survey
from inductor_rocm.support.quantities import power_of_two

aten = torch.ops.aten

_SCORES_FOR_A_WAVE = 512  # at each step; it holds three numbers for each
_WAVES, _WAVES_FOR_ONE_ROW = 4, 16  # in decoding, one workgroup reads the whole mask
_CHEAP_OPS = (
    aten.full.default,
    aten.clone.default,
    aten.mul.Tensor,
    torch.ops.prims.convert_element_type.default,
)


class Surveys:
    """Serves one graph."""

    def __init__(self) -> None:
        self._made: dict[object, dict[str, ir.Node]] = {}
        self._leaves: dict[object, ir.Node] = {}

    def leaf(self, node: ir.Node, source: Any) -> ir.Node:
        """In memory. If that takes a copy, as for a number on the host, layers share it too."""
        key = source.graph, _meaning(source), ir.placement(ir.current_fx_node())
        if key not in self._leaves:
            self._leaves[key] = ir.in_memory(node)
        return self._leaves[key]

    def tensors(
        self, survey: Survey, inputs: Mapping[str, ir.Node], sources: Mapping[str, Any]
    ) -> dict[str, ir.Node]:
        """`inputs` are the attention kernel's, and `sources` has the graph's node for each."""
        names = [name for name in inputs if name.startswith("leaf")] + ["mask"] * survey.reads_mask
        sizes = (*inputs["q"].get_size()[:3], inputs["k"].get_size()[2])
        node = ir.current_fx_node()
        read = tuple(_meaning(sources[name]) for name in names)
        key = node.graph, ir.placement(node), survey, sizes, read
        if key not in self._made:
            operands = [inputs[name] for name in ("q", "k", *names)]
            if survey.needs_queries:
                operands.append(
                    self.tensors(survey._replace(position=KEY), inputs, sources)["spans"]
                )
            self._made[key] = _launch(survey, operands, sizes, len(names) - survey.reads_mask)
        return self._made[key]


def _meaning(source: Any) -> object:
    """Equal for nodes that are the same view of one node, which each layer takes anew."""
    if isinstance(source, list | tuple):
        return tuple(map(_meaning, source))
    if not isinstance(source, Node):
        return source
    if isinstance(value := source.meta.get("val"), torch.SymInt):
        return str(value)
    op = source.target
    if not (getattr(op, "is_view", False) or op is aten.reshape.default or op in _CHEAP_OPS):
        return source
    return op, _meaning(source.args), _meaning(sorted(source.kwargs.items()))


def _launch(
    survey: Survey, operands: list[ir.Node], sizes: tuple[ir.Expr, ...], leaves: int
) -> dict[str, ir.Node]:
    axis = skipping.rows_are(survey.position)
    count, length = sizes[axis], sizes[5 - axis]
    leading = [size if name in survey.axes else 1 for name, size in zip("bh", sizes, strict=False)]
    leading.append(ir.ceiling_quotient(count, BAND))
    rows = min(power_of_two(ir.hint(count)), BAND) if ir.is_constant(count) else BAND
    columns = _SCORES_FOR_A_WAVE * (_WAVES if rows > 1 else _WAVES_FOR_ONE_ROW) // rows
    if survey.has_gaps:
        columns = STRETCH
    elif ir.is_constant(length):
        columns = min(columns, max(power_of_two(ir.hint(length)), STRETCH))
    waves = max(rows * columns // _SCORES_FOR_A_WAVE, 1)
    tensors = {}
    if survey.has_gaps:
        table = [*leading, ir.ceiling_quotient(length, STRETCH)]
        tensors["seen"] = ir.empty(table, torch.int8, operands[0].get_device())
    template = survey.template()
    spans = triton_templates.template_call(
        triton_templates.register(*template),
        operands=[*operands, *tensors.values()],
        written=[*tensors.values()],
        epilogue_operands=(),
        epilogue=ir.scale_and_add(1, None),
        own_epilogues=(),
        size=[*leading, SPAN_FIELDS],
        dtype=torch.int32,
        config=AttentionConfig(rows, columns, num_warps=waves, num_stages=1),
        constants={
            "TEMPLATE": repr(template.name),
            "ROWS": rows,
            "COLS": columns,
            "BAND": BAND,
            "FIELDS": SPAN_FIELDS,
            "BY_QUERY": survey.position == KEY,
            "FINITE": survey.certain is not None,
            "GAPS": survey.has_gaps,
            "NEEDS_QUERIES": survey.needs_queries,
            "READS_MASK": survey.reads_mask,
            "LEAF_RANKS": tuple(len(each.get_size()) for each in operands[2 : 2 + leaves]),
        },
        takes_epilogue=False,
    )
    return tensors | {"spans": spans}
