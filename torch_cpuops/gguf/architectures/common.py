"""What an architecture's table holds, and the rows that all of them share."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..metadata import Metadata

EMBEDDING = "token_embd.weight"
HEAD = "output.weight"

OUTER_NAMES = {
    "model.embed_tokens.weight": EMBEDDING,
    "model.norm.weight": "output_norm.weight",
    "lm_head.weight": HEAD,
}
_PROJECTIONS = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
LAYER_NAMES = {
    "input_layernorm.weight": "attn_norm.weight",
    "post_attention_layernorm.weight": "ffn_norm.weight",
    "self_attn.q_norm.weight": "attn_q_norm.weight",
    "self_attn.k_norm.weight": "attn_k_norm.weight",
    **{
        f"{module}.{kind}": f"{tensor}.{kind}"
        for module, tensor in _PROJECTIONS.items()
        for kind in ("weight", "bias")
    },
}
FUSED_QKV = {
    f"attn_qkv.{kind}": tuple(f"attn_{part}.{kind}" for part in "qkv")
    for kind in ("weight", "bias")
}


@dataclass(frozen=True)
class Architecture:
    """Tensors are named without their `blk.N.`. A `config` is transformers'."""

    model_type: str
    # From the metadata, the number of layers and the tensors' full names to the config's arguments.
    settings: Callable[[Metadata, int, Collection[str]], dict[str, Any]]
    # The tensor for each parameter of a layer.
    layer_names: Mapping[str, str] = field(default_factory=lambda: LAYER_NAMES)
    # Tensors that a file may have in place of others, whose rows they hold in turn.
    merged: Mapping[str, tuple[str, ...]] = field(default_factory=lambda: FUSED_QKV)
    # From the config to the file's row for each of transformers' rows.
    row_orders: Mapping[str, Callable[[Any], Tensor]] = field(default_factory=dict)
    # Undoes the converter's arithmetic on a float32 vector.
    value_fixes: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    # Matrices whose columns are tiled value heads; from the config to the key and value heads.
    tiled_inputs: Mapping[str, Callable[[Any], tuple[int, int]]] = field(default_factory=dict)
    skipped_prefixes: tuple[str, ...] = ()  # of tensors that are no part of the text model
    has_optional_biases: bool = False  # an absent one is zero
    rope_factors: str | None = None  # a tensor that divides the rotary frequencies
