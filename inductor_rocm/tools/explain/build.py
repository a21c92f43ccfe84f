"""From compiled graphs to a report."""

from __future__ import annotations

import re
from collections.abc import Sequence

from inductor_rocm.compat import triton_build
from inductor_rocm.compat.compiled import CompiledGraph, TritonKernel
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.ops.registry import OPS
from inductor_rocm.runtime.hip.kernel import HipKernel
from inductor_rocm.tools.explain.memory import peak_bytes
from inductor_rocm.tools.explain.model import KernelReport, LibraryCall, Report

_EAGER = "Dynamo leaves it outside every graph, so it runs eagerly"


def build_report(
    target: Target,
    graphs: Sequence[CompiledGraph],
    resident_bytes: int,
    eager_ops: Sequence[str] = (),
) -> Report:
    """`graphs` are in the order of the forward pass, each as often as it runs."""
    distinct = list({id(graph): graph for graph in graphs}.values())
    calls = [
        LibraryCall(op=op, reason=reason or _usual_reason(op))
        for graph in graphs
        for op, reason in graph.library_calls
    ] + [LibraryCall(op=op, reason=_EAGER) for op in eager_ops]
    return Report(
        arch=target.arch,
        product=target.product,
        kernels=[kernel for graph in distinct for kernel in measure_kernels(graph, target.chip)],
        library_calls=calls,
        launches=sum(graph.kernel_launches for graph in graphs) + len(calls),
        peak_bytes=resident_bytes + peak_bytes(graphs),
        memory_bytes=target.memory_bytes,
        notes=list(dict.fromkeys(note for graph in graphs for note in graph.notes)),
    )


def measure_kernels(graph: CompiledGraph, chip: Chip) -> list[KernelReport]:
    """In the order of the generated module."""
    triton = {kernel.name: kernel for kernel in graph.triton_kernels()}
    return [
        _measure_triton(triton[name], chip, graph.fallbacks.get(name))
        if name in triton
        else _measure_hip(name, value, chip)
        for name, value in graph.namespace.items()
        if name in triton or isinstance(value, HipKernel)
    ]


def _usual_reason(op: str) -> str:
    if not op.startswith(("aten.", "prims.")):
        return "it is not an ATen op, so it runs its own implementation"
    reasons = {word: why for each in OPS for word, why in each.left_to_aten.items()}
    reasons["randint"] = "it draws the seeds for the graph's random numbers"
    matches = (why for word, why in reasons.items() if re.search(rf"[._]{word}(_|$)", op))
    return next(matches, "Inductor generates no code for it")


def _measure_hip(name: str, kernel: HipKernel, chip: Chip) -> KernelReport:
    source, binary = kernel.source, kernel.binary
    lds_bytes = binary.lds_bytes + source.dynamic_lds_bytes
    num_warps = -(-source.threads // chip.wave_size)
    return KernelReport(
        name=name,
        language="hip",
        template=source.template,
        config={"num_warps": num_warps, "num_stages": 1, **source.config},
        vgprs=binary.vgprs,
        spills=binary.spills,
        lds_bytes=lds_bytes,
        waves_per_simd=chip.waves_per_simd(
            vgprs=binary.vgprs, lds_bytes=lds_bytes, num_warps=num_warps
        ),
        source=source.standalone,
        assembly=binary.assembly,
    )


def _measure_triton(kernel: TritonKernel, chip: Chip, fallback_reason: str | None) -> KernelReport:
    used, num_warps = triton_build.resources(kernel.binary), kernel.config["num_warps"]
    assert used.vgprs is not None  # on NVIDIA, the kernel has been loaded by now
    assert used.spills is not None
    return KernelReport(
        name=kernel.name,
        language="triton",
        template=kernel.template,
        config=kernel.config,
        vgprs=used.vgprs,
        spills=used.spills,
        lds_bytes=used.lds_bytes,
        waves_per_simd=chip.waves_per_simd(
            vgprs=used.vgprs, lds_bytes=used.lds_bytes, num_warps=num_warps
        ),
        source=kernel.source,
        assembly=kernel.binary.asm["amdgcn" if chip.backend == "hip" else "ptx"],
        fallback_reason=fallback_reason,
    )
