"""With `coordinate_descent_tuning`, Inductor turns a matmul of one row into a product and a sum.

torchao sets that option for the whole process. The matmul would then never reach our kernels.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.decomposition import decompositions, fast_random_decomps

from inductor_rocm.compat.inductor_fixes.scope import corrected

aten = torch.ops.aten


def install() -> None:
    for table in (fast_random_decomps(), decompositions):  # the first is a copy
        for op in [
            op for op in table if getattr(op, "overloadpacket", None) in (aten.mm, aten.bmm)
        ]:
            table[op] = corrected(table[op], _as_without_the_option)


def _as_without_the_option(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with config.patch(coordinate_descent_tuning=False):
        return stock(*args, **kwargs)
