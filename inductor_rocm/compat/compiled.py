"""Read back what Inductor made of a graph."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch._inductor import ir
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.virtualized import V

from inductor_rocm.compat.graphs import left_reason
from inductor_rocm.compat.hip_scheduling import fallbacks
from inductor_rocm.compat.ir import hint, library_reason
from inductor_rocm.compat.virtual import BuiltKernel
from inductor_rocm.hip.kernel import Kernel


@dataclass(frozen=True)
class TritonKernel:
    name: str
    template: str | None  # ours; None for a kernel that Inductor generated
    config: Mapping[str, Any]
    source: str
    binary: Any  # Triton's compiled kernel


@dataclass(frozen=True)
class HipKernel:
    name: str
    built: Kernel


@dataclass(frozen=True)
class CompiledGraph:
    is_backward: bool
    library_calls: Sequence[tuple[str, str | None]]  # each op, and our lowering's reason if any
    peak_bytes: int  # of the buffers that it allocates, and of the inputs that it frees
    output_bytes: int
    namespace: Mapping[str, Any]  # of the generated module
    fallbacks: Mapping[str, str]  # for each Triton kernel that the HIP fuser refused, the reason
    notes: Sequence[str]

    def kernels(self) -> list[TritonKernel | HipKernel]:
        """On a GPU, ask after the first run, when each kernel has settled on one config."""
        found: list[TritonKernel | HipKernel] = []
        for name, value in self.namespace.items():
            if isinstance(value, Kernel):
                found.append(HipKernel(name, value))
            elif isinstance(built := getattr(value, "built", None), BuiltKernel):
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


def describe(graphs: Sequence[Any], notes: Sequence[str]) -> CompiledGraph:
    """`graphs` are the lowered bodies of any branches and loops, and then the graph itself."""
    graph = graphs[-1]
    with V.set_graph_handler(graph):
        peak_bytes, output_bytes = _memory(graph)
    return CompiledGraph(
        is_backward=graph.is_backward,
        library_calls=[call for body in graphs for call in library_calls(body)],
        peak_bytes=peak_bytes,
        output_bytes=output_bytes,
        namespace=sys.modules[f"torch._inductor.runtime.compile_tasks.{graph.cache_key}"].__dict__,
        fallbacks={name: why for body in graphs for name, why in fallbacks(body).items()},
        notes=tuple(notes),
    )


def _memory(graph: Any) -> tuple[int, int]:
    """Follow each buffer from the kernel that writes it to the last that reads it or a view of it.

    Return the peak, and what is left at the end. Inductor's own estimate counts buffers that fusion
    has removed.
    """
    scheduler = graph.scheduler
    live = {  # a backward graph frees the activations that were saved for it
        name: _bytes(value)
        for name, value in graph.graph_inputs.items()
        if graph.is_backward and not name.startswith("primals")
    }
    owners: dict[str, set[str]] = {name: {name} for name in live}
    for name, buffer in scheduler.name_to_buf.items():
        bases = [*buffer.get_aliases(), *buffer.get_mutations()]
        owners[name] = {o for base in bases for o in owners.get(base, {base})} if bases else {name}

    steps = scheduler.nodes
    needs = [*(node.used_buffer_names() for node in steps), graph.get_output_names()]
    last_use = {
        owner: step
        for step, names in enumerate(needs)
        for name in names
        for owner in owners.get(name, ())
    }
    peak = 0
    for step, node in enumerate(steps):
        for name in set(node.get_buffer_names()) - graph.removed_buffers:
            for owner in owners[name] & scheduler.name_to_buf.keys():
                live.setdefault(owner, _bytes(scheduler.name_to_buf[owner].node))
        peak = max(peak, sum(live.values()))
        live = {name: size for name, size in live.items() if last_use.get(name, 0) > step}
    return peak, sum(live.values())


def _bytes(buffer: Any) -> int:
    if not isinstance(buffer, ir.IRNode) or not buffer.has_tensor_output():
        return 0
    return hint(buffer.get_layout().storage_size()) * buffer.get_dtype().itemsize


def library_calls(graph: Any) -> Iterator[tuple[str, str | None]]:
    for fused in graph.scheduler.nodes:
        for call in (node.node for node in fused.get_nodes()):
            if not isinstance(call, ir.ExternKernel):
                continue
            op = getattr(call.op_overload, "overloadpacket", None) or call.python_kernel_name
            if op is not None:  # branches, asserts and users' kernels are external too, but unnamed
                yield str(op), library_reason(call.fx_node) or left_reason(call.fx_node)
