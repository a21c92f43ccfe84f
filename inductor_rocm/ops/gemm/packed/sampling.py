"""Random contents for a recipe's tensors. Any bits will do, except in scales and indices."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from inductor_rocm.ops.gemm.packed.layouts import locate
from inductor_rocm.ops.gemm.packed.recipe import (
    Apply,
    Code,
    Constant,
    Field,
    Recipe,
    indices_in,
    parts,
)
from inductor_rocm.ops.gemm.packed.reference import CHUNK_WEIGHTS

_SCALES = 2**-7, 2**-6
_SMALL_INTEGER = 8
# For a float that lies among other bytes: the bits to keep of its top byte, and those to set. That
# makes it about as large as `_SCALES`, of either sign.
_TOP_BYTES = {
    torch.float16: (0x83, 0x20),
    torch.bfloat16: (0x80, 0x3C),
    torch.float32: (0x80, 0x3C),
}
_FP8_UNDER_TWO = 0xBF, 0x01  # never "minus zero", which is NaN to one family
_EXPONENT = 0x03, 0x78  # as an exponent with a bias of 127, it gives 2^-7 to 2^-4


def fill(recipe: Recipe, number: int, memory: Tensor, generator: torch.Generator) -> None:
    """Fill the recipe's tensor with that number. `memory` has one axis."""
    if (stored := recipe.tensors[number]).table:
        memory[: stored.length] = stored.constants(memory.device)
        return
    fields = [f for code in recipe.codes for f in code.fields if f.tensor == number]
    if all(field.width == 8 * memory.itemsize > 8 for field in fields):
        if memory.is_floating_point():
            memory.uniform_(*_SCALES, generator=generator)
            return
        if bound := _bound(recipe, fields[0]):
            memory.random_(0, bound, generator=generator)
            # Kernels have one way for neighbours with the same index, and one for the rest.
            half = len(memory) // 2
            memory[:half] = torch.arange(half, device=memory.device) * bound // len(memory)
            return
    content = memory.view(torch.uint8).random_(0, 256, generator=generator)
    for field, keep, add in _limits(recipe):
        if field.tensor == number and (field.moves or recipe.is_own(field.position)):
            content.bitwise_and_(keep).bitwise_or_(add)
        elif field.tensor == number:
            for places in _top_bytes(recipe, field, content.device):
                content[places] = content[places] & keep | add


def _bound(recipe: Recipe, field: Field) -> int | None:
    """For a whole integer: an index, a zero point or a shift. None for a word of weights."""
    for part in indices_in(recipe.weight):
        if Code((field,)) in parts(part):
            assert isinstance(part.args[1], Constant)
            return int(part.args[1].value)
    return None if field in recipe.own_fields else _SMALL_INTEGER


def _limits(recipe: Recipe) -> Iterator[tuple[Field, int, int]]:
    """The fields whose top byte decides whether the weights are finite."""
    for part in dict.fromkeys(parts(recipe.weight)):
        if isinstance(part, Apply) and part.op == "view":
            top = next(each for each in parts(part) if isinstance(each, Code)).fields[-1]
            if top.width >= 8:
                yield top, *_TOP_BYTES.get(part.dtype, _FP8_UNDER_TWO)
        for field in part.fields if isinstance(part, Code) else ():
            for index, _ in field.moves:
                codes = [each for each in parts(index) if isinstance(each, Code)]
                if codes and codes[0].fields[0].width == 8 and recipe.is_shared(codes[0]):
                    yield codes[0].fields[0], *_EXPONENT


def _top_bytes(recipe: Recipe, field: Field, device: torch.device) -> Iterator[Tensor]:
    down, across = (
        torch.from_numpy(np.unique(locate(layout, np.arange(length)))).to(device)
        for layout, length in ((field.position.k, recipe.k), (field.position.n, recipe.n))
    )
    for some in across.split(max(CHUNK_WEIGHTS // len(down), 1)):
        yield (down[:, None] + some + field.position.offset + field.width - 1) >> 3
