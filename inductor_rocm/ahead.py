"""Tune before deployment: given problems, or all that a model has."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from inductor_rocm.autotune.problem import Dim, GemmProblem, Operand
from inductor_rocm.autotune.tuner import Tuner
from inductor_rocm.backend import compile_with, gpu_targets
from inductor_rocm.cache.entry import Entry, Key
from inductor_rocm.cache.store import Store
from inductor_rocm.compat import settings
from inductor_rocm.compat.compile import graph_devices
from inductor_rocm.dependencies import require_triton
from inductor_rocm.errors import InvalidValue, NoGpu
from inductor_rocm.options import Options


def dense_problem(shape: Sequence[int], dtype: str, layout: str, bias: bool) -> GemmProblem:
    """The problem that contiguous or transposed operands of `[batch,] m, n, k` lower to."""
    *batch, m, n, k = shape

    def operand(size: Sequence[int], strides: Sequence[int]) -> Operand:
        axes = zip(size, strides, strict=True)
        return Operand(tuple(Dim(0 if length == 1 else stride) for length, stride in axes))

    def matrix(rows: int, columns: int, order: str) -> Operand:
        strides = (columns, 1) if order == "r" else (1, rows)
        return operand([*batch, rows, columns], [rows * columns] * len(batch) + [*strides])

    return GemmProblem(
        dtype=dtype,
        batch=Dim(batch[0]) if batch else None,
        m=Dim(m),
        n=Dim(n),
        k=Dim(k),
        a=matrix(m, k, layout[0]),
        b=matrix(k, n, layout[1]),
        bias=operand([*batch, m, n], [0] * len(batch) + [0, 1]) if bias else None,
    )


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
        require_triton()
        self._options = options
        self._device = torch.device("cuda", torch.cuda.current_device())
        targets = gpu_targets({self._device}, options.arch)
        if not targets:
            raise NoGpu("this GPU's family is not in the target table. Choose another GPU.")
        self._target = targets[0]

    def problems(self, problems: Sequence[GemmProblem]) -> list[Entry]:
        """Tune problems of one dtype."""
        allow_tf32 = any(problem.dtype == "tf32" for problem in problems)
        with _noting() as store, settings.allowing_tf32(allow_tf32):
            tuner = Tuner(self._options, store)
            return [tuner.result(each, self._device, self._target, problems) for each in problems]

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
            devices.update(graph_devices(module, inputs))
            if all(device.type != "cuda" for device in graph_devices(module, inputs)):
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
