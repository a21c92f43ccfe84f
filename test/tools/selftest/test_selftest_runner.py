"""The runner and the command, with a mock in the worker's place."""

import errno
import json
import os
import signal
import sys
from pathlib import Path

import pytest
from simulated import Machine

from inductor_rocm.cli import main, selftest
from inductor_rocm.tools import report_file
from inductor_rocm.tools.doctor.facts import Torch
from inductor_rocm.tools.selftest import runner
from inductor_rocm.tools.selftest.report import FORMAT, Report
from inductor_rocm.tools.selftest.results import SKIPPED, Result


@pytest.fixture(autouse=True)
def _mock_worker(tmp_path, monkeypatch):
    command = [sys.executable, Path(__file__).with_name("mock_worker.py"), tmp_path]
    monkeypatch.setattr(runner, "COMMAND", command)
    monkeypatch.chdir(tmp_path)


def run(*checks, jobs=1, timeout=60):
    found = []
    runner.Runner("cuda:0", timeout=timeout, on_result=found.append).run(checks, jobs=jobs, cores=1)
    assert sorted(result.check for result in found) == sorted(checks)
    return {result.check: result for result in found}


def test_workers_take_turns_on_the_gpu():
    results = run(*map(str, range(24)), jobs=4)
    assert {result.status for result in results.values()} == {"passed"}


@pytest.mark.parametrize(
    ("check", "status", "detail"),
    [
        (
            "build:aborts",
            "crashed",
            "while building it: Aborted: Memory access fault by GPU node-1",
        ),
        ("run:raises", "error", "while running it: RuntimeError: planted"),
        (
            "build:is killed",
            "not run",
            "while building it: Killed, from outside. If memory is short, give fewer --jobs.",
        ),
        ("run:hangs", "hung", "while running it: no answer in 2 s"),
        ("time:aborts", "crashed", "while timing it: Aborted: Memory access fault by GPU node-1"),
    ],
)
def test_the_next_check_gets_a_fresh_process(check, status, detail):
    results = run("before", check, "after", timeout=2)
    assert (results[check].status, results[check].detail) == (status, detail)
    assert results["before"].status == results["after"].status == "passed"
    assert results["before"].detail != results["after"].detail
    for name in ("before", "after"):
        with pytest.raises(ProcessLookupError):
            os.kill(int(results[name].detail), 0)


@pytest.mark.parametrize("fault", ["aborts", "raises"])
def test_a_librarys_fault_is_not_ours(fault):
    (result,) = run(f"library:{fault}").values()
    assert (result.status, result.failed, bool(result.library_fault)) == ("passed", False, True)


def test_a_check_is_not_blamed_for_anothers_reset_of_the_gpu():
    results = run(":after a reset", "build:waits", "run:resets", jobs=2)
    assert results["run:resets"].status == "crashed"
    assert results[":after a reset"].status == "passed"


def test_a_worker_that_cannot_start(tmp_path):
    (tmp_path / "broken").touch()
    for result in run("one", "two", "three", jobs=2).values():
        assert (result.status, result.failed) == ("not run", True)
        assert "ImportError: planted" in result.detail


def test_an_interruption_ends_the_workers():
    def interrupt(result):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        runner.Runner("gfx1100", timeout=600, on_result=interrupt).run(
            ["fine", "run:hangs"], jobs=2, cores=1
        )


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path / "root", "gfx1101", "gfx942")
    monkeypatch.setattr(selftest, "gather", lambda routes: machine.facts())
    return machine


def report():
    return json.loads(Path("inductor-rocm-selftest.json").read_text())


def test_a_group_of_checks_on_the_second_gpu(machine, capsys):
    assert main(["selftest", "conv", "gemm/fp8", "--gpu", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == report()
    convolutions = "dense depthwise small-groups transposed backward depthwise-backward"
    names = ["gemm/fp8", *(f"conv/{each}" for each in convolutions.split())]
    assert [check["check"] for check in report()["checks"]] == names
    assert [report()[key] for key in ("ok", "emulated", "gpu", "arch")] == [
        True,
        False,
        1,
        "gfx942",
    ]


def test_without_a_gpu_it_is_emulated(machine, tmp_path, capsys):
    machine.root, machine.gpus, machine.torch = tmp_path, [], Torch(version="2.11.0")
    assert main(["selftest", "gemm/fp16"]) == 0
    assert "1 passed, emulated for gfx1100" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("torch", "trap"), [(Torch(), "torch"), (Torch(version="2.11.0"), "torch-build")]
)
def test_a_gpu_that_cannot_be_used_fails_and_still_gets_a_report(torch, trap, machine, capsys):
    machine.gpus, machine.torch = [], torch
    assert main(["selftest"]) == 1
    assert "install PyTorch for ROCm" in " ".join(capsys.readouterr().err.split())
    assert (report()["ok"], report()["machine"]["findings"][0]["trap"]) == (False, trap)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("gem", "did you mean 'gemm'"),
        ("--arch=gfx110", "unknown arch"),
        ("--gpu=2", "torch sees 2"),
        ("--gpu=-1", "no GPU -1"),
        ("--jobs=0", "1 or more"),
        ("--timeout=nan", "invalid --timeout"),
        ("--report=absent/report.json", "Name another file"),
        ("--report=.", "name a file"),
        ("--report=-", "--json prints"),
    ],
)
def test_misuse(arguments, words, machine, capsys):
    assert main(["selftest", arguments]) == 2
    assert words in capsys.readouterr().err
    assert not Path("inductor-rocm-selftest.json").exists()


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_ends_a_hung_worker_and_keeps_the_results(name, machine, monkeypatch, capsys):
    monkeypatch.setattr(selftest, "_chosen", lambda wanted: ["fine", f"run:{name}", "later"])
    number = signal.Signals[name]
    usual = signal.default_int_handler if name == "SIGINT" else signal.SIG_DFL
    inherited = signal.signal(number, usual)  # a background job ignores some
    try:
        with pytest.raises(SystemExit) as ending:
            sys.exit(main(["selftest", "--jobs=1"]))
    finally:
        restored = signal.signal(number, inherited)
    assert (ending.value.code, restored) == (128 + number, usual)
    assert [check["status"] for check in report()["checks"]] == ["passed", "not run", "not run"]
    assert "2 not run, 1 passed" in capsys.readouterr().out
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("pid").read_text()), 0)


def test_a_disk_that_fills_up_costs_neither_the_results_nor_the_file(machine, monkeypatch, capsys):
    syncs = []

    def sync(descriptor):
        syncs.append(descriptor)
        if len(syncs) > 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", sync)
    assert main(["selftest", "conv", "--jobs=1"]) == 1
    printed = capsys.readouterr()
    assert "6 passed" in printed.out
    assert printed.err.count("No space left") == 1
    assert [check["status"] for check in report()["checks"]] == ["passed", *["not run"] * 5]


def test_a_link_is_followed_and_the_null_device_is_left_alone(machine, monkeypatch):
    Path("link").symlink_to("inductor-rocm-selftest.json")
    assert main(["selftest", "gemm/fp16", "--report=link"]) == 0
    assert (Path("link").is_symlink(), report()["ok"]) == (True, True)
    monkeypatch.setattr(report_file.Destination, "write", None)
    assert main(["selftest", "gemm/fp16", f"--report={os.devnull}"]) == 0


@pytest.mark.parametrize("content", [b"print('mine')\n", b'{"format": "mine"}', b"[]", b"\xff\0"])
@pytest.mark.parametrize("way", ["default", "named", "link", "hard link"])
def test_a_file_that_is_not_a_report_is_left_whole(content, way, machine, capsys):
    (mine := Path("inductor-rocm-selftest.json")).write_bytes(content)
    Path("link").symlink_to(mine)
    os.link(mine, "hard link")
    flags = {"default": [], "named": [f"--report={mine}"]}.get(way, [f"--report={way}"])
    assert main(["selftest", "gemm/fp16", *flags]) == 1
    assert "is not a selftest's report" in capsys.readouterr().err
    assert {Path(name).read_bytes() for name in (mine, "link", "hard link")} == {content}


def test_an_earlier_report_is_kept_and_stays_private(machine):
    path, texts = Path("inductor-rocm-selftest.json"), []
    for checks in ("gemm/fp16", "GEMM/bf16_ragged,conv", "gemm/fp32"):
        assert main(["selftest", checks, "--jobs=1", "--timeout=2min"]) == 0
        texts.append(path.read_text())
        path.chmod(0o600)
    files = sorted(Path().glob("inductor-rocm-selftest*"))
    assert [file.read_text() for file in files] == texts
    assert {file.stat().st_mode & 0o777 for file in files} == {0o600}


def test_a_file_that_takes_the_reports_place_during_the_run_is_left_whole(machine):
    file, made = (
        report_file.ReportFile("mine", FORMAT),
        Report(machine.diagnosis(), None, "gfx1100", []),
    )
    file.create(made)
    Path("mine").write_text("notes")
    file.update(made)
    assert (Path("mine").read_text(), "not a selftest's report" in file.fault) == ("notes", True)


@pytest.mark.parametrize("name", ["pipe", "loop", "/dev/stdout", "/dev/fd/2", "link", "new/"])
def test_a_report_never_replaces_what_is_not_a_file(name, machine):
    os.mkfifo("pipe")
    Path("loop").symlink_to("loop")
    Path("link").symlink_to("/dev/stdout")
    assert main(["selftest", "gemm/fp16", f"--report={name}"]) == 2
    assert Path("pipe").is_fifo()
    assert Path("loop").is_symlink()


def test_a_run_of_nothing_but_skips_says_why_it_fails(machine):
    skipped = Report(machine.diagnosis(), None, "gfx1100", ["flex/forward"])
    skipped.results["flex/forward"] = Result("flex/forward", SKIPPED)
    assert (skipped.ok, str(skipped).endswith("counts as a failure.")) == (False, True)
