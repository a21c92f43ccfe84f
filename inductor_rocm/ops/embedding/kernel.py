"""The kernels for some tables: what differs between them, handed to embedding_bag.h.

Tables of one `Kind` share their code. Whatever else is known of them at compile time goes
into arrays of constants. Pointers and dynamic sizes are the kernel's argument, so a launch uploads
nothing, and a captured graph holds all that it needs.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from inductor_rocm.codegen.inductor.calls import PlacedLaunch
from inductor_rocm.heuristics.embedding import THREADS, BagConfig
from inductor_rocm.runtime.hip.source import KernelSource
from inductor_rocm.templates import parsed, text

NAME = "embedding_bag"
MAX_SLOTS = (4096 - 256) // 8  # a kernel's arguments may take 4 KiB, and HIP adds some of its own

Number = Any  # an integer, or an expression in a graph's sizes
_CPP_TYPES = {"fp32": "float", "fp16": "half", "bf16": "bfloat16"}
_CPP_TYPES |= {"i32": "int", "u32": "uint32_t", "i64": "int64_t"}


@dataclass(frozen=True)
class Address:
    buffer: str
    dtype: str  # as Triton names it
    offset: Number = 0  # in elements


@dataclass(frozen=True, kw_only=True)
class Kind:
    types: tuple[tuple[str, str], ...]
    settings: tuple[tuple[str, int | str], ...]
    config: BagConfig
    tiles: Number  # along a row
    groups: Number  # for each table


@dataclass(frozen=True)
class Table:
    kind: Kind
    fields: Mapping[str, Address | Number]  # those of the header's `Table`


def launches(tables: Sequence[Table]) -> list[PlacedLaunch]:
    """One launch, unless the tables' pointers and sizes are too many for one kernel's arguments."""
    launch = _launch(tables)
    if len(launch.arguments) <= MAX_SLOTS:
        return [launch]
    parts = -(-len(launch.arguments) // MAX_SLOTS)
    size = -(-len(tables) // parts)
    return [part for at in range(0, len(tables), size) for part in launches(tables[at : at + size])]


def _launch(tables: Sequence[Table]) -> PlacedLaunch:
    by_kind: dict[Kind, list[Table]] = {}
    for table in tables:
        by_kind.setdefault(table.kind, []).append(table)
    columns = _Columns()
    kinds = [_describe(number, alike, columns) for number, alike in enumerate(by_kind.values())]
    source = parsed(text(f"embedding/{NAME}.hip.jinja")).render(
        name=f"hip_{NAME}",
        threads=THREADS,
        kinds=kinds,
        constants=columns.constants,
        arguments=columns.declarations,
    )
    kernel = KernelSource(
        name=f"hip_{NAME}",
        parameters=columns.parameters,
        is_packed=True,
        threads=THREADS,
        text=source + "\n",
        template=NAME,
        config={"tables": len(tables)},
    )
    return PlacedLaunch(kernel, sum(table.kind.groups for table in tables), columns.arguments)


def _describe(number: int, tables: Sequence[Table], columns: _Columns) -> dict[str, Any]:
    kind = tables[0].kind
    config = {name.upper(): value for name, value in dataclasses.asdict(kind.config).items()}

    def column(name: str, values: Sequence[Any]) -> str:
        return columns.add(f"{name.replace('.', '_')}{number}", values)

    return {
        "types": {name: _CPP_TYPES[dtype] for name, dtype in kind.types},
        "settings": {"THREADS": THREADS, **config, **dict(kind.settings)},
        "tables": len(tables),
        "groups": column("groups", [kind.groups]),
        "tiles": column("tiles", [kind.tiles]),
        "fields": {
            name: column(name, [table.fields[name] for table in tables])
            for name in tables[0].fields
        },
    }


class _Columns:
    """Finds a place for a value of each table, and gives the C++ that reads it for table `t`."""

    def __init__(self) -> None:
        self.constants: dict[str, Sequence[int]] = {}
        self.declarations: list[str] = []
        self.parameters: dict[str, str] = {}
        self.arguments: list[str | Number] = []

    def add(self, name: str, values: Sequence[Any]) -> str:
        if isinstance(values[0], Address):
            buffers = self._argument(name, [each.buffer for each in values], f"*{values[0].dtype}")
            offset = self.add(f"{name}_offset", [each.offset for each in values])
            return buffers if offset == "0" else f"{buffers} + {offset}"
        if not all(isinstance(value, int) for value in values):
            return self._argument(name, values, "i64")
        if len(set(values)) == 1:
            return str(values[0])
        self.constants[name.upper()] = values
        return f"{name.upper()}[t]"

    def _argument(self, name: str, values: Sequence[Any], dtype: str) -> str:
        values = values[:1] if len(set(values)) == 1 else values
        cpp_type = _CPP_TYPES[dtype.lstrip("*")] + "*" * dtype.startswith("*")
        self.declarations.append(f"{cpp_type} {name}[{len(values)}]")
        self.parameters |= {f"{name}[{at}]": dtype for at in range(len(values))}
        self.arguments += values
        return f"arguments.{name}[{'t' if len(values) > 1 else 0}]"
