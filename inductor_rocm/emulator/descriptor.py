"""What a kernel asks of the runtime, read from its `.amdhsa_` directives and its metadata."""

from __future__ import annotations

import re
from dataclasses import dataclass

from .errors import InvalidProgram
from .targets import TARGETS, Target


@dataclass(frozen=True)
class Parameter:
    """One kernel argument's place in the kernarg segment."""

    kind: str
    offset: int
    size: int

    @property
    def hidden(self) -> bool:
        return self.kind.startswith("hidden_")


@dataclass(frozen=True)
class Descriptor:
    """The kernel descriptor and the code object's notes about one kernel."""

    name: str
    arch: str
    wave_size: int
    parameters: tuple[Parameter, ...]
    kernarg_bytes: int
    static_lds_bytes: int
    scratch_bytes: int
    max_threads: int
    vgprs: int
    directives: dict[str, int]  # without their `.amdhsa_` prefix

    @property
    def target(self) -> Target:
        return TARGETS[self.arch]

    @classmethod
    def parse(cls, text: str, kernel: str | None) -> Descriptor:
        arch = _arch(text)
        kernels = dict(re.findall(r"\.amdhsa_kernel\s+(\S+)(.*?)\.end_amdhsa_kernel", text, re.S))
        if kernel is None and len(kernels) == 1:
            (kernel,) = kernels
        if kernel is None or kernel not in kernels:
            raise InvalidProgram(f"pass `kernel=` one of the kernels in the text: {list(kernels)}")
        directives = re.findall(r"\.amdhsa_(\w+)\s+(\d+)\s*$", kernels[kernel], re.M)
        notes, arguments = _metadata(text, kernel)
        try:
            return cls(
                name=kernel,
                arch=arch,
                wave_size=int(notes["wavefront_size"]),
                parameters=tuple(
                    Parameter(each["value_kind"], int(each["offset"]), int(each["size"]))
                    for each in arguments
                ),
                kernarg_bytes=int(notes["kernarg_segment_size"]),
                static_lds_bytes=int(notes["group_segment_fixed_size"]),
                scratch_bytes=int(notes["private_segment_fixed_size"]),
                max_threads=int(notes["max_flat_workgroup_size"]),
                vgprs=int(notes.get("vgpr_count", 0)) - int(notes.get("agpr_count", 0)),
                directives={name: int(value) for name, value in directives},
            )
        except KeyError as missing:
            raise InvalidProgram(f"the metadata of kernel {kernel} lacks {missing}") from None


def _arch(text: str) -> str:
    match = re.search(r'\.amdgcn_target\s+"[^"]*?(gfx[\w-]+)', text)
    if not match:
        raise InvalidProgram("this is not AMD GPU assembly: it has no .amdgcn_target directive")
    if match[1] not in TARGETS:
        raise InvalidProgram(f"cannot emulate {match[1]}, only {', '.join(TARGETS)}")
    return match[1]


def _metadata(text: str, kernel: str) -> tuple[dict[str, str], list[dict[str, str]]]:
    """The fields of a kernel and of each of its arguments, from YAML as LLVM indents it."""

    def fields(entry: str, indent: int) -> dict[str, str]:
        return dict(re.findall(rf"^(?: {{{indent}}})?\.(\w+): +(\S+)", entry, re.M))

    for entry in text.partition("amdhsa.kernels:")[2].split("\n  - ")[1:]:
        notes = fields(entry, 4)
        if notes.get("name", "").strip("'\"") == kernel:
            items = [fields(item, 8) for item in entry.split("\n      - ")[1:]]
            return notes, [item for item in items if "value_kind" in item]
    raise InvalidProgram(f"the text has no .amdgpu_metadata for kernel {kernel}")
