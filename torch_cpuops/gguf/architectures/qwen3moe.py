"""Qwen3 with routed experts in place of each MLP."""

from collections.abc import Collection
from typing import Any

from ..metadata import Metadata
from ..settings import refuse_unless_neutral, transformer_settings
from .common import FUSED_QKV, LAYER_NAMES, Architecture
from .mixture import MERGED_STACKS, MIXTURE_NAMES, mixture_settings

_NO_SHARED_EXPERT = {"expert_shared_count": (0,), "expert_shared_feed_forward_length": (0,)}


def _settings(metadata: Metadata, layers: int, tensors: Collection[str]) -> dict[str, Any]:
    refuse_unless_neutral(metadata, "qwen3moe", _NO_SHARED_EXPERT)
    settings = transformer_settings(metadata, "qwen3moe", mlp_settings=mixture_settings)
    renormalizes = metadata.flag("qwen3moe.norm_top_k_prob", default=True)  # Ollama's
    return settings | {"norm_topk_prob": renormalizes}


ARCHITECTURE = Architecture(
    model_type="qwen3_moe",
    settings=_settings,
    layer_names={**LAYER_NAMES, **MIXTURE_NAMES},
    merged={**FUSED_QKV, **MERGED_STACKS},
)
