"""Make Inductor treat CPU tensors as those of an AMD GPU.

Two things are replaced. While a graph is lowered, the CPU reports the target's properties, passes
for a GPU, and `torch.version.hip` is set. And the generated module names our loader in place of
Inductor's, so it is complete in itself: it can be cached, reloaded and run with none of these
patches in force.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch._inductor import compile_fx, config, graph, ir, utils
from torch._inductor.codecache import CacheBase, PyCodeCache
from torch._inductor.codegen.wrapper import SubgraphPythonWrapperCodegen
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.hints import DeviceProperties
from torch.utils import _triton

from inductor_rocm.compat import backends, generated_kernels, triton_build, virtual_choices
from inductor_rocm.heuristics.chips import MAX_WORKGROUP_THREADS
from inductor_rocm.heuristics.targets import Target

_ROCM_VERSION = "7.2.0"
_lock = threading.RLock()

# These read `torch.version.hip` as they are imported. If the first import came while it is faked,
# stock compiles would get ROCm's choices from then on. Not all exist in every version.
_READ_ROCM_AT_IMPORT = (
    "torch._inductor.kernel",
    "torch._inductor.template_heuristics",
    "torch._inductor.heuristics.template",
    "torch._inductor.heuristics.triton_codegen",
    "torch._inductor.runtime.triton_heuristics",
)


@contextlib.contextmanager
def virtual_device(target: Target, loader: str) -> Iterator[None]:
    """Lower CPU graphs for `target`. `loader` names the module whose `Loader` builds kernels."""
    stock_properties = DeviceProperties.create

    def properties(device: torch.device) -> DeviceProperties:
        return _properties(target) if device.type == "cpu" else stock_properties(device)

    is_passed_by_value = graph.GraphLowering.is_unspec_arg

    def is_host_scalar(self: graph.GraphLowering, name: str) -> bool:
        """Inductor passes a 0-d CPU tensor by value, but may also write over one that was saved."""
        is_saved = isinstance(self.graph_inputs_original.get(name), ir.DonatedBuffer)
        return not is_saved and is_passed_by_value(self, name)

    with _as_rocm(), contextlib.ExitStack() as stack:
        for patch in (
            virtual_choices.deciding_as_for(target),
            backends.adapting(wrapper=functools.partial(_name_loader, target, loader)),
            mock.patch.object(DeviceProperties, "create", staticmethod(properties)),
            # The real one asks Triton's driver, and would remember the answer for stock compiles.
            mock.patch.object(_triton, "triton_hash_with_backend", lambda: target.arch),
            mock.patch.object(graph.GraphLowering, "is_unspec_arg", is_host_scalar),
            mock.patch.object(graph, "should_assume_input_aligned", _assume_aligned),
            mock.patch.object(compile_fx, "get_input_idxs_to_check", _inputs_to_realign),
        ):
            stack.enter_context(patch)
        yield


@contextlib.contextmanager
def virtual_tracing(target: Target) -> Iterator[None]:
    """Trace and decompose CPU graphs for `target`."""
    with _lock:
        _prepare()
        with virtual_choices.deciding_as_for(target):
            yield


@contextlib.contextmanager
def _as_rocm() -> Iterator[None]:
    with _lock:
        _prepare()
        with (
            mock.patch.object(torch.version, "hip", torch.version.hip or _ROCM_VERSION),
            mock.patch.object(triton_helpers, "set_driver_to_cpu", lambda: None),
            mock.patch.object(triton_helpers, "set_driver_to_gpu", lambda: None),
        ):
            yield


def _prepare() -> None:
    """Let Inductor settle all that it remembers about the real machine."""
    CacheBase.get_system()
    for name in _READ_ROCM_AT_IMPORT:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(name)
    try:
        from torch._inductor.heuristics.registry import _lookup, register_codegen_heuristic
        from torch._inductor.heuristics.triton_codegen import pointwise, reduction
    except ImportError:  # older versions test `torch.version.hip` each time instead
        return
    # Only a ROCm build registers these. No stock kernel elsewhere has the device type "hip".
    if _lookup("pointwise", "hip", None) is not pointwise.ROCmPointwiseHeuristic:
        register_codegen_heuristic("pointwise", "hip")(pointwise.ROCmPointwiseHeuristic)
        register_codegen_heuristic("reduction", "hip")(reduction.ROCmReductionHeuristic)


def _assume_aligned(example: torch.Tensor) -> bool:
    """As on a GPU. Inductor takes no CPU input to be aligned, which would rule out wide loads."""
    return config.assume_aligned_inputs or utils.tensor_is_aligned(example)


def _inputs_to_realign(inputs: Sequence[Any], static_input_idxs: Sequence[int]) -> list[int]:
    """The inputs that are checked at each call, and copied if they are not aligned after all."""
    with utils.maybe_get_suppress_shape_guards_ctx():
        tensors = [(i, value) for i, value in enumerate(inputs) if isinstance(value, torch.Tensor)]
        return [index for index, tensor in tensors if _assume_aligned(tensor)]


def _properties(target: Target) -> DeviceProperties:
    chip = target.chip
    simds = chip.simds_per_cu * chip.cus_per_processor
    return DeviceProperties(
        type="hip",
        index=0,
        multi_processor_count=target.cus // chip.cus_per_processor,
        cc=chip.arch,  # type: ignore[arg-type]
        major=int(chip.arch[3:-2]),
        regs_per_multiprocessor=simds * chip.vgprs_per_simd * chip.wave_size,
        max_threads_per_multi_processor=simds * chip.max_waves_per_simd * chip.wave_size,
        max_threads_per_block=MAX_WORKGROUP_THREADS,
        warp_size=chip.wave_size,
    )


def _name_loader(target: Target, loader: str, wrapper: Any) -> None:
    # torch 2.16 would define kernels as code, and load them itself rather than through our loader.
    wrapper.defines_triton_kernels_as_code = lambda: False
    if not isinstance(wrapper, SubgraphPythonWrapperCodegen):
        wrapper.header.splice(
            f"""
            import {loader}
            async_compile = {loader}.Loader({target.arch!r})
            empty_strided_cpu = {loader}.poisoned_empty
            """
        )


@dataclasses.dataclass(frozen=True)
class BuiltKernel:
    """One of Inductor's kernels, built for an AMD chip."""

    autotuner: Any  # Inductor's record of the source and its candidate configs
    result: Any  # the config that was built, and Triton's binary

    @property
    def assembly(self) -> str:
        return self.result.kernel.asm["amdgcn"]

    @property
    def lds_bytes(self) -> int:
        return self.result.kernel.metadata.shared

    @property
    def spills(self) -> int:
        return triton_build.resources(self.result.kernel).spills or 0

    @property
    def threads(self) -> int:
        metadata = self.result.kernel.metadata
        return metadata.num_warps * metadata.warp_size

    def launcher(self, launch: Callable[..., None]) -> Callable[..., None]:
        """Return Inductor's launcher, calling `launch(grid, arguments)` in place of the driver.

        Each argument is its name, its Triton type and its value. Constants are left out.
        """
        binary = self.result.kernel
        signature = [(name, binary.src.signature[name]) for name in binary.src.fn.arg_names]

        def run(x: int, y: int, z: int, *rest: Any) -> None:
            values = rest[6:]  # after the stream, the handle, two of metadata and two hooks
            pairs = zip(signature, values, strict=True)
            launch((x, y, z), [(*arg, value) for arg, value in pairs if arg[1] != "constexpr"])

        binary._run = run
        binary._init_handles = lambda: None
        return self.result.make_launcher()


def best_build(name: str, source: str, fits: Callable[[BuiltKernel], bool]) -> BuiltKernel:
    """Build a kernel with the first config that `fits` and does not spill, or the nearest to it."""
    with _as_rocm():
        autotuner = getattr(PyCodeCache.load(source), name)

    def build(candidate: Any) -> BuiltKernel:
        with _as_rocm():
            return BuiltKernel(autotuner, autotuner._precompile_config(candidate))

    builds = ((candidate, build(candidate)) for candidate in autotuner.configs)
    ranked = generated_kernels.least_spilling(
        autotuner, builds, build, lambda built: built.spills if fits(built) else math.inf
    )
    return next(ranked, None) or build(autotuner.configs[0])
