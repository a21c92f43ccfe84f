"""Share out a kernel's work among threads. Nothing is timed."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from inductor_rocm.codegen.fuser.accesses import Access, accesses
from inductor_rocm.codegen.fuser.ir import Op, Program, Value
from inductor_rocm.codegen.fuser.lanes import VECTOR_BYTES, Lanes
from inductor_rocm.codegen.fuser.peeling import peeled
from inductor_rocm.codegen.fuser.reductions import in_two_passes
from inductor_rocm.codegen.fuser.sections import held_bytes, sections
from inductor_rocm.heuristics.chips import MAX_WORKGROUP_THREADS
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.support.quantities import power_of_two

_THREADS = 256  # a wave for each SIMD of a CDNA compute unit, and two for each of an RDNA pair
_BUSY_THREADS_PER_CU = 1024  # with this many, a compute unit hides the latency of memory
_MOST_CHUNKS = 4  # the vectors that a thread has in flight for each access
_HELD_BYTES = 128  # of a resident row, in each thread: 32 registers
_MOST_HELD_BYTES = 208  # 52 of the 64 registers that 1024 threads may have on CDNA1 and on NVIDIA
_FEWEST_RAGGED_VECTORS = 16  # in a shorter row, scalar ends would cost more than vectors save
_LINE_BYTES = 128  # of the caches: a wave's stores are fastest if they fill whole lines
_SEGMENT_BYTES = 64  # neighbouring threads cover at least this, which is a burst of DRAM


@dataclass(frozen=True, kw_only=True)
class Flat:
    """Pointwise. A workgroup takes a run of `x`, and each thread `chunks` vectors of it."""

    threads: int
    width: int
    chunks: int


@dataclass(frozen=True, kw_only=True)
class Tiled:
    """Pointwise with a transposition. `x` is cut into lines, and a workgroup takes a rectangle."""

    threads: int
    width: int
    line: Value
    across: int  # threads along a line


@dataclass(frozen=True, kw_only=True)
class Reduction:
    """`parts` threads share each `x`. Neighbouring threads and a vector's lanes follow `axis`."""

    threads: int
    width: int
    axis: str
    parts: int
    chunks: int | None  # the vectors in each thread, if the row stays in registers
    packed: bool = False  # whether it stays as it was loaded, so that each pass converts it again
    alignment: int = 1  # in elements, to which each row is peeled


Layout = Flat | Tiled | Reduction


def choose_layout(program: Program, target: Target) -> tuple[Program, Layout]:
    """Return the layout, and the program in the form that suits it."""
    traffic = accesses(program)
    if program.r_size is None:
        return program, _tiled(program, traffic) or _flat(program, traffic, target)
    along_r = sum(access.bytes for access in traffic if access.stride("r") == 1)
    along_x = sum(a.bytes for a in traffic if a.origin.per_element and a.stride("x") == 1)
    if along_x > along_r and program.x_size.hint > 1:
        return program, _columns(program, program.r_size, traffic, target)
    return _rows(program, program.r_size, traffic, target)


def _flat(program: Program, traffic: list[Access], target: Target) -> Flat:
    size, width = program.x_size, _width(program, traffic, "x")
    vectors = -(-size.hint // width)
    threads = _THREADS
    if size.is_constant:
        threads = _clamp(power_of_two(vectors), target.chip.wave_size, _THREADS)
    wanted = VECTOR_BYTES // (width * _main_itemsize(traffic))
    spare = _floor_power(vectors // (target.cus * _BUSY_THREADS_PER_CU))
    return Flat(threads=threads, width=width, chunks=_clamp(min(wanted, spare), 1, _MOST_CHUNKS))


def _tiled(program: Program, traffic: list[Access]) -> Tiled | None:
    """Worthwhile if much of the traffic is scattered along `x`, but adjacent from line to line."""
    quotients = (v for v in program.values if v.op is Op.INFIX and v.detail == "/")
    divisors = [v.args[1] for v in quotients if v.args[0].op is Op.AXIS]
    sizes = [divisor for divisor in divisors if divisor.op in (Op.CONSTANT, Op.SCALAR)]
    scattered = [access for access in traffic if access.stride("x") > 1]
    gains = {s: sum(a.bytes for a in scattered if a.stride("x", s.hint) == 1) for s in sizes}
    line = max(gains, key=gains.__getitem__, default=None)
    if line is None or 8 * gains[line] < sum(access.bytes for access in traffic):
        return None
    if min(line.hint, program.x_size.hint // max(line.hint, 1)) < 32:
        return None
    others = [access for access in traffic if access not in scattered]
    width = min(_width(program, others, "x", whole) for whole in (line, program.x_size))
    across = min(_SEGMENT_BYTES // (width * _main_itemsize(traffic)), 16)
    return Tiled(threads=_THREADS, width=width, line=line, across=across)


def _rows(
    program: Program, size: Value, traffic: list[Access], target: Target
) -> tuple[Program, Reduction]:
    traffic = [access for access in traffic if access.origin.per_element]
    itemsize = _main_itemsize(traffic)
    width, index = _row_vectors(program, size, traffic)
    vectors = size.hint // width if size.is_constant else -(-size.hint // width)

    two_pass = in_two_passes(program)
    packed = _is_worth_packing(peeled(two_pass, index, width) if index else two_pass, size, width)
    held = max(held_bytes(two_pass, packed=packed), 1 if packed else 4) * width
    room = max(_HELD_BYTES, _MOST_HELD_BYTES // held * held)
    resident = size.is_constant and 0 < vectors * held <= MAX_WORKGROUP_THREADS * room
    if not held_bytes(program):  # a loop too reads the row only once, and needs fewer registers
        resident &= vectors <= _THREADS * _MOST_CHUNKS
    packed &= resident

    chunks = _MOST_CHUNKS * _clamp(VECTOR_BYTES // (width * itemsize), 1, 4)
    if resident:
        chunks = _clamp(_HELD_BYTES // held, 1, 2 * chunks if packed else chunks)
    to_fill = target.cus * _BUSY_THREADS_PER_CU // max(program.x_size.hint, 1)
    to_coalesce = _SEGMENT_BYTES // (width * itemsize)
    parts = max(-(-vectors // chunks), min(vectors, max(to_fill, to_coalesce)))
    wave = target.chip.wave_size
    fewest = 1 if size.is_constant else wave  # a dynamic row may turn out far longer
    if index or not size.is_multiple_of(width):  # a thread for each element of the two ends
        fewest = max(fewest, 2 * width)
    parts = _clamp(power_of_two(parts), fewest, MAX_WORKGROUP_THREADS)

    threads = parts if parts > wave else _THREADS
    if parts <= wave and program.x_size.is_constant:
        threads = _clamp(power_of_two(parts * program.x_size.hint), wave, _THREADS)
    layout = Reduction(
        threads=threads,
        width=width,
        axis="r",
        parts=parts,
        chunks=-(-vectors // parts) if resident else None,
        packed=packed,
        alignment=min(_LINE_BYTES // itemsize, parts // 2) if index else 1,
    )
    program = two_pass if resident else program
    return peeled(program, index, layout.alignment) if index else program, layout


def _row_vectors(program: Program, size: Value, traffic: list[Access]) -> tuple[int, Value | None]:
    """Their width, and the index that rows must be peeled for, if any."""
    itemsize = _main_itemsize(traffic)
    widest = VECTOR_BYTES // itemsize
    if size.hint < _FEWEST_RAGGED_VECTORS * widest:
        return _width(program, traffic, "r", size if size.is_constant else None), None
    width = _width(program, traffic, "r")
    if 2 * width >= widest and width > 1:
        return width, None
    # Whatever has another index, such as a norm's weights, is left with scalar accesses. Those then
    # lie a vector apart, and cost more than before even if they hit the cache.
    total = sum(access.bytes for access in traffic)
    for index in dict.fromkeys(access.index for access in traffic):
        lanes = Lanes(peeled(program, index, widest), "r", widest)
        served = [access.bytes for access in traffic if access.is_vector(lanes)]
        if 4 * sum(served) > 3 * total and 2 * len(served) > len(traffic):
            return widest, index
    return width, None


def _is_worth_packing(program: Program, size: Value, width: int) -> bool:
    """A workgroup that has a compute unit to itself leaves memory idle while it computes."""
    plain = held_bytes(program)
    if size.hint * plain <= MAX_WORKGROUP_THREADS // 2 * _HELD_BYTES:
        return False
    lanes, passes = Lanes(program, "r", width), sections(program, resident=True, packed=True)
    loads = (value for section in passes for value in section.imports if value.per_element)
    return all(map(lanes.is_vector_load, loads)) and held_bytes(program, packed=True) < plain


def _columns(program: Program, size: Value, traffic: list[Access], target: Target) -> Reduction:
    width = min(_width(program, traffic, "x", program.x_size), 8)  # each lane has its own state
    vectors = -(-program.x_size.hint // width)
    fewest = min(_SEGMENT_BYTES // (width * _main_itemsize(traffic)), 32, power_of_two(vectors))
    to_fill = power_of_two(target.cus * _BUSY_THREADS_PER_CU // vectors)
    parts = min(to_fill, _floor_power(size.hint // 8), 2 * _THREADS // max(fewest, 1))
    wave = target.chip.wave_size
    across = _THREADS if parts == 1 else _clamp(_THREADS // parts, fewest, 32)
    across = max(min(across, power_of_two(vectors)), wave // parts)
    return Reduction(threads=across * parts, width=width, axis="x", parts=parts, chunks=None)


def _width(program: Program, traffic: list[Access], axis: str, whole: Value | None = None) -> int:
    """The widest vector that serves half of the traffic. It must divide the size `whole`."""
    total = sum(access.bytes for access in traffic)
    width = VECTOR_BYTES // _main_itemsize(traffic)
    while width > 1:
        if whole is None or whole.is_multiple_of(width):
            lanes = Lanes(program, axis, width)
            if 2 * sum(access.bytes for access in traffic if access.is_vector(lanes)) >= total > 0:
                break
        width //= 2
    return width


def _main_itemsize(traffic: list[Access]) -> int:
    """That of the type which moves the most bytes."""
    moved: Counter[int] = Counter()
    for access in traffic:
        moved[access.buffer.dtype.itemsize] += access.bytes
    return max(moved, key=lambda itemsize: (moved[itemsize], -itemsize), default=4)


def _clamp(number: int, least: int, most: int) -> int:
    return max(least, min(number, most))


def _floor_power(number: int) -> int:
    return 1 << max(number.bit_length() - 1, 0)
