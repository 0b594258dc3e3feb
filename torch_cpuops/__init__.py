"""Fast CPU kernels for PyTorch, with a composite fallback on every other device."""

from ._core import interrupts as _interrupts  # noqa: F401

# isort: split
from . import distributed as distributed
from . import fla, packed, pq2
from . import tracing as _tracing  # noqa: F401
from ._core import __version__ as __version__
from ._core import old_paths as _old_paths
from ._core.custom_op import CustomOp
from ._core.dispatch import disabled
from ._core.library import isa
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
from .attention import DecodeAttention, EncoderAttention, decode_attention, encoder_attention
from .conv import CausalConv1d, causal_conv1d, causal_conv1d_update
from .delta_rule import GatedDeltaRule, gated_delta_rule, gated_delta_rule_update
from .gguf import load_gguf, load_gguf_tokenizer, save_gguf
from .norm import LayerNorm, RMSNorm, layer_norm, rms_norm
from .packed import (
    PackedEmbedding,
    PackedExperts,
    PackedLinear,
    PackedMLP,
    packed_experts,
    packed_linear,
)
from .pq2 import PQ2MLP, PQ2Embedding, PQ2Linear, pq2_gemm
from .transformers import PrefixCache, patch, quantize, register, unpatch

_old_paths.restore()

__all__ = [
    "GELU",
    "PQ2MLP",
    "CausalConv1d",
    "CustomOp",
    "DecodeAttention",
    "EncoderAttention",
    "GatedDeltaRule",
    "GeluAndMul",
    "LayerNorm",
    "PQ2Embedding",
    "PQ2Linear",
    "PackedEmbedding",
    "PackedExperts",
    "PackedLinear",
    "PackedMLP",
    "PrefixCache",
    "RMSNorm",
    "SiluAndMul",
    "SituGLU",
    "causal_conv1d",
    "causal_conv1d_update",
    "decode_attention",
    "disabled",
    "encoder_attention",
    "fla",
    "gated_delta_rule",
    "gated_delta_rule_update",
    "gelu",
    "gelu_and_mul",
    "isa",
    "layer_norm",
    "load_gguf",
    "load_gguf_tokenizer",
    "packed",
    "packed_experts",
    "packed_linear",
    "patch",
    "pq2",
    "pq2_gemm",
    "quantize",
    "register",
    "rms_norm",
    "save_gguf",
    "silu_and_mul",
    "situ_glu",
    "unpatch",
]
