"""Read back what Inductor made of a graph."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch._inductor import ir, memory
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from inductor_rocm.compat.ir import library_reason
from inductor_rocm.compat.virtual import BuiltKernel


@dataclass(frozen=True)
class TritonKernel:
    name: str
    template: str | None  # ours; None for a kernel that Inductor generated
    config: Mapping[str, Any]
    source: str
    binary: Any  # Triton's compiled kernel


@dataclass(frozen=True)
class CompiledGraph:
    is_backward: bool
    library_calls: Sequence[tuple[str, str | None]]  # each op, and our lowering's reason if any
    peak_bytes: int  # of the buffers that it allocates, and of the inputs that it frees
    output_bytes: int
    namespace: Mapping[str, Any]  # of the generated module

    def kernels(self) -> list[TritonKernel]:
        """On a GPU, ask after the first run, when each kernel has settled on one config."""
        found = []
        for name, value in self.namespace.items():
            if isinstance(built := getattr(value, "built", None), BuiltKernel):
                found.append(_kernel(name, built.autotuner, built.result))
            elif isinstance(value, CachingAutotuner):
                chosen = value.launchers[0].config
                result = next(r for r in value.compile_results if r.config == chosen)
                found.append(_kernel(name, value, result))
        return found


def template_name(autotuner: Any) -> str | None:
    name = autotuner.inductor_meta.get("config_args", {}).get("TEMPLATE")
    return name and ast.literal_eval(name)


def _kernel(name: str, autotuner: Any, result: Any) -> TritonKernel:
    config = result.config
    knobs = {**autotuner.inductor_meta.get("config_args", {}), **config.kwargs}
    return TritonKernel(
        name=name,
        template=template_name(autotuner),
        config={
            **{key.lower(): value for key, value in knobs.items() if type(value) is int},
            "num_warps": config.num_warps,
            "num_stages": config.num_stages,
        },
        source=autotuner.fn.src,
        binary=result.kernel,
    )


def describe(graphs: Sequence[Any]) -> CompiledGraph:
    """`graphs` are the lowered bodies of any branches and loops, and then the graph itself."""
    graph = graphs[-1]
    scheduler = graph.scheduler
    with V.set_graph_handler(graph):
        outputs = OrderedSet(graph.get_output_names())
        _, freeable = memory.prepare_planning_info(
            scheduler.nodes,
            scheduler.name_to_buf,
            scheduler.name_to_fused_node,
            OrderedSet(graph.graph_inputs),
            outputs,
        )
        for name in graph.removed_buffers & scheduler.name_to_buf.keys():  # fused away
            sizes = scheduler.name_to_buf[name].mpi_buffer
            sizes.size_alloc = sizes.size_free = 0
        peak, _ = memory.estimate_peak_memory(scheduler.nodes, freeable, outputs)
    buffers = [scheduler.name_to_buf[name] for name in outputs if name in scheduler.name_to_buf]
    return CompiledGraph(
        is_backward=graph.is_backward,
        library_calls=[call for body in graphs for call in _library_calls(body)],
        peak_bytes=int(peak),
        output_bytes=int(sum(buffer.mpi_buffer.size_free for buffer in buffers)),
        namespace=sys.modules[f"torch._inductor.runtime.compile_tasks.{graph.cache_key}"].__dict__,
    )


def _library_calls(graph: Any) -> Iterator[tuple[str, str | None]]:
    for fused in graph.scheduler.nodes:
        for call in (node.node for node in fused.get_nodes()):
            if not isinstance(call, ir.ExternKernel):
                continue
            op = getattr(call.op_overload, "overloadpacket", None) or call.python_kernel_name
            if op is not None:  # branches, asserts and users' kernels are external too, but unnamed
                yield str(op), library_reason(call.fx_node)
