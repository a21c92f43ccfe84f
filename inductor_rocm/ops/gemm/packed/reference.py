"""Follow a recipe in plain PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from inductor_rocm.ops.gemm.packed.layouts import locate
from inductor_rocm.ops.gemm.packed.recipe import (
    E2M1,
    Apply,
    Code,
    Constant,
    Expr,
    Field,
    Position,
    Recipe,
)

E2M1_VALUES = (
    0.0,
    0.5,
    1.0,
    1.5,
    2.0,
    3.0,
    4.0,
    6.0,
    -0.0,
    -0.5,
    -1.0,
    -1.5,
    -2.0,
    -3.0,
    -4.0,
    -6.0,
)
SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes
CHUNK_WEIGHTS, BYTES_FOR_A_WEIGHT = 2**19, 64  # while `widen` works on a chunk
_LARGEST_CHUNK = 2**22  # whose temporaries take 256 MiB


def _checked(index: Tensor, length: Tensor) -> Tensor:
    if bool(((index < -length) | (index >= length)).any()):
        raise IndexError(f"an index of a packed weight is out of bounds for size {int(length)}")
    return index.remainder(length)


# There are two more. "cast" converts a number, and "view" reads an integer's low bits as a float.
OPS: Mapping[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "floordiv": torch.floor_divide,  # these two only by a positive constant
    "mod": torch.remainder,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "eq": torch.eq,
    "ne": torch.ne,
    "lt": torch.lt,
    "le": torch.le,
    "gt": torch.gt,
    "ge": torch.ge,
    "where": torch.where,
    "index": _checked,  # an index that was read from memory, and the length of its axis
}
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def weights(recipe: Recipe, tensors: Sequence[Tensor], k: Tensor, n: Tensor) -> Tensor:
    """Return the weights with these row and column numbers. Each of `tensors` has one axis."""
    device = tensors[0].device
    k, n = k.to(device)[:, None], n.to(device)[None, :]
    memory = [tensor.view(torch.uint8) for tensor in tensors]

    def read(field: Field) -> Tensor:
        bit = value(field.position)
        byte = sum((value(index) * step for index, step in field.moves), bit >> 3)
        count = -(-field.width // 8)
        word = sum(memory[field.tensor][byte + i].long() << 8 * i for i in range(count))
        return word >> (bit & 7) & (2**field.width - 1 if field.width < 64 else -1)

    @functools.cache
    def value(expr: Expr) -> Tensor:
        match expr:
            case Position():
                return _at(expr, k, n)
            case Constant(number, dtype):
                return torch.tensor(number, dtype=dtype, device=device)
            case Code(fields, flipped):
                bits, width = torch.tensor(0, device=device), 0
                for field in fields:
                    bits, width = bits | read(field) << width, width + field.width
                return (bits ^ flipped).to(expr.dtype)
        return _apply(expr, [*map(value, expr.args)])

    result = value(recipe.weight).expand(len(k), n.shape[1])
    value.cache_clear()  # the function refers to itself, so would hold its tensors until collected
    return result


def _at(position: Position, k: Tensor, n: Tensor) -> Tensor:
    down = locate(position.k, k if position.k else k[:1])
    return down + locate(position.n, n if position.n else n[:, :1]) + position.offset


def _apply(expr: Apply, operands: Sequence[Tensor]) -> Tensor:
    if expr.op == "cast":
        return operands[0].to(expr.dtype)
    if expr.op == "view" and expr.dtype == E2M1:
        return torch.tensor(E2M1_VALUES, device=operands[0].device)[operands[0].long()]
    if expr.op == "view":
        return operands[0].to(SIGNED[expr.dtype.itemsize]).view(expr.dtype)
    # PyTorch computes in fp32 and then rounds, so a constant need not fit a 16-bit type.
    widened = (x.float() if x.is_floating_point() else x for x in operands)
    return OPS[expr.op](*widened).to(expr.dtype)


def widen(recipe: Recipe, tensors: Sequence[Tensor], out: Tensor, spare_bytes: int = 0) -> Tensor:
    """Write every weight into `out`, a few columns at a time. With bytes to spare it takes more."""
    k = torch.arange(recipe.k, device=out.device)
    chunk = min(max(spare_bytes // (2 * BYTES_FOR_A_WEIGHT), CHUNK_WEIGHTS), _LARGEST_CHUNK)
    for n in torch.arange(recipe.n, device=out.device).split(max(chunk // recipe.k, 1)):
        out[:, n] = weights(recipe, tensors, k, n).to(out.dtype)
    return out
