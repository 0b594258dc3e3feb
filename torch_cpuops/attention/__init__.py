"""Attention of a few new tokens to a cache."""

from .functions import decode_attention
from .layers import DecodeAttention

__all__ = ["DecodeAttention", "decode_attention"]
