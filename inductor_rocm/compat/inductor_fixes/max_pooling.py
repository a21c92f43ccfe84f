"""The indices of max pooling, and its gradient.

Inductor notes each maximum by its offset in the window. In a window of nothing but -inf it finds
the padding, and of several NaNs the first, where eager finds the last. For the gradient it turns
every offset into an index, and compares or scatters by that. Comparing the offsets themselves
takes a third of the instructions.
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
from inductor_rocm.compat.ir import Expr, current_fx_node, same_size

_BACKWARD = torch.ops.aten.max_pool2d_with_indices_backward.default
_MOST_WINDOWS = 4  # that hold one pixel; each costs it two loads
_MOST_TAPS = 25  # in a larger window Inductor keeps indices, and no offsets
# The integer that holds a float's bits, and those of infinity.
_BITS = {torch.float32: (torch.int32, 0xFF << 23), torch.float64: (torch.int64, 0x7FF << 52)}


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
    return ops.index_expr(value, torch.int64)


def _is_below(value: Expr, limit: Expr) -> Any:
    """Whether it is in `range(limit)`."""
    return ops.and_(ops.ge(_number(value), _number(0)), ops.lt(_number(value), _number(limit)))


def _rank(value: Any, dtype: torch.dtype, tap: Expr) -> Any:
    """An integer that orders a window's elements as eager does: a later NaN beats all else."""
    if not dtype.is_floating_point:
        return ops.to_dtype(value, torch.int64)
    real = get_computation_dtype(dtype)
    whole, infinity = _BITS[real]
    bits = ops.to_dtype_bitcast(ops.to_dtype(value, real), whole, src_dtype=real)
    size = ops.bitwise_and(bits, ops.constant(torch.iinfo(whole).max, whole))
    zero = ops.constant(0, whole)
    of_nan = ops.add(ops.constant(infinity + 1, whole), ops.to_dtype(_number(tap), whole))
    of_number = ops.where(ops.lt(bits, zero), ops.sub(zero, size), size)
    return ops.where(ops.gt(size, ops.constant(infinity, whole)), of_nan, of_number)


@corrects(lowering, "_max_pool_with_offsets")
def _as_eager_chooses(stock: Callable[..., Any], x: Any, *args: Any, n_dim: int) -> Any:
    result, _ = stock(x, *args, n_dim=n_dim)
    axes, dtype, image = _axes(n_dim, *args[:4]), x.get_dtype(), x.get_size()[-n_dim:]
    whole = _BITS[get_computation_dtype(dtype)][0] if dtype.is_floating_point else torch.int64
    may_overhang = args[4] or any(axis.padding or axis.dilation != 1 for axis in axes)
    load, lowest = x.make_loader(), -torch.iinfo(whole).max
    if may_overhang:  # as the maximum is loaded, so that the two share their loads
        padding = -math.inf if dtype.is_floating_point else 0
        load = lowering.constant_boundary_condition(x, padding, dim=n_dim)

    def rank(index: Sequence[Expr], taps: Sequence[Expr]) -> Any:
        pixel, offset = [], 0
        for window, tap, axis in zip(index[-n_dim:], taps, axes, strict=True):
            pixel.append(window * axis.stride + tap * axis.dilation - axis.padding)
            offset = offset * axis.kernel + tap
        ranked = _rank(load([*index[:-n_dim], *pixel]), dtype, offset)
        for at, length in zip(pixel, image, strict=True) if may_overhang else ():
            ranked = ops.where(_is_below(at, length), ranked, ops.constant(lowest, whole))
        return ranked

    offsets: Any = ir.Reduction.create(
        reduction_type="argmax",
        input_node=x,
        device=x.get_device(),
        dst_dtype=torch.int64,
        src_dtype=whole,
        inner_fn=rank,
        ranges=result.get_size(),
        reduction_ranges=[axis.kernel for axis in axes],
    )
    if isinstance(offsets.data.data, ir.Reduction):  # it was too large to unroll
        offsets.realize()
    return result, offsets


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
    """Any user but the gradient might change them in place."""
    indices = stock(offsets, kernel, image, *rest)
    if all(user.target is _BACKWARD for user in current_fx_node().users):
        indices.pooled_by = offsets, image, _axes(len(kernel), kernel, *rest)
    return indices


def _gradient(stock: Callable[..., Any], upstream: Any, x: Any, *rest: Any) -> Any:
    """As eager's kernel for a GPU does, it looks for a pixel only in the windows that hold it."""
    *geometry, ceil_mode, indices = rest
    axes, dtype, size = _axes(2, *geometry), upstream.get_dtype(), x.get_size()
    if not _is_gathered(axes):
        return stock(upstream, x, *map(list, zip(*axes, strict=True)), ceil_mode, indices)
    offsets, image, pooled_with = vars(indices).get("pooled_by", (None, (), None))
    has_offsets = pooled_with == axes and same_size(image, size[-2:])
    upstream.realize_hint()
    load, load_place = upstream.make_loader(), (offsets if has_offsets else indices).make_loader()
    wide, pooled = get_computation_dtype(dtype), upstream.get_size()[-2:]

    def share(index: Sequence[Expr], steps_back: Sequence[int]) -> Any:
        """What a pixel gets from one of the windows that may hold it."""
        at, offset, is_held = [*index[:-2]], 0, ops.constant(True, torch.bool)
        for pixel, axis, back, count in zip(index[-2:], axes, steps_back, pooled, strict=True):
            window = FloorDiv(pixel + axis.padding, axis.stride) - back
            tap = Mod(pixel + axis.padding, axis.stride) + back * axis.stride
            at, offset = [*at, window], offset * axis.kernel + tap
            is_in_window = ops.lt(_number(tap), _number(axis.kernel))
            is_held = ops.and_(is_held, ops.and_(_is_below(window, count), is_in_window))
        place = offset if has_offsets else index[-2] * size[-1] + index[-1]
        kind = torch.int32 if has_offsets else torch.int64

        def if_largest() -> Any:
            is_largest = ops.eq(ops.to_dtype(load_place(at), kind), ops.index_expr(place, kind))
            return ops.where(is_largest, ops.to_dtype(load(at), wide), ops.constant(0, wide))

        return ops.masked(is_held, if_largest, 0.0)

    def element(index: Sequence[Expr]) -> Any:
        total = ops.constant(0, wide)
        for steps_back in itertools.product(*(range(axis.windows)[::-1] for axis in axes)):
            total = ops.add(total, share(index, steps_back))
        return ops.to_dtype(total, dtype)

    gradient = ir.Pointwise.create(
        device=x.get_device(), dtype=dtype, inner_fn=element, ranges=size
    )
    is_channels_last = len(size) == 4 and any(
        strides and same_size(strides[1:2], [1]) and not same_size(size[1:2], [1])
        for strides in (x.maybe_get_stride(), upstream.maybe_get_stride())
    )
    return ir.ExternKernel.require_channels_last(gradient) if is_channels_last else gradient


LOWERINGS: dict[Any, Callable[..., Any]] = {
    inductor_prims._low_memory_max_pool_offsets_to_indices: _indices,
    _BACKWARD: _gradient,
}
