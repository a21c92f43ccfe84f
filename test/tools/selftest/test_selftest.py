"""The command, on the GPU if there is one. Faults are planted in a copy of the package."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from harness import FAMILIES, ON_GPU, on

import inductor_rocm
from inductor_rocm import heuristics, templates
from inductor_rocm.cli import main
from inductor_rocm.heuristics import rank_attention, rank_gemm
from inductor_rocm.heuristics.chips import CHIPS
from inductor_rocm.heuristics.targets import PRODUCTS, find_target
from inductor_rocm.ops.gemm.checks import PACKED_ROWS
from inductor_rocm.ops.gemm.packed.task import PackedTask
from inductor_rocm.ops.gemm.shapes import packed_problem
from inductor_rocm.runtime.emulated import EmulatedRuntime
from inductor_rocm.runtime.gpu import GpuRuntime
from inductor_rocm.tools.selftest.checks import CHECKS

TEMPLATES = Path(templates.__file__).parent
# The templates that the report shows under another's name.
OTHER_FORMS = {
    "conv/depthwise": "conv/strips",
    "conv/depthwise-backward": "conv/weight_strips",
    "experts/routing": "routing/sort",
    "hip-gemm/experts": "gemm/packed/experts.hip.jinja",
}
# What these checks put in the slots of the GEMM's templates, or run beside them.
SLOTS = {
    "gemm/fp16": ["tiles/dense", "rows/plain", "weights/dense", "finish/one"],
    "gemm/siblings": ["tiles/siblings", "finish/siblings"],
    "gemm/gated": ["tiles/gated", "finish/gated"],
    "experts/grouped": ["tiles/experts", "rows/gathered", "finish/experts"],
    "hip-gemm/projection": ["packed/projection.hip.jinja"],
    "gemm/fp8-blocks": ["weights/block_scaled"],
    "gemm/int8-weights": ["weights/packed", "packed/widen"],
    "hip-gemm/int4-weights": ["packed/decoder.hip.jinja", "packed/widen.hip.jinja"],
    "hip-gemm/mxfp4-weights": ["packed/pair_lanes.h"],
    "hip-gemm/gptq-weights": ["packed/checked.h"],
    "hip-gemm/fp8-rows-weights": ["packed/matrix_lanes.h"],
    "hip-gemm/q4_k-weights": ["packed/tiled.h"],
}

FATAL_LAUNCHES = """
import os, time

_sound_init = HipKernel.__init__


def _init(kernel, source, *args):
    _sound_init(kernel, source, *args)
    if source.template == "embedding_bag":
        last_words = f"Memory access fault by GPU-0123456789abcdef in {__file__}, {os.getcwd()}"
        kernel.run = lambda *args, **kwargs: (os.write(2, last_words.encode()), os.abort())
    if "random.h" in source.text:
        kernel.run = lambda *args, **kwargs: time.sleep(600)


HipKernel.__init__ = _init
"""


def selftest(folder, arch, *arguments):
    """Return the exit status, the report, and its checks by name."""
    where = ["--arch", arch] if arch else []
    status = main(["selftest", *where, "--report", str(folder / "report.json"), *arguments])
    report = json.loads((folder / "report.json").read_text())
    return status, report, {check["check"]: check for check in report["checks"]}


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy, laid out as it is when installed, which the workers will import."""
    copy = tmp_path / "private-project" / "inductor_rocm"
    for module, folder in (
        (inductor_rocm, ""),
        (heuristics, "heuristics"),
        (templates, "templates"),
    ):
        shutil.copytree(Path(module.__file__).parent, copy / folder, dirs_exist_ok=True)
    monkeypatch.syspath_prepend(copy.parent)
    monkeypatch.chdir(copy.parent)
    return copy


def plant(file, old, new):
    text = file.read_text()
    assert text.count(old) == 1
    file.write_text(text.replace(old, new))


@on("gfx1100")
def test_each_planted_fault_is_named_and_the_rest_go_on(arch, package, tmp_path, capsys):
    loop, rows = (
        package / "templates/gemm/weights/dense.py.jinja",
        package / "templates/gemm/few_rows.h",
    )
    plant(
        loop, '{{accumulate("a_tail", "b_tail" ~ half, "acc" ~ half)}}', "acc"
    )  # the end of K is dropped
    plant(rows, '#include "reduce.h"', '#include "reduce.h"\n#include "check.h"')
    plant(
        rows, "  Block<A, ROWS> left;", '  check(thread_id(), "planted");\n  Block<A, ROWS> left;'
    )
    plant(package / "ops/conv/lowering.py", 'selector.options.conv == "miopen"', "True")
    with open(package / "runtime/hip/kernel.py", "a") as file:
        file.write(FATAL_LAUNCHES)
    expected = {
        "gemm/bf16-ragged": "wrong",
        "hip-gemm/few-rows": "error",
        "conv/depthwise": "fell back",
        "embedding-bags": "crashed",
        "hip-fuser/pointwise": "passed",
        "hip-fuser/random": "hung",
    }
    status, report, checks = selftest(tmp_path, arch, *expected, "--jobs=1", "--timeout=10")

    assert {name: check["status"] for name, check in checks.items()} == expected, checks
    assert (status, report["ok"], report["emulated"]) == (1, False, not ON_GPU)
    assert checks["gemm/bf16-ragged"]["error"] > checks["gemm/bf16-ragged"]["allowed"]
    assert checks["conv/depthwise"]["detail"].startswith("aten.convolution was left to PyTorch")
    assert checks["hip-gemm/few-rows"]["detail"].startswith("while running it")
    assert checks["embedding-bags"]["detail"] == (
        "while running it: Aborted: Memory access fault by <id> in "
        "inductor_rocm/runtime/hip/kernel.py, <path>"
    )
    passed = checks["hip-fuser/pointwise"]
    assert {kernel["language"] for kernel in passed["kernels"]} == {"hip"}
    assert (passed["seconds"] is not None) == (passed["library_seconds"] is not None) == ON_GPU
    assert not re.search("private-project|pytest-of|/tmp", json.dumps(report))
    assert not os.listdir(os.environ["INDUCTOR_ROCM_CACHE_DIR"])
    assert re.search(r"gemm/bf16-ragged +WRONG", capsys.readouterr().out)


@on("gfx1100")
def test_siblings_with_epilogues_are_held_to_the_reference(arch, tmp_path):
    status, _, checks = selftest(tmp_path, arch, "gemm/siblings")
    assert (status, checks["gemm/siblings"]["status"]) == (0, "passed"), checks


@pytest.mark.sweep
@on(*FAMILIES, "gfx908", "gfx1030")
def test_everything_passes(arch, tmp_path, capsys):
    status, report, checks = selftest(tmp_path, arch, "--json")
    assert json.loads(capsys.readouterr().out) == report
    assert [
        check for check in checks.values() if check["status"] not in ("passed", "skipped")
    ] == []
    assert (status, list(checks)) == (0, list(CHECKS))
    chip = CHIPS.get(report["arch"])
    absent = {
        "flex/": not ON_GPU,
        "gemm/tf32": chip and "tf32" not in chip.matrix_dtypes,
        "hip-gemm/fp32": chip and "fp32" in chip.matrix_dtypes,
        ("hip-gemm/fp16", "hip-gemm/bf16"): not (chip and chip.matrix_unit),
    }
    for name, check in checks.items():
        is_absent = any(name.startswith(start) for start, holds in absent.items() if holds)
        assert (check["status"] == "skipped") == is_absent, name
        assert is_absent or (check["kernels"] and (check["seconds"] is not None) == ON_GPU)


def unchecked(folder):
    """The files that no check launches a kernel from, directly or by way of an include."""
    files = {str(file.relative_to(folder)): file for file in folder.rglob("*.*")}
    files = {name: file for name, file in files.items() if file.suffix in (".h", ".jinja")}

    def path(name):
        """A source is named by its path, or as the report names its template: `attention_dq`."""
        stem, dot, suffix = name.partition(".")
        name, (op, _, part) = name if dot else f"{name}.py.jinja", stem.partition("_")
        places = [name, f"hip/{name}", f"{op}/{name}", f"{op}/{part or 'forward'}.{suffix}"]
        return next(filter(files.__contains__, [*places, f"{part}/{op}/{part}.{suffix}"]), None)

    named = [source for check in CHECKS.values() for source in check.sources]
    named += [name for check, name in OTHER_FORMS.items() if CHECKS[check]]
    named += [f"gemm/{part}" for check, parts in SLOTS.items() if CHECKS[check] for part in parts]
    reached = [name for name in map(path, named) if name]
    for name in reached:
        included = re.findall(r'include "([\w./]+)"', files[name].read_text())
        reached += {*filter(None, map(path, included))} - {*reached}
    return files.keys() - reached


def test_every_template_has_a_check():
    assert not unchecked(TEMPLATES), "add a check to the op's `checks`"


def test_a_new_template_is_missed(tmp_path):
    copy = shutil.copytree(TEMPLATES, tmp_path / "templates")
    (copy / "gemm" / "scan.py.jinja").write_text('{%- include "gemm/loop" %}')
    (copy / "hip" / "sort.h").write_text('#include "core.h"')
    assert unchecked(copy) == {"gemm/scan.py.jinja", "hip/sort.h"}


@pytest.mark.parametrize("emulated", [False, True])
def test_the_forms_that_checks_demand_rank_first_on_every_chip(emulated):
    """Or a sound card would fail. A chip's smallest product has the least cause to split."""
    place = (EmulatedRuntime if emulated else GpuRuntime)(None, PRODUCTS[0])
    x, weight, _ = CHECKS["gemm/split-k"].make(place).inputs
    q, k, _ = CHECKS["attention/decode"].make(place).inputs
    for arch in CHIPS:
        target = min((each for each in PRODUCTS if each.arch == arch), key=lambda each: each.cus)
        sizes = {"m": x.size(0), "n": weight.size(0), "k": x.size(1)}
        assert rank_gemm(target, **sizes, dtype="fp16")[0].split_k > 1, arch
        sizes = {"heads": q.size(1), "kv_heads": k.size(1), "head_dim": q.size(3)}
        sizes |= {"batch": 1, "seqlen_q": 1, "seqlen_k": k.size(2)}
        assert rank_attention(target, **sizes, dtype="fp16", kernel="decode")[0].splits > 1, arch


@pytest.mark.skipif(ON_GPU, reason="builds for AMD")
def test_the_checks_of_packed_weights_reach_each_way_to_multiply():
    runtime = EmulatedRuntime.of(find_target("gfx942"))
    for check, parts in SLOTS.items():
        for header in (f"gemm/{part}" for part in parts if part.endswith(".h")):
            weights = check.removeprefix("hip-gemm/").removesuffix("-weights")
            problem = packed_problem((PACKED_ROWS[weights], 4096, 4096), "fp16", weights)
            task = PackedTask(problem, runtime)
            assert header in task.launches(task.configs[0])[0].template.headers
