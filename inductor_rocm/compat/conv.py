"""What a convolution's lowering needs from Inductor, and PyTorch's switches for the library."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence

import sympy
import torch
from torch._inductor import config, constant_folding, ir
from torch._inductor.virtualized import V

from inductor_rocm.compat.ir import Expr, Node, in_memory
from inductor_rocm.support.environment import public_value

OPS = (torch.ops.aten.convolution.default, torch.ops.aten._convolution.default)
# They decide how hard MIOpen searches for a kernel, and whether it is given channels-last images.
_MIOPEN_VARIABLES = ("MIOPEN_FIND_MODE", "MIOPEN_FIND_ENFORCE", "PYTORCH_MIOPEN_SUGGEST_NHWC")


def fixed(numbers: Sequence[Expr]) -> list[int]:
    """Make the graph serve only the values that these were traced with."""
    return [V.graph.sizevars.guard_int(sympy.sympify(number)) for number in numbers]


def laid_out(node: Node, order: Sequence[int], *, copy: bool = False) -> Node:
    """Return `node` in memory, with its axes in this order from the outermost.

    One that has yet to be computed is simply written that way.
    """
    ranks = [len(order) - 1 - order.index(axis) for axis in range(len(order))]
    node = ir.ExternKernel.copy_input(node) if copy else node
    node.realize()
    return in_memory(ir.ExternKernel.require_stride_order(node, ranks))


def chains_channels_last() -> bool:
    """Whether Inductor keeps images channels-last from one 2-D convolution to the next."""
    convolutions = V.graph.current_node.graph.find_nodes(op="call_function", target=OPS[0])
    return V.graph.layout_opt and len(convolutions) > 1


def channels_last_patches() -> dict[str, bool]:
    """Ask for that. On ROCm it is off, for MIOpen's sake."""
    return {"layout_optimization": True, "force_layout_optimization": True}


def wants_pointwise_as_product() -> bool:
    return config.conv_1x1_as_mm


@contextlib.contextmanager
def never_folded() -> Iterator[None]:
    """With `freezing`, Inductor would have the library compute a convolution of constants."""
    spared = constant_folding._dont_constant_fold
    spared.extend(OPS)
    try:
        yield
    finally:
        for op in set(OPS).intersection(spared):
            spared.remove(op)


def library_may_round() -> bool:
    """Whether the library may compute fp32 as tf32. It may by default."""
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def library_switches() -> dict[str, str]:
    """PyTorch's settings that change which kernel the library runs."""
    cudnn = torch.backends.cudnn
    return {
        "conv_library": "own" if cudnn.enabled else "none",
        "conv_benchmark": str(cudnn.benchmark),
        "conv_deterministic": str(
            cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
        ),
        "conv_tf32": str(library_may_round()),
    } | {
        name: public_value(name, os.environ[name])
        for name in _MIOPEN_VARIABLES
        if name in os.environ
    }
