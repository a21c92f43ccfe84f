"""HIP is given a code object, and the emulator reads assembly. This leads from one to the other."""

import ctypes
import hashlib
import os
import struct
from pathlib import Path

from standin.disassembly import disassemble

_by_triton = {}


def read(address):
    """HIP is not told the size. An ELF file from LLVM ends with its table of sections."""
    table, entry_bytes, entries = struct.unpack("<40xQ10xHH", ctypes.string_at(address, 62))
    return ctypes.string_at(address, table + entry_bytes * entries)


def remember(code, assembly):
    _place(code).write_text(assembly)


def assembly_of(code):
    """The text that the stand-in's hipRTC or Triton assembled. Anything else is disassembled."""
    if _place(code).exists():
        return _place(code).read_text()
    if code not in _by_triton:
        known = set(_by_triton.values())
        built = Path(os.environ["TRITON_CACHE_DIR"]).glob("*/*.hsaco")
        _by_triton.update({path.read_bytes(): path for path in built if path not in known})
    if code in _by_triton:
        return _by_triton[code].with_suffix(".amdgcn").read_text()
    return disassemble(code, Path(os.environ["ROCM_PATH"], "bin"))


def _place(code):
    return Path(os.environ["STANDIN_ASSEMBLY"], f"{hashlib.sha256(code).hexdigest()}.s")
