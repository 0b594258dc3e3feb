"""LFM2, in which most layers are short gated convolutions."""

from typing import Any

from ..keys import Row, Settings, Source, fixed, integer, number
from ..rope import ROPE, WHOLE_ROTARY
from ..settings import (
    DENSE_MLP,
    HEAD_SIZE,
    KV_HEADS_KEY,
    LISTED_KV_HEADS,
    MAX_HEAD_SIZE,
    RMS_NORM,
    SIZES,
)
from .common import LAYER_NAMES, OUTER_NAMES, Architecture, without_channel_axis


def _read_layer_types(file: Source, settings: Settings) -> Settings:
    counts = file.per_layer(KV_HEADS_KEY, settings["num_hidden_layers"])
    return {"layer_types": ["full_attention" if heads else "conv" for heads in counts]}


def _write_kv_heads(config: Any) -> dict[str, Any]:
    heads = config.num_key_value_heads
    return {KV_HEADS_KEY: [0 if kind == "conv" else heads for kind in config.layer_types]}


def _write_width(config: Any) -> dict[str, Any]:
    width = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        width = int(config.block_ffn_dim_multiplier * (2 * width // 3))
        width += -width % config.block_multiple_of
    return {"feed_forward_length": width}


ARCHITECTURE = Architecture(
    name="lfm2",
    model_type="lfm2",
    keys=(
        *SIZES,
        Row((), _read_layer_types),
        LISTED_KV_HEADS._replace(write=_write_kv_heads),
        *(HEAD_SIZE, ROPE, WHOLE_ROTARY),
        number(RMS_NORM.names[0], "norm_eps"),
        DENSE_MLP._replace(write=_write_width),
        fixed(block_auto_adjust_ff_dim=False),
        integer("shortconv.l_cache", "conv_L_cache", MAX_HEAD_SIZE, low=2),
    ),
    outer_names={**OUTER_NAMES, "model.embedding_norm.weight": "token_embd_norm.weight"},
    layer_names={
        **LAYER_NAMES,
        "operator_norm.weight": "attn_norm.weight",
        "self_attn.q_layernorm.weight": "attn_q_norm.weight",
        "self_attn.k_layernorm.weight": "attn_k_norm.weight",
        "self_attn.out_proj.weight": "attn_output.weight",
        **{f"conv.{x}.weight": f"shortconv.{x}.weight" for x in ("conv", "in_proj", "out_proj")},
        "ffn_norm.weight": "ffn_norm.weight",
        "feed_forward.w1.weight": "ffn_gate.weight",
        "feed_forward.w3.weight": "ffn_up.weight",
        "feed_forward.w2.weight": "ffn_down.weight",
    },
    views={"conv.conv.weight": without_channel_axis},
    # The file holds only the width that these come to.
    unused_fields=(
        *("intermediate_size", "block_auto_adjust_ff_dim", "block_ffn_dim_multiplier"),
        *("block_multiple_of", "full_attn_idxs"),
    ),
)
