"""One table for each kind of model that loads and saves."""

from . import llama, qwen2, qwen3, qwen3moe, qwen35, qwen35moe
from .common import EMBEDDING, HEAD, Architecture
from .mixture import STACK_NAMES

__all__ = ["ARCHITECTURES", "EMBEDDING", "HEAD", "STACK_NAMES", "Architecture"]

ARCHITECTURES = (
    llama.ARCHITECTURE,
    qwen2.ARCHITECTURE,
    qwen3.ARCHITECTURE,
    qwen3moe.ARCHITECTURE,
    qwen35.ARCHITECTURE,
    qwen35moe.ARCHITECTURE,
)
