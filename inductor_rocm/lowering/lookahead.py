"""Read the products that come later in the graph than the one being lowered."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from inductor_rocm.compat import ir
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.lowering.product import READERS, Product
from inductor_rocm.lowering.weights import with_int8_weights


def read(
    node: torch.fx.Node, chip: Chip, value: Callable[[torch.fx.Node], ir.Node] = ir.as_traced
) -> Product | None:
    """Return `node`'s product, if the template would compute it. `value` gives each operand."""
    if node.target not in READERS:
        return None
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value)
    product = READERS[node.target](*args, **kwargs)
    if isinstance(product, str):
        return None
    product = with_int8_weights(product, node)
    return None if product.beyond_template(chip) or product.multiplies_nothing else product


def later_products(device: torch.device, chip: Chip) -> Iterator[tuple[torch.fx.Node, Product]]:
    """Describe them by their traced strides. Inductor sometimes lays a buffer out differently."""
    for node in ir.later_fx_nodes(ir.current_fx_node()):
        if (product := read(node, chip)) and product.a.get_device() == device:
            yield node, product
