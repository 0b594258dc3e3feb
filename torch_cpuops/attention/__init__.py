"""Attention: of a few new tokens to a cache, and of an encoder."""

from .functions import decode_attention, encoder_attention
from .layers import DecodeAttention, EncoderAttention

__all__ = ["DecodeAttention", "EncoderAttention", "decode_attention", "encoder_attention"]

# For the packages above this one.
from .functions import LARGEST_HEAD as LARGEST_HEAD
from .functions import has_plain_shapes as has_plain_shapes
from .functions import may_replace_sdpa as may_replace_sdpa
