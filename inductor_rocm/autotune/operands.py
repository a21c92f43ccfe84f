"""The tensors that a problem's candidates share. All are carved from one allocation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic

import torch

from inductor_rocm.autotune.dtypes import STORAGE
from inductor_rocm.autotune.plan import P, Plan, padded, tensor_bytes
from inductor_rocm.autotune.tensors import Tensor

_FP8_UNDER_TWO = -0x41  # a mask that clears the exponent's top bit


class Operands(ABC, Generic[P]):
    """Random inputs, scaled so that no type overflows, and room for the output.

    They are random because a GPU draws less power, and so runs faster, on zeros.
    """

    def __init__(self, plan: Plan[P], device: torch.device) -> None:
        self.problem = plan.problem
        arena = _Arena(torch.empty(plan.arena_bytes, dtype=torch.uint8, device=device))
        generator = torch.Generator(device).manual_seed(0)  # not the user's
        self.tensors = {}
        for name, tensor in plan.tensors.items():
            memory = arena.take_for(tensor)
            if bounds := self.bounds(name):
                _randomise(memory, bounds, generator)
            self.tensors[name] = _view(memory, tensor)
        self.scratch = arena.take(padded(plan.slice_bytes))
        self.flush = arena.take(plan.flush_bytes).view(torch.half) if plan.flush_bytes else None
        if self.flush is not None:
            self.flush.zero_()

    @abstractmethod
    def bounds(self, name: str) -> tuple[float, float] | None:
        """The range of an input's values, or None for a tensor that is only written."""

    @abstractmethod
    def library(self, name: str | None = None) -> None:
        """Compute the output with that library, or with PyTorch's own kernel."""

    @abstractmethod
    def wrong_answer(
        self, launch: Callable[[], object], references: Sequence[str | None]
    ) -> str | None:
        """Run `launch` on a poisoned output, and return what is wrong with the result, if anything.

        `references` are the libraries that have passed this check themselves.
        """

    @property
    def checks_library(self) -> bool:
        """Whether a library, too, must pass the check to compete."""
        return True

    def arguments(self, config: Any) -> dict[str, torch.Tensor]:
        """The tensors that a config's kernels name."""
        return self.tensors

    def borrowed(self, tensors: Mapping[str, Tensor]) -> dict[str, torch.Tensor]:
        """Place temporaries in the reference's space, which is free until a launch has finished."""
        arena = _Arena(self.scratch)
        return {name: _view(arena.take_for(tensor), tensor) for name, tensor in tensors.items()}


def without_broadcast(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


class _Arena:
    def __init__(self, memory: torch.Tensor) -> None:
        self._unused = memory

    def take(self, count: int) -> torch.Tensor:
        part, self._unused = self._unused.split([count, len(self._unused) - count])
        return part

    def take_for(self, tensor: Tensor) -> torch.Tensor:
        return self.take(tensor_bytes(tensor)).view(STORAGE[tensor.dtype].torch)


def _randomise(
    memory: torch.Tensor, bounds: tuple[float, float], generator: torch.Generator
) -> None:
    if memory.itemsize > 1:
        memory.uniform_(*bounds, generator=generator)
        return
    bits = memory.view(torch.int8).random_(-128, 128, generator=generator)
    if memory.is_floating_point():
        bits.bitwise_and_(_FP8_UNDER_TWO).bitwise_or_(1)  # to one family, "minus zero" is NaN


def _view(memory: torch.Tensor, tensor: Tensor) -> torch.Tensor:
    # The library takes its leading dimension from a stride even where that axis has length 1.
    strides = [
        tensor.span if size.value == 1 else stride.value
        for size, stride in zip(tensor.shape, tensor.strides, strict=True)
    ]
    memory = memory[0 if tensor.aligned else 1 :]
    return memory.as_strided([size.value for size in tensor.shape], strides)
