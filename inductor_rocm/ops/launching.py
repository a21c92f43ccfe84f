"""Execute launches in the graph that Inductor is lowering."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from inductor_rocm.codegen.inductor import templates as hip_templates
from inductor_rocm.compat import ir, settings, triton_templates
from inductor_rocm.compat.triton_templates import OwnEpilogue
from inductor_rocm.tuning import first_output
from inductor_rocm.tuning.dtypes import STORAGE
from inductor_rocm.tuning.launch import HipLaunch, Launch, Measure, SumOfPlanes, TritonLaunch
from inductor_rocm.tuning.selection import Selector
from inductor_rocm.tuning.task import AnyTask
from inductor_rocm.tuning.tensors import inverse


class Blank(NamedTuple):
    """An output that has yet to be computed."""

    size: Sequence[ir.Expr]
    dtype: torch.dtype


def launch(
    selector: Selector,
    task: AnyTask,
    config: Any,
    tensors: Mapping[str, ir.Node | Blank],
    epilogues: Sequence[OwnEpilogue] = (),
    *,
    repeats: bool = False,
) -> dict[str, ir.Node]:
    """Add a config's launches to the graph, and return all their tensors by name.

    `tensors` has a `Blank` for each output, and the inputs in memory. A template applies the
    `epilogues` through Inductor's hook `modification`. One that `repeats` an earlier launch
    is neither tuned nor checked again.
    """
    graph = _Graph(dict(tensors), task.runtime.device, epilogues)
    for each in task.launches(config):
        graph.add(each)
    selector.launched.append((task, config))
    if not repeats and is_checked_at_first_run(selector, task):
        first_output.add_to_graph(task.problem, selector.tuner.key(task), config, graph.tensors)
    return graph.tensors


def is_checked_at_first_run(selector: Selector, task: AnyTask) -> bool:
    """Whether its kernel was tuned on a smaller problem. Then no epilogue can be fused into it."""
    entry = selector.timing(task)
    return bool(entry and entry.timed_problem) and not settings.is_packaging()


class _Graph(NamedTuple):
    tensors: dict[str, Any]
    device: torch.device
    epilogues: Sequence[OwnEpilogue]

    def add(self, launch: Launch) -> None:
        for name, scratch in launch.scratch.items():
            size = [n if isinstance(n, int) else self._measured(n) for n in scratch.shape]
            self.tensors[name] = Blank(size, STORAGE[scratch.dtype].torch)
        for name in launch.writes:
            if isinstance(blank := self.tensors[name], Blank):
                self.tensors[name] = ir.empty(*blank, self.device)
        size, dtype = self.tensors[launch.output]
        axes = launch.axes or range(len(size))
        output = Blank([size[axis] for axis in axes], dtype)
        if isinstance(launch, HipLaunch):
            result = self._hip(launch, output)
        else:
            assert isinstance(launch, TritonLaunch | SumOfPlanes)
            finish = launch.finish
            operands = [self.tensors[name] for name in finish.operands]
            operands = [ir.in_memory(ir.permuted(x, axes) if launch.axes else x) for x in operands]
            epilogue = ir.scale_and_add(finish.alpha, finish.beta if finish.bias else None)
            if isinstance(launch, SumOfPlanes):
                result = ir.sum_of_planes(self.tensors[launch.planes], operands, epilogue, dtype)
            else:
                result = self._triton(launch, output, operands, epilogue)
        self.tensors[launch.output] = ir.permuted(result, inverse(axes)) if launch.axes else result

    def _measured(self, measure: Measure) -> ir.Expr:
        tensor = self.tensors[measure.tensor]
        if isinstance(tensor, Blank):
            return tensor.size[measure.axis]
        return (tensor.get_stride() if measure.is_stride else tensor.get_size())[measure.axis]

    def _triton(
        self, launch: TritonLaunch, output: Blank, operands: list[ir.Node], epilogue: ir.Epilogue
    ) -> ir.Node:
        return triton_templates.template_call(
            triton_templates.register(*launch.template),
            operands=[ir.in_memory(self.tensors[name]) for name in launch.arguments],
            written=[self.tensors[name] for name in launch.writes],
            epilogue_operands=operands,
            epilogue=epilogue,
            epilogue_key=repr(launch.finish),
            own_epilogues=self.epilogues,
            size=output.size,
            dtype=output.dtype,
            config=launch.config,
            constants=launch.all_constants,
            takes_epilogue=launch.takes_epilogue,
        )

    def _hip(self, launch: HipLaunch, output: Blank) -> ir.Node:
        return hip_templates.template_call(
            launch.template,
            operands={name: ir.in_memory(self.tensors[name]) for name in launch.arguments},
            scalars={name: self._measured(each) for name, each in launch.scalars.items()},
            grid=launch.grid(output.size, launch.constants, ir.ceiling_quotient, ir.maximum),
            size=output.size,
            dtype=output.dtype,
        )
