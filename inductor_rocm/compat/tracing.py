"""Trace a model with tensors that have no data, and leave no mark on it or on Dynamo."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Iterable, Iterator, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any
from unittest import mock

import torch
from torch._dynamo import config, convert_frame, pgo
from torch._dynamo.eval_frame import OptimizedModule, innermost_fn, reset_code
from torch._subclasses import fake_tensor
from torch.overrides import TorchFunctionMode

# What a fake tensor raises when it is asked for a value that only a run could give.
NEEDS_DATA = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


def uncompiled(model: Any) -> Any:
    """The model inside a `torch.compile` wrapper."""
    return model._orig_mod if isinstance(model, OptimizedModule) else innermost_fn(model)


def real_tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    return [v for v in values if isinstance(v, torch.Tensor) and not fake_tensor.is_fake(v)]


outside_fake_mode = fake_tensor.unset_fake_temporarily


class Fakes(TorchFunctionMode):
    """Copies objects, with a fake CPU tensor for each tensor in them, whatever its device."""

    def __init__(self) -> None:
        super().__init__()
        self.mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
        self.devices: set[torch.device] = set()
        self._storage_bytes: dict[int, int] = {}

    @property
    def nbytes(self) -> int:
        """The memory behind the tensors copied. Views and tied weights count once."""
        return sum(self._storage_bytes.values())

    def copy_call(self, model: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        def parameter(original: torch.nn.Parameter, memo: dict[int, Any]) -> torch.nn.Parameter:
            return torch.nn.Parameter(self._fake(original.detach()), original.requires_grad)

        memo: dict[int, Any] = {}  # shared, so that what was one object stays one
        # A parameter's own `__deepcopy__` clones its data, and does not pass through this mode.
        with self, mock.patch.object(torch.nn.Parameter, "__deepcopy__", parameter):
            copier = _copy_function if isinstance(model, FunctionType) else copy.deepcopy
            return copier(model, memo), copy.deepcopy(args, memo), copy.deepcopy(kwargs, memo)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__:
            return self._fake(args[0])
        return func(*args, **(kwargs or {}))

    def _fake(self, tensor: torch.Tensor) -> torch.Tensor:
        self.devices.add(tensor.device)
        storage = tensor.untyped_storage()
        self._storage_bytes[storage._cdata] = storage.nbytes()
        with self.mode:
            length = storage.nbytes() // tensor.element_size()
            fake = torch.empty(length, dtype=tensor.dtype, device="cpu")
            fake = fake.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            return fake.detach().requires_grad_(tensor.requires_grad)


def _copy_function(function: FunctionType, memo: dict[int, Any]) -> FunctionType:
    """Rebuild a function round copies of the modules and tensors that it names."""

    def copied(values: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: copy.deepcopy(value, memo)
            for name, value in values.items()
            if isinstance(value, torch.nn.Module | torch.Tensor)
        }

    named = inspect.getclosurevars(function)
    in_globals, in_cells = copied(named.globals), copied(named.nonlocals)
    if not in_globals and not in_cells:
        return function
    code = function.__code__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    rebuilt = FunctionType(
        code,
        function.__globals__ | in_globals if in_globals else function.__globals__,
        argdefs=function.__defaults__,
        closure=tuple(
            CellType(in_cells[name]) if name in in_cells else cell for name, cell in cells
        ),
    )
    rebuilt.__kwdefaults__ = function.__kwdefaults__
    return rebuilt


@contextlib.contextmanager
def leaving_no_trace() -> Iterator[None]:
    """Forget what Dynamo compiles in this block.

    Otherwise it would count against the model's recompile limit, and its shapes would make a later
    `torch.compile` treat others as dynamic.
    """
    compiled: list[CodeType] = []
    hook = convert_frame.register_bytecode_hook(lambda code, _: compiled.append(code))
    limits = {"recompile_limit": 2**20, "accumulated_recompile_limit": 2**20}
    try:
        with (
            config.patch(
                {**limits, "automatic_dynamic_local_pgo": False, "suppress_errors": False}
            ),
            mock.patch.object(pgo, "_CODE_STATE", None),
        ):
            yield
    finally:
        hook.remove()
        for code in compiled:
            reset_code(code)
