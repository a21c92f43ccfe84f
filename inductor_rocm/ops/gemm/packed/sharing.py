"""Let siblings in one format share their code in a HIP kernel, which then builds much sooner.

The kernel picks each one's addresses by a variable `own`: its place among those that share.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from inductor_rocm.ops.gemm.packed import hip_decoder
from inductor_rocm.ops.gemm.packed.problem import PackedProblem
from inductor_rocm.ops.gemm.packed.units import Unit


class Sharing(NamedTuple):
    """Neighbours among a launch's matmuls, by what follows the names of their tensors."""

    parts: Mapping[str, PackedProblem]
    decoder: hip_decoder.Decoder

    @property
    def widths(self) -> list[int]:
        return [part.n.value for part in self.parts.values()]

    @property
    def weights(self) -> str:
        """The code that defines `weights`."""
        names = (part.weight_names(number) for number, part in self.parts.items())
        return self.decoder.text(max(self.widths), map(_own_pointer, zip(*names, strict=True)))


def find_sharing(
    parts: Mapping[str, PackedProblem], units: Iterable[Unit | None], block_n: int
) -> list[Sharing]:
    """A tile at a ragged edge needs to know its matrix's width, so there the widths must agree."""
    decoders = {}
    for (number, part), unit in zip(parts.items(), units, strict=True):
        assert unit is not None
        decoders[number] = hip_decoder.decoder(part.recipe, unit, part.torch_dtype, part.aligned)

    def kind(number: str) -> object:
        decoder, width = decoders[number], parts[number].n.value
        return number if decoder.has_tables else (decoder, width % block_n and width)

    runs = ([*numbers] for _, numbers in itertools.groupby(parts, kind))
    return [Sharing({each: parts[each] for each in run}, decoders[run[0]]) for run in runs]


def own(choices: Iterable[object]) -> str:
    """The expression that has one of these values, by `own`."""
    *others, last = choices
    tests = "".join(f"own == {at} ? {each} : " for at, each in enumerate(others))
    return f"({tests}{last})" if others else str(last)


def place(variable: str, starts: Iterable[int]) -> str:
    """The value of `own`, given where each part starts in the range of a variable."""
    return " + ".join(f"({variable} >= {start})" for start in [*starts][1:]) or "0"


def _own_pointer(names: tuple[str, ...]) -> str:
    return own(f"(const void*){name}" for name in names) if names[1:] else names[0]
