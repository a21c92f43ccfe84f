"""`inductor_rocm.explain`, and the commands."""

import json
import re
from unittest import mock

import pytest
import torch
from harness import ON_GPU, ROOT, python
from torch import nn
from torch._inductor.async_compile import AsyncCompile

import inductor_rocm
from inductor_rocm import cli, errors
from inductor_rocm.heuristics.chips import CHIPS


def linear(features=256, dtype=torch.float16, device="meta", rows=128):
    model = nn.Sequential(nn.Linear(features, features), nn.ReLU()).to(device, dtype)
    return model, (torch.zeros(rows, features, dtype=dtype, device=device),)


@pytest.mark.parametrize("arch", CHIPS)
def test_every_chip_builds_and_nothing_runs(arch, launches):
    report = inductor_rocm.explain(*linear(), arch=arch)
    (kernel,) = report.kernels
    assert (kernel.language, kernel.template, kernel.spills) == ("triton", "gemm", 0)
    assert re.search(rf'amdgcn_target "\S+-amd-amdhsa-\w*-{arch}\b', kernel.assembly)
    assert "tl.dot" in kernel.source
    assert re.search(r"(global|buffer)_load_(b128|dwordx4)", kernel.assembly)  # as on a real GPU
    assert 0 < kernel.lds_bytes <= CHIPS[arch].lds_per_workgroup
    # LLVM knows the registers but not the LDS, so its occupancy is an upper bound.
    by_registers = int(re.search(r"; Occupancy: (\d+)", kernel.assembly)[1])
    assert 1 <= kernel.waves_per_simd <= by_registers
    assert CHIPS[arch].waves_per_simd(vgprs=kernel.vgprs, lds_bytes=0, num_warps=1) == by_registers
    instruction = {"CDNA": r"v_mfma_f32_16x16x\d+_?f16", "RDNA": "v_wmma_f32_16x16x16_f16"}
    is_there = re.search(instruction[CHIPS[arch].family[:4]], kernel.assembly)
    assert bool(is_there) == ("fp16" in CHIPS[arch].matrix_dtypes)
    assert not launches
    assert not report.library_calls


def test_the_configs_matrix_tile_reaches_the_compiler():
    (kernel,) = inductor_rocm.explain(*linear(4096, rows=4096), arch="gfx942").kernels
    assert kernel.config["block_m"] >= 128  # where Triton's own choice would be 32x32
    assert set(re.findall(r"v_mfma_f32_(\d+x\d+)", kernel.assembly)) == {"16x16"}


@pytest.mark.parametrize(
    ("epilogue", "templates"),
    [
        pytest.param(lambda x, y: x.relu(), ["gemm"], id="fits"),
        pytest.param(lambda x, y: nn.functional.gelu(x) * y + y.T, ["gemm", None], id="spills"),
    ],
)
def test_an_epilogue_is_fused_only_if_the_kernel_still_fits(epilogue, templates):
    args = [torch.empty(4096, 4096, dtype=torch.float16, device="meta") for _ in range(3)]
    report = inductor_rocm.explain(lambda a, b, y: epilogue(a @ b, y), args, arch="gfx942")
    assert [kernel.template for kernel in report.kernels] == templates
    assert report.kernels[0].config["block_m"] * report.kernels[0].config["block_n"] >= 128 * 256
    assert all(kernel.spills == 0 and kernel.lds_bytes <= 2**16 for kernel in report.kernels)


def test_library_calls_have_reasons():
    def model(x, image):
        return x @ x, torch.linalg.cholesky_ex(x).L, nn.functional.conv2d(image, image)

    args = torch.eye(8).double(), torch.zeros(1, 4, 16, 16).double()
    report = inductor_rocm.explain(model, args, arch="gfx1100")
    reasons = {call.op.removeprefix("aten."): call.reason for call in report.library_calls}
    assert reasons == {
        "mm": "the GEMM template does not take torch.float64",
        "linalg_cholesky_ex": "Inductor generates no code for it",
        "convolution": "the convolution template does not take torch.float64",
    }
    assert all(reason in str(report) for reason in reasons.values())


def test_launches_count_each_use_of_a_kernel_or_a_library():
    def model(x, w):
        for _ in range(3):
            x = x @ w
        torch._dynamo.graph_break()
        return torch.linalg.pinv(x.float())

    x = torch.empty(64, 64, dtype=torch.half, device="meta")
    report = inductor_rocm.explain(model, (x, x.clone()), arch="gfx1100")
    assert (len(report.kernels), len(report.library_calls), report.launches) == (2, 1, 5)
    assert "Launches in one call: 5." in str(report)
    assert report.to_dict()["launches"] == 5


def test_the_peak_counts_weights_inputs_and_results_against_the_card():
    features, rows = 2**16, 2**10
    with torch.device("meta"):
        args = linear(features, rows=rows)
    weights, activations = (features + 1) * features * 2, rows * features * 2
    small, large = (inductor_rocm.explain(*args, arch=card) for card in ("RX 7600", "RX 7600 XT"))
    assert small.peak_bytes == large.peak_bytes == weights + 2 * activations
    assert (small.fits, large.fits) == (False, True)
    assert "does not fit the 8.0 GiB of the RX 7600" in str(small)

    training = inductor_rocm.explain(*args, backward=True, arch="gfx1151")
    assert 2 * weights < training.peak_bytes < 2 * weights + 6 * activations
    assert training.fits is None
    assert [kernel.template for kernel in training.kernels].count("gemm") == 2


def test_graph_breaks_keywords_and_tied_weights():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)
            self.second.weight = self.first.weight

        def forward(self, x, *, scale):
            x = self.first(x)
            torch._dynamo.graph_break()
            return self.second(x) * scale

    report = inductor_rocm.explain(Model(), torch.zeros(32, 64), {"scale": 2}, arch="gfx942")
    assert [kernel.template for kernel in report.kernels] == ["gemm", "gemm"]
    assert report.peak_bytes == 4 * (64 * 64 + 3 * 32 * 64)


def test_the_model_and_dynamo_are_left_as_they_were(launches):
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout())
    before, random_state = (
        {k: v.clone() for k, v in model.state_dict().items()},
        torch.get_rng_state(),
    )
    compiled = torch.compile(model, backend="eager")
    assert inductor_rocm.explain(
        compiled, (torch.ones(4, 16),), backward=True, arch="gfx942"
    ).kernels
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)

    sizes = []
    torch.compile(model, backend=lambda graph, inputs: sizes.extend(inputs) or graph)(
        torch.ones(6, 16)
    )
    assert not any(isinstance(value, torch.SymInt) for value in sizes)


SCALE = torch.ones(256, dtype=torch.float16, device="meta")


def test_a_function_may_name_modules_and_tensors():
    model, args = linear()
    report = inductor_rocm.explain(lambda x: model(x) * SCALE, args, arch="gfx942")
    assert [kernel.template for kernel in report.kernels] == ["gemm"]
    assert report.peak_bytes == 2 * (257 * 256 + 256 + 2 * 128 * 256)


def test_what_dynamo_leaves_eager_is_listed_and_spoils_no_later_trace():
    report = inductor_rocm.explain(nn.GRU(8, 8), (torch.zeros(1, 2, 8),), arch="gfx942")
    assert any("mm" in call.op or "gru" in call.op for call in report.library_calls)
    assert all("runs eagerly" in call.reason for call in report.library_calls)
    model, args = linear()
    model.forward = torch.compile(model.forward)
    report = inductor_rocm.explain(model, args, arch="gfx942")
    assert (len(report.kernels), report.library_calls) == (1, [])


def test_a_compiled_model_need_not_be_compiled_again():
    class Model(nn.Module):
        def forward(self, x):
            return x @ x

    model, x = Model(), torch.zeros(32, 32)
    compiled = torch.compile(model, backend="eager")
    compiled(x)
    assert inductor_rocm.explain(compiled, (x,), arch="gfx942").kernels
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(x)


def test_the_gpus_autocast_counts():
    torch.set_autocast_enabled("cuda", True)
    try:
        report = inductor_rocm.explain(*linear(dtype=torch.float32), arch="gfx1100")
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert any("v_wmma_f32_16x16x16_f16" in kernel.assembly for kernel in report.kernels)


def test_what_cannot_be_explained_says_why():
    class Hidden:
        table = torch.zeros(8, 8, device="meta")

    x = torch.zeros(8, 8)
    with pytest.raises(errors.InvalidValue, match="name the chip"):
        inductor_rocm.explain(torch.relu, (x,))
    with pytest.raises(errors.CannotExplain, match="reads a tensor's values"):
        inductor_rocm.explain(lambda x: x if x.sum() > 0 else -x, (x,), arch="gfx1100")
    for function in (lambda x: Hidden.table @ Hidden.table, lambda x: x @ Hidden.table):
        with pytest.raises(errors.CannotExplain, match="pass tensors as arguments"):
            inductor_rocm.explain(function, (x,), arch="gfx1100")
    with pytest.raises(errors.CannotExplain, match="requires a gradient"):
        inductor_rocm.explain(torch.relu, (x,), backward=True, arch="gfx1100")


_WITH_PEAK_MEMORY = """
import re, sys
from inductor_rocm.cli import main
status = main(sys.argv[1:])
print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1], file=sys.stderr)
sys.exit(status)
"""


@pytest.mark.skipif(ON_GPU, reason="a GPU's runtime takes gigabytes of host memory by itself")
def test_a_llama_8b_layer_needs_little_host_memory():
    model = f"{ROOT}/examples/llama_layer.py:prefill"
    done = python("-c", _WITH_PEAK_MEMORY, "explain", model, "--arch", "RX 7800 XT", "--json")
    report = json.loads(done.stdout)
    assert sum(kernel["template"] == "gemm" for kernel in report["kernels"]) >= 4
    assert not any("mm" in call["op"] for call in report["library_calls"])
    assert report["peak_bytes"] > 2 * 218_000_000
    assert report["fits"]
    assert int(done.stderr.split()[-1]) * 1024 < 2 * 2**30


MODEL_FILE = """
import torch
print("loading, café")
def build():
    return torch.nn.Linear(32, 32), torch.zeros(20, 32)
def wrong():
    return torch.nn.Linear(32, 32)
def needy(size):
    pass
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_prints_only_json(encoding, tmp_path, capsys):
    path = tmp_path / "my model.py"
    path.write_text(MODEL_FILE, encoding=encoding, newline="\r\n")
    arguments = ["--arch", "mi300x", "--json", "--code", "-o", "epilogue_fusion=false"]
    assert cli.main(["explain", f"{path}:build", *arguments]) == 0
    (kernel,) = json.loads(capsys.readouterr().out)["kernels"]
    assert "v_mfma" in kernel["assembly"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["model.py"], "file.py:function"),
        (["absent.py:build"], "cannot read absent.py"),
        (["weights.py:build"], "not Python source"),
        (["model.py:biuld"], "did you mean 'build'?"),
        (["model.py:wrong"], "returned a Linear"),
        (["model.py:needy"], "needs arguments"),
        (["model.py:build"], "--arch gfx1100"),
        (["model.py:build", "--arch", "gfx94"], "did you mean 'gfx942'?"),
        (["model.py:build", "-o", "tun=off"], "did you mean 'tune'?"),
    ],
)
def test_misuse_exits_with_2(arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(MODEL_FILE, encoding="utf-8")
    (tmp_path / "weights.py").write_bytes(b"\x80\x02\x00PK")
    assert cli.main(["explain", *arguments]) == 2
    assert words in capsys.readouterr().err


def test_the_demo(launched, capsys):
    assert cli.main(["demo", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["ok"]
    assert result["emulated"] != ON_GPU
    in_triton = {kernel["name"] for kernel in result["kernels"] if kernel["language"] == "triton"}
    assert in_triton == {launch.name for launch in launched.triton}
    calls = len(launched.triton) + len(launched.hip) + len(result["library_calls"])
    assert calls == result["launches"]
    if not ON_GPU:  # there, a library may be faster
        assert {"gemm", "attention", "packed_gemm"} < {k["template"] for k in result["kernels"]}


def test_it_starts_none_of_inductors_workers():
    """They would take 400 MiB, and build nothing."""
    with (
        torch._inductor.config.patch(compile_threads=4),
        mock.patch.object(AsyncCompile, "process_pool") as pool,
    ):
        report = inductor_rocm.explain(torch.sin, (torch.empty(64, device="meta"),), arch="gfx1100")
    assert (report.launches, pool.call_count) == (1, 0)
