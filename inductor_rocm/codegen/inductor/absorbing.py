"""Around a matmul of a few rows, every launch counts. Fuse there what Inductor would not.

A template that offers variants takes the loops that pair its results, before Inductor's own fusion
can put them elsewhere. Afterwards it takes the kernel that normalises its rows. Small kernels that
are still left share a launch.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from inductor_rocm.codegen.fuser.fuser import Fuser
from inductor_rocm.codegen.fuser.generate import side_by_side
from inductor_rocm.codegen.fuser.ir import Op, Program, Unsupported
from inductor_rocm.codegen.fuser.staging import staged
from inductor_rocm.codegen.inductor import early_builds, pairs
from inductor_rocm.codegen.inductor.templates import render_variant
from inductor_rocm.codegen.inductor.tracing import trace
from inductor_rocm.codegen.template import HipTemplate, Pairing
from inductor_rocm.compat import schedule
from inductor_rocm.compat.schedule import Schedule
from inductor_rocm.runtime.hip.source import KernelSource

log = logging.getLogger(__name__)

_SHARED = "hip_side_by_side"  # under a name of Inductor's, it would be built a second time
_FORMS_AT_ONCE = 2  # with a norm and an epilogue, the fastest may spill
_MOST_SIDE_BY_SIDE = 128  # their arguments must fit in 4 KiB


class _Prologue(NamedTuple):
    kernel: Any
    norm: Any  # the kernel that makes the buffer `rows`
    rows: str
    program: Program
    forms: Iterator[tuple[HipTemplate, Any, KernelSource]]  # with their grids, fastest first


class Absorber:
    """Serves one scheduler."""

    def __init__(self, kernels: Schedule, fuser: Fuser) -> None:
        self._schedule, self._fuser = kernels, fuser
        self._pairings: dict[str, Pairing] = {}  # by the name of the template's buffer

    def before_fusion(self) -> None:
        for template in (templates := self._with_variants()):
            self._take_epilogue(template)
        if templates:
            self._schedule.sort()
        early_builds.with_epilogues(self._schedule, self._fuser)

    def after_fusion(self) -> None:
        offers = []
        for kernel in self._with_variants():  # all are read first, so that their builds overlap
            with _noting_refusal(kernel, "takes no prologue"):
                offers += self._read_prologue(kernel)
        early_builds.as_they_stand(self._schedule, self._fuser, but={x.kernel for x in offers})
        if not self._pairings:
            return
        for offer in offers:
            with _noting_refusal(offer.kernel, "takes no prologue"):
                self._take_prologue(offer)
        if not schedule.combines_kernels():
            for kernel in self._with_variants():
                result = kernel.get_template_node().get_name()
                users = self._schedule.users(kernel)
                self._share_a_launch([x for x in users if _is_small_user(x, kernel, result)])
            self._share_a_launch([*filter(self._is_counter, self._schedule.kernels)])
        self._schedule.sort()

    def _with_variants(self) -> list[Any]:
        kernels = self._schedule.kernels
        return [each for each in kernels if getattr(each.get_template_node(), "variants", None)]

    def _take_epilogue(self, template: Any) -> None:
        instance, kernel, members = template.node, template, list[pairs.Member]()
        pairing, refused = Pairing(), set()
        while node := next((x for x in self._schedule.users(kernel) if x not in refused), None):
            refused.add(node)
            is_elementwise = schedule.is_loop(node) and not node.is_reduction()
            if not (is_elementwise and self._schedule.can_join(kernel, node)):
                continue
            with _noting_refusal(node, "is no epilogue"):
                more = [*members, pairs.read_member(node, template, members)]
                self._refuse_races([template, *(each.node for each in more)])
                wanted = pairs.common_pairing(more)
                if not any(instance.variants(wanted, False)):
                    raise Unsupported("no tile that is fast enough holds such pairs")
                members, pairing = more, wanted
                kernel = self._schedule.join([kernel, node], at=kernel)
        local = self._schedule.local_buffers(kernel.get_nodes())
        instance.epilogue = pairs.trace_members(template, members, local)
        instance.template, instance.grid = next(instance.variants(pairing, False))
        self._pairings[instance.get_name()] = pairing

    def _read_prologue(self, kernel: Any) -> list[_Prologue]:
        instance = kernel.get_template_node()
        variants = instance.variants(self._pairings[instance.get_name()], True)
        if (best := next(variants, None)) is None:
            return []
        staging = best[0].staging
        name = instance.operands[staging.operand].get_name()
        norm = self._schedule.producer(name)
        if not (norm and schedule.is_loop(norm) and self._schedule.can_join(norm, kernel)):
            raise Unsupported("no kernel of loops makes its rows just before it")
        nodes = [*norm.get_nodes(), *kernel.get_nodes()]
        self._refuse_races(nodes)
        others = (x.get_name() for key, x in instance.operands.items() if key != staging.operand)
        if self._schedule.memory([*others, *_loaded(instance.epilogue)]) & norm.get_buffer_names():
            raise Unsupported("it reads more of that kernel's results than the rows")
        layout = instance.operands[staging.operand].get_layout()
        if layout.offset != 0 or not layout.is_contiguous():
            raise Unsupported("its rows are only a view of that kernel's result")
        local = self._schedule.local_buffers(nodes)
        program = trace(norm.get_nodes(), local - {name}, {})
        prologue = staged(program, staging, name, is_stored=name not in local)
        forms = (
            (form, grid, render_variant(instance, form, grid, instance.epilogue, prologue)[0])
            for form, grid in itertools.chain([best], variants)
        )
        first = [*itertools.islice(forms, _FORMS_AT_ONCE)]
        for *_, source in first:
            self._fuser.start_build(source, kernel.get_device())
        return [_Prologue(kernel, norm, name, prologue, itertools.chain(first, forms))]

    def _take_prologue(self, offer: _Prologue) -> None:
        kernel, norm, instance = offer.kernel, offer.norm, offer.kernel.get_template_node()
        if self._schedule.producer(offer.rows) is not norm or not self._schedule.can_join(
            norm, kernel
        ):
            raise Unsupported("another template has taken the kernel that makes its rows")
        for template, grid, source in offer.forms:
            if not self._fuser.try_build(source, kernel.get_device()).spills:
                instance.prologue, instance.template, instance.grid = offer.program, template, grid
                self._schedule.join([norm, kernel], at=kernel)
                return
        raise Unsupported("it would spill")

    def _refuse_races(self, nodes: Sequence[Any]) -> None:
        """Workgroups run in any order, so none may read or write what another overwrites."""
        memory = self._schedule.memory
        outputs = [buffer for node in nodes for buffer in node.get_outputs()]
        overwritten = [memory(each.get_mutations()) for each in outputs if each.get_mutations()]
        used = [each.get_name() for each in outputs if not each.get_mutations()]
        used += [name for node in nodes for name in schedule.loaded_names(node)]
        for one, other in itertools.combinations([memory(used), *overwritten], 2):
            if one & other:
                raise Unsupported("it overwrites a tensor that the launch also uses")

    def _is_counter(self, kernel: Any) -> bool:
        """Whether it only updates a number, such as a cache's length, that nothing waits for."""
        if not schedule.is_loop(kernel) or kernel.group[1] != (1, 1):
            return False
        reads = (name for node in kernel.get_nodes() for name in schedule.loaded_names(node))
        from_inputs = {*map(self._schedule.producer, reads)} <= {None, kernel}
        return from_inputs and not self._schedule.users(kernel)

    def _share_a_launch(self, kernels: Sequence[Any]) -> None:
        runtime = self._fuser.runtime(kernels[0].get_device()) if kernels else None
        for start in range(0, len(kernels) - 1, _MOST_SIDE_BY_SIDE) if runtime else ():
            chosen: list[Any] = []
            for kernel in kernels[start : start + _MOST_SIDE_BY_SIDE]:
                if all(self._schedule.are_apart(kernel, each) for each in chosen):
                    chosen.append(kernel)
            if len(chosen) < 2:
                continue
            with _noting_refusal(chosen[0], "shares no launch"):
                groups = [each.get_nodes() for each in chosen]
                programs = [trace(x, self._schedule.local_buffers(x), {}) for x in groups]
                generated = side_by_side(programs, runtime.target)  # type: ignore[union-attr]
                generated = dataclasses.replace(generated, source=generated.named(_SHARED))
                self._fuser.try_build(generated.source, chosen[0].get_device())
                self._schedule.join(chosen, at=chosen[-1]).generated = generated


def _is_small_user(user: Any, kernel: Any, result: str) -> bool:
    """Whether it is a kernel of loops over a part of a template's result, as a head's norm is."""
    is_loop = schedule.is_loop(user) and user.get_device() == kernel.get_device()
    if not is_loop or hasattr(user, "generated"):
        return False
    (rows, length), count = user.group[1], kernel.get_template_node().get_numel()
    is_small = (rows * length).is_Integer and 0 < rows * length <= count
    return bool(is_small) and result in user.used_buffer_names()


def _loaded(program: Program) -> Iterator[str]:
    return (value.detail.name for value in program.values if value.op is Op.LOAD)


@contextlib.contextmanager
def _noting_refusal(kernel: Any, what: str) -> Iterator[None]:
    try:
        yield
    except Unsupported as refusal:
        log.info("%s %s: %s", kernel.get_name(), what, refusal)
