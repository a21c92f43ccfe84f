"""The process that runs checks, one after another, until one of them kills it.

Its argument is a device, or an arch to emulate. It reads a check's name, and reports its findings
so far as it enters each stage. So whatever ends it, the runner knows how far it got.
"""

from __future__ import annotations

import contextlib
import json
import math
import statistics
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from inductor_rocm.backend import compile_with
from inductor_rocm.compat import settings, virtual_tracing
from inductor_rocm.errors import HipFallbackWarning, MissingDependency
from inductor_rocm.heuristics.targets import find_target
from inductor_rocm.ops.check import Case, Check, Skip
from inductor_rocm.options import Options
from inductor_rocm.runtime import memory
from inductor_rocm.runtime.base import Runtime
from inductor_rocm.runtime.emulated import EmulatedRuntime
from inductor_rocm.runtime.gpu import GpuRuntime
from inductor_rocm.runtime.hip.clang import find_clang
from inductor_rocm.runtime.processes import Message, replying
from inductor_rocm.runtime.stopwatch import Stopwatch
from inductor_rocm.tools.selftest import results
from inductor_rocm.tools.selftest.checks import CHECKS
from inductor_rocm.tools.selftest.evidence import Evidence

_ROUNDS = 15
_FRAMES = 8


class _Attempt:
    """One check. `enter` announces a stage with new findings, and returns when it may begin."""

    def __init__(self, check: Check, runtime: Runtime, enter: Callable[..., None]) -> None:
        self._check, self._runtime, self._enter = check, runtime, enter

    def run(self) -> Message:
        """Return the last of the findings."""
        self._enter("build")
        torch.compiler.reset()
        torch.manual_seed(0)
        try:
            self._require_compiler()
            case = self._check.make(self._runtime)
        except Skip as reason:
            return {"status": results.SKIPPED, "detail": str(reason)}
        tensors = filter(torch.is_tensor, case.inputs)
        self._enter("build", inputs=[f"{t.dtype} {list(t.shape)} {t.stride()}" for t in tensors])
        with (
            settings.allowing_tf32(case.tf32),
            virtual_tracing.claiming(),
            torch.set_grad_enabled(case.trains),
        ):
            return self._run(case)

    def _require_compiler(self) -> None:
        """On a GPU, the compiler comes with PyTorch, and its absence is a failure."""
        if self._check.needs_hip and not self._runtime.has_clock:
            try:
                find_clang()
            except MissingDependency as error:
                raise Skip(str(error)) from None

    def _run(self, case: Case) -> Message:
        wide = [x.double() if _is_float(x) else x for x in case.inputs]
        expected = _step(case.reference or case.function, wide, case.trains)()
        inputs = [x.to(self._runtime.device) for x in case.inputs]

        evidence = Evidence(self._runtime.target)
        with contextlib.ExitStack() as watching, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", HipFallbackWarning)
            ours = _step(self._compiled(case, evidence, watching), inputs, case.trains)
            outputs = [output.cpu() for output in ours()]
        self._enter("judge")
        error = _relative_error(outputs, expected)
        found = {"kernels": evidence.kernels(), "allowed": case.tolerance, "error": _number(error)}
        excuses = [str(w.message) for w in caught if w.category is HipFallbackWarning]
        if lack := evidence.lacks(self._check, case.demands):
            return found | {"status": results.FELL_BACK, "detail": "; ".join([lack, *excuses[:1]])}
        if fault := _wrongness(error, case.tolerance) or evidence.differs_from_reference(
            case.tasks
        ):
            return found | {"status": results.WRONG, "detail": fault}
        found["status"] = results.PASSED
        if not self._runtime.has_clock:
            return found

        self._enter("time", **found)
        seconds = self._seconds(ours)
        self._enter("library", seconds=seconds)
        library = _step(case.library or case.function, inputs, case.trains)
        error = _relative_error([output.cpu() for output in library()], expected)
        return {
            "library_error": _number(error),
            "library_fault": _wrongness(error, case.tolerance),
            "library_seconds": self._seconds(library),
        }

    def _compiled(
        self, case: Case, evidence: Evidence, watching: contextlib.ExitStack
    ) -> Callable[..., Any]:
        options = Options(kernels=self._check.kernels, tune="off", blas="none")

        def backend(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            compiled = compile_with(
                options, module, inputs, evidence.graphs.append, runtime=self._runtime
            )
            watching.enter_context(evidence.watching())
            self._enter("run")
            return compiled

        def model(*inputs: Any) -> Any:
            return case.function(*inputs)

        return torch.compile(model, backend=backend, fullgraph=True, dynamic=False)

    def _seconds(self, launch: Callable[[], object]) -> float:
        room = self._runtime.available_bytes(None) // 4
        count = min(memory.flush_bytes(self._runtime.target), room) // 4
        stopwatch = Stopwatch(torch.zeros(count, device=self._runtime.device) if count else None)
        return statistics.median(stopwatch.round({0: launch})[0] for _ in range(_ROUNDS))


def _is_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _step(
    function: Callable[..., Any], inputs: Sequence[Any], trains: bool
) -> Callable[[], list[torch.Tensor]]:
    """In training, the first input also serves as the gradient of the output."""
    if trains:
        inputs = [x.detach().requires_grad_() if _is_float(x) else x for x in inputs]
    leaves = list(filter(_is_float, inputs))

    def step() -> list[torch.Tensor]:
        output = function(*inputs)
        if trains:
            return [output.detach(), *torch.autograd.grad(output, leaves, inputs[0].detach())]
        return output if isinstance(output, list) else [output]

    return step


def _relative_error(outputs: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    """NaN if an output has one, or has the wrong shape."""
    if [output.shape for output in outputs] != [right.shape for right in expected]:
        return math.nan
    pairs = zip(outputs, expected, strict=True)
    errors = [(output.double() - right).abs().max() / right.abs().max() for output, right in pairs]
    return torch.stack(errors).max().item()


def _wrongness(error: float, allowed: float) -> str:
    if not math.isfinite(error):
        return "its output has NaNs or infinities, or the wrong shape"
    if error > allowed:
        return f"it is off by {error:.2g} of the largest output, and {allowed:.2g} is allowed"
    return ""


def _number(value: float) -> float | None:
    return value if math.isfinite(value) else None  # JSON has no others


def _failure(error: BaseException) -> Message:
    while inner := getattr(error, "inner_exception", None):  # torch.compile wraps it
        error = inner
    frames = traceback.extract_tb(error.__traceback__)[-_FRAMES:]
    return {
        "error": f"{type(error).__name__}: {str(error).strip()}",
        "traceback": [f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in frames],
    }


def _open(where: str) -> Runtime:
    if not where.startswith("cuda"):
        return EmulatedRuntime.of(find_target(where))
    torch.cuda.set_device(device := torch.device(where))
    torch.ones(1, device=device).item()
    runtime = GpuRuntime.of(device)
    assert runtime is not None
    return runtime


def serve() -> None:
    with replying() as reply:

        def enter(stage: str, **found: Any) -> None:
            reply({"stage": stage, "found": found})
            if not sys.stdin.readline():
                sys.exit()

        runtime = _open(sys.argv[1])
        reply({"stage": results.DONE})
        for line in sys.stdin:
            try:
                found = _Attempt(CHECKS[json.loads(line)["check"]], runtime, enter).run()
                torch.cuda.empty_cache()  # the other workers share the GPU
                reply({"stage": results.DONE, "found": found})
            except Exception as error:
                reply(_failure(error))


if __name__ == "__main__":
    serve()
