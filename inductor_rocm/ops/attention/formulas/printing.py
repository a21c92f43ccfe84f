"""Write terms as Triton functions of `leaves` and of the four positions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from inductor_rocm.ops.attention.formulas import terms
from inductor_rocm.ops.attention.formulas.terms import FLOAT, INT, Term

_TYPES = {"fp16": "float16", "bf16": "bfloat16"}
_PATTERNS = {
    "add": "{} + {}",
    "mul": "{} * {}",
    "div": "tl.div_rn({}, {})",
    "floordiv": "floor_quotient({}, {})",
    "mod": "{0} - floor_quotient({0}, {1}) * {1}",
    "abs": "tl.abs({})",
    "maximum": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({}, {}, tl.PropagateNan.ALL)",
    "saturated": f"tl.minimum(tl.maximum({{}}, {-terms.FAR}), {terms.FAR})",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "not": "~{}",
    "float": "{}.to(tl.float32)",
    "sqrt": "tl.sqrt_rn({})",
    "log": "tl.log({})",
    "where": "tl.where({}, {}, {})",
}


def function(name: str, results: Sequence[Term]) -> str:
    """The positions are scalars or 2-D tiles. Each leaf is a pointer, its sizes and its strides."""
    body = _Body()
    returned = ", ".join(map(body.name, results))
    lines = [f"def {name}(leaves, b, h, m, n):", *body.lines, f"return {returned}"]
    return "\n\n\n@triton.jit\n" + "\n    ".join(lines)


def _is_narrow(term: Term) -> bool:
    return terms.fits(term, "int32")


def _grouped(factors: Iterable[tuple[Term, int]]) -> list[tuple[Term, int]]:
    """Scalars first, then rows, then whole tiles, so that few additions are of whole tiles."""
    return sorted(factors, key=lambda pair: ("n" in pair[0].axes, "m" in pair[0].axes))


class _Body:
    """An integer has 32 bits if it fits in them, since 64 take several instructions."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[Term, str] = {}

    def name(self, term: Term) -> str:
        if term not in self._names:
            code = self._code(term)
            self._names[term] = f"t{len(self.lines)}"
            self.lines.append(f"{self._names[term]} = {code}")
        return self._names[term]

    def _operands(self, term: Term, args: Iterable[Term]) -> list[str]:
        is_wide = term.kind == INT and not _is_narrow(term)
        return [self.name(x) + ".to(tl.int64)" * (is_wide and x.kind == INT) for x in args]

    def _code(self, term: Term) -> str:
        op, args = term.op, term.args
        if term.is_constant:
            return _constant(term)
        if op == "axis":
            return f"tl.cast({term.value}, tl.int32)"
        if op == "load":
            return self._load(term)
        if op == "sum":
            return self._sum(term)
        if op in ("not_positive", "is_zero"):
            return self._comparison(term)
        if op in ("and", "or"):
            ordered = _grouped((each, 1) for each in args)
            return (" & " if op == "and" else " | ").join(self.name(x) for x, _ in ordered)
        if op in ("wrap", "round"):
            narrow, wide = (
                _TYPES.get(term.value, term.value),
                "float32" if op == "round" else "int32",
            )
            return f"{self.name(args[0])}.to(tl.{narrow}).to(tl.{wide})"
        operands = self._operands(term, args)
        if op in ("floordiv", "mod") and terms.extent(args[0])[0] >= 0 < terms.extent(args[1])[0]:
            return (" // " if op == "floordiv" else " % ").join(operands)
        return _PATTERNS[op].format(*operands)

    def _load(self, term: Term) -> str:
        (number, dtype), indices = term.value, [*map(self.name, term.args)]
        leaf = f"leaves[{number}]"
        offsets = [f"{index} * {leaf}[2][{axis}]" for axis, index in enumerate(indices)]
        inside = [f"({index} < {leaf}[1][{axis}])" for axis, index in enumerate(indices)]
        inside += [f"({self.name(x)} >= 0)" for x in term.args if terms.extent(x)[0] < 0]
        address = f"{leaf}[0] + ({' + '.join(offsets)})" if indices else f"{leaf}[0]"
        loaded = f"tl.load({address}{', ' + ' & '.join(inside) + ', other=0' if inside else ''})"
        if dtype == "bool":
            return f"{loaded} != 0"
        wide = "float32" if term.kind == FLOAT else "int64" if dtype == "int64" else "int32"
        return f"{loaded}.to(tl.{wide})"

    def _sum(self, term: Term) -> str:
        factors, offset = terms.parts(term)
        args, numbers = zip(*_grouped(factors.items()), strict=True)
        products = [f"{x} * {n}" for x, n in zip(self._operands(term, args), numbers, strict=True)]
        return " + ".join([*[str(offset)] * bool(offset), *products]).replace(" * 1 ", " ")

    def _comparison(self, term: Term) -> str:
        """What depends on the key is compared with the rest, so a tile takes one instruction."""
        factors, offset = terms.parts(term.args[0])
        ordered = _grouped(factors.items())
        count = max(sum("n" in each.axes for each, _ in ordered), 1)
        sign, is_strict = (1 if ordered[-1][1] > 0 else -1), term.op != "is_zero" and offset == 1
        left = terms.linear((each, sign * factor) for each, factor in ordered[-count:])
        others = ((each, -sign * factor) for each, factor in ordered[:-count])
        right = terms.linear(others, -sign * (offset - is_strict))
        symbol = "==" if term.op == "is_zero" else "<>"[sign < 0] + "=" * (not is_strict)
        return f"{self.name(left)} {symbol} {self.name(right)}"


def _constant(term: Term) -> str:
    if term.kind == FLOAT:
        number = repr(term.value) if math.isfinite(term.value) else f'float("{term.value}")'
        return f"tl.full((), {number}, tl.float32)"
    dtype = "int1" if term.kind != INT else "int32" if _is_narrow(term) else "int64"
    return f"tl.full((), {int(term.value)}, tl.{dtype})"
