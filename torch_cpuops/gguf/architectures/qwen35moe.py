"""Qwen3.5 with routed experts, and one gated expert that all tokens share, in place of each MLP."""

from dataclasses import replace
from typing import Any

from ..metadata import Metadata
from ..settings import MAX_WIDTH, refuse_unless_neutral
from . import qwen35
from .mixture import MERGED_STACKS, MIXTURE_NAMES, mixture_settings


def _mlp_settings(metadata: Metadata, name: str) -> dict[str, Any]:
    refuse_unless_neutral(metadata, name, {"norm_top_k_prob": (True,)})  # Ollama's
    width = metadata.integer(f"{name}.expert_shared_feed_forward_length", 1, MAX_WIDTH)
    return mixture_settings(metadata, name) | {"shared_expert_intermediate_size": width}


ARCHITECTURE = replace(
    qwen35.ARCHITECTURE,
    model_type="qwen3_5_moe_text",
    settings=lambda metadata, layers, tensors: qwen35.hybrid_settings(
        metadata, "qwen35moe", layers, _mlp_settings
    ),
    layer_names={
        **qwen35.ARCHITECTURE.layer_names,
        **MIXTURE_NAMES,
        "mlp.shared_expert.gate_proj.weight": "ffn_gate_shexp.weight",
        "mlp.shared_expert.up_proj.weight": "ffn_up_shexp.weight",
        "mlp.shared_expert.down_proj.weight": "ffn_down_shexp.weight",
        "mlp.shared_expert_gate.weight": "ffn_gate_inp_shexp.weight",
    },
    merged={**qwen35.ARCHITECTURE.merged, **MERGED_STACKS},
)
