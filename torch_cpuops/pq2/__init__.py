"""Matrices of 2-bit ternary weights, in GGUF's PQ2_0 format."""

from .blocks import dequantize, quantize
from .conversion import convert
from .embedding import PQ2Embedding
from .gemm import pq2_gemm
from .linear import PQ2Linear, project
from .mlp import PQ2MLP
from .packing import PackedWeight, pack, unpack
from .rotation import Rotation

__all__ = [
    "PQ2MLP",
    "PQ2Embedding",
    "PQ2Linear",
    "PackedWeight",
    "Rotation",
    "convert",
    "dequantize",
    "pack",
    "pq2_gemm",
    "project",
    "quantize",
    "unpack",
]
