"""Start building a graph's HIP templates, so that the scheduler does not wait for each in turn."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Sequence
from typing import Any

from inductor_rocm.codegen.fuser.fuser import Fuser
from inductor_rocm.codegen.fuser.ir import Unsupported
from inductor_rocm.codegen.inductor.templates import is_hip_template, render
from inductor_rocm.compat.schedule import Schedule


def with_epilogues(kernels: Schedule, fuser: Fuser) -> None:
    """Inductor will ask whether each template can take its users, and only a build can tell."""
    for kernel in filter(is_hip_template, kernels.kernels):
        is_open = getattr(kernel.get_template_node(), "takes_epilogue", True)
        for user in kernels.users(kernel) if is_open else ():
            if kernels.follows_each_element(kernel, user):
                _start([*kernel.get_nodes(), *user.get_nodes()], kernels, fuser)


def as_they_stand(kernels: Schedule, fuser: Fuser, but: Container[Any]) -> None:
    for kernel in filter(is_hip_template, kernels.kernels):
        if kernel not in but:
            _start(kernel.get_nodes(), kernels, fuser)


def _start(nodes: Sequence[Any], kernels: Schedule, fuser: Fuser) -> None:
    with contextlib.suppress(Unsupported):
        source, _ = render(nodes, kernels.local_buffers(nodes))
        fuser.start_build(source, nodes[0].get_device())
