"""What knows transformers: the seams of its layers, its `generate`, and its saving and loading."""

from ..models import Entry, Report, dequantize, fuse, patch, quantize, unpatch
from . import fusion  # noqa: F401
from .generation.caches import growing_cache
from .generation.generate import describe_plan
from .generation.prefix_cache import PrefixCache
from .layers import quantizing_experts  # noqa: F401
from .registration import register

__all__ = [
    "Entry",
    "PrefixCache",
    "Report",
    "dequantize",
    "describe_plan",
    "fuse",
    "growing_cache",
    "patch",
    "quantize",
    "register",
    "unpatch",
]

# For the packages above this one.
from .generation.prefix_cache import engine_on as engine_on
