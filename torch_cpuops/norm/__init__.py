"""RMSNorm: plain, zero-centred and gated."""

from .functions import rms_norm
from .layers import RMSNorm

__all__ = ["RMSNorm", "rms_norm"]
