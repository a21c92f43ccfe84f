"""Spell out the opaque ops whose layouts are known, so that they are read like any other code."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from inductor_rocm.compat import joint_graph
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.ops.gemm.packed import formats

# bitsandbytes' "fp4". It is not e2m1.
_FP4_SIZES = (0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0)
_FOUR_BIT_TABLES = {
    "nf4": formats.NF4_VALUES,
    "fp4": tuple(sign * size / 12 for sign in (1, -1) for size in _FP4_SIZES),
}


def _int8_matmul(_: Chip, a: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return a @ (weight * scales[:, None]).to(a.dtype).T


def _int4_matmul(
    chip: Chip, a: Tensor, words: Tensor, group: int, scales_and_zeros: Tensor
) -> Tensor:
    """Each word has two steps of 16 along K, in the order of the vendor's matrix instruction."""
    n, inner = 8 * words.shape[0], words.shape[3]
    codes = formats.fields(words, 4, order=(0, 4, 1, 5, 2, 6, 3, 7))
    if chip.backend == "hip":
        codes = codes.view(n // 16, -1, 4, 16, inner, 2, 4).permute(0, 3, 1, 4, 5, 2, 6)
    else:
        codes = codes.view(n // 8, -1, 8, 4, inner, 4, 2).permute(0, 2, 1, 4, 5, 3, 6)
    scales, zeros = scales_and_zeros.permute(2, 1, 0)[..., None].float()
    return a @ ((codes.reshape(n, -1, group) - 8) * scales + zeros).flatten(1).to(a.dtype).T


def _blockwise(
    _: Chip, codes: Tensor, scales: Tensor, table: Tensor, block: int, dtype: torch.dtype
) -> Tensor:
    return formats.looked_up(codes.flatten(), scales, table, block).view(codes.shape).to(dtype)


def _four_bit(
    _: Chip,
    codes: Tensor,
    scales: Tensor,
    block: int,
    kind: str | Tensor,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    table = (
        torch.tensor(_FOUR_BIT_TABLES[kind], device=codes.device) if isinstance(kind, str) else kind
    )
    codes = formats.fields(codes.reshape(-1).view(torch.uint8), 4, order=(1, 0))[: math.prod(shape)]
    return formats.looked_up(codes, scales, table, block).view(shape).to(dtype)


def _four_bit_matmul(
    chip: Chip,
    a: Tensor,
    codes: Tensor,
    shape: Sequence[int],
    scales: Tensor,
    block: int,
    kind: str,
    bias: Tensor | None = None,
    absmax_8bit: Tensor | None = None,
    absmax_code: Any = None,
    absmax_offset: Any = None,
) -> Tensor:
    if absmax_8bit is not None:
        scales = formats.nested_scales(absmax_8bit, scales, absmax_code, absmax_offset)
    return F.linear(a, _four_bit(chip, codes, scales, block, kind, shape, a.dtype), bias)


def _four_bit_vector(
    chip: Chip,
    a: Tensor,
    codes: Tensor,
    shape: Sequence[int],
    scales: Tensor,
    table: Tensor,
    block: int,
) -> Tensor:
    return F.linear(a, _four_bit(chip, codes, scales, block, table, shape, a.dtype))


def _has_int4_layout(node: Node, chip: Chip) -> bool:
    """PyTorch packs in this way on NVIDIA's GPUs and on CDNA, where N is padded to 16."""
    words = node.args[1].meta["val"]  # type: ignore[union-attr]
    is_packed = words.dim() == 4 and words.dtype == torch.int32 and words.is_contiguous()
    return is_packed and (
        chip.backend == "cuda" or (chip.matrix_unit == "mfma" and words.shape[0] % 2 == 0)
    )


def _is_on_a_gpu(node: Node, _: Chip) -> bool:
    """On the CPU, bitsandbytes may have packed these weights in another way."""
    return node.meta["val"].is_cuda


_SPELLINGS: dict[str, tuple[Callable[..., Tensor], Callable[[Node, Chip], bool] | None]] = {
    "aten._weight_int8pack_mm.default": (_int8_matmul, None),
    "aten._weight_int4pack_mm.default": (_int4_matmul, _has_int4_layout),
    "bitsandbytes.dequantize_blockwise.default": (_blockwise, None),
    "bitsandbytes.dequantize_4bit.default": (_four_bit, None),
    "bitsandbytes.gemm_4bit.default": (_four_bit_matmul, None),
    "bitsandbytes.gemv_4bit.default": (_four_bit_vector, _is_on_a_gpu),
}


def spell_out(node: Node, chip: Chip) -> bool:
    """Replace the node, if it is such an op. Return whether it was."""
    function, applies = _SPELLINGS.get(str(node.target), (None, None))
    if function is None or (applies and not applies(node, chip)):
        return False
    if any(
        0 in map(joint_graph.example, x.meta["val"].shape)
        for x in node.all_input_nodes
        if torch.is_tensor(x.meta["val"])
    ):
        return False
    spelt = joint_graph.inline(node, functools.partial(function, chip), *node.args, **node.kwargs)
    node.replace_all_uses_with(spelt)
    node.graph.erase_node(node)
    return True
