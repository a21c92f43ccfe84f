"""From a model's config to its report."""

from __future__ import annotations

import contextlib
import json
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from inductor_rocm.heuristics.targets import Target
from inductor_rocm.runtime.processes import Child, python_command, replying
from inductor_rocm.tools.explain.explain import Trace, trace
from inductor_rocm.tools.explain.model import Report
from inductor_rocm.tools.named import depth, from_diffusers, from_transformers, weights
from inductor_rocm.tools.named.configs import Config
from inductor_rocm.tools.named.report import NamedReport, Phase
from inductor_rocm.tools.named.subject import Call, Request, rehearse

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Question:
    config: Config
    target: Target
    tokens: int | None = None
    batch: int = 1
    dtype: str | None = None
    weights: str | None = None
    all_layers: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)


def answer(question: Question, *, in_parallel: bool = False) -> NamedReport:
    """Most of the time goes to building kernels, so a second process may take the last call."""
    model = _Model(question)
    *earlier, last = range(len(model.calls))
    with contextlib.ExitStack() as stack:
        helper = stack.enter_context(_helping(question)) if in_parallel and earlier else None
        phases = [*map(model.phase, earlier), (helper and helper()) or model.phase(last)]
    return NamedReport(
        model=type(model.module).__name__,
        target=question.target,
        dtype=model.dtype,
        weights=model.weights,
        batch=question.batch,
        parameters=model.parameters,
        weight_bytes=sum(model.sizes.values()),
        phases=phases,
        notes=model.notes,
    )


class _Model:
    """It has no data. Its calls are rehearsed before its weights are packed, which is faster."""

    def __init__(self, question: Question) -> None:
        self._question, config = question, question.config
        self.dtype = question.dtype or _usual_dtype(config, question.target)
        library = from_diffusers if config.get("_class_name") else from_transformers
        request = Request(question.tokens, question.batch, _DTYPES[self.dtype])
        subject = library.subject(config, request)
        self.module, self.calls, self.notes = subject.model, subject.calls, [*subject.notes]
        self.parameters = sum(each.numel() for each in self.module.parameters())
        self.sizes = {name: each.nbytes for name, each in self.module.named_parameters()}
        self.weights = question.weights
        if self.weights is None:
            self.weights, notes = weights.format_of(config)
            self.notes += notes
        if self.weights:
            packed, notes = weights.pack_all(self.module, self.weights, subject.left_dense)
            self.sizes |= packed
            self.notes += notes

    def phase(self, index: int) -> Phase:
        (call, done), target = self.calls[index], self._question.target
        call.prepare(self.module)
        report = None if self._question.all_layers else self._from_some_layers(call)
        shares = done.weight_shares
        read = done.input_bytes + sum(shares[name] * size for name, size in self.sizes.items())
        return Phase(
            name=call.name,
            description=call.description,
            report=report or self._trace(call).report(),
            flops=round(done.flops),
            bytes_read=round(read),
            compute_seconds=done.flops / target.peak_flops(self.dtype),
            memory_seconds=read / (target.bandwidth_gbs * 1e9),
            new_tokens=call.new_tokens,
        )

    def _trace(self, call: Call) -> Trace:
        function = self.module if call.method == "__call__" else getattr(self.module, call.method)
        options = {"arch": self._question.target.product, **self._question.options}
        return trace(function, (), call.kwargs, backward=False, options=options)

    def _from_some_layers(self, call: Call) -> Report | None:
        """Return None if the model has to be traced whole."""
        if not (stacks := depth.find_stacks(self.module)):
            return None
        whole = _bytes(self.module)
        with depth.shortened(self.module, stacks):
            try:
                rehearse(self.module, call)
            except Exception:  # it ran whole, so it counts its layers by its config, say
                return None
            report = depth.whole_report(self._trace(call), stacks, whole - _bytes(self.module))
        if report:
            built, count = sum(len(x.kept) for x in stacks), sum(len(x.layers) for x in stacks)
            report.notes.append(
                f"{built} of its {count} layers were built, and the rest are counted from those. "
                "--all-layers builds them all."
            )
        return report


def _usual_dtype(config: Config, target: Target) -> str:
    """The one that the model was saved in, if it says so, and else the card's better 16-bit one."""
    saved = str(config.get("dtype") or config.get("torch_dtype")).removeprefix("torch.")
    named = (name for name, dtype in _DTYPES.items() if str(dtype) == f"torch.{saved}")
    return next(named, "bf16" if "bf16" in target.chip.matrix_dtypes else "fp16")


def _bytes(model: nn.Module) -> int:
    return sum(each.nbytes for each in (*model.parameters(), *model.buffers()))


@contextlib.contextmanager
def _helping(question: Question) -> Iterator[Callable[[], Phase | None]]:
    """Yield a function that waits for the last phase. If that gives None, the caller tries."""
    child = Child(python_command(__name__))

    def wait() -> Phase | None:
        with contextlib.suppress(EOFError):
            return pickle.loads(bytes.fromhex(child.receive(float("inf"))["phase"]))
        return None

    try:
        child.send({"question": pickle.dumps(question).hex()})
        yield wait
    finally:
        child.stop()


if __name__ == "__main__":
    with replying() as reply:
        asked = pickle.loads(bytes.fromhex(json.loads(sys.stdin.readline())["question"]))
        reply({"phase": pickle.dumps(_Model(asked).phase(-1)).hex()})
