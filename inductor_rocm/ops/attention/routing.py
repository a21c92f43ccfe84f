"""Decide who computes a call of `scaled_dot_product_attention`: our templates, or PyTorch.

In training that is settled while AOTAutograd traces, as a backward kernel needs its own forward's
results.
"""

from __future__ import annotations

import functools
import logging
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from inductor_rocm.cache.entry import TIE
from inductor_rocm.compat import graphs, sdpa, settings, tape
from inductor_rocm.errors import QuadraticAttentionWarning
from inductor_rocm.heuristics.attention.problem import MAX_HEAD_DIM
from inductor_rocm.ops.attention import chunks, custom_ops, subclasses
from inductor_rocm.ops.attention.describe import View, describe
from inductor_rocm.ops.attention.postponed import Postponed
from inductor_rocm.ops.attention.problem import AXES, AttentionProblem
from inductor_rocm.ops.attention.reading import written_out
from inductor_rocm.ops.attention.reading.calls import Reading, read_call
from inductor_rocm.ops.attention.shapes import as_four_dimensions
from inductor_rocm.ops.attention.task import AttentionTask
from inductor_rocm.ops.op import Op
from inductor_rocm.runtime.base import Runtime
from inductor_rocm.tuning.dtypes import FLOATS, NAMES
from inductor_rocm.tuning.selection import LibraryChoice, Selector, whole_seconds

log = logging.getLogger(__name__)

_MOST_SPELLED_OUT = 2**22  # scores of a mask that is stored only for the sake of PyTorch's kernel


class Router:
    """Stands in for `scaled_dot_product_attention` in one graph, and for what means the same."""

    def __init__(self, op: Op, selector: Selector, module: torch.fx.GraphModule) -> None:
        self._op, self._selector, self._options = op, selector, selector.options
        self._has_tangents = graphs.uses_forward_ad(module)
        self._has_writes = graphs.writes_in_place(module)
        self.postponed, nodes = Postponed(), module.graph.nodes
        self._trains = torch.is_grad_enabled() and any(map(graphs.requires_grad, nodes))
        self.tape = tape.current()

    def __call__(self, call: sdpa.SdpaCall) -> torch.Tensor:
        with tape.paused():
            runtime = self._selector.runtime(call.query.device)
            if runtime is None or sdpa.is_empty(*call[:3]):
                return call.stock()
            if (output := subclasses.on_local_shards(call, self)) is not None:
                return output
            reading, reason = Reading(call), self._beyond_templates(call, runtime)
            if not (sdpa.has_subclass(call) or sdpa.in_func_transform() or self._has_tangents):
                is_ours = not reason and self._options.kernels != "hip"
                reading = read_call(call, self.tape, is_ours=is_ours)
            reading = self._safe_from_writes(reading, call)
            if reason:
                return self._without_templates(reading.call, reason)
            axes = None if reading.is_plain else _axes_of(self._dry_run(call)[1])
            return self._attend(reading, runtime, axes)

    def written_out(self, node: torch.fx.Node, result: torch.Tensor) -> torch.Tensor:
        """Return a node's result, from our kernels if it is attention that they cover."""
        runtime = self._selector.runtime(result.device)
        is_transformed = self._has_tangents or sdpa.in_func_transform()
        if runtime is None or is_transformed or self._options.kernels == "hip":
            return result

        def attend(reading: Reading) -> torch.Tensor | None:
            keeps_draws = reading.call.dropout_p and settings.draws_as_eager()
            if keeps_draws or self._beyond_templates(reading.call, runtime):
                return None
            out = self._attend(self._safe_from_writes(reading), runtime, AXES)
            return out.clone() if out.requires_grad else out  # the model may write to its own

        with sdpa.without_autocast():
            out = written_out.replaced(node, result, self.tape, attend)
        return result if out is None else out

    def _safe_from_writes(self, reading: Reading, given: Sequence[object] = ()) -> Reading:
        """Autograd would refuse a later write to what we save, though the model did not save it.

        Inductor drops the copies that turn out to be needless.
        """
        tensors = [x for x in (*reading.call[:4], reading.sinks) if x is not None]
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        if not (trains and self._has_writes):
            return reading
        saved = {*map(id, given)}
        return torch.fx.node.map_aggregate(
            reading,  # type: ignore[type-var]
            lambda x: x.clone() if torch.is_tensor(x) and id(x) not in saved else x,
        )

    def _beyond_templates(self, call: sdpa.SdpaCall, runtime: Runtime) -> str | None:
        if not runtime.has_triton:
            return f"Triton cannot build for {runtime.target.arch}"
        if self._has_tangents:
            return "our templates have no forward-mode derivative"
        return _beyond_templates(call)

    def _attend(
        self, reading: Reading, runtime: Runtime, axes: Sequence[int] | None
    ) -> torch.Tensor:
        """`axes` order the output in memory. They are given unless the call is the model's."""
        call, formula, leaves, sinks = reading
        fused = ""
        if axes is None or _suits_pytorch(reading):
            fused, stock_output = self._dry_run(call)
            axes = axes or _axes_of(stock_output)
            grouped = call._replace(repeats_heads=False)
            if call.repeats_heads and (takes_groups := self._dry_run(grouped)[0]):
                fused, call = takes_groups, grouped
        if fused and self._options.kernels == "hip":
            reason = "kernels='hip', and our attention is written in Triton"
            return self._by_fused_kernel(call, fused, reason)
        leading, (q, k, v), mask = as_four_dimensions(call)
        # PyTorch's kernels take `is_causal` or a mask, so for both they need the whole mask.
        is_short = statically_known_true(q.size(2) * k.size(2) <= _MOST_SPELLED_OUT)
        fused = fused if is_short or not call.has_triangle else ""
        may_compete = fused and runtime.has_libraries and self._options.kernels != "triton"
        rival = (
            sdpa.FusedKernel(fused, call.repeats_heads, call.has_triangle) if may_compete else None
        )
        wanted = [
            torch.is_grad_enabled() and x is not None and x.requires_grad
            for x in (q, k, v, mask, sinks)
        ]
        problems = describe(
            [View.of_tensor(x) for x in (q, k, v, mask) if x is not None],
            causal=call.is_causal,
            dropout=call.dropout_p,
            rival=rival,
            trains=any(wanted),
            mask_gradient=wanted[3],
            formula=formula,
            leaves=[*map(View.of_tensor, leaves)],
            sinks=None if sinks is None else sinks.dtype,
        )
        rival, tasks = problems[0].rival, [self._selector.task(each, runtime) for each in problems]
        is_building = self._selector.is_timed(runtime) and self._selector.tuner.foresee(tasks)

        def ours() -> torch.Tensor:
            seed, scale = _seed_and_scale(call)
            flags = call.is_causal, scale, call.dropout_p, str(formula), str(rival or "")
            tensors = q, k, v, mask, seed, sinks, list(leaves)
            out, _ = custom_ops.attention(*tensors, *flags, problems[0].stat_planes, axes)
            return out if len(leading) == 2 else out.reshape(*leading, *out.shape[2:])

        def theirs() -> torch.Tensor:
            out = call.stock()
            return sdpa.as_softmax_gives(out, call, True) if formula.gives_nan else out

        prefers_ours = functools.partial(self._prefers_ours, tasks, fused)
        if is_building and rival and not (self._trains or any(wanted) or call.dropout_p):
            return self.postponed.choose(ours(), theirs(), prefers_ours)
        return ours() if prefers_ours() else theirs()

    def _prefers_ours(self, tasks: Sequence[AttentionTask], fused: str) -> bool:
        if tasks[0].problem.rival and (why := self._why_rival(tasks)):
            self._note_fused_kernel(fused, why)
            return False
        if note := _note_on_mask(tasks[0].problem):
            self._note(note)
        return True

    def _dry_run(self, call: sdpa.SdpaCall) -> tuple[str, torch.Tensor]:
        """On the emulator the CPU's fused kernel stands for ROCm's, which needs a matrix unit."""
        (fused, output), target = sdpa.dry_run(call), self._selector.target(call.query.device)
        lacks_one = target and target.chip.backend == "hip" and not target.chip.matrix_unit
        return "" if lacks_one else fused, output

    def _by_fused_kernel(self, call: sdpa.SdpaCall, fused: str, reason: str) -> torch.Tensor:
        self._note_fused_kernel(fused, reason)
        return call.stock()

    def _note_fused_kernel(self, fused: str, reason: str) -> None:
        self._note(f"Attention is left to PyTorch's {fused} kernel: {reason}.")

    def _without_templates(self, call: sdpa.SdpaCall, reason: str) -> torch.Tensor:
        if fused := self._dry_run(call)[0]:
            return self._by_fused_kernel(call, fused, reason)
        reason += ", and PyTorch has no fused kernel for it here"
        # float64 is for comparing with eager, which draws for the whole matrix at once.
        if call.dropout_p and call.query.dtype == torch.float64:
            return self._whole(call, f"{reason}; in float64, dropout is left to PyTorch too")
        if settings.is_packaging():
            return self._whole(call, f"{reason}; AOTInductor cannot package our loop over chunks")
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in call[:3])
        if trains and sdpa.has_subclass(call):
            return self._whole(call, reason)
        self._note(f"Attention is computed in plain PyTorch, in chunks of queries: {reason}.")
        if sdpa.has_subclass(call):
            return subclasses.slice_by_slice(call)
        leading, (q, k, v), mask = as_four_dimensions(call)
        is_transformed = self._has_tangents or sdpa.in_func_transform()
        trains_mask = (
            mask is not None and mask.is_floating_point() and (is_transformed or mask.requires_grad)
        )
        seed, scale = _seed_and_scale(call)
        how = chunks.Settings(call.is_causal, scale, call.dropout_p, trains_mask)
        (out,) = chunks.in_chunks((q, k, v, mask, seed, None, ()), how)
        return out.view(*leading, *out.shape[2:])

    def _whole(self, call: sdpa.SdpaCall, reason: str) -> torch.Tensor:
        note = "Attention stores its whole score matrix, so its memory is quadratic in the length"
        self._op.is_provisional = True  # so that the next run warns too
        if self._note(f"{note}: {reason}."):
            warnings.warn(f"{note}: {reason}.", QuadraticAttentionWarning, stacklevel=1)
        return call.stock()

    def _note(self, note: str) -> bool:
        """Return whether it is new."""
        if note in self._op.notes:
            return False
        self._op.notes.append(note)
        log.info("%s", note)
        return True

    def _why_rival(self, tasks: Sequence[AttentionTask]) -> str | None:
        """Say why PyTorch's fused kernel stays, unless ours were timed faster and were right."""
        problems = [task.problem for task in tasks]
        choice = self._selector.select(tasks[0], upcoming=problems[1:])
        entries = [entry for task in tasks if (entry := self._selector.timing(task))]
        if len(entries) <= 1:
            return choice.reason if isinstance(choice, LibraryChoice) else None
        if any(entry.library and entry.library.is_fault for entry in entries):
            return None
        ours = theirs = 0.0
        for problem, entry in zip(problems, entries, strict=True):
            times = whole_seconds(entry)[: 2 if problem.rival else 1]
            if math.inf in times:
                why = entry.reason or "none of our candidates passed"
                return f"{replace(problem, rival=None)} was not timed, as {why}"
            ours, theirs = ours + times[0], theirs + sum(times[1:])
        if ours < theirs * (1 - TIE):
            return None
        return f"forward and backward took {theirs * 1e6:.1f} us, and ours {ours * 1e6:.1f} us"


def _axes_of(stock_output: torch.Tensor) -> Sequence[int]:
    """The model may take a view that only the strides of PyTorch's own output allow."""
    return custom_ops.memory_order(stock_output) if stock_output.dim() <= 4 else AXES


def _suits_pytorch(reading: Reading) -> bool:
    q, _, _, mask = reading.call[:4]
    takes_mask = mask is None or (mask.dtype == q.dtype and not reading.call.is_causal)
    return reading.is_plain and takes_mask


def _seed_and_scale(call: sdpa.SdpaCall) -> tuple[torch.Tensor | None, float]:
    q = call.query
    seed = torch.randint(2**63 - 1, (1,), device=q.device) if call.dropout_p else None
    return seed, 1 / math.sqrt(int(q.size(-1))) if call.scale is None else call.scale


def _note_on_mask(problem: AttentionProblem) -> str | None:
    if problem.mask and all(problem.mask.varies[1:]):
        return (
            "An attention mask has a value for each head, query and key, so its memory is "
            "quadratic in the length. A mask that the compiled code builds from positions and "
            "small tensors, and that needs no gradient, would not be stored."
        )
    return None


def _beyond_templates(call: sdpa.SdpaCall) -> str | None:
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
    if sdpa.in_func_transform():
        return "our templates cannot run inside a torch.func transform"
    return "our templates take no tensor subclass" if sdpa.has_subclass(call) else None
