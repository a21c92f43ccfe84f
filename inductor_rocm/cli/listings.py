"""For `inductor-rocm configs`: from the arguments to an op's ranking. Only a build needs torch."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from inductor_rocm.cli import arguments
from inductor_rocm.errors import InvalidValue
from inductor_rocm.heuristics.attention.problem import AttentionShape
from inductor_rocm.heuristics.attention.ranking import attention_ranking
from inductor_rocm.heuristics.gemm.cost import Estimate
from inductor_rocm.heuristics.gemm.ranking import ranking
from inductor_rocm.heuristics.stages import Pipeline, attention_pipeline, pipeline, triton_release
from inductor_rocm.heuristics.targets import Target


class Entry(NamedTuple):
    config: Any
    shape: Any  # has `footprint` and `resident`
    estimate: Estimate


@dataclass(frozen=True)
class Listing:
    title: str
    problem: dict[str, Any]  # the ranking's arguments
    stages: Pipeline
    entries: Sequence[Entry]
    task: Callable[[Any], Any]  # from a runtime to the tuner's task for the problem


def gemm_listing(target: Target, args: argparse.Namespace, triton: str) -> Listing:
    _refuse(args, ("kernel", "kv_heads", "causal", "mask"), "is for attention. Add --attention.")
    sizes = _sizes(args.shape, (3, 4), "2048x4096x4096 for M, N and K")
    *batch, m, n, k = sizes
    layout = args.layout or "rc"
    problem: dict[str, Any] = {"batch": batch[0] if batch else 1, "m": m, "n": n, "k": k}
    problem |= {"dtype": args.dtype, "weights": args.weights, "layout": layout}
    if args.experts is not None:
        if args.experts < 1:
            raise InvalidValue(f"--experts must be a positive count, not {args.experts}")
        problem["experts"] = args.experts

    def task(runtime: Any) -> Any:
        from inductor_rocm.ops.gemm.experts.task import ExpertsTask
        from inductor_rocm.ops.gemm.packed.task import PackedTask
        from inductor_rocm.ops.gemm.shapes import dense_problem, grouped_problem, packed_problem
        from inductor_rocm.ops.gemm.task import GemmTask

        if args.experts:
            return ExpertsTask(
                grouped_problem(sizes, args.dtype, layout, args.experts, args.weights), runtime
            )
        if args.weights:
            return PackedTask(packed_problem(sizes, args.dtype, args.weights), runtime)
        dense = dense_problem(sizes, args.dtype, layout, False, target.chip.fp8_family)
        return GemmTask(dense, runtime)

    ranked = ranking(target, **problem, triton=triton)
    weights = f", {args.weights} weights" if args.weights else ""
    weights += f", among {args.experts} experts" if args.experts else ""
    return Listing(
        f"{'x'.join(map(str, sizes))} in {args.dtype}{weights}, layout {layout}",
        problem,
        pipeline(target.chip, "gemm", triton_release(triton)),
        [Entry(each.config, each.shape, ranked.estimate(each)) for each in ranked.candidates],
        task,
    )


def attention_listing(target: Target, args: argparse.Namespace, triton: str) -> Listing:
    _refuse(
        args, ("weights", "layout", "experts"), "is for matmuls. Leave it out with --attention."
    )
    sizes = _sizes(args.shape, (4, 5), "1x32x4096x128 for the batch, heads, length and head size")
    batch, heads, *lengths, width = sizes
    kernel, kv_heads = args.kernel or "forward", heads if args.kv_heads is None else args.kv_heads
    if kv_heads < 1:
        raise InvalidValue(f"--kv-heads must be a positive count, not {kv_heads}")
    if args.causal and kernel == "decode":
        raise InvalidValue("in decoding every query sees the whole cache. Leave out --causal.")
    problem: dict[str, Any] = {
        "kernel": kernel,
        "batch": batch,
        "heads": heads,
        "kv_heads": kv_heads,
    }
    problem |= {"seqlen_q": lengths[0], "seqlen_k": lengths[-1], "head_dim": width}
    problem |= {"dtype": args.dtype, "causal": args.causal, "mask": args.mask}

    def task(runtime: Any) -> Any:
        from inductor_rocm.ops.attention.problem import AttentionProblem, Mask
        from inductor_rocm.ops.attention.task import AttentionTask
        from inductor_rocm.tuning.tensors import ALIGNMENT_BYTES, Dim

        dense = AttentionProblem(
            kernel=kernel,
            dtype=args.dtype,
            batch=Dim(batch),
            heads=Dim(heads),
            queries=Dim(lengths[0]),
            keys=Dim(lengths[-1]),
            head_dim=width,
            value_dim=width,
            group=heads // kv_heads,
            causal=args.causal,
            trains=kernel in ("dq", "dkdv"),
        )
        stored = "bool" if args.mask == "bool" else dense.stored
        mask = args.mask and Mask(stored, (False, False, True, True), ALIGNMENT_BYTES)
        return AttentionTask(replace(dense, mask=mask), runtime)

    ranked = attention_ranking(target, AttentionShape(**problem), triton)
    notes = [f"{kv_heads} KV heads"] * (kv_heads != heads) + ["causal"] * args.causal
    notes += [f"{args.mask} mask"] * bool(args.mask)
    return Listing(
        ", ".join(
            [f"attention's {kernel} kernel for {'x'.join(map(str, sizes))} in {args.dtype}", *notes]
        ),
        problem,
        attention_pipeline(target.chip, kernel, triton_release(triton)),
        [Entry(*each) for each in ranked],
        task,
    )


def _refuse(args: argparse.Namespace, names: Sequence[str], why: str) -> None:
    for name in names:
        if (value := getattr(args, name)) is not None and value is not False:
            raise InvalidValue(f"--{name.replace('_', '-')} {why}")


def _sizes(text: str, counts: Container[int], example: str) -> list[int]:
    if len(sizes := arguments.sizes(text)) not in counts:
        raise InvalidValue(f"{text!r} is not a shape. Give positive sizes, such as {example}.")
    return sizes
