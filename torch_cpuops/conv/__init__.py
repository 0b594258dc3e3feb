"""The causal depthwise convolution in front of a delta-net layer."""

from .functions import causal_conv1d, causal_conv1d_update
from .layers import CausalConv1d

__all__ = ["CausalConv1d", "causal_conv1d", "causal_conv1d_update"]

# For the packages above this one.
from .composite import in_order_of as in_order_of
