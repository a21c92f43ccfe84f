"""Read a loss back to its head, from the ops on the tape."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from inductor_rocm.compat.tape import Call, Value, fixed_float
from inductor_rocm.ops.loss.steps import Step

REDUCTIONS = ("none", "mean", "sum")  # in the order of ATen's numbers

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_COPIES = ("clone", "alias", "_to_copy")
_RESHAPES = ("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze")

# What an op does to the rows of the logits, as a function for any tensor with such rows.
RowOp = Callable[[Tensor], Tensor]


class Criterion(NamedTuple):
    """The arguments of `F.cross_entropy`. With `sign` -1 it gives log-probabilities."""

    labels: Tensor
    class_weights: Tensor | None = None
    reduction: str = "none"
    ignore_index: int | None = None
    smoothing: float = 0.0
    sign: int = 1


class Stage(NamedTuple):
    """A tensor between the matmul and the loss."""

    value: Value
    axis: int  # of the classes
    source_axis: int = 0  # the same, in the stage before
    step: Step | None = None  # either of these two made it, or else the softmax or a copy
    row_op: RowOp | None = None


class Head(NamedTuple):
    x: Tensor  # as the matmul's result, with the hidden axis in the place of the classes
    weight: Tensor  # hidden x classes
    stages: Sequence[Stage]  # from the matmul's result on
    softmax: int  # the place of its result among them
    criterion: Criterion

    def rows(self, tensor: Tensor, start: int = 0) -> Tensor:
        """Select and order the rows of a tensor as the model does from that stage on."""
        for stage in self.stages[start + 1 :]:
            tensor = stage.row_op(tensor) if stage.row_op else tensor
        return tensor.movedim(self.stages[-1].axis, -1).flatten(0, -2)

    def steps(self, end: int | None = None) -> list[Step]:
        return [stage.step for stage in self.stages[:end] if stage.step]


class _NoHead(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _NoHead


def read(result: Value, is_cross_entropy: bool) -> Head | None:
    """`is_cross_entropy` says that one call of PyTorch's own made all of the result."""
    try:
        value, axis, criterion = _criterion(result, is_cross_entropy)
        stages: list[Stage] = []
        softmaxes = []
        while (call := _call(value)).name not in ("mm", "addmm", "bmm"):
            if call.name == "_log_softmax":
                _require(call.args[1] % len(value.shape) == axis)
                softmaxes.append(len(stages))
                source, stage = call.args[0], Stage(value, axis, axis)
            else:
                source, stage = _stage(value, axis)
                _require(softmaxes or not stage.step)
            stages.append(stage)
            value, axis = source, stage.source_axis
        _require(len(softmaxes) == 1 and len(stages[0].value.shape) > 1)
        x, weight, bias = _matmul(value, axis)
        stages.append(Stage(value, axis, step=bias))
        return Head(x, weight, stages[::-1], len(stages) - 1 - softmaxes[0], criterion)
    except _NoHead:
        return None


def _call(value: Value) -> Call:
    _require(value.call and value.dtype in _FLOATS and value.passes_gradients_on)
    assert value.call is not None
    return value.call


def _tensor(value: Value, like: Value) -> Tensor:
    _require(value.is_current and value.tensor.device == like.tensor.device)
    return value.tensor


def _same(one: Any, other: Any) -> bool:
    return statically_known_true(one == other)


def _criterion(result: Value, is_cross_entropy: bool) -> tuple[Value, int, Criterion]:
    """With the log-probabilities that it reads, and the axis of their classes."""
    call, smoothing = _call(result), 0.0
    if call.name == "gather":
        source, axis, index = call.args
        _require(len(source.shape) > 1)
        axis %= len(source.shape)
        _require(all(map(_same, index.shape, _resized(source.shape, axis, 1))))
        return source, axis, Criterion(_tensor(index, source).flatten(), sign=-1)
    if is_cross_entropy and call.name == "add":  # (1 - smoothing) * nll + the smoothed part
        _require((call := _call(call.args[0])).name == "mul")
        _require(isinstance(call.args[1], float))
        call, smoothing = _call(call.args[0]), 1 - call.args[1]
    while is_cross_entropy and call.name in (*_RESHAPES, *_COPIES):
        call = _call(call.args[0])
    _require(call.name in ("nll_loss_forward", "nll_loss2d_forward"))
    source, labels, weights, reduction, ignore_index = call.args
    _require(type(ignore_index) is int and not (weights and weights.requires_grad))
    labels, weights = _tensor(labels, source).flatten(), weights and _tensor(weights, source)
    return source, 1, Criterion(labels, weights, REDUCTIONS[reduction], ignore_index, smoothing)


def _resized(shape: Sequence[Any], axis: int, size: Any) -> list[Any]:
    return [*shape[:axis], size, *shape[axis + 1 :]]


def _stage(value: Value, axis: int) -> tuple[Value, Stage]:
    """With the value that it was made from."""
    call, rank = _call(value), len(value.shape)
    if call.name in ("add", "sub", "mul", "div", "tanh"):
        source, step = _step(value, axis)
        return source, Stage(value, axis, axis, step=step)
    _require(call.args and isinstance(call.args[0], Value))
    source, *rest = call.args
    if call.name in _COPIES:
        _require(source.tensor.device == value.tensor.device)
        return source, Stage(value, axis, axis)
    before, row_op = axis, None
    if call.name in _RESHAPES:
        behind = math.prod(value.shape[axis + 1 :])
        fits = (
            at
            for at, size in enumerate(source.shape)
            if _same(size, value.shape[axis]) and _same(math.prod(source.shape[at + 1 :]), behind)
        )
        before = next(fits, -1)
        _require(before >= 0 and all(isinstance(each, int | list | tuple) for each in rest))
        row_op = lambda x: x.reshape(_resized(value.shape, axis, x.shape[before]))  # noqa: E731
    elif call.name in ("permute", "transpose", "t"):
        order = [at % rank for at in rest[0]] if call.name == "permute" else [*range(rank)]
        if call.name != "permute":
            one, other = rest or (0, -1)
            order[one], order[other] = order[other], order[one]
        before, row_op = order[axis], functools.partial(torch.permute, dims=order)
    elif call.name == "slice" and rest[0] % rank == axis:
        _require(_same(source.shape[axis], value.shape[axis]))
    elif call.name in ("slice", "select", "index_select"):
        cut = rest[0] % len(source.shape)
        before += call.name == "select" and cut <= axis
        _require(cut != before)
        numbers = [_tensor(each, value) if isinstance(each, Value) else each for each in rest]
        row_op = lambda x: getattr(torch.ops.aten, call.name)(x, *numbers)  # noqa: E731
    else:
        before = len(source.shape) - 1
        _require(call.name == "index" and axis == rank - 1 and len(rest[0]) <= before)
        indices = [each and _tensor(each, value) for each in rest[0]]
        row_op = lambda x: torch.ops.aten.index(x, indices)  # noqa: E731
    return source, Stage(value, axis, before, row_op=row_op)


def _step(value: Value, axis: int) -> tuple[Value, Step]:
    call = _call(value)
    if call.name == "tanh":
        return call.args[0], Step("tanh")
    _require(call.keywords.get("alpha", 1) == 1 and not call.keywords.get("rounding_mode"))
    source, other = call.args[:2]
    if call.name in ("add", "mul") and not _is_like(source, value):
        source, other = other, source
    _require(_is_like(source, value) and len(call.args) == 2)
    operand = _operand(other, value, axis)
    _require(call.name != "div" or torch.is_tensor(operand) or operand != 0)
    return source, Step("add", -operand) if call.name == "sub" else Step(call.name, operand)


def _is_like(one: Any, other: Value) -> bool:
    is_ranked = isinstance(one, Value) and len(one.shape) == len(other.shape)
    return is_ranked and all(map(_same, one.shape, other.shape))


def _operand(operand: Any, value: Value, axis: int) -> Any:
    """One that is the same for all rows, as a number or a vector."""
    if not isinstance(operand, Value):
        _require((number := fixed_float(operand)) is not None)
        return number
    sizes = enumerate(operand.shape, len(value.shape) - len(operand.shape))
    _require(operand.is_current and all(at == axis or _same(size, 1) for at, size in sizes))
    dtype = operand.dtype if operand.dtype.is_floating_point else torch.float32
    return operand.tensor.to(value.tensor.device, dtype, copy=True).reshape(-1)


def _matmul(value: Value, axis: int) -> tuple[Tensor, Tensor, Step | None]:
    """The input, the weights and the bias."""
    call, rank = _call(value), len(value.shape)
    _require(call.keywords.get("alpha", 1) == call.keywords.get("beta", 1) == 1)
    factors = call.args[call.name == "addmm" :]
    _require(axis >= rank - 2 and len(factors) == 2)
    x, weight = factors if axis == rank - 1 else factors[::-1]
    if rank == 3:
        weight = _shared_by_the_batch(weight)
    matrix = _tensor(weight, value).reshape(weight.shape[-2:])
    bias = Step("add", _operand(call.args[0], value, axis)) if call.name == "addmm" else None
    return _tensor(x, value), matrix if axis == rank - 1 else matrix.T, bias


def _shared_by_the_batch(weights: Value) -> Value:
    while not _same(math.prod(weights.shape[:-2]), 1):
        call = _call(weights)
        _require(call.name in (*_RESHAPES, "expand") and len(call.args[0].shape) > 1)
        _require(all(map(_same, call.args[0].shape[-2:], weights.shape[-2:])))
        weights = call.args[0]
    return weights
