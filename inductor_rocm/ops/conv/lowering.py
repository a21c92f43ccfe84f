"""Lower a convolution to our template, or to the vendor library with a reason."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from inductor_rocm.compat import conv as compat
from inductor_rocm.compat import hooks, ir
from inductor_rocm.ops.conv import library
from inductor_rocm.ops.conv.gradients import BACKWARD, weight_gradient
from inductor_rocm.ops.conv.problem import ConvProblem
from inductor_rocm.ops.conv.reader import Convolution
from inductor_rocm.ops.conv.task import ConvTask
from inductor_rocm.ops.conv.weights.problem import WeightsProblem
from inductor_rocm.ops.conv.weights.task import WeightsTask
from inductor_rocm.ops.epilogues import copying_seconds, epilogue_seconds
from inductor_rocm.ops.launching import Blank, launch
from inductor_rocm.runtime.base import Runtime
from inductor_rocm.tuning.selection import LibraryChoice, Selector
from inductor_rocm.tuning.tensors import ALIGNMENT_BYTES


def lower(selector: Selector, stock: Callable[..., ir.Node], *args: Any) -> ir.Node:
    as_stock, device = functools.partial(stock, *args), args[0].get_device()
    if (runtime := selector.runtime(device)) is None:
        return as_stock()
    node, target = ir.current_fx_node(), runtime.target
    call = Convolution.read(node, args)
    if reason := call.beyond_template():
        return ir.library_call(as_stock, reason)
    if call.is_empty:
        return ir.zeros(call.size, call.x.get_dtype(), device)
    problem = call.problem(target.chip)
    if selector.options.conv == "miopen" and library.works(selector, problem.dtype, device):
        return ir.library_call(as_stock, "conv='miopen'")
    if _goes_to_gemm(problem):
        return ir.library_call(as_stock, "conv_1x1_as_mm is set")
    task: ConvTask = selector.task(problem, runtime)
    copied = "xw" * problem.packs
    saved = epilogue_seconds(node, problem, target, adds_bias=problem.bias)
    lost = copying_seconds((problem.tensors()[name].dense_bytes for name in copied), target)
    choice = selector.select(task, library_surcharge=saved - lost, upcoming=upcoming(runtime))
    if isinstance(choice, LibraryChoice):
        copies = "; the template would also copy its operands to channels-last" * problem.packs
        return ir.library_call(as_stock, choice.reason + copies)

    tensors = {"out": Blank(call.size, call.x.get_dtype())}
    if call.bias is not None:
        shape = [problem.out_channels if axis == 1 else 1 for axis in range(len(call.size))]
        tensors["bias"] = ir.broadcast(ir.reshaped(ir.in_memory(call.bias), shape), call.size)
    tensors["x"] = _image(call.x, problem, "x")
    tensors["w"] = compat.laid_out(call.weight, problem.memory_orders()["w"])
    return launch(selector, task, choice, tensors)["out"]


def lower_weight_gradient(selector: Selector, _: object, *args: Any) -> ir.Node:
    node, (x, weight, upstream, *geometry) = ir.current_fx_node(), args
    runtime = selector.runtime(x.get_device())
    assert runtime is not None
    problem = _weights_problem(node, runtime, args)
    sizes = (problem.tensors()[name].dense_bytes for name in ("fine", "coarse") * problem.packs)
    task: WeightsTask = selector.task(problem, runtime)
    lost = copying_seconds(sizes, runtime.target)
    choice = selector.select(task, library_surcharge=-lost, upcoming=upcoming(runtime))
    if isinstance(choice, LibraryChoice):
        operands = [compat.laid_out(each, problem.library_order) for each in (upstream, x, weight)]
        stock, wanted = hooks.stock_lowering(BACKWARD), [False, True, False]
        return ir.library_call(lambda: stock(*operands, [0], *geometry, wanted)[1], choice.reason)
    images = (upstream, x) if problem.transposed else (x, upstream)
    tensors = {
        name: _image(each, problem, name)
        for name, each in zip(("fine", "coarse"), images, strict=True)
    }
    tensors["out"] = Blank(compat.fixed(weight.get_size()), x.get_dtype())
    return launch(selector, task, choice, tensors)["out"]


def _weights_problem(node: torch.fx.Node, runtime: Runtime, args: Any = None) -> WeightsProblem:
    """The op has the output's gradient where a convolution has its bias."""
    call = replace(Convolution.read(node, args), bias=None, traced=ir.as_traced(node.args[2]))  # type: ignore[arg-type]
    return WeightsProblem.of(call.problem(runtime.target.chip))


def _goes_to_gemm(problem: ConvProblem) -> bool:
    is_matmul = problem.is_pointwise and all(axis.dilation == 1 for axis in problem.axes)
    return is_matmul and problem.groups == 1 and compat.wants_pointwise_as_product()


def upcoming(runtime: Runtime) -> Iterator[ConvProblem]:
    """Predict the problems that the graph will ask for, so that they are tuned together."""
    for later in ir.later_fx_nodes(ir.current_fx_node()):
        if later.target is weight_gradient and runtime.serves(later.meta["val"].device):
            yield _weights_problem(later, runtime)
        call = Convolution.read(later) if later.target in compat.OPS else None
        is_here = call is not None and runtime.serves(call.x.get_device())
        if call and is_here and not (call.beyond_template() or call.is_empty):
            problem = call.problem(runtime.target.chip)
            if not _goes_to_gemm(problem):
                yield problem


def _image(x: ir.Node, problem: ConvProblem, name: str) -> ir.Node:
    """A view is read in place, unless its loads would be narrower than those that were tuned."""
    order = problem.memory_orders()[name]
    x = compat.laid_out(x, order)
    if order[-1] != 1:
        return x
    run = math.gcd(
        problem.tensors()[name].shape[1].value, ALIGNMENT_BYTES // x.get_dtype().itemsize
    )
    strides = {
        axis: x.get_stride()[axis] for axis in order if not ir.same_size([x.get_size()[axis]], [1])
    }
    is_dense = ir.same_size([strides.pop(1, 1)], [1]) and ir.is_aligned(x, ALIGNMENT_BYTES)
    is_wide = is_dense and all(ir.is_multiple_of(stride, run) for stride in strides.values())
    return x if is_wide or run == 1 else compat.laid_out(x, order, copy=True)
