"""Put the fuser in the place of Inductor's Triton code generator, inside our compiles alone.

Inductor still decides what is fused. Triton keeps its templates, and groups that the fuser refuses.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor import config, metrics
from torch._inductor.codegen.common import Kernel
from torch._inductor.codegen.cuda_combined_scheduling import CUDACombinedScheduling
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.scheduler import Scheduler
from torch._inductor.utils import get_fused_kernel_name, get_kernel_metadata
from torch._inductor.virtualized import V

from inductor_rocm.compat.hip_templates import is_hip_template, render
from inductor_rocm.compat.hip_tracing import trace
from inductor_rocm.compat.hooks import holding
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.hip.fuser.fuser import Fuser
from inductor_rocm.hip.fuser.generate import generate
from inductor_rocm.hip.fuser.ir import Unsupported
from inductor_rocm.hip.source import KernelSource

log = logging.getLogger(__name__)
_fuser: ContextVar[Fuser | None] = ContextVar("fuser", default=None)


def fusing_with(fuser: Fuser) -> contextlib.AbstractContextManager[object]:
    _install()
    return holding(_fuser, fuser)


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
        if fuser and is_triton and (target := fuser.target(device)):
            return _scheduling_class(kind)(self, fuser, device, target)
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

    def __init__(
        self, scheduler: Scheduler, fuser: Fuser, device: torch.device, target: Target
    ) -> None:
        super().__init__(scheduler)  # type: ignore[call-arg]
        self._stock: Any = super()
        self._scheduler, self._fuser, self._device = scheduler, fuser, device
        self._target = target
        self.fallbacks: dict[str, str] = {}

    def can_fuse_vertical(self, first: Any, second: Any) -> bool:
        return self._stock.can_fuse_vertical(first, second) and self._may_fuse(first, second)

    def can_fuse_horizontal(self, first: Any, second: Any) -> bool:
        return self._stock.can_fuse_horizontal(first, second) and self._may_fuse(first, second)

    def _may_fuse(self, first: Any, second: Any) -> bool:
        """A HIP template takes an epilogue that the fuser can express, if it adds no spills."""
        if not is_hip_template(first):
            return not is_hip_template(second)

        def spills(nodes: Sequence[Any]) -> int:
            source, _ = render(nodes, self._local_buffers(nodes))
            return self._fuser.try_build(source, self._device).spills

        try:
            after = spills([*first.get_nodes(), *second.get_nodes()])
            return not after or after <= spills(first.get_nodes())
        except Unsupported as refusal:
            log.info("%s is not fused into a template: %s", second.get_name(), refusal)
            return False

    def codegen_template(self, template: Any, epilogue: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_hip_template(template):
            return self._stock.codegen_template(template, epilogue, *args, **kwargs)
        nodes = [template, *epilogue]
        local = self._local_buffers(nodes)
        source, arguments = render(nodes, local)
        key = self._key(source)
        name, definition = V.graph.wrapper_code.src_to_kernel.get(key), None
        if name is None:
            name, definition = _name("tem", nodes), self._fuser.definition(source, self._device)
        self._emit(_Launch(nodes, local, {}, key, name, definition, arguments))
        self._scheduler.free_buffers()
        return None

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
        if not self._fuser.takes_loops:
            in_triton()
            return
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
        for name in sorted(set(kernels.values()) - before) if self._fuser.takes_loops else ():
            log.info("%s is a Triton kernel: %s", name, reason)
            self.fallbacks[name] = reason

    def _local_buffers(self, nodes: Sequence[Any]) -> set[str]:
        operations = {node.get_name() for node in nodes}
        is_local: Any = self._scheduler.can_buffer_be_removed_through_fusion
        return {
            n for n in _outputs(nodes) if n in V.graph.removed_buffers or is_local(n, operations)
        }

    def _key(self, source: KernelSource) -> str:
        return f"{self._target.arch} {source}\n{source.text}"

    def _prepare(self, nodes: Sequence[Any], names: dict[str, str]) -> _Launch:
        local = self._local_buffers(nodes)
        overwrites = _overwrites(nodes, local)
        program = trace(nodes, local, {old: new for new, old in overwrites.items()})
        generated = generate(program, self._target)
        key, definition = self._key(generated.source), None
        if key not in names:
            names[key] = _name(generated.category, nodes)
            source = generated.named(names[key])
            self._fuser.try_build(source, self._device)
            definition = self._fuser.definition(source, self._device)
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


def _name(category: str, nodes: Sequence[Any]) -> str:
    style = config.triton.descriptive_names
    description = get_fused_kernel_name(nodes, style) if style else ""
    suffix = V.graph.wrapper_code.next_kernel_suffix()
    return "_".join(filter(None, ["hip", category, description, suffix]))


def _require_python_wrapper() -> None:
    options = {
        "cpp_wrapper": V.graph.cpp_wrapper,
        "fx_wrapper": V.graph.fx_wrapper,
        "triton.autotune_at_compile_time": config.triton.autotune_at_compile_time,
    }
    if name := next((name for name, is_on in options.items() if is_on), None):
        raise Unsupported(f"Inductor's option {name} works only with Triton kernels")


def _outputs(nodes: Sequence[Any]) -> set[str]:
    return {name for node in nodes for name in node.get_buffer_names()}


def _overwrites(nodes: Sequence[Any], local: set[str]) -> dict[str, str]:
    """Ask Inductor which outputs may take an input's memory. It may go by way of local buffers."""
    record = Kernel(increase_kernel_count=False)
    with V.set_kernel_handler(record):
        for node in nodes:
            node.decide_inplace_update()
    outputs, overwrites = _outputs(nodes), {}
    for new, old in record.inplace_update_buffers.items():
        while old in local and old in record.inplace_update_buffers:
            old = record.inplace_update_buffers[old]
        if new not in local and old not in outputs:
            overwrites[new] = old
    return overwrites
