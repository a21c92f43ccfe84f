"""What differs between GPU generations, beyond what the assembly text already spells out."""

from __future__ import annotations

from dataclasses import dataclass, replace

KIB = 1024


@dataclass(frozen=True)
class Target:
    """The traits of an instruction set that change what the same text means."""

    max_lds_bytes: int = 64 * KIB
    # Thread ids arrive as three 10-bit fields of v0, rather than in v0, v1 and v2.
    packed_thread_ids: bool = True
    # Workgroup and wave ids arrive in ttmp7, ttmp8 and ttmp9, rather than after the user SGPRs.
    ids_in_trap_registers: bool = False
    # 16-bit instructions of up to two sources clear the upper half of their destination.
    zeroes_high_half: bool = False
    # WMMA wants whole rows of A and columns of B in each half of the wave.
    wmma_repeats_operands: bool = False
    # 8-bit floats have no infinity or negative zero, and a bias one greater than OCP's.
    fnuz_fp8: bool = False


_CDNA2 = Target(zeroes_high_half=True)
_RDNA2 = Target(packed_thread_ids=False)
_RDNA3 = Target(wmma_repeats_operands=True)
_RDNA4 = Target(ids_in_trap_registers=True)

TARGETS = {
    "gfx908": replace(_CDNA2, packed_thread_ids=False),
    "gfx90a": _CDNA2,
    "gfx942": replace(_CDNA2, fnuz_fp8=True),
    "gfx950": replace(_CDNA2, max_lds_bytes=160 * KIB),
    **dict.fromkeys((f"gfx103{number}" for number in range(7)), _RDNA2),
    **dict.fromkeys(("gfx1100", "gfx1101", "gfx1102", "gfx1103"), _RDNA3),
    **dict.fromkeys(("gfx1150", "gfx1151", "gfx1152", "gfx1153"), _RDNA3),
    **dict.fromkeys(("gfx1200", "gfx1201"), _RDNA4),
}


def supports(arch: str) -> bool:
    """Whether code for `arch`, such as "gfx1100" or "gfx942:xnack-", can be emulated."""
    return arch.lower().partition(":")[0] in TARGETS
