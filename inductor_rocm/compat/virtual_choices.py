"""Have Inductor decide for CPU tensors as it does for a GPU's.

It asks about the device in two ways: through `is_gpu` and `is_cpu`, and by comparing its name.
Only the questions that shape the generated code get a GPU's answer. Those about streams, guards and
copies between devices keep the true one.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import pkgutil
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._dynamo.device_interface import CpuInterface
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor import decomposition, ir, lowering, scheduler, utils
from torch._inductor.choices import InductorChoices
from torch._inductor.fx_passes import post_grad
from torch._inductor.kernel.flex import flex_decoding

from inductor_rocm.compat.device_names import with_cpu_as_gpu
from inductor_rocm.heuristics.targets import Target

# The functions in `torch._inductor` that compare the name. A release may lack any of them.
_COMPARING = {
    "choices": "InductorChoices.get_config_heuristics",
    "codegen.triton": "TritonKernel.load TritonOverrides._can_use_4x_random",
    "decomposition": "addmm bmm mm",
    "fx_passes.post_grad": (
        "_is_addcdiv_fma_eligible prepare_softmax_extra_check should_prefer_unfused_addmm "
        "unfuse_bias_add_to_pointwise"
    ),
    "fx_passes.reduced_atomic_contention": "_evaluate_candidate",
    "kernel.flex.flex_attention": "flex_attention",
    "lowering": (
        "_pad_as_cat cat div_prim quantized_decomposed_quantize_per_tensor_tensor "
        "use_two_step_variance"
    ),
    "scheduler": (
        "ForeachKernelSchedulerNode._default_group_nodes_for_combo_kernels "
        "MixOrderReduction.can_fuse _is_gpu_triton_backend"
    ),
    "utils": "use_scatter_fallback",
}


@contextlib.contextmanager
def deciding_as_for(target: Target) -> Iterator[None]:
    """It must be in force while AOTAutograd decomposes a graph, and while Inductor lowers one."""
    node, choices = scheduler.BaseSchedulerNode, InductorChoices
    for_chip = functools.partial(_for_chip, target)
    with contextlib.ExitStack() as stack:
        for module in (decomposition, ir, lowering, post_grad, scheduler):
            stack.enter_context(mock.patch.object(module, "is_gpu", _is_gpu))
        for owner, name, wrap in (
            (scheduler.Scheduler, "create_backend", _truthful),
            (node, "_get_estimated_runtime", _truthful),
            (triton_kernel_wrap, "generate_ttir", for_chip),  # what a model's own kernel writes
            (choices, "get_config_heuristics", for_chip),
            (choices, "get_flex_attention_fwd_configs", for_chip),
            (choices, "get_flex_attention_bwd_configs", for_chip),
            (choices, "get_flex_decode_configs", for_chip),
        ):
            stack.callback(setattr, owner, name, stock := getattr(owner, name))
            setattr(owner, name, wrap(stock))
        for patch in (
            mock.patch.object(ir, "is_cpu", lambda _: False),
            mock.patch.object(scheduler.BaseSchedulerNode, "is_cpu", lambda _: False),
            # It would have each tensor without axes passed by value.
            mock.patch.object(scheduler.Scheduler, "update_zero_dim_cpu_tensor", lambda _: None),
            mock.patch.object(CpuInterface, "raise_if_triton_unavailable", lambda *_: None),
            mock.patch.object(flex_decoding, "get_split_k", functools.partial(_key_splits, target)),
        ):
            stack.enter_context(patch)
        for function, code in _swaps():
            stack.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = code
        yield


@functools.cache
def _swaps() -> list[tuple[types.FunctionType, types.CodeType]]:
    """The code is replaced, and not the function, since Inductor's tables hold on to that."""
    functions = []
    for module, names in _COMPARING.items():
        for name in names.split():
            with contextlib.suppress(AttributeError, ImportError):
                found = pkgutil.resolve_name(f"torch._inductor.{module}:{name}")
                functions.append(inspect.unwrap(getattr(found, "__func__", found)))
    add = inspect.unwrap(lowering.add)  # which `make_pointwise` has made, with the test inside
    return [(each, with_cpu_as_gpu(each.__code__)) for each in (*functions, add)]


def _is_gpu(device: str | None) -> bool:
    return device == "cpu" or utils.is_gpu(device)


def _truthful(method: Callable[..., Any]) -> Callable[..., Any]:
    """Told of a GPU, this method would ask its driver."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(scheduler, "is_gpu", utils.is_gpu):
            return method(*args, **kwargs)

    return call


def _key_splits(target: Target, batch: int, heads: int, keys: int) -> int:
    """Inductor's default for decoding, two workgroups for each processor."""
    return max(target.processors // max(batch * heads, 1) * 2, 1)


def _for_chip(target: Target, function: Callable[..., Any]) -> Callable[..., Any]:
    """This function asks Triton's driver, or PyTorch, which chip there is."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        from triton.backends.compiler import GPUTarget
        from triton.runtime import driver

        gpu = GPUTarget("hip", target.arch, target.chip.wave_size)
        virtual = types.SimpleNamespace(get_current_target=lambda: gpu)
        major, minor = int(target.arch[3:-2]), int(target.arch[-2])
        properties = types.SimpleNamespace(gcnArchName=target.arch, major=major, minor=minor)
        with (
            mock.patch.object(driver, "_active", virtual),
            mock.patch.object(torch.cuda, "get_device_properties", lambda *_: properties),
        ):
            return function(*args, **kwargs)

    return call
