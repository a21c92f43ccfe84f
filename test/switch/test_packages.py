"""AOTInductor under the switch, as far as it can be followed without a GPU."""

import json
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, assert_matches_eager, on, python, randn
from torch._inductor.compile_fx import compile_fx_inner
from torch._inductor.virtualized import V

from inductor_rocm.backend import compile_with
from inductor_rocm.compat import exported, sdpa
from inductor_rocm.errors import NotPackagedWarning
from inductor_rocm.ops.attention.shortcuts import take_shortcuts
from inductor_rocm.options import parse_options
from inductor_rocm.switch import routing


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    if not torch.backends.cuda.is_built():
        pytest.skip("needs a GPU build of torch")
    env = {
        "CUDA_VISIBLE_DEVICES": "",
        "INDUCTOR_ROCM_CACHE_DIR": tmp_path_factory.mktemp("tuning"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    return json.loads(python(Path(__file__).with_name("packaging_on_fake_rocm.py"), env=env).stdout)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model", "templates"),
    [("layer", ["gemm", "attention"]), ("gated", ["gemm"]), ("packed", ["packed_gemm"])],
)
def test_the_cpp_launches_our_kernels_and_needs_no_python(model, templates, packages):
    package = packages[model]
    assert package["templates"] == templates
    assert len(package["launches"]) == len(templates)  # so no head is repeated or weight widened
    assert not (package["libraries"])
    assert not (package["calls_to_python"])
    assert not (package["warnings"])


@pytest.mark.sweep
def test_attention_in_chunks_falls_back_by_itself(packages):
    package = packages["wide heads"]
    assert package["templates"] == ["gemm", "gemm"]
    assert not package["calls_to_python"]
    assert "AOTInductor cannot package our loop" in package["warnings"][0]


@pytest.mark.sweep
def test_a_graph_that_needs_our_python_gets_stocks_package(packages):
    package = packages["needs python"]
    assert (package["templates"], package["libraries"]) == ([], ["mm_out"])
    assert not package["calls_to_python"]
    (warning,) = package["warnings"]
    assert warning.startswith("NotPackagedWarning")
    assert "inductor_rocm.spaced_integers" in warning


def test_a_package_cannot_hold_the_emulator():
    module = torch.export.export(torch.nn.ReLU(), (torch.ones(4),)).module()
    call = types.SimpleNamespace(module=module, inputs=[], patches={}, stock=lambda: "stock's")
    with V.set_aot_compilation(True), pytest.warns(NotPackagedWarning, match="the emulator"):
        assert routing.compile_call(call, {"arch": "gfx1100"}) == "stock's"


class Int4(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randint(256, (32, 64), dtype=torch.uint8))
        self.register_buffer("scales", torch.rand(32, 1).half())

    def forward(self, x):
        shifts = torch.tensor([0, 4], dtype=torch.uint8, device=x.device)
        values = (self.codes[..., None] >> shifts & 15).flatten(1)
        return (F.linear(x, (values.to(x.dtype) - 8) * self.scales),)


@on("gfx1101")
def test_packed_buffers_are_read_and_can_be_replaced(arch, launches):
    """AOTInductor's graph, with the weights as attributes, is run from Python."""

    def from_python(graph, inputs, **arguments):
        with V.set_aot_compilation(False), torch._inductor.config.patch(fx_graph_cache=False):
            return compile_fx_inner(graph, inputs, **arguments)

    model, x = Int4().to(DEVICE), randn(4, 128)
    module = torch.export.export(model, (x,)).module(check_guards=False)
    module.graph.set_codegen(torch.fx.graph.CodeGen())
    module.recompile()
    options = parse_options({"arch": arch, "kernels": "triton", "tune": "off"})
    with V.set_aot_compilation(True), torch.no_grad():
        compiled = compile_with(options, module, [x], passed_on={"inner_compile": from_python})
    model.scales.mul_(3)
    model.codes.add_(1)
    assert_matches_eager(lambda x: compiled([x]), model, x)
    assert "packed_gemm" in [launch.template for launch in launches]


def repeated(x):
    return x[:, :, None].expand(-1, -1, 2, -1, -1).reshape(1, 4, 8, 16)


def causal():
    return torch.arange(8)[:, None] >= torch.arange(8)


def spelt_out(q, k, v):
    return F.scaled_dot_product_attention(q, repeated(k), repeated(v), causal())


def with_a_cache(q, k, v):
    k[:, :, -1].copy_(q[:, :2, 0])
    return spelt_out(q, k, v)


def written_after_the_repeat(q, k, v):
    keys, values = repeated(k), repeated(v)
    k[:, :, -1].zero_()
    return F.scaled_dot_product_attention(q, keys, values, causal())


def with_a_written_mask(q, k, v):
    mask = causal()
    mask[0].fill_(True)
    return F.scaled_dot_product_attention(q, repeated(k), repeated(v), mask)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (spelt_out, [(True, True)]),
        (with_a_cache, [(True, True)]),
        (written_after_the_repeat, [(True, False)]),
        (with_a_written_mask, []),
    ],
)
def test_a_loaded_program_gets_the_attention_shortcuts_that_are_exact(function, expected, tmp_path):
    inputs = torch.randn(1, 4, 8, 16), torch.randn(1, 2, 8, 16), torch.randn(1, 2, 8, 16)
    torch.export.save(torch.export.export(Function(function), inputs), tmp_path / "model.pt2")
    module = torch.export.load(tmp_path / "model.pt2").module()
    exported.spell_as_dynamo(module)
    take_shortcuts(module, mock.Mock())
    calls = [sdpa.SdpaCall(*node.args) for node in module.graph.nodes if node.target is sdpa.attend]
    assert [(call.is_causal, call.enable_gqa) for call in calls] == expected
    results = (each(*map(torch.clone, inputs)) for each in (module, function))
    torch.testing.assert_close(*results)
