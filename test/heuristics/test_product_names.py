"""Cards and chips are found by the names that tools give them, and never taken for others."""

import re

import pytest

from inductor_rocm.errors import UnknownArch
from inductor_rocm.heuristics.names import ALIASES, CHIP_OF_UNLISTED
from inductor_rocm.heuristics.targets import PRODUCTS, find_target

pytestmark = pytest.mark.filterwarnings("ignore::inductor_rocm.errors.UnlistedArchWarning")


def arch_suggested_or_found(name):
    try:
        return find_target(name).arch
    except UnknownArch as error:
        meant = re.search(r"did you mean '(.*?)'\?", str(error))
        return meant and find_target(meant[1]).arch


@pytest.mark.parametrize(
    ("name", "product"),
    [
        ("AMD Radeon™ RX 9070 GRE", "RX 9070 GRE"),
        ("Radeon PRO W7900 Dual Slot", "PRO W7900"),
        ("AMD Radeon PRO W7800 48GB", "PRO W7800 48GB"),
        ("AMD Radeon PRO W7800 32 GB", "PRO W7800"),
        ("Radeon RX 9060 XT 8GB", "RX 9060 XT 8GB"),
        ("Radeon RX 9060 XT LP 16GB", "RX 9060 XT"),
        ("  Marketing Name:          AMD Radeon RX 7900 XTX   ", "RX 7900 XTX"),
        ("AMD\u00a0Radeon\u00a0RX\u00a07900\u00a0XT", "RX 7900 XT"),
        ("AMD Radeon RX 7700 XT (gfx1101)", "RX 7700 XT"),
        ("radeon-rx-7900-gre", "RX 7900 GRE"),
        ("AMD Instinct MI300X VF", "MI300X"),
        ("AMD Instinct™ MI300A Accelerator", "MI300A"),
        ("AMD Instinct MI250X / MI250", "MI250"),
        ("Ryzen AI Max+ 395", "Radeon 8060S"),
        ("AMD Ryzen™ AI Max PRO 390", "Radeon 8050S"),
        ("AMD RYZEN AI MAX+ PRO 395 w/ Radeon 8060S", "Radeon 8060S"),
        ("AMD Ryzen AI 9 HX PRO 370", "Radeon 890M"),
        ("AMD Ryzen 7 7840HS with Radeon 780M Graphics", "Radeon 780M"),
        ("navi31", "RX 7900 XTX"),
        (
            "Advanced Micro Devices, Inc. [AMD/ATI] Navi 32 [Radeon RX 7800 XT] (rev c8)",
            "RX 7800 XT",
        ),
        ("Navi 33 [Radeon RX 7600/7600 XT/7600M XT/7600S/7700S / PRO W7600]", "RX 7600"),
        ("Strix Halo", "Radeon 8060S"),
        ("CDNA 3", "MI300X"),
        ("amdgcn-amd-amdhsa--gfx90a:sramecc+:xnack-", "MI210"),
        ("GFX 1201", "RX 9070 XT"),
    ],
)
def test_spellings(name, product):
    assert find_target(name).product == product


@pytest.mark.parametrize("form", ["AMD Radeon(TM) {}", "AMD {} Graphics", '"{}"', "{}\r\n"])
def test_every_product_is_found_in_every_form(form):
    assert [find_target(form.format(target.product)) for target in PRODUCTS] == list(PRODUCTS)


def test_every_name_in_the_tables_leads_to_its_own_chip():
    for name, meaning in (ALIASES | CHIP_OF_UNLISTED).items():
        assert arch_suggested_or_found(name) == find_target(meaning).arch, name


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        ("MI300", "gfx942"),
        ("RX 7900", "gfx1100"),
        ("RX 9070 XTX", "gfx1201"),
        ("RX 7900 XTX 20GB", "gfx1100"),
        ("RX 7700S", "gfx1102"),
        ("RX 6800M", "gfx1031"),
        ("1101", "gfx1101"),
        ("gxf1151", "gfx1151"),
        ("11.0.2", "gfx1102"),
        ("9.0.10", "gfx90a"),
        ("gfx94X", "gfx942"),
    ],
)
def test_a_suggestion_is_for_the_same_chip(name, arch):
    with pytest.raises(UnknownArch):
        find_target(name)
    assert arch_suggested_or_found(name) == arch


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        *(
            (name, "rocminfo")
            for name in (
                "RX 7900M",
                "RX 5700 XT",
                "RX 580",
                "RX 780",
                "Radeon 610M",
                "Radeon HD 7700",
                "MI50",
                "Ryzen 5 7600",
                "AMD Radeon Graphics",
                "",
            )
        ),
        *((name, "NVIDIA") for name in ("sm_90", "H100", "RTX 4090", "GeForce 6800")),
        ("gfx906", "no kernels"),
        ("gfx1010", "no kernels"),
        ("RDNA4", "gfx1200, gfx1201."),
        ("auto", "leave it out"),
        ("gfx1100;gfx1101", "one target"),
    ],
)
def test_another_chip_is_never_suggested(name, advice):
    with pytest.raises(UnknownArch, match=advice):
        find_target(name)
    assert arch_suggested_or_found(name) is None
