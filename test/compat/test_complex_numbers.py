"""Complex constants, and tensors that are only marked as conjugated or negated."""

import pytest
import torch
from harness import DEVICE, on, ours


@torch.library.custom_op("complex_numbers::squared_length", mutates_args=())
def squared_length(z: torch.Tensor) -> torch.Tensor:
    return z * z.conj() + z.conj().imag


squared_length.register_fake(torch.empty_like)


def matrix():
    return torch.randn(3, 3, dtype=torch.cfloat, device=DEVICE)


@on("gfx1100")
@pytest.mark.parametrize(
    "function",
    [
        lambda z: torch.linalg.pinv(z),
        lambda z: squared_length(z),
        lambda z: z * torch.tensor([1j, 2, 3 + 1j], device=z.device),
    ],
    ids=["pinv", "custom op", "constant"],
)
def test_the_first_call_gives_eagers_result(arch, function):
    z = matrix()
    torch.testing.assert_close(ours(function, arch)(z), function(z))


@on("gfx1100")
def test_an_input_that_is_marked_as_negated(arch):
    def function(x, y):
        return x @ y + y

    compiled, z = ours(function, arch), matrix()
    for y in (z.imag, z.conj().imag):
        torch.testing.assert_close(compiled(z.real, y), function(z.real, y))


@on("gfx1100")
def test_a_custom_op_that_returns_its_input_is_still_reported(arch):
    with torch.library._scoped_library("complex_numbers_alias", "DEF") as library:
        library.define("same(Tensor x) -> Tensor")
        library.impl("same", lambda x: x, "CompositeExplicitAutograd")
        library.impl("same", torch.empty_like, "Meta")
        with (
            torch._functorch.config.patch(error_on_custom_op_aliasing=True),
            pytest.raises(RuntimeError, match="alias"),
        ):
            ours(lambda x: torch.ops.complex_numbers_alias.same(x) + 1, arch)(matrix().real)
