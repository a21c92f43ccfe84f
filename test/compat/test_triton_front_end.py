"""The corrections on kernels of a few lines, each built for an AMD chip and emulated."""

import json
import pickle
import textwrap
import time
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import triton
from harness import ROOT, python

from inductor_rocm import emulator
from inductor_rocm.compat import generated_kernels, triton_build
from inductor_rocm.compat.triton_fixes import decorators, front_end, wide_offsets
from inductor_rocm.compat.triton_fixes.base import Origin
from inductor_rocm.heuristics.chips import CHIPS
from inductor_rocm.runtime.emulated_kernels import kernel_arguments, parse

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FNUZ = torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
NAMES = dict(zip((E4M3, E5M2, *FNUZ), ("fp8e4nv", "fp8e5", "fp8e4b8", "fp8e5b16"), strict=True))
NAMES |= {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
NAMES |= {torch.int8: "i8", torch.int32: "i32", torch.int64: "i64"}

WIDEN = "i = tl.arange(0, 256)\ntl.store(out + i, tl.load(x + i))"
PRODUCT = """
rows, columns, depth = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :], tl.arange(0, {k})
left, right = tl.load(a + rows * {k} + depth[None, :]), tl.load(b + depth[:, None] * 32 + columns)
tl.store(out + rows * 32 + columns, tl.dot(left, right), (rows < {m}) & (columns < {n}))
"""


def source(body, names):
    head = f"import triton\nimport triton.language as tl\n@triton.jit\ndef kernel({names}):\n"
    return head + textwrap.indent(body.strip(), "    ") + "\n"


def build(arch, body, **tensors):
    signature = {name: f"*{NAMES[tensor.dtype]}" for name, tensor in tensors.items()}
    text, wave = source(body, ", ".join(tensors)), CHIPS[arch].wave_size
    spec = triton_build.TritonSpec(text, signature, [], [], {"num_warps": 1}, "hip", arch, wave)
    return spec.build()


def build_as_stock(arch, body, **tensors):
    with mock.patch.object(front_end, "corrected", lambda function, origin: function):
        return build(arch, body, **tensors)


def run(arch, body, **tensors):
    binary = build(arch, body, **tensors)
    assembly = binary.asm["amdgcn"]
    arguments = kernel_arguments([(name, "*", each) for name, each in tensors.items()], assembly)
    emulator.launch(
        parse(arch, assembly),
        grid=(1, 1, 1),
        block=(CHIPS[arch].wave_size, 1, 1),
        args=[*arguments, None, None],
        lds_bytes=binary.metadata.shared,
    )
    return binary


def assert_equal(result, expected):
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def every_code(dtype):
    return torch.arange(256).to(torch.uint8).view(dtype)


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1201"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_atomics_compare_negative_integers_as_signed(arch, dtype):
    body = """
i = tl.arange(0, 64)
tl.atomic_max(most + i // 32, tl.load(x + i), sem="relaxed")
tl.atomic_min(least + i // 32, tl.load(x + i), i > 0, sem="relaxed")
"""
    x = (torch.arange(64) * 37 % 64 - 30).to(dtype)
    most, least = torch.full((2,), -5, dtype=dtype), torch.full((2,), 5, dtype=dtype)
    run(arch, body, x=x, most=most, least=least)
    assert_equal(most, x.view(2, 32).amax(1))
    assert_equal(least, torch.stack([x[1:32].amin(), x[32:].amin()]))


@pytest.mark.parametrize("arch", ["gfx1100", "gfx1201"])
@pytest.mark.parametrize(("m", "n"), [(1, 32), (17, 5), (32, 23)])
def test_a_product_is_whole_under_a_stores_mask(arch, m, n):
    generator = torch.Generator().manual_seed(m)
    a, b = (torch.randint(-4, 5, (32, 32), generator=generator).half() for _ in "ab")
    out, expected = torch.zeros(32, 32), torch.zeros(32, 32)
    binary = run(arch, PRODUCT.format(m=m, n=n, k=32), a=a, b=b, out=out)
    expected[:m, :n] = (a.float() @ b.float())[:m, :n]
    assert_equal(out, expected)
    assert "v_wmma" in binary.asm["amdgcn"]


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1201", "gfx1100"])
@pytest.mark.parametrize(
    ("left", "right", "k"), [(E4M3, E5M2, 32), (FNUZ[1], FNUZ[0], 32), (FNUZ[0], FNUZ[0], 16)]
)
def test_fp8_products_read_each_operand_in_its_own_type(arch, left, right, k):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-4, 5, size, generator=generator).float() for size in [(32, k), (k, 32)])
    a[3, 5], out = torch.nan, torch.zeros(32, 32)
    run(arch, PRODUCT.format(m=32, n=32, k=k), a=a.to(left), b=b.to(right), out=out)
    assert_equal(out, a @ b)


@pytest.mark.parametrize("arch", ["gfx942", "gfx90a", "gfx1201"])
def test_one_wave_keeps_the_order_of_a_tiles_bytes(arch):
    body = PRODUCT.replace("(left, right)", "(left, right.to(tl.float16))")
    generator, out = torch.Generator().manual_seed(0), torch.zeros(32, 32)
    b = torch.randint(-128, 128, (32, 32), generator=generator, dtype=torch.int8)
    run(arch, body.format(m=32, n=32, k=32), a=torch.eye(32).half(), b=b, out=out)
    assert_equal(out, b.float())


@pytest.mark.parametrize("dtype", [E4M3, E5M2, *FNUZ], ids=str)
def test_a_chip_converts_fp8_rightly_after_another(dtype):
    """FlexAttention widens straight to bf16, where a generated kernel goes by way of fp32."""
    for arch in ("gfx942", "gfx950", "gfx1100"):
        out = torch.zeros(256, dtype=torch.bfloat16)
        run(arch, WIDEN, x=every_code(dtype), out=out)
        assert_equal(out, every_code(dtype).bfloat16())


def test_the_same_text_is_built_as_ever_outside_our_compiles():
    tensors = {"x": every_code(FNUZ[0]), "out": torch.zeros(256)}
    corrected, stock = (each("gfx1100", WIDEN, **tensors) for each in (build, build_as_stock))
    assert corrected.hash != stock.hash
    assert "arith.select" in corrected.asm["ttir"]
    assert "arith.select" not in stock.asm["ttir"]


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])
def test_a_kernel_that_meets_no_fault_keeps_its_code(arch):
    body = "i = tl.arange(0, 256)\ntl.store(out + i, tl.load(x + i) * 2, i < 99)"
    tensors = {"x": torch.zeros(256, dtype=torch.float16), "out": torch.zeros(256)}
    corrected, stock = (each(arch, body, **tensors) for each in (build, build_as_stock))
    assert corrected.asm["amdgcn"] == stock.asm["amdgcn"]


@pytest.mark.parametrize("name", decorators.DECORATORS)
def test_each_of_inductors_decorators_marks_kernels_for_amd_alone(name):
    assert getattr(generated_kernels.decorators(None), name) is not getattr(
        generated_kernels.stock, name
    )
    decorator = decorators.correcting(name, lambda **_: lambda function: function)
    for backend in ("hip", "cuda"):
        meta = {"device": types.SimpleNamespace(type=backend)}
        function = decorator(triton_meta=meta)(triton_build._define(source("pass", "x")))
        assert hasattr(function, "origin") == (backend == "hip")


def test_the_tuners_workers_get_the_corrections_without_torch():
    mark = pickle.dumps((front_end._CorrectedFunction, Origin()))
    script = f"import pickle, sys; pickle.loads({mark!r}); print('torch' in sys.modules)"
    assert python("-c", script).stdout.strip() == "False"


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a GPU build of torch")
def test_generated_kernels_and_a_models_own_are_corrected_on_a_gpu():
    env = {"CUDA_VISIBLE_DEVICES": "", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    done = python(ROOT / "test" / "compat" / "corrections_on_fake_rocm.py", env=env)
    assert json.loads(done.stdout) == {"own": True, "generated": True}


def test_a_build_without_buffer_loads_is_not_disturbed_by_another_thread(monkeypatch):
    """Triton's knob is global, so the first to finish would turn them on for the others."""
    seen = []

    def stage(module):
        before = triton.knobs.amd.use_buffer_ops
        time.sleep(0.02)
        seen.append((module.is_second, before, triton.knobs.amd.use_buffer_ops))

    def module(is_second):
        return types.SimpleNamespace(text="xi64>", context=None, is_second=is_second)

    monkeypatch.setattr(wide_offsets, "_cuts_an_offset", lambda _: True)
    monkeypatch.setattr(wide_offsets, "parsed_module", lambda *_: module(True))
    with ThreadPoolExecutor(3) as threads:
        [*threads.map(lambda _: wide_offsets.make_ttgir(stage, module(False)), range(3))]
    assert sorted(seen) == [(False, True, True)] * 3 + [(True, False, False)] * 3
    assert triton.knobs.amd.use_buffer_ops
