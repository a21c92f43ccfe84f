"""Find the int8 weights behind an operand that the graph widens just before its product."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from inductor_rocm.compat import hooks, inputs, ir
from inductor_rocm.lowering.product import Product

aten = torch.ops.aten

_CAST = torch.ops.prims.convert_element_type.default
_LINEAR_OPS = (aten.mm.default, aten.addmm.default)


class _Weights(NamedTuple):
    values: ir.Node  # int8
    scale: ir.Node | None  # broadcast to the same size


def with_int8_weights(product: Product, node: torch.fx.Node) -> Product:
    """Where `b` is `weights.to(dtype)`, perhaps times a scale for each column, read the weights."""
    found = _weights(node.args[-1]) if node.target in _LINEAR_OPS else None
    if found is None or not product.a.get_dtype().is_floating_point:
        return product
    if found.scale is None:
        return replace(product, b=found.values)
    if found.scale.get_stride()[0] != 0:  # it varies along K, so cannot be applied after the sum
        return product
    return replace(product, b=found.values, scale_b=ir.first_row(found.scale))


def with_any_scales(
    by_columns: hooks.Lowering,
    mm: Callable[..., ir.Node],
    stock: Callable[..., ir.Node],
    a: ir.Node,
    weight: ir.Node,
    scales: ir.Node,
) -> ir.Node:
    """Lower `_weight_int8pack_mm`, which should have one scale for each column.

    Inductor rewrites a bf16 `linear(x, weight) * scales` to it, whatever the shape of `scales`.
    """
    if len(scales.get_size()) < 2:
        return by_columns(stock, a, weight, scales)
    *outer, columns = scales.get_size()
    rows, dtype = math.prod(outer), a.get_dtype()
    if ir.same_size([rows], [1]):
        return by_columns(stock, a, weight, ir.reshaped(scales, [columns]))
    if not ir.same_size([rows], a.get_size()[:1]):  # the axes that they vary along are lost
        return stock(a, weight, scales)
    sums = mm(a, ir.scaled(ir.transposed(weight), 1, dtype))
    return ir.scaled(sums, ir.reshaped(scales, [rows, columns]), dtype)


def _weights(node: Any) -> _Weights | None:
    if not isinstance(node, torch.fx.Node) or not torch.is_tensor(value := node.meta.get("val")):
        return None
    if value.dtype == torch.int8:
        stored = inputs.view_of_input(node)
        return None if stored is None or value.dim() != 2 else _Weights(stored, None)
    if not value.is_floating_point() or value.itemsize == 1:  # fp8 would round them
        return None
    if node.target is _CAST:
        return _weights(node.args[0])
    if node.target is aten.permute.default and node.args[1] == [1, 0]:
        found = _weights(node.args[0])
        return found and _Weights(*(None if n is None else ir.transposed(n) for n in found))
    if node.target is aten.mul.Tensor:
        return _scaled(*node.args) or _scaled(*reversed(node.args))
    return None


def _scaled(weights: Any, scale: Any) -> _Weights | None:
    found, factor = _weights(weights), _scale(scale)
    if found is None or found.scale is not None or factor is None or len(factor.get_size()) > 2:
        return None
    size = found.values.get_size()
    axes = zip(reversed(factor.get_size()), reversed(size), strict=False)
    if not all(ir.same_size([own], [1]) or ir.same_size([own], [full]) for own, full in axes):
        return None
    return _Weights(found.values, ir.broadcast(factor, size))


def _scale(node: Any) -> ir.Node | None:
    """A scale is applied in fp32, so a cast to a 16-bit or wider type can be left out."""
    if not isinstance(node, torch.fx.Node) or not torch.is_tensor(value := node.meta.get("val")):
        return None
    if value.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return None
    return _scale(node.args[0]) if node.target is _CAST else inputs.view_of_input(node)
