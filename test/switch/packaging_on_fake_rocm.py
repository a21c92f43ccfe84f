"""Take AOTInductor as far as it goes without a card: to the kernels that it would build in.

It prints, as JSON, what each model's package would hold.
"""

import contextlib
import functools
import json
import re
import warnings
from unittest import mock

import fake_rocm
import torch
import torch.nn.functional as F

import inductor_rocm


class Generated(BaseException):
    """Inductor would now launch each kernel once, and then call the C++ compiler."""


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def layer(x, weight, k, v):
    q = F.linear(x, weight).unflatten(-1, (4, -1)).transpose(1, 2)
    k, v = (each[:, :, None].expand(-1, -1, 2, -1, -1).reshape(q.shape) for each in (k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def packed(x, codes, scales):
    values = torch.stack([codes & 15, codes >> 4], -1).view(*scales.shape[:2], -1)
    return F.linear(x, (values.to(x.dtype) * scales).flatten(1))


def wide_heads(q):
    return F.scaled_dot_product_attention(q, q, q)


def needs_python(a):
    return a @ a + torch.linspace(0, 9, 64, dtype=torch.int64, device=a.device)


def package(function, *tensors):
    from torch._inductor import compile_fx
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen
    from torch._inductor.output_code import CompiledAOTI
    from torch._inductor.virtualized import V
    from torch._subclasses import FakeTensorMode

    found = {}

    def stop(wrapper):
        definitions = wrapper.kernel_autotune_defs.getvalue()
        found["templates"] = re.findall(r"'TEMPLATE': \"'(\w+)'\"", definitions)
        found["is_ours"] = "inductor_rocm" in definitions
        ops = (getattr(each.node, "op_overload", None) for each in V.graph.scheduler.nodes)
        found["calls"] = [str(op) for op in ops if op]
        found["generated"] = re.findall(
            r"^(triton_(?:poi|per|red)\w+) = ", definitions, re.MULTILINE
        )
        raise Generated

    def lower(*args, **kwargs):
        with contextlib.suppress(Generated):
            compile_fx.compile_fx_inner(*args, **kwargs)
        return mock.Mock(spec=CompiledAOTI, filename=[], _fx_graph_cache_key=None)

    with FakeTensorMode():
        inputs = [torch.empty(size, dtype=dtype, device="cuda:0") for size, dtype in tensors]
    program = torch.export.export(Function(function), tuple(inputs))
    without_cpp = functools.partial(compile_fx.compile_fx_aot, inner_compile=lower)
    with (
        inductor_rocm.enable(tune="off"),
        mock.patch.object(PythonWrapperCodegen, "generate_and_run_autotune_block", stop),
        mock.patch.object(compile_fx, "compile_fx_aot", without_cpp),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        as_with_a_card = {
            "triton.autotune_at_compile_time": True,
            "joint_graph_constant_folding": False,
        }
        torch._inductor.aot_compile(program.module(), tuple(inputs), options=as_with_a_card)
    ours = (each for each in caught if each.category.__module__ == "inductor_rocm.errors")
    return found | {"warnings": [f"{each.category.__name__}: {each.message}" for each in ours]}


def main():
    fake_rocm.pretend()
    torch.cuda.synchronize = lambda *_: None
    half, byte = torch.half, torch.uint8
    x, weight, key = ((1, 64, 128), half), ((128, 128), half), ((1, 2, 64, 32), half)
    results = {
        "layer": package(layer, x, weight, key, key),
        "packed": package(packed, ((1, 256), half), ((64, 128), byte), ((64, 2, 1), half)),
        "wide heads": package(wide_heads, ((1, 1, 16, 576), half)),
        "needs python": package(needs_python, ((64, 64), half)),
    }
    print(json.dumps(results))


if __name__ == "__main__":
    main()
