"""Each trap on a simulated machine: it is the only finding, and it comes with its fix."""

import dataclasses
import errno
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from simulated import NODES, Machine

from inductor_rocm.cli import doctor, main
from inductor_rocm.tools.doctor import driver, facts, host
from inductor_rocm.tools.doctor.facts import Torch, Triton

OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path, "gfx1101")


@pytest.mark.parametrize("archs", [["gfx1101"], ["gfx942"] * 8, ["gfx90a", "gfx1100"]])
def test_a_healthy_machine_has_no_finding(archs, tmp_path):
    diagnosis = Machine(tmp_path, *archs).diagnosis()
    assert diagnosis.findings == []
    assert str(diagnosis).endswith("Nothing is wrong.")


def test_what_is_shown(tmp_path):
    machine = Machine(tmp_path, "gfx1100", "gfx90a")
    del machine.gpus[1]
    text = str(machine.diagnosis())
    for line in (
        r"0 +AMD Radeon RX 7900 XT +gfx1100 +84 +16.0 GiB +15.0 GiB +torch, triton, hip",
        r"- +node 2, unseen by torch +gfx90a +104 +16.0 GiB",
        r"torch +2.11.0\+rocm7.2, for HIP 7.2",
        r"Triton +3.6.0, from triton-rocm",
        r"rocBLAS +fp16 \(PyTorch's default\)",
        r"Attention +fp16: flash, fp32: none",
        r"Cache +/cache: 0 entries",
    ):
        assert re.search(line, text), line
    assert "12345678901234567890" not in json.dumps(machine.diagnosis().to_dict())


def test_a_path_that_is_not_utf8(machine, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "gather", lambda routes: machine.facts())
    machine.change_host(cache=host.Cache(directory="/caf\udce9"))
    assert main(["doctor"]) == 0
    assert r"/caf\udce9: 0 entries" in capsys.readouterr().out


def test_the_exit_status_is_1_only_for_an_error(machine, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "gather", lambda routes: machine.facts())
    machine.change_host(cpp_compiler=None)
    assert main(["doctor"]) == 0
    assert "Fix: Run `apt install g++`" in capsys.readouterr().out
    machine.triton = Triton()
    assert main(["doctor", "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert [each["trap"] for each in found["findings"]] == ["triton", "host-compiler"]
    assert (found["ok"], found["driver"]["nodes"][0]["cus"]) == (False, 60)


@pytest.mark.parametrize(("cuda", "kind"), [("13.0", "CUDA"), (None, "CPU")])
def test_another_build_of_torch(cuda, kind, machine):
    machine.torch, machine.gpus = Torch(version="2.11.0", cuda=cuda), []
    finding = machine.finding("torch-build", "error")
    assert f"a {kind} build" in finding.problem
    assert "gfx1101" in finding.problem
    assert "install PyTorch for ROCm" in finding.fix


def test_a_cuda_build_is_right_for_an_nvidia_card_beside_an_amd_one(tmp_path):
    machine = Machine(tmp_path, "gfx1036")
    machine.torch = Torch(version="2.11.0", cuda="13.0")
    machine.gpus = [dataclasses.replace(machine.gpus[0], arch="sm_89", pci="0000:01:00")]
    machine.finding("torch-build", "warning")


def test_a_machine_without_a_gpu_is_healthy(tmp_path):
    machine = Machine(tmp_path)
    machine.torch = Torch(version="2.11.0", cuda="13.0")
    machine.change_host(c_fault="there is none")
    assert machine.diagnosis().findings == []


@pytest.mark.parametrize(
    ("torch", "trap", "severity", "words"),
    [
        (
            {"version": "2.9.1+rocm6.4", "seam_fault": "it lacks x"},
            "torch",
            "error",
            "2.11 or later",
        ),
        ({"version": "2.99.0"}, "untested", "warning", "not been tested with torch 2.99.0"),
        ({"seam_fault": "it lacks torch._inductor.ir"}, "seam", "error", "torch._inductor.ir"),
    ],
)
def test_a_release_of_torch(torch, trap, severity, words, machine):
    machine.torch = dataclasses.replace(machine.torch, **torch)
    assert words in machine.finding(trap, severity).problem


def install(folder, name, version, *requirements):
    info = folder / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir(parents=True)
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requirements)]
    (info / "METADATA").write_text("\n".join(lines))


@pytest.mark.parametrize(
    ("installed", "imported", "severity", "words"),
    [
        ({"triton": "3.8.0"}, "3.8.0", "error", "Triton is 3.8.0, but torch 2.11.0+rocm7.2 was"),
        ({"triton": "3.8.0", "triton-rocm": "3.6.0"}, "3.8.0", "error", "Triton is 3.8.0"),
        ({"triton": "3.6.0", "triton-rocm": "3.6.0"}, "3.6.0", "warning", "writes over"),
        ({"triton": "3.6.0"}, "3.6.0", "warning", "in place of triton-rocm"),
        ({"triton-rocm": "3.6.0"}, None, "error", "not installed"),  # removing the other took it
    ],
)
def test_a_mismatched_triton(installed, imported, severity, words, machine, monkeypatch):
    site = machine.root / "site-packages"
    pins = 'triton; extra == "x"', 'triton_rocm (==3.6.0) ; platform_system == "Linux"'
    install(site, "torch", "2.11.0+rocm7.2", "tritonclient", *pins)
    for name, version in installed.items():
        install(site, name, version)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(site), os.path.dirname(os.__file__)])
        found = host.read_host()
    machine.change_host(tritons=found.tritons, triton_pin=found.triton_pin)
    machine.triton.version = imported
    finding = machine.finding("triton", severity)
    assert words in finding.problem
    assert f"`pip uninstall {' '.join(installed)}`" in finding.fix
    assert "`pip install 'triton-rocm==3.6.0'`" in finding.fix


def test_amds_own_wheels_call_their_triton_triton(machine):
    version = "3.6.0+rocm7.2.0.gitba5c1517"
    machine.change_host(tritons={"triton": version}, triton_pin=f"triton=={version}")
    assert machine.diagnosis().findings == []
    machine.triton.backends = ["nvidia"]
    assert "no AMD back end" in machine.finding("triton", "error").problem


def disguised(root, real, value, claimed):
    machine = Machine(root, real)
    machine.change_host(variables={OVERRIDE: value})
    machine.gpus[0].arch = claimed
    return machine


@pytest.mark.parametrize(
    ("real", "value", "claimed", "severity", "fix"),
    [
        ("gfx1101", "11.0.0", "gfx1100", "warning", f"`unset {OVERRIDE}`: this PyTorch has"),
        ("gfx1103", "11.0.0", "gfx1100", "warning", f"{OVERRIDE}=11.0.2"),  # the same registers
        ("gfx1031", "10.3.0", "gfx1030", "warning", "once you have a PyTorch with kernels"),
        ("gfx1101", "10.3.0", "gfx1030", "error", f"`unset {OVERRIDE}`"),
        ("gfx1031", "11.0.0", "gfx1100", "error", f"{OVERRIDE}=10.3.0"),
        ("gfx942", "9.0.10", "gfx90a", "error", f"`unset {OVERRIDE}`"),
    ],
)
def test_an_override_hides_the_real_chip(real, value, claimed, severity, fix, tmp_path):
    machine = disguised(tmp_path, real, value, claimed)
    finding = machine.finding("override", severity)
    assert re.search(rf"the {real} \(\d+ CUs\) pass for a {claimed}", finding.problem)
    assert ("fewer registers" in finding.problem) == (real == "gfx1103")
    assert fix in finding.fix
    assert f"{real} as {claimed}" in str(machine.diagnosis())


def test_an_override_that_names_the_real_chip_is_harmless(tmp_path):
    assert disguised(tmp_path, "gfx90a", "9.0.10", "gfx90a").diagnosis().findings == []


@pytest.mark.parametrize("value", ["gfx1100", "11.0", "", "11.0.0 "])
def test_an_override_that_rocm_rejects(value, machine):
    machine.change_host(variables={OVERRIDE: value})
    machine.gpus = []
    assert repr(value) in machine.finding("override", "error").problem


def test_an_override_reaches_every_visible_gpu_unless_it_names_a_node(tmp_path):
    machine = Machine(tmp_path, "gfx1100", "gfx1036")
    machine.change_host(variables={OVERRIDE: "11.0.0"})
    machine.gpus[1].arch = "gfx1100"
    assert "It applies to every GPU" in machine.finding("override", "error").fix
    machine.change_host(variables={OVERRIDE: "11.0.0", f"{OVERRIDE}_2": "10.3.6"})
    assert machine.diagnosis().findings == []
    machine.change_host(variables={OVERRIDE: "11.0.0", "ROCR_VISIBLE_DEVICES": "0"})
    del machine.gpus[1]
    assert machine.diagnosis().findings == []


def test_an_override_where_there_is_no_driver_to_ask(tmp_path):
    machine = disguised(tmp_path, "gfx1101", "11.0.0", "gfx1100")
    shutil.rmtree(tmp_path / "sys")
    machine.write("dev/dxg")
    assert "may hide the real chip" in machine.finding("override", "warning").problem


@pytest.mark.parametrize(
    ("archs", "shown", "fix"),
    [
        (["gfx1100", "gfx1036"], None, "0"),
        (["gfx1036", "gfx1100", "gfx1101"], None, "1,2"),
        (["gfx1100", "gfx1103"], None, "0"),  # which only some builds support
        (["gfx1100", "gfx1036"], "3, 1", "3"),
    ],
)
def test_an_integrated_gpu_turns_off_hipblaslt(archs, shown, fix, tmp_path):
    machine = Machine(tmp_path, *archs)
    machine.torch.accepts_hipblaslt = False
    machine.change_host(variables={"HIP_VISIBLE_DEVICES": shown} if shown else {})
    (finding,) = [each for each in machine.diagnosis().findings if each.trap != "unlisted-chip"]
    assert (finding.trap, finding.fix) == ("integrated-gpu", f"Set HIP_VISIBLE_DEVICES={fix}.")
    assert re.search(r"off for GPU \d \(AMD Radeon RX 7900 XT.* sees .*gfx1\d+3", finding.problem)


def test_an_integrated_gpu_alone_takes_nothing_from_another(tmp_path):
    machine = Machine(tmp_path, "gfx1103")
    machine.torch.accepts_hipblaslt = False
    assert machine.diagnosis().findings == []


@pytest.fixture
def refuse(machine, monkeypatch):
    """Permissions would not stop a test that runs as root."""

    def refuse(number, *names, group="render"):
        def opening(path, *args, real=os.open, **kwargs):
            if Path(path).name in names:
                raise OSError(number, os.strerror(number))
            return real(path, *args, **kwargs)

        monkeypatch.setattr(os, "open", opening)
        monkeypatch.setattr(driver, "_group", lambda file: group)
        machine.gpus = []

    return refuse


@pytest.mark.parametrize("name", ["kfd", "renderD128"])
def test_no_permission_for_a_device(name, machine, refuse):
    refuse(errno.EACCES, name)
    finding = machine.finding("kfd-access", "error")
    assert name in finding.problem
    assert "sudo usermod -aG render $USER" in finding.fix
    machine.write(".dockerenv")
    assert "--group-add" in machine.finding("kfd-access", "error").fix


def test_nobody_is_told_to_join_roots_group(machine, refuse):
    refuse(errno.EACCES, "kfd", group="root")
    assert "udev" in machine.finding("kfd-access", "error").fix


def test_a_cgroup_refuses_the_device(machine, refuse):
    refuse(errno.EPERM, "kfd")
    assert "job scheduler" in machine.finding("kfd-access", "error").fix


def test_a_container_without_the_devices(machine):
    """Its sysfs is the host's, but a GPU's node cannot be read."""
    shutil.rmtree(machine.root / "dev")
    (machine.root / NODES / "1/properties").unlink()
    machine.write(".dockerenv")
    machine.gpus = []
    finding = machine.finding("kfd-access", "error")
    assert finding.problem.startswith("/dev/kfd does not exist")
    assert "--device /dev/kfd --device /dev/dri" in finding.fix


def test_a_container_with_one_of_the_gpus_is_healthy(tmp_path):
    machine = Machine(tmp_path, "gfx942", "gfx942")
    (tmp_path / "dev/dri/renderD129").unlink()
    del machine.gpus[1]
    assert machine.diagnosis().findings == []


def test_no_driver(machine):
    shutil.rmtree(machine.root / "sys/class")
    machine.gpus = []
    assert "modprobe amdgpu" in machine.finding("driver", "error").fix


def test_a_gpu_that_torch_does_not_see(machine):
    machine.gpus = []
    assert "dmesg" in machine.finding("no-gpu", "error").fix
    machine.change_host(variables={"HIP_VISIBLE_DEVICES": "1"})
    assert "unset HIP_VISIBLE_DEVICES" in machine.finding("no-gpu", "error").fix


def read_compilers(machine):
    found = host.read_host()
    names = "c_compiler", "c_fault", "has_python_headers", "cpp_compiler"
    machine.change_host(**{name: getattr(found, name) for name in names})


def test_no_host_compiler(machine, monkeypatch):
    monkeypatch.setenv("PATH", str(machine.root))
    monkeypatch.delenv("CC", raising=False)
    read_compilers(machine)
    machine.gpus[0].kernels["triton"] = "RuntimeError: Failed to find C compiler"
    assert "apt install build-essential" in machine.finding("host-compiler", "error").fix
    monkeypatch.setenv("CC", "ccache gcc")
    read_compilers(machine)
    assert "ccache gcc cannot be run" in machine.finding("host-compiler", "error").problem


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_no_python_headers(machine, monkeypatch):
    monkeypatch.setattr(host, "_python_headers", lambda: machine.root)
    read_compilers(machine)
    finding = machine.finding("host-compiler", "error")
    assert "Python.h: No such file" in finding.problem
    assert "apt install python3.12-dev" in finding.fix


def test_a_chip_that_torch_has_no_kernels_for(tmp_path):
    machine = Machine(tmp_path, "gfx1103")
    machine.gpus[0].kernels = {"torch": "HIP error: invalid device function"}
    assert f"{OVERRIDE}=11.0.2" in machine.finding("kernels", "error").fix


@pytest.mark.parametrize(("cus", "words"), [(40, "careful defaults"), (None, "stock Inductor")])
def test_a_chip_that_we_do_not_list(cus, words, tmp_path):
    machine = Machine(tmp_path, "gfx1036")
    machine.gpus[0].cus = cus
    assert words in machine.finding("unlisted-chip", "warning").problem


def test_a_link_without_atomics_matters_from_triton_3_7(machine):
    machine.gpus[0].can_print = False
    assert machine.diagnosis().findings == []
    machine.triton.version = "3.8.0"
    machine.change_host(triton_pin="triton-rocm==3.8.0")
    assert "kernels='hip'" in machine.finding("pcie-atomics", "warning").fix


def test_broken_libraries(machine):
    (gpu,) = machine.gpus
    gpu.blas[0].fault, gpu.blas[0].probed = "it needs ROCm 6.3", False
    assert machine.diagnosis().findings == []
    gpu.blas[1].fault = "it ended its process"
    assert "but eager PyTorch calls it" in machine.finding("blas", "warning").problem
    gpu.blas, gpu.unanswered = [], {"attention": "it hung"}
    assert "kernels='triton'" in machine.finding("attention", "warning").fix
    gpu.unanswered, gpu.kernels["hip"] = {}, "libhiprtc could not be loaded"
    assert "libhiprtc" in machine.finding("hip-compiler", "warning").problem


def test_the_cache_is_read_and_left_as_it_is(machine, monkeypatch):
    def read(directory):
        monkeypatch.setenv("INDUCTOR_ROCM_CACHE_DIR", str(directory))
        machine.change_host(cache=host.read_host().cache)

    read(machine.root / "new")
    assert (machine.diagnosis().findings, (machine.root / "new").exists()) == ([], False)
    read(machine.root / "dev/kfd/cache")
    assert "INDUCTOR_ROCM_CACHE_DIR" in machine.finding("cache", "warning").fix
    sample = shutil.copytree(Path(__file__).parents[2] / "cache/samples/v1", machine.root / "old")
    (damaged := sample / "tuning" / f"{'0' * 32}.tuning.json").write_text("{")
    read(sample)
    assert "cache verify" in machine.finding("cache", "warning").fix
    assert (machine.host.cache.entries, damaged.exists()) == (4, True)


@pytest.mark.parametrize("variable", ["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"])
def test_an_unwritable_build_cache_is_not_blamed_on_torch(variable, machine, monkeypatch):
    monkeypatch.setenv(variable, str(machine.root / "dev/kfd/cache"))
    machine.change_host(build_cache_faults=host.read_host().build_cache_faults)
    machine.gpus[0].kernels["triton"] = "NotADirectoryError"
    if "INDUCTOR" in variable:
        machine.torch.seam_fault = "Inductor cannot be imported: NotADirectoryError"
    assert machine.finding("cache", "error").fix.startswith(f"Set {variable} ")


def test_only_our_variables_are_shown_and_they_are_checked(machine, monkeypatch):
    for name in ("INDUCTOR_ROCM_TUNE", "HSA_TOKEN", "INDUCTOR_ROCM_TOKEN", f"{OVERRIDE}_1_X"):
        monkeypatch.setenv(name, "ful")
    found = host.read_host()
    assert [name for name, value in found.variables.items() if value == "ful"] == [
        "INDUCTOR_ROCM_TUNE"
    ]
    machine.change_host(option_fault=found.option_fault)
    assert "did you mean 'full'" in machine.finding("options", "error").problem


@pytest.mark.parametrize(
    ("name", "usual"),
    [(OVERRIDE, "gfx1100"), ("HIP_VISIBLE_DEVICES", "0, 1"), ("TRITON_INTERPRET", "True")],
)
def test_an_odd_value_of_another_programs_variable_is_not_shown(name, usual, monkeypatch):
    monkeypatch.setattr(host, "_build_extension", lambda compiler: "")
    monkeypatch.setenv(name, usual)
    assert host.read_host().variables[name] == usual
    monkeypatch.setenv(name, "opensesame")
    assert host.read_host().variables[name].startswith("digest:")


@pytest.mark.parametrize("variable", [("INDUCTOR_ROCM_ARCH", "MI300X"), ("TRITON_INTERPRET", "1")])
def test_a_variable_that_stops_every_compile(variable, machine):
    machine.change_host(variables={"INDUCTOR_ROCM_ARCH": "RX 7800 XT", "TRITON_INTERPRET": "0"})
    assert machine.diagnosis().findings == []
    machine.change_host(variables=dict([variable]))
    assert machine.finding("options", "error").fix == f"Run `unset {variable[0]}`."


def test_the_manual_lists_every_trap():
    sources = "".join(file.read_text() for file in Path(facts.__file__).parent.glob("*_traps.py"))
    manual = (Path(__file__).parents[3] / "docs/guide/troubleshooting.md").read_text()
    cells = re.findall(r"^\| `.*?\|", manual.partition("## selftest")[0], re.MULTILINE)
    listed = re.findall(r"[a-z-]+", " ".join(cells))
    assert set(listed) == set(re.findall(r'Finding\(\s*"([\w-]+)"', sources))


@pytest.mark.parametrize(
    ("name", "fix"),
    [
        ("INDUCTOR_ROCM_ENABLED", "Did you mean INDUCTOR_ROCM_ENABLE?"),
        ("INDUCTOR_ROCM_CACHEDIR", "Did you mean INDUCTOR_ROCM_CACHE_DIR?"),
        ("TORCHINDUCTOR_ROCM_TUNE", "Did you mean INDUCTOR_ROCM_TUNE?"),
        ("INDUCTOR_ROCM_DISABLE", "Ours are INDUCTOR_ROCM_ARCH, "),
    ],
)
def test_a_misspelt_variable(name, fix, machine, monkeypatch):
    monkeypatch.setenv(name, "a-secret")
    machine.change_host(unknown_variables=host._unknown_variables(), variables=host._variables())
    finding = machine.finding("options", "warning")
    assert name in finding.problem
    assert fix in finding.fix
    assert "a-secret" not in json.dumps(machine.diagnosis().to_dict())


@pytest.mark.parametrize(
    ("variables", "has_autoload", "words"),
    [({host.AUTOLOAD: "0"}, True, host.AUTOLOAD), ({}, False, "pip has not registered")],
)
def test_a_switch_that_torch_never_reads(variables, has_autoload, words, machine):
    machine.change_host(variables=variables, has_autoload=has_autoload)
    assert not machine.diagnosis().findings
    machine.change_host(variables=variables | {"INDUCTOR_ROCM_ENABLE": "1"})
    assert words in machine.finding("switch", "error").problem
