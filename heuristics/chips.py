"""What one compute unit of each architecture has. A new chip is a new row.

Register, wave and LDS limits are those of LLVM's AMDGPU back end. Matrix rates are those of AMD's
matrix instruction calculator. RDNA figures are for wave32, which is what Triton builds.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

KIB = 1024
MAX_WORKGROUP_THREADS = 1024
_WIDENED = {"tf32": "fp32", "fp8": "fp16"}


@dataclass(frozen=True)
class Chip:
    """The facts that hold for every product built from one architecture."""

    arch: str
    family: str
    wave_size: int
    simds_per_cu: int
    max_waves_per_simd: int
    vgprs_per_simd: int  # per lane
    vgpr_granule: int  # a wave's registers are allocated in blocks of this many
    max_vgprs: int  # per wave; on CDNA2 and later this includes the accumulation registers
    lds_per_workgroup: int
    lds_per_cu: int
    flops_per_clock: Mapping[str, int] = field(hash=False)  # dense, per CU, by input dtype
    matrix_dtypes: tuple[str, ...]  # the dtypes that run on the matrix unit
    tuned_stages: int  # the deepest pipeline that wins published GEMM searches; 0 without any
    matrix_unit: str = ""  # "mfma", "wmma", or nothing
    fp8_family: str = ""  # "fnuz" or "ocp": the encoding that its fp8 instructions read
    cus_per_die: int = 0  # where a device is several dies, each with its own L2
    cus_per_processor: int = 1  # RDNA pools two CUs, and HIP counts the pairs
    direct_loads_from: tuple[int, int] | None = None  # the first Triton to load straight into LDS
    last_triton: tuple[int, int] | None = None  # where a later Triton cannot build for it
    matrix_operand_copies: int = 1  # gfx11 WMMA wants A and B in both halves of the wave
    waves_per_matrix_op: int = 1  # above 1 where waves share an instruction and its LDS reads
    matrix_tile: int = 0  # Triton's `matrix_instr_nonkdim`; 0 where there is only one shape
    vgpr_margin: int = 0  # to leave below the limit, where builds near it are found to spill
    max_kpack: int = 1
    lds_banks: int = 32  # each gives a CU four bytes in a clock
    max_step_bytes: int = 1024  # of one row along K; a deeper step runs out of registers
    backend: str = "hip"  # Triton's name for the vendor
    pair_dtypes: tuple[str, ...] = ("fp16",)  # in which a lane can take a dot product of two pairs
    # In which PyTorch's grouped matmul is one kernel that does not wait for the host.
    grouped_library_dtypes: tuple[str, ...] = ()
    converts_fp4: bool = False  # one instruction turns two 4-bit floats into wider ones
    merges_atomics: bool = False  # Triton joins the atomics of a wave's lanes on one address
    dpp_lacks_constants: bool = False  # an instruction that reads another lane takes no constant
    # FlexAttention's backward config that was measured best for 16-bit heads of 64 and 128: the
    # rows that a workgroup holds, the step of its loop, its waves and its stages.
    flex_backward: tuple[int, int, int, int] | None = None

    @property
    def vector_lanes(self) -> int:
        """The simple instructions' results that a CU gives in a clock."""
        return 128 if self.backend == "cuda" else 64

    def arithmetic(self, dtype: str) -> str:
        """The dtype that products of `dtype` are computed in.

        tf32 is a licence to round fp32, which a chip without such instructions does not use. One
        without fp8 instructions widens each value to fp16, which holds it exactly.
        """
        return dtype if dtype in self.matrix_dtypes else _WIDENED.get(dtype, dtype)

    def resident_workgroups(self, *, vgprs: int, lds_bytes: int, num_warps: int) -> int:
        """How many workgroups of a kernel fit one processor (a CU, or a pair on RDNA) at once."""
        allocated = -(-max(vgprs, 1) // self.vgpr_granule) * self.vgpr_granule
        waves_per_simd = min(self.max_waves_per_simd, self.vgprs_per_simd // allocated)
        by_waves = waves_per_simd * self.simds_per_cu * self.cus_per_processor // num_warps
        if not lds_bytes:
            return by_waves
        return min(by_waves, self.lds_per_cu * self.cus_per_processor // lds_bytes)

    def waves_per_simd(self, *, vgprs: int, lds_bytes: int, num_warps: int) -> int:
        """Occupancy as LLVM counts it: the waves on the fullest SIMD."""
        groups = self.resident_workgroups(vgprs=vgprs, lds_bytes=lds_bytes, num_warps=num_warps)
        return -(-groups * num_warps // (self.simds_per_cu * self.cus_per_processor))


_CDNA1 = Chip(
    arch="gfx908",
    family="CDNA1",
    wave_size=64,
    simds_per_cu=4,
    max_waves_per_simd=10,
    vgprs_per_simd=256,
    vgpr_granule=4,
    max_vgprs=256,
    lds_per_workgroup=64 * KIB,
    lds_per_cu=64 * KIB,
    flops_per_clock={"fp16": 1024, "bf16": 512, "fp32": 256, "int8": 1024},
    matrix_dtypes=("fp16", "bf16", "fp32", "int8"),
    tuned_stages=0,
    matrix_unit="mfma",
    matrix_tile=16,  # it wins most published searches, and needs a quarter of the accumulators
)
_CDNA2 = replace(
    _CDNA1,
    arch="gfx90a",
    family="CDNA2",
    max_waves_per_simd=8,
    vgprs_per_simd=512,
    vgpr_granule=8,
    max_vgprs=512,
    tuned_stages=2,
    max_kpack=2,
    vgpr_margin=56,  # the operands of a whole step stay in registers
    flops_per_clock={"fp16": 1024, "bf16": 1024, "fp32": 256, "int8": 1024},
)
_CDNA3 = replace(
    _CDNA2,
    arch="gfx942",
    family="CDNA3",
    flops_per_clock={
        "fp16": 2048,
        "bf16": 2048,
        "tf32": 1024,
        "fp32": 256,
        "int8": 4096,
        "fp8": 4096,
    },
    matrix_dtypes=("fp16", "bf16", "tf32", "fp32", "int8", "fp8"),
    fp8_family="fnuz",
    cus_per_die=38,
    merges_atomics=True,
    vgpr_margin=0,  # Triton slices a large tile's step, and so its operands
)
_CDNA4 = replace(
    _CDNA2,
    arch="gfx950",
    family="CDNA4",
    lds_per_workgroup=160 * KIB,
    lds_per_cu=160 * KIB,
    lds_banks=64,
    flops_per_clock={"fp16": 4096, "bf16": 4096, "fp32": 256, "int8": 8192, "fp8": 8192},
    matrix_dtypes=("fp16", "bf16", "fp32", "int8", "fp8"),
    fp8_family="ocp",
    converts_fp4=True,
    pair_dtypes=("fp16", "bf16"),
    cus_per_die=32,
    merges_atomics=True,
    flex_backward=(128, 32, 4, 2),  # pytorch/pytorch PR 194151
    vgpr_margin=0,
    tuned_stages=3,
    direct_loads_from=(3, 8),
    max_kpack=1,  # its instructions are twice as deep, and Triton refuses more
)
_RDNA2 = Chip(
    arch="gfx1030",
    family="RDNA2",
    wave_size=32,
    simds_per_cu=2,
    max_waves_per_simd=16,
    vgprs_per_simd=1024,
    vgpr_granule=16,
    max_vgprs=256,
    lds_per_workgroup=64 * KIB,
    lds_per_cu=64 * KIB,
    flops_per_clock={"fp16": 256, "bf16": 128, "fp32": 128, "int8": 512},
    matrix_dtypes=(),
    tuned_stages=0,
    cus_per_processor=2,
    last_triton=(3, 8),
    vgpr_margin=32,  # past 192 registers LLVM has no wave left to lose, and spends freely
)
_RDNA3 = replace(
    _RDNA2,
    arch="gfx1102",
    family="RDNA3",
    last_triton=None,
    flops_per_clock={"fp16": 512, "bf16": 512, "fp32": 256, "int8": 512},
    matrix_dtypes=("fp16", "bf16", "int8"),
    tuned_stages=2,
    matrix_unit="wmma",
    matrix_operand_copies=2,
    pair_dtypes=("fp16", "bf16"),
    dpp_lacks_constants=True,
)
_LARGE_RDNA3 = replace(_RDNA3, arch="gfx1100", vgprs_per_simd=1536, vgpr_granule=24, vgpr_margin=0)
_RDNA3_5 = replace(_RDNA3, arch="gfx1150", family="RDNA3.5", dpp_lacks_constants=False)
_RDNA4 = replace(
    _LARGE_RDNA3,
    arch="gfx1200",
    family="RDNA4",
    flops_per_clock={"fp16": 1024, "bf16": 1024, "fp32": 256, "int8": 2048, "fp8": 2048},
    matrix_dtypes=("fp16", "bf16", "int8", "fp8"),
    fp8_family="ocp",
    tuned_stages=3,
    matrix_operand_copies=1,
    dpp_lacks_constants=False,
)

CHIPS: Mapping[str, Chip] = {
    chip.arch: chip
    for chip in (
        _CDNA1,
        _CDNA2,
        _CDNA3,
        _CDNA4,
        _RDNA2,
        *(replace(_RDNA2, arch=f"gfx103{number}") for number in (1, 2, 4, 5)),
        _LARGE_RDNA3,
        replace(_LARGE_RDNA3, arch="gfx1101"),
        _RDNA3,
        replace(_RDNA3, arch="gfx1103", tuned_stages=0),
        _RDNA3_5,
        replace(_LARGE_RDNA3, arch="gfx1151", family="RDNA3.5", dpp_lacks_constants=False),
        replace(_RDNA3_5, arch="gfx1152"),
        replace(_RDNA3_5, arch="gfx1153"),
        _RDNA4,
        replace(_RDNA4, arch="gfx1201"),
    )
}

# An arch's name less its last digit gives its family. The value is the family's most modest listed
# member, which stands in for the unlisted ones. gfx90x is left out: most of those are Vega chips.
FAMILY_STAND_INS: Mapping[str, Chip] = {
    chip.arch[:-1]: chip for chip in (_CDNA3, _CDNA4, CHIPS["gfx1035"], _RDNA3, _RDNA3_5, _RDNA4)
}


def chip_of(arch: str) -> Chip | None:
    """The row of an AMD arch, or of the member that stands in for it. It never warns."""
    return CHIPS.get(arch) or FAMILY_STAND_INS.get(arch[:-1])
