"""Decide who computes a call of `scaled_dot_product_attention`: our templates, or PyTorch.

That is settled while AOTAutograd traces, because a backward kernel needs its own forward's results.
"""

from __future__ import annotations

import logging
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace

import torch

from inductor_rocm.autotune.attention.problem import AttentionProblem
from inductor_rocm.autotune.dtypes import FLOATS, NAMES
from inductor_rocm.cache.entry import TIE
from inductor_rocm.compat import graphs, sdpa, settings
from inductor_rocm.errors import QuadraticAttentionWarning
from inductor_rocm.heuristics.attention_problem import MAX_HEAD_DIM
from inductor_rocm.lowering.attention import ops
from inductor_rocm.lowering.attention.call import View, describe
from inductor_rocm.lowering.attention.modules import open_fast_paths
from inductor_rocm.lowering.attention.shapes import as_four_dimensions
from inductor_rocm.lowering.attention.shortcuts import take_shortcuts
from inductor_rocm.lowering.selection import LibraryChoice, Selector
from inductor_rocm.options import Options
from inductor_rocm.templates.attention import AXES

log = logging.getLogger(__name__)


class Router:
    """Stands in for `scaled_dot_product_attention` in one graph."""

    def __init__(self, selector: Selector, options: Options, module: torch.fx.GraphModule) -> None:
        """This changes `module`, so that all of its attention comes this way."""
        self._selector, self._options = selector, options
        self._has_tangents = graphs.uses_forward_ad(module)
        self.notes = open_fast_paths(module)  # for the report
        take_shortcuts(module, selector.target)
        self.warned = False  # then the graph is not cached, so that the next run warns too

    def __call__(self, call: sdpa.Call) -> torch.Tensor:
        q, k, v = call.query, call.key, call.value
        if self._selector.target(q.device) is None or sdpa.is_empty(q, k, v):
            return call.stock()
        if self._has_tangents:
            return self._by_pytorch(call, "our templates have no forward-mode derivative")
        if reason := _beyond_templates(call):
            return self._by_pytorch(call, reason)

        fused, stock_output = sdpa.dry_run(call)
        if sdpa.REPEAT in call.shortcuts:
            grouped = call._replace(shortcuts=call.shortcuts.replace(sdpa.REPEAT, ""))
            if takes_groups := sdpa.dry_run(grouped)[0]:
                fused, call = takes_groups, grouped
        if fused and self._options.kernels == "hip":
            return self._by_pytorch(call, "kernels='hip', and our attention is written in Triton")
        leading, (q, k, v), mask = as_four_dimensions(call)
        may_compete = self._selector.is_timed and self._options.kernels != "triton"
        rival = fused + call.shortcuts if fused and may_compete else ""
        wanted = [
            torch.is_grad_enabled() and x is not None and x.requires_grad for x in (q, k, v, mask)
        ]
        problems = describe(
            View.of_tensor(q),
            View.of_tensor(k),
            View.of_tensor(v),
            None if mask is None else View.of_tensor(mask),
            causal=call.is_causal,
            dropout=call.dropout_p,
            rival=rival,
            trains=any(wanted),
            mask_gradient=wanted[3],
        )
        if rival and (reason := self._why_rival(problems, q.device)):
            return self._by_pytorch(call, reason)

        if (note := _note_on_mask(problems)) and note not in self.notes:
            self.notes.append(note)
        seed = torch.randint(2**63 - 1, (1,), device=q.device) if call.dropout_p else None
        scale = 1 / math.sqrt(problems[0].head_dim) if call.scale is None else call.scale
        flags = call.is_causal, scale, call.dropout_p, rival, problems[0].stat_planes
        # The model may take a view that only the strides of PyTorch's own output allow.
        axes = ops.memory_order(stock_output) if stock_output.dim() <= 4 else AXES
        out, _ = ops.attention(q, k, v, mask, seed, *flags, axes)
        return out if stock_output.dim() == 4 else out.reshape(*leading, *out.shape[2:])

    def _by_pytorch(self, call: sdpa.Call, reason: str) -> torch.Tensor:
        fused, output = sdpa.run(call)
        if fused:
            note = f"Attention is left to PyTorch's {fused} kernel: {reason}."
        else:
            note = (
                f"Attention stores its whole score matrix, so its memory is quadratic in the "
                f"length: {reason}, and PyTorch has no fused kernel for it here."
            )
        if note not in self.notes:
            self.notes.append(note)
            log.info("%s", note)
            if not fused:
                self.warned = True
                warnings.warn(note, QuadraticAttentionWarning, stacklevel=1)
        return output

    def _why_rival(self, problems: Sequence[AttentionProblem], device: torch.device) -> str | None:
        """Say why PyTorch's fused kernel stays, unless ours were timed faster and were right."""
        choice = self._selector.select(problems[0], device, upcoming=problems[1:])
        entries = [e for problem in problems if (e := self._selector.timing(problem, device))]
        if len(entries) <= 1:
            return choice.reason if isinstance(choice, LibraryChoice) else None
        if any(entry.library and entry.library.is_fault for entry in entries):
            return None
        ours = theirs = 0.0
        for problem, entry in zip(problems, entries, strict=True):
            trials = [entry.best, entry.library] if problem.rival else [entry.best]
            times = [
                trial.seconds / entry.work_fraction for trial in trials if trial and trial.seconds
            ]
            if len(times) < len(trials):
                why = entry.reason or "none of our candidates passed"
                return f"{replace(problem, rival='')} was not timed, as {why}"
            ours, theirs = ours + times[0], theirs + sum(times[1:])
        if ours < theirs * (1 - TIE):
            return None
        return f"forward and backward took {theirs * 1e6:.1f} us, and ours {ours * 1e6:.1f} us"


def _note_on_mask(problems: Sequence[AttentionProblem]) -> str | None:
    masks = [problem.mask for problem in problems if problem.mask]
    if any(mask.gradient for mask in masks) and torch.are_deterministic_algorithms_enabled():
        return (
            "With deterministic algorithms, a mask's gradient is stored at the size of the scores."
        )
    if masks and all(masks[0].varies[1:]):
        return (
            "An attention mask has a value for each head, query and key, so its memory is "
            "quadratic in the length. nn.MultiheadAttention makes such a mask when it is given "
            "both attn_mask and key_padding_mask."
        )
    return None


def _beyond_templates(call: sdpa.Call) -> str | None:
    """Say why the templates cannot compute the call, and what would let them, if that is so."""
    q, k, v, mask = call[:4]
    if settings.leaves_ops_to_aten():
        return "mode='lite' leaves ops to ATen"
    if NAMES.get(q.dtype) not in FLOATS:
        return f"our templates take fp16, bf16 and fp32, and not {q.dtype}"
    if mask is not None and (
        mask.device != q.device or NAMES.get(mask.dtype) not in ("bool", *FLOATS)
    ):
        return f"our templates take no {mask.dtype} mask on {mask.device}"
    if any(sdpa.hint(x.size(-1)) is None for x in (q, k, v)):
        return "the head size depends on data"
    # `int` adds guards. A width that stayed a symbol would hide the rows' alignment from Triton.
    if (width := max(int(x.size(-1)) for x in (q, k, v))) > MAX_HEAD_DIM:
        return f"our templates take head sizes up to {MAX_HEAD_DIM}, and not {width}"
    return sdpa.why_no_custom_op(q, k, v, mask)
