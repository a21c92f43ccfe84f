"""The indices of max pooling, and its gradient.

Inductor notes each maximum by its offset in the window. It pads with -inf, so in a window of
nothing but -inf it finds the padding. For the gradient it turns every offset into an index, and
compares or scatters by that. Comparing the offsets themselves takes a third of the instructions.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._inductor import inductor_prims, ir, lowering
from torch._inductor.decomposition import decompositions, fast_random_decomps
from torch._inductor.virtualized import ops
from torch._prims_common import get_computation_dtype, suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.functions import FloorDiv, Mod

from inductor_rocm.compat.inductor_fixes.scope import corrected, corrects
from inductor_rocm.compat.ir import Expr, same_size

_BACKWARD = torch.ops.aten.max_pool2d_with_indices_backward.default
_MOST_WINDOWS = 4  # that hold one pixel; each costs it two loads
_MOST_TAPS = 25  # in a larger window Inductor keeps indices, and no offsets


class _Axis(NamedTuple):
    kernel: int
    stride: int
    padding: int
    dilation: int

    @property
    def windows(self) -> int:
        """The most that hold one pixel."""
        return -(-self.kernel // self.stride)


def _axes(rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any) -> list[_Axis]:
    """One number may stand for every axis."""
    given = kernel, stride or kernel, padding or 0, dilation
    numbers = ((list(x) if isinstance(x, Sequence) else [x]) * rank for x in given)
    return list(map(_Axis, *numbers))[:rank]


def _is_gathered(axes: Sequence[_Axis]) -> bool:
    if not all(type(number) is int and axis.dilation == 1 for axis in axes for number in axis):
        return False
    windows, taps = math.prod(x.windows for x in axes), math.prod(x.kernel for x in axes)
    return windows <= _MOST_WINDOWS and taps <= _MOST_TAPS


def _number(value: Expr) -> Any:
    return ops.index_expr(value, torch.int32)


@corrects(lowering, "_max_pool_with_offsets")
def _never_in_the_padding(stock: Callable[..., Any], x: Any, *args: Any, n_dim: int) -> Any:
    """Of equal elements it finds the first, so it errs only before the first that is inside."""
    result, offsets = stock(x, *args, n_dim=n_dim)
    axes, load = _axes(n_dim, *args[:4]), offsets.make_loader()
    if not any(axis.padding for axis in axes):
        return result, offsets

    def element(index: Sequence[Expr]) -> Any:
        first = _number(0)
        for window, (kernel, stride, padding, dilation) in zip(index[-n_dim:], axes, strict=True):
            outside = ops.maximum(_number(padding - window * stride), _number(0))
            taps = ops.truncdiv(ops.add(outside, _number(dilation - 1)), _number(dilation))
            first = ops.add(ops.mul(first, _number(kernel)), taps)
        # With dilation, a window can miss the image altogether.
        first = ops.minimum(first, _number(math.prod(axis.kernel for axis in axes) - 1))
        return ops.maximum(load(index), ops.to_dtype(first, torch.int64))

    device, size = x.get_device(), offsets.get_size()
    return result, ir.Pointwise.create(
        device=device, dtype=torch.int64, inner_fn=element, ranges=size
    )


def install() -> None:
    """From torch 2.14 on the gradient is a scatter, with atomics and a buffer in fp32."""
    for table in (fast_random_decomps(), decompositions):  # the first is a copy
        if _BACKWARD in table:
            table[_BACKWARD] = corrected(table[_BACKWARD], _unless_gathered)


def _unless_gathered(stock: Callable[..., Any], upstream: Any, x: torch.Tensor, *rest: Any) -> Any:
    """The op needs only the size of `x`, so it gets a stand-in, and `x` need not be saved."""
    if not _is_gathered(_axes(2, *rest[:4])):
        return stock(upstream, x, *rest)
    if all(statically_known_true(stride == 0) for stride in x.stride()):
        return NotImplemented
    blank = torch.zeros((), dtype=x.dtype, device=x.device).as_strided(x.shape, [0] * x.dim())
    return _BACKWARD(upstream, blank, *rest).contiguous(memory_format=suggest_memory_format(x))


def _indices(stock: Callable[..., Any], offsets: Any, kernel: Any, image: Any, *rest: Any) -> Any:
    indices = stock(offsets, kernel, image, *rest)
    indices.pooled_by = offsets, image, _axes(len(kernel), kernel, *rest)
    return indices


def _gradient(stock: Callable[..., Any], upstream: Any, x: Any, *rest: Any) -> Any:
    *geometry, ceil_mode, indices = rest
    axes, dtype = _axes(2, *geometry), upstream.get_dtype()
    offsets, image, pooled_with = vars(indices).get("pooled_by", (None, (), None))
    if not (pooled_with == axes and _is_gathered(axes) and same_size(image, x.get_size()[-2:])):
        return stock(upstream, x, *map(list, zip(*axes, strict=True)), ceil_mode, indices)
    upstream.realize_hint()
    load, load_offset = upstream.make_loader(), offsets.make_loader()
    wide, pooled = get_computation_dtype(dtype), upstream.get_size()[-2:]

    def share(index: Sequence[Expr], steps_back: Sequence[int]) -> Any:
        """What a pixel gets from one of the windows that may hold it."""
        at, offset, is_held = [*index[:-2]], 0, ops.constant(True, torch.bool)
        for pixel, axis, back, count in zip(index[-2:], axes, steps_back, pooled, strict=True):
            window = FloorDiv(pixel + axis.padding, axis.stride) - back
            tap = Mod(pixel + axis.padding, axis.stride) + back * axis.stride
            at, offset = [*at, window], offset * axis.kernel + tap
            for low, high in ((-1, window), (window, count), (tap, axis.kernel)):
                is_held = ops.and_(is_held, ops.lt(_number(low), _number(high)))

        def if_largest() -> Any:
            is_largest = ops.eq(ops.to_dtype(load_offset(at), torch.int32), _number(offset))
            return ops.where(is_largest, ops.to_dtype(load(at), wide), ops.constant(0, wide))

        return ops.masked(is_held, if_largest, 0.0)

    def element(index: Sequence[Expr]) -> Any:
        total = ops.constant(0, wide)
        for steps_back in itertools.product(*(range(axis.windows)[::-1] for axis in axes)):
            total = ops.add(total, share(index, steps_back))
        return ops.to_dtype(total, dtype)

    gradient = ir.Pointwise.create(
        device=x.get_device(), dtype=dtype, inner_fn=element, ranges=x.get_size()
    )
    is_channels_last = len(size := x.get_size()) == 4 and any(
        strides and same_size(strides[1:2], [1]) and not same_size(size[1:2], [1])
        for strides in (x.maybe_get_stride(), upstream.maybe_get_stride())
    )
    return ir.ExternKernel.require_channels_last(gradient) if is_channels_last else gradient


LOWERINGS: dict[Any, Callable[..., Any]] = {
    inductor_prims._low_memory_max_pool_offsets_to_indices: _indices,
    _BACKWARD: _gradient,
}
