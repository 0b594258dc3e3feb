"""One file for each value of `general.architecture` that loads."""

from . import llama, qwen2, qwen3, qwen3moe, qwen35, qwen35moe
from .common import EMBEDDING, HEAD, OUTER_NAMES, Architecture
from .mixture import STACK_NAMES

__all__ = ["ARCHITECTURES", "EMBEDDING", "HEAD", "OUTER_NAMES", "STACK_NAMES", "Architecture"]

ARCHITECTURES = {
    "llama": llama.ARCHITECTURE,
    "qwen2": qwen2.ARCHITECTURE,
    "qwen3": qwen3.ARCHITECTURE,
    "qwen3moe": qwen3moe.ARCHITECTURE,
    "qwen35": qwen35.ARCHITECTURE,
    "qwen35moe": qwen35moe.ARCHITECTURE,
}
