"""The causal depthwise convolution in front of a delta-net layer."""

from .functions import causal_conv1d, causal_conv1d_update
from .layers import CausalConv1d

__all__ = ["CausalConv1d", "causal_conv1d", "causal_conv1d_update"]
