"""Put the fuser in the place of Inductor's Triton code generator, inside our compiles alone.

Inductor still decides what is fused. Triton keeps its templates, and groups that the fuser refuses.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor import config, metrics
from torch._inductor.codegen.common import BackendFeature, Kernel
from torch._inductor.codegen.cuda_combined_scheduling import CUDACombinedScheduling
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.scheduler import FusedSchedulerNode, Scheduler
from torch._inductor.utils import get_fused_kernel_name, get_kernel_metadata
from torch._inductor.virtualized import V
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from inductor_rocm.codegen.fuser.fuser import Fuser, define, definition_key
from inductor_rocm.codegen.fuser.generate import Generated, generate
from inductor_rocm.codegen.fuser.ir import Unsupported
from inductor_rocm.codegen.inductor.absorbing import Absorber
from inductor_rocm.codegen.inductor.calls import guarded_by_dynamo
from inductor_rocm.codegen.inductor.templates import is_hip_template, render
from inductor_rocm.codegen.inductor.tracing import trace
from inductor_rocm.compat import backends, graphs
from inductor_rocm.compat.schedule import Schedule, around_fusion, local_buffers
from inductor_rocm.runtime.base import Runtime
from inductor_rocm.runtime.hip.source import KernelSource

log = logging.getLogger(__name__)
# What only Triton can generate. Without these features, Inductor leaves the ops to ATen.
_TRITON_FEATURES = {BackendFeature.SCAN, BackendFeature.SORT, BackendFeature.BUCKETIZE}
_TRITON_OPS = re.compile(r"frexp|bessel|\b(special_)?i[01]e?\b")


def fusing_with(
    fuser: Fuser, module: torch.fx.GraphModule
) -> contextlib.AbstractContextManager[None]:
    """Enter this while `module` is lowered."""

    def adapt(stock: Any, scheduler: Scheduler) -> Any:
        is_triton = isinstance(stock, TritonScheduling | CUDACombinedScheduling)
        kind: Any = type(stock)
        return _scheduling_class(kind)(scheduler, fuser) if is_triton else stock

    if fuser.takes_loops:
        _leave_to_aten_what_triton_cannot_build(module, fuser)
    return backends.adapting(scheduling=adapt, trusted_inputs=guarded_by_dynamo)


def _leave_to_aten_what_triton_cannot_build(module: torch.fx.GraphModule, fuser: Fuser) -> None:
    for node in graphs.all_nodes(module):
        values = tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
        tensors = list(filter(torch.is_tensor, values))
        has_fp8 = any(x.is_floating_point() and x.itemsize == 1 for x in tensors)
        if isinstance(node.target, OpOverload) and (
            has_fp8 or _TRITON_OPS.search(node.target.name())
        ):
            runtimes = [fuser.runtime(x.device) for x in tensors]
            if any(runtime and not runtime.has_triton for runtime in runtimes):
                node.meta["should_fallback"] = True


@functools.cache
def _scheduling_class(stock: type) -> type:
    return type("HipScheduling", (_HipScheduling, stock), {})


@dataclass(frozen=True)
class _BuiltGroup:
    """A kernel that has been built, but of which the generated module knows nothing yet."""

    nodes: Sequence[Any]
    local: set[str]  # the buffers that only this kernel uses
    overwrites: dict[str, str]  # for an output, the input whose memory it takes
    key: str
    name: str
    source: KernelSource | None  # None if the module has the kernel already
    arguments: list[str]


class _HipScheduling:
    """Goes in front of the device's own scheduling class."""

    def __init__(self, scheduler: Scheduler, fuser: Fuser) -> None:
        super().__init__(scheduler)  # type: ignore[call-arg]
        self._stock: Any = super()
        self._scheduler, self._fuser = scheduler, fuser
        self.fallbacks: dict[str, str] = {}  # why each Triton kernel is not written in HIP
        if scheduler is not None:
            absorber = Absorber(Schedule(scheduler), fuser)
            around_fusion(scheduler, absorber.before_fusion, absorber.after_fusion)

    def get_backend_features(self, device: torch.device) -> Any:
        features, runtime = self._stock.get_backend_features(device), self._fuser.runtime(device)
        return features - _TRITON_FEATURES if runtime and not runtime.has_triton else features

    def _runtime(self, nodes: Sequence[Any]) -> Runtime:
        runtime = self._fuser.runtime(nodes[0].get_device())
        assert runtime is not None
        return runtime

    def can_fuse_vertical(self, first: Any, second: Any) -> bool:
        return self._stock.can_fuse_vertical(first, second) and self._may_fuse(first, second)

    def can_fuse_horizontal(self, first: Any, second: Any) -> bool:
        return self._stock.can_fuse_horizontal(first, second) and self._may_fuse(first, second)

    def _may_fuse(self, first: Any, second: Any) -> bool:
        """Where the answer is all but sure, the build is awaited only as the kernel is written."""
        if not is_hip_template(first):
            return not is_hip_template(second)
        is_likely = first.get_template_node().template.has_few_sums
        return self._takes(first.get_nodes(), second.get_nodes(), builds=not is_likely)

    def _takes(self, kernel: Sequence[Any], epilogue: Sequence[Any], *, builds: bool) -> bool:
        """A HIP template takes an epilogue that the fuser can express, if it adds no spills."""

        def spills(nodes: Sequence[Any]) -> int:
            source, _ = render(nodes, self._local_buffers(nodes))
            return self._fuser.try_build(source, nodes[0].get_device()).spills if builds else 0

        try:
            after = spills([*kernel, *epilogue])
            return not after or after <= spills(kernel)
        except Unsupported as refusal:
            log.info("%s is not fused into a template: %s", epilogue[0].get_name(), refusal)
            return False

    def codegen_template(
        self, template: Any, epilogue: Any, prologue: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not is_hip_template(template):
            return self._stock.codegen_template(template, epilogue, prologue, *args, **kwargs)
        is_unchecked = epilogue and template.node.template.has_few_sums
        if is_unchecked and not self._takes([template], epilogue, builds=True):
            self._emit_template(template, [], prologue)
            self.codegen_node(FusedSchedulerNode(self._scheduler, epilogue))
        else:
            self._emit_template(template, epilogue, prologue)
        self._scheduler.free_buffers()
        return None

    def _emit_template(self, template: Any, epilogue: Any, prologue: Any) -> None:
        nodes = [*prologue, template, *epilogue]
        local = self._local_buffers(nodes)
        source, arguments = render([template, *epilogue], local)
        key = definition_key(source, self._runtime(nodes))
        name = V.graph.wrapper_code.src_to_kernel.get(key)
        new = None if name else source
        self._emit(_BuiltGroup(nodes, local, {}, key, name or _name("tem", nodes), new, arguments))

    def codegen_node(self, node: Any) -> None:
        if generated := getattr(node, "generated", None):  # several, side by side
            nodes, names = node.get_nodes(), dict(V.graph.wrapper_code.src_to_kernel)
            self._emit(self._built(nodes, self._local_buffers(nodes), {}, generated, names))
            self._scheduler.free_buffers()
        else:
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
        if not (self._fuser.takes_loops and self._fuser.runtime(groups[0].get_device())):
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
        return local_buffers(self._scheduler, nodes)

    def _prepare(self, nodes: Sequence[Any], names: dict[str, str]) -> _BuiltGroup:
        local = self._local_buffers(nodes)
        overwrites = _overwrites(nodes, local)
        program = trace(nodes, local, {old: new for new, old in overwrites.items()})
        generated = generate(program, self._runtime(nodes).target)
        return self._built(nodes, local, overwrites, generated, names)

    def _built(
        self,
        nodes: Sequence[Any],
        local: set[str],
        overwrites: dict[str, str],
        generated: Generated,
        names: dict[str, str],
    ) -> _BuiltGroup:
        key, source = definition_key(generated.source, self._runtime(nodes)), None
        if key not in names:
            names[key] = _name(generated.category, nodes)
            source = generated.named(names[key])
            self._fuser.try_build(source, nodes[0].get_device())
        return _BuiltGroup(nodes, local, overwrites, key, names[key], source, generated.arguments)

    def _emit(self, launch: _BuiltGroup) -> None:
        wrapper = V.graph.wrapper_code
        origins, details = get_kernel_metadata(launch.nodes, wrapper)
        if launch.source:
            wrapper.src_to_kernel[launch.key] = launch.name
            runtime = self._runtime(launch.nodes)
            self._fuser.start_build(launch.source, launch.nodes[0].get_device())
            define(wrapper, launch.name, launch.source, runtime, f"{origins}\n{details}")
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
