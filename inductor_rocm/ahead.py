"""Tune before deployment: given problems, or all that a model has."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from inductor_rocm.autotune.gemm.problem import GemmProblem
from inductor_rocm.autotune.tensors import Dim, Operand, operand_strides
from inductor_rocm.autotune.tuner import Tuner
from inductor_rocm.backend import compile_with, gpu_targets
from inductor_rocm.cache.entry import Entry, Key
from inductor_rocm.cache.store import Store
from inductor_rocm.compat import seams, settings
from inductor_rocm.compat.compile import graph_devices
from inductor_rocm.errors import InvalidValue, NoGpu
from inductor_rocm.options import Options

_OUTPUTS = {"int8": "int32", "fp8": "bf16"}


def dense_problem(
    shape: Sequence[int], dtype: str, layout: str, bias: bool, fp8_family: str = "ocp"
) -> GemmProblem:
    """The problem that contiguous or transposed operands of `[batch,] m, n, k` lower to.

    fp8 is that family's e4m3, with a scale for each tensor and a bf16 output.
    """
    *batch, m, n, k = shape
    if dtype in _OUTPUTS and (batch or (bias and dtype == "int8")):
        raise InvalidValue(
            f"PyTorch has no {dtype} product with a {'batch' if batch else 'bias'}. Leave it out."
        )
    stored = ("e4m3fnuz" if fp8_family == "fnuz" else "e4m3") if dtype == "fp8" else None

    def operand(size: Sequence[int], strides: Sequence[int], dtype: str | None) -> Operand:
        return Operand(operand_strides(map(Dim, size), map(Dim, strides)), dtype=dtype)

    def matrix(rows: int, columns: int, order: str) -> Operand:
        strides = [rows * columns] * len(batch) + ([columns, 1] if order == "r" else [1, rows])
        return operand([*batch, rows, columns], strides, stored)

    scale = operand([m, n], [0, 0], "fp32") if dtype == "fp8" else None
    vector = operand([*batch, m, n], [0] * len(batch) + [0, 1], _OUTPUTS.get(dtype))
    return GemmProblem(
        dtype=dtype,
        batch=Dim(batch[0]) if batch else None,
        m=Dim(m),
        n=Dim(n),
        k=Dim(k),
        a=matrix(m, k, layout[0]),
        b=matrix(k, n, layout[1]),
        scale_a=scale,
        scale_b=scale,
        bias=vector if bias else None,
        out_dtype=_OUTPUTS.get(dtype),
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
        seams.require()
        self._options = options
        self._device = torch.device("cuda", torch.cuda.current_device())
        targets = gpu_targets({self._device}, options.arch)
        if not targets:
            raise NoGpu("this GPU's family is not in the target table. Choose another GPU.")
        self.target = targets[0]

    def problems(self, problems: Sequence[GemmProblem]) -> list[Entry]:
        """Tune problems of one dtype."""
        allow_tf32 = any(problem.dtype == "tf32" for problem in problems)
        with _noting() as store, settings.allowing_tf32(allow_tf32):
            tuner = Tuner(self._options, store)
            return [tuner.result(each, self._device, self.target, problems) for each in problems]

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
