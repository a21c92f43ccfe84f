"""The table of well-known formats: each one's tensors, and its dequantisation in plain PyTorch.

A model is never matched against these rows, since its own code is read into a recipe. They serve
wherever a format is asked for by name, and stand in for libraries' opaque ops.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from inductor_rocm.compat import joint_graph
from inductor_rocm.errors import InvalidValue
from inductor_rocm.ops.gemm.packed import sampling
from inductor_rocm.ops.gemm.packed.gguf import BLOCK_TYPES
from inductor_rocm.ops.gemm.packed.reading.reader import Reader, Reading
from inductor_rocm.ops.gemm.packed.reading.subgraph import Subgraph
from inductor_rocm.ops.gemm.packed.reference import E2M1_VALUES

# QLoRA's quantiles of the normal distribution, as bitsandbytes stores them.
NF4_VALUES = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_GROUP, _NF4_BLOCK, _NF4_NEST = 128, 64, 256
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)

Shapes = Sequence[tuple[Sequence[int], torch.dtype]]


class Format(NamedTuple):
    tensors: Callable[[int, int, torch.dtype], Shapes]  # for N, K and the dtype of the model
    dequantise: Callable[..., Tensor]  # from those tensors to N x K numbers, in any shape
    k_multiple: int
    n_multiple: int = 1

    def weight(self, tensors: Sequence[Tensor], n: int, dtype: torch.dtype) -> Tensor:
        """As a linear layer holds it."""
        return self.dequantise(*tensors).reshape(n, -1).to(dtype)

    def read(self, n: int, k: int, dtype: torch.dtype) -> Reading:
        if k % self.k_multiple or n % self.n_multiple:
            raise InvalidValue(
                f"this format needs K to be a multiple of {self.k_multiple} and N of "
                f"{self.n_multiple}, and they are {k} and {n}."
            )
        return _read(self, n, k, dtype)

    def sample(
        self, n: int, k: int, dtype: torch.dtype, device: torch.device | str
    ) -> list[Tensor]:
        """Random tensors that are valid in this format, and give weights of a modest size."""
        reading, generator = self.read(n, k, dtype), torch.Generator(device).manual_seed(n + k)
        shapes = self.tensors(n, k, dtype)
        tensors = [torch.zeros(shape, dtype=kind, device=device) for shape, kind in shapes]
        for number, place in enumerate(reading.recipe.with_tables(reading.tensors, lambda _: None)):
            if place is not None:
                sampling.fill(reading.recipe, number, tensors[place].view(-1), generator)
        return tensors


@functools.lru_cache(maxsize=256)
def _read(row: Format, n: int, k: int, dtype: torch.dtype) -> Reading:
    """In what it returns, each of the format's tensors is given by its place among them."""
    graph = joint_graph.traced(
        lambda *stored: row.weight(stored, n, dtype), row.tensors(n, k, dtype)
    )
    inputs = graph.find_nodes(op="placeholder")
    reading = Reader().read(Subgraph(graph.output_node().all_input_nodes[0]), is_transposed=True)
    if isinstance(reading, str):
        raise InvalidValue(
            f"{n}x{k} weights in this format are not read as packed, because {reading}."
        )
    places = [*map(inputs.index, reading.tensors)]
    return reading._replace(tensors=places)


def fields(words: Tensor, width: int, axis: int = -1, order: Sequence[int] = ()) -> Tensor:
    """Cut each integer into fields of `width` bits, which follow each other along `axis`."""
    axis %= words.dim()
    order = order or range(8 * words.itemsize // width)
    shifts = torch.tensor([width * at for at in order], dtype=words.dtype, device=words.device)
    shifted = words.unsqueeze(axis + 1) >> shifts.view(-1, *[1] * (words.dim() - axis - 1))
    return (shifted & 2**width - 1).flatten(axis, axis + 1)


def _in_groups(values: Tensor, scales: Tensor, zeros: Tensor | int = 0) -> Tensor:
    zeros = zeros if isinstance(zeros, int) else zeros[..., None].to(scales.dtype)
    return (values.unflatten(1, (scales.shape[1], -1)).to(scales.dtype) - zeros) * scales[..., None]


def _gptq(width: int, words: Tensor, zeros: Tensor, scales: Tensor, groups: Tensor) -> Tensor:
    return ((fields(words, width, 0) - (fields(zeros, width) + 1)[groups]) * scales[groups]).T


def _awq(words: Tensor, zeros: Tensor, scales: Tensor) -> Tensor:
    values, zeros = (fields(each, 4, order=_AWQ_ORDER) for each in (words, zeros))
    return _in_groups(values.T, scales.T, zeros.T)


def _fp8_blocks(values: Tensor, scales: Tensor) -> Tensor:
    n, k = values.shape
    return (
        values.float() * scales.repeat_interleave(_GROUP, 0)[:n].repeat_interleave(_GROUP, 1)[:, :k]
    )


def _mxfp4(codes: Tensor, exponents: Tensor) -> Tensor:
    values = torch.tensor(E2M1_VALUES, device=codes.device)[fields(codes, 4).int()]
    return _in_groups(values, torch.exp2(exponents.float() - 127))


def looked_up(codes: Tensor, scales: Tensor, table: Tensor, block: int) -> Tensor:
    """bitsandbytes' blocks: they follow each other through the whole tensor, across its rows."""
    return table[codes.int()] * scales.repeat_interleave(block)[: len(codes)]


def nf4(
    codes: Tensor, scales: Tensor, table: Tensor | None = None, block: int = _NF4_BLOCK
) -> Tensor:
    table = torch.tensor(NF4_VALUES, device=codes.device) if table is None else table
    return looked_up(
        fields(codes.view(-1).view(torch.uint8), 4, order=(1, 0)), scales, table, block
    )


def nested_scales(codes: Tensor, scales: Tensor, table: Tensor, offset: Tensor) -> Tensor:
    return looked_up(codes, scales, table, _NF4_NEST) + offset


def _gptq_row(width: int) -> Format:
    def tensors(n: int, k: int, dtype: torch.dtype) -> Shapes:
        words, groups = 32 // width, k // _GROUP
        integers = (k // words, n), (groups, n // words)
        return [
            *((shape, torch.int32) for shape in integers),
            ((groups, n), dtype),
            ((k,), torch.int32),
        ]

    return Format(tensors, functools.partial(_gptq, width), _GROUP, 32 // width)


def _gguf_row(name: str) -> Format:
    kind = BLOCK_TYPES[name]
    return Format(
        lambda n, k, _: [((n, k // kind.weights * kind.nbytes), torch.uint8)],
        kind.dequantise,
        kind.weights,
    )


_E4M3, _INT8, _BYTE, _INT32, _FP32 = (
    torch.float8_e4m3fn,
    torch.int8,
    torch.uint8,
    torch.int32,
    torch.float32,
)

FORMATS: Mapping[str, Format] = {
    "int8": Format(lambda n, k, t: [((n, k), _INT8), ((n, 1), t)], _in_groups, 1),
    "int8-groups": Format(
        lambda n, k, t: [((n, k), _INT8), ((n, k // _GROUP), t), ((n, k // _GROUP), _INT8)],
        _in_groups,
        _GROUP,
    ),
    "int4": Format(
        lambda n, k, t: [((n, k // 2), _BYTE), ((n, k // _GROUP), t), ((n, k // _GROUP), t)],
        lambda codes, scales, zeros: _in_groups(fields(codes, 4), scales, zeros),
        _GROUP,
    ),
    "compressed-tensors": Format(
        lambda n, k, t: [((n, k // 8), _INT32), ((n, k // _GROUP), t)],
        lambda words, scales: _in_groups(fields(words, 4), scales, 8),
        _GROUP,
    ),
    "gptq": _gptq_row(4),
    "gptq-int8": _gptq_row(8),
    "awq": Format(
        lambda n, k, t: [
            ((k, n // 8), _INT32),
            ((k // _GROUP, n // 8), _INT32),
            ((k // _GROUP, n), t),
        ],
        _awq,
        _GROUP,
        8,
    ),
    "fp8": Format(lambda n, k, _: [((n, k), _E4M3)], lambda values: values, 1),
    "fp8-rows": Format(lambda n, k, _: [((n, k), _E4M3), ((n, 1), _FP32)], _in_groups, 1),
    "fp8-blocks": Format(
        lambda n, k, _: [((n, k), _E4M3), ((-(-n // _GROUP), -(-k // _GROUP)), _FP32)],
        _fp8_blocks,
        1,
    ),
    "mxfp4": Format(lambda n, k, _: [((n, k // 2), _BYTE), ((n, k // 32), _BYTE)], _mxfp4, 32),
    "nf4": Format(
        lambda n, k, _: [((n * k // 2,), _BYTE), ((n * k // _NF4_BLOCK,), _FP32)], nf4, _NF4_BLOCK
    ),
    "nf4-nested": Format(
        lambda n, k, _: [
            ((n * k // 2,), _BYTE),
            ((n * k // _NF4_BLOCK,), _BYTE),
            ((-(-n * k // (_NF4_BLOCK * _NF4_NEST)),), _FP32),
            ((256,), _FP32),
            ((), _FP32),
        ],
        lambda codes, *scales: nf4(codes, nested_scales(*scales)),
        _NF4_BLOCK,
    ),
    **{name.lower().replace("mxfp4", "gguf-mxfp4"): _gguf_row(name) for name in BLOCK_TYPES},
}
