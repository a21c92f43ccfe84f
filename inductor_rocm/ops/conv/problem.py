"""A convolution as the tuner sees it: its geometry and dtype, with no tensors and no graph."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from inductor_rocm.heuristics.config import ITEM_BYTES
from inductor_rocm.heuristics.conv import ConvShape, can_merge, is_direct
from inductor_rocm.ops.conv.reference import Axis, geometry, reference
from inductor_rocm.support.quantities import power_of_two
from inductor_rocm.tuning import verify
from inductor_rocm.tuning.problem import Expected, Problem, Tensors, Where
from inductor_rocm.tuning.tensors import ALIGNMENT_BYTES, Dim, Tensor, index_bits

_LEAST_PACKED_CHANNELS = 8  # of a group; fewer would not make a wide load


@dataclass(frozen=True, kw_only=True)
class ConvProblem(Problem):
    """`torch.convolution` of dense tensors."""

    dtype: str  # of the arithmetic: "fp16", "bf16", "tf32" or "fp32"
    batch: Dim
    image: tuple[Dim, ...]  # of the input
    in_channels: int
    out_channels: int
    axes: tuple[Axis, ...]
    groups: int = 1
    transposed: bool = False
    bias: bool = False
    channels_last: bool = False  # the output's format, and that of the library's operands

    @property
    def group_in(self) -> int:
        return self.in_channels // self.groups

    @property
    def group_out(self) -> int:
        return self.out_channels // self.groups

    @property
    def geometry(self) -> tuple[Any, ...]:
        return geometry(self.axes, self.transposed, self.groups)

    @property
    def library_order(self) -> list[int]:
        """The axes of the library's tensors, from the outermost in memory."""
        first = list(range(len(self.axes) + 2))
        return [0, *first[2:], 1] if self.channels_last else first

    @property
    def out_image(self) -> tuple[Dim, ...]:
        return tuple(
            Dim(max(axis.output_size(size.value, self.transposed), 1), 1 if size.dynamic else None)
            for axis, size in zip(self.axes, self.image, strict=True)
        )

    @property
    def dynamic(self) -> bool:
        return any(size.dynamic for size in (self.batch, *self.image))

    @property
    def pixels(self) -> int:
        """Of the output, over the whole batch."""
        return math.prod(size.value for size in (self.batch, *self.out_image))

    @property
    def bucket(self) -> int:
        """Problems whose pixels round up to the same power of two share their tuning."""
        return power_of_two(self.pixels)

    @property
    def phases(self) -> int:
        return math.prod(axis.stride for axis in self.axes) if self.transposed else 1

    @property
    def taps(self) -> int:
        return math.prod(axis.kernel for axis in self.axes)

    @property
    def flops(self) -> int:
        return -(-2 * self.pixels * self.out_channels * self.group_in * self.taps // self.phases)

    @property
    def terms(self) -> int:
        """The products in each output's sum."""
        return self.group_in * self.taps

    @property
    def tolerance(self) -> float:
        return verify.tolerance(self.dtype, self.terms)

    def reference(self, tensors: Tensors, output: str, where: Where) -> Expected:
        return reference(tensors, where, self.axes, self.groups, self.transposed)

    def sample_counts(self, output: str, rank: int) -> Sequence[int]:
        return [2, 16, *{3: [16], 4: [4, 4]}.get(rank, [2, 3, 3])]

    @property
    def is_pointwise(self) -> bool:
        return not self.transposed and all(axis[:3] == Axis(1)[:3] for axis in self.axes)

    @property
    def is_direct(self) -> bool:
        return is_direct(self.groups, self.group_in, self.group_out)

    @property
    def packs(self) -> bool:
        """Whether the template is given channels-last copies of the library's operands.

        A tap shifts a run of pixels off its alignment, so only a run of channels makes a wide load.
        """
        merges = can_merge(self.groups, self.group_in, self.group_out)
        is_narrow = self.group_in < _LEAST_PACKED_CHANNELS and not merges
        if self.channels_last or self.is_direct or is_narrow:
            return False
        rows_align = self.image[-1].is_multiple_of(ALIGNMENT_BYTES // ITEM_BYTES[self.dtype])
        return not (self.is_pointwise and rows_align)

    def memory_orders(self) -> dict[str, list[int]]:
        """For each of the template's tensors, its axes from the outermost in memory."""
        first = list(range(len(self.axes) + 2))
        last = [0, *first[2:], 1]
        x = weight = last if self.channels_last or self.packs else first
        if self.is_direct and self.channels_last:  # a tile runs across the groups
            weight = [*first[1:], 0]
        return {"x": x, "w": weight, "out": self.library_order}

    def tensors(self) -> dict[str, Tensor]:
        dtype, orders = "fp32" if self.dtype == "tf32" else self.dtype, self.memory_orders()
        outer = self.in_channels if self.transposed else self.out_channels
        inner = self.group_out if self.transposed else self.group_in
        weight = tuple(map(Dim, (outer, inner, *(axis.kernel for axis in self.axes))))
        out = (self.batch, Dim(self.out_channels), *self.out_image)
        tensors = {
            "x": Tensor.dense((self.batch, Dim(self.in_channels), *self.image), dtype, orders["x"]),
            "w": Tensor.dense(weight, dtype, orders["w"]),
            "out": Tensor.dense(out, dtype, orders["out"]),
        }
        if self.bias:
            tensors["bias"] = Tensor(out, tuple(Dim(int(a == 1)) for a in range(len(out))), dtype)
        return tensors

    def shape(self) -> ConvShape:
        """What is ranked. Like the cache's key, it knows only the bucket of the image's size."""
        strides = math.prod(axis.stride for axis in self.axes)
        has_strips = self.phases == 1 and (self.channels_last or len(self.axes) > 1)
        return ConvShape(
            dtype=self.dtype,
            rows=-(-self.bucket // self.phases),
            in_channels=self.group_in,
            out_channels=self.group_out,
            taps=-(-self.taps // self.phases),
            groups=self.groups,
            phases=self.phases,
            overlap=self.taps if self.transposed else max(self.taps // strides, 1),
            channels_last=self.channels_last or self.packs,
            transposed=self.transposed,
            dynamic=self.dynamic,
            first_kernel=self.axes[0].kernel * has_strips,
        )

    def name(self, bucket: int) -> str:
        """What the cache calls this convolution, at that many pixels."""
        op = f"conv{'_transpose' * self.transposed}{len(self.axes)}d"
        words = [op, self.dtype, f"~{bucket}px", f"{self.in_channels}>{self.out_channels}"]
        for field, values in zip(Axis._fields, zip(*self.axes, strict=True), strict=True):
            if set(values) != {Axis._field_defaults.get(field)}:
                words.append(f"{field}={'x'.join(map(str, values))}")
        flags = {
            f"groups={self.groups}": self.groups > 1,
            "bias": self.bias,
            "channels_last": self.channels_last,
            "packed": self.packs,
            "dynamic": self.dynamic,
            "i64": index_bits(self.tensors().values()) == 64,
        }
        return " ".join([*words, *(flag for flag, is_set in flags.items() if is_set)])

    def __str__(self) -> str:
        return self.name(self.bucket)
