"""Trace a few of a model's repeated layers, and count the rest from them.

A compile takes about a second for each layer. A layer costs the steps that first use its weights,
and those between its last one and that of the layer before. So the first layer never stands for
others, and what a model computes only once, such as its mask, is counted once.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from inductor_rocm.compat.compiled import Step
from inductor_rocm.tools.explain.build import build_report
from inductor_rocm.tools.explain.explain import Trace
from inductor_rocm.tools.explain.model import Report

_LEAST_LAYERS = 4  # a shorter list is as likely to hold the parts of one block
_PLACE = "_inductor_rocm_layer"  # `explain` copies a tensor's attributes to its stand-in


@dataclass(frozen=True)
class Stack:
    """A list of layers, of which only the `kept` are traced."""

    layers: nn.ModuleList
    kept: Sequence[int]
    others: Counter[int]  # for a place among the kept, how many more layers it stands for


def find_stacks(module: nn.Module) -> list[Stack]:
    if isinstance(module, nn.ModuleList) and len(module) >= _LEAST_LAYERS:
        kinds = [_kind(layer) for layer in module]
        # Models index their config by a layer's number, so none before a kept one may go.
        count = 1 + max(kinds.index(kind, 1) for kind in kinds[1:-1])
        kept = [*range(count), *([len(module) - 1] if kinds[-1] not in kinds[1:count] else [])]
        others = Counter(kinds.index(kind, 1) for at, kind in enumerate(kinds) if at not in kept)
        if others:
            return [Stack(module, kept, others)]
    return [stack for child in module.children() for stack in find_stacks(child)]


def _kind(layer: nn.Module) -> Hashable:
    """Its numbers are left out, since one of them is its place. A window shows as not None."""
    shapes = tuple((name, each.shape, each.dtype) for name, each in layer.named_parameters())
    settings = tuple(
        (type(each).__name__, name, value)
        for each in layer.modules()
        for name, value in vars(each).items()
        if isinstance(value, bool | str | None)
    )
    return shapes, settings


@contextlib.contextmanager
def shortened(model: nn.Module, stacks: Sequence[Stack]) -> Iterator[None]:
    for weight in model.parameters():
        setattr(weight, _PLACE, "in no layer")
    with contextlib.ExitStack() as undo:
        for number, stack in enumerate(stacks):
            whole = list(stack.layers)
            undo.callback(_refill, stack.layers, whole)
            _refill(stack.layers, [whole[index] for index in stack.kept])
            for place, layer in enumerate(stack.layers):
                for weight in layer.parameters():
                    setattr(weight, _PLACE, (number, place))
        yield


def _refill(layers: nn.ModuleList, new: Sequence[nn.Module]) -> None:
    del layers[:]
    layers.extend(new)


def whole_report(trace: Trace, stacks: Sequence[Stack], untraced_bytes: int) -> Report | None:
    """Return None if the layers cannot be told apart in what was traced."""
    if len(trace.graphs) != 1 or trace.eager_ops:
        return None
    (graph,), (arguments,) = trace.graphs, trace.arguments
    uses = [*_first_uses(graph.schedule, arguments)]
    last_use = {layer: at for at, layers in enumerate(uses) for layer in layers}
    calls, launches, returned_bytes = list(graph.library_calls), graph.kernel_launches, 0
    for number, stack in enumerate(stacks):
        for place, count in stack.others.items():
            start, end = (last_use.get((number, at)) for at in (place - 1, place))
            if start is None and end is None:  # this call does not use the stack
                continue
            if start is None or end is None or end <= start:
                return None
            own = {at for at, layers in enumerate(uses) if layers - {None} == {(number, place)}}
            own |= {at for at in range(start + 1, end + 1) if _belongs(uses[at], (number, place))}
            for step in (graph.schedule[at] for at in sorted(own)):
                calls += [*step.library_calls] * count
                launches += step.kernel_launches * count
            outputs = (each for each in graph.buffers if each.last >= graph.steps)  # a new KV cache
            returned_bytes += count * sum(each.nbytes for each in outputs if each.first in own)
    whole = dataclasses.replace(graph, library_calls=calls, kernel_launches=launches)
    return build_report(
        trace.target, [whole], trace.resident_bytes + untraced_bytes + returned_bytes
    )


def _first_uses(schedule: Sequence[Step], arguments: Sequence[Any]) -> Iterator[set[Any]]:
    """The layers whose weights each step is the first to read.

    A later layer may read a norm's weight again, to compute the residual that was never stored.
    """
    read: set[int] = set()
    for step in schedule:
        yield {getattr(arguments[at], _PLACE, None) for at in step.inputs - read}
        read |= step.inputs


def _belongs(layers: set[Any], layer: tuple[int, int]) -> bool:
    """Whether a step in a layer's stretch is its own: it may be an early one of a later part."""
    return layer in layers or layers <= {None}
