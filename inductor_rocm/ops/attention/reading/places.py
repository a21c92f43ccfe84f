"""Follow one element of a tensor back through views, at static and dynamic sizes alike.

The index along an axis is a row of digits, as `[batch, head]` is in the first axis of a `bmm`. A
reshape only regroups them, so no size has to be multiplied in or divided out again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from inductor_rocm.compat.sdpa import hint
from inductor_rocm.compat.tape import Value
from inductor_rocm.ops.attention.formulas import terms
from inductor_rocm.ops.attention.formulas.terms import Term

Size = Any  # an int or a SymInt
Number = Callable[[Size], Term]


class Unreadable(Exception):
    """The graph does something here that no formula says."""


class Digit(NamedTuple):
    term: Term
    size: Size


Place = Sequence[Sequence[Digit]]  # the digits of each axis; one of length 1 has none

_COPIES = ("alias", "detach", "clone")
RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "unsqueeze", "squeeze")
PERMUTATIONS = ("t", "transpose", "permute")


def is_one(size: Size) -> bool:
    return same_size(size, 1)


def same_size(a: Size, b: Size) -> bool:
    return statically_known_true(a == b) or (hint(a) == hint(b) and guard_or_false(a == b))


def along(term: Term, size: Size) -> list[Digit]:
    return [] if is_one(size) else [Digit(term, size)]


def spelled(place: Place) -> tuple[tuple[Term, ...], ...]:
    """Without the sizes, which cannot be hashed or compared without a guard."""
    return tuple(tuple(digit.term for digit in digits) for digits in place)


def index(digits: Sequence[Digit], number: Number) -> Term:
    total = terms.ZERO
    for at, digit in enumerate(digits):
        shifted = terms.apply("mul", total, number(digit.size)) if at else total
        total = terms.apply("add", shifted, digit.term)
    return total


def broadcast(place: Place, shape: Sequence[Size]) -> Place:
    """The place in an operand of that shape."""
    own = place[len(place) - len(shape) :]
    return [[] if is_one(size) else digits for digits, size in zip(own, shape, strict=True)]


def moved(place: Place, axis: int, term: Term, size: Size) -> Place:
    return [along(term, size) if at == axis % len(place) else x for at, x in enumerate(place)]


def slice_start(start: Size, size: Size) -> Size:
    if start is None or guard_or_false(start >= 0):
        return 0 if start is None else start
    if hint(start) is None or hint(size) is None:
        raise Unreadable
    return start + size if start + size >= 0 else 0


def drops_elements(value: Value) -> bool:
    """Whether it is a view of only a part of another."""
    if value.call is None or value.call.name not in ("slice", "select"):
        return False
    source, axis = value.call.args[:2]
    kept = value.shape[axis] if value.call.name == "slice" else 1
    return not statically_known_true(source.shape[axis] == kept)


def behind_view(value: Value, place: Place, number: Number) -> tuple[Value, Place] | None:
    """If `value` only rearranges another, return that one and the element's place in it."""
    if value.call is None or not value.call.inputs:
        return None
    name, (source, *args) = value.call.name, value.call.args
    if not isinstance(source, Value) or source.dtype != value.dtype:
        return None
    rank = len(source.shape)
    if name in _COPIES or name == "expand":
        return source, broadcast(place, source.shape)
    if name in RESHAPES:
        return source, regrouped(place, source.shape, number)
    if name in PERMUTATIONS:
        return source, [place[_order(value).index(axis)] for axis in range(rank)]
    if name == "select":
        axis = args[0] % rank
        chosen = along(number(slice_start(args[1], source.shape[axis])), source.shape[axis])
        return source, [*place[:axis], chosen, *place[axis:]]
    if name == "slice":
        axis, start, _, step = args
        if statically_known_true(value.shape[axis] == source.shape[axis]):
            return source, place
        first = number(slice_start(start, source.shape[axis]))
        at = terms.apply("add", first, terms.apply("mul", index(place[axis], number), number(step)))
        return source, moved(place, axis, at, source.shape[axis])
    return None


def in_view(view: Value, place: Place, number: Number) -> Place:
    """The other way round: from a place in the source of a view that has all of it, once."""
    assert view.call is not None
    if view.call.name in PERMUTATIONS:
        return [place[axis] for axis in _order(view)]
    return regrouped(place, view.shape, number)


def _order(permuted: Value) -> list[int]:
    """The source's axis for each of its own."""
    assert permuted.call is not None
    rank, args = len(permuted.shape), permuted.call.args[1:]
    if permuted.call.name == "permute":
        return [axis % rank for axis in args[0]]
    order, (a, b) = [*range(rank)], args or (0, -1)
    if rank:
        order[a], order[b] = order[b], order[a]
    return order


def regrouped(place: Place, shape: Sequence[Size], number: Number) -> Place:
    """The place of the same element in a reshaped tensor."""
    waiting, result = [digit for digits in place for digit in digits], []
    for size in shape:
        taken: list[Digit] = []
        while not is_one(size) and not same_size(math.prod(x.size for x in taken), size):
            if not waiting:
                raise Unreadable
            digit, room = waiting.pop(0), size // math.prod(x.size for x in taken)
            has, needs = hint(digit.size), hint(room)
            if statically_known_true(digit.size == room):
                taken.append(digit)
            elif not has or not needs:
                raise Unreadable
            elif needs % has == 0 and guard_or_false(room % digit.size == 0):
                taken.append(digit)
            elif has % needs == 0 and guard_or_false(digit.size % room == 0):
                inner = digit.size // room
                taken.append(Digit(terms.quotient(digit.term, number(inner)), room))
                waiting.insert(0, Digit(terms.apply("mod", digit.term, number(inner)), inner))
            elif waiting:
                pair = digit, waiting[0]
                waiting[0] = Digit(index(pair, number), digit.size * waiting[0].size)
            else:
                raise Unreadable
        result.append(taken)
    if waiting:
        raise Unreadable
    return result
