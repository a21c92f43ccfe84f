"""Recognise a softmax, with or without a sink, whether it is one op or spelled out."""

from __future__ import annotations

from typing import Any, NamedTuple

from inductor_rocm.compat.tape import Value
from inductor_rocm.ops.attention.reading import places
from inductor_rocm.ops.attention.reading.places import Unreadable
from inductor_rocm.tuning.dtypes import FLOATS, NAMES


class Softmax(NamedTuple):
    scores: Value
    axis: int
    sinks: Value | None = None  # one more score for each row
    offset: int = 0  # of the scores' weights in the result, if the sink's comes first
    gives_nan: bool = True  # to a row of -inf


def arguments(value: Any, *names: str) -> tuple[Any, ...]:
    """Those of the op that made `value`, if it has one of these names, and nothing scales it."""
    if not isinstance(value, Value) or value.call is None or value.call.name not in names:
        return ()
    keywords = value.call.keywords
    is_plain = keywords.get("alpha", 1) == 1 and not keywords.get("rounding_mode")
    if value.call.name in ("add", "sub") and value.call.args[2:] not in ((), (1,)):
        return ()
    is_float = NAMES.get(value.dtype) in FLOATS
    return value.call.args if is_plain and is_float and value.passes_gradients_on else ()


def before_casts(value: Value) -> Value:
    """Rounding to another float changes no meaning."""
    while args := arguments(value, "_to_copy", "clone", "alias"):
        is_float = NAMES.get(args[0].dtype) in FLOATS
        if not is_float or args[0].tensor.device != value.tensor.device:
            break
        value = args[0]
    return value


def read_softmax(weights: Value) -> Softmax | None:
    if args := arguments(weights, "_softmax", "_safe_softmax"):
        assert weights.call is not None
        return _of_logits(*args[:2])._replace(gives_nan=weights.call.name == "_softmax")
    if args := arguments(weights, "exp"):
        if inner := arguments(before_casts(args[0]), "_log_softmax"):
            return _of_logits(*inner[:2])
        logits, shift = arguments(before_casts(args[0]), "sub")[:2] or (None, None)
        if (axis := _reduced_axis(shift, logits, "logsumexp")) is not None:
            return _of_logits(logits, axis)
    if args := arguments(weights, "div"):
        return _of_quotient(before_casts(args[0]), args[1])
    return None


def _of_logits(logits: Value, axis: int) -> Softmax:
    if not logits.shape:
        raise Unreadable
    axis, logits = axis % len(logits.shape), before_casts(logits)
    if (args := arguments(logits, "sub")) and _peak_axis(args[1], args[0]) == axis:
        logits = before_casts(args[0])
    args = arguments(logits, "cat")
    if args and len(args[0]) == 2 and args[1] % len(logits.shape) == axis:
        for first in (0, 1):
            scores, sinks = args[0][first], args[0][1 - first]
            if len(sinks.shape) == len(scores.shape) and places.is_one(sinks.shape[axis]):
                return Softmax(scores, axis, sinks, first)
    return Softmax(logits, axis)


def _of_quotient(powers: Value, total: Any) -> Softmax | None:
    """`exp(x - peak) / (sum(exp(x - peak)) + exp(sink - peak))`. Without a peak it may overflow."""
    logits, peak = _shifted(powers)
    if logits is None or not isinstance(total, Value):
        return None
    axis = _peak_axis(peak, logits)
    if axis is not None and _reduced_axis(total, powers, "sum") == axis:
        return _of_logits(logits, axis)
    addends = arguments(before_casts(total), "add")[:2]
    for one, other in (addends, addends[::-1]) if addends else ():
        sinks, shift = _shifted(other)
        axis = _peak_axis(peak, logits, sinks)
        is_sum = axis is not None and _reduced_axis(one, powers, "sum") == axis
        if axis is not None and is_sum and sinks and shift is peak and _same_shape(other, one):
            return Softmax(logits, axis, sinks)
    return None


def _same_shape(a: Value, b: Value) -> bool:
    return len(a.shape) == len(b.shape) and all(map(places.same_size, a.shape, b.shape))


def _shifted(powers: Any) -> tuple[Value | None, Any]:
    """The two operands of `exp(x - shift)`."""
    args = arguments(before_casts(powers), "exp") if isinstance(powers, Value) else ()
    args = args and arguments(before_casts(args[0]), "sub")
    return (args[0], args[1]) if args else (None, None)


def _peak_axis(peak: Any, logits: Any, sinks: Value | None = None) -> int | None:
    """The axis along which `peak` is the largest of the logits. Its gradient would cancel."""
    while isinstance(peak, Value) and peak.call and peak.call.name in ("detach", "alias"):
        peak = peak.call.args[0]
    pair = arguments(peak, "maximum")
    for one, other in (pair, pair[::-1]) if pair else ():  # with a sink's score
        if (axis := _peak_axis(one, logits)) is not None and _same_shape(peak, one):
            return axis if other is sinks else None
    return _reduced_axis(peak, logits, "amax", "max")


def _reduced_axis(result: Any, source: Any, *names: str) -> int | None:
    """The one axis along which `result` reduces `source`, and which it keeps with length 1."""
    if not (isinstance(result, Value) and isinstance(source, Value)):
        return None
    result, rank = before_casts(result), len(source.shape)
    added = arguments(result, "unsqueeze")
    args = arguments(added[0] if added else result, *names)
    if len(args) != 3 or before_casts(args[0]) is not before_casts(source) or not rank:
        return None
    axes = [args[1]] if isinstance(args[1], int) else args[1] or []
    if len(axes) != 1 or bool(args[2]) == bool(added) or (added and (added[1] - axes[0]) % rank):
        return None
    return axes[0] % rank
