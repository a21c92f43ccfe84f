"""Solve a mask for the first and the last key that a query sees, or the other way round."""

from __future__ import annotations

import functools
from typing import NamedTuple

from inductor_rocm.ops.attention.formulas import terms
from inductor_rocm.ops.attention.formulas.terms import KEY, QUERY, Term


class Bounds(NamedTuple):
    """The mask is `first <= position <= last`, and `rest`. None stands for no bound.

    Neither bound falls from one row to the next, so a tile's first and last rows have the extremes.
    """

    first: Term | None
    last: Term | None
    rest: Term


@functools.lru_cache(maxsize=256)
def solve(visible: Term, position: Term) -> Bounds:
    """`position` is `KEY`, and then a row is a query, or the reverse."""
    firsts, lasts, rest = [], [], []
    for condition in terms.conditions(visible):
        first, last = _interval(condition, position)
        firsts += [first] if first else []
        lasts += [last] if last else []
        rest += [] if first or last else [condition]
    return Bounds(_extreme("maximum", firsts), _extreme("minimum", lasts), terms.all_of(*rest))


def may_have_gaps(visible: Term) -> bool:
    """Whether whole blocks are likely to be hidden between a row's first key and its last."""
    by_both = [x for x in solve(visible, KEY).rest.walk() if x.axes >= {"m", "n"}]
    tables = [x for x in by_both if x.op == "load"]
    is_by_block = any(x.op == "floordiv" for table in tables for x in table.walk())
    is_periodic = any(x.op == "mod" and x.axes & {"m", "n"} for y in by_both for x in y.walk())
    return is_by_block or is_periodic or any(each.op == "or" for each in by_both)


def _extreme(op: str, bounds: list[Term]) -> Term | None:
    return functools.reduce(functools.partial(terms.apply, op), bounds) if bounds else None


def _interval(condition: Term, position: Term) -> tuple[Term | None, Term | None]:
    """Two Nones if it cannot be solved. In decoding a tile has many heads, so none may count."""
    if "h" in condition.axes:
        return None, None
    if condition.op == "or":
        firsts, lasts = zip(*(_interval(each, position) for each in condition.args), strict=True)
        if all(lasts) and not any(firsts):
            return None, _extreme("maximum", [*filter(None, lasts)])
        if all(firsts) and not any(lasts):
            return _extreme("minimum", [*filter(None, firsts)]), None
    if condition.op == "not_positive":
        return _half_line(condition.args[0], position)
    if condition.op == "is_zero":
        ends = [_half_line(terms.linear([(condition.args[0], s)]), position) for s in (1, -1)]
        first, last = (one or other for one, other in zip(*ends, strict=True))
        if first and last:
            return first, last
    return None, None


def _half_line(term: Term, position: Term) -> tuple[Term | None, Term | None]:
    """Solve `term <= 0`."""
    factors, offset = terms.parts(term)
    moving = [each for each in factors if position.value in each.axes]
    if len(moving) != 1:
        return None, None
    unknown, factor = moving[0], factors.pop(moving[0])
    step, rest = terms.constant(abs(factor)), terms.linear(factors.items(), offset)
    if factor > 0:
        bound = terms.quotient(terms.linear([(rest, -1)]), step)
    else:
        bound = terms.quotient(terms.linear([(rest, 1)], step.value - 1), step)
    if unknown == position:
        if not _never_falls(bound, "m" if position == KEY else "n"):
            return None, None
        return (None, bound) if factor > 0 else (bound, None)
    if unknown.op != "floordiv" or not _is_positive_constant(unknown.args[1]):
        return None, None
    inner, size = unknown.args[0], unknown.args[1].value
    if factor > 0:  # inner // size <= bound
        return _half_line(terms.linear([(inner, 1), (bound, -size)], 1 - size), position)
    return _half_line(terms.linear([(inner, -1), (bound, size)]), position)


def _is_positive_constant(term: Term) -> bool:
    return term.is_constant and term.value > 0


def _never_falls(term: Term, row: str) -> bool:
    if row not in term.axes or term in (QUERY, KEY):
        return True
    if term.op == "sum":
        factors = terms.parts(term)[0].items()
        return all(f > 0 and _never_falls(x, row) for x, f in factors if row in x.axes)
    if term.op == "floordiv":
        return _is_positive_constant(term.args[1]) and _never_falls(term.args[0], row)
    return term.op in ("maximum", "minimum") and all(_never_falls(x, row) for x in term.args)
