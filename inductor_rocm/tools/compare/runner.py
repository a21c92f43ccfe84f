"""Run a model under each compiler in turn, each in a new process with empty caches."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from inductor_rocm.errors import InvalidValue
from inductor_rocm.runtime.processes import Child, Message, python_command
from inductor_rocm.tools.compare.plan import BUILT_IN, Size
from inductor_rocm.tools.compare.report import Comparison, Run

COMMAND = python_command("inductor_rocm.tools.compare.worker")

_UNREPEATABLE = (
    "Its function gave other weights or inputs in each process, so no error was measured. "
    "Draw them from PyTorch's, NumPy's or Python's global generator, which we seed."
)
_DROPOUT = "It has dropout, which compiled code draws differently, so no error was measured."


class _CannotLoad(Exception):
    """The model's own function failed, which no compiler is to blame for."""


@dataclass(frozen=True, kw_only=True)
class Runner:
    device: str
    size: Size | None  # of our own models
    options: Mapping[str, Any]
    backward: bool
    captures: bool
    timeout: float
    on_start: Callable[[str], None]  # is told of each run, the reference's too
    on_end: Callable[[str | None], None]  # is given the traceback, if there is one

    def compare(self, model: str, comparison: Comparison) -> None:
        """Fill `comparison` in as its runs end."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            request = {
                "model": model,
                "size": self.size if model in BUILT_IN else None,
                "folder": folder,
                **{name: getattr(self, name) for name in ("device", "backward", "captures")},
                "options": dict(self.options),
            }
            try:
                self._compare(request, comparison)
            except _CannotLoad as error:
                for name, run in comparison.runs.items():
                    comparison.runs[name] = run if run.has_ended else Run(failure=str(error))
                self.on_end(None)

    def _compare(self, request: Message, comparison: Comparison) -> None:
        self.on_start("reference")
        expected = None
        for device in dict.fromkeys([self.device, "cpu"]):
            loaded, reply = self._ask(request, "reference", device)
            if "failure" not in reply:
                comparison.reference, expected = "fp32", loaded
                break
        self.on_end(None)
        for compiler in comparison.runs:
            self.on_start(compiler)
            loaded, reply = self._ask(request | {"has_reference": expected is not None}, compiler)
            if compiler == "eager" and expected is None and "failure" not in reply:
                comparison.reference, expected = "eager", loaded
            is_other = expected is not None and loaded["fingerprint"] != expected["fingerprint"]
            if note := _UNREPEATABLE if is_other else _DROPOUT if loaded["has_dropout"] else None:
                comparison.notes, reply["error"] = [note], None
            comparison.runs[compiler] = Run.of(reply)
            self.on_end(reply.get("traceback"))

    def _ask(
        self, request: Message, compiler: str, reference_device: str | None = None
    ) -> tuple[Message, Message]:
        """Return what the worker says of the model, and then of the run."""
        with contextlib.ExitStack() as stack:
            child = Child(COMMAND)
            stack.callback(child.stop)
            child.send(request | {"compiler": compiler, "reference_device": reference_device})
            loaded = self._receive(child)
            if "failure" in loaded:
                self.on_end(loaded.get("traceback"))
                raise _CannotLoad(f"the model could not be made: {loaded['failure']}")
            return loaded, self._receive(child)

    def _receive(self, child: Child) -> Message:
        try:
            reply = child.receive(self.timeout)
        except TimeoutError as error:
            return {"failure": f"it hung, or needs a longer --timeout: {error}"}
        except EOFError as error:
            how = (
                "was ended from outside, as when memory is short" if child.was_killed else "crashed"
            )
            return {"failure": f"its process {how}: {error}"}
        if reply.get("misuse"):
            raise InvalidValue(reply["misuse"])
        return reply
