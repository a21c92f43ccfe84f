"""Cheaper functions for kernels whose results have 16 bits, which would wait for arithmetic."""

from __future__ import annotations

import torch

from inductor_rocm.codegen.fuser.ir import Op, Program, Value
from inductor_rocm.codegen.fuser.ops import is_softmax_term


def with_shortcuts(program: Program) -> Program:
    def shortcut(value: Value) -> Value | None:
        if value.dtype is not torch.float32:
            return None
        if is_softmax_term(value):
            return program.graph.make(Op.CALL, value.dtype, *value.args, detail="quick_exp")
        if value.op is Op.INFIX and value.detail == "+":
            for erf, one in (value.args, value.args[::-1]):
                is_erf = erf.op is Op.CALL and erf.detail == "erf"
                if is_erf and one.is_constant and one.detail == 1:
                    return program.graph.make(Op.CALL, erf.dtype, *erf.args, detail="one_plus_erf")
        return None

    results = {store.buffer.dtype for store in program.stores}
    return program.rewritten(shortcut) if results <= {torch.float16, torch.bfloat16} else program
