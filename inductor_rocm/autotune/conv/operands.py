"""A convolution's tensors, the library's call, and the check of an answer."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Callable, Iterator, Sequence

import torch

from inductor_rocm.autotune.conv.problem import ConvProblem, inverse
from inductor_rocm.autotune.operands import Operands
from inductor_rocm.autotune.verify import Comparison, judge, largest, spread, tolerance
from inductor_rocm.compat import conv as compat
from inductor_rocm.heuristics.conv import ConvConfig

SPOT_CHANNELS = 16
_SPOT_PIXELS = 24
_WINOGRAD_ERROR = 4  # times a plain sum's; the library may transform its operands, and round them


class ConvOperands(Operands[ConvProblem]):
    def bounds(self, name: str) -> tuple[float, float] | None:
        """The output has about unit variance."""
        unit = math.sqrt(3)
        small = unit * math.sqrt(self.problem.phases / self._terms)
        return {"x": (-unit, unit), "w": (-small, small), "bias": (-1, 1)}.get(name)

    def arguments(self, config: ConvConfig) -> dict[str, torch.Tensor]:
        if config.split_k == 1:
            return self.tensors
        return self.tensors | self.borrowed({"sums": self.problem.partial_sums(config.split_k)})

    def library(self, name: str | None = None) -> None:
        self._by_library()

    @property
    def checks_library(self) -> bool:
        return False  # it writes an output of its own, which must then agree with ours

    def wrong_answer(
        self, launch: Callable[[], object], references: Sequence[str | None]
    ) -> str | None:
        """The library is never given a slice: MIOpen would search again for each new shape."""
        self._as_torch_has_it("out").fill_(math.nan)
        launch()
        dtype = self.problem.dtype
        fault = judge(self._against_spot_sums(), tolerance(dtype, self._terms))
        if fault or not references:
            return fault
        dtype = "tf32" if dtype == "fp32" and compat.library_may_round() else dtype
        return judge([self._against_library()], _WINOGRAD_ERROR * tolerance(dtype, self._terms))

    @property
    def _terms(self) -> int:
        return self.problem.group_in * self.problem.taps

    def _as_torch_has_it(self, name: str) -> torch.Tensor:
        return self.tensors[name].permute(inverse(self.problem.memory_orders()["out"]))

    @functools.cached_property
    def _library_operands(self) -> list[torch.Tensor]:
        """Inductor gives the library both in the output's format."""
        order = self.problem.memory_orders()["out"]
        ordered = (self.tensors[name].permute(order).contiguous() for name in "xw")
        # A view gives axes of length 1 their usual strides, from which PyTorch reads the format.
        return [each.view(-1).view(each.shape).permute(inverse(order)) for each in ordered]

    def _by_library(self) -> torch.Tensor:
        """Without the bias, which Inductor adds in a kernel of its own."""
        problem, (x, weight) = self.problem, self._library_operands
        _, stride, padding, dilation, output_padding = zip(*problem.axes, strict=True)
        geometry = stride, padding, dilation, problem.transposed, output_padding
        return torch.convolution(x, weight, None, *geometry, problem.groups)

    def _against_library(self) -> Comparison:
        expected = self._by_library()
        if self.problem.bias:
            expected += self._as_torch_has_it("bias")
        size = largest(expected)
        return largest(expected.sub_(self._as_torch_has_it("out"))), size

    def _against_spot_sums(self) -> Iterator[Comparison]:
        """Every output must have been written, and some are summed again."""
        out, (channels, sums) = self._as_torch_has_it("out"), self._spot_sums
        yield largest(out) * 0, torch.zeros((), device=out.device)
        got = torch.stack([out.movedim(1, -1)[spot][channels] for spot in sums])
        expected = torch.stack(list(sums.values()))
        yield largest(expected - got), largest(expected)

    @functools.cached_property
    def _spot_sums(self) -> tuple[torch.Tensor, dict[tuple[int, ...], torch.Tensor]]:
        """Some channels, and their right values at two corners and at pixels in between."""
        problem, out = self.problem, self._as_torch_has_it("out")
        channels, rng = spread(out, 1, SPOT_CHANNELS), random.Random(0)
        groups, weight = channels // problem.group_out, self.tensors["w"]
        if problem.transposed:
            weight = weight.unflatten(0, (problem.groups, -1))
            weight = weight[groups, :, channels % problem.group_out]
        else:
            weight = weight[channels]
        lengths = [out.size(0), *out.shape[2:]]
        spots = [(0,) * len(lengths), tuple(length - 1 for length in lengths)]
        spots += [tuple(map(rng.randrange, lengths)) for _ in range(_SPOT_PIXELS)]
        sums = {spot: self._sum_at(spot, weight, groups) for spot in dict.fromkeys(spots)}
        if problem.bias:
            bias = self._as_torch_has_it("bias").movedim(1, -1)[spots[0]][channels]
            sums = {spot: value + bias for spot, value in sums.items()}
        return channels, sums

    def _sum_at(
        self, spot: tuple[int, ...], weight: torch.Tensor, groups: torch.Tensor
    ) -> torch.Tensor:
        problem, (image, *pixel) = self.problem, spot
        sources = [
            axis.sources(place, size.value, problem.transposed)
            for axis, place, size in zip(problem.axes, pixel, problem.image, strict=True)
        ]
        if not all(sources):
            return torch.zeros(len(groups), device=groups.device)
        window = _box(self.tensors["x"][image], [[*each.values()] for each in sources])
        window = window.unflatten(0, (problem.groups, -1))[groups].float()
        if problem.transposed:  # later taps read earlier pixels
            window = window.flip(list(range(2, window.dim())))
        return window.mul_(_box(weight, [[*each] for each in sources])).flatten(1).sum(1)


def _box(tensor: torch.Tensor, indices: Sequence[list[int]]) -> torch.Tensor:
    """A view of evenly spaced indices along each of the last axes, in ascending order."""
    slices = [slice(None)] * (tensor.dim() - len(indices))
    for first, *rest in map(sorted, indices):
        slices.append(slice(first, max([first, *rest]) + 1, rest[0] - first if rest else 1))
    return tensor[tuple(slices)]
