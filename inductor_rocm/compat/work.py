"""Count the arithmetic of eager code, and the bytes that it reads of given tensors."""

from __future__ import annotations

import contextlib
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from inductor_rocm.errors import CannotExplain

aten = torch.ops.aten

_GATHERS = (aten.embedding, aten.index, aten.index_select, aten.gather)
_MOST_OPS = 30_000  # besides views. A layer has about a hundred.


@dataclass
class Work:
    ops: int = 0
    flops: int = 0  # of matmuls and convolutions
    attention_flops: int = 0  # as if each query saw every key
    read: Counter[torch.UntypedStorage] = field(default_factory=Counter)

    def bytes_read(self, tensor: torch.Tensor) -> int:
        """However often it is used, it need be read only once."""
        storage = tensor.untyped_storage()
        return min(self.read[storage], storage.nbytes())


@contextlib.contextmanager
def counting(watched: Iterable[torch.Tensor]) -> Iterator[Work]:
    """The code takes the branches that it would if it were compiled, and may fail quietly."""
    work = Work(read=Counter({each.untyped_storage(): 0 for each in watched}))
    with (
        mock.patch.object(torch.compiler, "_is_compiling_flag", True),
        mock.patch.object(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True),
        _Attention(work),
        _Ops(work),
    ):
        yield work


class _Attention(TorchFunctionMode):
    """Which ops the call turns into depends on the device, so it is counted as a whole."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work = work

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        work, before = self._work, self._work.flops
        result = func(*args, **(kwargs or {}))
        if func is F.scaled_dot_product_attention:
            key = args[1] if len(args) > 1 else kwargs["key"]
            pairs = result.shape[:-1].numel() * key.size(-2)
            work.flops = before
            work.attention_flops += 2 * pairs * (key.size(-1) + result.size(-1))
        return result


class _Ops(TorchDispatchMode):
    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work = work

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.is_view or func.namespace == "prim":
            return result
        self._work.ops += 1
        if self._work.ops > _MOST_OPS:
            raise CannotExplain(
                f"one call of this model is over {_MOST_OPS:,} ops, as when it loops over its "
                "tokens in Python, and would take hours to compile. Give fewer --tokens."
            )
        sizes = {id(x): x.nbytes for x in tree_leaves([args, kwargs]) if torch.is_tensor(x)}
        if func.overloadpacket in _GATHERS:
            sizes[id(args[0])] = result.nbytes
        elif func._schema.is_mutable:  # such as a store into a KV cache
            sizes[id(args[0])] = 0
        elif "grouped_mm" in func.__name__ and (args[0].dim(), args[1].dim()) == (2, 3):
            rows, experts = len(args[0]), len(args[1])
            self._work.flops += 2 * result.numel() * args[0].size(-1)
            sizes[id(args[1])] = args[1].nbytes * min(rows, experts) // experts
        elif formula := flop_registry.get(func.overloadpacket):
            self._work.flops += formula(*args, **(kwargs or {}), out_val=result)
        for tensor in filter(torch.is_tensor, tree_leaves([args, kwargs])):
            if (storage := tensor.untyped_storage()) in self._work.read:
                self._work.read[storage] += sizes[id(tensor)]
        return result
