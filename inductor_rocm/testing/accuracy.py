"""Judge a result against a float64 reference, with eager PyTorch as the yardstick."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Accuracy:
    """The largest absolute errors."""

    error: float
    eager_error: float
    allowed: float

    @property
    def ok(self) -> bool:
        return self.error <= self.allowed  # false for NaN

    def __str__(self) -> str:
        return (
            f"error {self.error:.2e} (eager's {self.eager_error:.2e}, allowed {self.allowed:.2e})"
        )


def accuracy(result: torch.Tensor, eager: torch.Tensor, reference: torch.Tensor) -> Accuracy:
    """Allow twice eager's error, plus one rounding of the dtype at the largest reference value."""
    if result.shape != eager.shape or result.dtype != eager.dtype:
        return Accuracy(float("nan"), 0.0, 0.0)
    eager_error = _largest(eager.double() - reference)
    rounding = torch.finfo(result.dtype).eps * _largest(reference)
    return Accuracy(_largest(result.double() - reference), eager_error, 2 * eager_error + rounding)


def _largest(tensor: torch.Tensor) -> float:
    return tensor.abs().max().item() if tensor.numel() else 0.0
