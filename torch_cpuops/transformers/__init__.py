"""Runs a model on the kernels, and decodes from it.

Each kind of module has a file with a `recognise` function, which checks a module by running it, and
the `Replacement` that then stands in for one of its methods. `patch` walks the model with them.
`fuse` adds the replacements that only packed models gain from, among them the `generate` of
`generation`.
"""

from . import (
    attention_adapters,  # noqa: F401
    quantizing_experts,  # noqa: F401
    quantizing_gguf,  # noqa: F401
)
from .dequantizing import dequantize
from .fusion import fuse
from .generation.caches import growing_cache
from .generation.generate import describe_plan
from .generation.prefix_cache import PrefixCache
from .patching import patch, unpatch
from .quantizing import quantize
from .registration import register
from .report import Entry, Report
from .saving import other_libraries  # noqa: F401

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
from .generation.streaming import Sampling as Sampling
from .generation.streaming import stream_tokens as stream_tokens
from .value_heads import TileValueHeads as TileValueHeads
from .value_heads import grouped_order as grouped_order
from .value_heads import tiled_linear as tiled_linear
