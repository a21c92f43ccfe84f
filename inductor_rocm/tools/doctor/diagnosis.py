"""A machine's facts with their findings, as data and as text."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Iterator
from typing import Any

from inductor_rocm.support.tables import format_bytes, format_table
from inductor_rocm.tools.doctor import gpu_traps, software_traps
from inductor_rocm.tools.doctor.facts import Facts, Gpu
from inductor_rocm.tools.doctor.finding import Finding

_WIDTH = 100
# A cause comes before its effects.
_TRAPS = (
    software_traps.torch_itself,
    software_traps.torch_build,
    gpu_traps.access,
    gpu_traps.override,
    gpu_traps.unseen,
    software_traps.triton,
    software_traps.host_compiler,
    software_traps.settings,
    software_traps.misspelt_variables,
    software_traps.switch,
    gpu_traps.kernels,
    gpu_traps.atomics,
    gpu_traps.integrated_gpu,
    gpu_traps.unlisted_chip,
    gpu_traps.libraries,
    software_traps.emulation,
    software_traps.cache,
)


class Diagnosis:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        found = dict.fromkeys(finding for trap in _TRAPS for finding in trap(facts))
        self.findings: list[Finding] = sorted(found, key=lambda each: each.severity != "error")

    @property
    def ok(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        findings = list(map(dataclasses.asdict, self.findings))
        return {"ok": self.ok, "findings": findings, **dataclasses.asdict(self.facts)}

    def __str__(self) -> str:
        facts = self.facts
        sections = [_aligned(_software(facts)), _gpu_table(facts)]
        sections += [_aligned(_routes(gpu)) for gpu in facts.gpus if gpu.blas or gpu.attention]
        return "\n\n".join([*sections, self.advice() or "Nothing is wrong."])

    def advice(self) -> str:
        return "\n\n".join(
            _wrap(f"{each.severity} [{each.trap}]: {each.problem}", "")
            + "\n"
            + _wrap(f"Fix: {each.fix}", "  ")
            for each in self.findings
        )


def _wrap(text: str, indent: str) -> str:
    unbroken: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(text, _WIDTH, initial_indent=indent, subsequent_indent="  ", **unbroken)


def _aligned(rows: Iterator[tuple[str, str]]) -> str:
    return "\n".join(f"{label:<15}{text}" for label, text in rows)


def _software(facts: Facts) -> Iterator[tuple[str, str]]:
    host, torch, triton, cache = facts.host, facts.torch, facts.triton, facts.host.cache
    yield "inductor_rocm", host.package or "from a checkout"
    yield "Python", host.python
    yield "System", host.system + ", in a container" * facts.driver.in_container
    if facts.driver.version:
        yield "amdgpu", facts.driver.version
    build = f"HIP {torch.hip}" if torch.hip else f"CUDA {torch.cuda}" if torch.cuda else "the CPU"
    yield "torch", f"{torch.version}, for {build}" if torch.version else _absence(torch.fault)
    if torch.archs:
        yield "Its kernels", " ".join(torch.archs)
    source = f", from {' and '.join(host.tritons)}" * bool(host.tritons)
    yield "Triton", triton.version + source if triton.version else _absence(triton.fault)
    yield "C compiler", host.c_fault or str(host.c_compiler)
    yield "C++ compiler", host.cpp_compiler or "none"
    yield "Cache", f"{cache.directory}: {cache.entries} entries, {format_bytes(cache.bytes)}"
    for name, value in host.variables.items():
        yield "Variable", f"{name}={value}"


def _absence(fault: str) -> str:
    return "broken" if fault else "not installed"


def _gpu_table(facts: Facts) -> str:
    rows: list[list[object]] = []
    for gpu in facts.gpus:
        node = facts.node_of(gpu)
        is_disguised = node is not None and node.arch not in ("", gpu.arch)
        arch = f"{node.arch} as {gpu.arch}" if node and is_disguised else gpu.arch
        free = None if gpu.free_bytes is None else format_bytes(gpu.free_bytes)
        runs = ", ".join(name for name, fault in gpu.kernels.items() if not fault) or "nothing"
        name = gpu.name + " (integrated)" * gpu.integrated
        cus = node.cus if node else gpu.cus
        rows.append([gpu.index, name, arch, cus, format_bytes(gpu.memory_bytes), free, runs])
    seen = {gpu.pci for gpu in facts.gpus}
    for node in facts.driver.nodes:
        if node.pci not in seen:
            name, memory = f"node {node.number}, unseen by torch", format_bytes(node.memory_bytes)
            rows.append([None, name, node.arch or None, node.cus, memory, None, None])
    if not rows:
        return "No GPU is usable. CPU tensors with the option `arch` run on the emulator."
    return format_table(["GPU", "name", "arch", "CUs", "memory", "free", "runs"], rows)


def _routes(gpu: Gpu) -> Iterator[tuple[str, str]]:
    yield f"GPU {gpu.index}", f"what competes with our kernels on {gpu.arch}"
    for library in dict.fromkeys(route.library for route in gpu.blas):
        routes = [route for route in gpu.blas if route.library == library]
        working = ", ".join(route.dtype for route in routes if not route.fault)
        default = " (PyTorch's default)" * routes[0].preferred
        yield library, (working or f"unavailable: {routes[0].fault}") + default
    kernels = [f"{dtype}: {fused or 'none'}" for dtype, fused in gpu.attention.items()]
    if kernels:
        yield "Attention", ", ".join(kernels)
