"""Describe a bag's tensors, as they lie in memory, to the template."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch

from inductor_rocm.codegen.inductor.calls import Placed, plain
from inductor_rocm.compat import ir
from inductor_rocm.heuristics.embedding import LOAD_BYTES, bag_config
from inductor_rocm.ops.embedding import custom_ops
from inductor_rocm.ops.embedding import kernel as template
from inductor_rocm.runtime.base import Runtime

ELEMENT_TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
INDEX_TYPES = {torch.int32: "i32", torch.int64: "i64"}
_TYPES = ELEMENT_TYPES | INDEX_TYPES


def describe(bag: custom_ops.Bag, outputs: Sequence[Placed], runtime: Runtime) -> template.Table:
    """The tensors of `bag` are `Placed` too."""
    weight, indices, offsets, scales = bag.tensors
    out, *saved = outputs
    is_on_cpu = runtime.device.type == "cpu"  # where ATen differs, we follow the device's own
    out = _without_axis(out, bag.unit_axis)
    (rows, width), bags, entries = weight.size, out.size[0], plain(math.prod(indices.size))
    fields = {
        "weight": _address(weight),
        "rows": rows,
        "width": width,
        "row_stride": weight.stride[0],
        "column_stride": weight.stride[1],
        "padding": bag.padding,
        **_entries("indices", indices),
        **(_entries("scales", scales) if scales else {}),
        "bags": bags,
        "out": _address(out),
        "out_stride": out.stride[0],
        "out_step": out.stride[1],
    }
    if offsets:
        # On a GPU, ATen ends the last bag with the indices, whatever the last offset says.
        fields["offset_count"] = offsets.size[0] if is_on_cpu else bags
        fields |= {"offsets": _address(offsets), "offset_step": offsets.stride[0]}
        fields["entries"] = entries
    else:
        fields["length"] = indices.size[1]
    names = (
        ("owners", "sizes", "winners") if bag.mode == custom_ops.Mode.MAX else ("owners", "sizes")
    )
    fields |= dict(zip(names, map(_address, saved), strict=False))

    config = bag_config(
        runtime.target.chip,
        width=_hint(width),
        itemsize=weight.dtype.itemsize,
        vector=_vector(weight),
        length=_hint(entries) / max(_hint(bags), 1),
    )
    types = {
        "Element": _TYPES[weight.dtype],
        "Index": _TYPES[indices.dtype],
        "Offset": _TYPES[(offsets or indices).dtype],
        "Row": "u32" if isinstance(rows, int) and rows <= 2**32 else _TYPES[indices.dtype],
        "Saved": _TYPES[(saved[0] if saved else indices).dtype],
    }
    settings: dict[str, int | str] = {
        "OUT_VECTOR": min(_vector(out), config.vector),
        "MODE": custom_ops.Mode(bag.mode).name,
        "HAS_OFFSETS": int(offsets is not None),
        "SCALED": int(scales is not None),
        "PADDED": int(bag.padding != custom_ops.NO_PADDING),
        "SAVES": int(bag.saves),
        "STRICT": int(is_on_cpu),  # as ATen is on the CPU, and not on a GPU
    }
    tiles = _ceiling(width, config.tile)
    kind = template.Kind(
        types=tuple(types.items()),
        settings=tuple(settings.items()),
        config=config,
        tiles=tiles,
        groups=tiles * _ceiling(bags, config.group_bags),
    )
    return template.Table(kind, fields)


def build_a_sample(runtime: Runtime) -> None:
    """Raise `MissingDependency` or `BuildFailed` while ATen can still take the work."""
    matrix = Placed("matrix", True, torch.float32, (4, 4), (4, 1), 0)
    indices = Placed("indices", True, torch.int64, (4,), (1,), 0)
    settings = custom_ops.Mode.SUM, custom_ops.NO_PADDING, False
    bag = custom_ops.Bag(matrix, indices, indices, None, *settings, saves=False)
    (launch,) = template.launches([describe(bag, [matrix], runtime)])
    runtime.hip_spec(runtime.target.arch, launch.source).build()


def _address(tensor: Placed) -> template.Address:
    return template.Address(tensor.buffer, _TYPES[tensor.dtype], tensor.offset)


def _entries(name: str, tensor: Placed) -> dict[str, Any]:
    step = tensor.stride[-1]
    gap = plain(tensor.stride[0] - tensor.size[1] * step) if len(tensor.size) == 2 else 0
    return {f"{name}.data": _address(tensor), f"{name}.step": step, f"{name}.gap": gap}


def _without_axis(tensor: Placed, axis: int) -> Placed:
    kept = [at for at in range(len(tensor.size)) if at != axis]
    size, stride = ([numbers[at] for at in kept] for numbers in (tensor.size, tensor.stride))
    return dataclasses.replace(tensor, size=size, stride=stride)


def _vector(matrix: Placed) -> int:
    """How many neighbours in a row are sure to be contiguous, aligned and all in bounds."""
    if not matrix.is_buffer_aligned or matrix.stride[1] != 1:
        return 1
    vector = LOAD_BYTES // matrix.dtype.itemsize
    for number in (matrix.size[1], matrix.stride[0], matrix.offset):
        while number % vector if isinstance(number, int) else not ir.is_multiple_of(number, vector):
            vector //= 2
    return vector


def _hint(number: ir.Expr) -> int:
    return number if isinstance(number, int) else ir.hint(number)


def _ceiling(number: ir.Expr, divisor: int) -> ir.Expr:
    return plain(ir.ceiling_quotient(number, divisor))
