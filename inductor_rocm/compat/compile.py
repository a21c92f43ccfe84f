"""Run Inductor with our extensions in force, and leave every other compile as it was."""

from __future__ import annotations

import copy
import functools
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._functorch import config as functorch_config
from torch._inductor import config
from torch._inductor.async_compile import maybe_warm_pool
from torch._inductor.codecache import FxGraphCache
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.utils import clear_caches
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

from inductor_rocm.compat import cache_tags, diversion, private_api, settings

_POOL_OPTIONS = ("compile_threads", "worker_start_method", "worker_suppress_logging")


def compile_stock(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    patches: dict[str, Any],
    passed_on: Mapping[str, Any],
) -> Any:
    with diversion.direct():
        return compile_fx(module, inputs, config_patches=patches, **passed_on)


def compile_extended(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    *,
    options: dict[str, Any],
    cache_tag: str,
    around_lowering: Callable[[torch.fx.GraphModule, Callable[[], Any]], Any],
    is_observed: bool,
    passed_on: Mapping[str, Any],
) -> Any:
    """Compile, and hand each graph to `around_lowering` with the function that lowers it.

    `cache_tag` goes into the keys of Inductor's and AOTAutograd's caches, so that no graph is
    shared with stock or another target. If it `is_observed`, nothing is cached or put off.
    """
    tag = cache_tags.with_ours(cache_tag)
    lower = passed_on.get("inner_compile", compile_fx_inner)

    # The backward graph is compiled at its first use, long after `compile_fx` has returned and
    # perhaps on another thread. So the scopes are entered here too.
    def inner_compile(graph: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        with private_api.named(), cache_tags.in_force(tag):
            return around_lowering(graph, functools.partial(lower, graph, *args, **kwargs))

    autograd = {"force_non_lazy_backward_lowering": True, "enable_autograd_cache": False}
    options = options | settings.recording() if is_observed else options
    with (
        diversion.direct(),
        cache_tags.in_force(tag),
        functorch_config.patch(autograd if is_observed else {}),
    ):
        arguments = {**passed_on, "inner_compile": inner_compile}
        return compile_fx(module, inputs, config_patches=options, **arguments)


def evict(output: Any) -> None:
    """Remove a graph from Inductor's local cache. AOTAutograd's entry for it then misses too."""
    if key := getattr(output, "_fx_graph_cache_key", None):
        shutil.rmtree(FxGraphCache._get_tmp_dir_for_key(key), ignore_errors=True)


def graph_devices(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> set[torch.device]:
    """Every device that a graph touches, including those of tensors that it only creates."""
    values = [node.meta.get("example_value", node.meta.get("val")) for node in module.graph.nodes]
    leaves = tree_leaves([inputs, values])
    return {leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor)}


def copy_of_graph(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """The copy has the same weights, and so takes no memory for them."""
    attributes = (value for each in module.modules() for value in vars(each).values())
    kept = [*module.parameters(), *module.buffers(), *attributes, *module.meta.values()]
    shared = (torch.Tensor, torch.ScriptObject, FakeTensorMode)
    return copy.deepcopy(module, {id(x): x for x in tree_leaves(kept) if isinstance(x, shared)})


def start_workers(patches: Mapping[str, Any]) -> None:
    """Start Inductor's build processes, unless a compile's `patches` would change how."""
    if config.worker_start_method == "subprocess" and patches.keys().isdisjoint(_POOL_OPTIONS):
        maybe_warm_pool()


def forget_cached_code() -> None:
    """Call this after moving the caches' folders."""
    clear_caches()


def reset_graph_capture() -> None:
    """Free captured graphs and their memory pool, as stock does on `torch.compiler.reset()`."""
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()
