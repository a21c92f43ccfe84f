"""Write the body of a reduction: a thread's share of each pass, and what the passes hand on."""

from __future__ import annotations

from collections import ChainMap

from inductor_rocm.codegen.fuser.code import Code, Names
from inductor_rocm.codegen.fuser.dtypes import cpp_type
from inductor_rocm.codegen.fuser.ir import Program, Value
from inductor_rocm.codegen.fuser.lanes import Lanes
from inductor_rocm.codegen.fuser.layouts import Reduction
from inductor_rocm.codegen.fuser.loops import BodyWriter, ceil_div, in_python, scaled
from inductor_rocm.codegen.fuser.sections import Section, sections
from inductor_rocm.codegen.fuser.statements import LEAVES, SectionWriter, is_declared_ahead


class ReductionWriter(BodyWriter):
    """A row's vectors run from `head` to `tail`. Each element outside them has a thread."""

    def __init__(self, program: Program, layout: Reduction, names: Names, code: Code) -> None:
        super().__init__(program, names, code)
        assert program.r_size is not None
        self._layout, self._length = layout, program.r_size
        self._width = layout.width if layout.axis == "r" else 1
        self._is_ragged = bool(program.peel) or not self._length.is_multiple_of(self._width)
        self._lanes = Lanes(program, layout.axis, layout.width)
        self._one_lane = Lanes(program, "r", 1)
        self._shared: dict[Value, str] = {program.peel.head: "head"} if program.peel else {}
        self._shared_by_ends = ChainMap({}, self._shared)

    def write(self) -> str:
        program, layout = self._program, self._layout
        tile = self._place_thread()
        self._leave_at("x", program.x_size, tile)  # all the threads of a reduction leave together

        self._write_sections(
            sections(program, resident=layout.chunks is not None, packed=layout.packed)
        )
        return ceil_div(in_python(program.x_size), tile)

    def _write_sections(self, everything: list[Section]) -> None:
        layout, code, (*body, ending) = self._layout, self._code, everything
        handed_on = {value for section in everything for value in section.imports}
        for section in body:
            if section.is_pass:
                code.gap()
            for value in section.values:
                if value in handed_on and value.op not in LEAVES and value not in self._shared:
                    self._share(value)
            if section.is_pass:
                self._pass(section)
            else:
                self._section(section)
            if section is body[0] and self._is_ragged:
                self._find_ends()

        if ending.stores:
            code.gap()
            if layout.parts > 1 and any(s.buffer in self._names.read for s in ending.stores):
                code.add("barrier();  // the other parts have read what is about to be overwritten")
            with code.block("if (part == 0)"):
                lanes = self._lanes if layout.axis == "x" else self._one_lane
                SectionWriter(ending, lanes, self._names, self._shared).write(code)

    @property
    def _stride(self) -> int:
        """How far apart the threads are that share an `x`."""
        return self._layout.threads // self._layout.parts if self._layout.axis == "x" else 1

    def _place_thread(self) -> int:
        """Define `x` and `part`, and return how many of `x` a workgroup takes."""
        layout = self._layout
        across = layout.threads // layout.parts
        if layout.axis == "x":
            x = scaled(f"{self._group} * {across} + thread_id() % {across}", layout.width)
            part = f"thread_id() / {across}"
        elif across == 1:
            x, part = "group_id()", "thread_id()"
        else:
            x = f"{self._group} * {across} + thread_id() / {layout.parts}"
            part = f"thread_id() % {layout.parts}"
        self._let("x", x)
        self._code.add(f"const int part = {part};")
        return across * layout.width // self._width

    def _find_ends(self) -> None:
        length, width = self._size(self._length), self._width
        if self._program.peel:
            self._let("tail", f"head + ({length} - head) / {width} * {width}")
            self._let("odd", "part < head ? part : tail + (part - head)")
        else:
            self._let("tail", f"{length} / {width} * {width}")
            self._let("odd", "tail + part")

    def _share(self, value: Value) -> None:
        """Give a value a place where later sections find it."""
        lanes, chunks, kind = self._lanes, self._layout.chunks, cpp_type(value.dtype)
        extents = {"c": chunks} if value.per_element and chunks != 1 else {}
        if lanes.step(value) is None:
            extents["i"] = lanes.width
        name = self._names.fresh("t")
        self._shared[value] = name + "".join(f"[{counter}]" for counter in extents)
        if value.per_element and self._is_ragged:
            self._shared_by_ends[value] = f"{name}_odd"
            self._code.add(f"{kind} {name}_odd;")
        if lanes.is_vector(value):
            kind = f"Vector<{kind}, {extents.pop('i')}>"
        if is_declared_ahead(value, lanes):
            self._code.add(f"{kind} {name}{''.join(f'[{n}]' for n in extents.values())};")

    def _pass(self, section: Section) -> None:
        code, layout, lanes = self._code, self._layout, self._lanes
        states = [self._names.fresh("state") for _ in section.reductions]
        for reduction, name in zip(section.reductions, states, strict=True):
            each_lane = lanes.step(reduction) is None
            code.add(f"{reduction.detail} {name}{f'[{lanes.width}]' * each_lane};")
            self._shared[reduction] = name + "[i]" * each_lane

        if self._is_ragged:
            self._ends(section)
        tail = "tail" if self._is_ragged else self._size(self._length)
        if layout.chunks is None:
            step, unroll = layout.parts * self._width, 4 if self._width > 1 else 8
            with self._loop("r", self._start("part"), tail, step, unroll):
                self._section(section)
        elif layout.chunks == 1:
            self._only_chunk(section, tail)
        else:
            with code.unrolled("c", layout.chunks):
                self._chunk(section, tail)

        if layout.parts > 1:
            threads = f"{layout.parts}, {self._stride}" if self._stride > 1 else layout.parts
            code.add(*(f"merge_threads<{threads}>({name});" for name in states))

    def _ends(self, section: Section) -> None:
        is_inside = f"odd < {self._size(self._length)}"
        writer = SectionWriter(section, self._one_lane, self._names, self._shared_by_ends)
        if section.stores or not self._length.is_constant:  # which may be zero
            with self._code.block(f"if ({is_inside})"):
                self._let("r", "odd")
                writer.write(self._code)
        else:  # behind a branch, the other loads would wait for this one
            with self._code.block(""):
                self._let("r", f"{is_inside} ? odd : 0")
                writer.write(self._code, counts_if=is_inside)

    def _only_chunk(self, section: Section, tail: str) -> None:
        with self._code.block(f"if (const {self._index} r = {self._start('part')}; r < {tail})"):
            self._section(section)

    def _chunk(self, section: Section, tail: str) -> None:
        layout = self._layout
        start = self._start(f"c * {layout.parts} + part")
        whole = (self._length.hint - (layout.alignment - 1)) // (layout.parts * layout.width)
        if whole == layout.chunks:
            self._let("r", start)
            self._section(section)
            return
        self._code.add(f"const bool is_inside = c < {whole} || {start} < {tail};")
        if section.stores:
            self._code.add("if (!is_inside) continue;")
            self._let("r", start)
            self._section(section)
        else:  # behind a branch, the last load would wait for all the others
            self._let("r", f"is_inside ? {start} : {'head' if self._program.peel else 0}")
            self._section(section, counts_if="is_inside")

    def _start(self, vector: str) -> str:
        return "head + " * bool(self._program.peel) + scaled(vector, self._width)

    def _section(self, section: Section, counts_if: str = "") -> None:
        if self._layout.packed:
            held = sorted(self._shared[value] for value in section.imports if value.per_element)
            self._code.add(*(f"start_afresh({name.removesuffix('[i]')});" for name in held))
        SectionWriter(section, self._lanes, self._names, self._shared).write(self._code, counts_if)
