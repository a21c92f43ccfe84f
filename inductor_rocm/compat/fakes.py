"""Stand-ins for a model's tensors: on the CPU, of the same classes and layouts, without data."""

from __future__ import annotations

import contextlib
import copyreg
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast
from unittest import mock

import torch
from torch._dynamo.eval_frame import skip_code
from torch._guards import CompileContext
from torch._higher_order_ops.utils import registered_hop_fake_fns
from torch._ops import HigherOrderOperator
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_map_only

CPU = torch.device("cpu")

_PLAIN = (torch.Tensor, torch.nn.Parameter, fake_tensor.FakeTensor)


class _NotingFakeMode(fake_tensor.FakeTensorMode):
    """Notes the ops that run outside any compiled graph."""

    supports_higher_order_operators = True  # their own rules are for the base class alone

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self.eager_ops: list[str] = []
        self._is_noting = False

    def noting(self, is_on: bool) -> contextlib.AbstractContextManager[object]:
        return mock.patch.object(self, "_is_noting", is_on)

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(_holds_own_data, _without_subclass, (args, kwargs))
        if isinstance(func, HigherOrderOperator):
            if func in registered_hop_fake_fns:
                return super().dispatch(cast(Any, func), types, args, kwargs)
            return func.python_key_table[fake_tensor.FakeTensorMode](self, *args, **kwargs)
        with self.noting(False):  # a fake op may be made of others
            result = super().dispatch(func, types, args, kwargs)
        computes = not func.is_view and func.namespace != "prim" and "empty" not in func.__name__
        is_passed_on = result is NotImplemented  # to a tensor subclass, whose own ops come next
        if self._is_noting and computes and not is_passed_on and CompileContext.try_get() is None:
            self.eager_ops.append(str(func.overloadpacket))
        return result


class Fakes:
    """Makes the stand-ins, and keeps count of the memory that the originals take.

    Most are fake tensors. A subclass that holds its own data, such as GGUF's parameter, cannot also
    be fake. It gets a real storage that no op touches, and that therefore takes no pages.
    """

    def __init__(self) -> None:
        self.mode = _NotingFakeMode()
        self.devices: set[torch.device] = set()
        # By the original storage, which is hashed by identity.
        self._fake: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self._untouched: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self._counted: set[torch.UntypedStorage] = set()

    @property
    def nbytes(self) -> int:
        """The memory behind the originals. Views and tied weights count once."""
        return sum(storage.nbytes() for storage in self._counted)

    def count_strays(self, values: Iterable[Any]) -> set[torch.device]:
        """Count the real tensors that the model reached past its copy, and return their devices."""
        devices, ours = set(), set(self._untouched.values())
        with torch._C.DisableTorchFunctionSubclass():
            for tensor in _innermost(values):
                if not fake_tensor.is_fake(tensor) and tensor.untyped_storage() not in ours:
                    self._counted.add(tensor.untyped_storage())
                    devices.add(tensor.device)
        return devices

    def stand_in(self, tensor: torch.Tensor, copied: Callable[[Any], Any]) -> torch.Tensor:
        """It lacks the `attributes`. `copied` gives the stand-in of a tensor inside a wrapper."""
        kind = type(tensor)
        with torch._C.DisableTorchFunctionSubclass():
            if kind in _PLAIN:
                return self._plain(tensor)
            if _holds_own_data(tensor):
                self._count(tensor)
                return kind._make_subclass(kind, self._real(tensor), tensor.requires_grad)
            return _rewrapped(tensor, copied)

    def _count(self, tensor: torch.Tensor) -> None:
        self.devices.add(tensor.device)
        self._counted.add(tensor.untyped_storage())

    def _plain(self, tensor: torch.Tensor) -> torch.Tensor:
        self._count(tensor)
        fake = fake_tensor.FakeTensor(self.mode, _laid_out(tensor, self._fake, "meta"), CPU)
        if isinstance(tensor, torch.nn.Parameter):
            return torch.nn.Parameter(fake, tensor.requires_grad)
        fake.requires_grad_(tensor.requires_grad)
        if tensor.is_leaf or tensor._is_view():
            return fake
        with torch.enable_grad():  # unlike a leaf, it may be written in place
            return fake.clone()

    def _real(self, tensor: torch.Tensor) -> torch.Tensor:
        with fake_tensor.unset_fake_temporarily():
            return _laid_out(tensor, self._untouched, "cpu")

    def _real_result(self, fake: torch.Tensor) -> torch.Tensor:
        """It takes the place of `fake` in the autograd graph, so it may be written in place."""
        real = self._real(fake)
        if not fake.requires_grad or 0 in fake.stride():  # nothing may write to an expanded one
            return real.requires_grad_(fake.requires_grad)
        with self.mode, self.mode.noting(False):
            return real.copy_(fake)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Ops in this block only carry shapes, and their results can be given a subclass."""
        make_subclass, as_subclass = torch.Tensor._make_subclass, torch.Tensor.as_subclass

        def is_ours(value: object) -> bool:
            return isinstance(value, fake_tensor.FakeTensor) and value.fake_mode is self.mode

        @torch.compiler.disable
        def make_eagerly(kind: type, data: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            return make_subclass(kind, self._real(data) if is_ours(data) else data, *args, **kwargs)

        def make(*args: Any, **kwargs: Any) -> Any:
            """Dynamo must trace the original, or a GGUF layer would break the graph."""
            is_traced = torch.compiler.is_dynamo_compiling()
            return (make_subclass if is_traced else make_eagerly)(*args, **kwargs)

        skip_code(make.__code__)  # called from eager code, it is no graph of its own

        @torch.compiler.disable
        def view(tensor: torch.Tensor, cls: type[torch.Tensor]) -> Any:
            return as_subclass(self._real_result(tensor) if is_ours(tensor) else tensor, cls)

        with (
            mock.patch.object(torch.Tensor, "_make_subclass", staticmethod(make)),
            mock.patch.object(torch.Tensor, "as_subclass", view),
            self.mode,
            self.mode.noting(True),
        ):
            yield


def attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """What a model, or a subclass, has set on a tensor."""
    if isinstance(tensor, fake_tensor.FakeTensor):
        return {}
    slots = copyreg._slotnames(type(tensor))  # type: ignore[attr-defined]
    return vars(tensor) | {name: getattr(tensor, name) for name in slots if hasattr(tensor, name)}


def _holds_own_data(value: object) -> bool:
    """Whether it is of a subclass that leaves its ops to ATen, and so wraps no other tensor."""
    is_subclass = isinstance(value, torch.Tensor) and type(value) not in _PLAIN
    return is_subclass and cast(Any, value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _without_subclass(tensor: torch.Tensor) -> torch.Tensor:
    """The fake mode refuses a subclass that it does not know."""
    return torch._C.TensorBase._make_subclass(torch.Tensor, tensor)


def _laid_out(
    tensor: torch.Tensor, storages: dict[torch.UntypedStorage, torch.UntypedStorage], device: str
) -> torch.Tensor:
    """A plain tensor that lies in its storage as `tensor` does. What was one storage stays one."""
    original = tensor.untyped_storage()
    if original not in storages:
        storages[original] = torch.UntypedStorage(original.nbytes(), device=device)
    result = torch.empty(0, dtype=tensor.dtype, device=device)
    result.set_(storages[original], tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(result, tensor.is_conj())
    torch._C._set_neg(result, tensor.is_neg())
    return result


def _rewrapped(tensor: torch.Tensor, copied: Callable[[Any], Any]) -> torch.Tensor:
    """A subclass whose data is in other tensors, as with torchao's weights."""
    kind, size, stride = type(tensor), tensor.shape, tensor.stride()
    if is_traceable_wrapper_subclass(tensor):
        names, context = tensor.__tensor_flatten__()
        inner = {name: copied(getattr(tensor, name)) for name in names}
        context = tree_map_only(torch.device, lambda _: CPU, context)
        wrapper = tensor.__tensor_unflatten__(inner, context, size, stride)
    else:  # its tensors are among its attributes
        wrapper = kind._make_wrapper_subclass(kind, size, stride, dtype=tensor.dtype, device=CPU)
    return wrapper.requires_grad_() if tensor.requires_grad else wrapper


def _innermost(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if is_traceable_wrapper_subclass(value):
            yield from _innermost(getattr(value, name) for name in value.__tensor_flatten__()[0])
        elif isinstance(value, torch.Tensor):
            yield value
