"""Attention's part in a compile."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from inductor_rocm.compat import graphs, sdpa, tape
from inductor_rocm.compat.hooks import Lowering
from inductor_rocm.ops.attention import checks
from inductor_rocm.ops.attention.lowering import attention_lowerings
from inductor_rocm.ops.attention.modules import open_fast_paths
from inductor_rocm.ops.attention.postponed import Postponed
from inductor_rocm.ops.attention.routing import Router
from inductor_rocm.ops.check import Check
from inductor_rocm.ops.op import Op
from inductor_rocm.tuning.selection import Selector


class Attention(Op):
    left_to_aten = {"attention": "PyTorch's kernel was kept; the notes say why"}  # noqa: RUF012
    _postponed: Postponed  # once tracing has begun

    def switches(self) -> object:
        return sdpa.switches()

    @contextlib.contextmanager
    def tracing(
        self, module: GraphModule, inputs: Sequence[Any], selector: Selector, *_: Any
    ) -> Iterator[None]:
        self.notes += open_fast_paths(module)
        router = Router(self, selector, module)
        self._postponed = router.postponed
        with sdpa.overriding(router), contextlib.ExitStack() as scopes:
            if tape.may_have_attention(nodes := graphs.all_nodes(module)) and tape.may_record(
                nodes
            ):
                scopes.enter_context(tape.recording(router.tape, router.written_out))
            yield

    def prepare(self, module: GraphModule, selector: Selector) -> None:
        self._postponed.settle(module)

    def lowerings(self, selector: Selector) -> Mapping[Any, Lowering]:
        return attention_lowerings(selector)

    @staticmethod
    def checks() -> Mapping[str, Check]:
        return checks.CHECKS
