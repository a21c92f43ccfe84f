"""Take a convolution's backward pass apart, so that each gradient has its own choice of kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true

from inductor_rocm.compat import graphs, settings
from inductor_rocm.compat.hooks import define
from inductor_rocm.compat.substitution import substitute
from inductor_rocm.ops.conv.reference import Axis, geometry
from inductor_rocm.tuning.dtypes import FLOATS, NAMES

BACKWARD = torch.ops.aten.convolution_backward.default


def _weight_gradient(
    x: Tensor,
    weight: Tensor,
    upstream: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    given = stride, padding, dilation, transposed, output_padding, groups
    gradient = BACKWARD(upstream, x, weight, [0], *given, [False, True, False])[1]
    return torch.empty_like(weight).copy_(gradient)


weight_gradient = define(
    "conv_weight_gradient", _weight_gradient, lambda _, w, *__: torch.empty_like(w)
)


def take_apart(module: GraphModule, stays: Callable[[str, torch.device], bool]) -> None:
    """Rewrite each backward convolution, unless its dtype and device say that it `stays`."""
    for body in () if settings.leaves_ops_to_aten() else graphs.graph_modules(module):
        nodes = body.graph.find_nodes(op="call_function", target=BACKWARD)
        for node in nodes:
            operands = list(node.args[:3])
            _, x, weight = values = list(map(graphs.traced_value, operands))
            stride, padding, dilation, transposed, extra, groups, wanted = node.args[4:]
            sizes = [size for each in values for size in each.shape if isinstance(size, int)]
            dtype = NAMES.get(x.dtype)
            if dtype not in FLOATS or 0 in sizes or stays(dtype, x.device):
                continue
            # One number may stand for every axis.
            numbers = [
                [int(graphs.traced_value(number)) for number in each or [0]] * weight.dim()
                for each in (stride, padding, dilation, extra if transposed else None)
            ]
            axes = list(map(Axis, map(int, weight.shape[2:]), *numbers))
            named = {"axes": axes, "transposed": transposed, "wanted": wanted}
            groups = int(graphs.traced_value(groups))
            substitute(node, functools.partial(gradients, groups=groups, **named), operands)
        if nodes:
            body.recompile()


def gradients(
    upstream: Tensor,
    x: Tensor,
    weight: Tensor,
    *,
    axes: Sequence[Axis],
    transposed: bool,
    groups: int,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Those of the input, the weight and the bias, as `aten.convolution_backward` gives them."""

    def of_input() -> Tensor:
        """The opposite convolution. For a dynamic image it is padded for any size, and then cut."""
        sizes = zip(axes, x.shape[2:], strict=True)
        opposite = [a._replace(output_padding=0 if transposed else _unread(a, n)) for a, n in sizes]
        image = torch.convolution(
            upstream, weight, None, *geometry(opposite, not transposed, groups)
        )
        for dim, length in enumerate(x.shape[2:], 2):
            if not statically_known_true(image.size(dim) == length):  # a slice would add a guard
                kept = torch.arange(length, device=x.device)
                image = torch.ops.aten._unsafe_index(image, [*[None] * dim, kept])
        return image

    given = geometry(axes, transposed, groups)
    return [
        of_input() if wanted[0] else None,
        weight_gradient(x, weight, upstream, *given) if wanted[1] else None,
        upstream.sum([0, *range(2, upstream.dim())]) if wanted[2] else None,
    ]


def _unread(axis: Axis, size: Any) -> int:
    """How many pixels may be left at the end of an input, because they make no whole stride."""
    reach = axis.dilation * (axis.kernel - 1) + 1
    return (size + 2 * axis.padding - reach) % axis.stride if type(size) is int else axis.stride - 1
