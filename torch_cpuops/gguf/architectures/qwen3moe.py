"""Qwen3 with routed experts in place of each MLP."""

from ..keys import flag, neutral
from ..settings import ATTENTION
from .common import FUSED_QKV, LAYER_NAMES, Architecture
from .mixture import MERGED_STACKS, MIXTURE, MIXTURE_NAMES, STACK_VIEWS

# Ollama's key. llama.cpp ignores it and always renormalizes, so it is never written.
_RENORMALIZES = flag("norm_top_k_prob", "norm_topk_prob", True)._replace(write=lambda config: {})

ARCHITECTURE = Architecture(
    name="qwen3moe",
    model_type="qwen3_moe",
    keys=(*ATTENTION, neutral({"expert_shared_count": (0,)}), *MIXTURE, _RENORMALIZES),
    layer_names={**LAYER_NAMES, **MIXTURE_NAMES},
    views=STACK_VIEWS,
    merged={**FUSED_QKV, **MERGED_STACKS},
    unused_fields=("intermediate_size",),
)
