"""Qwen3.5 with routed experts, and one gated expert that all tokens share, in place of each MLP."""

from dataclasses import replace

from ..keys import integer, neutral
from ..settings import MAX_WIDTH
from . import qwen35
from .mixture import MERGED_STACKS, MIXTURE, MIXTURE_NAMES, STACK_VIEWS

ARCHITECTURE = replace(
    qwen35.ARCHITECTURE,
    name="qwen35moe",
    model_type="qwen3_5_moe_text",
    keys=(
        *qwen35.HYBRID,
        *MIXTURE,
        neutral({"norm_top_k_prob": (True,)}),  # Ollama's
        integer("expert_shared_feed_forward_length", "shared_expert_intermediate_size", MAX_WIDTH),
    ),
    layer_names={
        **qwen35.ARCHITECTURE.layer_names,
        **MIXTURE_NAMES,
        "mlp.shared_expert.gate_proj.weight": "ffn_gate_shexp.weight",
        "mlp.shared_expert.up_proj.weight": "ffn_up_shexp.weight",
        "mlp.shared_expert.down_proj.weight": "ffn_down_shexp.weight",
        "mlp.shared_expert_gate.weight": "ffn_gate_inp_shexp.weight",
    },
    views={**qwen35.ARCHITECTURE.views, **STACK_VIEWS},
    merged={**qwen35.ARCHITECTURE.merged, **MERGED_STACKS},
)
