"""Our say in Inductor's fusion decisions."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, cast

from torch._inductor import ir
from torch._inductor.virtualized import V, _choices

from inductor_rocm.compat.fusion import TrialKernel
from inductor_rocm.compat.triton_templates import are_small, computes_with_sizes

# Given a template as it stands, and as it would be with one more epilogue.
FusionJudge = Callable[[TrialKernel, TrialKernel], bool]


@contextlib.contextmanager
def judging_fusions(may_fuse: FusionJudge) -> Iterator[None]:
    with V.set_choices_handler(cast(Any, _Choices(may_fuse))):
        yield


def _is_triton_template(node: Any) -> bool:
    return isinstance(node.get_template_node(), ir.TritonTemplateBuffer)


class _Choices:
    """Stands in front of whichever handler is active, so that a user's own keeps working."""

    def __init__(self, may_fuse: FusionJudge) -> None:
        self._may_fuse = may_fuse
        self._verdicts: dict[tuple[str, str], bool] = {}
        self._inner = _choices._get_handler()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def can_fuse(self, scheduler: Any, first: Any, second: Any, shared_data_score: int) -> bool:
        template = next((node for node in first.get_nodes() if node.is_template()), None)
        if template is None:
            return self._inner.can_fuse(scheduler, first, second, shared_data_score)
        # Joined to one member of a `foreach` op, it would have the others taken for its epilogue.
        if not getattr(template.node, "takes_epilogue", True) or second.is_foreach():
            return False
        # Other workgroups write the template's further outputs, so no epilogue can read those.
        further = {output.get_name() for output in template.node.get_outputs()[1:]}
        if further & second.used_buffer_names():
            return False
        # torch 2.11 sees no shared data where the consumer has reshaped the product, as after every
        # linear layer on a batch of sequences. Its later check of the indices sees through that.
        if first.get_buffer_names() & second.used_buffer_names():
            shared_data_score = max(shared_data_score, 1)
        if not self._inner.can_fuse(scheduler, first, second, shared_data_score):
            return False
        # A template's index width is settled before fusion, from its own operands. An epilogue
        # that reaches past 2^31 elements, as a store into a huge `cat` does, would overflow it.
        if not _is_triton_template(first) or not are_small(template.used_buffer_names()):
            return True
        accesses = (each.read_writes for each in second.get_nodes())
        return are_small(second.used_buffer_names()) and not any(map(computes_with_sizes, accesses))

    def can_fuse_vertical(self, scheduler: Any, first: Any, second: Any, score: int) -> bool:
        """Inductor asks this once the indices are known to match, and may ask it again."""
        if not self._inner.can_fuse_vertical(scheduler, first, second, score):
            return False
        if not _is_triton_template(first):  # a HIP template's own scheduling judges it
            return True
        pair = first.get_name(), second.get_name()
        if pair not in self._verdicts:
            before = TrialKernel(scheduler, first.get_nodes())
            after = TrialKernel(scheduler, [*first.get_nodes(), *second.get_nodes()])
            is_possible = scheduler.get_backend(before.device).can_fuse_vertical(first, second)
            self._verdicts[pair] = is_possible and self._may_fuse(before, after)
        return self._verdicts[pair]
