"""Fast CPU kernels for PyTorch, with a composite fallback on every other device."""

from . import _interrupts  # noqa: F401

# isort: split
from . import pq2
from ._dispatch import disabled
from ._library import isa
from .activations import (
    GELU,
    GeluAndMul,
    SiluAndMul,
    SituGLU,
    gelu,
    gelu_and_mul,
    silu_and_mul,
    situ_glu,
)
from .conv import CausalConv1d, causal_conv1d, causal_conv1d_update
from .custom_op import CustomOp
from .delta_rule import GatedDeltaRule, gated_delta_rule, gated_delta_rule_update
from .delta_rule import net_step as _net_step  # noqa: F401 (registers its fake)
from .gguf import load_gguf, load_gguf_tokenizer
from .norm import RMSNorm, rms_norm
from .pq2 import PQ2MLP, PQ2Embedding, PQ2Linear, pq2_gemm
from .transformers import patch, unpatch

__version__ = "0.1.0"

__all__ = [
    "GELU",
    "PQ2MLP",
    "CausalConv1d",
    "CustomOp",
    "GatedDeltaRule",
    "GeluAndMul",
    "PQ2Embedding",
    "PQ2Linear",
    "RMSNorm",
    "SiluAndMul",
    "SituGLU",
    "causal_conv1d",
    "causal_conv1d_update",
    "disabled",
    "gated_delta_rule",
    "gated_delta_rule_update",
    "gelu",
    "gelu_and_mul",
    "isa",
    "load_gguf",
    "load_gguf_tokenizer",
    "patch",
    "pq2",
    "pq2_gemm",
    "rms_norm",
    "silu_and_mul",
    "situ_glu",
    "unpatch",
]
