"""Cut a program into sections: the passes over `r`, and what is done once before and after each.

Every store waits for the last pass. So each pass reads the inputs as they were, even in a kernel
that overwrites them, and nothing goes through memory from one pass to the next.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from inductor_rocm.codegen.fuser.ir import Op, Program, Store, Value, in_order


@dataclass(frozen=True)
class Section:
    """Straight-line code."""

    values: list[Value]  # those that it computes, in order
    is_pass: bool = False
    reductions: list[Value] = field(default_factory=list)  # those that it adds to
    stores: list[Store] = field(default_factory=list)

    @property
    def imports(self) -> set[Value]:
        """What it takes from earlier sections."""
        users: list[Value | Store] = [*self.values, *self.reductions, *self.stores]
        return {arg for user in users for arg in user.args} - set(self.values)


def sections(
    program: Program, *, resident: bool, packed: bool = False, loads_first: bool = False
) -> list[Section]:
    """A `resident` row stays in registers. Otherwise each pass loads and computes it afresh.

    If it is also `packed`, it stays as it was loaded, and each pass computes from that. With
    `loads_first`, the first pass only loads, and takes all that no reduction comes before.
    """
    values = program.values
    if program.r_size is None:
        return [Section(values, stores=program.stores)]
    loads = [v for v in values if loads_first and v.op is Op.LOAD and v.per_element and not v.stage]
    ahead = Section(in_order(loads, known=lambda value: not value.per_element), is_pass=True)
    passes = _passes(program, values, resident, packed, ahead.values)
    row_stores = [store for store in program.stores if not store.per_element]

    # What no pass needs is left to the thread that stores it, unless a store could change it first.
    written = {store.buffer for store in program.stores}
    needed = {value for section in (ahead, *passes) for value in section.imports}
    needed |= {value for value in values if value.op is Op.LOAD and value.detail in written}
    early = set(
        in_order([*needed, *program.checks, *([program.peel.head] if program.peel else [])])
    )
    once = [value for value in values if not value.per_element and value.op is not Op.REDUCE]

    result = []
    for stage in range(len(passes) + 1):
        result.append(Section([v for v in once if v in early and v.stage == stage]))
        result += [ahead] * (loads_first and not stage) + passes[stage : stage + 1]
    return [*result, Section([v for v in once if v not in early], stores=row_stores)]


def _passes(
    program: Program, values: list[Value], resident: bool, packed: bool, ahead: list[Value]
) -> list[Section]:
    reductions = [value for value in values if value.op is Op.REDUCE]
    stores = [store for store in program.stores if store.per_element]
    checks = [check for check in program.checks if check.per_element]
    stored = [arg for store in stores for arg in store.args]
    last = max([0, *(r.stage - 1 for r in reductions), *(v.stage for v in (*stored, *checks))])

    from_data: set[Value] = set()  # the rest is index arithmetic, which is cheaper to do again
    for value in values:
        if value.op is Op.LOAD or not (packed or from_data.isdisjoint(value.args)):
            from_data.add(value)

    held = from_data.intersection(ahead)
    passes = []
    for stage in range(last + 1):
        ending = [reduction for reduction in reductions if reduction.stage == stage + 1]
        roots = [check for check in checks if check.stage == stage]
        roots += [arg for reduction in ending for arg in reduction.args]
        roots += stored if stage == last else []
        computed = in_order(roots, known=lambda value: not value.per_element or value in held)
        passes.append(Section(computed, True, ending, stores if stage == last else []))
        if resident:
            held.update(from_data.intersection(computed))
    return passes


def held_bytes(program: Program, *, packed: bool = False) -> int:
    """What each element of a resident row takes in registers, between the passes."""
    least = 1 if packed else 4
    live: set[Value] = set()
    most = 0
    for section in reversed(sections(program, resident=True, packed=packed)):
        live = (live - set(section.values)) | {v for v in section.imports if v.per_element}
        most = max(most, sum(max(value.dtype.itemsize, least) for value in live))
    return most
