"""Proof that a check launched our kernels, and not something that stands in for them."""

from __future__ import annotations

import contextlib
import functools
import re
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from inductor_rocm.compat.compiled import CompiledGraph
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.ops.check import Check, Demand
from inductor_rocm.tools.explain.build import measure_kernels
from inductor_rocm.tuning.plan import Plan
from inductor_rocm.tuning.task import AnyTask

_KERNELS = ("triton_", "hip_")  # how their names start in a generated module
_SEEDS = "aten.randint"  # Inductor leaves the seeds of its random numbers to ATen


class Evidence:
    """Collects the graphs of one compile, and notes which of their kernels are launched."""

    def __init__(self, target: Target) -> None:
        self.graphs: list[CompiledGraph] = []
        self._target = target
        self._launched: set[tuple[int, str]] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """A generated module launches a kernel by calling `run` on one of its globals."""

        def run(key: tuple[int, str], kernel: Any, *args: Any, **kwargs: Any) -> Any:
            self._launched.add(key)
            return kernel.run(*args, **kwargs)

        with contextlib.ExitStack() as stack:
            for number, graph in enumerate(self.graphs):
                namespace = cast(dict[str, Any], graph.namespace)
                names = (each for each in namespace if hasattr(namespace[each], "run"))
                kernels = {name: namespace[name] for name in names if name.startswith(_KERNELS)}
                stack.callback(namespace.update, kernels)
                for name, kernel in kernels.items():
                    noting = functools.partial(run, (number, name), kernel)
                    namespace[name] = types.SimpleNamespace(run=noting)
            yield

    def kernels(self) -> list[dict[str, Any]]:
        """Describe those that were launched."""
        found = []
        for number, graph in enumerate(self.graphs):
            for facts in measure_kernels(graph, self._target.chip):
                if (number, facts.name) not in self._launched:
                    continue
                is_hip = facts.language == "hip"
                suffix = "hip.jinja" if is_hip else "py.jinja"
                sources = [f"{facts.template}.{suffix}"] if facts.template else []
                if is_hip:
                    sources += re.findall(
                        r'#include "(.+)"', graph.namespace[facts.name].source.text
                    )
                names = "name", "language", "config", "vgprs", "spills", "lds_bytes"
                found.append({name: getattr(facts, name) for name in names} | {"sources": sources})
        return found

    def differs_from_reference(self, others: Sequence[AnyTask] = ()) -> str | None:
        """Run each config again as the tuner would, and hold it to its op's reference."""
        launched = [each for graph in self.graphs for each in graph.launched]
        for task, config in launched + [(task, task.configs[0]) for task in others]:
            plan = Plan(task.problem, task.arena_tensors(), task.scratch_bytes(config), 0)
            with task.runtime.session():
                operands = task.operands_type(plan, task.runtime.device)
                launch = task.candidate(config).load(task.runtime, operands)
                if fault := operands.wrong_answer(launch):
                    return f"as the tuner builds {config} for {task.problem}, {fault}"
        return None

    def lacks(self, check: Check, demands: Mapping[str, Demand]) -> str | None:
        """Say what did not run as it should have, if anything."""
        for op, reason in (call for graph in self.graphs for call in graph.library_calls):
            if op != _SEEDS:
                return f"{op} was left to PyTorch" + (f": {reason}" if reason else "")
        kernels = self.kernels()
        for kernel in kernels:
            if check.needs_hip and kernel["language"] != "hip":
                return f"{kernel['name']} is written in Triton, and not in HIP"
        for source in check.sources:
            if not any(source in kernel["sources"] for kernel in kernels):
                return f"no kernel from {source} was launched"
        for words, is_met in demands.items():
            if not any(is_met(kernel["config"]) for kernel in kernels):
                return f"no kernel was launched that {words}"
        return None
