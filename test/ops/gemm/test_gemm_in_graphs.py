"""What Inductor does round a template: it fuses neighbours, and shares the text of equal layers."""

import pytest
import torch
from harness import assert_matches_eager, forced, on, ours, randn
from torch._dynamo.utils import counters

FOREACH = {
    "last": lambda x, w, same, taller: torch._foreach_add([same, x @ w], [x, same]),
    "first": lambda x, w, same, taller: torch._foreach_add([x @ w, taller], [same, taller]),
    "both": lambda x, w, same, taller: torch._foreach_mul([x @ w, taller @ w], 0.5),
    "before": lambda x, w, same, taller: [y @ w for y in torch._foreach_mul([x, taller], 0.5)],
}


@on("gfx1100")
@pytest.mark.parametrize("kernels", ["triton", "hip"])
@pytest.mark.parametrize("place", FOREACH)
def test_a_matmul_beside_a_foreach_op(arch, kernels, place, launches, launched):
    model, args = FOREACH[place], [randn(rows, 32) for rows in (32, 32, 32, 96)]
    assert_matches_eager(ours(model, arch, kernels=kernels), model, *args)
    assert launches.gemms or any(each.source.template == "gemm" for each in launched.hip)


@on("gfx1100")
def test_equal_matmuls_are_rendered_once_though_one_reads_a_tensor_twice(arch, launches):
    def model(x, y, z):
        first = (x @ y.T).tanh()
        second = (first @ first.T).tanh()
        return torch.addmm(z, torch.addmm(second, second, z.T, alpha=2), y.T, beta=3)

    before = counters["inductor"]["generated_module_cache_hit"]
    with forced(split_k=1), torch._inductor.config.patch(fx_graph_cache=False):
        assert_matches_eager(ours(model, arch), model, *(randn(32, 32) / 4 for _ in "xyz"))
    assert len(launches.gemms) == 4
    assert counters["inductor"]["generated_module_cache_hit"] > before
