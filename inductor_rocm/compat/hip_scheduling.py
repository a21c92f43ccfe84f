"""Put the fuser in the place of Inductor's Triton code generator, inside our compiles alone.

Inductor still decides what is fused. Templates, and groups that the fuser refuses, go to Triton.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch._inductor import config, metrics
from torch._inductor.codegen.common import Kernel
from torch._inductor.codegen.cuda_combined_scheduling import CUDACombinedScheduling
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.scheduler import Scheduler
from torch._inductor.utils import get_fused_kernel_name, get_kernel_metadata
from torch._inductor.virtualized import V

from inductor_rocm.compat.hip_tracing import trace
from inductor_rocm.compat.hooks import holding
from inductor_rocm.hip.fuser.generate import generate
from inductor_rocm.hip.fuser.ir import Unsupported

if TYPE_CHECKING:
    from inductor_rocm.hip.fuser.fuser import Fuser

log = logging.getLogger(__name__)
_fuser: ContextVar[Fuser | None] = ContextVar("fuser", default=None)


@contextlib.contextmanager
def fusing_with(fuser: Fuser | None) -> Iterator[None]:
    if fuser:
        _install()
    with holding(_fuser, fuser):
        yield


def fallbacks(graph: Any) -> dict[str, str]:
    """The Triton kernels of a lowered graph that the fuser refused, with the reason for each."""
    backends = [b for b in graph.scheduler.backends.values() if isinstance(b, _HipScheduling)]
    return {name: reason for backend in backends for name, reason in backend.fallbacks.items()}


@functools.cache
def _install() -> None:
    stock = Scheduler.create_backend

    @functools.wraps(stock)
    def create_backend(self: Scheduler, device: torch.device) -> Any:
        backend, fuser = stock(self, device), _fuser.get()
        kind: type = type(backend)
        is_triton = isinstance(backend, TritonScheduling | CUDACombinedScheduling)
        if fuser and is_triton and fuser.target(device):
            return _scheduling_class(kind)(self, fuser, device)
        return backend

    Scheduler.create_backend = create_backend  # type: ignore[method-assign]


@functools.cache
def _scheduling_class(stock: type) -> type:
    return type("HipScheduling", (_HipScheduling, stock), {})


@dataclass(frozen=True)
class _Launch:
    """A kernel that has been built, but of which the generated module knows nothing yet."""

    nodes: Sequence[Any]
    local: set[str]  # the buffers that only this kernel uses
    overwrites: dict[str, str]  # for an output, the input whose memory it takes
    key: str
    name: str
    definition: str | None  # None if the module has the kernel already
    arguments: list[str]


class _HipScheduling:
    """Goes in front of the device's own scheduling class."""

    def __init__(self, scheduler: Scheduler, fuser: Fuser, device: torch.device) -> None:
        super().__init__(scheduler)  # type: ignore[call-arg]
        self._stock: Any = super()
        self._scheduler, self._fuser, self._device = scheduler, fuser, device
        self.fallbacks: dict[str, str] = {}

    def codegen_node(self, node: Any) -> None:
        self._generate([node], lambda: self._stock.codegen_node(node))

    def codegen_combo_kernel(self, node: Any) -> None:
        """A `foreach` op, as in an optimizer, takes a launch for each of its tensors."""
        self._generate(node.get_subkernel_nodes(), lambda: self._stock.codegen_combo_kernel(node))

    def codegen_mix_order_reduction(self, node: Any) -> None:
        with self._falling_back("the fuser cannot reduce along two axes at once"):
            self._stock.codegen_mix_order_reduction(node)

    def codegen_nested_reduction(self, node: Any) -> None:
        with self._falling_back("the fuser cannot nest reductions"):
            self._stock.codegen_nested_reduction(node)

    def _generate(self, groups: Sequence[Any], in_triton: Callable[[], None]) -> None:
        removed = self._scheduler.removed_ops
        kernels = [
            [n for n in group.get_nodes() if n.get_name() not in removed] for group in groups
        ]
        names = dict(V.graph.wrapper_code.src_to_kernel)
        try:
            _require_python_wrapper()
            launches = [self._prepare(nodes, names) for nodes in kernels if nodes]
        except Unsupported as refusal:
            reason = str(refusal)
        else:
            for launch in launches:
                self._emit(launch)
            self._scheduler.free_buffers()
            return
        with self._falling_back(reason):
            in_triton()

    @contextlib.contextmanager
    def _falling_back(self, reason: str) -> Iterator[None]:
        kernels = V.graph.wrapper_code.src_to_kernel
        before = set(kernels.values())
        yield
        for name in sorted(set(kernels.values()) - before):
            log.info("%s is a Triton kernel: %s", name, reason)
            self.fallbacks[name] = reason

    def _prepare(self, nodes: Sequence[Any], names: dict[str, str]) -> _Launch:
        operations = {node.get_name() for node in nodes}
        outputs = {name for node in nodes for name in node.get_buffer_names()}
        is_local: Any = self._scheduler.can_buffer_be_removed_through_fusion
        local = {n for n in outputs if n in V.graph.removed_buffers or is_local(n, operations)}
        overwrites = _overwrites(nodes, outputs, local)
        program = trace(nodes, local, {old: new for new, old in overwrites.items()})

        target = self._fuser.target(self._device)
        assert target is not None
        generated = generate(program, target)
        key, definition = f"{target.arch}\n{generated.source.text}", None
        if key not in names:
            style = config.triton.descriptive_names
            description = get_fused_kernel_name(nodes, style) if style else ""
            suffix = V.graph.wrapper_code.next_kernel_suffix()
            names[key] = "_".join(filter(None, ["hip", generated.category, description, suffix]))
            definition = self._fuser.define(generated.named(names[key]), self._device)
        return _Launch(nodes, local, overwrites, key, names[key], definition, generated.arguments)

    def _emit(self, launch: _Launch) -> None:
        wrapper = V.graph.wrapper_code
        origins, details = get_kernel_metadata(launch.nodes, wrapper)
        if launch.definition:
            wrapper.src_to_kernel[launch.key] = launch.name
            wrapper.add_import_once(self._fuser.imports)
            wrapper.define_kernel(launch.name, launch.definition, f"{origins}\n{details}")
        V.graph.removed_buffers.update(launch.local)
        record = Kernel(increase_kernel_count=False)
        record.inplace_update_buffers = launch.overwrites
        with V.set_kernel_handler(record):
            for node in launch.nodes:
                node.mark_run()
        if origins:
            wrapper.make_comment(origins)
        # To the module it is a Triton kernel: it has a method `run`, which takes a stream.
        wrapper.generate_kernel_call(launch.name, launch.arguments, triton=True)
        metrics.generated_kernel_count += 1


def _require_python_wrapper() -> None:
    options = {
        "cpp_wrapper": V.graph.cpp_wrapper,
        "fx_wrapper": V.graph.fx_wrapper,
        "triton.autotune_at_compile_time": config.triton.autotune_at_compile_time,
    }
    if name := next((name for name, is_on in options.items() if is_on), None):
        raise Unsupported(f"Inductor's option {name} works only with Triton kernels")


def _overwrites(nodes: Sequence[Any], outputs: set[str], local: set[str]) -> dict[str, str]:
    """Ask Inductor which outputs may take an input's memory. It may go by way of local buffers."""
    record = Kernel(increase_kernel_count=False)
    with V.set_kernel_handler(record):
        for node in nodes:
            node.decide_inplace_update()
    overwrites = {}
    for new, old in record.inplace_update_buffers.items():
        while old in local and old in record.inplace_update_buffers:
            old = record.inplace_update_buffers[old]
        if new not in local and old not in outputs:
            overwrites[new] = old
    return overwrites
