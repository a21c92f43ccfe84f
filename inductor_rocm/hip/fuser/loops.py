"""Write a kernel's body for each layout: which points a thread takes, and its loops over them."""

from __future__ import annotations

import contextlib

from inductor_rocm.hip.fuser.code import Code, Names
from inductor_rocm.hip.fuser.dtypes import cpp_type
from inductor_rocm.hip.fuser.ir import Program, Value
from inductor_rocm.hip.fuser.lanes import Lanes
from inductor_rocm.hip.fuser.layouts import Flat, Layout, Reduction, Tiled
from inductor_rocm.hip.fuser.sections import Section, sections
from inductor_rocm.hip.fuser.statements import LEAVES, SectionWriter, is_declared_ahead, leaf


class BodyWriter:
    """Writes into `code`. Each way to write returns the number of workgroups, as Python."""

    def __init__(self, program: Program, names: Names, code: Code) -> None:
        self._program, self._names, self._code = program, names, code
        self._index = cpp_type(program.index_dtype)
        self._group = "group_id()" if self._index == "int" else f"{self._index}(group_id())"
        self._shared: dict[Value, str] = {}

    def write(self, layout: Layout) -> str:
        if isinstance(layout, Flat):
            return self._flat(layout)
        return self._tiled(layout) if isinstance(layout, Tiled) else self._reduction(layout)

    def _flat(self, layout: Flat) -> str:
        code, size, threads, width = self._code, self._program.x_size, layout.threads, layout.width
        tile = threads * width * layout.chunks
        if layout.chunks == 1 and size.is_multiple_of(width):
            self._let("x", _scaled(f"{self._group} * {threads} + thread_id()", width))
            self._leave_at("x", size, tile)
            self._pointwise(width)
            return _ceil_div(_python(size), tile)

        self._let("start", f"{self._group} * {tile}")
        with contextlib.ExitStack() as whole:
            if is_ragged := not size.is_multiple_of(tile):
                whole.enter_context(code.block(f"if (start + {tile} <= {self._size(size)})"))
            thread = "thread_id()"
            if layout.chunks > 1:
                whole.enter_context(code.unrolled("c", layout.chunks))
                thread = f"c * {threads} + {thread}"
            self._let("x", f"start + {_scaled(thread, width)}")
            self._pointwise(width)
        if is_ragged:
            code.lines.pop()
            with code.block("} else"), self._loop("x", "start + thread_id()", size, threads):
                self._pointwise(1)
        return _ceil_div(_python(size), tile)

    def _tiled(self, layout: Tiled) -> str:
        size, line, across = self._program.x_size, layout.line, layout.across
        down, span, length = layout.threads // across, across * layout.width, self._size(line)
        total = self._size(size)
        is_static = size.is_constant and line.is_constant
        tiles = _ceil_div(length, span, "/")
        lines = str(-(-size.hint // line.hint)) if is_static else f"({total} - 1) / {length} + 1"
        self._let("tiles", tiles)
        self._let("line", f"group_id() / tiles * {down} + thread_id() / {across}")
        place = _scaled(f"group_id() % tiles * {across} + thread_id() % {across}", layout.width)
        self._let("place", place)
        self._code.add(f"if (line >= {lines} || place >= {length}) return;")
        self._let("x", f"line * {length} + place")
        if not is_static or size.hint % line.hint:
            self._code.add(f"if (x >= {total}) return;")
        self._pointwise(layout.width)
        if is_static:
            return str(int(_ceil_div(lines, down)) * int(tiles))
        count = _ceil_div(f"-(-{_python(size)} // max({_python(line)}, 1))", down)
        return f"({count}) * ({_ceil_div(_python(line), span)})"

    def _pointwise(self, width: int) -> None:
        (section,) = sections(self._program, resident=False)
        self._section(section, Lanes(self._program, "x", width))

    def _reduction(self, layout: Reduction) -> str:
        program, code, parts = self._program, self._code, layout.parts
        across = layout.threads // parts
        if layout.axis == "x":
            tile, stride = across * layout.width, across
            self._let(
                "x", _scaled(f"{self._group} * {across} + thread_id() % {across}", layout.width)
            )
            code.add(f"const int part = thread_id() / {across};")
        elif across == 1:
            tile, stride = 1, 1
            self._let("x", "group_id()")
            code.add("const int part = thread_id();")
        else:
            tile, stride = across, 1
            self._let("x", f"{self._group} * {across} + thread_id() / {parts}")
            code.add(f"const int part = thread_id() % {parts};")
        self._leave_at("x", program.x_size, tile)  # all the threads of a reduction leave together

        lanes = Lanes(program, layout.axis, layout.width)
        *body, ending = everything = sections(program, resident=layout.chunks is not None)
        handed_on = {value for section in everything for value in section.imports}
        for section in body:
            if section.is_pass:
                code.gap()
            for value in section.values:
                if value in handed_on and value.op not in LEAVES:
                    self._share(value, lanes, layout)
            if section.is_pass:
                self._pass(section, lanes, layout, stride)
            else:
                self._section(section, lanes)

        if ending.stores:
            code.gap()
            if parts > 1 and any(store.buffer in self._names.read for store in ending.stores):
                code.add("barrier();  // the other parts have read what is about to be overwritten")
            with code.block("if (part == 0)"):
                self._section(ending, lanes if layout.axis == "x" else Lanes(program, "r", 1))
        return _ceil_div(_python(program.x_size), tile)

    def _share(self, value: Value, lanes: Lanes, layout: Reduction) -> None:
        """Give a value a place where later sections find it."""
        extents = {"c": layout.chunks} if value.per_element and layout.chunks != 1 else {}
        if lanes.step(value) is None:
            extents["i"] = lanes.width
        name = self._names.fresh("t")
        if is_declared_ahead(value, lanes):
            sizes = "".join(f"[{extent}]" for extent in extents.values())
            self._code.add(f"{cpp_type(value.dtype)} {name}{sizes};")
        self._shared[value] = name + "".join(f"[{counter}]" for counter in extents)

    def _pass(self, section: Section, lanes: Lanes, layout: Reduction, stride: int) -> None:
        code, size, parts = self._code, self._program.r_size, layout.parts
        assert size is not None
        states = [self._names.fresh("state") for _ in section.reductions]
        for reduction, name in zip(section.reductions, states, strict=True):
            each_lane = lanes.step(reduction) is None
            code.add(f"{reduction.detail} {name}{f'[{lanes.width}]' * each_lane};")
            self._shared[reduction] = name + "[i]" * each_lane

        width = layout.width if layout.axis == "r" else 1
        if layout.chunks == 1:
            with code.block(
                f"if (const {self._index} r = {_scaled('part', width)}; r < {size.hint})"
            ):
                self._section(section, lanes)
        elif layout.chunks is not None:
            with code.unrolled("c", layout.chunks):
                self._chunk(section, lanes, layout, size.hint)
        else:
            end = self._size(size)
            end = end if size.is_multiple_of(width) else f"{end} / {width} * {width}"
            with self._loop(
                "r", _scaled("part", width), end, parts * width, unroll=4 if width > 1 else 8
            ):
                self._section(section, lanes)
            if not size.is_multiple_of(width):
                with self._loop("r", f"{end} + part", size, parts):
                    self._section(section, Lanes(self._program, "r", 1))

        if parts > 1:
            threads = f"{parts}, {stride}" if stride > 1 else parts
            code.add(*(f"merge_threads<{threads}>({name});" for name in states))

    def _chunk(self, section: Section, lanes: Lanes, layout: Reduction, size: int) -> None:
        assert layout.chunks is not None
        start = _scaled(f"c * {layout.parts} + part", layout.width)
        if size == layout.chunks * layout.parts * layout.width:
            self._let("r", start)
            self._section(section, lanes)
            return
        self._code.add(f"const bool is_inside = c < {layout.chunks - 1} || {start} < {size};")
        if section.stores:
            self._code.add("if (!is_inside) continue;")
            self._let("r", start)
            self._section(section, lanes)
        else:  # behind a branch, the last load would wait for all the others
            self._let("r", f"is_inside ? {start} : 0")
            self._section(section, lanes, counts_if="is_inside")

    def _section(self, section: Section, lanes: Lanes, counts_if: str = "") -> None:
        SectionWriter(section, lanes, self._names, self._shared).write(self._code, counts_if)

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


def _scaled(text: str, factor: int) -> str:
    if factor == 1:
        return text
    return f"({text}) * {factor}" if " " in text else f"{text} * {factor}"


def _python(size: Value) -> str:
    code = str(size.hint) if size.is_constant else size.detail.code
    return code if code.isalnum() else f"({code})"


def _ceil_div(count: str, divisor: int, symbol: str = "//") -> str:
    if count.isdigit():
        return str(-(-int(count) // divisor))
    return count if divisor == 1 else f"({count} + {divisor - 1}) {symbol} {divisor}"
