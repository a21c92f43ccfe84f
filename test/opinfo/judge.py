"""The one rule by which every route's results are judged, stock Inductor's included."""

import torch

from inductor_rocm.testing.accuracy import accuracy

# (rtol, atol): `torch.testing`'s, but for fp32, where they are those of Inductor's OpInfo tests.
_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-5, 1.5e-5),
    torch.float64: (1e-7, 1e-7),
}

# Two samples of 32 from one distribution lie over 20 ranks apart with a chance of 1 in a million.
DRAWS = 32
_RANKS_APART = 20


def wrong_form(results, eager):
    """Say how two lists of leaves differ in anything but the values in their tensors."""
    if len(results) != len(eager):
        return f"{len(results)} leaves, not {len(eager)}"
    for index, (got, wanted) in enumerate(zip(results, eager, strict=True)):
        if _form(got) != _form(wanted):
            return f"leaf {index} is {_form(got)}, not {_form(wanted)}"
    return None


def wrong_values(results, eager, references, *, elementwise):
    """Say how the values are wrong. `references` are eager's results for float64 inputs."""
    for index, leaves in enumerate(zip(results, eager, references, strict=True)):
        if fault := _wrong_leaf(*map(_as_real, leaves), elementwise):
            return f"leaf {index}: {fault}"
    return None


def wrong_distribution(draws, eager_draws):
    """Compare each leaf's mean and spread over `DRAWS` calls, as Kolmogorov and Smirnov would."""
    pairs = zip(zip(*draws, strict=True), zip(*eager_draws, strict=True), strict=True)
    for index, (ours, eager) in enumerate(pairs):
        if (first := _as_real(eager[0])) is None or not first.numel():
            continue
        rtol, atol = _TOLERANCES.get(first.dtype, (0, 0))
        ours, eager = _ranked_moments(ours), _ranked_moments(eager)
        if ours.isnan().any() and not eager.isnan().any():
            return f"leaf {index}: a draw is not finite"
        slack = atol + rtol * eager.abs().max()
        for low, high in ((ours, eager), (eager, ours)):
            if (low[:-_RANKS_APART] > high[_RANKS_APART:] + slack).any():
                medians = [moments[DRAWS // 2].tolist() for moments in (ours, eager)]
                return f"leaf {index}: mean and spread are about {medians[0]}, not {medians[1]}"
    return None


def _ranked_moments(draws):
    values = torch.stack([_as_real(draw).double().flatten() for draw in draws])
    return torch.stack([values.mean(1), values.std(1, correction=0)], 1).sort(0).values


def _form(leaf):
    if torch.is_tensor(leaf):
        return f"{leaf.dtype}{list(leaf.shape)} on {leaf.device}"
    return type(leaf).__name__


def _as_real(leaf):
    """A dense real tensor on the CPU, or None for a leaf that holds no numbers."""
    if isinstance(leaf, int | float | complex):
        leaf = torch.tensor(leaf)
    if not torch.is_tensor(leaf):
        return None
    leaf = leaf.detach().to_dense().resolve_conj().resolve_neg().cpu()
    return torch.view_as_real(leaf) if leaf.is_complex() else leaf


def _wrong_leaf(result, eager, reference, elementwise):
    if eager is None:
        return None
    if reference is None or reference.shape != eager.shape:
        reference = eager
    if eager.dtype in _TOLERANCES:
        reference = reference.double()
        rtol, atol = _TOLERANCES[eager.dtype]
        close = [
            torch.isclose(result.double(), wanted, rtol, atol, equal_nan=True)
            for wanted in (eager.double(), reference)
        ]
        right = close[0] | close[1]
        if not elementwise:
            right |= (result.double() - reference).abs() <= _allowed_in_sums(eager, reference)
    else:
        # Rounding may decide a comparison or an index, so either answer will do.
        right = max((result == eager, result == reference), key=torch.count_nonzero)
    if right.all():
        return None
    got, wanted = result[~right], eager[~right]
    worst = (got.double() - wanted.double()).abs().argmax()
    return (
        f"{len(got)} of {right.numel()} differ, as {got[worst].item()} for {wanted[worst].item()}"
    )


def _allowed_in_sums(eager, reference):
    """The main suite's bound. An element of a sum has the error of its terms, not of its value."""
    finite = eager.isfinite() & reference.isfinite()
    eager, reference = eager[finite], reference[finite]
    allowed = accuracy(eager, eager, reference).allowed
    # If eager keeps under half its digits, float64 has changed the question and is no yardstick.
    is_yardstick = (
        eager.numel() and allowed <= torch.finfo(eager.dtype).eps ** 0.5 * eager.abs().max()
    )
    return allowed if is_yardstick else 0.0
