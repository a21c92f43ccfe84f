"""What a projection cannot take over, or could take over wrongly, still gives eager's results."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, assert_trains_like_eager, on, ours, randn
from hip_helpers import recording
from projection_helpers import by_halves, check, count, projections, rms_norm, weights

pytestmark = pytest.mark.usefixtures("strict_hip")

K = 64


def overwritten_input(x, y, z, cache, index):
    return x.add_(y)


def overwritten_after_a_read(x, y, z, cache, index):
    old = cache.flip(1) * z
    cache.copy_(y)
    return old


def read_after_a_write(x, y, z, cache, index):
    cache.index_copy_(0, index[:2] % 2, y)
    return cache.roll(1, 1) * z


def written_twice(x, y, z, cache, index):
    cache.index_copy_(1, index, y)
    return cache.index_copy_(1, index.flip(0), z)


def result_changed_in_place(x, y, z, cache, index):
    before = y * 2
    y[:, ::3] += z[:, ::3]
    return before, y


def scattered_into_a_result(x, y, z, cache, index):
    z[:, index[:32]] = y[:, :32]
    return z


# Each has the two matmuls' results `y` and `z`, and says whether one launch is enough.
SEQUELS = {
    "three columns": (lambda x, y, z, *_: y + y.roll(1, 1) * z, False),
    "overwritten input": (overwritten_input, False),
    "written twice": (written_twice, False),
    "read after a write": (read_after_a_write, False),
    "scattered into a result": (scattered_into_a_result, False),
    "chained": (lambda x, y, z, *_: (r := by_halves(y, x, x), by_halves(r, x, x), z), True),
    "two distances": (lambda x, y, z, *_: (by_halves(y, x, x), y * z), False),
    "other rows": (lambda x, y, z, *_: y * z.flip(0), False),
    "reversed": (lambda x, y, z, *_: y * z.flip(1), False),
    "shifted": (lambda x, y, z, *_: y[:, 1:] - y[:, :-1] + z[:, 1:], False),
    "gathered": (lambda x, y, z, cache, index: y * z[:, index], False),
    "broadcast": (lambda x, y, z, *_: y[:, :, None] * z[:, None], False),
    "transposed": (lambda x, y, z, *_: (y * z).T.contiguous(), True),
    "raw results too": (lambda x, y, z, *_: (y, z, y * z), True),
    "a part": (lambda x, y, z, *_: (y * z)[1:, 16:48].clone(), None),
    "complex": (lambda x, y, z, *_: torch.cat([y.float() * 1j, z.float() * 1j]).imag, None),
    "padded": (lambda x, y, z, *_: F.pad(y * z, (3, 1)), None),
    "summed": (lambda x, y, z, *_: (y * z).sum(1), False),
    "added into": (lambda x, y, z, cache, index: cache.index_add_(1, index, y * z), False),
    "as strided": (lambda x, y, z, *_: z.as_strided((4, 8), (9, 2), 5) + y[0, :8], None),
    "overwritten after a read": (overwritten_after_a_read, None),
    "result changed in place": (result_changed_in_place, None),
}


@on("gfx1100", sweep=("gfx942",))
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.sweep] * (at > 4)) for at, x in enumerate(SEQUELS)]
)
def test_what_follows(arch, name):
    sequel, is_one_launch = SEQUELS[name]

    def layer(x, gain, matrices, cache, index):
        normal = rms_norm(x, gain)
        return sequel(x, *(F.linear(normal, each) for each in matrices), cache, index)

    index = torch.arange(K, device=DEVICE) * 5 % K
    launched = check(layer, arch, randn(2, K), randn(K), weights(K, K, k=K), randn(2, K), index)
    assert projections(launched)
    assert is_one_launch in (None, count(launched) == 1)


PRELUDES = {
    "along the columns": lambda x: x * x.pow(2).mean(0, keepdim=True).rsqrt(),
    "another row's": lambda x: x * x.pow(2).mean(1, keepdim=True).rsqrt().flip(0),
    "in groups": lambda x: F.normalize(x.view(2, 2, -1), dim=-1).flatten(1),
    "reversed": lambda x: F.normalize(x).flip(1),
    "a part": lambda x: F.normalize(torch.cat([x, x.sin()], 1))[:, 8 : 8 + K],
    "in place": lambda x: x.div_(x.norm(dim=1, keepdim=True)),
    "softmax": lambda x: x.softmax(1),
    "changed afterwards": lambda x: F.normalize(x).index_fill_(1, x.argmax(1), 0),
}


@on("gfx1100", sweep=("gfx942",))
@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.sweep] * (at % 4 != 1)) for at, x in enumerate(PRELUDES)],
)
def test_what_comes_before(arch, name):
    def layer(x, gate, up):
        normal = PRELUDES[name](x)
        return by_halves(F.linear(normal, gate), x, x), F.linear(normal, up)

    assert projections(check(layer, arch, randn(2, K), *weights(K, K, k=K)))


@on("gfx1100")
@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 64), (1, 1, 64), (1, 8, 1), (1, 8, 20)])
def test_sizes_that_the_kernel_does_not_take(arch, m, n, k):
    def layer(x, gain, matrix):
        return F.linear(rms_norm(x, gain), matrix).sum(0)

    assert not projections(check(layer, arch, randn(m, k), randn(k), *weights(n, k=k)))


def two_casts(x, gain, first, second):
    plain, changed = x.half(), x.half().fill_diagonal_(9)
    return F.linear(changed, first.half()) * F.linear(plain, second.half())


def one_cast_of_two_weights(x, gain, first, second):
    normal, matrices = x.half(), [first.half(), *second.half().chunk(2)]
    return [F.linear(normal, each) for each in matrices]


CASTS = {
    "two casts": two_casts,
    "one cast of two weights": one_cast_of_two_weights,
    "a cast that is changed": lambda x, gain, first, _: F.linear(
        rms_norm(x, gain).half(), first.half().fill_diagonal_(3)
    ),
    "a cast that is flattened": lambda x, gain, first, second: (
        F.linear(normal := rms_norm(x, gain).half(), first.half(), gain.half())
        * F.linear(normal, second.half(), first[:8, :8].half().flatten())
    ),
}


@on("gfx1100")
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.sweep] * (at % 2)) for at, x in enumerate(CASTS)]
)
def test_casts(arch, name):
    inputs = [x.float() for x in (randn(2, K), randn(K), *weights(K, K, k=K))]
    with recording() as launched, torch.no_grad():
        result = ours(CASTS[name], arch, kernels="auto", blas="none")(*inputs)
    torch.testing.assert_close(result, CASTS[name](*inputs), rtol=4e-3, atol=8e-3)
    assert count(launched)


@on("gfx1100")
def test_a_weight_that_is_written_between_two_siblings(arch):
    def layer(x, gain, first, second, index):
        normal = rms_norm(x, gain)
        y = F.linear(normal, first)
        second.index_copy_(0, index, y / 8)
        return F.linear(normal, second)

    index = torch.tensor([3], device=DEVICE)
    launched = check(layer, arch, randn(1, K), randn(K), *weights(K, K, k=K), index)
    assert not any(each["siblings"] for each in projections(launched))


@on("gfx942", sweep=("gfx1100",))
def test_training_keeps_what_the_backward_pass_needs(arch):
    class Mlp(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.LayerNorm(K)
            self.gate, self.up = torch.nn.Linear(K, 32), torch.nn.Linear(K, 32)

        def forward(self, x):
            return F.silu(self.gate(x := self.norm(x))) * self.up(x)

    model = Mlp().to(DEVICE, torch.half)
    with recording() as launched:
        assert_trains_like_eager(ours(model, arch, kernels="auto", blas="none"), model, randn(4, K))
    assert projections(launched)[0]["normalises"]
