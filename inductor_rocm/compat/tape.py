"""Note which of ATen's ops made each tensor, while AOTAutograd runs Dynamo's graph.

The tape sees a model's meaning below its spelling: `einsum`, `@` and autocast have become `bmm`,
views and casts. Its reader stands above autograd, so what it puts in a result's place is
differentiated like the model's own code. The ops that it made needless are dropped as dead.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch._C import _TorchDispatchModeKey
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Interpreter, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
    _pop_mode_temporarily,
    is_traceable_wrapper_subclass,
)
from torch.utils._pytree import tree_leaves, tree_map_only

from inductor_rocm.compat.graphs import traced_value
from inductor_rocm.compat.hooks import holding

_SCATTERS = {"slice": "slice_scatter", "select": "select_scatter", "alias": "copy"}
# Parts of the names of a graph's nodes: of those that call attention, and of matrix products.
_CALLS = ("attention", "encoder_layer", "without_weights")
_PRODUCTS = ("mm", "matmul", "einsum", "tensordot")
_TAKE_A_MODEL = ("expand_as", "view_as", "reshape_as", "type_as", "to")  # for a size or a dtype
_READ_NO_ELEMENT = ("size", "stride", "numel", "dim", "sym_size", "_assert_tensor_metadata")
_order = itertools.count()


class Call(NamedTuple):
    """An op of ATen's. An in-place one goes by its functional name, and tensors are `Value`s."""

    name: str
    args: tuple[Any, ...]  # all of the schema's, in its order, with defaults filled in
    keywords: dict[str, Any]  # those that can only be given by name
    has_autograd: bool

    @property
    def inputs(self) -> list[Value]:
        """Those whose elements it reads."""
        args = self.args[1:] if _is_factory(self.name) else self.args
        return [each for each in tree_leaves(args) if isinstance(each, Value)]


@dataclass(eq=False)
class Value:
    """What a tensor held from one write to the next."""

    tensor: torch.Tensor
    call: Call | None = None  # that made it, as its first result
    order: int = field(default_factory=lambda: next(_order))

    def __post_init__(self) -> None:
        self.shape, self.dtype = tuple(self.tensor.shape), self.tensor.dtype
        self.requires_grad = self.tensor.requires_grad
        self.trace, self.writes = _trace(), _writes(self.tensor)
        self.is_replaced = False

    @property
    def is_current(self) -> bool:
        """Whether `tensor` still holds it."""
        return not self.is_replaced and self.writes == _writes(self.tensor)

    @property
    def passes_gradients_on(self) -> bool:
        """Whether autograd follows its call. It does not after `detach`, or under `no_grad`.

        If gradients are switched off now, none will come this way, and the answer is yes.
        """
        assert self.call is not None
        if not (self.dtype.is_floating_point and torch.is_grad_enabled()):
            return True
        is_asked = any(each.requires_grad for each in self.call.inputs)
        return self.requires_grad == is_asked and (self.call.has_autograd or not is_asked)

    def constant(self) -> Any:
        """The number in a tensor of one element that `torch.tensor` made, or else None."""
        tensor = self.tensor.constant if isinstance(self.tensor, FakeTensor) else self.tensor
        if tensor is None or is_fake(tensor) or tensor.numel() != 1:
            return None
        with _disable_current_modes():
            return tensor.item()


# Given a node and its result, return the result to use.
Reader = Callable[[Node, torch.Tensor], torch.Tensor]


class Tape:
    """Serves one of Dynamo's graphs, through each time that AOTAutograd runs it."""

    def __init__(self) -> None:
        self._values: dict[int, Value] = {}
        self._results: dict[Node, list[torch.Tensor]] = {}

    def value(self, tensor: torch.Tensor) -> Value:
        """What it holds now. Of one from outside a branch's or a loop's body, nothing is known."""
        known = self._values.get(id(tensor))
        if known is None or not known.is_current or known.trace != _trace():
            known = self._values[id(tensor)] = Value(tensor)
        known.requires_grad = tensor.requires_grad  # autograd sets it once the op has returned
        return known

    def other_users(self, values: Iterable[Value], last: Node) -> dict[Value, list[Node]]:
        """The nodes that need each of these values, but for their own and for the node `last`."""
        by_tensor = {id(value.tensor): value for value in values}
        made = [
            (node, by_tensor[id(tensor)])
            for node, results in self._results.items()
            for tensor in results
            if id(tensor) in by_tensor and node is not last
        ]
        found: dict[Value, list[Node]] = {}
        own = {last, *(node for node, _ in made)}
        for node, value in made:
            if users := [user for user in node.users if user not in own and _needs(user, node)]:
                found[value] = found.get(value, []) + users
        return found

    def record(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        if not isinstance(op, OpOverload) or op.namespace != "aten":
            return op(*args, **kwargs)
        schema = op._schema.arguments
        given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
        given = tree_map_only(torch.Tensor, self.value, given)
        call = Call(
            op.overloadpacket.__name__.removesuffix("_"),
            tuple(given.get(a.name, a.default_value) for a in schema if not a.kwarg_only),
            {a.name: given.get(a.name, a.default_value) for a in schema if a.kwarg_only},
            torch.is_grad_enabled(),
        )
        written = [each.name for each in schema if each.is_write]
        is_in_place = written == ["self"] and isinstance(call.args[0], Value)
        changed = self._keep(call.args[0]) if is_in_place else []
        result = op(*args, **kwargs)
        if changed and torch.Tag.inplace_view not in op.tags:
            self._note_write(changed, call)
        elif not written and torch.is_tensor(first := next(iter(tree_leaves(result)), None)):
            self._values[id(first)] = Value(first, call)
        return result

    def _keep(self, value: Value) -> list[tuple[torch.Tensor, Value]]:
        """Copy what is about to be written, and what it is a slice of. Unused copies are dead."""
        values = [value]
        while (call := values[-1].call) and call.name in _SCATTERS and call.args[0].is_current:
            values.append(call.args[0])
        changed = [(each.tensor, each) for each in values]
        for each in values:
            self._values.pop(id(each.tensor), None)
            each.is_replaced = each.requires_grad
            if not each.is_replaced:
                each.tensor = each.tensor.clone()
                each.writes = _writes(each.tensor)
        return changed

    def _note_write(self, changed: list[tuple[torch.Tensor, Value]], call: Call) -> None:
        part = self._values[id(changed[0][0])] = Value(changed[0][0], call)
        for (_, view), (tensor, whole) in itertools.pairwise(changed):
            assert view.call is not None
            args = whole, part, *view.call.args[1:]
            scatter = Call(_SCATTERS[view.call.name], args, {}, call.has_autograd)
            part = self._values[id(tensor)] = Value(tensor, scatter)

    def run(self, node: Node, run: Callable[[], Any], readers: Iterable[Reader]) -> Any:
        with _Mode(self):
            result = run()
        self._results[node] = [*filter(torch.is_tensor, tree_leaves(result))]
        for reader in readers if torch.is_tensor(result) else ():
            result = reader(node, result)
        return result


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_whole = torch.is_inference_mode_enabled() and isinstance(func, OpOverload)
        if is_whole and func._can_decompose():  # elsewhere, autograd has taken it apart
            with self:
                return func.decompose(*args, **kwargs)
        return self._tape.record(func, args, kwargs)


_recording: ContextVar[tuple[Tape, list[Reader]] | None] = ContextVar("tape", default=None)


def current() -> Tape:
    """The one that is recording for another reader, or else a new one."""
    return active[0] if (active := _recording.get()) else Tape()


@contextlib.contextmanager
def recording(tape: Tape, reader: Reader) -> Iterator[None]:
    """Record the nodes of Dynamo's graph as they run, and show `reader` each result."""
    _install()
    active = _recording.get()
    with holding(
        _recording, (tape, [*(active[1] if active and active[0] is tape else ()), reader])
    ):
        yield


def paused() -> contextlib.AbstractContextManager[object]:
    """For the code that stands in for an op which is being recorded."""
    is_on = isinstance(_get_current_dispatch_mode(), _Mode)
    return _pop_mode_temporarily() if is_on else contextlib.nullcontext()


@functools.cache
def _install() -> None:
    stock = Interpreter.run_node

    @functools.wraps(stock)
    def run_node(interpreter: Interpreter, node: Node) -> Any:
        active = _recording.get()
        if active is None or not _is_recorded(node):
            return stock(interpreter, node)
        return active[0].run(node, functools.partial(stock, interpreter, node), active[1])

    Interpreter.run_node = run_node  # type: ignore[method-assign, assignment]


def _is_recorded(node: Node) -> bool:
    if node.op not in ("call_function", "call_method"):
        return False
    # A graph of `torch.export` has no such mark, and nor has one that Inductor is lowering.
    if "example_value" not in node.meta and _trace()[1] is None:
        return False
    values = tree_leaves([traced_value(each) for each in (node, *node.all_input_nodes)])
    tensors = [*filter(torch.is_tensor, values)]
    if not tensors or isinstance(node.target, HigherOrderOperator):
        return False
    return not any(is_traceable_wrapper_subclass(x) or x.layout != torch.strided for x in tensors)


def name_of(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target)).partition(".")[0]


def _is_factory(name: str) -> bool:
    """Whether an op takes only a size, a dtype or a device from its first tensor."""
    return name.startswith("new_") or name.endswith("_like")


def _needs(user: Node, node: Node) -> bool:
    """Whether `user` may do more with a tensor than ask for its size, or compute in vain."""
    name, others = name_of(user), tree_leaves((user.args[1:], user.kwargs))
    is_first = bool(user.args) and user.args[0] is node
    if name in _READ_NO_ELEMENT or (name in _TAKE_A_MODEL and not is_first):
        return False
    if _is_factory(name) and not any(each is node for each in others):
        return False
    is_pure = user.target in (operator.getitem, getattr) or name in ("view", "reshape", "to")
    return not is_pure or any(_needs(each, user) for each in user.users)


def _trace() -> tuple[object, ...]:
    """The modes that trace and functionalise now. A branch's body has its own."""
    keys = _TorchDispatchModeKey.PROXY, _TorchDispatchModeKey.FUNCTIONAL
    return tuple(map(torch._C._get_dispatch_mode, keys))


def _writes(tensor: torch.Tensor) -> object:
    """Something that changes with each write to the tensor's memory, by any of its views."""
    if isinstance(tensor, FunctionalTensor):
        return torch._functionalize_mutation_counter(tensor.elem)
    return object() if tensor.is_inference() else tensor._version


def may_record(nodes: Iterable[Node]) -> bool:
    """Whether a graph asks for no gradient of a value in its midst, which a reader might drop."""
    return not {*map(name_of, nodes)} & {"register_hook", "retain_grad", "grad"}


def may_have_attention(nodes: Iterable[Node]) -> bool:
    names = {*map(name_of, nodes)}
    has_call = any(word in name for name in names for word in _CALLS)
    has_softmax = bool(names & {"exp", "exp_"}) or any("softmax" in name for name in names)
    return has_call or (has_softmax and any(word in name for name in names for word in _PRODUCTS))


def symbols(number: Any) -> set[Any]:
    """Those of the dynamic sizes that a number depends on."""
    is_dynamic = isinstance(number, torch.SymInt | torch.SymFloat)
    return {x for x in number.node.expr.free_symbols if x.is_integer} if is_dynamic else set()


def fixed_float(number: Any, sizes: Iterable[Any] = ()) -> float | None:
    """Its value, under a guard. None if it depends on data, or on other sizes than these."""
    if not isinstance(number, torch.SymInt | torch.SymFloat):
        return float(number)
    is_free = symbols(number).difference(*map(symbols, sizes))
    return None if is_free or has_free_unbacked_symbols(number) else float(number)
