"""What a pass over Dynamo's graph, or over the functional one, needs of torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

import torch
from torch._dynamo import config as dynamo_config
from torch._dynamo import pgo, symbolic_convert
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch._functorch import config as functorch_config
from torch._inductor import config
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from inductor_rocm.compat.settings import can_launch_hip, leaves_ops_to_aten

_REASON = "inductor_rocm_reason"


def graph_modules(module: GraphModule) -> list[GraphModule]:
    """The graph, and the bodies of its branches, loops and checkpoints."""
    return [each for each in module.modules() if isinstance(each, GraphModule)]


def all_nodes(module: GraphModule) -> list[Node]:
    return [node for body in graph_modules(module) for node in body.graph.nodes]


def traced_value(argument: Any) -> Any:
    """What an argument of a node was when traced."""
    if not isinstance(argument, Node):
        return argument
    return argument.meta.get("example_value", argument.meta.get("val"))


def is_plain_tensor(value: Any) -> bool:
    """Whether a traced value is neither a subclass, nested, sparse, nor inside `vmap` or `grad`."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
    return type(value) is FakeTensor and value.layout is torch.strided and not is_wrapped(value)


def requires_grad(node: Node) -> bool:
    return any(torch.is_tensor(x) and x.requires_grad for x in tree_leaves(traced_value(node)))


def may_add_outputs(module: GraphModule) -> bool:
    """Whether the graph is Dynamo's, and will be called only through what the backend returns."""
    is_saved = dynamo_config.caching_precompile or functorch_config.bundled_autograd_cache
    return not is_saved and all("val" not in node.meta for node in module.graph.nodes)


def retarget(node: Node, function: Callable[..., Any]) -> None:
    """Make a node of Dynamo's graph call one of our functions, and leave the graph cacheable."""
    node.target = function
    # Our tag covers the function's source.
    node.meta.update(is_wrapped=True, user_cache_hash=function.__name__)


def replace_output(output: Node, old: Node, new: Node) -> None:
    """Inductor may have noted the outputs' strides already, and would copy `new` to have them."""
    output.replace_input_with(old, new)
    if noted := output.meta.get("original_output_strides"):
        pairs = zip(tree_leaves(output.args), noted, strict=True)
        output.meta["original_output_strides"] = [
            traced_value(new).stride() if node is new else strides for node, strides in pairs
        ]


def uses_forward_ad(module: GraphModule) -> bool:
    names = {getattr(node.target, "__name__", "") for node in all_nodes(module)}
    return "_enter_dual_level" in names or torch.autograd.forward_ad._current_level >= 0


def writes_in_place(module: GraphModule) -> bool:
    """Whether Dynamo's graph counts up the version of any tensor, as autograd would notice."""
    values = tree_leaves([traced_value(node) for node in all_nodes(module)])
    return any(torch.is_tensor(x) and not x.is_inference() and x._version for x in values)


def leave_reason(node: Node, reason: str) -> None:
    """Say why an op is left to ATen. Each op that is traced from the node gets the mark too."""
    node.meta["custom"] = {**node.meta.get("custom", {}), _REASON: reason}


def left_reason(node: Node) -> str | None:
    return node.meta.get("custom", {}).get(_REASON)


def launches_hip(patches: Mapping[str, Any]) -> bool:
    """Whether, with these options, Inductor calls our lowerings and can launch what they make."""
    with config.patch(dict(patches)):
        return can_launch_hip() and not leaves_ops_to_aten()


def make_lengths_dynamic(inputs: Sequence[Node]) -> None:
    """Have Dynamo trace the frame again, as if it had seen these inputs' last axes change.

    That costs far less than the second compile which it saves. This returns if they are dynamic
    already, or if the user has asked for static shapes.
    """
    frame = getattr(symbolic_convert.tls, "current_tx", None)
    sources = {node: source for node in inputs if (source := getattr(node, "_dynamo_source", None))}
    if frame is None or not sources:
        return
    has_changed = False
    for node, source in sources.items():
        if dynamo_config.automatic_dynamic_shapes and isinstance(traced_value(node).size(-1), int):
            seen = pgo.update_automatic_dynamic(frame, source.name, pgo.FrameStateSizeEntry())
            if isinstance(seen.size, tuple) and not seen.is_size_dynamic(-1):
                seen.size = (*seen.size[:-1], pgo.auto_dynamic)
                has_changed = True
    if has_changed:
        frame.speculation_log.clear()  # or the next trace would have to take this one's very steps
        raise TensorifyScalarRestartAnalysis  # the only restart that a backend may ask for
    if not frame.output.torch_function_mode_stack:
        _read_sizes_directly(frame.output.graphargs, set(sources.values()))


def _read_sizes_directly(arguments: Iterable[Any], plain_tensors: Set[Any]) -> None:
    """Dynamo reads each dynamic size in a wrapper that keeps it from tracing `__torch_function__`.

    For dozens of tables, those wrappers take a seventh of a call's time on the host.
    """
    for argument in arguments:
        source = argument.source
        is_size = type(source) is TensorPropertySource and source.prop is TensorProperty.SIZE
        if is_size and source.base in plain_tensors:
            argument.source = _DirectSize(source.base, source.prop, source.idx)


class _DirectSize(TensorPropertySource):
    def reconstruct(self, codegen: Any) -> None:
        codegen(self.base)
        codegen.load_method("size")
        codegen.append_output(codegen.create_load_const(self.idx))
        codegen.call_method(1)
