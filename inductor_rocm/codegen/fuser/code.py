"""Lines of C++, and the names in them."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator

from inductor_rocm.codegen.fuser.dtypes import cpp_type, parameter_type
from inductor_rocm.codegen.fuser.ir import Buffer, Op, Program, Value


class Code:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 0

    def add(self, *lines: str) -> None:
        self.lines += [line and "  " * self._depth + line for line in lines]

    def gap(self) -> None:
        if self.lines and self.lines[-1] and not self.lines[-1].endswith("{"):
            self.add("")

    @contextlib.contextmanager
    def block(self, *head: str) -> Iterator[None]:
        self.add(*head[:-1], f"{head[-1]} {{" if head[-1] else "{")
        self._depth += 1
        yield
        self._depth -= 1
        self.add("}")

    def unrolled(self, counter: str, count: int) -> contextlib.AbstractContextManager[None]:
        loop = f"for (int {counter} = 0; {counter} < {count}; ++{counter})"
        return self.block("#pragma unroll", loop)


class Names:
    """Names a kernel's parameters as they come into use, and hands out those of its variables."""

    def __init__(self, *programs: Program) -> None:
        self.read = {v.detail for each in programs for v in each.values if v.op is Op.LOAD}
        self.written = {store.buffer for each in programs for store in each.stores}
        self._counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
        self._buffers: dict[Buffer, str] = {}
        self._scalars: dict[Value, str] = {}

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._counters[stem])}"

    def of_buffer(self, buffer: Buffer) -> str:
        if buffer.is_declared:
            return buffer.name
        if buffer not in self._buffers:
            stem = "in" * (buffer in self.read) + "out" * (buffer in self.written)
            self._buffers[buffer] = self.fresh(stem)
        return self._buffers[buffer]

    def of_scalar(self, scalar: Value) -> str:
        if scalar not in self._scalars:
            self._scalars[scalar] = self.fresh("a" if scalar.dtype.is_floating_point else "n")
        return self._scalars[scalar]

    def parameters(self) -> Iterator[tuple[str, str, str, str]]:
        """Each one's name, its type in C++, its type at a launch, and its argument in Python."""
        for buffer, name in sorted(self._buffers.items(), key=lambda pair: pair[0] in self.written):
            kind = cpp_type(buffer.dtype) + "*"
            if buffer not in self.written:
                kind = f"const {kind} __restrict__"
            elif buffer not in self.read:  # with it, a load could be moved past a barrier
                kind += " __restrict__"
            yield name, kind, "*" + parameter_type(buffer.dtype), buffer.name
        for value, name in self._scalars.items():
            yield name, cpp_type(value.dtype), parameter_type(value.dtype), value.detail.code
