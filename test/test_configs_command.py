import json

import pytest
from harness import python

from inductor_rocm.cli import main
from inductor_rocm.heuristics import GemmConfig, rank_gemm
from inductor_rocm.heuristics.chips import CHIPS


@pytest.fixture
def configs(capsys):
    def run(*args, status=0):
        assert main(["configs", *args]) == status
        captured = capsys.readouterr()
        return json.loads(captured.out) if "--json" in args else captured.out + captured.err

    return run


def test_it_lists_the_ranking_with_reasons(configs):
    text = configs("4096x4096x4096", "--arch", "RX 7800 XT")
    places = [text.index(f"  {c}  ") for c in rank_gemm("gfx1101", m=4096, n=4096, k=4096)[:8]]
    assert places == sorted(places)
    assert text.count("bound by") == 8
    assert "bound by arithmetic" in text
    assert "num_stages is at most 2: " in text
    assert "bound by memory" in configs("8x14336x4096", "--arch", "gfx1101", "--top", "1")


def test_every_option_reaches_the_ranking(configs):
    options = {"dtype": "bf16", "weights": "int8", "layout": "rr", "triton": "3.6"}
    flags = [f"--{name}={value}" for name, value in options.items()]
    report = configs("3x1x640x2880", "--arch=gfx950", "--top=0", "--json", *flags)
    expected = rank_gemm("gfx950", batch=3, m=1, n=640, k=2880, **options)
    assert [GemmConfig(**row["config"]) for row in report["configs"]] == expected
    assert (report["count"], report["max_stages"]) == (len(expected), 2)


def test_build_adds_the_compilers_figures(configs):
    args = "8x256x1024", "--arch", "gfx1201", "--top", "1", "--build"
    (row,) = configs(*args, "--json")["configs"]
    assert row["built"]["lds_bytes"] == row["estimate"]["lds_bytes"]
    assert (row["built"]["spills"], row["built"]["rejected"]) == (0, None)
    assert f" {row['built']['vgprs']} " in configs(*args)


def test_build_says_what_would_be_replaced(configs, monkeypatch):
    monkeypatch.setattr("inductor_rocm.autotune.fit.misfit", lambda *_: "it spills 7 registers")
    text = configs("8x256x1024", "--arch", "gfx1201", "--top", "1", "--build")
    assert "would be replaced: it spills 7 registers" in text


def test_archs(configs):
    assert {product["arch"] for product in configs("--archs", "--json")} == set(CHIPS)
    assert "RX 7800 XT" in configs("--archs")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("", "give a shape and a chip"),
        ("8x8x8", "--archs"),
        ("8x8 --arch gfx942", "not a shape"),
        ("8x0x8 --arch gfx942", "not a shape"),
        ("8x8x8 --arch gfx110", "did you mean"),
        ("8x8x8 --arch gfx942 --top -1", "--top"),
        ("8x8x8 --arch gfx942 --triton new", "3.6.0"),
        ("8x8x8 --archs", "Leave it out"),
    ],
)
def test_misuse(configs, args, message):
    assert message in configs(*args.split(), status=2)


def test_ranking_needs_neither_torch_nor_triton():
    code = """
import sys
sys.modules["torch"] = sys.modules["triton"] = None
from inductor_rocm.cli import main
sys.exit(main(["configs", "8x8x8", "--arch", "gfx942"]))
"""
    assert "bound by" in python("-c", code).stdout
