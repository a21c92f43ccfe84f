"""A transformer block, from the probe to a warm restart."""

import os
import warnings

import pytest
import torch
import torch.nn.functional as F
from harness import assert_accurate, in_float64
from standin.pytorch import rocm
from torch._dynamo.utils import counters

from inductor_rocm.cache import probes
from inductor_rocm.cache.entry import Outcome, Status
from inductor_rocm.cache.store import Store
from inductor_rocm.heuristics.gemm.hip import HipGemmConfig
from inductor_rocm.heuristics.targets import MIB
from inductor_rocm.tuning.vendor import support

pytestmark = pytest.mark.rocm_runtime


class Block(torch.nn.Module):
    """All its layers have one shape, as each problem takes a few builds."""

    def __init__(self, width=64):
        super().__init__()
        self.norm = torch.nn.LayerNorm(width)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(6))

    def forward(self, x):
        *projections, out, up, down = self.layers
        h = self.norm(x)
        q, k, v = (each(h).unflatten(-1, (2, -1)).transpose(1, 2) for each in projections)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + out(heads.transpose(1, 2).flatten(2))
        return x + down(F.gelu(up(self.norm(x))))


def run_block(**options):
    """Compile and check it. Return the kernels of one more call, and the cache's entries."""
    torch.compiler.reset()
    torch.manual_seed(0)
    block, x = Block().half(), torch.randn(1, 48, 64).half()
    compiled = torch.compile(block, backend="inductor_rocm", fullgraph=True, options=options)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", module="inductor_rocm")
        compiled(x)
        rocm.device.launches.clear()
        rocm.libraries.calls.clear()
        result = compiled(x)
        ran = [*rocm.device.launches, *rocm.libraries.calls]
        assert_accurate(result, block(x), in_float64(block)(x.double()))
    return ran, [entry for _, entry in Store().entries()]


def first_run(arch):
    ran, entries = run_block()
    assert {(e.key.arch, e.key.runtime, e.status) for e in entries} == {
        (arch, "rocm 7.2.0", Status.COMPLETE)
    }, entries
    assert not [trial for entry in entries for trial in entry.trials if trial.is_fault], entries
    (gemm,) = [e for e in entries if e.key.problem.startswith("addmm") and "|" not in e.key.problem]
    assert [trial.outcome for trial in gemm.libraries] == [Outcome.TIMED] * 2
    assert any(isinstance(t.config, HipGemmConfig) and t.seconds for t in gemm.trials), gemm
    assert any(entry.key.problem.startswith("attention") and entry.best for entry in entries)
    assert len(Store().ids(probes.SUFFIX)) == 1
    assert rocm.device.timings
    assert not [name for name in ran if "blas" in name], ran  # the libraries' clock is slower
    return ran


def restart():
    ran, _ = run_block()
    assert (rocm.device.timings, counters["inductor"]["fxgraph_cache_hit"]) == (0, 1)
    return ran


def with_little_memory(cache):
    """The card has room for the libraries' workspaces, the slack and half a MiB."""
    os.environ["INDUCTOR_ROCM_CACHE_DIR"] = cache
    memory, timings = rocm.device.memory, rocm.device.timings
    room = support.workspace_bytes(rocm.device.card.target.chip) + 4 * MIB + MIB // 2
    memory.total = memory.used + int(room / 0.9)
    _, entries = run_block()
    assert {entry.status for entry in entries} == {Status.COMPLETE}, entries
    assert rocm.device.timings > timings
    assert memory.refusals == 0


@pytest.mark.parametrize(
    ("card", "arch", "layout"),
    [
        pytest.param("RX 7900 XTX", "gfx1100", "classic", marks=pytest.mark.sweep),
        ("RX 9070 XT", "gfx1201", "therock"),
        ("MI300X", "gfx942", "classic"),
    ],
)
def test_a_block_is_tuned_once(card, arch, layout, new_machine, tmp_path):
    with new_machine(card, home=tmp_path, layout=layout) as machine:
        ran = machine.run(first_run, arch)
        machine.run(with_little_memory, str(tmp_path / "another cache"))
    with new_machine(card, home=tmp_path, layout=layout) as machine:
        assert machine.run(restart) == ran
