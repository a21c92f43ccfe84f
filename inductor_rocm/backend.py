"""The entry point that `torch.compile(backend="inductor_rocm")` calls with each graph."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from inductor_rocm.compat import private_api
from inductor_rocm.support.garbage import without_full_collections

with private_api.named(), without_full_collections():
    from inductor_rocm.cache.store import Store
    from inductor_rocm.codegen.fuser.fuser import Fuser
    from inductor_rocm.codegen.inductor.scheduling import fusing_with
    from inductor_rocm.compat import (
        backends,
        choices,
        hooks,
        inductor_fixes,
        settings,
        triton_fixes,
        virtual_tracing,
    )
    from inductor_rocm.compat import compile as inductor
    from inductor_rocm.compat.compiled import CompiledGraph, describe, library_calls
    from inductor_rocm.compat.inductor_fixes.complex_numbers import has_negated_view
    from inductor_rocm.errors import (
        ArchMismatch,
        CannotPackage,
        EmulatedBesideGpuWarning,
        InductorRocmError,
    )
    from inductor_rocm.heuristics.targets import Target
    from inductor_rocm.ops import foresight
    from inductor_rocm.ops.epilogues import epilogue_judge
    from inductor_rocm.ops.registry import OPS
    from inductor_rocm.options import Options, parse_options
    from inductor_rocm.runtime.base import Runtime
    from inductor_rocm.runtime.emulated import EmulatedRuntime
    from inductor_rocm.runtime.gpu import GpuRuntime
    from inductor_rocm.runtime.triton_support import naming_dropped_chips
    from inductor_rocm.support import fingerprint
    from inductor_rocm.tuning import generated, head_start
    from inductor_rocm.tuning.selection import Selector

Observer = Callable[[CompiledGraph], None]


class _Backend:
    __name__ = "inductor_rocm"

    def __call__(
        self,
        module: GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        return compile_with(parse_options(options, mode), module, example_inputs)

    def reset(self) -> None:
        inductor.reset_graph_capture()


def _is_ours(backend: str | None) -> bool:
    return backend == compile_graph.__name__


def _emulates(backend: str | None, options: Mapping[str, Any]) -> bool:
    """Whether CPU tensors would go to the emulator. A bad option is reported by the compile."""
    with contextlib.suppress(InductorRocmError):
        return _is_ours(backend) and parse_options(options).arch is not None
    return True


compile_graph = _Backend()
inductor_fixes.claim(_is_ours)
with private_api.named():
    virtual_tracing.claim(_emulates)
    head_start.claim(_is_ours, parse_options)


def compile_with(
    options: Options,
    module: GraphModule,
    inputs: Sequence[Any],
    observer: Observer | None = None,
    store: Store | None = None,
    passed_on: Mapping[str, Any] | None = None,
    runtime: Runtime | None = None,
) -> Callable[..., Any]:
    """Compile for the GPUs that the tensors are on, or for `options.arch` if they are on the CPU.

    An `observer` is shown every lowered graph, so with one nothing is cached or put off.
    `passed_on` has any further arguments for Inductor's `compile_fx`.
    """
    with private_api.named():  # as a decorator, it would put a cycle into a compile's profile
        devices = inductor.graph_devices(module, inputs)
        runtimes: list[Runtime] = [runtime] if runtime else [*gpu_runtimes(devices, options.arch)]
        if not runtimes and options.arch:
            runtimes = [EmulatedRuntime.of(options.arch)]
            if observer is None:
                _warn_if_in_use(options.arch.arch)
        if not runtimes:
            stock_options = {**settings.stock_mode(options.mode), **options.inductor}
            return inductor.compile_stock(module, inputs, stock_options, passed_on or {})

        private_api.require()
        if has_negated_view(inputs) and not settings.is_packaging():
            return module.forward
        if options.kernels == "auto" and not all(each.has_triton for each in runtimes):
            options = dataclasses.replace(options, kernels="hip")
        return _Compile(options, runtimes, store or Store(), observer).run(
            module, inputs, passed_on or {}
        )


class _Compile:
    """One of Dynamo's graphs. For a training step, Inductor lowers two graphs from it."""

    def __init__(
        self, options: Options, runtimes: Sequence[Runtime], store: Store, observer: Observer | None
    ) -> None:
        self._options, self._runtimes, self._store = options, runtimes, store
        self._observer, self._ops = observer, [op(options) for op in OPS]
        self._targets = [runtime.target for runtime in runtimes]
        # Tracing may tune, and so shares its time budget and its results with the first graph.
        self._selectors = [self._new_selector()]

    def run(self, module: GraphModule, inputs: Sequence[Any], passed_on: Mapping[str, Any]) -> Any:
        selector, options = self._selectors[0], settings.our_mode(self._options.mode)
        if self._options.kernels == "hip":
            options |= settings.hip_fuser()
        for more in (
            *(runtime.inductor_defaults() for runtime in self._runtimes),
            self._options.inductor,
            *(runtime.inductor_options() for runtime in self._runtimes),
            *(op.inductor_options(inputs) for op in self._ops),
        ):
            options.update(more)
        with contextlib.ExitStack() as scopes:
            scopes.enter_context(without_full_collections())
            scopes.enter_context(naming_dropped_chips(self._targets))
            scopes.enter_context(inductor_fixes.while_tracing())
            for runtime in self._runtimes:
                scopes.enter_context(runtime.tracing())
            scopes.enter_context(selector.tuner.looking_ahead())
            foresight.start_probe(module, self._ops, selector)
            for op in self._ops:  # which may wait for a compiler, and so comes second
                scopes.enter_context(op.tracing(module, inputs, selector, options))
            if any(map(selector.is_timed, self._runtimes)):
                options |= foresight.starting_builds(self._ops, selector, self._runtimes, options)
            head_start.finish()
            compiled = inductor.compile_extended(
                module,
                inputs,
                options=options,
                cache_tag=self._cache_tag(),
                around_lowering=self._lower,
                is_observed=self._observer is not None,
                passed_on=passed_on,
            )
        for op in self._ops:
            compiled = op.wrapped(compiled, module, functools.partial(compile_with, self._options))
        return compiled

    def _cache_tag(self) -> str:
        """A digest of all that decides the generated code, besides what Inductor hashes itself."""
        return fingerprint.digest(
            dataclasses.replace(self._options, inductor={}),
            [(each.target, each.loader, each.hip_compiler_identity()) for each in self._runtimes],
            self._selectors[0].tuner.state() if self._runtimes[0].has_clock else None,
            [(type(op).__qualname__, op.switches()) for op in self._ops],
            fingerprint.source_digest(),
            fingerprint.codegen_environment(),
        )

    def _lower(self, module: GraphModule, lower: Callable[[], Any]) -> Any:
        selector = self._selectors.pop() if self._selectors else self._new_selector()
        fuser = Fuser(selector.runtime, takes_loops=self._options.kernels == "hip")
        with contextlib.ExitStack() as scopes:
            for scope in (
                without_full_collections(),
                naming_dropped_chips(self._targets),
                *(runtime.lowering() for runtime in self._runtimes),
                generated.within_budget(self._options.memory_budget),
                inductor_fixes.while_lowering(),
                triton_fixes.while_lowering(),
                choices.judging_fusions(epilogue_judge(selector.target)),
                contextlib.closing(fuser),
                fusing_with(fuser, module),
                *(hooks.lowerings_in_force(op.lowerings(selector)) for op in self._ops),
            ):
                scopes.enter_context(scope)
            graphs = scopes.enter_context(backends.collecting_graphs())
            for op in self._ops:
                op.prepare(module, selector)
            output = lower()
            left_to_aten = [name for graph in graphs for name, _ in library_calls(graph)]
            if settings.is_packaging():
                _require_self_contained(left_to_aten)
            for op in self._ops:
                op.review(left_to_aten)
            if self._observer and graphs:
                notes = [note for op in self._ops for note in op.notes]
                self._observer(describe(graphs, notes, selector.launched))
        # If a later run might choose better, Inductor must not keep this graph.
        if (
            selector.tuner.is_provisional
            or fuser.is_provisional
            or any(op.is_provisional for op in self._ops)
        ):
            inductor.evict(output)
        return output

    def _new_selector(self) -> Selector:
        return Selector(self._options, functools.partial(_serving, self._runtimes), self._store)


def _serving(runtimes: Sequence[Runtime], device: torch.device) -> Runtime | None:
    return next((runtime for runtime in runtimes if runtime.serves(device)), None)


def _require_self_contained(calls: Sequence[str]) -> None:
    if ours := sorted({name for name in calls if name.startswith(f"{compile_graph.__name__}.")}):
        raise CannotPackage(f"the graph needs {' and '.join(ours)}, which only Python can call")


def _warn_if_in_use(arch: str) -> None:
    gpu = GpuRuntime.of(torch.device("cuda")) if torch.cuda.is_initialized() else None
    if gpu and gpu.target.arch == arch:
        warnings.warn(
            f"a graph with only CPU tensors will run on the {arch} emulator, which is slow. If it "
            "is part of a model on the GPU, leave out `arch` (and INDUCTOR_ROCM_ARCH).",
            EmulatedBesideGpuWarning,
            stacklevel=1,
        )


def gpu_runtimes(devices: set[torch.device], arch: Target | None) -> list[GpuRuntime]:
    """Return the runtimes of a graph's GPUs, having checked that `arch` agrees with them."""
    runtimes = []
    for device in sorted((device for device in devices if device.type != "cpu"), key=str):
        runtime = GpuRuntime.of(device)
        target = runtime.target if runtime else None
        if arch and device.type == "meta":
            raise ArchMismatch(
                "meta tensors hold no data to run a kernel on. To see the kernels for "
                f"{arch.arch}, call `inductor_rocm.explain`."
            )
        if arch and (target is None or target.arch != arch.arch):
            actual = f"{device} ({target.product}, {target.arch})" if target else str(device)
            raise ArchMismatch(
                f"arch is {arch.arch}, but the tensors are on {actual}. Leave out `arch` (and "
                "INDUCTOR_ROCM_ARCH) to compile for that device, or use CPU tensors to emulate."
            )
        runtimes += [runtime] if runtime else []
    return runtimes
