"""Inductor's configuration: its option names, and what our modes and scopes set in it."""

from __future__ import annotations

import contextlib
import os
import types
import typing
from collections.abc import Iterator
from typing import Any

import torch
from torch._inductor import config, list_mode_options
from torch._inductor.codegen import triton_utils
from torch._inductor.virtualized import V

# Stock max-autotune sets these. We tune inside our own lowerings instead, within a budget.
_STOCK_TUNING = ("max_autotune", "coordinate_descent_tuning")


def inductor_option_names() -> list[str]:
    return list(config._config)  # type: ignore[attr-defined]  # list_options() leaves out aliases


def wrong_type(name: str, value: Any) -> str | None:
    """Return the type that an Inductor option wants, if `value` is not of it."""
    expected = config.get_type(name)  # type: ignore[attr-defined]
    if typing.get_origin(expected) is typing.Literal:
        choices = typing.get_args(expected)
        return None if value in choices else f"one of {', '.join(map(repr, choices))}"
    is_union = typing.get_origin(expected) in (typing.Union, types.UnionType)
    kinds = typing.get_args(expected) if is_union else (expected,)
    if not all(kind in (bool, int, float, str, types.NoneType) for kind in kinds):
        return None  # passes, callables and containers are Inductor's to judge
    if isinstance(value, kinds) or (float in kinds and isinstance(value, int)):
        return None
    return " or ".join(kind.__name__ for kind in kinds)


def stock_mode(mode: str) -> dict[str, Any]:
    """What a mode means to stock Inductor."""
    return dict(list_mode_options(mode))


def our_mode(mode: str) -> dict[str, Any]:
    """What a mode means to us: the same, less the tuning that runs outside any memory budget."""
    patches = {name: value for name, value in stock_mode(mode).items() if name not in _STOCK_TUNING}
    return {**patches, "shape_padding": False}  # it times full-size copies of the operands


def virtual_device() -> dict[str, Any]:
    """What the virtual device needs. These override the user's options."""
    return _existing(
        {
            "cpu_backend": "triton",
            "cpp_wrapper": False,
            "triton.cudagraphs": False,
            "layout_optimization": False,  # ROCm's default, which Inductor fixes at import
            # Nothing is timed, so a result that an earlier run or a GPU stored must not count.
            "autotune_local_cache": False,
            "autotune_remote_cache": False,
            "triton.autotune_at_compile_time": False,
            "triton.multi_kernel": 0,
            "benchmark_fusion": False,
            "benchmark_combo_kernel": False,
            "max_autotune": False,
            "max_autotune_gemm": False,
            "coordinate_descent_tuning": False,
            "shape_padding": False,
            "compile_threads": 1,  # its loader builds the kernels, so Inductor's workers would idle
            **dynamic_launcher(),
        }
    )


def rocm_defaults() -> dict[str, Any]:
    """What Inductor turns on as it is imported under ROCm, unless its variable is set."""
    is_set = "TORCHINDUCTOR_PARTITIONED_SCATTER_ENABLED" in os.environ
    follows_rocm = hasattr(config, "_partitioned_scatter_default")  # not yet in torch 2.11
    return {"partitioned_scatter_enabled": True} if follows_rocm and not is_set else {}


def hip_fuser() -> dict[str, Any]:
    """Keep Inductor from fusions that only its Triton code generator can write."""
    return _existing({"triton.mix_order_reduction": False})


def recording() -> dict[str, Any]:
    """What a report needs: a graph that is really lowered, and kernels that keep their assembly."""
    return _existing(
        {"fx_graph_cache": False, "fx_graph_remote_cache": False, **dynamic_launcher()}
    )


def dynamic_launcher() -> dict[str, Any]:
    return _existing({"use_static_cuda_launcher": False, "use_static_triton_launcher": False})


def _existing(patches: dict[str, Any]) -> dict[str, Any]:
    known = set(inductor_option_names())
    return {name: value for name, value in patches.items() if name in known}


def tf32_allowed() -> bool:
    """Follow `torch.set_float32_matmul_precision` and the newer `fp32_precision` alike."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def matmul_arithmetic(dtype: str) -> str:
    """The type that a matmul of that dtype is computed in."""
    return "tf32" if dtype == "fp32" and tf32_allowed() else dtype


@contextlib.contextmanager
def allowing_tf32(allowed: bool) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def unrolling_reductions(most_terms: int) -> contextlib.AbstractContextManager[object]:
    """Unless the user has turned that off."""
    usual = config.unroll_reductions_threshold
    return config.patch(
        unroll_reductions_threshold=max(usual, most_terms + 1) if usual > 1 else usual
    )


def leaves_ops_to_aten() -> bool:
    """Whether Inductor calls ops as they are, so that one of ours would never be lowered."""
    return config.fallback_by_default


def is_packaging() -> bool:
    """Whether AOTInductor is compiling. What it builds runs without Python, and so without us."""
    return V.aot_compilation is True


def draws_as_eager() -> bool:
    """Whether the user has asked Inductor for the random numbers that eager would draw."""
    return config.fallback_random


def can_launch_hip() -> bool:
    """These options make Inductor launch every kernel as one of Triton's."""
    return not (config.cpp_wrapper or config.fx_wrapper or config.triton.autotune_at_compile_time)


def why_blas_is_fixed() -> str | None:
    """Say why a graph cannot choose the library for a call, if that is so."""
    if config.cpp_wrapper or config.fx_wrapper:
        return "cpp_wrapper and fx_wrapper leave the library to PyTorch"
    if torch.backends.cuda.is_built() and torch.cuda.tunable.is_enabled():
        return "TunableOp chooses the library"
    if not all(
        getattr(torch.backends.cuda.matmul, f"allow_{dtype}_reduced_precision_reduction_split_k")
        for dtype in ("fp16", "bf16")
    ):
        return "only one library can be told not to split K"
    return None


@contextlib.contextmanager
def without_tunable_search(applies: bool) -> Iterator[None]:
    """Keep TunableOp from searching shapes that are not the model's, and from filing them."""
    tunable = torch.cuda.tunable
    with contextlib.ExitStack() as stack:
        if applies and torch.backends.cuda.is_built() and tunable.is_enabled():
            for is_on, switch in (
                (tunable.tuning_is_enabled, tunable.tuning_enable),
                (tunable.record_untuned_is_enabled, tunable.record_untuned_enable),
            ):
                stack.callback(switch, is_on())
                switch(False)
        yield


def library_rounds_sums(dtype: str) -> bool:
    """Whether the user has let the library accumulate in less than fp32."""
    return dtype == "fp16" and torch.backends.cuda.matmul.allow_fp16_accumulation


def compile_processes() -> int:
    """How many compilers the user lets Inductor run at once."""
    return config.compile_threads or config.decide_compile_threads()


def marks_small_tensors() -> bool:
    """Whether Inductor tells AMD's compiler which tensors are under 2 GiB."""
    return hasattr(triton_utils, "_is_tensor_within_2gb")
