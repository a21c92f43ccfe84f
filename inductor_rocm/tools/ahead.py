"""Tune before deployment: given problems, or all that a model has."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from inductor_rocm.backend import compile_with, gpu_runtimes
from inductor_rocm.cache.entry import Entry, Key
from inductor_rocm.cache.store import Store
from inductor_rocm.compat import private_api, settings
from inductor_rocm.compat.compile import graph_devices
from inductor_rocm.errors import InvalidValue, NoGpu
from inductor_rocm.ops.gemm.problem import GemmProblem
from inductor_rocm.options import Options
from inductor_rocm.tuning.task import task_for
from inductor_rocm.tuning.tuner import Tuner


class _NotingStore(Store):
    """Notes the entries that pass through it, and whether any is new."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[Key, Entry] = {}
        self.changed = False

    def get(self, key: Key) -> Entry | None:
        if entry := super().get(key):
            self.seen[key] = entry
        return entry

    def put(self, entry: Entry) -> bool:
        self.seen[entry.key], self.changed = entry, True
        return super().put(entry)


class AheadOfTime:
    """Tunes on the current GPU. Each method returns the entries that it found or made."""

    def __init__(self, options: Options) -> None:
        if not torch.cuda.is_available():
            raise NoGpu(
                "tuning times kernels on a GPU, and PyTorch sees none. Tune on a machine with the "
                "same card, and bring the results with `inductor-rocm cache export` and `import`."
            )
        private_api.require()
        self._options = options
        runtimes = gpu_runtimes({torch.device("cuda")}, options.arch)
        if not runtimes:
            raise NoGpu("this GPU's family is not in the target table. Choose another GPU.")
        self._runtime, self.target = runtimes[0], runtimes[0].target

    def problems(self, problems: Sequence[GemmProblem]) -> list[Entry]:
        """Tune problems of one dtype."""
        allow_tf32 = any(problem.dtype == "tf32" for problem in problems)
        with _noting() as store, settings.allowing_tf32(allow_tf32):
            tuner = Tuner(self._options, store)
            tasks = (task_for(each, self._runtime, self._options) for each in problems)
            return [tuner.result(task, problems) for task in tasks]

    def model(
        self,
        model: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *,
        backward: bool,
    ) -> list[Entry]:
        """Compile the model and run it once. Its backward pass is compiled, but not run."""
        devices: set[torch.device] = set()

        def backend(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            devices.update(own := graph_devices(module, inputs))
            if all(device.type != "cuda" for device in own):
                return module
            # With an observer every graph is lowered, and so tuned, whatever Inductor has cached.
            return compile_with(self._options, module, inputs, lambda graph: None, store)

        with _noting() as store, torch.set_grad_enabled(backward):
            torch.compile(model, backend=backend)(*args, **kwargs)
        if all(device.type != "cuda" for device in devices):
            raise InvalidValue("the model ran nothing on the GPU. Move it and its inputs there.")
        return list(store.seen.values())


@contextlib.contextmanager
def _noting() -> Iterator[_NotingStore]:
    store = _NotingStore()
    try:
        yield store
    finally:
        if store.changed:  # graphs that Inductor has cached may hold worse choices
            store.invalidate()
