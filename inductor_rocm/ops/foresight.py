"""Tell the tuner early what a graph will ask of it, so that its waits pass while Inductor works."""

from __future__ import annotations

import collections
import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from inductor_rocm.compat import graphs, joint_graph
from inductor_rocm.compat.rehearsal import rehearsing
from inductor_rocm.ops.op import Op
from inductor_rocm.runtime.base import Runtime
from inductor_rocm.tuning.dtypes import FLOATS, NAMES
from inductor_rocm.tuning.selection import Selector

log = logging.getLogger(__name__)


def start_probe(module: GraphModule, ops: Sequence[Op], selector: Selector) -> None:
    """Probe the libraries for the commonest dtype among the calls in Dynamo's graph."""
    needs = collections.defaultdict(list)
    for node in graphs.all_nodes(module):
        value = graphs.traced_value(node)
        is_float = torch.is_tensor(value) and NAMES.get(value.dtype) in FLOATS
        if is_float and node.op.startswith("call") and (runtime := selector.runtime(value.device)):
            for need in filter(None, (op.library_need(node, runtime) for op in ops)):
                needs[runtime, need.dtype].append(need.routes)
    if needs:
        (runtime, dtype), routes = max(needs.items(), key=lambda each: len(each[1]))
        selector.tuner.start_probe(runtime, dtype, sorted(set[str]().union(*routes)))


def starting_builds(
    ops: Sequence[Op], selector: Selector, runtimes: Sequence[Runtime], options: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the option that starts the builds from the joint graph, for both of its halves."""

    def start(graph: Graph) -> None:
        try:
            with rehearsing(graph) as module:
                for runtime, op in itertools.product(filter(selector.is_timed, runtimes), ops):
                    problems = dict.fromkeys(op.upcoming(module, selector, runtime))
                    selector.tuner.foresee(selector.task(each, runtime) for each in problems)
        except Exception:  # Inductor has yet to normalise this graph, and only time is at stake
            log.info("the graph's problems could not be foreseen", exc_info=True)

    return joint_graph.running(start, (), options)
