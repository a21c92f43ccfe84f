"""Our ops for embedding bags. Unlike ATen's, they give the same shapes on every device.

Each has an implementation in ATen's ops, which runs wherever it is not lowered.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten

NO_PADDING = -1
NO_AXIS = -1

# The first two have the fields of a `Bag`, and the third the arguments of ATen's dense gradient.
_ONE_TABLE = (
    "(Tensor weight, Tensor indices, Tensor? offsets, Tensor? scales, SymInt mode, SymInt padding, "
    "bool has_last_offset, bool scale_grad_by_freq, bool sparse) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)
_MANY_TABLES = (
    "(Tensor[] weights, Tensor[] indices, Tensor?[] offsets, Tensor?[] scales, SymInt[] modes, "
    "SymInt[] paddings, bool[] have_last_offset, bool[] save, SymInt[] unit_axes) -> Tensor[]"
)
_GRADIENT = (
    "(Tensor gradient, Tensor indices, Tensor owners, Tensor sizes, Tensor winners, SymInt rows, "
    "bool scale_grad_by_freq, SymInt mode, Tensor? scales, SymInt padding) -> Tensor"
)


class Mode(enum.IntEnum):
    """As ATen numbers them."""

    SUM = 0
    MEAN = 1
    MAX = 2


class Bag(NamedTuple):
    """One table's part of a call to `embedding_bags`. The tensors may be nodes of any graph."""

    weight: Any
    indices: Any  # of two axes if there are no offsets
    offsets: Any | None
    scales: Any | None  # the per-sample weights
    mode: int
    padding: int
    has_last_offset: bool
    saves: bool = True  # whether the three outputs for the backward pass follow the pooled rows
    unit_axis: int = NO_AXIS  # where the pooled rows get an axis of size 1

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self[:4]


def bags_of(columns: Sequence[Sequence[Any]]) -> Iterator[Bag]:
    """Read the arguments of `embedding_bags`."""
    return (Bag(*row) for row in zip(*columns, strict=True))


def _empty_outputs(bag: Bag) -> list[Tensor]:
    """The pooled rows, each entry's bag, each bag's size, and the row that gave each maximum."""
    marks = bag.indices if bag.offsets is None else bag.offsets
    size = marks.size(0) - int(bag.has_last_offset), bag.weight.size(1)
    dtype = torch.promote_types(bag.indices.dtype, marks.dtype)
    saved = (bag.indices.numel(),), size[:1], size if bag.mode == Mode.MAX else (0,)
    return [bag.weight.new_empty(size), *(marks.new_empty(each, dtype=dtype) for each in saved)]


def _by_aten(bag: Bag) -> list[Tensor]:
    pooled, owners, sizes, winners = _empty_outputs(bag)
    indices, count = bag.indices.flatten(), len(sizes)
    offsets = bag.offsets
    if offsets is None:
        offsets = torch.arange(count, device=indices.device) * bag.indices.size(1)
    scales = None if bag.scales is None else bag.scales.flatten()
    settings = False, bag.mode, False, scales, bag.has_last_offset, bag.padding
    results = aten._embedding_bag(bag.weight, indices.contiguous(), offsets.contiguous(), *settings)
    positions = torch.arange(len(indices), device=indices.device)
    owners.copy_(torch.searchsorted(offsets[1:count].contiguous(), positions, right=True))
    sizes.zero_().index_add_(0, owners, (indices != bag.padding).to(sizes.dtype))
    if bag.mode == Mode.MAX:
        winners.copy_(results[3])
    return [pooled.copy_(results[0]), owners, sizes, winners]


def _as_asked(bag: Bag, outputs: list[Tensor]) -> list[Tensor]:
    pooled, *saved = outputs
    if bag.unit_axis != NO_AXIS:
        pooled = pooled.unsqueeze(bag.unit_axis)
    return [pooled, *saved] if bag.saves else [pooled]


@torch.library.custom_op("inductor_rocm::embedding_bag", mutates_args=(), schema=_ONE_TABLE)
def _embedding_bag(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(_by_aten(read_call(arguments)))


@torch.library.custom_op("inductor_rocm::embedding_bags", mutates_args=(), schema=_MANY_TABLES)
def _embedding_bags(*columns: Sequence[Any]) -> list[Tensor]:
    return [output for bag in bags_of(columns) for output in _as_asked(bag, _by_aten(bag))]


@_embedding_bag.register_fake
def _trace_one(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(_empty_outputs(read_call(arguments)))


@_embedding_bags.register_fake
def _trace_many(*columns: Sequence[Any]) -> list[Tensor]:
    return [output for bag in bags_of(columns) for output in _as_asked(bag, _empty_outputs(bag))]


def read_call(arguments: Sequence[Any]) -> Bag:
    """Read the arguments of `embedding_bag`, less the two that concern only the backward pass."""
    return Bag(*arguments[:-2])


@torch.library.custom_op("inductor_rocm::embedding_bag_backward", mutates_args=(), schema=_GRADIENT)
def _gradient_to_be_sparse(*arguments: Any) -> Tensor:
    """ATen's dense gradient, under a name by which `sparse.py` finds it once it has been traced."""
    return dense_gradient(*arguments)


def _remember(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    bag = read_call(inputs)
    ctx.mode, ctx.padding, (ctx.scale_grad_by_freq, ctx.sparse) = bag.mode, bag.padding, inputs[-2:]
    ctx.rows = bag.weight.size(0)
    # A table that is not saved may be updated before the backward pass, as in eager.
    weight = bag.weight if bag.scales is not None and bag.scales.requires_grad else None
    ctx.save_for_backward(weight, bag.indices, bag.scales, *output[1:])


def _backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    weight, indices, scales, owners, sizes, winners = ctx.saved_tensors
    indices = indices.to(owners.dtype).flatten().contiguous()
    # On a GPU, ATen has no bf16 kernel for the maximum's gradient, nor in torch 2.11 the scales'.
    is_bf16 = gradient.dtype == torch.bfloat16
    of_weight = of_scales = None
    if ctx.needs_input_grad[0]:
        flat_scales = None if scales is None else scales.flatten()
        settings = ctx.rows, ctx.scale_grad_by_freq, ctx.mode, flat_scales, ctx.padding
        op = gradient_to_be_sparse if ctx.sparse else dense_gradient
        widened = gradient.float() if is_bf16 and ctx.mode == Mode.MAX else gradient
        of_weight = op(widened, indices, owners, sizes, winners, *settings).to(gradient.dtype)
    if weight is not None and is_bf16:
        products = (gradient[owners].float() * weight[indices].float()).sum(1)
        of_scales = products.where(indices != ctx.padding, 0).bfloat16().view(scales.shape)
    elif weight is not None:
        # Given the owners, it reads only the type of the offsets, for which the sizes stand in.
        of_scales = scales_gradient(gradient, weight, indices, sizes, owners, ctx.mode, ctx.padding)
        of_scales = of_scales.view(scales.shape)
    return of_weight, None, None, of_scales, *[None] * 5


_embedding_bag.register_autograd(_backward, setup_context=_remember)

embedding_bag = torch.ops.inductor_rocm.embedding_bag.default
embedding_bags = torch.ops.inductor_rocm.embedding_bags.default
gradient_to_be_sparse = torch.ops.inductor_rocm.embedding_bag_backward.default
dense_gradient = aten._embedding_bag_dense_backward.default
scales_gradient = aten._embedding_bag_per_sample_weights_backward.default

_gradient_to_be_sparse.register_fake(dense_gradient)
