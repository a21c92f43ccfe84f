"""The types that the fuser knows."""

from __future__ import annotations

import torch

from inductor_rocm.codegen.fuser.ir import Unsupported

# Each one's name in C++, and in a kernel's parameters.
_NAMES = {
    torch.bool: ("bool", "i1"),
    torch.int8: ("int8_t", "i8"),
    torch.int16: ("int16_t", "i16"),
    torch.int32: ("int", "i32"),
    torch.int64: ("int64_t", "i64"),
    torch.uint8: ("uint8_t", "u8"),
    torch.uint16: ("uint16_t", "u16"),
    torch.uint32: ("uint32_t", "u32"),
    torch.uint64: ("uint64_t", "u64"),
    torch.float16: ("half", "fp16"),
    torch.bfloat16: ("bfloat16", "bf16"),
    torch.float32: ("float", "fp32"),
    torch.float64: ("double", "fp64"),
}


def cpp_type(dtype: torch.dtype) -> str:
    return _NAMES[dtype][0]


def parameter_type(dtype: torch.dtype) -> str:
    return _NAMES[dtype][1]


def compute_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which a tensor's elements are held between ops."""
    if dtype not in _NAMES:
        raise Unsupported(f"the fuser has no type for {dtype}")
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def common_type(*dtypes: torch.dtype) -> torch.dtype:
    """Operands rarely differ: Inductor promotes tensors itself, but not its own constants."""
    return max(dtypes, key=lambda d: (d.is_floating_point, d is not torch.bool, d.itemsize))
