"""One file for each value of `general.architecture` that loads."""

from . import llama, qwen2, qwen3, qwen35
from .common import EMBEDDING, HEAD, OUTER_NAMES, Architecture

__all__ = ["ARCHITECTURES", "EMBEDDING", "HEAD", "OUTER_NAMES", "Architecture"]

ARCHITECTURES = {
    "llama": llama.ARCHITECTURE,
    "qwen2": qwen2.ARCHITECTURE,
    "qwen3": qwen3.ARCHITECTURE,
    "qwen35": qwen35.ARCHITECTURE,
}
