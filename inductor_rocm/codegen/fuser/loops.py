"""Write a kernel's indices, loops and grid. `passes.py` adds what a reduction needs."""

from __future__ import annotations

import contextlib

from inductor_rocm.codegen.fuser.code import Code, Names
from inductor_rocm.codegen.fuser.ir import Program, Value, cpp_type
from inductor_rocm.codegen.fuser.lanes import Lanes
from inductor_rocm.codegen.fuser.layouts import Flat, Tiled
from inductor_rocm.codegen.fuser.sections import sections
from inductor_rocm.codegen.fuser.statements import SectionWriter, leaf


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


class PointwiseWriter(BodyWriter):
    """Write the body of a pointwise kernel: which points a thread takes, and its loop over them."""

    def write(self, layout: Flat | Tiled) -> str:
        return self._flat(layout) if isinstance(layout, Flat) else self._tiled(layout)

    def _flat(self, layout: Flat) -> str:
        code, size, threads, width = self._code, self._program.x_size, layout.threads, layout.width
        tile = threads * width * layout.chunks
        if layout.chunks == 1 and size.is_multiple_of(width):
            self._let("x", scaled(f"{self._group} * {threads} + thread_id()", width))
            self._leave_at("x", size, tile)
            self._pointwise(width)
            return ceil_div(in_python(size), tile)

        self._let("start", f"{self._group} * {tile}")
        with contextlib.ExitStack() as whole:
            if is_ragged := not size.is_multiple_of(tile):
                whole.enter_context(code.block(f"if (start + {tile} <= {self._size(size)})"))
            thread = "thread_id()"
            if layout.chunks > 1:
                whole.enter_context(code.unrolled("c", layout.chunks))
                thread = f"c * {threads} + {thread}"
            self._let("x", f"start + {scaled(thread, width)}")
            self._pointwise(width)
        if is_ragged:
            code.lines.pop()
            with code.block("} else"), self._loop("x", "start + thread_id()", size, threads):
                self._pointwise(1)
        return ceil_div(in_python(size), tile)

    def _tiled(self, layout: Tiled) -> str:
        size, line, across = self._program.x_size, layout.line, layout.across
        down, span, length = layout.threads // across, across * layout.width, self._size(line)
        total = self._size(size)
        is_static = size.is_constant and line.is_constant
        tiles = ceil_div(length, span, "/")
        lines = str(-(-size.hint // line.hint)) if is_static else f"({total} - 1) / {length} + 1"
        self._let("tiles", tiles)
        self._let("line", f"group_id() / tiles * {down} + thread_id() / {across}")
        place = scaled(f"group_id() % tiles * {across} + thread_id() % {across}", layout.width)
        self._let("place", place)
        self._code.add(f"if (line >= {lines} || place >= {length}) return;")
        self._let("x", f"line * {length} + place")
        if not is_static or size.hint % line.hint:
            self._code.add(f"if (x >= {total}) return;")
        self._pointwise(layout.width)
        if is_static:
            return str(int(ceil_div(lines, down)) * int(tiles))
        count = ceil_div(f"-(-{in_python(size)} // max({in_python(line)}, 1))", down)
        return f"({count}) * ({ceil_div(in_python(line), span)})"

    def _pointwise(self, width: int) -> None:
        (section,) = sections(self._program, resident=False)
        SectionWriter(section, Lanes(self._program, "x", width), self._names, {}).write(self._code)
