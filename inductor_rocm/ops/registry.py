"""The ops that a compile gets, in the order in which they see the graph."""

from __future__ import annotations

from inductor_rocm.ops.attention.op import Attention
from inductor_rocm.ops.complex_products.op import ComplexProducts
from inductor_rocm.ops.conv.op import Conv
from inductor_rocm.ops.embedding.op import EmbeddingBag
from inductor_rocm.ops.flex.op import FlexAttention
from inductor_rocm.ops.gemm.op import Gemm
from inductor_rocm.ops.group_norm.op import GroupNorm
from inductor_rocm.ops.loss.op import Loss
from inductor_rocm.ops.op import Op
from inductor_rocm.ops.routing.op import Routing

OPS: list[type[Op]] = [
    Gemm,
    Routing,
    EmbeddingBag,
    Loss,
    Attention,
    FlexAttention,
    Conv,
    GroupNorm,
    ComplexProducts,
]
