"""Write the body of a pointwise kernel: which points a thread takes, and its loop over them."""

from __future__ import annotations

import contextlib

from inductor_rocm.codegen.fuser.lanes import Lanes
from inductor_rocm.codegen.fuser.layouts import Flat, Tiled
from inductor_rocm.codegen.fuser.loops import BodyWriter, ceil_div, in_python, scaled
from inductor_rocm.codegen.fuser.sections import sections
from inductor_rocm.codegen.fuser.statements import SectionWriter


class PointwiseWriter(BodyWriter):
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
