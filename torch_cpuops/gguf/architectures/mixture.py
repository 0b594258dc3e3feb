"""The keys and tensors that every mixture of experts has."""

from typing import Any

from ..metadata import Metadata
from ..settings import MAX_WIDTH, refuse_unless_neutral

MAX_EXPERTS = 1 << 12  # The largest published models have 512.

# Named as `PackedExperts` has them. transformers' own experts hold the first two as one parameter.
STACK_NAMES = {
    "mlp.experts.gate_proj": "ffn_gate_exps.weight",
    "mlp.experts.up_proj": "ffn_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
}
MIXTURE_NAMES = {**STACK_NAMES, "mlp.gate.weight": "ffn_gate_inp.weight"}
MERGED_STACKS = {"ffn_gate_up_exps.weight": ("ffn_gate_exps.weight", "ffn_up_exps.weight")}

# The values that ask for a softmax, its top k renormalized, in every layer. 0 is "unset".
_NEUTRAL_VALUES = {
    "expert_gating_func": (0, 1),
    "expert_weights_scale": (0, 1),
    "expert_weights_norm": (True,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_count": (0, 1),
    "leading_dense_block_count": (0,),
    "moe_every_n_layers": (0, 1),
}
_SIZES = ("count", "used_count", "feed_forward_length", "shared_feed_forward_length")


def mixture_settings(metadata: Metadata, name: str) -> dict[str, Any]:
    refuse_unless_neutral(metadata, name, _NEUTRAL_VALUES)
    known = {f"{name}.{key}" for key in (*_NEUTRAL_VALUES, *(f"expert_{size}" for size in _SIZES))}
    for prefix in ("expert", "moe_", "swiglu_"):
        metadata.refuse_unknown(f"{name}.{prefix}", known)
    experts = metadata.integer(f"{name}.expert_count", 1, MAX_EXPERTS)
    width = metadata.integer(f"{name}.expert_feed_forward_length", 1, MAX_WIDTH)
    return {
        "num_experts": experts,
        "num_experts_per_tok": metadata.integer(f"{name}.expert_used_count", 1, experts),
        "moe_intermediate_size": width,
    }
