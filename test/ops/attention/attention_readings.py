"""Trace a function as a compile does, and run what was read of it in plain PyTorch.

No kernel is built, so a case costs a fraction of a second.
"""

import dataclasses
import functools
import types

import torch
from attention_helpers import with_gradients
from functorch.compile import default_partition
from harness import in_float64
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop

from inductor_rocm.compat import graphs, sdpa, tape
from inductor_rocm.ops.attention import chunks
from inductor_rocm.ops.attention.formulas.formula import Formula
from inductor_rocm.ops.attention.routing import Router
from inductor_rocm.ops.attention.shapes import as_four_dimensions
from inductor_rocm.options import Options


@dataclasses.dataclass
class Read:
    kv_heads: int
    is_causal: bool
    mask: tuple | None  # the shape of a stored one
    formula: Formula
    leaves: list  # their shapes
    has_sinks: bool
    cache: torch.dtype


class _InPlainPyTorch(Router):
    def __init__(self, module, readings):
        runtime = types.SimpleNamespace(has_triton=True)
        selector = types.SimpleNamespace(options=Options(), runtime=lambda device: runtime)
        super().__init__(None, selector, module)
        self._readings = readings

    def _dry_run(self, call):
        return sdpa.dry_run(call)

    def _attend(self, reading, runtime, axes):
        call, formula, leaves, sinks = reading
        leading, (q, k, v), mask = as_four_dimensions(call)
        if torch.fx.experimental.proxy_tensor.get_proxy_mode():
            sizes = [None if x is None else tuple(map(sdpa.hint, x.shape)) for x in (mask, *leaves)]
            flags = sdpa.hint(k.size(1)), call.is_causal, sizes[0], formula, sizes[1:]
            self._readings.append(Read(*flags, sinks is not None, k.dtype))
        scale = int(q.size(3)) ** -0.5 if call.scale is None else call.scale
        trains_mask = mask is not None and mask.requires_grad
        settings = chunks.Settings(call.is_causal, scale, 0.0, trains_mask, str(formula))
        (out,) = chunks.in_chunks((q, k, v, mask, None, sinks, leaves), settings)
        return out.view(*leading, *out.shape[2:])


def backend(readings, module, inputs):
    readings.clear()  # Dynamo may start again
    router = _InPlainPyTorch(module, readings)
    assert tape.may_have_attention(graphs.all_nodes(module))
    with sdpa.overriding(router), tape.recording(router.tape, router.written_out):
        return aot_autograd(fw_compiler=boxed_nop, partition_fn=default_partition)(module, inputs)


def traced(function, dynamic=False):
    """Return the function as read, and the list that will have each of its calls of attention."""
    readings = []
    torch.compiler.reset()
    reading = functools.partial(backend, readings)
    return torch.compile(function, backend=reading, dynamic=dynamic, fullgraph=True), readings


def read(function, *inputs, dynamic=False):
    """Check the result and the gradients against eager in float64, and return what was read."""
    compiled, readings = traced(function, dynamic)

    def fresh():
        return [x if x.requires_grad else x.clone() for x in inputs]

    gradient = torch.randn_like(function(*fresh()))
    results = with_gradients(compiled, fresh(), gradient)
    expected = with_gradients(function, in_float64(fresh()), gradient)
    for result, right in zip(results, expected, strict=True):
        torch.testing.assert_close(
            result, right.to(result.dtype), atol=2e-5, rtol=2e-5, equal_nan=True
        )
    return readings
