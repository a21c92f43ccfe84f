"""Our say in Inductor's fusion decisions."""

from __future__ import annotations

from typing import Any

from torch._inductor.codegen.simd import SIMDScheduling
from torch._inductor.utils import sympy_product
from torch._inductor.virtualized import V, _choices


class Choices:
    """Stands in front of whichever handler is active, so that a user's own keeps working."""

    def __init__(self) -> None:
        self._inner = _choices._get_handler()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def can_fuse(self, scheduler: Any, first: Any, second: Any, shared_data_score: int) -> bool:
        template = next((node for node in first.get_nodes() if node.is_template()), None)
        if template is None:
            return self._inner.can_fuse(scheduler, first, second, shared_data_score)
        # torch 2.11 sees no shared data where the consumer has reshaped the product, as after every
        # linear layer on a batch of sequences. Its later check of the indices sees through that.
        if first.get_buffer_names() & second.used_buffer_names():
            shared_data_score = max(shared_data_score, 1)
        if not self._inner.can_fuse(scheduler, first, second, shared_data_score):
            return False
        # A template's index width is settled before fusion, from its own operands. An epilogue
        # that reaches past 2^31 elements, as a store into a huge `cat` does, would overflow it.
        return _fits_int32(second) or not _fits_int32(template)


def _fits_int32(node: Any) -> bool:
    buffers = filter(None, map(V.graph.try_get_buffer, node.used_buffer_names()))
    sized = [buffer for buffer in buffers if buffer.has_tensor_output()]
    return all(
        SIMDScheduling.can_use_32bit_indexing(sympy_product(buffer.get_size()), [buffer])
        for buffer in sized
    )
