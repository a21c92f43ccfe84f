"""A parsed kernel, which decodes each basic block to closures when it is first reached."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field

from . import isa
from .assembly import Assembly
from .descriptor import Descriptor
from .errors import InvalidProgram, Location, UnsupportedInstruction


@dataclass(eq=False)
class Block:
    """Instructions that run one after the other, with no way in but at the top."""

    end: int  # the statement after the last
    steps: list[tuple[int, isa.Step]] = field(default_factory=list)
    jump: isa.Jump | None = None  # without one, execution goes on at `end`
    barrier: bool = False
    opcodes: Counter[str] = field(default_factory=Counter)


class Program:
    """One kernel and the functions that it calls. Parse it once and launch it many times."""

    def __init__(self, descriptor: Descriptor, assembly: Assembly) -> None:
        if descriptor.name not in assembly.labels:
            raise InvalidProgram(f"the text has no code for kernel {descriptor.name}")
        self.descriptor = descriptor
        self.assembly = assembly
        self.entry = assembly.labels[descriptor.name]
        code = "\n".join(statement.text for statement in assembly.statements)
        vgprs = max(_registers_named(code, "v"), 3)  # thread ids may arrive in v0 to v2
        vgprs = max(vgprs, descriptor.vgprs)  # an indexed array may have some that are never named
        self.vector_registers = vgprs + _registers_named(code, "a")
        self._context = isa.Context(descriptor.target, descriptor.wave_size, vgprs, assembly.labels)
        self._leaders = set(assembly.labels.values())
        self._blocks: dict[int, Block] = {}

    @classmethod
    def parse(cls, text: str, kernel: str | None = None) -> Program:
        """Reads the assembly that LLVM prints. `kernel` chooses one if the text holds several."""
        return cls(Descriptor.parse(text, kernel), Assembly.parse(text))

    @property
    def name(self) -> str:
        return self.descriptor.name

    @property
    def arch(self) -> str:
        return self.descriptor.arch

    @property
    def wave_size(self) -> int:
        return self.descriptor.wave_size

    def location(self, pc: int) -> Location:
        line, text, _ = self.assembly.statements[pc]
        return Location(self.name, line, text)

    def unsupported(self) -> list[UnsupportedInstruction]:
        """The error that each instruction we cannot execute would raise, reachable or not."""
        errors = []
        for pc in range(len(self.assembly.statements)):
            try:
                self._append(Block(end=pc))
            except UnsupportedInstruction as error:
                errors.append(error)
        return errors

    def block_at(self, pc: int) -> Block:
        if pc not in self._blocks:
            block = Block(end=pc)
            self._append(block)
            while not (block.jump or block.barrier or block.end in self._leaders):
                self._append(block)
            self._blocks[pc] = block
        return self._blocks[pc]

    def _append(self, block: Block) -> None:
        """Extends `block` by one statement."""
        pc = block.end
        if not 0 <= pc < len(self.assembly.statements):
            raise InvalidProgram(f"kernel {self.name} left its code without reaching s_endpgm")
        try:
            decoded = isa.decode(self.assembly.linked(pc), pc, self._context)
        except UnsupportedInstruction as error:
            error.location = self.location(pc)
            raise
        if decoded.step:
            block.steps.append((pc, decoded.step))
        block.jump, block.barrier = decoded.jump, decoded.barrier
        block.opcodes[decoded.opcode] += 1
        block.end += 1


def _registers_named(code: str, file: str) -> int:
    """How many registers of a file ("v" or "a") the code needs."""
    numbers = set(re.findall(rf"\b{file}(?:\[\d+:)?(\d+)\b", code))
    return max(map(int, numbers), default=-1) + 1
