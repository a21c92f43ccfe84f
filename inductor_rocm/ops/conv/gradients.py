"""A convolution's backward pass as forward convolutions and GEMMs, where MIOpen cannot serve."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch.fx import GraphModule

from inductor_rocm.compat import graphs, settings
from inductor_rocm.compat.substitution import substitute
from inductor_rocm.ops.conv.reference import Axis
from inductor_rocm.tuning.dtypes import FLOATS, NAMES

_OP = torch.ops.aten.convolution_backward.default


def spare_the_library(
    module: GraphModule, library_works: Callable[[str, torch.device], bool]
) -> None:
    """Rewrite each backward convolution for whose dtype and device `library_works` says no."""
    if settings.leaves_ops_to_aten():
        return
    for body in graphs.graph_modules(module):
        for node in body.graph.find_nodes(op="call_function", target=_OP):
            operands = list(node.args[:3])
            _, x, weight = values = list(map(graphs.traced_value, operands))
            stride, padding, dilation, transposed, _, groups, wanted = node.args[4:]
            sizes = [size for each in values for size in each.shape if isinstance(size, int)]
            dtype = NAMES.get(x.dtype)
            if dtype not in FLOATS or 0 in sizes or library_works(dtype, x.device):
                continue
            # One number may stand for every axis.
            numbers = [
                [int(graphs.traced_value(number)) for number in each] * weight.dim()
                for each in (stride, padding, dilation)
            ]
            axes = list(map(Axis, map(int, weight.shape[2:]), *numbers))
            geometry = {"axes": axes, "transposed": transposed, "groups": groups, "wanted": wanted}
            substitute(node, functools.partial(gradients, **geometry), operands)
            body.recompile()


def gradients(
    upstream: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    *,
    axes: Sequence[Axis],
    transposed: bool,
    groups: int,
    wanted: Sequence[bool],
) -> list[torch.Tensor | None]:
    """Those of the input, the weight and the bias, as `aten.convolution_backward` gives them."""

    def of_input() -> torch.Tensor:
        """The opposite convolution, padded enough for any size of image, and cut to this one."""
        _, stride, padding, dilation, _ = zip(*axes, strict=True)
        extra = [0 if transposed else step - 1 for step in stride]
        geometry = stride, padding, dilation, not transposed, extra, groups
        return _cut(torch.convolution(upstream, weight, None, *geometry), x.shape[2:])

    fine, coarse = (upstream, x) if transposed else (x, upstream)
    return [
        of_input() if wanted[0] else None,
        _of_weight(fine, coarse, axes, groups).reshape(weight.shape) if wanted[1] else None,
        upstream.sum([0, *range(2, upstream.dim())]) if wanted[2] else None,
    ]


def _of_weight(
    fine: torch.Tensor, coarse: torch.Tensor, axes: Sequence[Axis], groups: int
) -> torch.Tensor:
    """Each pixel of `coarse` meets a window of `fine`. One GEMM sums those of a row of taps."""
    rank = len(axes)
    windows = torch.constant_pad_nd(fine, [axis.padding for axis in axes[::-1] for _ in range(2)])
    for dim, axis in enumerate(axes, 2):
        span = axis.dilation * (axis.kernel - 1) + 1
        windows = windows.unfold(dim, span, axis.stride)[..., :: axis.dilation]
    windows = _cut(windows, coarse.shape[2:]).unflatten(1, (groups, -1))

    pixels = range(3, 3 + rank)
    left = coarse.unflatten(1, (groups, -1)).permute(1, 2, 0, *pixels).flatten(2)
    rows = []
    for taps in itertools.product(*(range(axis.kernel) for axis in axes[:-1])):
        right = windows[(..., *taps, slice(None))].permute(1, 0, *pixels, 2, -1)
        product = torch.bmm(left, right.flatten(-2).flatten(1, -2))
        rows.append(product.unflatten(2, (-1, axes[-1].kernel)))
    return torch.stack(rows, 3)


def _cut(image: torch.Tensor, lengths: Sequence[int]) -> torch.Tensor:
    for dim, length in enumerate(lengths, 2):
        image = image.narrow(dim, 0, length)
    return image
