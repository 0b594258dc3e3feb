"""RMSNorm, plain, zero-centred or gated, and LayerNorm with a residual and a modulation."""

from .functions import layer_norm, rms_norm
from .layers import LayerNorm, RMSNorm

__all__ = ["LayerNorm", "RMSNorm", "layer_norm", "rms_norm"]
