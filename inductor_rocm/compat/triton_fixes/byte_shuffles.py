"""A tile of bytes that changes its layout inside one wave.

Triton 3.6 then packs four bytes into a register, and for some layouts unpacks the wrong ones. A
product of int8 or fp8 weights with one wave can meet this. Layouts are chosen long after the front
end, so we look at what was built: if it permutes bytes, we build it again with 16-bit changes.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from typing import Any

from inductor_rocm.compat.triton_fixes.base import parsed_module

_FIXED_IN = (3, 8)
_PERMUTE = "@llvm.amdgcn.perm("
_CHANGE = re.compile(
    r"(?P<result>%\S+) = ttg\.convert_layout (?P<value>%\S+) "
    r": tensor<(?P<shape>(?:\d+x)+)(?P<type>i1|i8|f8\w+), (?P<old>.+)> "
    r"-> tensor<\w+, (?P<new>.+)>(?: loc\(.*\))?$",
    re.MULTILINE,
)


def make_llir(stock: Callable[..., str], module: Any, *args: Any) -> str:
    before = str(module) if module.our_build.release < _FIXED_IN else ""
    llvm = stock(module, *args)
    if _PERMUTE not in llvm or not _CHANGE.search(before):
        return llvm
    return stock(parsed_module(_widened(before), module.context, ".ttgir"), *args)


def _widened(text: str) -> str:
    numbers = itertools.count()

    def replacement(change: re.Match[str]) -> str:
        stored, old, new = change["type"], change["old"], change["new"]
        bits = "i1" if stored == "i1" else "i8"
        steps = [
            ("tt.bitcast", "->", bits, old),
            ("arith.extui", "to", "i16", old),
            ("ttg.convert_layout", "->", "i16", new),
            ("arith.trunci", "to", bits, new),
            ("tt.bitcast", "->", stored, new),
        ]
        names = [change["value"], *(f"%widened_{next(numbers)}" for _ in steps[1:])]
        names.append(change["result"])
        lines, source = [], f"tensor<{change['shape']}{stored}, {old}>"
        for (op, arrow, dtype, layout), (value, result) in zip(
            steps, itertools.pairwise(names), strict=True
        ):
            target = f"tensor<{change['shape']}{dtype}, {layout}>"
            lines.append(f"{result} = {op} {value} : {source} {arrow} {target}")
            source = target
        return "\n".join(lines)

    return _CHANGE.sub(replacement, text)
