"""A sum of matmuls in fp32, as for a weight's gradient. Each is added to the last in place."""

from __future__ import annotations

import functools
from dataclasses import replace

import torch
from torch import Tensor

from inductor_rocm.compat import ir
from inductor_rocm.compat.hooks import define
from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.ops.gemm.matmul import Matmul
from inductor_rocm.ops.gemm.task import GemmTask
from inductor_rocm.ops.launching import launch
from inductor_rocm.tuning.selection import LibraryChoice, Selector
from inductor_rocm.tuning.vendor import call


def _add_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    product = a.float() @ b.float()
    return product if total is None else total + product


def _empty(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1], dtype=torch.float32)


add_product = define("add_product", _add_product, _empty)


@torch.library.custom_op("inductor_rocm::addmm_", mutates_args=["total"])
def _by_library(total: Tensor, a: Tensor, b: Tensor, beta: float, library: str | None) -> None:
    if a.dtype != total.dtype:
        torch.addmm(total, a, b, total.dtype, beta=beta, out=total)
    elif library is None:
        total.addmm_(a, b, beta=beta)
    else:
        call.routed_matmul(a, b, total, library=library, out=total, beta=beta)


def read(total: ir.Node | None, a: ir.Node, b: ir.Node) -> Matmul:
    """All the terms are tuned as one problem, which needs the memory of only one sum."""
    return Matmul(a, b, torch.float32)


def lower(
    selector: Selector,
    task: GemmTask,
    choice: GemmConfig | LibraryChoice,
    matmul: Matmul,
    total: ir.Node | None,
) -> ir.Node:
    """`choice` is for `task`, which leaves `total` out."""
    if total is not None and not _is_last_use(ir.current_fx_node()):
        total = ir.contiguous(ir.copy(total))
    if isinstance(choice, LibraryChoice):
        beta = float(total is not None)
        total = total or ir.empty(matmul.size, torch.float32, task.runtime.device)
        op, operands = torch.ops.inductor_rocm.addmm_.default, (total, matmul.a, matmul.b)
        in_place = functools.partial(ir.call_in_place, op, *operands, beta, choice.library)
        ir.library_call(in_place, choice.reason)
        return total
    so_far = total or ir.placeholder(matmul.size, torch.float32, task.runtime.device)
    with_total = replace(matmul, bias=so_far).in_memory()
    adding = task.about(with_total.problem())
    config = selector.refitted(task, choice, adding)  # for the first term too, which is checked
    if total is None:
        return launch(selector, task, config, matmul.tensors())["out"]
    added = launch(selector, adding, config, with_total.tensors(), repeats=True)
    return ir.overwritten(total, added["out"])


def _is_last_use(node: torch.fx.Node) -> bool:
    total = node.all_input_nodes[0]
    others = (user for user in total.users if user is not node)
    is_read = all(user < node and not getattr(user.target, "is_view", False) for user in others)
    return total.target is add_product and is_read
