"""What the backend, `explain` and `selftest` ask of an op."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from torch.fx import GraphModule, Node

from inductor_rocm.compat.hooks import Lowering
from inductor_rocm.ops.check import Check
from inductor_rocm.options import Options
from inductor_rocm.runtime.base import Runtime
from inductor_rocm.tuning.problem import Problem
from inductor_rocm.tuning.selection import Selector
from inductor_rocm.tuning.vendor.prober import Need


class Op:
    """An op's part in one compile. Most ops need only `lowerings`."""

    # For `explain`: why an ATen op with this word in its name is left to ATen.
    left_to_aten: ClassVar[Mapping[str, str]] = {}

    def __init__(self, options: Options) -> None:
        self.options = options
        self.notes: list[str] = []  # for the report
        self.is_provisional = False  # then Inductor does not cache the graph

    def inductor_options(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """The options of Inductor's that the op sets, for a graph with these inputs."""
        return {}

    def switches(self) -> object:
        """The settings of PyTorch's that the op obeys. A change of one compiles the graph again."""
        return None

    def tracing(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        selector: Selector,
        inductor_options: dict[str, Any],
    ) -> contextlib.AbstractContextManager[object]:
        """Change Dynamo's graph or the options in place. Return a scope for the compile's rest."""
        return contextlib.nullcontext()

    def library_need(self, node: Node, runtime: Runtime) -> Need | None:
        """What the probe will be asked for a call in Dynamo's graph, which gives a float tensor."""
        return None

    def upcoming(
        self, module: GraphModule, selector: Selector, runtime: Runtime
    ) -> Iterable[Problem]:
        """The problems that are likely to be tuned. `module` is a copy of the joint graph."""
        return ()

    def wrapped(self, compiled: Any, module: GraphModule, backend: Callable[..., Any]) -> Any:
        """Return what is called in place of the compiled graph. `backend` compiles further ones."""
        return compiled

    def prepare(self, module: GraphModule, selector: Selector) -> None:
        """Change a forward or a backward graph in place, before Inductor's own passes."""

    def lowerings(self, selector: Selector) -> Mapping[Any, Lowering]:
        """For one graph, a function for each op. It takes Inductor's lowering and the arguments."""
        raise NotImplementedError

    def review(self, library_calls: Sequence[str]) -> None:
        """Look at the names of the ops that a lowered graph leaves to ATen."""

    @staticmethod
    def checks() -> Mapping[str, Check]:
        """What `inductor-rocm selftest` runs, by name."""
        return {}
