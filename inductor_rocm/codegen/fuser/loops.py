"""What the writers of a kernel's body share: indices, loops and the size of the grid."""

from __future__ import annotations

import contextlib

from inductor_rocm.codegen.fuser.code import Code, Names
from inductor_rocm.codegen.fuser.dtypes import cpp_type
from inductor_rocm.codegen.fuser.ir import Program, Value
from inductor_rocm.codegen.fuser.statements import leaf


class BodyWriter:
    """Writes into `code`. A subclass's `write` returns the number of workgroups, as Python."""

    def __init__(self, program: Program, names: Names, code: Code) -> None:
        self._program, self._names, self._code = program, names, code
        self._index = cpp_type(program.index_dtype)
        self._group = "group_id()" if self._index == "int" else f"{self._index}(group_id())"

    def _let(self, name: str, text: str) -> None:
        self._code.add(f"const {self._index} {name} = {text};")

    def _size(self, size: Value) -> str:
        return str(size.hint) if size.is_constant else leaf(size, self._names).code

    def _leave_at(self, name: str, size: Value, tile: int) -> None:
        if not size.is_multiple_of(tile):
            self._code.add(f"if ({name} >= {self._size(size)}) return;")

    def _loop(
        self, name: str, start: str, end: Value | str, step: int, unroll: int = 1
    ) -> contextlib.AbstractContextManager[None]:
        limit = end if isinstance(end, str) else self._size(end)
        loop = f"for ({self._index} {name} = {start}; {name} < {limit}; {name} += {step})"
        return self._code.block(f"#pragma unroll {unroll}", loop)


def scaled(text: str, factor: int) -> str:
    if factor == 1:
        return text
    return f"({text}) * {factor}" if " " in text else f"{text} * {factor}"


def in_python(size: Value) -> str:
    code = str(size.hint) if size.is_constant else size.detail.code
    return code if code.isalnum() else f"({code})"


def ceil_div(count: str, divisor: int, symbol: str = "//") -> str:
    if count.isdigit():
        return str(-(-int(count) // divisor))
    return count if divisor == 1 else f"({count} + {divisor - 1}) {symbol} {divisor}"
