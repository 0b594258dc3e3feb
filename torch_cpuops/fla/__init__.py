"""Our ops under the names and signatures of flash-linear-attention and causal-conv1d."""

from .conv import causal_conv1d_fn, causal_conv1d_update
from .delta_rule import (
    chunk_gated_delta_rule,
    chunk_kda,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)

__all__ = [
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
]

# For the packages above this one.
from .layer_functions import BY_STOCK_NAME as BY_STOCK_NAME
from .layer_functions import RULES as RULES
from .layer_functions import Call as Call
from .layer_functions import may_overwrite as may_overwrite
