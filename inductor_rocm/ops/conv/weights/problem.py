"""The gradient of a convolution's weights, as the tuner sees it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields

import torch

from inductor_rocm.heuristics.conv import is_direct
from inductor_rocm.heuristics.conv_weights import WeightsShape
from inductor_rocm.ops.conv.problem import ConvProblem
from inductor_rocm.tuning import verify
from inductor_rocm.tuning.problem import Expected, Tensors, Where
from inductor_rocm.tuning.tensors import Dim, Tensor


@dataclass(frozen=True, kw_only=True)
class WeightsProblem(ConvProblem):
    """It has the convolution's fields. Each pixel of `coarse` meets a window of `fine`.

    `fine` is the input and `coarse` the output's gradient, or the reverse if it is transposed.
    """

    @classmethod
    def of(cls, conv: ConvProblem) -> WeightsProblem:
        return cls(**{field.name: getattr(conv, field.name) for field in fields(conv)})

    @property
    def group_fine(self) -> int:
        return self.group_out if self.transposed else self.group_in

    @property
    def group_coarse(self) -> int:
        return self.group_in if self.transposed else self.group_out

    @property
    def coarse_image(self) -> tuple[Dim, ...]:
        return self.image if self.transposed else self.out_image

    @property
    def is_direct(self) -> bool:
        return is_direct(self.groups, self.group_fine, self.group_coarse)

    @property
    def terms(self) -> int:
        return math.prod(size.value for size in (self.batch, *self.coarse_image))

    def memory_orders(self) -> dict[str, list[int]]:
        image, taps = super().memory_orders()["x"], range(2, 2 + len(self.axes))
        weights = [1, *taps, 0] if self.is_direct else [0, *taps, 1]
        return {"fine": image, "coarse": image, "out": weights}

    def tensors(self) -> dict[str, Tensor]:
        dtype, orders = "fp32" if self.dtype == "tf32" else self.dtype, self.memory_orders()
        x = (self.batch, Dim(self.in_channels), *self.image)
        upstream = (self.batch, Dim(self.out_channels), *self.out_image)
        weights = (self.groups * self.group_coarse, self.group_fine, *(a.kernel for a in self.axes))
        shapes = *(x, upstream)[:: -1 if self.transposed else 1], tuple(map(Dim, weights))
        return {
            name: Tensor.dense(shape, dtype, order)
            for (name, order), shape in zip(orders.items(), shapes, strict=True)
        }

    def sample_counts(self, output: str, rank: int) -> Sequence[int]:
        """Each costs a pass over all the pixels."""
        return [4, 2 if self.group_fine < 8 else 4, *[2] * (rank - 2)]

    def reference(self, tensors: Tensors, output: str, where: Where) -> Expected:
        (rows, columns, *taps), fine, coarse = where, tensors["fine"], tensors["coarse"]
        found, groups = [], rows // self.group_coarse
        for group in groups.unique():
            window = verify.gather(fine, [None, group * self.group_fine + columns])
            for dim, (axis, chosen) in enumerate(zip(self.axes, taps, strict=True)):
                pixels, at = torch.arange(coarse.size(2 + dim), device="cpu"), 2 + 2 * dim
                sources = axis.sources(pixels, window.size(at), transposed=False)[:, chosen]
                window = window.movedim(at, -1)[..., sources].where(sources >= 0, 0)
                window = window.movedim((-2, -1), (at, at + 1))
            # [image, channel, pixel, tap, pixel, tap...] to [channel, tap..., term]
            window = window.permute(*range(1, window.dim(), 2), *range(0, window.dim(), 2))
            factors = verify.gather(coarse, [None, rows[groups == group]]).movedim(1, 0).flatten(1)
            multiply = functools.partial(torch.einsum, "...t,rt->r...")
            found.append(verify.sum_of_products(multiply, window.flatten(1 + len(taps)), factors))
        return Expected(*map(torch.cat, zip(*found, strict=True)))

    def weights_shape(self) -> WeightsShape:
        """What is ranked. Like the cache's key, it knows only the bucket of the image's size."""
        return WeightsShape(
            dtype=self.dtype,
            pixels=-(-self.bucket // self.phases),
            groups=self.groups,
            coarse=self.group_coarse,
            fine=self.group_fine,
            kernel=tuple(axis.kernel for axis in self.axes),
            channels_last=self.channels_last or self.packs,
        )

    def name(self, bucket: int) -> str:
        return super().name(bucket).replace(" ", "_weight ", 1)
