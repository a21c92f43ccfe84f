"""Lower our attention ops to their templates."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import torch

from inductor_rocm.compat import hooks, ir, sdpa
from inductor_rocm.ops.attention import custom_ops
from inductor_rocm.ops.attention.describe import View, describe
from inductor_rocm.ops.attention.formulas.formula import Formula
from inductor_rocm.ops.attention.problem import AttentionProblem
from inductor_rocm.ops.attention.surveys import Surveys
from inductor_rocm.ops.launching import Blank, launch
from inductor_rocm.tuning.selection import Selector
from inductor_rocm.tuning.tensors import ALIGNMENT_BYTES, Dim, inverse

aten = torch.ops.aten

_NEEDLESS = "inductor_rocm_needless_copy"


def attention_lowerings(selector: Selector) -> dict[Any, hooks.Lowering]:
    """Return the lowerings for one graph."""
    surveys, count = Surveys(), custom_ops.SHARED_ARGUMENTS

    def lowering(method: Callable[..., Any], _stock: object, *args: Any) -> Any:
        return method(_AttentionCall(selector, surveys, args[:count]), *args[count:])

    own = torch.ops.inductor_rocm
    return {
        aten.clone.default: _clone,
        own.attention.default: functools.partial(lowering, _AttentionCall.forward),
        own.attention_backward.default: functools.partial(lowering, _AttentionCall.backward),
    }


class _AttentionCall:
    """The arguments that both ops start with."""

    def __init__(self, selector: Selector, surveys: Surveys, arguments: Sequence[Any]) -> None:
        q, k, v, mask, seed, sinks, leaves, causal, scale, dropout, text, rival = arguments
        mask_source, _, _, sources = cast(Any, ir.current_fx_node().args[3:7])
        self._sources = {"mask": mask_source} | {f"leaf{n}": x for n, x in enumerate(sources)}
        self._surveys, formula = surveys, Formula.named(text)
        leaves = [*map(surveys.leaf, leaves, sources)]
        self._selector, self._device, self._dtype = selector, q.get_device(), q.get_dtype()
        self._inputs = {name: _with_dense_rows(x) for name, x in zip("qkv", (q, k, v), strict=True)}
        self._rows, self._keys = list(q.get_size()[:3]), k.get_size()[2]
        self._mask = None if mask is None else _with_unit_stride(mask)
        self._numbers: dict[str, Any] = {"scale": scale, "dropout": dropout, "formula": formula}
        views = [View.of_node(x) for x in (*self._inputs.values(), self._mask) if x is not None]
        self._describe = functools.partial(
            describe,
            views,
            causal=causal,
            dropout=dropout,
            rival=sdpa.FusedKernel.named(rival),
            formula=formula,
            leaves=[*map(View.of_node, leaves)],
            sinks=None if sinks is None else sinks.get_dtype(),
        )
        self._inputs |= {} if mask is None else {"mask": self._at_scores(self._mask)}
        self._inputs |= {} if seed is None else {"seed": ir.in_memory(seed)}
        self._inputs |= {} if sinks is None else {"sinks": ir.in_memory(sinks)}
        self._inputs |= {f"leaf{number}": leaf for number, leaf in enumerate(leaves)}

    def forward(self, stat_planes: int, axes: Sequence[int]) -> tuple[ir.Node, ir.Node]:
        problem, *_ = self._describe(trains=stat_planes > 0)
        stats = ir.empty([stat_planes, *self._rows], torch.float32, self._device)
        tensors = {"result": Blank([*self._rows, problem.value_dim], self._dtype), "stats": stats}
        return self._launch(problem, tensors, _copied_order() or axes)["result"], stats

    def backward(
        self, out: ir.Node, stats: ir.Node, dout: ir.Node, mask_gradient: bool
    ) -> tuple[ir.Node, ...]:
        _, by_query, by_key = self._describe(trains=True, mask_gradient=mask_gradient)
        q_axes, k_axes, v_axes = map(custom_ops.memory_order, ir.current_fx_node().meta["val"][:3])
        q, k, v = (Blank(self._inputs[name].get_size(), self._dtype) for name in "qkv")
        tensors = {"result": _with_dense_rows(out), "dout": _with_dense_rows(dout)}
        tensors |= {
            "stats": ir.contiguous(stats),
            "delta": Blank(self._rows, torch.float32),
            "dq": q,
        }
        dmask = ir.empty([0], self._dtype, self._device)
        if by_query.sinks:
            tensors["dsinks"] = Blank(self._rows, torch.float32)
        if mask_gradient and self._mask is not None:
            dmask = ir.contiguous(ir.zeros(self._mask.get_size(), torch.float32, self._device))
            tensors["dmask"] = self._at_scores(dmask)
        tensors = self._launch(by_query, tensors, q_axes, upcoming=[by_key])

        dk = ir.empty([k.size[axis] for axis in k_axes], self._dtype, self._device)
        tensors |= {"dk": ir.in_memory(ir.permuted(dk, inverse(k_axes))), "dv": v}
        tensors = self._launch(by_key, tensors, v_axes)
        if mask_gradient and self._mask is not None:
            dmask = ir.converted(dmask, self._mask.get_dtype())
        dsinks = ir.empty([0], torch.float32, self._device)
        if by_query.sinks:
            dsinks = ir.reshaped(tensors["dsinks"], [*self._rows, 1])
        return tensors["dq"], tensors["dk"], tensors["dv"], dmask, dsinks

    def _launch(
        self,
        problem: AttentionProblem,
        tensors: Mapping[str, Any],
        axes: Sequence[int],
        upcoming: Sequence[AttentionProblem] = (),
    ) -> dict[str, ir.Node]:
        runtime = self._selector.runtime(self._device)
        assert runtime is not None
        task = self._selector.task(problem, runtime)
        config = self._selector.best(task, upcoming)
        task = task.about(replace(problem, **self._numbers, axes=tuple(axes)))
        tensors = {**self._inputs, **tensors}
        if survey := problem.survey:
            tensors |= self._surveys.tensors(survey, self._inputs, self._sources)
        return launch(self._selector, task, config, tensors)

    def _at_scores(self, node: ir.Node) -> ir.Node:
        return ir.in_memory(ir.broadcast(node, [*self._rows, self._keys]))


def _with_dense_rows(node: ir.Node) -> ir.Node:
    """Copy a tensor unless its rows load as a contiguous one's do, which the config was built for.

    A row is read many times over, so the copy costs less than narrow loads would.
    """
    node = ir.in_memory(node)
    view = View.of_node(node)
    width = view.shape[-1].value
    usual = math.gcd(ALIGNMENT_BYTES, width * view.dtype.itemsize)
    is_dense = width == 1 or view.strides[-1] == Dim(1)
    return node if is_dense and view.alignment == usual else ir.contiguous(ir.copy(node))


def _with_unit_stride(mask: ir.Node) -> ir.Node:
    """Inductor may have laid it out otherwise than it was traced."""
    mask = ir.in_memory(mask)
    return mask if View.of_node(mask).strides[-1] in (Dim(0), Dim(1)) else ir.contiguous(mask)


def _copied_order() -> list[int] | None:
    """If the output is only permuted and then copied, it is best written in that order at once."""
    picks = [user for user in ir.current_fx_node().users if user.args[1] == 0]
    users = [user for pick in picks for user in pick.users if user.op != "output"]
    if len(users) != 1 or users[0].target is not aten.permute.default:
        return None
    order = [axis % 4 for axis in users[0].args[1]]  # type: ignore[union-attr, operator]
    copies = [user for user in users[0].users if user.target is aten.clone.default]
    if not copies or order[-1] != 3:
        return None
    if len(picks[0].users) == len(users[0].users) == 1:  # so nothing else sees it change
        copies[0].meta[_NEEDLESS] = True
    return order  # type: ignore[return-value]


def _clone(stock: Callable[..., ir.Node], node: ir.Node, **kwargs: Any) -> ir.Node:
    return node if ir.current_fx_node().meta.get(_NEEDLESS) else stock(node, **kwargs)
