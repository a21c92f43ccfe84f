"""Put a call to a named BLAS library into a graph."""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor import ir

from inductor_rocm.compat.ir import Node

aten = torch.ops.aten

# By the operands' rank and whether there is a bias. Inductor's estimates and our report read it.
_OPS = {
    (2, False): aten.mm.out,
    (2, True): aten.addmm.out,
    (3, False): aten.bmm.out,
    (3, True): aten.baddbmm.out,
}


class _RoutedProduct(ir.ExternKernelOut):
    def codegen(self, wrapper: Any) -> None:
        # The module imports what it calls, so it runs wherever Inductor's cache brings it back.
        wrapper.add_import_once("from inductor_rocm.blas.call import routed_product")
        super().codegen(wrapper)


def routed_call(
    library: str, a: Node, b: Node, bias: Node | None, alpha: float, beta: float
) -> Node:
    """`alpha * a @ b + beta * bias`. All are in memory, and `bias` has the output's size."""
    size = [*a.get_size()[:-1], b.get_size()[-1]]
    factors = {name: value for name, value in (("alpha", alpha), ("beta", beta)) if value != 1}
    call = _RoutedProduct(
        layout=ir.FixedLayout(a.get_device(), a.get_dtype(), size),
        inputs=[a, b] if bias is None else [a, b, bias],
        kwargs={"library": library, **factors},
        python_kernel_name="routed_product",
        op_overload=_OPS[len(size), bias is not None],
    )
    return ir.TensorBox.create(call)
