"""The time that a GEMM config takes. docs/internals/heuristics.md explains the model.

It only orders candidates: on a GPU the clock picks the winner. Times are in the chip's clocks.
"""

from __future__ import annotations

from typing import NamedTuple

from inductor_rocm.heuristics.calibration import calibration
from inductor_rocm.heuristics.config import ITEM_BYTES
from inductor_rocm.heuristics.gemm.footprint import (
    MATRIX_SIDE,
    WIDEST_LOAD,
    Inputs,
    Loads,
    waves_cooperate,
)
from inductor_rocm.heuristics.gemm.space import Shape
from inductor_rocm.heuristics.targets import Target

SUM_BYTES = 4
LAUNCH_SECONDS = 2e-6
_LINE_BYTES = 128  # a cache line moves whole, however little of it is wanted
_LDS_BYTES_PER_CLOCK = 128  # per CU
_BARRIER_CLOCKS = 60  # in each step
_INFINITY_CACHE_SPEED = 3  # times the memory's, as on MI300X
_MASKED_LOAD_SHARE = 1 / 3  # rows beyond M move no data, but their loads are still issued
_SPARE_BUFFER_LEAD = 0.2  # the steps by which a second LDS buffer lets staged loads start earlier
_UNSHARED_MATRIX_RATE = 0.8  # of the peak, where that takes instructions that waves share
_LANE_SUM_STEPS = 12  # one row's final sum across lanes, in steps' worth of arithmetic
_DECODING_OPS = 12  # for each packed weight of a tile, counted in the assembly
_TAIL_STEPS = 4  # the template covers the rest of K in steps of this fraction of a full one


class Size(NamedTuple):
    batch: int
    m: int
    n: int
    k: int

    @property
    def largest_tile(self) -> tuple[int, int]:
        """A larger one does the same work as this, and more that is thrown away."""
        rows, columns = (1 << (side - 1).bit_length() for side in (self.m, self.n))
        return max(rows, MATRIX_SIDE), max(columns, MATRIX_SIDE)


class Step(NamedTuple):
    """What one workgroup's step along K costs its processor, whatever the problem's size."""

    m: int
    n: int
    k: int
    resident: int
    group_m: int
    matrix: float
    lds: float
    load_a: float
    load_b: float
    alone: float  # its length if no other workgroup is in the way, but for the loads
    exposed: float  # how much each clock of its loads adds to that
    wait: float  # the least that the memory's latency lets it take
    waste_a: float  # memory traffic, in multiples of what is needed
    waste_b: float
    closing: float  # once, to write the tile out


class Estimate(NamedTuple):
    """A config's time, and how long each unit is busy. The units overlap."""

    clocks: float
    matrix: float
    lds: float
    loads: float
    latency: float
    memory: float
    workgroups: int


def step_for(target: Target, inputs: Inputs, shape: Shape, group_m: int) -> Step:
    chip, fitted, tile = target.chip, calibration(target.chip), shape.tile
    cus = chip.cus_per_processor
    load_rate = fitted.load_rate * cus
    lds = shape.footprint.lds_traffic / (_LDS_BYTES_PER_CLOCK * cus)
    cooperate = waves_cooperate(chip, inputs, tile)
    if tile.m == 1:  # each element is converted, and then multiplied
        matrix = 4 * shape.footprint.products / (chip.flops_per_clock["fp32"] * cus)
        closing = _LANE_SUM_STEPS * matrix
    else:
        rate = _UNSHARED_MATRIX_RATE if chip.waves_per_matrix_op > 1 and not cooperate else 1
        rate *= chip.flops_per_clock[inputs.arithmetic] * cus
        matrix = 2 * shape.footprint.products / rate
        if inputs.b.item_bytes < 1:
            matrix += tile.n * tile.k * _DECODING_OPS / (chip.vector_lanes * cus)
        closing = tile.m * tile.n * SUM_BYTES / load_rate

    waves_per_simd = tile.warps / (chip.simds_per_cu * cus)
    exposed = 0 if cooperate else fitted.exposure / waves_per_simd**0.5
    alone = matrix / min(waves_per_simd, 1) + exposed * lds + _BARRIER_CLOCKS * (tile.m > 1)
    ahead: float = tile.stages - 1
    if not shape.direct:
        ahead = min(ahead, 1 + _SPARE_BUFFER_LEAD)
    elif cooperate:  # a shared instruction runs on after its step, and holds a buffer meanwhile
        ahead -= 1
    return Step(
        *tile[:3],
        resident=shape.resident,
        group_m=group_m,
        matrix=matrix,
        lds=lds,
        load_a=_load_bytes(inputs.a, tile.m, tile.k) / load_rate,
        load_b=_load_bytes(inputs.b, tile.n, tile.k) / load_rate,
        alone=alone if ahead > 0 else alone + fitted.latency,
        exposed=exposed,
        wait=fitted.latency / ahead if ahead > 0 else 0,
        waste_a=1 + fitted.burst / _run_bytes(inputs.a, tile.m, tile.k),
        waste_b=1 + fitted.burst / _run_bytes(inputs.b, tile.n, tile.k),
        closing=closing,
    )


def _run_bytes(loads: Loads, width: int, depth: int) -> float:
    return (depth if loads.along_k else width) * loads.item_bytes


def _load_bytes(loads: Loads, width: int, depth: int) -> float:
    """The bytes that the load path could move while it fetches an operand's tile."""
    slowdown = max(_LINE_BYTES / _run_bytes(loads, width, depth), WIDEST_LOAD / 2 / loads.width, 1)
    return width * depth * loads.item_bytes * slowdown


class Model:
    """Estimates configs for one problem."""

    def __init__(self, target: Target, inputs: Inputs, size: Size) -> None:
        self._size, self._fitted = size, calibration(target.chip)
        self._processors, self._dies = target.processors, target.dies
        self._launch = LAUNCH_SECONDS * target.clock_ghz * 1e9

        # The clocks that the memory takes over each tensor, once.
        batch, m, n, k = size
        per_byte = target.clock_ghz / target.bandwidth_gbs
        a_bytes, b_bytes = batch * m * k * inputs.a.item_bytes, batch * n * k * inputs.b.item_bytes
        self._a, self._b = a_bytes * per_byte, b_bytes * per_byte
        self._out = batch * m * n * max(ITEM_BYTES[inputs.arithmetic], 2) * per_byte
        self._partial_sums = batch * m * n * SUM_BYTES * per_byte

        # What it costs to read an operand again, against the first time.
        cached = min(target.infinity_cache_bytes / (a_bytes + b_bytes), 1)
        self._again = 1 - cached + cached / _INFINITY_CACHE_SPEED
        if target.dies == 1:
            self._again *= max(1 - target.l2_bytes / (a_bytes + b_bytes), 0)

    def estimate(self, step: Step, split: int) -> Estimate:
        (batch, m, n, k), fitted = self._size, self._fitted
        order = fitted.overlap
        tiles_m, tiles_n = -(-m // step.m), -(-n // step.n)
        workgroups = batch * tiles_m * tiles_n * split

        # The busiest processor works through its share in rounds, `together` at a time.
        share = -(-workgroups // self._processors)
        rounds = -(-share // step.resident)
        together = share / rounds
        loads = step.load_a * min(max(m / step.m, _MASKED_LOAD_SHARE), 1) + step.load_b
        matrix = step.matrix + fitted.interference * (step.lds + loads)
        units = together**order * (matrix**order + step.lds**order + loads**order)
        waiting = (step.alone + step.exposed * loads) ** order + step.wait**order
        pace = (units + waiting) ** (1 / order)
        steps = -(-(k // step.k) // split)
        tail_steps = -(-(k % step.k) * _TAIL_STEPS // step.k)
        ends = fitted.latency + tail_steps * (fitted.latency + pace / _TAIL_STEPS)
        compute = rounds * (steps * pace + ends) + share * step.closing

        # The tiles that run at once on one die share their operands in its L2.
        window = max(min(workgroups, self._processors * step.resident) / self._dies, 1)
        window_m = min(max(min(step.group_m, window), window / tiles_n), tiles_m)
        window_n = min(window / window_m, tiles_n)
        reads_a = 1 + (tiles_n / window_n - 1) * self._again
        reads_b = 1 + (tiles_m / window_m - 1) * self._again
        memory = self._a * step.waste_a * reads_a + self._b * step.waste_b * reads_b + self._out

        finish = (split > 1) * fitted.split_cost * (self._launch + 2 * split * self._partial_sums)
        clocks = self._launch + (compute**order + memory**order) ** (1 / order) + finish
        work = share * k / (step.k * split)
        latency = rounds * (steps * waiting ** (1 / order) + ends)
        return Estimate(
            clocks, work * step.matrix, work * step.lds, work * loads, latency, memory, workgroups
        )
