"""What a pass needs that sees the forward and the backward graph together, before they are cut."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo import config as dynamo_config
from torch._guards import CompileContext, detect_fake_mode
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_mutation
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.pattern_matcher import is_mutation_op
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import (
    free_symbols,
    has_free_unbacked_symbols,
    statically_known_true,
)
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils.checkpoint import CheckpointPolicy

from inductor_rocm.compat import exported

_OPTION = "joint_custom_pre_pass"


class Circumstances(NamedTuple):
    """What a pass may ask about a compile, and Inductor's cache keys would leave out."""

    may_recompile: bool  # Dynamo gives up on a function that it has compiled too often
    marked: tuple[tuple[int, ...], ...]  # each input's axes that the user marked as dynamic
    can_save_inputs: bool  # autograd saves no tensor that was made under `inference_mode`

    @classmethod
    def of(cls, inputs: Sequence[Any]) -> Circumstances:
        compile_id = CompileContext.current_compile_id()
        earlier = (compile_id and compile_id.frame_compile_id) or 0
        return cls(
            earlier < dynamo_config.recompile_limit // 2,
            tuple(tuple(sorted(getattr(each, "_dynamo_dynamic_indices", ()))) for each in inputs),
            not any(torch.is_tensor(each) and each.is_inference() for each in inputs),
        )


def running(
    ours: Callable[[Graph], None], key: Sequence[object], options: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the option that has Inductor run our pass, after any that the user gave it."""
    theirs = options.get(_OPTION, getattr(config, _OPTION))
    return {_OPTION: _Passes([each for each in tree_leaves(theirs) if each], ours, tuple(key))}


class _Passes(CustomGraphPass):
    def __init__(self, theirs: Sequence[Any], ours: Callable[[Graph], None], key: object) -> None:
        self._theirs, self._ours, self._key = theirs, ours, key

    def __call__(self, graph: Graph) -> None:
        for each in self._theirs:
            each(graph)
        with exported.state_as_parameters(graph):
            self._ours(graph)

    def uuid(self) -> Any:
        """Our cache tag covers our pass. One of theirs that has no id turns the cache off."""
        ids = [isinstance(each, CustomGraphPass) and each.uuid() for each in self._theirs]
        return ("inductor_rocm", self._key, *ids) if all(ids) else None

    def __deepcopy__(self, memo: object) -> _Passes:
        return self


works_in_place = is_mutation_op


def is_forward(node: Node) -> bool:
    """A node that a pass has added may be known as neither."""
    return "forward" in node.meta.get("partitioner_tag", "")


def is_backward(node: Node) -> bool:
    return "backward" in node.meta.get("partitioner_tag", "")


def is_given_gradient(node: Node) -> bool:
    return node.op == "placeholder" and "tangents" in str(node.target)


def reads_a_size(node: Node) -> bool:
    """Whether it is the first to have a size or an offset that depends on data."""
    return bool(node.meta.get("unbacked_bindings"))


def is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or node.target is operator.getitem


def before_views(node: Node) -> Node:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def is_written(node: Node) -> bool:
    """Whether the graph changes this tensor in place, by any of its views.

    The joint graph changes only its inputs, with a copy after their last use.
    """
    aliases = [before_views(node)]
    for alias in aliases:  # the list grows
        aliases += filter(is_view, alias.users)
    return any(_writes(user, alias) for alias in aliases for user in alias.users)


def _writes(user: Node, tensor: Node) -> bool:
    if user.target is torch.ops.aten.copy_.default:
        return user.args[0] is tensor
    return works_in_place(user) or user.target is triton_kernel_wrapper_mutation


def is_symbol(value: object) -> bool:
    is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return is_symbolic and bool(free_symbols(value))


def example(size: int | torch.SymInt) -> int:
    """The value that a size had when the graph was traced, or 0 if it depends on data."""
    if isinstance(size, int):
        return size
    return 0 if has_free_unbacked_symbols(size) else int(size.node.hint)  # type: ignore[arg-type]


def may_fix(symbols: Sequence[Any], circumstances: Circumstances) -> bool:
    """Whether sizes may be fixed at their present values, so that a change compiles again.

    Not if the user has marked one as dynamic, or if Dynamo would soon give up on the function.
    """
    if not symbols:
        return True
    are_sizes = all(isinstance(each, torch.SymInt) and example(each) for each in symbols)
    if not (are_sizes and circumstances.may_recompile):
        return False
    marked = {
        symbol
        for fake in symbols[0].node.shape_env.tracked_fakes or ()
        for size, constraint in zip(
            getattr(fake.fake, "shape", ()),
            getattr(fake.symbolic_context, "constraint_sizes", None) or (),
            strict=False,
        )
        if constraint and not constraint.warn_only
        for symbol in free_symbols(size)
    }
    return not marked & set(free_symbols(symbols))


def fix(symbols: Sequence[torch.SymInt]) -> None:
    for size in symbols:
        int(size)  # which adds the guard


def never_save(node: Node) -> None:
    """Have the backward pass compute a node again."""
    node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)
    node.meta.setdefault("ac_graph_id", 0)


def never_recompute(node: Node) -> None:
    """If the backward pass reads a node, have it saved, unless a checkpoint says otherwise."""
    node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def call(before: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    """Add an op in front of a node, on the same side of the cut and in the same stream."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    traced_args, traced_kwargs = torch.fx.map_arg((args, kwargs), lambda each: each.meta["val"])
    with _fake_mode(before):
        value = op(*traced_args, **traced_kwargs)
    kept = {key: each for key, each in before.meta.items() if key not in _OF_THE_VALUE}
    node.meta = kept | {"val": value}
    return node


_OF_THE_VALUE = ("tensor_meta", "unbacked_bindings", "eager_input_vals")


def _add_constant(before: Node, value: torch.Tensor) -> Node:
    module = before.graph.owning_module
    assert module is not None
    name = next(n for i in itertools.count() if not hasattr(module, n := f"_weight_table{i}"))
    module.register_buffer(name, value)
    with before.graph.inserting_before(before):
        node = before.graph.get_attr(name)
    node.meta["val"] = _fake_mode(before).from_tensor(value, static_shapes=True)
    return node


def inline(before: Node, function: Callable[..., torch.Tensor], *given: Any, **named: Any) -> Node:
    """Add the ops that `function` runs, and return its result. It gets a tensor for each node."""
    operands = [*dict.fromkeys(x for x in tree_leaves((given, named)) if isinstance(x, Node))]

    def on_values(*values: Any) -> torch.Tensor:
        value_of = dict(zip(operands, values, strict=True)).__getitem__
        arguments, keywords = torch.fx.map_arg((given, named), value_of)
        return function(*arguments, **keywords)

    with _fake_mode(before), torch.no_grad(), torch._C._DisableAutocast():
        traced = make_fx(on_values, select_decomp_table())(*(x.meta["val"] for x in operands))
    nodes = dict(zip(traced.graph.find_nodes(op="placeholder"), operands, strict=True))
    for node in traced.graph.nodes:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), nodes.__getitem__)
        if node.op == "get_attr":
            nodes[node] = _add_constant(before, getattr(traced, node.target))
        elif node.op == "call_function":
            nodes[node] = call(before, node.target, *args, **kwargs)
    return args[0]


def is_contiguous(tensor: torch.Tensor) -> bool:
    """Whether a traced tensor is known to be. Asking adds no guard."""
    return all(
        statically_known_true(size == 1)
        or statically_known_true(stride == math.prod(tensor.shape[axis + 1 :]))
        for axis, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True))
    )


def laid_out_as(old: Node, new: Node, is_turned: bool) -> Node:
    """Give the elements of `new` the shape and the strides of `old`, or of its transpose."""

    layout = [*old.meta["val"].shape], [*old.meta["val"].stride()]

    def lay_out(value: torch.Tensor, *given: Any) -> torch.Tensor:
        known = {each.node.expr: each for x in (*given, value) for each in _symbolic_sizes(x)}
        shape, strides = ([_computed_from(known, x) for x in sizes] for sizes in layout)
        value = value.view(*shape[:-2], *shape[:-3:-1]).mT if is_turned else value.view(shape)
        axes = zip(shape, strides, value.stride(), strict=True)
        if all(statically_known_true((n == 1) | (one == other)) for n, one, other in axes):
            return value
        return torch.ops.aten.copy(value.new_empty_strided(shape, strides), value)

    return inline(old, lay_out, new, *_inputs_with(old.graph, free_symbols(layout), but=new))


def _computed_from(known: dict[Any, torch.SymInt], size: int | torch.SymInt) -> Any:
    """A tracer can use only the sizes of its inputs, and what it sees computed from them."""
    if not is_symbol(size):
        return int(size)
    expression = size.node.expr  # type: ignore[union-attr]
    if expression in known:
        return known[expression]
    return sympy_interp(PythonReferenceAnalysis, known, expression)


def _symbolic_sizes(value: Any) -> list[torch.SymInt]:
    sizes = value.shape if torch.is_tensor(value) else [value]
    return [each for each in sizes if isinstance(each, torch.SymInt)]


def _inputs_with(graph: Graph, symbols: Iterable[Any], but: Node) -> Iterator[Node]:
    """The inputs that have these symbols as sizes, except for those that `but` has."""

    def sizes_of(node: Node) -> set[Any]:
        return {each.node.expr for each in _symbolic_sizes(node.meta.get("val"))}

    missing = set(symbols) - sizes_of(but)
    for node in graph.find_nodes(op="placeholder") if missing else ():
        if found := missing & sizes_of(node):
            missing -= found
            yield node


def traced(
    function: Callable[..., torch.Tensor], inputs: Sequence[tuple[Sequence[int], torch.dtype]]
) -> Graph:
    """The ops that a pass would see of `function`, for inputs of these sizes and dtypes."""
    with FakeTensorMode():
        tensors = [torch.empty(size, dtype=dtype, device="cpu") for size, dtype in inputs]
        return make_fx(function, select_decomp_table())(*tensors).graph


def _fake_mode(node: Node) -> Any:
    return detect_fake_mode(tree_leaves(node.meta["val"]))
