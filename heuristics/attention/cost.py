"""The time that an attention config takes. docs/internals/heuristics.md explains the model.

It only orders candidates: on a GPU the clock picks the winner. Times are in the chip's clocks.
"""

from __future__ import annotations

from typing import NamedTuple

from inductor_rocm.heuristics.attention.footprint import waves_cooperate
from inductor_rocm.heuristics.attention.problem import Extent, KernelTraits
from inductor_rocm.heuristics.attention.space import Shape
from inductor_rocm.heuristics.calibration import attention_calibration
from inductor_rocm.heuristics.gemm.cost import LAUNCH_SECONDS, SUM_BYTES, Estimate
from inductor_rocm.heuristics.targets import Target

_SOFTMAX_OPS = 10  # of the vector unit, for each score
_MASK_OPS = 3
_DROPOUT_OPS = 12
_UNSHARED_MATRIX_RATE = 0.6  # of the peak, where that takes instructions that waves share
_OVERLAP = 4  # units' times add as a norm of this order, where a maximum would be ideal


class Step(NamedTuple):
    """What one workgroup's step costs its processor, whatever the problem's size."""

    arithmetic: float
    lds: float
    loads: float
    alone: float  # its length if no other workgroup is in the way
    ends: float  # once, to load the rows and to store their sums


def step_for(target: Target, kernel: KernelTraits, shape: Shape) -> Step:
    chip, fitted, tile = target.chip, attention_calibration(target.chip), shape.tile
    cus, scores = chip.cus_per_processor, shape.footprint.scores
    cooperate = waves_cooperate(chip, kernel, tile)
    rate = _UNSHARED_MATRIX_RATE if chip.waves_per_matrix_op > 1 and not cooperate else 1
    rate *= chip.flops_per_clock[kernel.arithmetic] * cus
    matrix = 2 * (scores * kernel.held + tile.rows * tile.step * kernel.sums) / rate

    ops: float = scores * (
        _SOFTMAX_OPS + _MASK_OPS * bool(kernel.mask_bytes) + _DROPOUT_OPS * kernel.dropout
    )
    ops += scores // tile.step * fitted.row_ops
    if not kernel.is_backward:  # the sums are rescaled
        ops += tile.rows * kernel.sums
    slowdown = 1 + fitted.spill_cost * shape.excess
    matrix, vector = matrix * slowdown, ops / (chip.vector_lanes * cus) * slowdown

    load_rate = fitted.load_rate * cus
    lds = shape.footprint.lds_traffic / (4 * chip.lds_banks * cus)
    loaded = tile.step * (kernel.streamed * kernel.item_bytes + tile.rows * kernel.mask_bytes)
    if tile.slice_width:  # the rows again, and the step's both in slices and whole
        loaded += (tile.rows * kernel.held + tile.step * kernel.sums) * kernel.item_bytes
    loads = loaded / load_rate

    # A workgroup's waves meet at barriers, so their phases follow one another.
    waves_per_simd = tile.warps / (chip.simds_per_cu * cus)
    alone = (matrix + vector) / min(waves_per_simd, 1) + fitted.barriers
    alone += 0 if cooperate else fitted.exposure * lds / waves_per_simd**0.5
    waiting = fitted.latency + loads
    if tile.stages > 1:  # registers hold only one step's loads, however many stages there are
        waiting *= fitted.second_stage * fitted.further_stage ** ((tile.stages - 2) * shape.direct)
    alone += waiting
    if waves_per_simd * shape.resident <= 1:
        alone *= fitted.lone_wave
    elif waves_per_simd == 2 and shape.direct and tile.stages > 1:
        alone *= fitted.paired_waves
    ends = tile.rows * (kernel.held + kernel.sums) * kernel.item_bytes / load_rate + fitted.latency
    return Step(matrix + fitted.vector_share * vector, lds, loads, alone, ends)


def estimate(
    target: Target, kernel: KernelTraits, extent: Extent, shape: Shape, step: Step, splits: int
) -> Estimate:
    fitted, tile = attention_calibration(target.chip), shape.tile
    tiles = -(-extent.rows // tile.rows)
    workgroups = extent.heads * tiles * splits
    mean, longest = _steps(kernel, extent, tile.rows, tile.step, splits)

    def pace(together: float) -> float:
        busy = step.arithmetic + fitted.interference * (step.lds + step.loads)
        units = together**_OVERLAP * (busy**_OVERLAP + step.lds**_OVERLAP + step.loads**_OVERLAP)
        return (units + step.alone**_OVERLAP) ** (1 / _OVERLAP)

    # The busiest processor works through its share in rounds, and the last may be short.
    share = -(-workgroups // target.processors)
    rounds, rest = divmod(share, shape.resident)
    each_step = rounds * pace(shape.resident) + (pace(rest) if rest else 0)
    compute = each_step * mean + (rounds + bool(rest)) * step.ends
    if longest > mean:  # walks of unequal length even the shares out, but the longest remains
        load = workgroups / target.processors
        together = min(max(load, 1), shape.resident)
        each_step = pace(together)
        compute = max(
            load / together * (mean * each_step + step.ends), longest * each_step + step.ends
        )

    per_byte = target.clock_ghz / target.bandwidth_gbs
    walked = extent.heads / extent.sharing * extent.walks * extent.length * kernel.streamed
    rows = extent.heads * extent.rows
    memory = (walked + rows * (kernel.held + kernel.sums)) * kernel.item_bytes * per_byte
    launch = LAUNCH_SECONDS * target.clock_ghz * 1e9
    merge = (splits > 1) * (launch + 2 * splits * rows * kernel.sums * SUM_BYTES * per_byte)
    clocks = launch + (compute**_OVERLAP + memory**_OVERLAP) ** (1 / _OVERLAP) + merge
    work = share * mean
    latency = (rounds + bool(rest)) * (mean * step.alone + step.ends)
    return Estimate(
        clocks,
        work * step.arithmetic,
        work * step.lds,
        work * step.loads,
        latency,
        memory,
        workgroups,
    )


def _steps(
    kernel: KernelTraits, extent: Extent, rows: int, step: int, splits: int
) -> tuple[float, float]:
    """The steps of the average workgroup, and of the longest."""
    whole = extent.walks * -(-extent.length // (step * splits))
    if not extent.causal:
        return whole, whole
    # Query i sees keys 0 to i. A tile that the diagonal crosses is computed in full.
    backwards = kernel.name == "dkdv"
    queries, keys = (extent.length, extent.rows) if backwards else (extent.rows, extent.length)
    side = min(queries, keys)
    pairs = queries * side - side * side / 2 + side * max(rows, step) / 2
    longest = whole if backwards else -(-side // step)
    return min(extent.walks * pairs / (extent.rows * step), longest), longest
