"""One table for each kind of model that loads and saves."""

from . import (
    bert,
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral,
    phi3,
    qwen2,
    qwen3,
    qwen3moe,
    qwen35,
    qwen35moe,
    smollm3,
)
from .common import EMBEDDING, HEAD, Architecture
from .mixture import STACK_NAMES

__all__ = ["ARCHITECTURES", "EMBEDDING", "HEAD", "STACK_NAMES", "Architecture"]

ARCHITECTURES = (
    bert.RANKER,
    bert.EMBEDDER,
    gemma3.ARCHITECTURE,
    gemma4.ARCHITECTURE,
    gemma4.UNIFIED,
    gpt_oss.ARCHITECTURE,
    granite.ARCHITECTURE,
    lfm2.ARCHITECTURE,
    mistral.MIXTRAL,
    llama.ARCHITECTURE,
    mistral.MISTRAL,
    mistral.MISTRAL3,
    mistral.MINISTRAL3,
    phi3.ARCHITECTURE,
    qwen2.ARCHITECTURE,
    qwen3.RANKER,
    qwen3.EMBEDDER,
    qwen3.ARCHITECTURE,
    qwen3moe.ARCHITECTURE,
    qwen35.ARCHITECTURE,
    qwen35moe.ARCHITECTURE,
    smollm3.ARCHITECTURE,
)
