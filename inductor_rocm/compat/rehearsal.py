"""Let a lowering's helpers read a graph well before Inductor lowers it."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator

import torch
from torch._guards import detect_fake_mode
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule

from inductor_rocm.compat import ir


@contextlib.contextmanager
def rehearsing(graph: Graph) -> Iterator[None]:
    """In this block a copy of the graph is being lowered, and has got as far as its inputs."""
    module = GraphModule(graph.owning_module or {}, copy.deepcopy(graph))
    inputs = module.graph.find_nodes(op="placeholder")
    mode = detect_fake_mode([node.meta.get("val") for node in inputs])
    lowering = GraphLowering(module, shape_env=mode.shape_env if mode else None, layout_opt=False)
    for node in inputs:
        if torch.is_tensor(node.meta.get("val")):
            lowering.graph_inputs[node.target] = lowering.env[node] = ir.as_traced(node)
    start = next(iter(module.graph.nodes))
    with V.set_graph_handler(lowering), lowering.set_current_node(start):
        yield
