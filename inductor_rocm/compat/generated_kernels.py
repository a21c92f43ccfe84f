"""Add configs to our graphs' pointwise and reduction kernels, and fit them to an AMD chip.

A kernel's configs are made as its source is imported, perhaps in one of Inductor's compile workers.
So in our graphs that source takes `decorators` for Inductor's `triton_heuristics`. They also
give every kernel the corrections in `triton_fixes`, and FlexAttention's its compiler options.
"""

from __future__ import annotations

import copy
import functools
import inspect
import math
import re
import types
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch._inductor.runtime import triton_heuristics as stock
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from inductor_rocm.compat import cache_tags, private_api
from inductor_rocm.compat.first_launch import TimedKernel
from inductor_rocm.compat.further_configs import further_blockings
from inductor_rocm.compat.triton_fixes.decorators import DECORATORS, correcting
from inductor_rocm.heuristics.chips import chip_of
from inductor_rocm.heuristics.generated import Blocking, Limits

Built = TypeVar("Built")

_HEURISTICS = ("pointwise", "reduction", "persistent_reduction")
_COMPILER_OPTIONS = ("waves_per_eu", "matrix_instr_nonkdim", "kpack")
_BLOCK = re.compile(r"[XYZ]BLOCK|R\d_BLOCK")
_MAX_DERIVED = 5  # builds, each of which at least halves what a thread holds


class _Decorating(NamedTuple):
    """One of our kernels, while its configs are being made."""

    heuristic: str
    memory_budget: int | None
    wave_size: int | None  # if its configs are fitted to an AMD chip


_decorating: ContextVar[_Decorating | None] = ContextVar("decorating", default=None)


def is_amd(device: Any) -> bool:
    return device.type == "hip"


def least_spilling(
    kernel: Any,
    builds: Iterable[tuple[Any, Built]],
    build: Callable[[Any], Built],
    spills: Callable[[Built], float],
) -> Iterator[Built]:
    """Yield those of `builds`, each given with its config, that do not spill.

    If all do, lighter configs are built, and the least spilling of all is yielded. `spills` is
    infinite for a kernel that cannot be launched, and such a one is never yielded.
    """
    tried = []
    for config, built in builds:
        tried.append((count := spills(built), config, built))
        if not count:
            yield built
    count, config, _ = min(tried, key=lambda each: each[0])
    if not count:
        return
    for _ in range(_MAX_DERIVED if isinstance(kernel, FittedKernel) else 0):
        if (blocking := kernel.limits.relieved(_blocking(config), count)) is None:
            break
        config = _with_blocking(config, blocking)
        built = build(config)
        tried.append((count := spills(built), config, built))
        if not count:
            break
    count, _, built = min(tried, key=lambda each: each[0])
    if count < math.inf:
        yield built


class FittedKernel(TimedKernel):
    """Inductor times configs that spill a little, and keeps its first if all spill a lot."""

    limits: Limits

    @private_api.named()
    def _make_launchers(self) -> None:
        if len(self.launchers) == len(self.compile_results):
            return
        errors = []

        def load(result: Any) -> tuple[Any, Any] | None:
            self.compile_results, self.launchers = [result], []
            try:
                CachingAutotuner._make_launchers(self)
            except RuntimeError as error:  # too much LDS, say
                errors.append(error)
                return None
            return self.compile_results[0], self.launchers[0]

        results = self.compile_results
        kept: list[Any] = list(
            least_spilling(
                self,
                ((result.config, load(result)) for result in results),
                lambda config: load(self._build(config)),
                lambda loaded: math.inf if loaded is None else loaded[1].n_spills or 0,
            )
        )
        self.compile_results = [result for result, _ in kept] or results
        self.launchers = [launcher for _, launcher in kept]
        if not kept:
            raise errors[0]

    def _build(self, config: Any) -> Any:
        if self.fn.fn is None:  # a worker or a cache sent us the kernel without its function
            self.fn = self._reload_kernel().fn
        return self._precompile_config(config)


class GrowingKernel(FittedKernel):
    """Its x axis is dynamic, so it may outgrow the grid that the traced size was fitted to."""

    rows_argument: int

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if args[self.rows_argument] > self.limits.rows:
            self._grow(args[self.rows_argument])
        return super().run(*args, **kwargs)

    @private_api.named()
    def _grow(self, rows: int) -> None:
        if not self.launchers:
            self.precompile()
        with self.lock:
            limits = replace(self.limits, rows=rows)
            configs = [launcher.config for launcher in self.launchers]
            if not all(limits.allow(_blocking(config)) for config in configs):
                fitted = _with_blocking(configs[0], limits.launchable(_blocking(configs[0])))
                self.limits = limits
                self.compile_results, self.launchers = [self._build(fitted)], []
                self._cached_launcher = None
                self._make_launchers()
            most = min(limits.most_rows(_blocking(each.config)) for each in self.launchers)
            self.limits = replace(limits, rows=max(most, rows))


def _blocking(config: Any) -> Blocking:
    blocks = {name: size for name, size in config.kwargs.items() if _BLOCK.fullmatch(name)}
    knobs = config.kwargs.get("waves_per_eu", 0), config.kwargs.get("NUM_STAGES", 1)
    return Blocking(blocks, config.num_warps, *knobs)


def _with_blocking(config: Any, blocking: Blocking) -> Any:
    config = copy.deepcopy(config)
    config.kwargs.update(blocking.blocks)
    config.num_warps = blocking.num_warps
    if "NUM_STAGES" in config.kwargs:
        config.kwargs["NUM_STAGES"] = blocking.loop_stages
    if not blocking.waves_per_eu:
        config.kwargs.pop("waves_per_eu", None)
    return config


def _limits(size_hints: dict[str, int], config: Any, meta: dict[str, Any], wave: int) -> Limits:
    blocks = _blocking(config).blocks
    floors = {"XBLOCK": meta.get("min_xblock") or 1, "R0_BLOCK": meta.get("min_rblock") or 1}
    if "strict_sum_rblock" in meta:  # the order of summation is promised
        floors["R0_BLOCK"] = blocks.get("R0_BLOCK", 1)
    for name, least in meta.get("tma_min_block_sizes", {}).items():
        floors[name] = max(floors.get(name, 1), least)
    uncut = [size for axis, size in size_hints.items() if f"{axis.upper()}BLOCK" not in blocks]
    # A mixed-order reduction's grid is small.
    rows = 1 if "RSPLIT_SIZE" in meta else size_hints["x"]
    return Limits(wave_size=wave, rows=rows, whole=math.prod(uncut), floors=floors)


def _ours(name: str, memory_budget: int | None) -> Callable[..., Any]:
    def decorator(*args: Any, **kwargs: Any) -> Any:
        device = kwargs["triton_meta"]["device"]
        is_fitted = name in _HEURISTICS and is_amd(device)
        wave_size = device.warp_size if is_fitted else None
        token = _decorating.set(_Decorating(name, memory_budget, wave_size))
        try:
            return (_template if name == "template" else getattr(stock, name))(*args, **kwargs)
        finally:
            _decorating.reset(token)

    return correcting(name, decorator)


@functools.cache
def decorators(memory_budget: int | None) -> types.SimpleNamespace:
    ours = {name: _ours(name, memory_budget) for name in DECORATORS}
    return types.SimpleNamespace(**vars(stock) | ours)


def _template(*, triton_meta: Any, **kwargs: Any) -> Any:
    """FlexAttention names its compiler options where torch 2.11 reads them, and 2.14 does not."""
    device = triton_meta["device"]
    constants = kwargs.get("inductor_meta", {}).get("config_args", {})
    if is_amd(device) and "SPARSE_KV_BLOCK_SIZE" in constants and (chip := chip_of(device.cc)):
        options = {name: triton_meta[name] for name in _COMPILER_OPTIONS if name in triton_meta}
        if options.get("kpack", 1) > chip.max_kpack:  # as in Inductor's default configs
            del options["kpack"]
        triton_meta["backend_options"] = options | triton_meta.get("backend_options", {})
    return stock.template(triton_meta=triton_meta, **kwargs)


def _cached_autotune(size_hints: Any, configs: list[Any], *args: Any, **kwargs: Any) -> Any:
    if (ours := _decorating.get()) is None:
        return _stock_cached_autotune(size_hints, configs, *args, **kwargs)
    meta, device = kwargs.get("inductor_meta") or {}, kwargs["triton_meta"]["device"]
    # The blocks of a combined kernel, or of one with a matmul, have rules of their own.
    is_plain = not ("combo_grid_meta" in meta or kwargs["triton_meta"].get("native_matmul"))
    is_fitted = is_plain and ours.wave_size
    limits = _limits(size_hints, configs[0], meta, device.warp_size) if is_fitted else None

    def autotuner(fn: Any, **arguments: Any) -> TimedKernel:
        is_static = re.search(r"^\s+xnumel = \d+$", fn.src, re.MULTILINE)
        grows = not (is_static or "RSPLIT_SIZE" in meta) and "xnumel" in fn.arg_names
        kind: Any = (GrowingKernel if grows else FittedKernel) if limits else TimedKernel
        kernel = kind(fn, **arguments)
        kernel.memory_budget, kernel.limits = ours.memory_budget, limits
        kernel.rows_argument = fn.arg_names.index("xnumel") if grows else None
        return kernel

    def decorate(fn: Any) -> Any:
        offered = list(configs)
        if is_plain and device.warp_size:
            more = further_blockings(ours.heuristic, fn.src, size_hints, meta, device.warp_size)
            offered += [_with_blocking(configs[0], each) for each in more]
        if limits:
            offered = [_with_blocking(x, limits.launchable(_blocking(x))) for x in offered]
        return _stock_cached_autotune(size_hints, offered, *args, **kwargs)(fn)

    kwargs["caching_autotuner_cls"] = autotuner
    return decorate


def _num_warps(
    num_warps: int, max_num_warps: int = 8, min_num_warps: int = 2, *args: Any, **kwargs: Any
) -> int:
    """Undo the halving that is meant for waves of 64."""
    ours = _decorating.get()
    undo = 2 if ours and ours.wave_size == 32 and torch.version.hip else 1
    return _stock_num_warps(num_warps, undo * max_num_warps, undo * min_num_warps, *args, **kwargs)


def _check_autotune_cache(*args: Any, **kwargs: Any) -> Any:
    """Keep a kernel's best config where a compile worker does, which lacks our tag."""
    with cache_tags.in_force(cache_tags.without_ours()):
        return _stock_check_autotune_cache(*args, **kwargs)


# All pass straight through, except for our kernels.
_stock_check_autotune_cache = stock.check_autotune_cache
stock.check_autotune_cache = _check_autotune_cache
_stock_cached_autotune, _stock_num_warps = stock.cached_autotune, stock._num_warps
stock.cached_autotune = _cached_autotune
if "warp_size" not in inspect.signature(_stock_num_warps).parameters:  # as in torch 2.11
    stock._num_warps = _num_warps
