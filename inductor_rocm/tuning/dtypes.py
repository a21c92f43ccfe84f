"""The types that a kernel's tensors are stored in."""

from __future__ import annotations

from typing import NamedTuple

import torch


class Storage(NamedTuple):
    torch: torch.dtype
    triton: str
    fp8_family: str = ""  # the same bits are other numbers in the other family


# The names appear in the tuning cache's keys.
STORAGE = {
    "fp16": Storage(torch.float16, "fp16"),
    "bf16": Storage(torch.bfloat16, "bf16"),
    "fp32": Storage(torch.float32, "fp32"),
    "int8": Storage(torch.int8, "i8"),
    "uint8": Storage(torch.uint8, "u8"),
    "int16": Storage(torch.int16, "i16"),
    "uint16": Storage(torch.uint16, "u16"),
    "uint32": Storage(torch.uint32, "u32"),
    "int32": Storage(torch.int32, "i32"),
    "int64": Storage(torch.int64, "i64"),
    "bool": Storage(torch.bool, "u1"),
    "e4m3": Storage(torch.float8_e4m3fn, "fp8e4nv", "ocp"),
    "e5m2": Storage(torch.float8_e5m2, "fp8e5", "ocp"),
    "e4m3fnuz": Storage(torch.float8_e4m3fnuz, "fp8e4b8", "fnuz"),
    "e5m2fnuz": Storage(torch.float8_e5m2fnuz, "fp8e5b16", "fnuz"),
}
NAMES = {storage.torch: name for name, storage in STORAGE.items()}
FLOATS = ("fp16", "bf16", "fp32")
