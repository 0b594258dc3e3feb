"""Gated activations and GELU."""

from .functions import gelu, gelu_and_mul, silu_and_mul, situ_glu
from .layers import GELU, GeluAndMul, SiluAndMul, SituGLU

__all__ = [
    "GELU",
    "GeluAndMul",
    "SiluAndMul",
    "SituGLU",
    "gelu",
    "gelu_and_mul",
    "silu_and_mul",
    "situ_glu",
]
