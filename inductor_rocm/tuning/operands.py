"""The tensors that a problem's candidates share. All are carved from one allocation."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic

import torch

from inductor_rocm.tuning import verify
from inductor_rocm.tuning.dtypes import STORAGE
from inductor_rocm.tuning.plan import Plan, padded, tensor_bytes
from inductor_rocm.tuning.problem import P, Tensors
from inductor_rocm.tuning.tensors import Tensor

_FP8_UNDER_TWO = -0x41  # a mask that clears the exponent's top bit
_INTEGER_POISON = -(2**31)


class Operands(Generic[P]):
    """Random inputs, and room for the outputs. An op's subclass adds the vendor's library.

    They are random because a GPU draws less power, and so runs faster, on zeros.
    """

    checks_library = True  # whether a library, too, must pass the check to compete

    def __init__(self, plan: Plan[P], device: torch.device) -> None:
        self.problem = plan.problem
        arena = _Arena(torch.empty(plan.arena_bytes, dtype=torch.uint8, device=device))
        generator = torch.Generator(device).manual_seed(0)  # not the user's
        self.tensors = {}
        for name, tensor in plan.tensors.items():
            memory = arena.take_for(tensor)
            if name not in self.problem.outputs:
                self.fill(name, memory, generator)
            self.tensors[name] = _view(memory, tensor)
        self.scratch = arena.take(padded(plan.scratch_bytes))
        self.flush = arena.take(plan.flush_bytes).view(torch.half) if plan.flush_bytes else None
        if self.flush is not None:
            self.flush.zero_()

    def fill(self, name: str, memory: torch.Tensor, generator: torch.Generator) -> None:
        """Give an input valid values, with which no type overflows. `memory` has one axis."""
        randomise(memory, -1, 1, generator)

    def library(self, name: str | None = None) -> Tensors | None:
        """Run that library, or PyTorch's own choice. Return any outputs that it allocates."""
        raise NotImplementedError

    def differs_from_library(self, name: str | None) -> str | None:
        """Compare every element of the outputs with that library's, where that is possible."""
        return None

    def wrong_answer(
        self, launch: Callable[[], Any], libraries: Sequence[str | None] = ()
    ) -> str | None:
        """Run `launch` on poisoned outputs, and return what is wrong with the result, if anything.

        `libraries` have passed this check themselves.
        """
        outputs: Tensors = {name: self.tensors[name] for name in self.problem.outputs}
        for output in outputs.values():
            output.fill_(math.nan if output.is_floating_point() else _INTEGER_POISON)
        if isinstance(own := launch(), Mapping):
            outputs = own
        is_written = all(map(_is_written, outputs.values()))
        error = verify.sample_error(self._samples, outputs) if is_written else math.nan
        fault = verify.verdict(error, self.problem.tolerance)
        return fault or (self.differs_from_library(libraries[0]) if libraries else None)

    @functools.cached_property
    def _samples(self) -> list[verify.Sample]:
        with _one_thread():
            return verify.samples(self.problem, self.tensors)

    def with_scratch(self, scratch: Mapping[str, Tensor]) -> Tensors:
        """The check uses the same memory, but only once a launch has finished."""
        arena = _Arena(self.scratch)
        return self.tensors | {name: _view(arena.take_for(t), t) for name, t in scratch.items()}


def randomise(memory: torch.Tensor, low: float, high: float, generator: torch.Generator) -> None:
    """int8 and bool get any bits, and fp8 any number under 2 that is not zero."""
    if memory.itemsize > 1 and memory.is_floating_point():
        memory.uniform_(low, high, generator=generator)
        return
    bits = memory.view(torch.int8).random_(-128, 128, generator=generator)
    if memory.is_floating_point():
        bits.bitwise_and_(_FP8_UNDER_TWO).bitwise_or_(1)  # to one family, "minus zero" is NaN


def without_broadcast(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """The builds keep every core busy, so a team of threads would wait for its slowest member."""
    usual = torch.get_num_threads()
    torch.set_num_threads(1)
    with ThreadPoolExecutor(1) as elsewhere:  # that was also the count for any thread yet to start
        elsewhere.submit(torch.set_num_threads, usual)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


def _is_written(output: torch.Tensor) -> bool:
    if output.is_floating_point():
        return math.isfinite(verify.largest(output).item())
    return output.amin().item() != _INTEGER_POISON


class _Arena:
    def __init__(self, memory: torch.Tensor) -> None:
        self._unused = memory

    def take(self, count: int) -> torch.Tensor:
        part, self._unused = self._unused.split([count, len(self._unused) - count])
        return part

    def take_for(self, tensor: Tensor) -> torch.Tensor:
        return self.take(tensor_bytes(tensor)).view(STORAGE[tensor.dtype].torch)


def _view(memory: torch.Tensor, tensor: Tensor) -> torch.Tensor:
    # The library takes its leading dimension from a stride even where that axis has length 1.
    strides = [
        tensor.span if size.value == 1 else stride.value
        for size, stride in zip(tensor.shape, tensor.strides, strict=True)
    ]
    memory = memory[0 if tensor.aligned else 1 :]
    return memory.as_strided([size.value for size in tensor.shape], strides)
