"""Let a lowering's helpers read a graph well before Inductor lowers it."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator

import torch
from torch._guards import detect_fake_mode
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule, map_arg

from inductor_rocm.compat import ir, joint_graph


@contextlib.contextmanager
def rehearsing(graph: Graph) -> Iterator[GraphModule]:
    """In this block a copy of the graph is being lowered, and has got as far as its inputs."""
    module = GraphModule(graph.owning_module or {}, copy.deepcopy(graph))
    inputs = module.graph.find_nodes(op="placeholder")
    mode = detect_fake_mode([node.meta.get("val") for node in inputs])
    lowering = GraphLowering(module, shape_env=mode.shape_env if mode else None, layout_opt=False)
    for node in inputs:
        if torch.is_tensor(node.meta.get("val")):
            lowering.graph_inputs[node.target] = lowering.env[node] = ir.as_traced(node)
    with mode or contextlib.nullcontext():
        _retrace_views(module.graph)
    start = next(iter(module.graph.nodes))
    with V.set_graph_handler(lowering), lowering.set_current_node(start):
        yield module


def _retrace_views(graph: Graph) -> None:
    """Where a pass of ours has put in an op, its views were traced from the op it replaced."""
    changed = {node for node in graph.nodes if "inductor_rocm" in str(node.target)}
    for node in filter(joint_graph.is_view, graph.nodes):
        if node.all_input_nodes[0] in changed:
            args, kwargs = map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
            node.meta["val"] = node.target(*args, **kwargs)
            changed.add(node)
