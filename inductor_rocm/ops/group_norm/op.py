"""Group norm of a channels-last image, with statistics for each channel as well as each group.

A group's own channels are a few bytes of each pixel. Summing them by themselves, as Inductor does,
uses a fraction of every cache line that is read.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from inductor_rocm.compat import hooks, ir
from inductor_rocm.compat.conv import chains_channels_last
from inductor_rocm.ops.epilogues import CASTS, RESHAPES, is_elementwise
from inductor_rocm.ops.op import Op
from inductor_rocm.tuning.selection import Selector

aten = torch.ops.aten

_PREPARATIONS = (*RESHAPES, *CASTS, aten.clone.default)
_AS_GROUP_NORM_ASKS = {"correction": 0, "keepdim": True}
_CHANNELS, _PIXELS = 2, 3  # the axes that follow the batch and the groups
_LEAST_PIXELS = 1024  # with fewer, one kernel takes a whole group, and a second would cost more


class GroupNorm(Op):
    def lowerings(self, selector: Selector) -> dict[Any, hooks.Lowering]:
        """They see the ops that group norm is decomposed into."""
        steps: set[torch.fx.Node] = set()  # that may apply the statistics to the image

        def var_mean(stock: Callable[..., Any], x: ir.Node, *args: Any, **kwargs: Any) -> Any:
            is_group_norm = args == ([_CHANNELS, _PIXELS],) and kwargs == _AS_GROUP_NORM_ASKS
            if not (is_group_norm and selector.target(x.get_device()) and _suits(x)):
                return stock(x, *args, **kwargs)
            for user in ir.current_fx_node().all_input_nodes[0].users:
                steps.update([user, *user.users])  # `x - mean`, and its product with 1 / deviation
            variances, means = stock(x, [_PIXELS], **kwargs)
            between, mean = stock(means, [_CHANNELS], **kwargs)
            within = hooks.stock_lowering(aten.mean.dim)(variances, [_CHANNELS], True)
            return ir.in_memory(ir.added(within, between)), ir.in_memory(mean)

        def apply(stock: Callable[..., ir.Node], x: Any, statistic: Any, **kwargs: Any) -> ir.Node:
            """With a copy of the statistic for each channel, neighbours load it as one vector."""
            if ir.current_fx_node() in steps and _is_by_group(statistic, x):
                by_channel = ir.broadcast(statistic, [*x.get_size()[:_PIXELS], 1])
                statistic = ir.contiguous(ir.copy(by_channel))
            return stock(x, statistic, **kwargs)

        return {aten.var_mean.correction: var_mean, aten.sub.Tensor: apply, aten.mul.Tensor: apply}


def _is_by_group(statistic: Any, x: Any) -> bool:
    size, whole = (list(each.get_size()) if ir.is_tensor(each) else [] for each in (statistic, x))
    return len(whole) == 4 and ir.same_size(size, [*whole[:_CHANNELS], 1, 1])


def _suits(x: ir.Node) -> bool:
    """`x` is seldom in memory yet, so this asks how the image that it comes from was traced."""
    size = [ir.hint(length) for length in x.get_size()]
    if len(size) != 4 or x.get_dtype() != torch.float32 or size[_PIXELS] < _LEAST_PIXELS:
        return False
    source = ir.current_fx_node().all_input_nodes[0]
    while source.target in _PREPARATIONS:
        source = source.all_input_nodes[0]
    strides = [ir.hint(stride) for stride in ir.as_traced(source).get_stride()]
    is_channels_last = strides[1:2] == [1] or chains_channels_last()
    return size[_CHANNELS] > 1 and is_channels_last and _had_16_bits(source)


def _had_16_bits(node: torch.fx.Node) -> bool:
    """Otherwise the rounding of each channel's mean would show."""
    while getattr(node.meta.get("val"), "dtype", None) not in (torch.float16, torch.bfloat16):
        if not (node.target in _PREPARATIONS or is_elementwise(node)) or not node.all_input_nodes:
            return False
        node = node.all_input_nodes[0]
    return True
