"""What the tuner chooses, and when it trusts its cache."""

import io
import json
import socket
import sys

import pytest
import torch
from harness import DEVICE, ON_GPU, ROOT, assert_matches_eager, needs_gpu, python, randn
from rig import TARGET, task_of
from torch._dynamo.utils import counters

from inductor_rocm import cli
from inductor_rocm.cache.entry import Outcome, Status
from inductor_rocm.cache.store import Store
from inductor_rocm.ops.gemm.shapes import dense_problem
from inductor_rocm.runtime.emulated import EmulatedRuntime
from inductor_rocm.tuning.keys import cache_key
from inductor_rocm.tuning.race import race

PROBLEM = dense_problem((40, 48, 64), "fp16", "rr", bias=False)
OURS_WINS = {0: 2e-5, 1: 1e-5, 2: 3e-5, "library": 5e-5}


def run(rig, function=torch.mm, rows=40, **options):
    counters.clear()
    assert_matches_eager(rig.compile(function, **options), function, randn(rows, 64), randn(64, 48))


def entries():
    return [entry for _, entry in Store().entries()]


def activated(a, b):
    return (a @ b).relu()


def normalised(a, b):
    return (a @ b + 1).softmax(-1)


@pytest.mark.parametrize(
    ("library", "function", "ours"),
    [
        (11e-6, torch.mm, True),
        (10.1e-6, torch.mm, False),  # a tie
        (9.9e-6, activated, True),  # the library would need a second kernel
        (9.9e-6, normalised, False),  # there is a second kernel either way
        (8e-6, activated, False),
    ],
)
def test_the_library_keeps_its_place_unless_beaten(library, function, ours, rig, launches):
    rig.claimed_seconds = OURS_WINS | {"library": library}
    run(rig, function)
    (entry,) = entries()
    assert entry.best.config == PROBLEM.ranked(TARGET)[1]
    assert rig.built == [0, 1, 2]
    assert len(launches.gemms) == ours


def test_full_tries_eight_and_then_the_winners_neighbours(rig):
    rig.claimed_seconds = dict.fromkeys(range(1000), 9e-5) | {5: 1e-5}
    entry = rig.tune(PROBLEM, tune="full")
    ranked = PROBLEM.ranked(TARGET)
    assert rig.built[:8] == list(range(8))
    assert entry.best.config == ranked[5]
    assert rig.built[8:]
    for place in rig.built[8:]:
        assert len(vars(ranked[place]).items() - vars(ranked[5]).items()) == 1


def test_clear_losers_are_dropped_early():
    class Clock:
        def round(self, launches):
            return {key: launch() for key, launch in launches.items()}

    calls = []
    times = {"library": 9e-5, "best": 1e-5, "close": 1.05e-5, "behind": 1.2e-5, "hopeless": 5e-5}
    launches = {key: lambda key=key: calls.append(key) or times[key] for key in times}
    assert race(Clock(), launches, libraries=["library"], out_of_time=lambda: False) == times
    assert [calls.count(key) for key in times] == [21, 21, 21, 5, 2]

    del launches["close"]
    for seconds, rounds in [(9e-5, 7), (1.05e-5, 21)]:
        times["library"] = seconds
        calls.clear()
        race(Clock(), launches, libraries=["library"], out_of_time=lambda: False)
        assert calls.count("library") == calls.count("best") == rounds


def test_a_graphs_problems_are_built_together_and_each_once(rig):
    def three(a, b):
        return (a @ b).sin() @ b.T @ b

    run(rig, three)
    assert len(entries()) == len(rig.plans) == 2
    rig.built.clear()
    others = [dense_problem((m, 48, 64), "fp16", "rr", bias=False) for m in (20, 24)]
    rig.tune(others[0], others)
    assert len(rig.built) == 6


def test_a_warm_cache_times_nothing_and_a_full_entry_serves_quick(rig, monkeypatch):
    monkeypatch.setattr("inductor_rocm.tuning.job._COUNTS", {"quick": (1, 1), "full": (2, 3)})
    quick = rig.tune(PROBLEM)
    full = rig.tune(PROBLEM, tune="full")
    assert (quick.effort, full.effort) == ("quick", "full")
    rig.rounds = 0
    assert rig.tune(PROBLEM) == rig.tune(PROBLEM, tune="full") == full
    assert rig.rounds == 0


@pytest.mark.parametrize(("rows", "count"), [(1, 3), (40, 1)])
def test_more_of_hips_configs_are_timed_for_a_few_rows(rig, rows, count):
    if ON_GPU and rows > 1 and not TARGET.chip.matrix_unit:
        pytest.skip("HIP's tiled kernel is for AMD's matrix units")
    rig.offers_hip = True
    entry = rig.tune(dense_problem((rows, 48, 64), "fp16", "rc", bias=False))
    assert sum(str(x.config).startswith("hip") and bool(x.seconds) for x in entry.trials) == count


def test_nearby_dynamic_sizes_share_an_entry(rig):
    for rows, count in ((40, 1), (60, 1), (70, 2)):
        a, b = randn(rows, 64), randn(64, 48)
        torch._dynamo.mark_dynamic(a, 0)
        assert_matches_eager(rig.compile(torch.mm, fx_graph_cache=False), torch.mm, a, b)
        assert len(entries()) == len(rig.plans) == count


def test_the_key_holds_what_a_time_depends_on(monkeypatch):
    def key(problem=PROBLEM, target=TARGET, **options):
        return cache_key(task_of(problem, EmulatedRuntime("cpu", target), **options))

    keys = [key(), key(blas="none"), key(target=type(TARGET)(**vars(TARGET) | {"cus": 2}))]
    for dtype, layout, bias in [
        ("bf16", "rr", 0),
        ("fp32", "rr", 0),
        ("tf32", "rr", 0),
        ("fp16", "rc", 0),
        ("fp16", "rr", 1),
    ]:
        keys.append(key(dense_problem((40, 48, 64), dtype, layout, bias)))
    monkeypatch.setenv("TRITON_CACHE_DIR", "/elsewhere")
    assert key(tune="full", memory_budget="1MiB") == keys[0]
    monkeypatch.setenv("AMDGCN_USE_BUFFER_OPS", "0")
    keys.append(key())
    monkeypatch.setattr("triton.__version__", "9.9")
    keys.append(key())
    monkeypatch.setattr("inductor_rocm.ops.gemm.launches.triton_source", lambda *_, **__: "changed")
    keys.append(key())
    assert len(set(keys)) == len(keys)


def test_an_untimed_choice_is_improved_though_inductor_saw_the_graph(rig, launches):
    rig.claimed_seconds, rig.free_bytes = OURS_WINS, 2**20
    run(rig)
    assert [entry.status for entry in entries()] == [Status.UNTIMED]
    assert len(launches.gemms) == 1  # there was no room to probe the library either
    launches.clear()
    rig.free_bytes = 2**30
    run(rig)
    assert [entry.status for entry in entries()] == [Status.COMPLETE]
    run(rig)
    assert counters["inductor"]["fxgraph_cache_hit"] == 1
    assert len(launches.gemms) == 2


def test_a_poorer_run_keeps_the_better_entry_but_not_its_graph(rig):
    quick = rig.tune(PROBLEM)
    assert not rig.tuner.is_provisional
    assert rig.tune(PROBLEM, tune="full", time_budget=0) == quick
    assert rig.tuner.is_provisional
    assert entries() == [quick]


def test_a_cut_short_result_is_marked_and_improved(rig, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("inductor_rocm.tuning.job.Job._out_of_time", lambda _: rig.rounds > 0)
        entry = rig.tune(PROBLEM, tune="full")
    assert (entry.status, rig.rounds) == (Status.CUT_SHORT, 1)
    assert entry.best
    assert rig.tune(PROBLEM).status is Status.COMPLETE


def test_a_reduced_result_stands_until_the_whole_problem_fits(rig):
    wide = dense_problem((16, 16, 2**17), "fp16", "rc", bias=False)
    reduced = rig.tune(wide, blas="none", memory_budget="6MiB")
    assert reduced.status is Status.REDUCED
    assert reduced.work_fraction <= 1 / 4
    assert reduced.timed_problem == str(rig.plans[-1].problem)
    assert rig.tune(wide, blas="none", memory_budget="7MiB") == reduced
    if ON_GPU:  # emulating the whole of it would take a while
        assert rig.tune(wide, blas="none").status is Status.COMPLETE


def test_clearing_and_importing_reach_graphs_that_inductor_has_cached(rig, launches, tmp_path):
    def gemms():
        launches.clear()
        run(rig)
        return len(launches.gemms)

    rig.claimed_seconds = OURS_WINS
    assert gemms() == 1
    assert cli.main(["cache", "export", str(tmp_path / "ours.json")]) == 0
    rig.claimed_seconds = OURS_WINS | {"library": 5e-6}
    assert (gemms(), counters["inductor"]["fxgraph_cache_hit"]) == (1, 1)
    assert cli.main(["cache", "clear"]) == 0
    assert gemms() == 0
    assert (
        cli.main(["cache", "clear"])
        == cli.main(["cache", "import", str(tmp_path / "ours.json")])
        == 0
    )
    rig.rounds = 0
    assert (gemms(), rig.rounds) == (1, 0)


def test_an_imported_config_that_the_chip_cannot_hold_is_not_used(rig):
    entry = rig.tune(PROBLEM)
    huge = type(entry.best.config)(
        block_m=1024, block_n=1024, block_k=1024, num_warps=1, num_stages=1
    )
    trial = type(entry.best)(config=huge, outcome=Outcome.BEST, seconds=1e-6)
    assert Store().put(type(entry)(**vars(entry) | {"trials": (trial,)}))
    assert rig.tune(PROBLEM).best.config in PROBLEM.ranked(TARGET)


def test_a_cache_that_cannot_be_written_costs_only_the_caching(
    rig, launches, monkeypatch, tmp_path
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("INDUCTOR_ROCM_CACHE_DIR", str(tmp_path / "file" / "cache"))
    rig.claimed_seconds = OURS_WINS
    with pytest.warns(UserWarning, match="cannot write"):
        run(rig, fx_graph_cache=False)
    assert launches.gemms


def test_the_users_tensors_and_random_state_are_untouched(rig):
    def update(total, a, b):
        total += a @ b
        return total.sum(-1)

    total, a, b = randn(40, 48), randn(40, 64), randn(64, 48)
    before, expected = [a.clone(), b.clone()], total + a @ b
    generator = torch.cuda if ON_GPU else torch
    state = generator.get_rng_state()
    with torch.autocast(DEVICE, torch.float16):
        rig.compile(update, max_autotune_pointwise=True)(total, a, b)
    assert rig.rounds
    assert torch.equal(generator.get_rng_state(), state)
    torch.testing.assert_close([a, b], before, rtol=0, atol=0)
    torch.testing.assert_close(total, expected, rtol=0, atol=2**-5)  # a rounding, at 32 to 64


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(is_terminal, rig, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    rig.tune(PROBLEM)
    assert ("tuned 0 of 1, now mm fp16 40x48x64" in stream.getvalue()) == is_terminal
    assert stream.getvalue()[-4:] == ("   \r" if is_terminal else "")  # the line is wiped


def test_two_ranks_tune_each_problem_once_between_them(tmp_path):
    script = ROOT / "test" / "tuning" / "ddp_rank.py"
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    python(
        *launch, f"--master-port={free_port()}", script, tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"}
    )
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert sorted(first["tuned"] + second["tuned"]) == sorted(e.key.problem for e in entries())
    assert len(entries()) == 5
    assert first["gemms"] == second["gemms"] != []
    assert first["weights"] == second["weights"]
    assert first["losses"][-1] < first["losses"][0]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["64x64"], "2048x4096x4096"),
        (["0x64x64"], "positive"),
        (["8x8x8", "-o", "tune=off"], "nothing to do"),
    ],
)
def test_the_tune_command_misused(arguments, words, capsys):
    assert cli.main(["tune", *arguments]) == 2
    assert words in capsys.readouterr().err


def test_the_tune_command_without_a_gpu(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert cli.main(["tune", "64x64x64"]) == 1
    assert "cache export" in capsys.readouterr().err


@pytest.mark.parametrize("rows", [1, 40])
def test_a_named_shape_is_the_problem_that_a_linear_layer_lowers_to(rows, rig):
    entry = rig.tune(dense_problem((rows, 48, 64), "fp16", "rc", bias=True))
    layer = torch.nn.Linear(64, 48).to(DEVICE).half()
    with torch.no_grad():
        assert_matches_eager(rig.compile(layer), layer, randn(rows, 64))
    assert entries() == [entry]


@needs_gpu
def test_the_tune_command_warms_a_later_compile(rig, tmp_path, capsys):
    (tmp_path / "model.py").write_text(
        "import torch\n"
        "def build():\n"
        "    layer = torch.nn.Linear(64, 48, bias=False).cuda().half()\n"
        "    return layer, torch.randn(40, 64).cuda().half()\n"
    )
    subjects = ["2x32x32x32", f"{tmp_path}/model.py:build"]
    assert cli.main(["tune", *subjects, "--backward", "--quick", "--json"]) == 0
    assert [entry["status"] for entry in json.loads(capsys.readouterr().out)] == ["complete"] * 3
    rig.rounds = 0
    layer = torch.nn.Linear(64, 48, bias=False).cuda().half()
    rig.compile(layer)(randn(40, 64)).backward(randn(40, 48))
    assert rig.rounds == 0
