"""From a model's config to its report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from inductor_rocm.heuristics.targets import Target
from inductor_rocm.tools.explain.explain import Trace, trace
from inductor_rocm.tools.explain.model import Report
from inductor_rocm.tools.named import depth, from_diffusers, from_transformers, weights
from inductor_rocm.tools.named.configs import Config
from inductor_rocm.tools.named.report import NamedReport, Phase
from inductor_rocm.tools.named.subject import Call, Request, refusal, rehearse

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def explain_config(
    config: Config,
    target: Target,
    *,
    tokens: int | None = None,
    batch: int = 1,
    dtype: str | None = None,
    weight_format: str | None = None,
    all_layers: bool = False,
    notes: Sequence[str] = (),
    options: Mapping[str, Any] | None = None,
) -> NamedReport:
    dtype = dtype or _usual_dtype(config, target)
    library = from_diffusers if config.get("_class_name") else from_transformers
    subject = library.subject(config, Request(tokens, batch, _DTYPES[dtype]))
    model, notes = subject.model, [*notes, *subject.notes]
    try:
        rehearsals = [rehearse(model, call) for call in subject.calls]
    except Exception as error:
        raise refusal(model, error) from error

    parameters = sum(each.numel() for each in model.parameters())
    sizes = {name: each.nbytes for name, each in model.named_parameters()}
    if weight_format is None:
        weight_format, said = weights.format_of(config)
        notes += said
    if weight_format:
        packed, said = weights.pack_all(model, weight_format, subject.left_dense)
        sizes, notes = sizes | packed, notes + said

    phases, arguments = [], {"arch": target.product, **(options or {})}
    for call, done in zip(subject.calls, rehearsals, strict=True):
        call.prepare(model)
        report = None if all_layers else _from_some_layers(model, call, arguments, notes)
        read = done.input_bytes + sum(done.weight_shares[name] * sizes[name] for name in sizes)
        phase = Phase(
            name=call.name,
            description=call.description,
            report=report or _trace(model, call, arguments).report(),
            flops=round(done.flops),
            bytes_read=round(read),
            compute_seconds=done.flops / target.peak_flops(dtype),
            memory_seconds=read / (target.bandwidth_gbs * 1e9),
            new_tokens=call.new_tokens,
        )
        phases.append(phase)
    return NamedReport(
        model=type(model).__name__,
        target=target,
        dtype=dtype,
        weights=weight_format,
        batch=batch,
        parameters=parameters,
        weight_bytes=sum(sizes.values()),
        phases=phases,
        notes=list(dict.fromkeys(notes)),
    )


def _usual_dtype(config: Config, target: Target) -> str:
    """The one that the model was saved in, if it says so, and else the card's better 16-bit one."""
    saved = str(config.get("dtype") or config.get("torch_dtype")).removeprefix("torch.")
    named = (name for name, dtype in _DTYPES.items() if str(dtype) == f"torch.{saved}")
    return next(named, "bf16" if "bf16" in target.chip.matrix_dtypes else "fp16")


def _trace(model: nn.Module, call: Call, options: Mapping[str, Any]) -> Trace:
    function = model if call.method == "__call__" else getattr(model, call.method)
    return trace(function, (), call.kwargs, backward=False, options=options)


def _from_some_layers(
    model: nn.Module, call: Call, options: Mapping[str, Any], notes: list[str]
) -> Report | None:
    """Return None if the model has to be traced whole."""
    if not (stacks := depth.find_stacks(model)):
        return None
    whole = _bytes(model)
    with depth.shortened(stacks):
        try:
            rehearse(model, call)
        except Exception:  # it ran whole, so it counts its layers by its config, say
            return None
        report = depth.whole_report(_trace(model, call, options), stacks, whole - _bytes(model))
    if report:
        traced, count = sum(len(x.kept) for x in stacks), sum(len(x.layers) for x in stacks)
        notes.append(
            f"{traced} of its {count} layers were built, and the rest are counted from those. "
            "--all-layers builds them all."
        )
    return report


def _bytes(model: nn.Module) -> int:
    return sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
