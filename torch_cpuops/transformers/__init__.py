"""What knows transformers: the seams of its layers, its `generate`, and its saving and loading."""

from typing import TYPE_CHECKING, Any

from ..models import Entry, Report, dequantize, fuse, patch, quantize, unpatch
from . import fusion  # noqa: F401
from .generation.caches import growing_cache
from .generation.generate import describe_plan
from .generation.prefix_cache import PrefixCache
from .layers import quantizing_experts  # noqa: F401
from .registration import register
from .retrieval import embed, rank

if TYPE_CHECKING:
    from .saving.quantizer import CpuOpsConfig

__all__ = [
    "CpuOpsConfig",
    "Entry",
    "PrefixCache",
    "Report",
    "dequantize",
    "describe_plan",
    "embed",
    "fuse",
    "growing_cache",
    "patch",
    "quantize",
    "rank",
    "register",
    "unpatch",
]

# For the packages above this one.
from .generation.prefix_cache import engine_on as engine_on


def __getattr__(name: str) -> Any:
    """`CpuOpsConfig` derives from a class of transformers, which is imported only for it."""
    if name != "CpuOpsConfig":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    register()
    from .saving.quantizer import CpuOpsConfig

    return CpuOpsConfig
