"""Make a graph of `torch.export` look to our passes as one of Dynamo's does."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph

from inductor_rocm.compat.settings import is_packaging

_LITERALS = ("_tensor_constant", "lifted_tensor")  # the names of tensors that the code spells out


@contextlib.contextmanager
def state_as_parameters(graph: Graph) -> Iterator[None]:
    """Keep a pass from taking a buffer for a constant, and building its values into a kernel.

    AOTInductor's graph has the model's state as attributes, which a package's user may replace.
    """
    with contextlib.ExitStack() as stack:
        for node in graph.find_nodes(op="get_attr") if is_packaging() else ():
            path, _, name = str(node.target).rpartition(".")
            assert graph.owning_module is not None
            owner = graph.owning_module.get_submodule(path)
            value = getattr(owner, name)
            if type(value) is torch.Tensor and not name.startswith(_LITERALS):
                with unset_fake_temporarily():
                    frozen = torch.nn.Parameter(value, requires_grad=False)
                stack.enter_context(mock.patch.dict(vars(owner), {name: frozen}))
        yield
