"""AOTInductor under the switch, as far as it can be followed without a GPU."""

import json
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, assert_matches_eager, on, python, randn
from torch._inductor.compile_fx import compile_fx_inner
from torch._inductor.virtualized import V

from inductor_rocm.backend import compile_with
from inductor_rocm.errors import NotPackagedWarning
from inductor_rocm.options import parse_options
from inductor_rocm.switch import routing


@pytest.fixture(scope="module", params=["1", "2"], ids="{} compile threads".format)
def threads(request):
    return request.param


@pytest.fixture(scope="module")
def packages(threads, tmp_path_factory):
    if not torch.backends.cuda.is_built():
        pytest.skip("needs a GPU build of torch")
    env = {
        "CUDA_VISIBLE_DEVICES": "",
        "INDUCTOR_ROCM_CACHE_DIR": tmp_path_factory.mktemp("tuning"),
        "TORCHINDUCTOR_COMPILE_THREADS": threads,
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
def test_threads_build_a_packages_kernels_if_the_user_allows(threads, packages):
    package = packages["layer"]
    assert package["built in threads"] == (sorted(package["launches"]) if threads == "2" else [])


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


def as_packaged(program, inputs, arch):
    """AOTInductor's graph, with the weights as attributes, but to be called from Python."""

    def from_python(graph, inputs, **arguments):
        with V.set_aot_compilation(False), torch._inductor.config.patch(fx_graph_cache=False):
            return compile_fx_inner(graph, inputs, **arguments)

    module = program.module(check_guards=False)
    module.graph.set_codegen(torch.fx.graph.CodeGen())
    module.recompile()
    options = parse_options({"arch": arch, "kernels": "triton", "tune": "off"})
    with V.set_aot_compilation(True), torch.no_grad():
        compiled = compile_with(options, module, inputs, passed_on={"inner_compile": from_python})
    return lambda *inputs: compiled(list(inputs))


@on("gfx1101")
def test_packed_buffers_are_read_and_can_be_replaced(arch, launches):
    model, x = Int4().to(DEVICE), randn(4, 128)
    compiled = as_packaged(torch.export.export(model, (x,)), [x], arch)
    model.scales.mul_(3)
    model.codes.add_(1)
    assert_matches_eager(compiled, model, x)
    assert "packed_gemm" in [launch.template for launch in launches]


class Masked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.ones(8, 8, dtype=torch.bool).tril())

    def forward(self, q, k):
        k = k[:, :, None].expand(-1, -1, 2, -1, -1).reshape(q.shape)
        return (F.scaled_dot_product_attention(q, k, -k, self.mask),)


@on("gfx1101")
def test_a_mask_in_a_buffer_can_be_replaced(arch, launches):
    model, inputs = Masked().to(DEVICE), (randn(1, 4, 8, 16), randn(1, 2, 8, 16))
    compiled = as_packaged(torch.export.export(model, inputs), inputs, arch)
    model.mask.copy_(model.mask.T.clone())
    assert_matches_eager(compiled, model, *inputs)
    assert "attention" in [launch.template for launch in launches]
