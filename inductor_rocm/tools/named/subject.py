"""A model without weights, and the calls of it that are worth explaining."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from inductor_rocm.compat import work
from inductor_rocm.compat.fakes import Fakes
from inductor_rocm.errors import CannotExplain
from inductor_rocm.tools.compare.workload import tensors_in
from inductor_rocm.tools.explain.copying import copy_call


class Request(NamedTuple):
    tokens: int | None  # None for the model's usual number
    batch: int
    dtype: torch.dtype


@dataclass(frozen=True, kw_only=True)
class Call:
    name: str
    description: str
    kwargs: Mapping[str, Any]
    method: str = "__call__"
    new_tokens: int | None = None  # where a rate of tokens means something
    visible_share: float = 1.0  # of attention's pairs of a query and a key
    prepare: Callable[[Any], None] = lambda model: None


@dataclass(frozen=True)
class Subject:
    model: nn.Module  # on `meta`
    calls: Sequence[tuple[Call, Rehearsal]]
    left_dense: Sequence[nn.Module] = ()  # the layers that quantisers do not touch
    notes: Sequence[str] = field(default_factory=tuple)


class Rehearsal(NamedTuple):
    """What came of an eager call on tensors without data."""

    kwargs: Mapping[str, Any]  # as the call left them
    output: Any
    flops: float
    weight_shares: Mapping[str, float]  # how much of each parameter was read, by its name
    input_bytes: int  # that were read


def rehearse(model: nn.Module, call: Call) -> Rehearsal:
    """The model and the call's arguments are left as they were."""
    fakes = Fakes()
    call.prepare(model)
    model, _, kwargs = copy_call(fakes, model, (), dict(call.kwargs))
    inputs, weights = tensors_in(kwargs), dict(model.named_parameters())
    with fakes.running(), torch.no_grad(), work.counting([*inputs, *weights.values()]) as done:
        output = getattr(model, call.method)(**kwargs)
    return Rehearsal(
        kwargs,
        output,
        done.flops + done.attention_flops * call.visible_share,
        {name: done.bytes_read(x) / max(x.nbytes, 1) for name, x in weights.items()},
        sum(map(done.bytes_read, inputs)),
    )


def refusal(model: nn.Module, error: Exception) -> CannotExplain:
    if isinstance(error, CannotExplain):
        return error
    cause = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
    return CannotExplain(
        f"{type(model).__name__} does not run on the inputs that its config suggests ({cause}). "
        "Try other --tokens, or give the inputs yourself with file.py:function."
    )


def needs_own_code(kind: str, package: Any) -> CannotExplain:
    return CannotExplain(
        f"{package.__name__} {package.__version__} has no model {kind!r}, and explain never runs a "
        f"repository's own code. Upgrade {package.__name__}, or if you trust that code, build the "
        "model yourself and explain it as file.py:function."
    )
