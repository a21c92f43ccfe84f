"""Trace a model with tensors that have no data, and leave no mark on it or on Dynamo."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any
from unittest import mock

import torch
from torch._dynamo import config, convert_frame, pgo
from torch._dynamo.eval_frame import OptimizedModule, innermost_fn, reset_code
from torch._dynamo.external_utils import wrap_inline
from torch._guards import CompileContext
from torch._subclasses import fake_tensor
from torch.overrides import TorchFunctionMode

# What a fake tensor raises when it is asked for a value that only a run could give.
NEEDS_DATA = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


def uncompiled(model: Any) -> Any:
    """The model inside a `torch.compile` wrapper."""
    if isinstance(model, OptimizedModule):
        return model._orig_mod
    inner: Any = innermost_fn(model)
    # Dynamo puts one more wrapper round a function from torch's own modules.
    is_wrapped = getattr(inner, "__code__", None) is wrap_inline(print).__code__
    return inner.__wrapped__ if is_wrapped else inner


def real_tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    return [v for v in values if isinstance(v, torch.Tensor) and not fake_tensor.is_fake(v)]


outside_fake_mode = fake_tensor.unset_fake_temporarily


class _NotingFakeMode(fake_tensor.FakeTensorMode):
    """Notes the ops that run outside any compiled graph."""

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self.eager_ops: list[str] = []
        self._is_noting = False

    @contextlib.contextmanager
    def noting(self, is_on: bool) -> Iterator[None]:
        before, self._is_noting = self._is_noting, is_on
        try:
            yield
        finally:
            self._is_noting = before

    def dispatch(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        computes = not func.is_view and func.namespace != "prim" and "empty" not in func.__name__
        if self._is_noting and computes and CompileContext.try_get() is None:
            self.eager_ops.append(str(func.overloadpacket))
        with self.noting(False):  # a fake op may be made of others
            return super().dispatch(func, *args, **kwargs)


class Fakes(TorchFunctionMode):
    """Copies objects, with a fake CPU tensor for each tensor in them, whatever its device."""

    def __init__(self) -> None:
        super().__init__()
        self.mode = _NotingFakeMode()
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
            call = copier(model, memo), copy.deepcopy(args, memo), copy.deepcopy(kwargs, memo)
        for (
            module
        ) in memo.values():  # `m.forward = torch.compile(m.forward)` is tied to the original
            if isinstance(module, torch.nn.Module) and "forward" in vars(module):
                forward = uncompiled(module.forward)
                module.forward = copy.deepcopy(forward, dict(memo))
        return call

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
    scope, code = function.__globals__, function.__code__
    if in_globals:  # without its name, or Dynamo would look for the originals in the module
        scope = {name: value for name, value in scope.items() if name != "__name__"} | in_globals
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    rebuilt = FunctionType(
        code,
        scope,
        argdefs=function.__defaults__,
        closure=tuple(
            CellType(in_cells[name]) if name in in_cells else cell for name, cell in cells
        ),
    )
    rebuilt.__kwdefaults__ = function.__kwdefaults__
    return rebuilt


def entry_point(model: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `model` in code that nothing else shares, since Dynamo keeps its state on code."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    return FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)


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
