"""The loss's part in a compile."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from inductor_rocm.compat import graphs, tape
from inductor_rocm.compat.hooks import Lowering
from inductor_rocm.compat.joint_graph import Circumstances
from inductor_rocm.ops.loss import custom_ops, returned
from inductor_rocm.ops.loss.opaque import spell_out
from inductor_rocm.ops.loss.rewrite import Rewrite, losses_in
from inductor_rocm.ops.op import Op
from inductor_rocm.tuning.selection import Selector


class Loss(Op):
    _returned: returned.Returned | None = None

    @contextlib.contextmanager
    def tracing(
        self, module: GraphModule, inputs: Sequence[Any], selector: Selector, *_: Any
    ) -> Iterator[None]:
        circumstances = Circumstances.of(inputs)
        spell_out(module, selector.runtime, circumstances)
        losses = losses_in(nodes := graphs.all_nodes(module))
        with contextlib.ExitStack() as scopes:
            if losses and tape.may_record(nodes):
                self._returned = returned.find(module, losses)
                if self._returned:
                    scopes.enter_context(returned.detached(module, self._returned))
                shared = tape.current()
                rewrite = Rewrite(shared, selector.runtime, circumstances, self.notes)
                scopes.enter_context(tape.recording(shared, rewrite))
            yield

    def wrapped(self, compiled: Any, module: GraphModule, backend: Callable[..., Any]) -> Any:
        found = self._returned
        return returned.reattaching(compiled, module, found, backend) if found else compiled

    def lowerings(self, selector: Selector) -> Mapping[Any, Lowering]:
        return custom_ops.LOWERINGS
