"""Build a model's kernels for an AMD chip without running any."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from inductor_rocm.compat import private_api
from inductor_rocm.errors import CannotExplain, InvalidValue, unwrapped
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.options import parse_options
from inductor_rocm.support.dependencies import require_torch
from inductor_rocm.tools.explain.model import Report

if TYPE_CHECKING:
    import torch

    from inductor_rocm.compat.compiled import CompiledGraph
    from inductor_rocm.compat.fakes import Fakes

_OUT_OF_REACH = (
    "explain traces on the CPU, but the model names a device, or reaches a tensor on one through a "
    "class or a Python module. Take the device from an input, and pass tensors as arguments."
)


@dataclasses.dataclass(frozen=True)
class Trace:
    """What one call of a model would run."""

    target: Target
    graphs: Sequence[CompiledGraph]  # in the order of the forward pass, each as often as it runs
    arguments: Sequence[Sequence[Any]]  # of each forward graph's run
    resident_bytes: int
    eager_ops: Sequence[str]

    def report(self) -> Report:
        from inductor_rocm.tools.explain.build import build_report

        return build_report(self.target, self.graphs, self.resident_bytes, self.eager_ops)


@private_api.named()
def explain(
    model: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    backward: bool = False,
    arch: str | None = None,
    **options: Any,
) -> Report:
    """Report what `model(*args, **kwargs)` compiles to.

    Only the tensors' shapes matter, so `meta` tensors serve for a model of any size. The model and
    its arguments are left as they were. `backward=True` covers a training step. `arch` may be left
    out if the tensors are on an AMD GPU. `options` are those of the backend.
    """
    return trace(model, args, kwargs, backward=backward, options={**options, "arch": arch}).report()


def trace(
    model: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None,
    *,
    backward: bool,
    options: Mapping[str, Any],
) -> Trace:
    require_torch()
    import torch

    from inductor_rocm.backend import compile_with
    from inductor_rocm.compat import inductor_fixes, tracing, virtual_tracing
    from inductor_rocm.compat.fakes import Fakes
    from inductor_rocm.runtime.emulated import EmulatedRuntime
    from inductor_rocm.tools.explain.copying import copy_call

    if not callable(model):
        raise InvalidValue(f"model must be a module or a function, not {type(model).__name__}")
    parsed = parse_options(options)
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    fakes = Fakes()
    try:
        model, args, kwargs = copy_call(fakes, tracing.uncompiled(model), args, dict(kwargs or {}))
    except (TypeError, RuntimeError) as error:
        raise CannotExplain(
            f"explain traces a copy of the model and its arguments, and copying failed: {error}. "
            "Give that object a `__deepcopy__`, or explain a submodule."
        ) from error
    target = parsed.arch or amd_target(fakes.devices)
    # With tuning off, nothing is timed on a GPU either, and so the libraries stay.
    runtime = EmulatedRuntime.of(target, has_libraries=parsed.tune == "off")

    parsed = dataclasses.replace(parsed, arch=target)
    backend = _BuildOnly(functools.partial(compile_with, parsed, runtime=runtime), fakes)
    compiled = torch.compile(tracing.entry_point(model), backend=backend, dynamic=False)
    try:
        with (
            tracing.leaving_no_trace(),
            virtual_tracing.claiming(),
            inductor_fixes.while_tracing(),
            _on_cpu(),
            fakes.running(),
            torch.set_grad_enabled(backward),
        ):
            compiled(*args, **kwargs)
    except tracing.NEEDS_DATA as error:
        raise CannotExplain(
            f"the model reads a tensor's values ({error}), and explain runs nothing. Explain the "
            "part of the model that comes after that, or rewrite it with `torch.where`."
        ) from error
    except Exception as error:
        if ours := unwrapped(error):
            raise ours from None
        if re.search("same device|Device Propagation", str(error)):
            raise CannotExplain(_OUT_OF_REACH) from error
        raise
    if backward and backend.executed and not any(graph.is_backward for graph in backend.executed):
        raise CannotExplain(
            "backward=True, but no weight or input of the model requires a gradient."
        )
    return Trace(target, backend.executed, backend.arguments, fakes.nbytes, fakes.mode.eager_ops)


@contextlib.contextmanager
def _on_cpu() -> Iterator[None]:
    """The model is traced with CPU tensors, whichever device the caller has set up."""
    import torch

    with contextlib.ExitStack() as stack:
        if torch.is_autocast_enabled("cuda"):  # which would pass over them
            stack.enter_context(torch.autocast("cpu", torch.get_autocast_dtype("cuda")))
        if torch.get_default_device().type != "cpu":  # as inside `with torch.device("meta")`
            stack.enter_context(torch.device("cpu"))
        yield


def amd_target(devices: set[torch.device]) -> Target:
    from inductor_rocm.runtime.devices import device_target

    for device in sorted(devices, key=str):
        target = device_target(device) if device.type == "cuda" else None
        if target and target.chip.backend == "hip":
            return target
    raise InvalidValue(
        "the tensors are not on an AMD GPU, so name the chip to build for: arch='gfx1100', "
        "or `--arch gfx1100` on the command line."
    )


class _BuildOnly:
    """A backend that compiles each graph, and then only carries shapes through it."""

    def __init__(self, compile_graph: Callable[..., object], fakes: Fakes) -> None:
        self._compile, self._fakes = compile_graph, fakes
        self.executed: list[CompiledGraph] = []
        self.arguments: list[Sequence[Any]] = []

    def __call__(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        from inductor_rocm.compat import tracing

        if any(device.type != "cpu" for device in self._fakes.count_strays(inputs)):
            raise CannotExplain(_OUT_OF_REACH)
        graphs: list[CompiledGraph] = []
        with tracing.outside_fake_mode():
            self._compile(module, inputs, graphs.append)

        def carry_shapes(*args: Any) -> Any:
            self.executed += graphs
            self.arguments.append(args)
            with self._fakes.mode.noting(False):
                return module(*args)

        return carry_shapes
