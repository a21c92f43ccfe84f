"""A template's elementwise consumers: what fusing them saves, and when it must not be done."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch

from inductor_rocm.compat.choices import FusionJudge
from inductor_rocm.compat.fusion import TrialKernel
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.tuning.problem import Problem

aten = torch.ops.aten

LAUNCH_SECONDS = 1e-6  # the gap between two kernels that are already queued
_SAFE_ACCUMULATORS = 16  # per lane; the main loop's registers are free again for so few
_LIGHT_BYTES = 3  # for each output; a 16-bit residual and a bias fit beside the largest tile
RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
CASTS = (torch.ops.prims.convert_element_type.default,)


def epilogue_judge(target_of: Callable[[torch.device], Target | None]) -> FusionJudge:
    """Refuse an epilogue that overflows LDS or adds spills. The config was chosen without it."""
    verdicts: dict[str, bool] = {}  # a model's layers repeat

    def may_fuse(before: TrialKernel, after: TrialKernel) -> bool:
        target, tile = target_of(before.device), after.tile
        if target is None or tile is None:
            return True
        sides = [tile.constants.get(f"BLOCK_{axis}", 0) for axis in "MNK"]
        sums = sides[0] * sides[1] / (tile.num_warps * target.chip.wave_size)  # of each lane
        if target.chip.backend != "hip":  # PTX does not show its spills
            return _seems_to_fit(sums, after.loaded_bytes, target)
        if all(sides) and sums <= _SAFE_ACCUMULATORS:
            return True
        if after.source not in verdicts:
            verdicts[after.source] = _still_fits(before, after, target)
        return verdicts[after.source]

    return may_fuse


def _seems_to_fit(sums: float, loaded_bytes: float, target: Target) -> bool:
    """A lane holds its sums and all that it loads at once. A spill can cost 9 times the time."""
    return loaded_bytes < _LIGHT_BYTES or sums * (1 + loaded_bytes / 4) < target.chip.max_vgprs


def _still_fits(before: TrialKernel, after: TrialKernel, target: Target) -> bool:
    used = after.resources()
    if used.lds_bytes > target.chip.lds_per_workgroup:
        return False
    return not used.spills or used.spills <= (before.resources().spills or 0)


def epilogue_seconds(
    node: torch.fx.Node,
    problem: Problem,
    target: Target,
    *,
    adds_bias: bool = False,
) -> float:
    """Return the seconds that the library loses on `node` because it cannot fuse an epilogue.

    Its output is written and then read again. That counts only where fusing surely removes a
    kernel. A residual sum that feeds a norm, for one, rides along in the norm's kernel for nothing.
    With `adds_bias`, the op's own bias is such an epilogue too.
    """
    if not _ends_in_own_kernel(node, adds_bias):
        return 0.0
    # An output that fits the caches is read back from them, at next to no cost.
    moved = problem.output_bytes + target.uncached(problem.output_bytes)
    return LAUNCH_SECONDS + moved / (target.bandwidth_gbs * 1e9)


def copying_seconds(sizes: Iterable[int], target: Target) -> float:
    """Return the seconds that it takes to copy tensors of so many bytes."""
    return sum(LAUNCH_SECONDS + 2 * size / (target.bandwidth_gbs * 1e9) for size in sizes)


def _ends_in_own_kernel(product: torch.fx.Node, adds_bias: bool) -> bool:
    """Whether only elementwise ops use `product`, and their results all have to be stored."""
    pending, seen = [(product, adds_bias)], set()
    while pending:
        node, computed = pending.pop()
        for user in node.users:
            if user.target in RESHAPES or is_elementwise(user):
                state = (user, computed or user.target not in RESHAPES)
                if state not in seen:
                    seen.add(state)
                    pending.append(state)
            elif not computed or not _needs_memory(user):
                return False
    return adds_bias or bool(seen)


def is_elementwise(node: torch.fx.Node) -> bool:
    return node.target in CASTS or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _needs_memory(node: torch.fx.Node) -> bool:
    products = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution)
    return node.op == "output" or getattr(node.target, "overloadpacket", None) in products
