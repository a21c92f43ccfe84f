"""Spell values in C++, with no more brackets than a reader needs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from inductor_rocm.codegen.fuser.dtypes import cpp_type
from inductor_rocm.codegen.fuser.ir import Op, Value

_ATOM, _PREFIX, _PRODUCT, _SUM, _COMPARISON, _LOGIC, _SELECT = range(7)
_LEVELS = {
    **dict.fromkeys("*/%", _PRODUCT),
    **dict.fromkeys("+-", _SUM),
    **dict.fromkeys(("==", "!=", "<", "<=", ">", ">="), _COMPARISON),
    **dict.fromkeys(("&", "|", "^"), _LOGIC),
}
_SUFFIXES = {torch.int32: "", torch.int64: "ll", torch.uint32: "u", torch.uint64: "ull"}


class Text(NamedTuple):
    code: str
    level: int = _ATOM  # how loosely it binds

    def __str__(self) -> str:
        return self.code

    def below(self, level: int) -> str:
        return self.code if self.level < level else f"({self.code})"


def infix(a: Text, symbol: str, b: Text) -> Text:
    level = _LEVELS[symbol]
    chains = level in (_PRODUCT, _SUM)
    return Text(f"{a.below(level + chains)} {symbol} {b.below(level)}", level)


def select(condition: Text, a: Text, b: Text) -> Text:
    return Text("{} ? {} : {}".format(*(t.below(_SELECT) for t in (condition, a, b))), _SELECT)


def call(function: str, *args: object) -> Text:
    return Text(f"{function}({', '.join(map(str, args))})")


def plus_lanes(first: Text, step: int) -> Text:
    """A value in lane `i`, given that in the first lane."""
    offset = Text("i") if abs(step) == 1 else infix(Text(str(abs(step))), "*", Text("i"))
    return infix(first, "+" if step > 0 else "-", offset) if step else first


def literal(number: float, dtype: torch.dtype) -> Text:
    if dtype is torch.bool:
        return Text(str(number).lower())
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        if dtype in _SUFFIXES and max(limits.min + 1, -limits.max) <= number <= limits.max:
            return Text(f"{number}{_SUFFIXES[dtype]}", _PREFIX if number < 0 else _ATOM)
        return call(cpp_type(dtype), number if abs(number) < 2**31 else f"{number % 2**64}ull")
    with np.errstate(over="ignore"):
        rounded = np.float32(number) if dtype is torch.float32 else np.float64(number)
    is_negative = math.copysign(1, rounded) < 0
    if math.isfinite(rounded):
        code = str(abs(rounded)) + "f" * (dtype is torch.float32)
    else:
        code = "not_a_number()" if math.isnan(rounded) else "infinity()"
        code = code if dtype is torch.float32 else f"double({code})"
    return Text(f"-{code}", _PREFIX) if is_negative else Text(code)


def string(text: str) -> str:
    escapes = {"\n": r"\n", '"': r"\"", "\\": r"\\"}
    characters = map(chr, text.encode())
    spelt = (escapes.get(c, c if " " <= c <= "~" else f"\\{ord(c):03o}") for c in characters)
    return f'"{"".join(spelt)}"'


def spell(value: Value, args: Sequence[Text]) -> Text:
    """An operation on `args`. The text has exactly the value's type, so it may stand anywhere."""
    kind = cpp_type(value.dtype)
    match value.op:
        case Op.CAST:
            return call(kind, *args)
        case Op.SELECT:
            return call("where", *args)
        case Op.FIELD:
            return Text(f"{args[0]}.{value.detail}")
        case Op.CALL:
            return call(f"bit_cast<{kind}>" if value.detail == "bit_cast" else value.detail, *args)
        case Op.PREFIX:
            text = Text(value.detail + args[0].below(_PREFIX), _PREFIX)
        case _:
            text = infix(args[0], value.detail, args[1])
    is_promoted = value.dtype.itemsize < 4 and value.dtype is not torch.bool
    return call(kind, text) if is_promoted else text
