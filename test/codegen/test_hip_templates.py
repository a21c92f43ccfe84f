"""What any HIP template gets from Inductor and the fuser. The template here is an outer sum."""

import dataclasses

import pytest
import torch
from harness import needs_clang, on, randn, runtime_of
from hip_helpers import WAVES, access_bytes, assert_same, in_hip
from torch._inductor.lowering import register_lowering
from torch.utils._sympy.functions import CeilDiv

import inductor_rocm
from inductor_rocm.codegen.fuser.fuser import Fuser
from inductor_rocm.codegen.inductor import templates as hip_templates
from inductor_rocm.codegen.inductor.absorbing import Absorber
from inductor_rocm.codegen.template import HipTemplate, template_source
from inductor_rocm.compat import ir

BODY = """
const index_t x = (index_t(group_id()) * 64 + thread_id()) * WIDTH;
if (x >= rows * columns) return;
Vector<half, WIDTH> sums;
for (int i = 0; i < WIDTH; ++i) sums[i] = half(a[x / columns * stride] + b[x % columns + i]);
emit(x, sums);
"""


def template(width):
    return HipTemplate(
        name="outer_sum",
        config={"block": 64},
        threads=64,
        headers=["core.h"],
        max_width=width,
        body=BODY,
    )


@torch.library.custom_op("hip_tests::outer_sum", mutates_args=(), tags=[torch.Tag.flexible_layout])
def outer_sum(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a[:, None] + b


outer_sum.register_fake(lambda a, b: a.new_empty(a.size(0), b.size(0)))


@register_lowering(torch.ops.hip_tests.outer_sum.default, type_promotion_kind=None)
def lower(a, b):
    a, b = ir.in_memory(a), ir.in_memory(b)
    size = [*a.get_size(), *b.get_size()]
    width = 8 if ir.is_multiple_of(size[1], 8) else 1
    return hip_templates.template_call(
        template(width),
        operands={"a": a, "b": b},
        scalars={"rows": size[0], "columns": size[1], "stride": a.get_stride()[0]},
        grid=(CeilDiv(size[0] * size[1], 64 * width), 1, 1),
        size=size,
        dtype=torch.float16,
    )


def check(function, arch, *args, **options):
    options = {"emulate_precision_casts": True, "force_disable_caches": True, **options}
    assert_same(in_hip(function, arch, **options)(*args), function(*args))


@on(*WAVES)
@pytest.mark.parametrize("kernels", ["auto", "hip"])
def test_an_epilogue_is_fused_with_wide_accesses(arch, kernels, launched):
    def layer(x, bias, residual):
        y = outer_sum(x[8:38], x[40:])  # two views of one buffer
        return y, ((y + bias).relu() * residual).view(5, 6, 48).float()

    check(layer, arch, randn(88), randn(48), randn(30, 48), kernels=kernels)
    (fused,) = launched.hip
    assert not launched.triton
    assert access_bytes(fused)[1] == {16}
    assert list(fused.source.parameters.values()).count("*fp32") == 1


@on("gfx1100")
def test_dynamic_sizes_and_a_gather(arch, launched):
    def layer(a, b, table, ids):
        return outer_sum(a[2:], b) * table[ids]

    compiled = in_hip(layer, arch, dynamic=True, emulate_precision_casts=True)
    for rows, columns in ((30, 21), (9, 100)):
        args = randn(rows), randn(columns), randn(7), torch.randint_like(randn(columns).long(), 7)
        assert_same(compiled(*args), layer(*args))
    assert [each.source.template for each in launched.hip] == ["outer_sum"] * 2


@on("gfx942")
def test_other_consumers_get_kernels_of_their_own(arch, launched):
    def consumers(a):
        y = outer_sum(a, a)
        return y + y.T, y.amax(1), outer_sum(a * 2, a).float().frexp()[1]

    check(consumers, arch, randn(40), kernels="triton")
    assert [each.source.template for each in launched.hip] == ["outer_sum"] * 2
    assert launched.generated_triton


@pytest.fixture(params=[False, True], ids=["many sums", "few sums"])
def abs_spills(request, monkeypatch):
    """With few sums, that comes to light only after fusion."""
    build, plain = Fuser.try_build, template

    def spilling(self, source, device):
        return dataclasses.replace(build(self, source, device), spills=3 * ("fabs" in source.text))

    monkeypatch.setattr(Fuser, "try_build", spilling)
    monkeypatch.setitem(
        globals(), "template", lambda n: dataclasses.replace(plain(n), has_few_sums=request.param)
    )


@on("gfx942")
def test_an_epilogue_that_adds_spills_is_refused(arch, launched, abs_spills):
    check(lambda a: outer_sum(a, a).abs(), arch, randn(40))
    assert [each.source.template for each in launched.hip] == ["outer_sum", None]


@on("gfx1100")
@pytest.mark.parametrize("kernels", ["auto", "hip"])
def test_a_refused_epilogue_still_finds_its_operands(arch, kernels, launched, abs_spills):
    def layers(a, residual):
        b, shift = a.cumsum(0), residual.cumsum(1)  # the first launch is their last use
        y = outer_sum(b, b).abs()
        first, second = y + shift, (y * b).view(20, 80).float()
        return outer_sum(first[3], second[1, :40].half()).abs() - first, second

    a, residual = (randn(*size).sign() for size in ((40,), (40, 40)))
    check(layers, arch, a, residual, kernels=kernels)
    templates = [each.source for each in launched.hip if each.source.template]
    assert ["fabs" in each.text for each in templates] == [False, False]


@on("gfx1100")
def test_with_few_sums_fusion_waits_for_no_build(arch, launched, monkeypatch):
    plain, build, is_fusing = template, Fuser.try_build, []
    monkeypatch.setitem(
        globals(), "template", lambda n: dataclasses.replace(plain(n), has_few_sums=True)
    )
    monkeypatch.setattr(Absorber, "before_fusion", lambda _: is_fusing.append(True))
    monkeypatch.setattr(Absorber, "after_fusion", lambda _: is_fusing.append(False))
    waits = []
    monkeypatch.setattr(Fuser, "try_build", lambda *a: waits.append(is_fusing[-1]) or build(*a))
    check(lambda a: outer_sum(a, a).abs(), arch, randn(40))
    assert (waits, len(launched.hip)) == ([False], 1)


@on("gfx1100")
def test_a_far_operand_widens_the_indices(arch, launched):
    far = torch.empty_strided((3,), (2**31,), dtype=torch.float16, device=randn(1).device)
    check(outer_sum, arch, far.copy_(randn(3)), randn(16))
    assert launched.hip[0].source.parameters["stride"] == "i64"


@on("gfx1100")
def test_the_tuner_gets_the_very_kernel_that_a_graph_runs(arch, launched):
    a, b = randn(5), randn(16)
    check(outer_sum, arch, a, b)
    (in_graph,) = launched.hip
    source = template_source(
        template(8),
        {"a": a.dtype, "b": b.dtype},
        ["rows", "columns", "stride"],
        a.dtype,
        32,
    )
    assert source == in_graph.source
    out = a.new_empty(5, 16)
    alone = runtime_of(arch).load_hip(arch=in_graph.arch, **dataclasses.asdict(source))
    alone.run((1, 1, 1), a, b, out, 5, 16, 1)
    assert_same(out, outer_sum(a, b))


@needs_clang
def test_the_report_names_the_template():
    report = inductor_rocm.explain(lambda a: outer_sum(a, a).exp(), randn(64), arch="gfx1201")
    (found,) = report.kernels
    assert (found.language, found.template, found.config["block"]) == ("hip", "outer_sum", 64)
    assert found.name.startswith("hip_tem_fused_exp")
    assert "64 w2 s1" in str(report)
