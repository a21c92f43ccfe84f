"""Run a test again without the kind of check that it is known to fail, so that the rest count."""

import contextlib
import copy
import functools
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from inductor_rocm.switch import routing
from inductor_rocm.testing.accuracy import accuracy
from upstream.differences import KNOWN, Kind

_ASSERTIONS = "Equal ExpectedInline False Greater GreaterEqual In Less LessEqual NotIn Regex True"

_checks = []  # against float64, in the test that is running


def finding():
    worst = max(_checks, key=lambda each: each.error / (each.allowed or 1), default=None)
    return f"against float64, {worst}" if worst else ""


@contextlib.contextmanager
def towards(test, module):
    """Either its checks of the generated code are passed over, or its comparisons of tensors."""
    _checks.clear()
    with contextlib.ExitStack() as stack:
        if test is not None:
            is_rounding = KNOWN[test].kind is Kind.ROUNDS
            for name in (f"assert{word}" for word in _ASSERTIONS.split()):
                check = _unless(getattr(module.TestCase, name), has_tensors=is_rounding)
                stack.enter_context(mock.patch.object(module.TestCase, name, check))
            if is_rounding:
                judged = _judged(routing.compile_with)
                stack.enter_context(mock.patch.object(routing, "compile_with", judged))
            else:
                stack.enter_context(mock.patch.object(module, "FileCheck", mock.MagicMock()))
        yield


def _unless(assertion, has_tensors):
    def check(self, *args, **kwargs):
        if any(map(torch.is_tensor, tree_leaves(args))) != has_tensors:
            assertion(self, *args, **kwargs)

    return check


def _judged(compile_graph):
    """Each call of a graph is held to float64, as our own tests hold it on a GPU."""

    def compile_and_judge(options, module, inputs, **rest):
        eager = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
        return functools.partial(_judge, compile_graph(options, module, inputs, **rest), eager)

    return compile_and_judge


class _InFloat64(TorchDispatchMode):
    """Operands are widened where they are computed with, so a view sees the bits it was given."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        def widened(tensor):
            return tensor.double() if tensor.is_floating_point() else tensor

        if not op.is_view and not op._schema.is_mutable:
            args = tree_map_only(torch.Tensor, widened, args)
        return op(*args, **kwargs or {})


def _judge(compiled, eager, *inputs):
    expected = eager(*tree_map_only(torch.Tensor, torch.clone, inputs))
    copies = tree_map_only(torch.Tensor, torch.clone, inputs)
    with _InFloat64():
        exact = eager(*copies)
    results = compiled(*inputs)
    for ours, *references in zip(*map(tree_leaves, (results, expected, exact)), strict=True):
        if not ours.is_floating_point():
            assert torch.equal(ours, references[0])
            continue
        check = accuracy(ours, *references)
        assert check.ok, f"against float64, {check}"
        _checks.append(check)
    return results
