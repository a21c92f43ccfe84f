"""The kernel's paths and limits, and bad input."""

import pytest
import torch
import torch.nn.functional as F
from embedding_helpers import CHIPS, ROWS, batched, check, launching, ragged, table
from harness import DEVICE, ON_GPU, needs_clang, needs_gpu, on, python
from hip_helpers import access_bytes, assert_same
from test_hip_compilers import TARGETS, compiler_for
from torch import nn

import inductor_rocm
from inductor_rocm.emulator import KernelTrap
from inductor_rocm.heuristics.chips import CHIPS as ALL_CHIPS
from inductor_rocm.heuristics.embedding import bag_config
from inductor_rocm.runtime.hip.build import HipSpec
from inductor_rocm.runtime.hip.source import KernelSource

emulated_only = pytest.mark.skipif(ON_GPU, reason="an assertion would end this process's GPU work")


def summed(indices, weight, offsets):
    return F.embedding_bag(indices, weight, offsets, mode="sum")


class Tables(nn.Module):
    def __init__(self, count, rows, width):
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, width, mode="sum") for _ in range(count))

    def forward(self, features):
        return torch.cat([bags(*x) for bags, x in zip(self.tables, features, strict=True)], 1)


@pytest.mark.parametrize(
    "arch",
    [
        arch if arch == "gfx942" else pytest.param(arch, marks=pytest.mark.sweep)
        for arch in ALL_CHIPS
    ],
)
@needs_clang
def test_explain_shows_one_kernel_for_26_tables(arch):
    with torch.device("meta"):
        model = Tables(26, 1_000_000, 128)
        features = [
            [torch.empty(n, dtype=torch.int64) for n in (2048 * 20, 2048)] for _ in range(26)
        ]
    report = inductor_rocm.explain(model, (features,), arch=arch)
    (kernel,) = report.kernels
    assert (kernel.template, kernel.language, kernel.config["tables"]) == (
        "embedding_bag",
        "hip",
        26,
    )
    assert kernel.spills == 0
    assert ".amdhsa_private_segment_fixed_size 0" in kernel.assembly
    assert not report.library_calls
    inputs = 26 * (1_000_000 * 128 * 4 + 2048 * 21 * 8)
    assert report.peak_bytes == inputs + 26 * 2048 * 128 * 4  # no copy of a table or of a result


@pytest.mark.parametrize(("arch", "teams"), [("gfx1100", 8), ("gfx942", 16)])
def test_narrow_rows_and_short_bags_share_a_wave(arch, teams):
    chip = ALL_CHIPS[arch]
    narrow = bag_config(chip, width=16, itemsize=4, vector=4, length=20)
    assert chip.wave_size // narrow.lanes == teams
    short, long = (bag_config(chip, width=256, itemsize=4, vector=4, length=n) for n in (1, 2000))
    assert (short.lanes, long.lanes) == (chip.wave_size, chip.wave_size)
    assert short.bags > 1
    assert long.group_bags == 1


@on("gfx942", sweep=["gfx1100"])
def test_long_bags_keep_atens_rule_for_nans_and_ties(arch):
    """Some teams start at a NaN, at padding or at a tie. The last bag is in a wave's upper half."""
    weight = table(4).round()
    weight[:10, 0], weight[:, 1] = torch.nan, -torch.inf
    indices, offsets = ragged([3000, 2500, *[2] * 40, 2600])
    indices[0], indices[3000:3100], indices[3100] = 3, 20, 30

    def largest(weight):
        return F.embedding_bag(indices, weight, offsets, mode="max", padding_idx=20)

    weight.requires_grad_()
    with launching(1):
        results = batched(largest, arch)(weight), largest(weight)
    assert results[1][:2, 0].isnan().tolist() == [True, False]
    assert_same(*results)
    assert_same(*(torch.autograd.grad(result.sum(), weight) for result in results))


@on(sweep=CHIPS)
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_that_are_all_long_get_a_workgroup_each(arch, mode):
    def pool(indices, weight, offsets):
        return F.embedding_bag(indices, weight, offsets, mode=mode, padding_idx=7)

    indices, offsets = ragged([900, 0, 1, 1500])
    launched = check(pool, arch, indices, table(264, trains=True), offsets, tables=[1])
    assert "BAGS = 0;" in launched.hip[0].source.text


@on("gfx1100")
def test_16_bit_tables_are_loaded_16_bytes_at_a_time_and_summed_in_fp32(arch):
    weights = [
        torch.ones(ROWS, 64, device=DEVICE, dtype=t) for t in (torch.float16, torch.bfloat16)
    ]
    indices, offsets = ragged([4096, 1])
    with launching(2, alone=True) as launched:
        results = batched(lambda: [summed(indices, each, offsets) for each in weights], arch)()
    assert [result[:, 5].tolist() for result in results] == [[4096, 1]] * 2
    loads, stores = access_bytes(launched.hip[0])
    assert 16 in loads
    assert stores == {16}


@on(sweep=CHIPS[:2])
def test_hundreds_of_tables_take_a_few_launches(arch):
    model = Tables(300, ROWS, 4).to(DEVICE).requires_grad_(False)
    features = [ragged() for _ in range(300)]
    with launching(150, 150, alone=True):
        torch.testing.assert_close(batched(model, arch, dynamic=False)(features), model(features))


@on("gfx1100", sweep=CHIPS[1:])
def test_tables_past_4_gib(arch):
    """Only the rows that are read are ever touched, so on the CPU these take no memory."""
    wide = torch.empty(2**23 + 8, 128, device=DEVICE)
    tall = torch.empty(2**32 + 8, 1, device=DEVICE, dtype=torch.float16)
    calls = []
    for weight, dtype in (wide, torch.int32), (tall, torch.int64):
        rows = [len(weight) - 1, 7, len(weight) // 2 + 1, 0]
        for value, row in enumerate(rows):
            weight[row] = 10**value
        calls.append((torch.tensor(rows, device=DEVICE, dtype=dtype).view(2, 2), weight, None))
    with launching(2):
        results = batched(lambda: [summed(*call) for call in calls], arch)()
    assert [result[:, -1].tolist() for result in results] == [[11, 1100]] * 2


@on(sweep=["gfx1100"])
def test_the_last_offset_means_what_it_does_in_eager(arch):
    def pool(indices, weight, offsets):
        return F.embedding_bag(indices, weight, offsets, mode="sum", include_last_offset=True)

    indices, offsets = ragged([2, 3, 4])
    check(pool, arch, indices, table(), offsets, tables=[1])


@on(sweep=["gfx1100"])
def test_no_indices_at_all(arch):
    indices, offsets = ragged([0, 0, 0])
    check(summed, arch, indices, table(trains=True), offsets, tables=[1])


BAD_INDEX, BAD_OFFSETS = "an index is out of range", "offsets must start at 0, never decrease"


@emulated_only
@on("gfx942", sweep=["gfx1100", "gfx1201"])
def test_bad_input_is_an_error_and_stays_in_bounds(arch):
    """The emulator would raise `OutOfBounds` at a stray access."""
    compiled, weight = batched(summed, arch), table(128)
    faults = [(0, at, value, BAD_INDEX) for at in (1, 200) for value in (ROWS, -1, 2**32 + 1)]
    faults += [
        (1, *fault, BAD_OFFSETS) for fault in [(0, 1), (1, 9), (1, -4), (3, 309), (2, 2**40)]
    ]
    for tensor, at, value, message in faults:
        inputs = ragged([3, 2, 300, 3])
        inputs[tensor][at] = value
        with pytest.raises(RuntimeError, match=message) as caught:
            compiled(inputs[0], weight, inputs[1])
        assert isinstance(caught.value, KernelTrap)


FAULTY_CALL = """
import harness, torch
from embedding_helpers import batched, table
pool = batched(lambda *args: torch.nn.functional.embedding_bag(*args), None)
pool(torch.tensor({}).cuda(), table(), torch.tensor({}).cuda())
torch.cuda.synchronize()
"""


@needs_gpu
@pytest.mark.parametrize(
    ("indices", "offsets", "message"),
    [([1, ROWS, 2], [0, 1], BAD_INDEX), ([1, 2, 3], [0, 2, 1], BAD_OFFSETS)],
)
def test_bad_input_is_a_device_side_assertion(indices, offsets, message):
    done = python("-c", FAULTY_CALL.format(indices, offsets), check=False)
    assert done.returncode != 0
    assert message in done.stdout + done.stderr
    assert torch.version.hip or "device-side assert" in done.stderr


@needs_gpu
def test_a_gpu_takes_the_first_offset_as_0_as_eager_does():
    indices, offsets = ragged([2, 3, 4])
    offsets[0] = 1
    check(summed, None, indices, table(), offsets, tables=[1])


@pytest.mark.sweep
@pytest.mark.skipif(ON_GPU, reason="on a GPU, every other test uses its compiler")
@pytest.mark.parametrize(("backend", "arch"), TARGETS)
def test_the_vendors_compilers_build_it(backend, arch, tmp_path):
    def model(weights, indices, offsets):
        largest = F.embedding_bag(indices, weights[2], offsets, mode="max", padding_idx=0)
        return torch.cat([summed(indices, each, offsets) for each in weights[:2]], 1), largest

    compiler = compiler_for(backend)
    weights = table(128), table(128), table(7, dtype=torch.bfloat16, trains=True)
    chip = arch if backend == "hip" else "gfx1100"  # NVIDIA's waves are as wide as RDNA's
    report = inductor_rocm.explain(model, (weights, *ragged()), arch=chip, backward=True)
    source = KernelSource(name="bags", parameters={}, threads=0, text=report.kernels[0].source)
    assert report.kernels[0].config["tables"] == 3
    binary = HipSpec(source, arch, compiler, tmp_path).build()
    assert binary.spills == 0
    assert "ld.local" not in binary.assembly  # as when each thread copies the arguments
