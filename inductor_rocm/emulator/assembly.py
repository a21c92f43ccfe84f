"""Splits the compiler's assembly text into statements, labels and constant data."""

from __future__ import annotations

import codecs
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from .errors import UnsupportedInstruction
from .memory import Slot, base_address

# Instructions have no encoding here, so a code address is just a statement's index past this base.
CODE_ADDRESS = base_address(Slot.CODE)

_LABEL = re.compile(r"([\w.$]+):")
_DEBUG_LABELS = (".Ltmp", ".Lfunc_")
_INTEGER_SIZES = {".byte": 1, ".short": 2, ".long": 4, ".quad": 8}
_RELOCATION = re.compile(r"([\w.$]+)@rel32@(lo|hi)([+-]\d+)?")
_LONG_BRANCH = re.compile(r"\(([\w.$]+)-\.Lpost_getpc\d+\)(&4294967295|>>32)")


class Statement(NamedTuple):
    """One instruction, not yet decoded."""

    line: int
    text: str
    index_mode: str = ""  # what an `s_set_gpr_idx_on` before it has switched on


@dataclass
class Assembly:
    """The sections of an assembly file that a running kernel can see."""

    statements: list[Statement] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)  # to an index into `statements`
    constants: bytearray = field(default_factory=bytearray)
    symbols: dict[str, int] = field(default_factory=dict)  # to an offset into `constants`

    @classmethod
    def parse(cls, text: str) -> Assembly:
        assembly = cls()
        section = ".text"
        for number, raw in enumerate(text.split("\n"), 1):
            line = raw.strip()
            if not line or line.startswith((".loc\t", ";", "//")):
                continue
            if line.startswith(".section"):
                section = line.split()[1].strip('"')
            elif line in (".text", ".data", ".amdgpu_metadata"):
                section = line
            elif section.startswith(".text"):
                assembly._add_code(number, line.partition(";")[0].rstrip())
            elif section.startswith(".rodata"):
                assembly._add_data(line)
        return assembly

    def _add_code(self, number: int, line: str) -> None:
        if label := _LABEL.match(line):
            if not line.startswith(_DEBUG_LABELS):
                self.labels[label[1]] = len(self.statements)
            line = line[label.end() :].lstrip()
        if line and not line.startswith("."):
            mode = self.statements[-1].index_mode if self.statements else ""
            if line.startswith("s_set_gpr_idx_o"):
                mode = line.partition("gpr_idx(")[2].rstrip(")")
            self.statements.append(Statement(number, line, mode))

    def _add_data(self, line: str) -> None:
        if label := _LABEL.match(line):
            self.symbols[label[1]] = len(self.constants)
            return
        directive, *rest = line.split(None, 1)
        if directive in (".ascii", ".asciz"):
            quoted = rest[0][1 : rest[0].rindex('"')]
            self.constants += codecs.decode(quoted, "unicode_escape").encode("latin-1")
            self.constants += b"\0" * (directive == ".asciz")
            return
        values = "".join(rest).partition(";")[0].split(",")
        if size := _INTEGER_SIZES.get(directive):
            for value in values:
                self.constants += (int(value, 0) % 256**size).to_bytes(size, "little")
        elif directive == ".zero":
            fill = int(values[1], 0) if len(values) > 1 else 0
            self.constants += bytes([fill]) * int(values[0], 0)
        elif directive == ".p2align":
            self.constants += bytes(-len(self.constants) % (1 << int(values[0], 0)))

    def linked(self, index: int) -> Statement:
        """A statement with its pc-relative symbols replaced by numbers.

        `s_getpc_b64` always answers `CODE_ADDRESS`, so that is what they are made relative to.
        """
        statement = self.statements[index]
        text = statement.text
        if match := _RELOCATION.search(text):
            addend = int(match[3] or 0) - self._bytes_since_getpc(index)
            high = match[2] == "hi"
        elif match := _LONG_BRANCH.search(text):
            addend, high = 0, match[2] == ">>32"
        else:
            return statement
        distance = self._address(match[1]) + addend - CODE_ADDRESS
        number = hex((distance >> 32 if high else distance) % 2**32)
        return statement._replace(text=text.replace(match[0], number))

    def _address(self, symbol: str) -> int:
        if symbol in self.labels:
            return CODE_ADDRESS + self.labels[symbol]
        if symbol in self.symbols:
            return base_address(Slot.CONSTANTS) + self.symbols[symbol]
        raise UnsupportedInstruction(f"symbol {symbol} is neither code nor constant data")

    def _bytes_since_getpc(self, index: int) -> int:
        """The part of a relocation's addend that only makes up for where its literal is encoded."""
        distance = 4
        for _, text, _ in reversed(self.statements[:index]):
            if text.startswith("s_getpc_b64"):
                break
            distance += 8 if "@rel32" in text else 4
        return distance
