"""Builds Triton kernels and snippets of assembly for any architecture, and runs them on arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from inductor_rocm.emulator import Buffer, Pointer, Program, Stats, launch

# One chip for each family: RDNA3, 3.5 and 4, and CDNA2, 3 and 4.
FAMILIES = ("gfx1100", "gfx1151", "gfx1201", "gfx90a", "gfx942", "gfx950")
OLDER = ("gfx1030", "gfx908")

_TRITON_TYPES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e4m3fnuz: "fp8e4b8",
    torch.float8_e5m2: "fp8e5",
    torch.float8_e5m2fnuz: "fp8e5b16",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}


def wave_size(arch: str) -> int:
    return 64 if arch.startswith("gfx9") else 32


def pointer(name: str, array: torch.Tensor | np.ndarray) -> Pointer:
    if isinstance(array, torch.Tensor):
        array = array.view(-1).view(torch.uint8).numpy()
    return Pointer(Buffer(name, array.reshape(-1).view(np.uint8)))


@dataclass(frozen=True)
class Kernel:
    """A compiled Triton kernel."""

    assembly: str
    names: tuple[str, ...]
    threads: int
    lds_bytes: int

    @functools.cached_property
    def program(self) -> Program:
        return Program.parse(self.assembly)

    def edited(self, edit: Callable[[str], str]) -> Kernel:
        """The kernel with a bug planted in its assembly."""
        assembly = edit(self.assembly)
        assert assembly != self.assembly
        return Kernel(assembly, self.names, self.threads, self.lds_bytes)

    def __call__(self, grid: tuple[int, ...], *values: torch.Tensor | int, **options) -> Stats:
        args = [
            value if isinstance(value, int) else pointer(name, value)
            for name, value in zip(self.names, values, strict=True)
        ]
        args += [None, None]  # Triton's own scratch buffers, which these kernels do not use
        options = {"lds_bytes": self.lds_bytes, "check_barriers": True, **options}
        return launch(self.program, (*grid, 1, 1)[:3], (self.threads, 1, 1), args, **options)


def build(function, arch: str, *values: torch.Tensor | int, buffer_ops=True, **settings) -> Kernel:
    """Compiles `function` for arguments like `values`, specialised as Triton's launcher would.

    `settings` holds its constexpr arguments, in capitals, and the compiler's options.
    """
    constants = {name: value for name, value in settings.items() if name.isupper()}
    options = {name: value for name, value in settings.items() if not name.isupper()}
    names = tuple(function.arg_names[: len(values)])
    signature, attributes = {}, {}
    for index, (name, value) in enumerate(zip(names, values, strict=True)):
        if isinstance(value, int):
            signature[name] = "i32" if abs(value) < 2**31 else "i64"
            attributes[index,] = [["tt.divisibility", 16]] * (value % 16 == 0)
        else:
            signature[name] = "*" + _TRITON_TYPES[value.dtype]
            attributes[index,] = [["tt.divisibility", 16]] + [["tt.pointer_range", 32]] * buffer_ops
    signature |= dict.fromkeys(constants, "constexpr")
    compiled = triton.compile(
        ASTSource(function, signature, constants, attributes),
        target=GPUTarget("hip", arch, wave_size(arch)),
        options={"sanitize_overflow": False, "enable_fp_fusion": True, **options},
    )
    threads = compiled.metadata.num_warps * wave_size(arch)
    return Kernel(compiled.asm["amdgcn"], names, threads, compiled.metadata.shared)


def run(function, arch: str, grid: tuple[int, ...], *values, **settings) -> Stats:
    """Compiles and launches, with the check for missing barriers on."""
    return build(function, arch, *values, **settings)(grid, *values)


def assemble(
    arch: str,
    body: str,
    *,
    sizes: tuple[int, ...] = (8,),
    lds: int = 0,
    scratch: int = 0,
    directives: str = "",
    hidden: tuple[str, ...] = (),
) -> Program:
    """Wraps instructions in a kernel named `snippet`, with arguments of `sizes` at s[0:1]."""
    kinds = [("by_value", size) for size in sizes] + [(kind, 4) for kind in hidden]
    arguments = "".join(
        f"      - .offset: {8 * index}\n        .size: {size}\n        .value_kind: {kind}\n"
        for index, (kind, size) in enumerate(kinds)
    )
    return Program.parse(f"""\
.amdgcn_target "amdgcn-amd-amdhsa--{arch}"
.text
snippet:
{body}
s_endpgm
.section .rodata
.amdhsa_kernel snippet
.amdhsa_user_sgpr_kernarg_segment_ptr 1
{directives}
.end_amdhsa_kernel
.amdgpu_metadata
amdhsa.kernels:
  - .args:
{arguments}    .group_segment_fixed_size: {lds}
    .kernarg_segment_size: {8 * len(kinds)}
    .max_flat_workgroup_size: 1024
    .name: snippet
    .private_segment_fixed_size: {scratch}
    .wavefront_size: {wave_size(arch)}
.end_amdgpu_metadata
""")


def evaluate(arch: str, body: str, *inputs, results: int = 1, **settings) -> np.ndarray:
    """Runs `body` in one wave, with `inputs` in v1, v2, ... Returns v10, v11, ... as uint32."""
    lanes = wave_size(arch)
    data = np.zeros((len(inputs) + results, lanes), np.uint32)
    for row, values in zip(data, inputs, strict=False):
        values = np.asarray(values)
        row[:] = values.view(np.uint32) if values.dtype == np.float32 else values.astype(np.uint32)
    loads = [
        f"global_load_dword v{1 + n}, v30, s[30:31] offset:{4 * lanes * n}"
        for n in range(len(inputs))
    ]
    stores = [
        f"global_store_dword v30, v{10 + n}, s[30:31] offset:{4 * lanes * (len(inputs) + n)}"
        for n in range(results)
    ]
    prologue = ["s_load_dwordx2 s[30:31], s[0:1], 0", "v_lshlrev_b32 v30, 2, v0", *loads]
    enable_all = "s_mov_b64 exec, -1" if lanes == 64 else "s_mov_b32 exec_lo, -1"
    program = assemble(arch, "\n".join([*prologue, body, enable_all, *stores]), **settings)
    launch(program, (1, 1, 1), (lanes, 1, 1), [pointer("data", data)])
    return data[len(inputs) :] if results > 1 else data[-1]
