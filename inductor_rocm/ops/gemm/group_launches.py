"""Add a group of matmuls to the graph as one launch, with the ops that follow them."""

from __future__ import annotations

from dataclasses import replace

from inductor_rocm.compat import ir
from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.ops.gemm.siblings import Group
from inductor_rocm.ops.gemm.task import GemmTask
from inductor_rocm.ops.launching import Blank, is_checked_at_first_run, launch
from inductor_rocm.tuning.selection import Selector

_MOST_SUMS_WITH_EPILOGUE = 64  # for each lane; with more, a sibling's epilogue might spill


def launch_group(
    selector: Selector, group: Group, task: GemmTask, config: GemmConfig
) -> list[ir.Node] | None:
    """Return a result for each of the group's nodes, or None if they must be launched apart."""
    return (_gated if group.problem.gated else _siblings)(selector, group, task, config)


def _gated(
    selector: Selector, group: Group, task: GemmTask, config: GemmConfig
) -> list[ir.Node] | None:
    """The pair's last follower gets the product. Nothing reads the results that are returned."""
    (followers,), size = group.followers, group.matmuls[0].size
    if followers is None or (epilogue := followers.lowered(size)) is None:
        return None
    gate, up = group.ready(task.target)
    tensors = gate.tensors() | up.tensors("1") | {"out": Blank(size, epilogue.result.get_dtype())}
    product = launch(selector, task, config, tensors, [epilogue])["out"]
    ir.settle(followers.nodes[-1], ir.reshaped(product, epilogue.result.get_size()))
    if group.whole:
        return [ir.placeholder([size[0], 2 * size[1]], gate.out_dtype, task.runtime.device)]
    return [*epilogue.matrices]


def _siblings(
    selector: Selector, group: Group, task: GemmTask, config: GemmConfig
) -> list[ir.Node] | None:
    lanes = config.num_warps * task.target.chip.wave_size
    has_room = config.block_m * config.block_n <= _MOST_SUMS_WITH_EPILOGUE * lanes
    # After a split K, Inductor fuses each epilogue into the kernel that adds up the planes.
    is_whole = type(config) is GemmConfig and config.split_k == 1
    fuses = has_room and is_whole and not is_checked_at_first_run(selector, task)
    tensors: dict[str, ir.Node | Blank] = {}
    epilogues = {}
    members = zip(group.ready(task.target), group.followers, strict=True)
    for at, (matmul, followers) in enumerate(members):
        tensors |= matmul.tensors(str(at or ""))
        if at and fuses and followers and (epilogue := followers.lowered(matmul.size)):
            epilogues[at] = followers.nodes[-1], epilogue
            tensors[f"out{at}"] = Blank(matmul.size, epilogue.result.get_dtype())
    task = task.about(replace(task.problem, siblings_with_epilogue=tuple(epilogues)))
    stored = launch(selector, task, config, tensors, [each for _, each in epilogues.values()])
    results = [stored[name] for name in task.problem.outputs]
    for at, (last, epilogue) in epilogues.items():
        ir.settle(last, ir.reshaped(results[at], epilogue.result.get_size()))
        (results[at],) = epilogue.matrices
    return results
