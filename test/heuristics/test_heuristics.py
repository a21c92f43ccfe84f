import warnings

import pytest
from harness import python

from inductor_rocm import emulator, errors
from inductor_rocm.heuristics import rank_gemm
from inductor_rocm.heuristics.chips import CHIPS
from inductor_rocm.heuristics.targets import MIB, PRODUCTS, amd_device_target, find_target


def test_the_table_has_every_supported_chip_and_a_product_for_each():
    numbers = "908 90a 942 950 1030 1031 1032 1034 1035 1100 1101 1102 1103"
    numbers += " 1150 1151 1152 1153 1200 1201"
    assert all(map(emulator.supports, CHIPS))
    assert set(CHIPS) == {t.arch for t in PRODUCTS} == {f"gfx{n}" for n in numbers.split()}


def test_every_product_is_found_by_its_own_name():
    assert [find_target(target.product) for target in PRODUCTS] == list(PRODUCTS)


@pytest.mark.parametrize(
    ("name", "product"),
    [
        ("GFX1101", "RX 7800 XT"),
        (" gfx90a\n", "MI210"),
        ("gfx942:sramecc+:xnack-", "MI300X"),
        ("AMD Radeon RX 7700 XT", "RX 7700 XT"),
        ("rx7900xtx", "RX 7900 XTX"),
        ("7900 xt", "RX 7900 XT"),
        ("AMD Instinct MI325X", "MI325X"),
        ("AMD Radeon(TM) 8060S Graphics", "Radeon 8060S"),
        ("Radeon AI PRO R9700", "AI PRO R9700"),
    ],
)
def test_spellings(name, product):
    assert find_target(name).product == product


@pytest.mark.parametrize("name", ["", "gfx", "gfx906", "gfx90c", "gfx1010", "gfx942:fast", "H100"])
def test_unknown_names(name):
    with pytest.raises(errors.UnknownArch):
        find_target(name)


@pytest.mark.parametrize(
    ("product", "tflops"),
    [
        ("MI100", 184.6),
        ("MI210", 181),
        ("MI300X", 1307.4),
        ("MI355X", 2516.6),
        ("RX 7900 XTX", 123),
        ("RX 9070 XT", 195),
    ],
)
def test_rates_and_clocks_give_amds_published_peak(product, tflops):
    assert find_target(product).peak_flops("fp16") / 1e12 == pytest.approx(tflops, rel=0.005)


def test_an_unlisted_chip_gets_careful_defaults_and_one_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        target = find_target("gfx1157")
        configs = rank_gemm("gfx1157", m=512, n=512, k=512)
    assert [warning.category for warning in caught] == [errors.UnlistedArchWarning]
    assert (target.arch, target.chip.family, target.chip.vgprs_per_simd) == (
        "gfx1157",
        "RDNA3.5",
        1024,
    )
    assert {config.num_stages for config in configs} == {1}


def test_a_device_keeps_its_own_size():
    radeon = amd_device_target(
        arch="gfx1101", name="AMD Radeon Graphics", processors=27, memory_bytes=5
    )
    assert (radeon.cus, radeon.memory_bytes, radeon.bandwidth_gbs) == (54, 5, 432)


@pytest.mark.parametrize(
    ("name", "cus", "dies", "l2_mib", "bandwidth_gbs"),
    [
        ("MI325X", 304, 8, 32, 6000),
        ("MI325X", 38, 1, 4, 750),
        ("MI300A", 76, 2, 8, 5300 / 3),
        ("MI308X", 80, 4, 16, 5300),
        ("MI308X", 20, 1, 4, 1325),
    ],
)
def test_an_instinct_has_what_its_dies_have(name, cus, dies, l2_mib, bandwidth_gbs):
    name = f"AMD Instinct {name}"
    target = amd_device_target(arch="gfx942", name=name, processors=cus, memory_bytes=5)
    assert (target.cus, target.dies, target.l2_bytes) == (cus, dies, l2_mib * MIB)
    assert target.bandwidth_gbs == pytest.approx(bandwidth_gbs)


@pytest.mark.parametrize(("mode", "processors"), [("0", 54), ("no", 54), ("1", 27), ("true", 27)])
def test_hip_counts_single_cus_outside_its_wgp_mode(mode, processors, monkeypatch):
    monkeypatch.setenv("GPU_ENABLE_WGP_MODE", mode)
    assert (
        amd_device_target(arch="gfx1101", name="", processors=processors, memory_bytes=5).cus == 54
    )


@pytest.mark.filterwarnings("ignore::inductor_rocm.errors.UnlistedArchWarning")
@pytest.mark.parametrize(
    ("arch", "mib"),
    [("gfx1031", 96), ("gfx1032", 32), ("gfx1034", 16), ("gfx1035", 0), ("gfx1036", 0)],
)
def test_a_small_rdna2_chip_lacks_the_large_ones_cache(arch, mib):
    assert find_target(arch).infinity_cache_bytes == mib * MIB


@pytest.mark.parametrize(
    ("arch", "vgprs", "lds_bytes", "num_warps", "waves"),
    [
        ("gfx1100", 96, 0, 4, 16),
        ("gfx1100", 97, 0, 4, 12),
        ("gfx1102", 96, 0, 4, 10),
        ("gfx1100", 24, 65536, 8, 4),
        ("gfx942", 129, 0, 4, 3),
        ("gfx942", 32, 32768, 4, 2),
        ("gfx950", 32, 32768, 4, 5),
    ],
)
def test_occupancy(arch, vgprs, lds_bytes, num_warps, waves):
    assert (
        CHIPS[arch].waves_per_simd(vgprs=vgprs, lds_bytes=lds_bytes, num_warps=num_warps) == waves
    )


@pytest.mark.parametrize("arch", CHIPS)
@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32", "tf32"])
def test_rankings_are_legal_and_follow_the_shape(arch, dtype):
    large, few_rows = (rank_gemm(arch, m=m, n=4096, k=4096, dtype=dtype) for m in (4096, 4))
    assert len(large) == len(set(large)) >= 8
    assert set(large) == {config for config in few_rows if config.split_k == 1}
    assert few_rows[0].block_m <= 32
    assert large[0].block_m * large[0].block_n >= 32 * 64


@pytest.mark.parametrize(
    "bad", [{"m": -1}, {"k": 1.5}, {"n": "8"}, {"batch": True}, {"dtype": "f16"}]
)
def test_bad_arguments(bad):
    with pytest.raises(errors.InvalidValue, match=next(iter(bad))):
        rank_gemm("gfx1100", **{"m": 8, "n": 8, "k": 8, **bad})


def test_ranking_imports_neither_torch_nor_triton():
    code = """
import sys
from inductor_rocm.heuristics import rank_gemm
rank_gemm("gfx1100", m=0, n=1, k=2)
print({"torch", "triton"} & set(sys.modules))
"""
    assert python("-c", code).stdout.strip() == "set()"
