"""Sort a short row of floats as one row of integers, each of which holds a value and its place.

Inductor's own sort moves the two apart. For a router's 128 scores, that makes about three times as
much assembly, and takes three to five times as long to build.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch._inductor.codegen.triton import TritonKernel

from inductor_rocm.compat.inductor_fixes.scope import corrects

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_STOCK_LINE = re.compile(
    r"(?P<values>\w+), (?P<places>\w+), = triton_helpers\.sort_with_index\("
    r"(?P<x>\w+), (?P<place>\w+), (?P<length>\w+), (?P<axis>\d), stable=\w+, descending=\w+\)"
)
# The high word ranks a value: both zeros are equal, and all NaNs are equal and greatest. The low
# word has its place, which breaks ties, and its sign.
_OUR_LINES = """\
{key}_bits = {x}.to(tl.float32).to(tl.int32, bitcast=True)
{key}_size = {key}_bits & 0x7FFFFFFF
{key}_rank = tl.where({key}_bits < 0, -{key}_size, {key}_size)
{key}_rank = {direction} * tl.where({key}_size > 0x7F800000, 0x7FC00000, {key}_rank)
{key}_rank = tl.where({is_inside}, {key}_rank, 0x7FFFFFFF)
{key}_low = {place}.to(tl.int64) * 2 + ({key}_bits < 0).to(tl.int64)
{key} = tl.sort(({key}_rank.to(tl.int64) << 32) | {key}_low, {axis})
{key}_bits = tl.abs(({key} >> 32).to(tl.int32)) | ({key}.to(tl.int32) << 31)
{values} = {key}_bits.to(tl.float32, bitcast=True).to({x}.dtype)
{places} = ({key}.to(tl.int32) >> 1).to({place}.dtype)"""


@corrects(TritonKernel, "sort")
def _by_keys(
    stock: Callable[..., Any],
    kernel: Any,
    dtypes: Sequence[torch.dtype],
    values: Sequence[Any],
    stable: bool,
    descending: bool,
) -> Any:
    write = kernel.compute.writeline

    def writeline(line: Any) -> None:
        if dtypes[0] not in _FLOATS or not (call := _STOCK_LINE.fullmatch(str(line))):
            write(line)
            return
        is_inside = "True" if call["length"] == "None" else f"{call['place']} < {call['length']}"
        names = {"key": f"{call['values']}_key", "is_inside": is_inside, **call.groupdict()}
        for each in _OUR_LINES.format(direction=-1 if descending else 1, **names).splitlines():
            write(each)

    with mock.patch.object(kernel.compute, "writeline", writeline):
        return stock(kernel, dtypes, values, stable, descending)
