"""The most memory that a model's graphs hold at once, besides its weights and its arguments."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from inductor_rocm.compat.compiled import CompiledGraph, Lifetime


def peak_bytes(graphs: Sequence[CompiledGraph]) -> int:
    """Follow the memory held between graphs. A backward graph is listed just after its forward."""
    peak = held = passed_on = 0
    backwards = []
    for graph, following in zip(graphs, [*graphs[1:], None], strict=False):
        if graph.is_backward:
            continue
        most, left = _usage(graph.buffers, graph.steps)
        peak = max(peak, held + passed_on + most)
        if following and following.is_backward:  # its outputs are saved for that
            backwards.append((graph, following, left))
            held, passed_on = held + left, 0
        else:
            passed_on = left
    for forward, backward, saved_bytes in reversed(backwards):
        held -= saved_bytes  # from here on they count in the backward graph's own peak
        # A saved view of a weight, or of another input, takes no memory of its own.
        own = (each for each in backward.buffers if each.storage not in forward.input_storages)
        most, left = _usage(own, backward.steps)
        peak = max(peak, held + most)
        held += left
    return peak


def _usage(buffers: Iterable[Lifetime], steps: int) -> tuple[int, int]:
    """Return one graph's peak, and what is left at its end."""
    changes = [0] * (steps + 2)
    for buffer in buffers:
        changes[buffer.first] += buffer.nbytes
        changes[buffer.last + 1] -= buffer.nbytes
    live = list(itertools.accumulate(changes))
    return max(live), live[steps]
