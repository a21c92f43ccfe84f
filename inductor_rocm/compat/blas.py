"""Put a call to a named BLAS library into a graph."""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V

from inductor_rocm.compat.ir import Node

aten = torch.ops.aten

# By the operands' rank and whether there is a bias. Inductor's estimates and our report read it.
_OPS = {
    (2, False): aten.mm.out,
    (2, True): aten.addmm.out,
    (3, False): aten.bmm.out,
    (3, True): aten.baddbmm.out,
}


class _RoutedMatmul(ir.ExternKernelOut):
    function: Any

    def codegen(self, wrapper: Any) -> None:
        # The module imports what it calls, so it runs wherever Inductor's cache brings it back.
        wrapper.add_import_once(f"from {self.function.__module__} import {self.function.__name__}")
        super().codegen(wrapper)


def in_backward_graph() -> bool:
    """Whether the graph that is being lowered computes gradients."""
    return V.graph.is_backward


def routed_call(
    function: Any,
    library: str,
    a: Node,
    b: Node,
    bias: Node | None,
    alpha: float,
    beta: float,
    **keywords: object,
) -> Node:
    """Have `function` compute `alpha * a @ b + beta * bias`, with all three in memory and full."""
    size = [*a.get_size()[:-1], b.get_size()[-1]]
    factors = {name: value for name, value in (("alpha", alpha), ("beta", beta)) if value != 1}
    call = _RoutedMatmul(
        layout=ir.FixedLayout(a.get_device(), a.get_dtype(), size),
        inputs=[a, b] if bias is None else [a, b, bias],
        kwargs={"library": library, **factors, **keywords},
        python_kernel_name=function.__name__,
        op_overload=_OPS[len(size), bias is not None],
    )
    call.function = function
    return ir.TensorBox.create(call)
