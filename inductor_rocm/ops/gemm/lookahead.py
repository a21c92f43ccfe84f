"""Read the matmuls that come later in the graph than the one being lowered."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from inductor_rocm.compat import ir
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.ops.gemm.matmul import Matmul
from inductor_rocm.ops.gemm.readers import READERS


def read(
    node: torch.fx.Node, chip: Chip, value: Callable[[torch.fx.Node], ir.Node] = ir.as_traced
) -> Matmul | None:
    """Return `node`'s matmul, if the template would compute it. `value` gives each operand."""
    if node.target not in READERS:
        return None
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value)
    matmul = READERS[node.target](*args, **kwargs)
    if isinstance(matmul, str):
        return None
    return None if matmul.beyond_template(chip) or matmul.multiplies_nothing else matmul


def later_matmuls(device: torch.device, chip: Chip) -> Iterator[tuple[torch.fx.Node, Matmul]]:
    """Describe them by their traced strides. Inductor sometimes lays a buffer out differently."""
    for node in ir.later_fx_nodes(ir.current_fx_node()):
        if (matmul := read(node, chip)) and matmul.a.get_device() == device:
            yield node, matmul
