"""The branches that only ROCm takes, compiled under `fake_rocm.py`."""

import json

import pytest
import torch
from harness import ROOT, python

pytestmark = pytest.mark.skipif(
    not torch.backends.cuda.is_built(), reason="needs a GPU build of torch"
)


class Results(dict):
    def __getitem__(self, case):
        result = super().__getitem__(case)
        if isinstance(result, dict) and "cannot build for gfx10" in result.get("error", ""):
            pytest.skip(result["error"])  # Triton 3.9 has dropped RDNA1 and RDNA2
        return result


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fake_rocm")
    env = {
        "CUDA_VISIBLE_DEVICES": "",
        "INDUCTOR_ROCM_CACHE_DIR": folder / "tuning",
        "TORCHINDUCTOR_CACHE_DIR": folder / "inductor",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    return Results(json.loads(python(ROOT / "test" / "fake_rocm.py", env=env).stdout))


@pytest.mark.parametrize(
    ("case", "arch", "cus", "matrix"),
    [
        ("radeon", "gfx1101", 54, ["v_wmma_f32_16x16x16_f16"]),
        ("instinct", "gfx942", 304, ["v_mfma_f32_16x16x16_f16"]),
        ("rdna2", "gfx1030", 60, []),
    ],
)
def test_each_tensors_own_device_is_the_target(results, case, arch, cus, matrix):
    result = results[case]
    assert (result["arch"], result["loaded"], result["cus"]) == (arch, [arch], cus)
    assert result["matrix"] == matrix
    assert [(k["template"], k["spills"]) for k in result["kernels"]] == [("gemm", 0)]
    assert result["library_calls"] == result["warnings"] == []


def test_an_unlisted_chip_warns_once(results):
    (warning,) = results["unlisted"]["warnings"]
    assert "gfx1033" in warning
    assert results["unlisted again"]["warnings"] == []
    assert results["unlisted"]["loaded"] == ["gfx1033"]
    assert results["unlisted"]["kernels"][0]["template"] == "gemm"


def test_an_unknown_family_goes_to_stock(results):
    (warning,) = results["unknown family"]["warnings"]
    assert "stock Inductor" in warning
    assert results["unknown family"]["loaded"] == ["gfx1010"]


def test_an_arch_that_contradicts_the_device(results):
    assert results["contradiction"]["error"].startswith("ArchMismatch: arch is gfx1100")
    assert "RX 7700 XT" in results["contradiction"]["error"]


@pytest.mark.parametrize(
    ("case", "words"), [("tuning off", "tuning is off"), ("no memory", "of memory")]
)
def test_the_library_stays_unless_it_was_beaten(results, case, words):
    (call,) = results[case]["library_calls"]
    assert call["op"] == "aten.mm"
    assert words in call["reason"]
    assert [kernel["template"] for kernel in results[case]["kernels"]] == [None]


@pytest.mark.parametrize(
    ("case", "reason", "warning"),
    [
        ("rocblas aborts", "hipBLASLt (rocBLAS cannot compute fp16", "use hipBLASLt instead"),
        ("hipblaslt asked for", "hipBLASLt (blas='hipblaslt')", None),
        ("hipblaslt asked for on rdna2", "rocBLAS: tuning is off", "no kernels for gfx1030"),
    ],
)
def test_a_product_goes_to_a_library_that_works(results, case, reason, warning):
    (call,) = results[case]["library_calls"]
    assert (call["op"], call["reason"][: len(reason)]) == ("aten.mm", reason)
    assert [warning in text for text in results[case]["warnings"]] == [True] * bool(warning)


def test_the_template_serves_a_chip_that_no_library_does(results):
    result = results["rocblas aborts on rdna2"]
    assert [kernel["template"] for kernel in result["kernels"]] == ["gemm"]
    assert result["library_calls"] == []
    assert "our GEMM template instead" in result["warnings"][0]


def test_a_generated_kernel_whose_configs_all_spill_gets_one_that_does_not(results):
    assert set(results["all spill"]) == {0}


def test_a_dynamic_size_never_outgrows_the_grid(results):
    small, large, huge, _ = results["growing"]
    assert large == small * 2**20 // 64  # the config stays while it can
    assert large * 2**6 >= 2**32 > huge


def test_the_tuner_builds_and_keys_for_rocm(results):
    assert [0 < built["vgprs"] <= 256 for built in results["candidates"]] == [True] * 3
    (key,) = results["keys"]
    assert (key["arch"], key["cus"], key["runtime"]) == ("gfx942", 304, "rocm 7.2.0")


def test_conv_templates_leaves_nothing_to_miopen(results):
    result = results["conv templates"]
    assert [k["spills"] for k in result["kernels"] if k["template"] == "conv"] == [0, 0]
    assert result["matrix"] == ["v_wmma_f32_16x16x16_f16"]
    assert result["library_calls"] == result["warnings"] == []


def test_miopen_stays_where_it_could_not_be_timed(results):
    calls = results["conv without memory"]["library_calls"]
    assert [call["op"] for call in calls] == ["aten.convolution"] * 2
    assert all(call["reason"].startswith("MIOpen: not timed: it needs") for call in calls)


@pytest.mark.parametrize(
    ("case", "template", "warnings"),
    [("unprobed", "gemm", 0), ("conv unprobed", "conv", 0), ("miopen aborts", "conv", 1)],
)
def test_no_library_is_called_unless_a_probe_found_it_working(results, case, template, warnings):
    result = results[case]
    assert template in [kernel["template"] for kernel in result["kernels"]]
    assert (result["library_calls"], len(result["warnings"])) == ([], warnings)
