"""Find where an operand is stored, behind the copies that a model makes of it.

A model repeats each KV head for the heads that share it, and widens a cache that holds fp8.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from inductor_rocm.compat.joint_graph import Circumstances, may_fix
from inductor_rocm.compat.tape import Value, symbols
from inductor_rocm.ops.attention.formulas import terms
from inductor_rocm.ops.attention.formulas.formula import ONE
from inductor_rocm.ops.attention.formulas.terms import BATCH, HEAD, KEY, QUERY, Term
from inductor_rocm.ops.attention.reading import places
from inductor_rocm.ops.attention.reading.elements import Elements
from inductor_rocm.ops.attention.reading.places import Digit, Place, Size, Unreadable
from inductor_rocm.ops.attention.reading.softmax import arguments
from inductor_rocm.tuning.dtypes import FLOATS, NAMES, STORAGE

WIDTH = terms.axis("d")
BY_QUERY, BY_KEY, BY_SCORE = (QUERY, WIDTH), (KEY, WIDTH), (QUERY, KEY)
_BYTES = ("int8", *(name for name, storage in STORAGE.items() if storage.fp8_family))


class Source(NamedTuple):
    value: Value
    digits: Sequence[Digit]  # of all its axes
    axes: Sequence[Sequence[Digit]]  # the same, for the batch, the heads and the last two axes
    group: int | None  # the heads that share each of its own; None if all share one
    factor: Term

    def tensor(self) -> torch.Tensor:
        """With four axes. One that it does not vary along has length 1."""
        names = [digit.term for digit in self.digits]
        order = [names.index(digit.term) for digits in self.axes for digit in digits]
        split = self.value.tensor.reshape([digit.size for digit in self.digits]).permute(order)
        return split.reshape([math.prod(digit.size for digit in digits) for digits in self.axes])


def fixed(size: Size) -> Term:
    """For a ratio of heads, which the kernels are built for anyway. This may add a guard."""
    if symbols(size) and not may_fix([size], Circumstances.of(())):
        raise Unreadable
    return terms.constant(int(size))


def static(size: Size) -> Term:
    if symbols(size):
        raise Unreadable
    return terms.constant(int(size))


def for_each_head(value: Value, place: Place, last: Sequence[Term], narrows: bool = False) -> Any:
    """An operand that no heads share, unless all do. With `narrows`, as it was before widening."""
    found = [
        each for each in _sources(value, place, last, narrows, None) if each.group in (1, None)
    ]
    if not found:
        raise Unreadable
    return found[-1].tensor()


def keys_or_values(
    value: Value, place: Place, narrows: bool, factors: Elements | None
) -> list[Source]:
    """Each form that they have had, from the last. `factors` reads those of a cache of bytes."""
    wanted = {digit.term for digits in place for digit in digits} & {KEY, WIDTH}
    found = _sources(value, place, BY_KEY, narrows, factors)
    return [each for each in found if wanted <= {digit.term for digit in each.digits}]


def least_copied(keys: list[Source], values: list[Source]) -> tuple[Source, Source]:
    """The pair with the fewest bytes. The kernels need both to have the same heads."""
    pairs = [(k, v) for k, v in itertools.product(keys, values) if k.group == v.group]
    if not pairs:
        raise Unreadable
    return min(
        reversed(pairs),
        key=lambda pair: (-(pair[0].group or math.inf), sum(x.value.dtype.itemsize for x in pair)),
    )


def _sources(
    value: Value, place: Place, last: Sequence[Term], narrows: bool, factors: Elements | None
) -> Iterator[Source]:
    factor, is_same = ONE, True
    with contextlib.suppress(Unreadable):
        while True:
            is_bytes = NAMES.get(value.dtype) in _BYTES
            is_usable = value.is_current and (is_same or (is_bytes and factors))
            if is_usable and (source := _arranged(value, place, last, factor)):
                yield source
            if value.call is None or not value.passes_gradients_on or places.drops_elements(value):
                return
            name, args = value.call.name, value.call.args
            if behind := places.behind_view(value, place, fixed if _is_repeat(value) else static):
                value, place = behind
            elif NAMES.get(value.dtype) not in FLOATS:
                return
            elif name == "_to_copy" and args[0].tensor.device == value.tensor.device:
                was_narrower = NAMES.get(args[0].dtype) in FLOATS and value.dtype == torch.float32
                value, is_same = args[0], is_same and narrows and was_narrower
            elif name in ("mul", "div") and factors and factor == ONE and arguments(value, name):
                scale, value = sorted(args, key=_elements) if name == "mul" else args[::-1]
                factor, is_same = (
                    terms.apply(name, ONE, factors.operand(scale, place, torch.float32)),
                    False,
                )
                place = places.broadcast(place, value.shape)
            else:
                return


def _is_repeat(value: Value) -> bool:
    """Whether it reshapes an expanded tensor."""
    while args := value.call and value.call.name in (*places.RESHAPES, "clone") and value.call.args:
        value = args[0]
    return value.call is not None and value.call.name == "expand"


def _elements(operand: Any) -> int:
    """For a number, fewer than any tensor has."""
    return sum(not places.is_one(n) for n in operand.shape) if isinstance(operand, Value) else -1


def _arranged(value: Value, place: Place, last: Sequence[Term], factor: Term) -> Source | None:
    digits = [digit for each in place for digit in each]
    batch, rows, columns = ([x for x in digits if x.term == each] for each in (BATCH, *last))
    by_head = [digit for digit in digits if digit.term.axes == {"h"}]
    is_distinct = len({digit.term for digit in digits}) == len(digits)
    if not is_distinct or sum(map(len, (batch, by_head, rows, columns))) != len(digits):
        return None
    for heads in itertools.permutations(by_head):
        group = _group(places.index(heads, fixed))
        if (group or not heads) and _is_shared(factor, group):
            return Source(value, digits, (batch, heads, rows, columns), group, factor)
    return None


def _group(head: Term) -> int | None:
    if head.op == "floordiv" and head.args[0] == HEAD and head.args[1].is_constant:
        return head.args[1].value
    return 1 if head == HEAD else None


def _is_shared(factor: Term, group: int | None) -> bool:
    """Whether it is one number for each key, and the same for all heads of a group."""
    if own := _group(factor):
        return group is not None and own % group == 0
    return "d" not in factor.axes and all(_is_shared(each, group) for each in factor.args)
