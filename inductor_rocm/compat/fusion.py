"""Build a template with an epilogue that Inductor has yet to decide on."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.codecache import PyCodeCache

from inductor_rocm.compat import ir, settings, triton_build
from inductor_rocm.compat.triton_templates import Tile


class TrialKernel:
    """The kernel that some scheduler nodes would make together. Each part is made on first use."""

    def __init__(self, scheduler: Any, nodes: Sequence[Any]) -> None:
        self._scheduler, self._nodes = scheduler, nodes
        self.device: torch.device = nodes[0].get_device()

    @functools.cached_property
    def source(self) -> str:
        return self._scheduler.generate_kernel_code_from_nodes(self._nodes, benchmark_kernel=False)

    @property
    def tile(self) -> Tile | None:
        """None if the template is one of Inductor's own."""
        return getattr(self._nodes[0].node, "tile", None)

    @property
    def loaded_bytes(self) -> float:
        """What its epilogues read from memory, for each element of the template's output."""
        template, *epilogues = self._nodes
        own = {name for node in self._nodes for name in node.get_buffer_names()}
        reads = {x for node in epilogues for x in node.read_writes.reads if x.name not in own}
        count = ir.hint(template.node.get_numel())
        return sum(each.numbytes_hint() for each in reads) / max(count, 1)

    def resources(self) -> triton_build.Resources:
        return template_resources(PyCodeCache.load(self.source).triton_)


def template_resources(autotuner: Any) -> triton_build.Resources:
    """Build a template's kernel, without loading it."""
    with config.patch(settings.dynamic_launcher()):  # the static one drops the assembly
        result = autotuner._precompile_config(autotuner.configs[0])
    return triton_build.resources(result.kernel)
