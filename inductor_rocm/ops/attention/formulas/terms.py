"""Expressions of a score's position, and of elements of small tensors, which are called leaves.

The functions here build them in a normal form, so that one meaning tends to have one spelling.
Integers have 64 bits and floats 32. A narrower type is a `wrap` or a `round` of those.
"""

from __future__ import annotations

import collections
import functools
import json
import math
import operator
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

MAX_POSITION = 2**24  # no axis is longer, so that sums of positions fit in 32 bits
FAR = 2**61  # to a comparison with positions, any greater number is the same
BOOL, INT, FLOAT = "bool", "int", "float"
INTEGER_RANGES = {
    "uint8": (0, 2**8),
    "int8": (-(2**7), 2**7),
    "int16": (-(2**15), 2**15),
    "int32": (-(2**31), 2**31),
    "int64": (-(2**63), 2**63),
}


class Term:
    """`value` is a constant's number, an axis's name, a leaf's number and type, and so on."""

    def __init__(self, op: str, kind: str, args: Iterable[Term] = (), value: Any = None) -> None:
        self.op, self.kind, self.args, self.value = op, kind, tuple(args), value
        parts = [json.dumps(each, separators=(",", ":")) for each in (op, kind, value)]
        self.text: str = f"[{','.join([*parts, *(each.text for each in self.args)])}]"
        own = [value] if op == "axis" else []
        self.axes: frozenset[str] = frozenset(own).union(*(each.axes for each in self.args))

    @classmethod
    def of_json(cls, data: list[Any]) -> Term:
        op, kind, value, *args = data
        return cls(op, kind, map(cls.of_json, args), value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Term) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    def walk(self) -> Iterator[Term]:
        yield self
        for each in self.args:
            yield from each.walk()

    def renumbered(self, numbers: Mapping[int, int]) -> Term:
        value = [numbers[self.value[0]], self.value[1]] if self.op == "load" else self.value
        return Term(self.op, self.kind, (each.renumbered(numbers) for each in self.args), value)


def constant(number: bool | int | float) -> Term:
    if isinstance(number, float):
        return Term("constant", FLOAT, value=_rounded(number, "fp32"))
    if isinstance(number, bool):
        return Term("constant", BOOL, value=number)
    return Term("constant", INT, value=_wrapped(number, "int64"))


def _wrapped(number: int, dtype: str) -> int:
    low, high = INTEGER_RANGES[dtype]
    return (number - low) % (high - low) + low


def _rounded(number: float, dtype: str) -> float:
    code = "<e" if dtype == "fp16" else "<f"
    try:
        packed = struct.pack(code, number)
    except OverflowError:
        return math.copysign(math.inf, number)
    if dtype == "bf16" and math.isfinite(number):
        bits = int.from_bytes(packed, "little")
        packed = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).to_bytes(4, "little")
    return struct.unpack(code, packed)[0] + 0.0  # no score can tell minus zero from zero


TRUE, FALSE, ZERO, NO_BIAS = constant(True), constant(False), constant(0), constant(0.0)


def axis(name: str) -> Term:
    return Term("axis", INT, value=name)


BATCH, HEAD, QUERY, KEY = map(axis, "bhmn")


def load(leaf: int, dtype: str, indices: Iterable[Term]) -> Term:
    """An element of a leaf, or zero where an index is outside it."""
    kind = BOOL if dtype == "bool" else INT if dtype in INTEGER_RANGES else FLOAT
    return Term("load", kind, indices, [leaf, dtype])


# Integers


def parts(term: Term) -> tuple[dict[Term, int], int]:
    """An integer as a factor for each term that is no sum, and a constant."""
    if term.op == "sum":
        return dict(zip(term.args, term.value[1:], strict=True)), term.value[0]
    return ({}, term.value) if term.is_constant else ({term: 1}, 0)


def linear(terms: Iterable[tuple[Term, int]], offset: int = 0) -> Term:
    """The sum of each term times its factor, plus `offset`."""
    factors: collections.Counter[Term] = collections.Counter()
    for term, factor in terms:
        inner, shift = parts(term)
        factors.update({each: factor * times for each, times in inner.items()})
        offset += factor * shift
    for rest in [each for each in factors if each.op == "mod" and each.args[1].is_constant]:
        whole, count = quotient(*rest.args), factors[rest]
        if count and factors[whole] == count * rest.args[1].value:  # x // c * c + x % c
            del factors[whole], factors[rest]
            return linear([*factors.items(), (rest.args[0], count)], offset)
    wrapped = ((each, _wrapped(factor, "int64")) for each, factor in factors.items())
    kept = sorted((pair for pair in wrapped if pair[1]), key=lambda pair: pair[0].text)
    if not kept:
        return constant(offset)
    if len(kept) == 1 and kept[0][1] == 1 and not offset:
        return kept[0][0]
    numbers = [_wrapped(offset, "int64"), *(factor for _, factor in kept)]
    return Term("sum", INT, (each for each, _ in kept), numbers)


def difference(a: Term, b: Term, offset: int = 0) -> Term:
    return linear([(a, 1), (b, -1)], offset)


def quotient(a: Term, b: Term) -> Term:
    """Rounded down, as by Python's `//`."""
    if b.is_constant and b.value == 1:
        return a
    if a.op == "floordiv" and all(x.is_constant and x.value > 0 for x in (a.args[1], b)):
        return quotient(a.args[0], constant(a.args[1].value * b.value))
    if a.op == "mod" and all(x.is_constant and x.value > 0 for x in (a.args[1], b)):
        count, remainder = divmod(a.args[1].value, b.value)
        if not remainder:
            return apply("mod", quotient(a.args[0], b), constant(count))
    return apply("floordiv", a, b)


def extent(term: Term) -> tuple[int, int]:
    """The least and the greatest value that an integer may have."""
    whole, ranges = INTEGER_RANGES["int64"], [extent(x) for x in term.args if x.kind == INT]
    low, high = whole[0], whole[1] - 1
    if term.is_constant:
        low = high = term.value
    elif term.op == "axis":
        low, high = 0, MAX_POSITION
    elif term.op in ("load", "wrap"):
        low, end = INTEGER_RANGES[term.value[1] if term.op == "load" else term.value]
        high = end - 1
    elif term.op == "sum":
        ends = [sorted((f * a, f * b)) for f, (a, b) in zip(term.value[1:], ranges, strict=True)]
        low, high = (term.value[0] + sum(each) for each in zip(*ends, strict=True))
    elif term.op in ("where", "maximum", "minimum"):
        lows, highs = zip(*ranges, strict=True)
        low = (max if term.op == "maximum" else min)(lows)
        high = (min if term.op == "minimum" else max)(highs)
    elif term.op == "saturated":
        low, high = -FAR, FAR
    elif term.op == "abs":
        low, high = 0, max(map(abs, ranges[0]))
    elif term.op == "mul":
        products = [a * b for a in ranges[0] for b in ranges[1]]
        low, high = min(products), max(products)
    elif term.op == "floordiv" and ranges[1][0] > 0:
        low, high = min(ranges[0][0], 0), max(ranges[0][1], 0)
    elif term.op == "mod" and ranges[1][0] > 0:
        low, high = 0, ranges[1][1] - 1
    return (low, high) if whole[0] <= low and high < whole[1] else (whole[0], whole[1] - 1)


def fits(term: Term, dtype: str) -> bool:
    (low, high), (least, end) = extent(term), INTEGER_RANGES[dtype]
    return least <= low and high < end


# Truth


def _joined(op: str, unit: Term, terms: Iterable[Term]) -> Term:
    flat = {part for term in terms for part in (term.args if term.op == op else [term])} - {unit}
    if negated(unit) in flat or any(negated(each) in flat for each in flat):
        return negated(unit)
    ordered = sorted(flat, key=lambda each: each.text)
    return Term(op, BOOL, ordered) if len(flat) > 1 else ordered[0] if flat else unit


def all_of(*terms: Term) -> Term:
    return _joined("and", TRUE, terms)


def any_of(*terms: Term) -> Term:
    return _joined("or", FALSE, terms)


def conditions(term: Term) -> tuple[Term, ...]:
    """Those that must all hold for `term` to hold."""
    return term.args if term.op == "and" else () if term == TRUE else (term,)


@functools.lru_cache(maxsize=4096)
def negated(term: Term) -> Term:
    if term.is_constant:
        return constant(not term.value)
    if term.op in ("and", "or"):
        return (any_of if term.op == "and" else all_of)(*map(negated, term.args))
    if term.op == "not_positive":
        return not_positive(linear([(term.args[0], -1)], 1))
    return term.args[0] if term.op == "not" else Term("not", BOOL, [term])


def not_positive(term: Term) -> Term:
    """`term <= 0`. A distance or a maximum in it becomes two comparisons, which can be solved."""
    (low, high), (factors, offset) = extent(term), parts(term)
    if high <= 0 or low > 0:
        return constant(high <= 0)
    forks = [each for each in factors if each.op in ("abs", "maximum", "minimum") and each.axes]
    if len(forks) != 1:
        return Term("not_positive", BOOL, [term])
    fork, factor = forks[0], factors.pop(forks[0])
    cases = (fork.args[0], linear([(fork.args[0], -1)])) if fork.op == "abs" else fork.args
    join = all_of if (factor > 0) == (fork.op != "minimum") else any_of
    return join(*(not_positive(linear([*factors.items(), (x, factor)], offset)) for x in cases))


def compared(name: str, a: Term, b: Term) -> Term:
    """`name` is "lt", "le" or "eq". Both terms are of one kind."""
    if a.kind == BOOL:
        if name == "eq":
            return where(a, b, negated(b))
        return (all_of if name == "lt" else any_of)(negated(a), b)
    if a.kind == FLOAT or _is_choice(a) or _is_choice(b):
        if (chosen := _by_cases(functools.partial(compared, name), a, b)) is not None:
            return chosen
        if a.kind == FLOAT:
            return apply(name, a, b)
    if name != "eq":
        return _ordered(name, a, b)
    gap = min(difference(a, b), difference(b, a), key=lambda each: each.text)
    return constant(gap.value == 0) if gap.is_constant else Term("is_zero", BOOL, [gap])


def _ordered(name: str, a: Term, b: Term) -> Term:
    """By the sign of `a - b`, which must not wrap round, as it would for a window of `maxsize`."""
    (narrow_a, wide_a), (narrow_b, wide_b) = _by_width(a), _by_width(b)
    if difference(wide_a, wide_b).axes & {"m", "n"}:  # then it cannot be solved anyway
        return apply(name, a, b)
    if ZERO in (wide_a, wide_b):
        a, b = (
            linear([(x, 1), (_saturated(y), 1)])
            for x, y in ((narrow_a, wide_a), (narrow_b, wide_b))
        )
    return not_positive(difference(a, b, name == "lt"))


def _saturated(term: Term) -> Term:
    if term.is_constant:
        return constant(max(-FAR, min(term.value, FAR)))
    return Term("saturated", INT, [term])


def _by_width(term: Term) -> tuple[Term, Term]:
    """An integer as two addends: one that is far below `FAR`, and the rest."""
    factors, offset = parts(term)
    addends = [constant(offset), *(linear([each]) for each in factors.items())]
    wide = linear((each, 1) for each in addends if max(map(abs, extent(each))) > FAR >> 8)
    return difference(term, wide), wide


def where(condition: Term, a: Term, b: Term) -> Term:
    if condition.is_constant or a == b:
        return b if condition == FALSE else a
    if a.kind == BOOL:
        if a == TRUE or b == TRUE:
            return any_of(condition, b) if a == TRUE else any_of(negated(condition), a)
        return any_of(all_of(condition, a), all_of(negated(condition), b))
    return Term("where", a.kind, [condition, a, b])


# Any kind


def _is_choice(term: Term) -> bool:
    """Whether it only chooses among constants, as a mask does that is held in numbers."""
    return term.is_constant or (term.op == "where" and all(map(_is_choice, term.args[1:])))


def _by_cases(function: Callable[..., Term], *args: Term) -> Term | None:
    forks = [each for each in args if not each.is_constant]
    if not forks or not all(map(_is_choice, forks)):
        return None
    condition, *cases = forks[0].args
    chosen = ([case if each == forks[0] else each for each in args] for case in cases)
    return where(condition, *(function(*each) for each in chosen))


_FOLDS: Mapping[str, Callable[..., Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.truediv,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "abs": abs,
    "maximum": lambda a, b: a if a > b or a != a else b,
    "minimum": lambda a, b: a if a < b or a != a else b,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "float": float,
    "sqrt": math.sqrt,
    "log": lambda x: math.log(x) if x else -math.inf,
}
_RESULTS = {"lt": BOOL, "le": BOOL, "eq": BOOL, "float": FLOAT}


def apply(op: str, *args: Term) -> Term:
    """One of `_FOLDS`, on numbers of one kind."""
    if all(each.is_constant for each in args):
        try:
            return constant(_FOLDS[op](*(each.value for each in args)))
        except (ArithmeticError, ValueError):
            pass  # the kernel gives what the hardware does
    if (chosen := _by_cases(functools.partial(apply, op), *args)) is not None:
        return chosen
    if op == "div" and args[1].is_constant and abs(math.frexp(args[1].value)[0]) == 0.5:
        return apply("mul", args[0], constant(1 / args[1].value))  # exact for a power of two
    if op in ("add", "mul"):
        a, b = args = tuple(sorted(args, key=lambda each: (each.is_constant, each.text)))
        if a.kind == INT and (op == "add" or b.is_constant):
            return linear([(a, 1), (b, 1)] if op == "add" else [(a, b.value)])
        if b.is_constant and b.value == (op == "mul"):
            return a
    return Term(op, _RESULTS.get(op, args[0].kind), args)


def converted(term: Term, dtype: str) -> Term:
    """As a tensor of that dtype holds it. A float cannot become an integer."""
    if dtype == "bool":
        zero = ZERO if term.kind == INT else NO_BIAS
        return term if term.kind == BOOL else negated(compared("eq", term, zero))
    if term.kind == BOOL:
        term = where(term, constant(1), ZERO)
    if (chosen := _by_cases(lambda each: converted(each, dtype), term)) is not None:
        return chosen
    if dtype in INTEGER_RANGES:
        if term.is_constant:
            return constant(_wrapped(term.value, dtype))
        return term if fits(term, dtype) else Term("wrap", INT, [term], dtype)
    term = apply("float", term) if term.kind == INT else term
    if term.is_constant:
        return constant(_rounded(term.value, dtype))
    if term.op == "where":
        return where(term.args[0], *(converted(each, dtype) for each in term.args[1:]))
    is_exact = term.value == dtype or (term.op == "load" and term.value[1] == dtype)
    return term if dtype == "fp32" or is_exact else Term("round", FLOAT, [term], dtype)
