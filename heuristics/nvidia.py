"""An NVIDIA GPU in the table's terms, so that the device path can be tested and timed on one."""

from __future__ import annotations

from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.heuristics.targets import Target

# Dense 16-bit FLOPs per SM and clock, by compute capability. Consumer parts have the default.
_MATRIX_RATES = {(8, 0): 2048, (9, 0): 4096, (10, 0): 8192, (10, 3): 8192}
_CONSUMER_MATRIX_RATE = 1024
_MATRIX_SINCE = {"fp16": (7, 0), "bf16": (8, 0), "tf32": (8, 0), "int8": (8, 0), "fp8": (8, 9)}


def nvidia_device_target(
    *,
    name: str,
    capability: tuple[int, int],
    processors: int,
    threads_per_processor: int,
    shared_per_block: int,
    shared_per_processor: int,
    clock_ghz: float,
    l2_bytes: int,
    memory_bytes: int,
    bandwidth_gbs: float,
) -> Target:
    """Return the target for a device as CUDA describes it. An SM takes the place of a CU."""
    rate = _MATRIX_RATES.get(capability, _CONSUMER_MATRIX_RATE)
    matrix_dtypes = tuple(dtype for dtype, since in _MATRIX_SINCE.items() if capability >= since)
    chip = Chip(
        arch="sm_{}{}".format(*capability),
        family="NVIDIA",
        wave_size=32,
        simds_per_cu=4,
        max_waves_per_simd=threads_per_processor // (4 * 32),
        vgprs_per_simd=512,
        vgpr_granule=8,
        max_vgprs=255,
        lds_per_workgroup=shared_per_block,
        lds_per_cu=shared_per_processor,
        flops_per_clock={
            "fp16": rate,
            "bf16": rate,
            "tf32": rate // 2,
            "fp32": 256,
            "int8": 2 * rate,
            "fp8": 2 * rate,
        },
        matrix_dtypes=matrix_dtypes,
        fp8_family="ocp" if "fp8" in matrix_dtypes else "",
        pair_dtypes=("fp16", "bf16") if "bf16" in matrix_dtypes else (),
        grouped_library_dtypes=("bf16",) if capability[0] in (9, 10) else (),
        tuned_stages=5,
        direct_loads_from=(0, 0),
        waves_per_matrix_op=4 if capability[0] in (9, 10) else 1,
        max_step_bytes=512,
        backend="cuda",
    )
    return Target(name, chip, processors, clock_ghz, l2_bytes, 0, memory_bytes, bandwidth_gbs)
