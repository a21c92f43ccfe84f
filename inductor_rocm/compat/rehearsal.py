"""Let a lowering's helpers read a graph well before Inductor lowers it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch._guards import detect_fake_mode
from torch._inductor.fx_passes import post_grad
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule, map_arg
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from inductor_rocm.compat import ir, joint_graph
from inductor_rocm.compat.compile import copy_of_graph

_CAST = torch.ops.prims.convert_element_type.default


@contextlib.contextmanager
def rehearsing(graph: Graph) -> Iterator[GraphModule]:
    """In this block a copy of the graph is being lowered, and has got as far as its inputs."""
    copy = Graph()
    copy.output(copy.graph_copy(graph, {}))
    module = _LazyGraphModule(graph.owning_module or {}, copy)  # which writes no code for itself
    for name, body in module.named_children():
        if isinstance(body, GraphModule):
            setattr(module, name, copy_of_graph(body))
    mode = detect_fake_mode([node.meta.get("val") for node in module.graph.nodes])
    assert mode is not None
    sizes = mode.shape_env or ShapeEnv()
    with sizes.suppress_guards(), sizes.ignore_fresh_unbacked_symbols():
        with mode:
            _retrace_views(module.graph)
            _shorten_casts(module.graph)
            post_grad.remove_noop_ops(module.graph)
        trains = any(map(joint_graph.is_given_gradient, module.graph.nodes))
        lowering = GraphLowering(module, shape_env=sizes, is_inference=not trains)
        for node in module.graph.find_nodes(op="placeholder"):
            if torch.is_tensor(node.meta.get("val")):
                lowering.graph_inputs[node.target] = lowering.env[node] = ir.as_traced(node)
        start = next(iter(module.graph.nodes))
        with V.set_graph_handler(lowering), lowering.set_current_node(start):
            yield module


def _retrace_views(graph: Graph) -> None:
    """Where a pass of ours has put in an op, its views were traced from the op it replaced."""
    changed = {node for node in graph.nodes if "inductor_rocm" in str(node.target)}
    for node in filter(joint_graph.is_view, graph.nodes):
        if node.all_input_nodes[0] in changed and not joint_graph.reads_a_size(node):
            args, kwargs = map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
            node.meta["val"] = node.target(*args, **kwargs)
            changed.add(node)


def _shorten_casts(graph: Graph) -> None:
    """Inductor will skip a widening that is narrowed again, as LoRA's input is under autocast."""
    for node in graph.find_nodes(op="call_function", target=_CAST):
        (first,) = node.all_input_nodes
        is_wide = first.meta["val"].dtype in (torch.float32, torch.float64)
        if first.target is _CAST and is_wide and node.meta["val"].itemsize == 2:
            node.replace_input_with(first, *first.all_input_nodes)
