"""GGUF's block formats in plain PyTorch. Each function takes the bytes of some blocks, one a row.

The layouts are ggml's. The arithmetic is in fp32, as ggml's is.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from inductor_rocm.errors import InvalidValue
from inductor_rocm.ops.gemm.packed.reference import E2M1_VALUES

IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _cut(blocks: Tensor, *sizes: int) -> tuple[Tensor, ...]:
    return blocks.split([*sizes, blocks.shape[1] - sum(sizes)], dim=1)


def _half(pairs: Tensor) -> Tensor:
    return pairs.contiguous().view(torch.float16).float()


def _planes(packed: Tensor, width: int, run: int) -> Tensor:
    """Each `run` bytes hold that many values in their lowest bits, as many above, and so on."""
    shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=packed.device)
    planes = packed.unflatten(1, (-1, 1, run)) >> shifts[:, None]
    return (planes & 2**width - 1).flatten(1).int()


def _grouped(values: Tensor, scales: Tensor, offsets: Tensor | None = None) -> Tensor:
    scaled = values.unflatten(1, (scales.shape[1], -1)) * scales[..., None]
    return (scaled if offsets is None else scaled + offsets[..., None]).flatten(1)


def _table(values: tuple[float, ...], codes: Tensor) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=codes.device)[codes]


def _five_bits(high: Tensor, low: Tensor) -> Tensor:
    return _planes(low, 4, 16) | _planes(high, 1, 1) << 4


def _six_bit_scales(header: Tensor) -> tuple[Tensor, Tensor]:
    """Of eight groups, the last four keep their top two bits in the bytes of the first four."""
    scale, least, scales, leasts, low = header.split([2, 2, 4, 4, 4], dim=1)
    scales = torch.cat([scales & 63, low & 15 | scales >> 6 << 4], dim=1)
    leasts = torch.cat([leasts & 63, low >> 4 | leasts >> 6 << 4], dim=1)
    return _half(scale) * scales, -_half(least) * leasts


def q4_0(blocks: Tensor) -> Tensor:
    scale, codes = _cut(blocks, 2)
    return (_planes(codes, 4, 16) - 8) * _half(scale)


def q4_1(blocks: Tensor) -> Tensor:
    scale, least, codes = _cut(blocks, 2, 2)
    return _planes(codes, 4, 16) * _half(scale) + _half(least)


def q5_0(blocks: Tensor) -> Tensor:
    scale, high, low = _cut(blocks, 2, 4)
    return (_five_bits(high, low) - 16) * _half(scale)


def q5_1(blocks: Tensor) -> Tensor:
    scale, least, high, low = _cut(blocks, 2, 2, 4)
    return _five_bits(high, low) * _half(scale) + _half(least)


def q8_0(blocks: Tensor) -> Tensor:
    scale, codes = _cut(blocks, 2)
    return codes.view(torch.int8) * _half(scale)


def q2_k(blocks: Tensor) -> Tensor:
    groups, codes, scale, least = _cut(blocks, 16, 64, 2)
    scales, offsets = _half(scale) * (groups & 15), -_half(least) * (groups >> 4)
    return _grouped(_planes(codes, 2, 32), scales, offsets)


def q3_k(blocks: Tensor) -> Tensor:
    high, low, low_scales, high_scales, scale = _cut(blocks, 32, 64, 8, 4)
    scales = (_planes(low_scales, 4, 8) | _planes(high_scales, 2, 4) << 4) - 32
    return _grouped((_planes(low, 2, 32) | _planes(high, 1, 32) << 2) - 4, _half(scale) * scales)


def q4_k(blocks: Tensor) -> Tensor:
    header, codes = _cut(blocks, 16)
    return _grouped(_planes(codes, 4, 32), *_six_bit_scales(header))


def q5_k(blocks: Tensor) -> Tensor:
    header, high, low = _cut(blocks, 16, 32)
    return _grouped(_planes(low, 4, 32) | _planes(high, 1, 32) << 4, *_six_bit_scales(header))


def q6_k(blocks: Tensor) -> Tensor:
    low, high, scales, scale = _cut(blocks, 128, 64, 16)
    codes = _planes(low, 4, 64) | _planes(high, 2, 32) << 4
    return _grouped(codes - 32, _half(scale) * scales.view(torch.int8))


def iq4_nl(blocks: Tensor) -> Tensor:
    scale, codes = _cut(blocks, 2)
    return _table(IQ4_VALUES, _planes(codes, 4, 16)) * _half(scale)


def iq4_xs(blocks: Tensor) -> Tensor:
    scale, high_scales, low_scales, codes = _cut(blocks, 2, 2, 4)
    scales = (_planes(low_scales, 4, 1) | _planes(high_scales, 2, 1) << 4) - 32
    return _grouped(_table(IQ4_VALUES, _planes(codes, 4, 16)), _half(scale) * scales)


def mxfp4(blocks: Tensor) -> Tensor:
    exponent, codes = _cut(blocks, 1)
    doubled = tuple(2 * value for value in E2M1_VALUES)
    return _table(doubled, _planes(codes, 4, 16)) * torch.exp2(exponent.float() - 128)


class BlockType(NamedTuple):
    weights: int
    nbytes: int
    decode: Callable[[Tensor], Tensor]

    def dequantise(self, stored: Tensor) -> Tensor:
        """From uint8, with whole blocks along the last axis."""
        return self.decode(stored.reshape(-1, self.nbytes)).reshape(
            *stored.shape[:-1], stored.shape[-1] // self.nbytes * self.weights
        )


BLOCK_TYPES = {
    "Q4_0": BlockType(32, 18, q4_0),
    "Q4_1": BlockType(32, 20, q4_1),
    "Q5_0": BlockType(32, 22, q5_0),
    "Q5_1": BlockType(32, 24, q5_1),
    "Q8_0": BlockType(32, 34, q8_0),
    "Q2_K": BlockType(256, 84, q2_k),
    "Q3_K": BlockType(256, 110, q3_k),
    "Q4_K": BlockType(256, 144, q4_k),
    "Q5_K": BlockType(256, 176, q5_k),
    "Q6_K": BlockType(256, 210, q6_k),
    "IQ4_NL": BlockType(32, 18, iq4_nl),
    "IQ4_XS": BlockType(256, 136, iq4_xs),
    "MXFP4": BlockType(32, 17, mxfp4),
}


def dequantize_gguf(blocks: Tensor, kind: str) -> Tensor:
    """Return the fp32 weights of GGUF blocks, such as those of the type "Q4_K".

    `blocks` is uint8, with whole blocks along its last axis, as the package `gguf` reads them.
    """
    if (block_type := BLOCK_TYPES.get(str(kind).upper())) is None:
        raise InvalidValue(
            f"the block type {kind!r} is not one of {', '.join(BLOCK_TYPES)}. "
            "Choose a file in one of those."
        )
    if blocks.dtype != torch.uint8 or not blocks.dim() or blocks.shape[-1] % block_type.nbytes:
        raise InvalidValue(
            f"{kind} needs uint8 with a multiple of {block_type.nbytes} bytes along the last "
            f"axis, and got {blocks.dtype} of {list(blocks.shape)}."
        )
    return block_type.dequantise(blocks)
