"""Compute a program's indices on the host, at every point at once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from inductor_rocm.codegen.fuser.ir import Op, Unsupported, Value, in_order
from inductor_rocm.codegen.fuser.ops import Ops

Integers = npt.NDArray[np.int64]

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("+", "wrapping_add"), np.add),
    **dict.fromkeys(("-", "wrapping_sub"), np.subtract),
    **dict.fromkeys(("*", "wrapping_mul"), np.multiply),
    "floor_div": np.floor_divide,
    "floor_mod": np.mod,
    "%": np.fmod,
    "/": lambda a, b: (a - np.fmod(a, b)) // b,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "both": np.logical_and,
    "either": np.logical_or,
}
_TYPES = (torch.int32, torch.int64, torch.bool)


def evaluate(value: Value, axes: Mapping[str, Integers]) -> Any:
    """An array of the axes' shape, or None if it depends on data, a dynamic size or a rare op."""
    found: dict[Value, Any] = {}
    for each in in_order([value]):
        args = [found[arg] for arg in each.args]
        if each.dtype not in _TYPES:
            return None
        if each.op in (Op.AXIS, Op.CONSTANT):
            found[each] = axes[each.detail] if each.op is Op.AXIS else np.int64(each.detail)
        elif each.op is Op.CAST:
            found[each] = args[0] != 0 if each.dtype is torch.bool else args[0]
        elif each.op is Op.SELECT:
            found[each] = np.where(*args)
        elif each.op in (Op.INFIX, Op.CALL) and each.detail in _FUNCTIONS:
            found[each] = np.int64(1) * _FUNCTIONS[each.detail](*args)
        else:
            return None
        if np.abs(found[each]).max() >= 2**31:  # the kernel's integers might wrap round
            return None
    return np.broadcast_arrays(found[value], *axes.values())[0]


class Spread(NamedTuple):
    """Where the points of a loop nest lie, if its loops have strides that do not interleave."""

    offset: int
    loops: tuple[tuple[int, int], ...]  # the length and the stride of each, the innermost first

    @classmethod
    def of(cls, places: Integers) -> Spread:
        loops, rest = [], places
        while len(rest) > 1:
            steps = np.diff(rest)
            length = int(np.argmax(np.append(steps != steps[0], True))) + 1
            loops.append((length, int(steps[0])))
            rest = rest[::length]
        spread, end = cls(int(places[0]), tuple(loops)), 1
        for length, stride in sorted(loops, key=lambda loop: loop[1]):
            if stride < end:
                raise Unsupported("the points overlap, or run backwards")
            end += (length - 1) * stride
        if not np.array_equal(spread._places(), places):
            raise Unsupported("the points are not evenly spaced")
        return spread

    def _places(self) -> Integers:
        places = np.array([self.offset])
        for length, stride in reversed(self.loops):
            places = np.add.outer(places, np.arange(length) * stride).ravel()
        return places

    def point_at(self, place: Value, ops: Ops) -> tuple[Value, Value]:
        """Whether a point lies there, and its number, which is 0 if none does."""
        rest = ops("sub", place, self.offset) if self.offset else place
        tests, terms = [ops("ge", rest, 0)], []
        weights = np.cumprod([1, *(length for length, _ in self.loops)]).tolist()
        ordered = sorted(zip(self.loops, weights, strict=False), key=lambda each: -each[0][1])
        for (length, stride), weight in ordered:
            count = ops("floordiv", rest, stride) if stride > 1 else rest
            rest = ops("remainder", rest, stride)
            tests.append(ops("lt", count, length))
            terms.append(ops("mul", count, weight) if weight > 1 else count)
        tests += [ops("eq", rest, 0)] * all(stride > 1 for _, stride in self.loops)
        is_hit = functools.reduce(functools.partial(ops, "logical_and"), tests)
        number = functools.reduce(functools.partial(ops, "add"), terms or [rest])
        return is_hit, ops("where", is_hit, number, 0)
