"""Turn a code object back into assembly for the emulator. The real hipRTC gives only the bytes."""

import re
import struct
import subprocess
import tempfile
from dataclasses import dataclass

_USER_SGPRS = (
    "private_segment_buffer dispatch_ptr queue_ptr kernarg_segment_ptr dispatch_id "
    "flat_scratch_init private_segment_size"
)
# The first bit and the width of each field in a kernel descriptor, from LLVM's AMDGPU guide.
_DESCRIPTOR = {
    "float_round_mode_32": (396, 2),
    "float_round_mode_16_64": (398, 2),
    "system_sgpr_private_segment_wavefront_offset": (416, 1),
    "user_sgpr_count": (417, 5),
    **{f"system_sgpr_workgroup_id_{axis}": (423 + i, 1) for i, axis in enumerate("xyz")},
    "system_sgpr_workgroup_info": (426, 1),
    "system_vgpr_workitem_id": (427, 2),
    **{f"user_sgpr_{name}": (448 + i, 1) for i, name in enumerate(_USER_SGPRS.split())},
    "user_sgpr_kernarg_preload_length": (464, 7),
    "user_sgpr_kernarg_preload_offset": (471, 9),
}


@dataclass
class _Instruction:
    address: int
    text: str
    last_word: int  # of its encoding: the literal, if it has one


def disassemble(code, tools):
    """`tools` is the folder of LLVM's programs."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(code)
        file.flush()
        listing, facts = (
            subprocess.check_output([tools / program, *flags, file.name], text=True)
            for program, *flags in (
                ("llvm-objdump", "--disassemble", "--disassemble-zeroes"),
                ("llvm-readelf", "--wide", "--sections", "--symbols", "--notes"),
            )
        )
    section = re.search(r"\.rodata +PROGBITS +(\w+) (\w+) (\w+)", facts)
    data_address, offset, size = (int(number, 16) for number in section.groups())
    data = code[offset : offset + size]
    address, kernel = re.search(r"(\w+) +64 OBJECT .* (\w+)\.kd$", facts, re.MULTILINE).groups()
    descriptor = int.from_bytes(data[int(address, 16) - data_address :][:64], "little")
    target = re.search(r"amdhsa\.target: +'?([^'\n]+)", facts)[1]
    return "\n".join(
        [
            f'.amdgcn_target "{target}"',
            *_text(listing, data_address),
            ".section .rodata",
            "data:",
            f".byte {','.join(map(str, data))}",
            f".amdhsa_kernel {kernel}",
            *(f".amdhsa_{k} {descriptor >> at & 2**n - 1}" for k, (at, n) in _DESCRIPTOR.items()),
            ".end_amdhsa_kernel",
            ".amdgpu_metadata",
            re.search(r"(?s)amdhsa\.kernels:.*?\n\.\.\.", facts)[0],
        ]
    )


def _text(listing, data_address):
    """Branches and addresses get labels again, since the emulator has no encoding."""
    labels = {int(at, 16): [name] for at, name in re.findall(r"(?m)^(\w+) <(.+)>:$", listing)}
    rows = re.findall(r"(?m)^\t(.+?) *// (\w+):(?: \w{8})*? (\w{8})(?: <.*)?$", listing)
    code = [_Instruction(int(at, 16), text, int(word, 16)) for text, at, word in rows]

    def label(address):
        labels.setdefault(address, []).append(name := f".L{len(labels)}_{address:x}")
        return name

    for index, each in enumerate(code):
        opcode, after = each.text.split()[0], each.address + 4
        if opcode.startswith(("s_branch", "s_cbranch")):
            (words,) = struct.unpack("<h2x", struct.pack("<I", each.last_word))
            each.text = f"{opcode} {label(after + 4 * words)}"
        elif opcode.startswith(("s_load", "s_buffer_load")):
            each.text = each.text.replace(", null", ", 0x0")
        elif opcode == "s_getpc_b64":  # two additions follow, of the distance's halves
            halves = [later for later in code[index:][:8] if later.text.startswith("s_add")][:2]
            goal = after + struct.unpack("<i", struct.pack("<I", halves[0].last_word))[0]
            is_code = goal >= code[0].address
            symbol, addend = (label(goal), 0) if is_code else ("data", goal - data_address)
            for half, addition in zip(("lo", "hi"), halves, strict=True):
                operands = addition.text.rpartition(",")[0]
                addition.text = f"{operands}, {symbol}@rel32@{half}"
                addition.text += f"{addend + addition.address + 4 - after:+}"
    for each in code:
        yield from (f"{name}:" for name in dict.fromkeys(labels.get(each.address, ())))
        if each.text != "s_code_end":
            yield each.text
