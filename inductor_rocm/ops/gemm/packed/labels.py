"""A short name for a recipe, for reports and the tuning cache. Nothing is decided by it."""

from __future__ import annotations

import functools

import torch

from inductor_rocm.compat import gpu
from inductor_rocm.ops.gemm.packed import reference
from inductor_rocm.ops.gemm.packed.gguf import BLOCK_TYPES, BlockType
from inductor_rocm.ops.gemm.packed.recipe import E2M1, Apply, Code, Recipe, parts, positions
from inductor_rocm.tuning.dtypes import NAMES

_PROBED_ROWS = 8


@functools.lru_cache(maxsize=1024)
def label(recipe: Recipe) -> str:
    """A GGUF type such as "Q4_K", or else the kind of number and its block, as in "int4/128"."""
    with gpu.real_tensors(), torch.device("cpu"):
        for name, kind in BLOCK_TYPES.items():
            if _agrees(recipe, kind):
                return name
    own = [code for code in recipe.codes if recipe.own_fields[0] in code.fields]
    blocks = [recipe.block(p) for p in positions(recipe.weight) if not recipe.is_own(p)]
    lengths = (recipe.k, recipe.n)
    axes = zip(*blocks, strict=True)
    sides = [
        min(sizes) for sizes, whole in zip(axes, lengths, strict=False) if 1 < min(sizes) < whole
    ]
    return "/".join(filter(None, [_number(recipe, own[0]), "x".join(map(str, sides))]))


def _number(recipe: Recipe, code: Code) -> str:
    for part in parts(recipe.weight):
        if isinstance(part, Apply) and part.op == "view" and part.args == (code,):
            return "e2m1" if part.dtype == E2M1 else NAMES[part.dtype]
        for field in part.fields if isinstance(part, Code) else ():
            if any(code in parts(index) for index, _ in field.moves):
                return f"table{code.width}"
    return f"int{code.width}" if code.width <= 8 else "words"


def _agrees(recipe: Recipe, kind: BlockType) -> bool:
    """Whether it makes the same weights of a few random blocks."""
    along_k = recipe.runs_along_k
    length, lines = (recipe.k, recipe.n) if along_k else (recipe.n, recipe.k)
    row_bytes, given = (
        length // kind.weights * kind.nbytes,
        [x for x in recipe.tensors if not x.table],
    )
    if length % kind.weights or [stored.nbytes for stored in given] != [lines * row_bytes]:
        return False
    count = min(_PROBED_ROWS, lines)
    random = torch.Generator().manual_seed(0)
    rows = torch.randint(256, (count, row_bytes), dtype=torch.uint8, generator=random)
    axes = (torch.arange(length), torch.arange(count))[:: 1 if along_k else -1]
    tensors = recipe.with_tables([rows.view(-1)], lambda table: table.constants(rows.device))
    try:
        ours = reference.weights(recipe, tensors, *axes).float()
    except IndexError:  # its rows lie in another order
        return False
    ours, theirs = ours.T if along_k else ours, kind.dequantise(rows)
    limit = theirs.unflatten(1, (-1, kind.weights)).abs().amax(2).repeat_interleave(kind.weights, 1)
    is_comparable = (limit > 2**-10) & (limit < 2**15)  # the model may compute in fp16
    return bool(((ours - theirs).abs() <= limit / 64)[is_comparable].all())
