"""Read back what Inductor made of a graph."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.codegen.wrapper import ReuseLine
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.scheduler import ExternKernelSchedulerNode, NopKernelSchedulerNode
from torch._inductor.utils import should_fallback_by_default
from torch._inductor.virtualized import V
from torch.multiprocessing.reductions import StorageWeakRef

from inductor_rocm.compat.graphs import left_reason
from inductor_rocm.compat.ir import hint
from inductor_rocm.compat.virtual import BuiltKernel

_BY_DEFAULT = "mode='lite', or Inductor's fallback_by_default, leaves ops to ATen"
_LAUNCH = re.compile(r"^ +\w+\.run\(", re.MULTILINE)  # in a generated module


@dataclass(frozen=True)
class TritonKernel:
    name: str
    template: str | None  # ours; None for a kernel that Inductor generated
    config: Mapping[str, Any]
    source: str
    binary: Any  # Triton's compiled kernel


@dataclass(frozen=True)
class Lifetime:
    """One allocation, with its views and all that is later written over it."""

    nbytes: int
    first: int  # the step that writes it
    last: int  # the last that reads it; past the graph's steps if it is returned
    storage: StorageWeakRef | None = None  # of an input, as it was traced


@dataclass(frozen=True)
class Step:
    """One kernel or call of a graph."""

    inputs: frozenset[int]  # the places of the graph's inputs that it uses
    kernel_launches: int
    library_calls: Sequence[tuple[str, str | None]]


@dataclass(frozen=True)
class CompiledGraph:
    is_backward: bool
    library_calls: Sequence[tuple[str, str | None]]  # each op, and our lowering's reason if any
    kernel_launches: int  # those of a loop's body count once, and so do each branch's
    buffers: Sequence[Lifetime]  # those that it allocates, and the inputs that it frees
    schedule: Sequence[Step]
    input_storages: frozenset[StorageWeakRef]  # as they were traced
    namespace: Mapping[str, Any]  # of the generated module
    fallbacks: Mapping[str, str]  # for each Triton kernel that the HIP fuser refused, the reason
    notes: Sequence[str]
    launched: Sequence[Any]  # the task and the config of each template that it was given

    @property
    def steps(self) -> int:
        return len(self.schedule)

    def triton_kernels(self) -> list[TritonKernel]:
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
    types = autotuner.triton_meta["signature"]  # the text of a kernel does not have them
    arguments = [f"{argument}: {kind}" for argument, kind in types.items() if kind != "constexpr"]
    return TritonKernel(
        name=name,
        template=template_name(autotuner),
        config={
            **{key.lower(): value for key, value in knobs.items() if type(value) is int},
            "num_warps": config.num_warps,
            "num_stages": config.num_stages,
        },
        source=f"# {', '.join(arguments)}\n{autotuner.fn.src}",
        binary=result.kernel,
    )


def describe(graphs: Sequence[Any], notes: Sequence[str], launched: Sequence[Any]) -> CompiledGraph:
    """`graphs` are the lowered graph, and then the bodies of any branches and loops."""
    graph = graphs[0]
    backends = [each for body in graphs for each in body.scheduler.backends.values()]
    with V.set_graph_handler(graph):
        buffers = _lifetimes(graph)
    return CompiledGraph(
        is_backward=graph.is_backward,
        library_calls=[call for body in graphs for call in library_calls(body)],
        kernel_launches=len(_LAUNCH.findall(Path(graph.cache_path).read_text("utf-8"))),
        buffers=buffers,
        schedule=_schedule(graph),
        input_storages=frozenset(map(StorageWeakRef, _input_storages(graph).values())),
        namespace=sys.modules[f"torch._inductor.runtime.compile_tasks.{graph.cache_key}"].__dict__,
        fallbacks={
            k: why for each in backends for k, why in getattr(each, "fallbacks", {}).items()
        },
        notes=tuple(notes),
        launched=tuple(launched),
    )


def _schedule(graph: Any) -> list[Step]:
    places = {name: place for place, name in enumerate(graph.graph_input_names)}
    return [
        Step(
            frozenset(places[name] for name in fused.used_buffer_names() if name in places),
            int(not isinstance(fused, ExternKernelSchedulerNode | NopKernelSchedulerNode)),
            list(_calls_of(fused)),
        )
        for fused in graph.scheduler.nodes
    ]


def _input_storages(graph: Any) -> dict[str, torch.UntypedStorage]:
    values = {n.name: n.meta.get("val") for n in graph.module.graph.find_nodes(op="placeholder")}
    return {
        name: value.untyped_storage()
        for name, value in values.items()
        if isinstance(value, torch.Tensor) and value.layout is torch.strided
    }


def _lifetimes(graph: Any) -> list[Lifetime]:
    """Follow each buffer from the kernel that writes it to the last that reads it or a view of it.

    Inductor's own estimate counts buffers that fusion has removed.
    """
    scheduler, overwritten = graph.scheduler, graph.wrapper_code.reuses
    owners: dict[str, set[str]] = {}
    saved: dict[torch.UntypedStorage, str] = {}  # a backward graph frees what was saved for it
    for name, storage in _input_storages(graph).items() if graph.is_backward else ():
        owners[name] = {saved.setdefault(storage, name)}
    for name, buffer in scheduler.name_to_buf.items():
        bases = [*buffer.get_aliases(), *buffer.get_mutations()]
        if name in overwritten and name not in graph.removed_buffers:
            bases.append(overwritten[name])
        owners[name] = {o for base in bases for o in owners.get(base, {base})} if bases else {name}

    steps = scheduler.nodes
    needs = [*(node.used_buffer_names() for node in steps), graph.get_output_names()]
    last_use = {
        owner: step
        for step, names in enumerate(needs)
        for name in names
        for owner in owners.get(name, ())
    }
    first_use: dict[str, int] = {}
    for step, node in enumerate(steps):
        for name in set(node.get_buffer_names()) - graph.removed_buffers:
            for owner in owners[name] & scheduler.name_to_buf.keys():
                first_use.setdefault(owner, step)
    # Inductor holds on to a buffer that it has finished with, if a later one can take its memory.
    reuses = (line for line in graph.wrapper_code.lines if isinstance(line, ReuseLine))
    idle = [
        Lifetime(_bytes(line.node), last_use[old] + 1, first_use[new] - 1)
        for line in reuses
        if (new := line.reused_as.get_name()) in first_use
        for old in owners.get(line.node.get_name(), ())
        if last_use.get(old, len(steps)) + 1 < first_use[new]
    ]
    return (
        idle
        + [
            Lifetime(
                _bytes(scheduler.name_to_buf[name].node), step, max(last_use.get(name, 0), step)
            )
            for name, step in first_use.items()
        ]
        + [
            Lifetime(hint(storage.nbytes()), 0, last_use.get(name, 0), StorageWeakRef(storage))
            for storage, name in saved.items()
            if not name.startswith("primals")
        ]
    )


def _bytes(buffer: Any) -> int:
    if not isinstance(buffer, ir.IRNode) or not buffer.has_tensor_output():
        return 0
    return hint(buffer.get_layout().storage_size()) * buffer.get_dtype().itemsize


def library_calls(graph: Any) -> Iterator[tuple[str, str | None]]:
    for fused in graph.scheduler.nodes:
        yield from _calls_of(fused)


def _calls_of(fused: Any) -> Iterator[tuple[str, str | None]]:
    for call in (node.node for node in fused.get_nodes()):
        if not isinstance(call, ir.ExternKernel) or getattr(call.op_overload, "is_view", False):
            continue  # a view launches nothing
        op = getattr(call.op_overload, "overloadpacket", None) or call.python_kernel_name
        if op is not None:  # branches, asserts and users' kernels are external too, but unnamed
            yield str(op), _reason(call.fx_node)


def _reason(node: torch.fx.Node) -> str | None:
    if reason := left_reason(node):
        return reason
    is_aten = getattr(node.target, "namespace", None) in ("aten", "prims")
    return _BY_DEFAULT if is_aten and should_fallback_by_default(node) else None
