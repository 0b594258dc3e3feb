"""Matrices of 2-bit ternary weights, in GGUF's PQ2_0 format."""

from ..packed import Rotation, project
from .blocks import dequantize, quantize
from .conversion import convert
from .gemm import pq2_gemm
from .layers import PQ2MLP, PQ2Embedding, PQ2Linear
from .packing import PackedWeight, pack, unpack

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
