"""One step of any model, given with its arguments, that can be repeated from the same state."""

from __future__ import annotations

import copy
import random
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from inductor_rocm.errors import InvalidValue
from inductor_rocm.tools.compare.measure import Model

_NOT_DATA = (type, types.ModuleType, types.FunctionType)


def seed() -> None:
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def tensors_in(root: object) -> list[torch.Tensor]:
    """In containers and in objects' attributes, such as a KV cache's. Each is listed once."""
    seen: set[int] = set()

    def walk(value: Any) -> Iterator[torch.Tensor]:
        if id(value) in seen or isinstance(value, _NOT_DATA):
            return
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            yield value
            return
        is_listed = isinstance(value, list | tuple)
        named = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for each in value if is_listed else named.values():
            yield from walk(each)

    return list(walk(root))


class ModelStep:
    def __init__(
        self, model: Model, args: Sequence[Any], kwargs: Mapping[str, Any], *, backward: bool
    ) -> None:
        self.model, self._args, self._kwargs, self._backward = model, args, kwargs, backward
        self.tensors = tensors_in([getattr(model, "__self__", model), args, kwargs])
        self._trained = [x for x in self.tensors if x.requires_grad and x.is_leaf]
        if backward and not self._trained:
            raise InvalidValue("--backward needs a weight or an input that requires a gradient.")
        # A step may write to its inputs, its cache and its buffers. The copies take no GPU memory.
        self._start = [(x, x.to("cpu", copy=True)) for x in self.tensors if _may_change(x)]

    def rewind(self) -> None:
        seed()
        with torch.inference_mode():  # which may write to a tensor that was made under it too
            for tensor, values in self._start:
                tensor.copy_(values)

    def run(self, model: Model) -> list[torch.Tensor]:
        """Return the outputs that hold floats, or after a backward pass the gradients."""
        with torch.set_grad_enabled(self._backward):
            outputs = tensors_in(model(*self._args, **self._kwargs))
        outputs = [each for each in outputs if each.is_floating_point()]
        if not self._backward:
            return outputs
        if not (outputs := [each for each in outputs if each.requires_grad]):
            raise InvalidValue("--backward needs an output that requires a gradient.")
        if outputs[0].dim() == 0:  # a loss
            outputs, pulls = outputs[:1], [torch.ones_like(outputs[0])]
        else:  # this scale keeps fp16 gradients clear of both overflow and underflow
            pulls = [each.detach().nan_to_num(0, 0, 0) * each.numel() ** -0.5 for each in outputs]
        return list(torch.autograd.grad(outputs, self._trained, pulls, materialize_grads=True))

    def in_fp32(self, device: torch.device) -> ModelStep:
        """A copy with the same rounded weights and inputs, which computes in fp32 there."""
        memo: dict[int, Any] = {id(each): _widened(each, device) for each in self.tensors}
        model, args, kwargs = copy.deepcopy((self.model, self._args, self._kwargs), memo)
        return ModelStep(model, args, kwargs, backward=self._backward)

    @property
    def fp32_bytes(self) -> int:
        return sum(x.numel() * (4 if _has_16_bits(x) else x.itemsize) for x in self.tensors)

    @property
    def has_dropout(self) -> bool:
        layers = self.model.modules() if isinstance(self.model, torch.nn.Module) else ()
        return any("Dropout" in type(x).__name__ and x.training and x.p for x in layers)

    def fingerprint(self) -> list[float]:
        """It tells whether another process was given the same weights and inputs."""
        plain = (x.detach() for x in self.tensors if _is_plain(x) and not x.is_complex())
        firsts = (x[(0,) * (x.dim() - 1)].flatten()[:16] for x in plain if x.numel())
        return [each.cpu().double().nan_to_num(0, 0, 0).sum().item() for each in firsts]


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided


def _may_change(tensor: torch.Tensor) -> bool:
    is_weight = isinstance(tensor, torch.nn.Parameter) or tensor.requires_grad
    return _is_plain(tensor) and not is_weight and 0 not in tensor.stride()


def _has_16_bits(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16)


def _widened(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if not _is_plain(tensor):
        raise TypeError(f"a {type(tensor).__name__} has no fp32 form")
    dtype = torch.float32 if _has_16_bits(tensor) else tensor.dtype
    place = device if tensor.is_cuda else tensor.device
    wide = tensor.detach().to(place, dtype, copy=True)
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(wide, tensor.requires_grad)
    return wide.requires_grad_(tensor.requires_grad)
