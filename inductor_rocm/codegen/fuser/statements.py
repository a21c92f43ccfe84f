"""Write one section for one vector: what its lanes share, a loop over them, and its stores."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from inductor_rocm.codegen.fuser import expressions
from inductor_rocm.codegen.fuser.code import Code, Names
from inductor_rocm.codegen.fuser.dtypes import cpp_type
from inductor_rocm.codegen.fuser.expressions import Text, call, infix
from inductor_rocm.codegen.fuser.ir import Buffer, Op, Store, Value
from inductor_rocm.codegen.fuser.lanes import Lanes
from inductor_rocm.codegen.fuser.sections import Section

_LINE = 76  # the columns that are left for an expression
LEAVES = (Op.CONSTANT, Op.SCALAR, Op.AXIS)


def leaf(value: Value, names: Names) -> Text:
    if value.op is Op.CONSTANT:
        return expressions.literal(value.detail, value.dtype)
    return Text(names.of_scalar(value) if value.op is Op.SCALAR else value.detail)


def is_declared_ahead(value: Value, lanes: Lanes) -> bool:
    """Whether a value that later sections use is computed inside a block."""
    return value.per_element or lanes.step(value) is None


class SectionWriter:
    """A value with a step is computed before the lane loop, for the first lane. The rest are in it.

    `shared` says where the values are that sections hand on, such as "t3" or "t4[c][i]".
    """

    def __init__(
        self, section: Section, lanes: Lanes, names: Names, shared: Mapping[Value, str]
    ) -> None:
        self._section, self._lanes, self._names, self._shared = section, lanes, names, shared
        self._texts: dict[Value, Text] = {}
        self._before: list[str] = []
        self._each_lane: list[str] = []
        self._after: list[str] = []
        self._uses = self._find_uses()
        self._stored = {store.value for store in section.stores}

    def write(self, code: Code, counts_if: str = "") -> None:
        """`counts_if` is a condition for adding the elements to the reductions."""
        guard = counts_if and f"if ({counts_if}) "
        for value in self._section.values:
            if value.op not in LEAVES:
                self._define(value)
        for reduction in self._section.reductions:
            args = (self._text(arg, in_lane=True) for arg in reduction.args)
            self._each_lane.append(f"{guard}{call(self._shared[reduction] + '.add', *args)};")
        for store in self._section.stores:
            self._store(store)

        code.add(*self._before)
        if self._lanes.width == 1:
            code.add(*self._each_lane)
        elif self._each_lane:
            with code.unrolled("i", self._lanes.width):
                code.add(*self._each_lane)
        code.add(*self._after)

    def _find_uses(self) -> dict[Value, list[bool]]:
        """For each use of a value, whether it is inside the lane loop."""
        uses = defaultdict(list)
        for value in self._section.values:
            for arg in value.args:
                uses[arg].append(self._varies(value) and not self._lanes.is_vector(value))
        for reduction in self._section.reductions:
            for arg in reduction.args:
                uses[arg].append(True)
        for store in self._section.stores:
            for arg in store.args:
                uses[arg].append(arg is store.value or not self._lanes.is_vector_store(store))
        return uses

    def _varies(self, value: Value) -> bool:
        return self._lanes.step(value) is None

    def _text(self, value: Value, *, in_lane: bool) -> Text:
        if value.op in LEAVES:
            text = leaf(value, self._names)
        else:
            text = self._texts.get(value) or Text(self._shared[value])
        return expressions.plus_lanes(text, self._lanes.step(value) or 0) if in_lane else text

    def _define(self, value: Value) -> None:
        in_lane = self._varies(value)
        lines = self._each_lane if in_lane else self._before
        if self._lanes.is_vector(value):
            self._define_vector(value)
            return
        if value.op is Op.LOAD:
            text = self._load(value)
        elif value.op is Op.RESULT:
            text = Text(f"result[{'i' if in_lane else value.detail or 0}]")
        else:
            args = [self._text(arg, in_lane=in_lane) for arg in value.args]
            if value.op is Op.CHECK:
                message = expressions.string(value.detail + "\n")
                lines.append(f"{call('check', args[0], message)};")
                text = args[1]
            else:
                text = expressions.spell(value, args)

        if value in self._shared and is_declared_ahead(value, self._lanes):
            lines.append(f"{self._shared[value]} = {text};")
        elif value in self._shared or not self._is_inlined(value, text):
            name = self._shared.get(value) or self._names.fresh("t")
            lines.append(f"const {cpp_type(value.dtype)} {name} = {text};")
            self._texts[value] = Text(name)
        else:
            self._texts[value] = text

    def _is_inlined(self, value: Value, text: Text) -> bool:
        uses = self._uses[value]
        if not uses or value.op is Op.RESULT or text.code.isidentifier():
            return True
        if value.op is Op.LOAD:  # it must come before the stores
            return False
        stays = self._lanes.width == 1 or uses[0] == self._varies(value)
        room = _LINE if value in self._stored else _LINE // 2  # an operand may have a sibling
        return len(uses) == 1 and stays and len(text.code) <= room

    def _load(self, load: Value) -> Text:
        index, *mask = (self._text(arg, in_lane=self._varies(load)) for arg in load.args)
        element = Text(f"{self._names.of_buffer(load.detail)}[{index}]")
        return expressions.select(mask[0], element, call(cpp_type(load.dtype))) if mask else element

    def _define_vector(self, value: Value) -> None:
        function, args = value.detail, [self._text(arg, in_lane=False) for arg in value.args]
        if value.op is Op.LOAD:
            index, *mask = args
            function = "load_if" if mask else "load"
            args = [*mask, self._address(value.detail, index)]
        text = call(f"{function}<{self._lanes.width}>", *args)
        if value in self._shared:
            self._before.append(f"{self._shared[value].removesuffix('[i]')} = {text};")
        else:
            name = self._names.fresh("v")
            self._before.append(f"const auto {name} = {text};")
            self._texts[value] = Text(f"{name}[i]")

    def _store(self, store: Store) -> None:
        is_vector = self._lanes.is_vector_store(store)
        index = self._text(store.index, in_lane=not is_vector)
        value = self._text(store.value, in_lane=True)
        guard = f"if ({self._text(store.mask, in_lane=not is_vector)}) " if store.mask else ""
        address = self._address(store.buffer, index)
        if is_vector:
            name = self._names.fresh("v")
            self._before.append(
                f"Vector<{cpp_type(store.buffer.dtype)}, {self._lanes.width}> {name};"
            )
            self._each_lane.append(f"{name}[i] = {value};")
            self._after.append(f"{guard}{call('store', address, name)};")
        elif store.is_atomic:
            self._each_lane.append(f"{guard}{call('atomic_add', address, value)};")
        else:
            pointer = self._names.of_buffer(store.buffer)
            self._each_lane.append(f"{guard}{pointer}[{index}] = {value};")

    def _address(self, buffer: Buffer, index: Text) -> Text:
        return infix(Text(self._names.of_buffer(buffer)), "+", index)
