"""The syntax of an instruction: an opcode, operands and modifiers."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto

from ..errors import UnsupportedInstruction
from ..memory import Slot, aperture
from ..targets import Target
from ..waves import EXEC, FLAT_SCRATCH, M0, SCC, TTMP, VCC, Waves

Step = Callable[[Waves], None]


@dataclass(frozen=True)
class Context:
    """What an instruction's meaning depends on besides its own text."""

    target: Target
    wave_size: int
    first_agpr: int  # accumulation registers are stored after the kernel's VGPRs
    labels: Mapping[str, int]


class Kind(Enum):
    VECTOR = auto()
    SCALAR = auto()
    CONSTANT = auto()
    NOTHING = auto()  # `null` and `off`: reads as zero, and ignores writes
    NAME = auto()  # a label, or a term such as `hwreg(HW_REG_MODE, 0, 2)`


@dataclass(frozen=True)
class Operand:
    """A register, a run of registers or a constant, with the modifiers written around it."""

    kind: Kind
    index: int = 0
    count: int = 1
    value: int | float = 0
    name: str = ""
    half: int | None = None  # 0 for `v1.l` and 1 for `v1.h`
    negate: bool = False
    absolute: bool = False
    sign_extend: bool = False

    def word(self, index: int) -> Operand:
        """One register of a run."""
        return replace(self, index=self.index + index, count=1)


NAMED_OPERANDS = {
    "null": Operand(Kind.NOTHING),
    "off": Operand(Kind.NOTHING),
    "m0": Operand(Kind.SCALAR, M0),
    "scc": Operand(Kind.SCALAR, SCC),
    "src_scc": Operand(Kind.SCALAR, SCC),
    "src_shared_base": Operand(Kind.CONSTANT, value=aperture(Slot.LDS)),
    "src_private_base": Operand(Kind.CONSTANT, value=aperture(Slot.SCRATCH)),
    **{
        name + suffix: Operand(Kind.SCALAR, index + offset, count)
        for name, index in (("vcc", VCC), ("exec", EXEC), ("flat_scratch", FLAT_SCRATCH))
        for suffix, offset, count in (("", 0, 2), ("_lo", 0, 1), ("_hi", 1, 1))
    },
}

_ENCODING = re.compile(r"(_e32|_e64)?(_dpp|_sdwa)?$")
_TOKEN = re.compile(r"((?:[^\s,\[(]|\[[^\]]*\]|\([^)]*\))+)\s*(,?)")
_REGISTER = re.compile(r"(v|a|s|ttmp)(?:(\d+)|\[(\d+):(\d+)\])(?:\.([lh]))?")
_INTEGER = re.compile(r"-?(0x[0-9a-fA-F]+|\d+)")
_FLOAT = re.compile(r"-?\d+\.\d+(e[+-]?\d+)?")
_WRAPPERS = (
    ("neg(", ")", "negate"),
    ("-", "", "negate"),
    ("|", "|", "absolute"),
    ("abs(", ")", "absolute"),
    ("sext(", ")", "sign_extend"),
)


@functools.lru_cache(maxsize=8192)
def _parse_operand(text: str, first_agpr: int) -> Operand:
    if text in NAMED_OPERANDS:
        return NAMED_OPERANDS[text]
    if match := _REGISTER.fullmatch(text):
        file, single, first, last, half = match.groups()
        index, count = (int(single), 1) if single else (int(first), int(last) - int(first) + 1)
        index += {"a": first_agpr, "ttmp": TTMP}.get(file, 0)
        kind = Kind.VECTOR if file in ("v", "a") else Kind.SCALAR
        return Operand(kind, index, count, half="lh".index(half) if half else None)
    if _INTEGER.fullmatch(text):
        return Operand(Kind.CONSTANT, value=int(text, 0))
    if _FLOAT.fullmatch(text):
        return Operand(Kind.CONSTANT, value=float(text))
    for prefix, suffix, flag in _WRAPPERS:
        if text.startswith(prefix) and text.endswith(suffix):
            inner = _parse_operand(text.removeprefix(prefix).removesuffix(suffix), first_agpr)
            return replace(inner, **{flag: True})  # type: ignore[arg-type]
    return Operand(Kind.NAME, name=text)


@dataclass
class Instruction:
    """A parsed instruction.

    A decoder takes each modifier that it understands. Any that is left over is an error, so none
    can be ignored by accident.
    """

    opcode: str  # without the suffix that names its encoding
    operands: list[Operand]
    modifiers: dict[str, str]
    pc: int
    context: Context

    @classmethod
    def parse(cls, text: str, pc: int, context: Context) -> Instruction:
        (mnemonic, _), *tokens = _TOKEN.findall(text)
        operands, modifiers = [], {}
        expect_operand = True
        for token, comma in tokens:
            if expect_operand:
                operands.append(_parse_operand(token, context.first_agpr))
            else:
                name, _, value = token.partition(":")
                modifiers[name] = value
            expect_operand = bool(comma)
        return cls(_ENCODING.sub("", mnemonic, count=1), operands, modifiers, pc, context)

    def expect(self, count: int) -> list[Operand]:
        """The operands, of which there must be `count`."""
        if len(self.operands) != count:
            raise UnsupportedInstruction(f"{self.opcode} should have {count} operands")
        return self.operands

    def take_flag(self, name: str) -> bool:
        return self.modifiers.pop(name, None) is not None

    def take_int(self, name: str, default: int = 0) -> int:
        if not _INTEGER.fullmatch(self.modifiers.get(name, "")):
            return default
        return int(self.modifiers.pop(name), 0)

    def take_list(self, name: str, length: int, default: int = 0) -> list[int]:
        """A modifier such as `op_sel:[0,1]`, padded to `length`."""
        text = self.modifiers.pop(name, "").strip("[]")
        values = [int(value) for value in text.split(",") if value]
        return values + [default] * (length - len(values))

    def take_choice(self, name: str, choices: Mapping[str, object], default: str) -> str:
        choice = self.modifiers.pop(name, default)
        if choice not in choices:
            raise UnsupportedInstruction(f"unknown modifier {name}:{choice}")
        return choice

    def check_modifiers_used(self) -> None:
        if self.modifiers:
            names = ", ".join(self.modifiers)
            raise UnsupportedInstruction(f"unknown modifier {names} on {self.opcode}")


Decoder = Callable[[Instruction], Step]
